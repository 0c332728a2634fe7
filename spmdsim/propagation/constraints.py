"""Before propagation: settle what sharding constraints and sharding groups say about their inputs."""

from collections.abc import Set
from dataclasses import dataclass, field, replace

import networkx as nx

from spmdsim.ir import Instruction, Module, Region, Use, Value
from spmdsim.ir.edges import entry_edges, exit_edges, has_edges
from spmdsim.ir.ops import is_observer
from spmdsim.sharding import Sharding


@dataclass
class Settled:
    groups: list[list[Value]] = field(default_factory=list)
    """The sets of values that must be sharded alike."""
    adopted: dict[Value, Value] = field(default_factory=dict)
    """The values that took on the annotation of a constraint or of a fellow member, and that value."""
    copied: dict[Value, Instruction] = field(default_factory=dict)
    """Those that took it from a constraint or a manual region, and that op."""
    was_edited: bool = False
    """Whether any op was added, removed or given another operand."""


def apply_constraints(module: Module, dead: Set[object]) -> Settled:
    """Also removes the `sharding_group` ops."""
    if not any(op.op in ("sharding_constraint", "manual", "sharding_group") for op in module.main.walk()):
        return Settled()
    return _Constraints(module, dead).run()


def demand(use: Use) -> Sharding | None:
    """The sharding that a constraint or a manual region asks of its operand."""
    op = use.op
    if op and op.op == "manual":
        return op.attrs["in_shardings"][use.slot]
    return op.result.sharding if op and op.op == "sharding_constraint" else None


class _Constraints:
    def __init__(self, module: Module, dead: Set[object]) -> None:
        self.graph, self.dead = module.graph, dead
        self.ops = [op for op in module.main.walk() if op in self.graph and op not in dead]
        self.owners: dict[Value, Value] = {}
        """For each target of an edge, the one that holds the sharding of them all."""
        for op in filter(has_edges, self.ops):
            for edge in entry_edges(op) + exit_edges(op):
                self.owners.update(dict.fromkeys(edge.targets, edge.targets[0]))
        self.guarded: set[Value] = set()
        self.settled = Settled()

    def run(self) -> Settled:
        for op in self.ops:
            if op.op == "sharding_constraint" and op.result.sharding:
                self.move_uses_after_chain(op)
            for slot in range(len(op.operands)) if op.op in ("sharding_constraint", "manual") else ():
                self.copy_onto_input(op, slot, demand(Use(op, slot)))
        self.settle_groups([op for op in self.ops if op.op == "sharding_group"])
        return self.settled

    def uses(self, value: Value) -> list[Use]:
        live = (use for use in self.graph.uses(value) if use.user not in self.dead)
        return [use for use in live if not (use.op and is_observer(use.op))]

    def owner(self, value: Value) -> Value:
        return self.owners.get(value, value)

    def is_constrained(self, value: Value, besides: Instruction | None = None) -> bool:
        return any(demand(use) and use.op is not besides for use in self.uses(value))

    def move_uses_after_chain(self, head: Instruction) -> None:
        source, tail = head.operands[0], head
        if self.owner(source).sharding or self.is_constrained(source, besides=head):
            return
        while (
            len(uses := self.uses(tail.result)) == 1 and uses[0].op and uses[0].op.op == "sharding_constraint"
        ):
            tail = uses[0].op
        if tail is head or self.is_constrained(tail.result):
            return
        region = self.graph.home(tail)
        around = self.graph.owner(region)
        later: set[Instruction | Region] = set(region.instructions[region.instructions.index(tail) + 1 :])
        if around and around.op != "call":  # a function's return stays as it is
            later.add(region)
        for use in self.uses(source):
            if use.user in later:
                self.graph.redirect(use, tail.result)
                self.settled.was_edited = True

    def copy_onto_input(self, op: Instruction, slot: int, sharding: Sharding | None) -> None:
        value = op.operands[slot]
        if self.owner(value).sharding or not sharding or not sharding.is_closed:
            return
        if any(demand(use) not in (None, sharding) for use in self.uses(value)):
            return
        if value in self.owners:
            # An edge's targets share a sharding, and the constraint speaks of this one alone.
            if sharding.unreduced:
                opened = Sharding.whole(sharding.mesh, value.type.rank, open=True)
                self.owner(value).sharding = replace(sharding, dims=opened.dims, replicated=())
            value = self.guard(value, sharding, op)
        value.sharding = sharding
        self.settled.adopted[value] = op.regions[0].params[slot] if op.regions else op.result
        self.settled.copied[value] = op

    def guard(self, value: Value, sharding: Sharding, like: Instruction) -> Value:
        """Route every use of `value` through a new constraint, right after its definition."""
        result = Value(value.type, value.name, sharding, declared=sharding)
        op = Instruction("sharding_constraint", [value], [result], name=like.name, location=like.location)
        uses = self.uses(value)
        self.graph.insert(op, self.graph.home(value), self.position_after(value))
        self.guarded.add(value)
        self.settled.was_edited = True
        for use in uses:
            self.graph.redirect(use, result)
        return result

    def position_after(self, value: Value) -> int:
        home = self.graph.home(value)
        if value.producer:
            return home.instructions.index(value.producer) + 1
        # A parameter with an edge of its own is defined by that edge, and those come in order.
        earlier = home.params[: home.params.index(value)] if self.owners.get(value) is value else []
        return len(self.guarded.intersection(earlier))

    def settle_groups(self, memberships: list[Instruction]) -> None:
        """Groups that share a value are one. Members that disagree each get an open constraint instead."""
        links = nx.Graph()
        marks: dict[Value, Instruction] = {}
        for op in memberships:
            links.add_edge(op.attrs["group_id"], op.operands[0])
            marks.setdefault(op.operands[0], op)
        order = {value: index for index, value in enumerate(marks)}
        for component in nx.connected_components(links):
            members = sorted(order.keys() & component, key=order.__getitem__)
            owners = list(map(self.owner, members))
            known = {owner.sharding: owner for owner in owners if owner.sharding and _speaks(owner.sharding)}
            if len(known) > 1:
                mesh = next(iter(known)).mesh
                members = [self.guard(v, Sharding.whole(mesh, v.type.rank, True), marks[v]) for v in members]
            elif known:
                ((sharding, source),) = known.items()
                for owner in (owner for owner in owners if owner.sharding != sharding):
                    owner.sharding, self.settled.adopted[owner] = sharding, source
            self.settled.groups.append(members)
        for region in set(map(self.graph.home, memberships)):
            region.instructions = [op for op in region.instructions if op.op != "sharding_group"]
        self.graph.remove_nodes_from(memberships)
        self.settled.was_edited |= bool(memberships)


def _speaks(sharding: Sharding) -> bool:
    """A sharding that is open and empty on every dim has no say in its group."""
    return any(dim.axes or not dim.open for dim in sharding.dims)
