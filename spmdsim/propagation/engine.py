"""Run rules over a network to a fixed point, in Shardy's order. No op is known here by name."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

from spmdsim.propagation.network import Network, Node, Slot
from spmdsim.propagation.rule import Direction, Kind, Rule
from spmdsim.propagation.step import Offer, Outcome, step
from spmdsim.sharding import Dim, Sharding

TIERS = (
    "pass-through ops whose operands have one use",
    "pass-through ops",
    "pass-through factors of every op",
    "every factor; broadcasts backward only",
    "everything",
)


class Event(NamedTuple):
    """A step that changed a sharding. `before` has one entry per slot of the node."""

    node: Node
    priority: int
    tier: int
    before: tuple[Sharding | None, ...]
    outcome: Outcome
    only_follows: bool = False

    @property
    def refused(self) -> tuple[Offer, ...]:
        """Only a trace asks, so the step is taken again."""
        rule = self.node.rule
        assert rule is not None
        return _refused(rule, None if self.only_follows else self.tier, self.before)


def directions(rule: Rule, tier: int) -> Sequence[Direction]:
    """How each factor may propagate in a tier."""
    if rule.only is not None or rule.early is Direction.BOTH:
        return [rule.early if rule.only is None else rule.only] * len(rule.sizes)
    general = Direction.BOTH if tier == 4 else Direction.BOTH & ~rule.late
    reached = (tier > 2 or (tier == 2 and (rule.eager or kind is Kind.PASS)) for kind in rule.kinds)
    return [rule.early | general if is_reached else rule.early for is_reached in reached]


@lru_cache(maxsize=2**16)
def _outcome(rule: Rule, tier: int, before: tuple[Sharding | None, ...]) -> Outcome:
    return _outcome_along(rule, tuple(directions(rule, tier)), before)


@lru_cache(maxsize=2**16)
def _outcome_along(rule: Rule, ways: tuple[Direction, ...], before: tuple[Sharding | None, ...]) -> Outcome:
    """Most rules have the same directions in several tiers."""
    outcome = step(rule, ways, before)
    if not outcome.changes:
        return outcome
    return outcome._replace(changes=tuple((index, interned(new)) for index, new in outcome.changes))


@lru_cache(maxsize=2**12)
def _refused(rule: Rule, tier: int | None, before: tuple[Sharding | None, ...]) -> tuple[Offer, ...]:
    """With no tier, for an op that only follows its operands."""
    ways = [Direction.FORWARD] * len(rule.sizes) if tier is None else directions(rule, tier)
    return step(rule, ways, before, explains=True).refused


@lru_cache(maxsize=2**14)
def interned(sharding: Sharding) -> Sharding:
    """One object for equal shardings, which then compare at no cost."""
    return sharding


class Engine:
    """Each tier is one sweep over a stack, seeded to pop in program order. A change pushes its neighbours."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.events: list[Event] = []
        self._stack: list[Node] = []

    def run(self) -> list[Event]:
        slots = self.network.slots.values()
        ranked = {s: s.sharding for s in slots if s.sharding and any(dim.priority for dim in s.sharding.dims)}
        priorities = {dim.priority or 0 for sharding in ranked.values() for dim in sharding.dims}
        nodes = [node for node in self.network.nodes if not node.erased]
        for priority in sorted(priorities | {0}):
            for slot, original in ranked.items():
                slot.assign(_at_priority(slot.sharding or original, original, priority))
            for node in nodes if ranked else ():
                node.settled = False
            for tier in range(len(TIERS)):
                self._sync_results(priority, tier)
                self._sweep(nodes, priority, tier)
                self._sync_results(priority, tier)
                nodes = [node for node in nodes if node.rule and not node.erased]
        return self.events

    def follow(self, nodes: list[Node]) -> None:
        """Let ops that had no say take what their operands have, after the last round."""
        priority = self.events[-1].priority if self.events else 0
        forward = cache(lambda rule, before: step(rule, [Direction.FORWARD] * len(rule.sizes), before))
        for node in nodes:
            if rule := node.rule:
                before = tuple([slot.sharding for slot in node.slots])
                outcome = forward(rule, before)
                if changes := tuple(change for change in outcome.changes if change[0] >= rule.operand_count):
                    outcome = outcome._replace(changes=changes)
                    self._record(Event(node, priority, len(TIERS) - 1, before, outcome, only_follows=True))

    def _sync_results(self, priority: int, tier: int) -> None:
        for node in self.network.result_nodes:
            self._visit(node, priority, tier)

    def _sweep(self, nodes: list[Node], priority: int, tier: int) -> None:
        for node in self._stack:
            node.pending = False
        stack = self._stack = nodes[::-1]
        for node in stack:
            node.pending = True
        counts = self.network.use_counts
        first = priority == tier == 0 and not self.network.as_compiled
        while stack:
            node = stack.pop()
            if first and node.op and not any([counts[v] for v in node.op.results]) and node.is_removable:
                self._erase(node)
            elif node.rule and not node.settled and (tier or self._goes_first(node, node.rule)):
                self._visit(node, priority, tier)
            node.pending = False

    def _goes_first(self, node: Node, rule: Rule) -> bool:
        if node.is_edge or rule.only is not None:
            return True
        counts = self.network.use_counts
        return all([counts[value] == 1 or not value.shape for value in node.inputs])

    def _erase(self, node: Node) -> None:
        network = self.network
        node.erased = True
        for value in node.inputs:
            network.use_counts[value] -= 1
        for value in node.inputs:
            if value in network.producers and not network.has_several_users(value):
                self._push(network.producers[value])

    def _push(self, node: Node) -> None:
        node.settled = False
        if not node.pending and not node.erased:
            node.pending = True
            self._stack.append(node)

    def _visit(self, node: Node, priority: int, tier: int) -> None:
        rule = node.rule
        assert rule is not None
        before = tuple([slot.sharding for slot in node.slots])
        outcome = _outcome(rule, tier, before)
        if outcome.changes:
            self._record(Event(node, priority, tier, before, outcome))
        elif rule.early is Direction.BOTH and rule.only is None:
            node.settled = not node.is_edge  # not every change of an edge's slots pushes the edge

    def _record(self, event: Event) -> None:
        self.events.append(event)
        for index, sharding in event.outcome.changes:
            self._update(event.node.slots[index], sharding)

    def _update(self, slot: Slot, sharding: Sharding) -> None:
        if slot.base and slot.translate:
            sharding, slot = slot.translate(sharding), slot.base
        for member in (slot, *slot.group):
            member.assign(sharding)
            for watcher in member.watchers:
                self._push(watcher)


def _at_priority(current: Sharding, original: Sharding, priority: int) -> Sharding:
    """Dims whose turn has not come are closed and empty, and their axes are kept off the other dims."""
    dims, reserved = [], list(original.replicated)
    for now, declared in zip(current.dims, original.dims):
        rank = declared.priority or 0
        if rank > priority:
            reserved += declared.axes
        dims.append(
            Dim() if rank > priority else declared._replace(priority=None) if rank == priority else now
        )
    return replace(current, dims=tuple(dims), replicated=current.mesh.in_order(reserved))
