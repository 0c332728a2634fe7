"""Before propagation: settle what sharding constraints and sharding groups say about their inputs."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from spmdsim.ir import Instruction, Region, Value
from spmdsim.ir.ops import is_observer
from spmdsim.propagation.edges import EDGE_OPS, entry_edges, exit_edges
from spmdsim.sharding import Sharding


@dataclass
class Settled:
    groups: list[list[Value]] = field(default_factory=list)
    """The sets of values that must be sharded alike."""
    adopted: dict[Value, Value] = field(default_factory=dict)
    """The values that took on the annotation of a constraint or of a fellow member, and that value."""
    copied: dict[Value, Instruction] = field(default_factory=dict)
    """Those that took it from a constraint or a manual region, and that op."""


class _Use(NamedTuple):
    """`op` is None where the region returns the value."""

    op: Instruction | None
    slot: int
    region: Region

    @property
    def demand(self) -> Sharding | None:
        if self.op and self.op.op == "manual":
            return self.op.attrs["in_shardings"][self.slot]
        return self.op.result.sharding if self.op and self.op.op == "sharding_constraint" else None

    def redirect(self, value: Value) -> None:
        (self.op.operands if self.op else self.region.outputs)[self.slot] = value


def apply_constraints(main: Region) -> Settled:
    """Also removes the `sharding_group` ops."""
    if not any(op.op in ("sharding_constraint", "manual", "sharding_group") for op in main.walk()):
        return Settled()
    return _Constraints(main).run()


class _Constraints:
    def __init__(self, main: Region) -> None:
        self.uses: dict[Value, list[_Use]] = defaultdict(list)
        self.homes: dict[Value, Region] = {}
        self.owners: dict[Value, Value] = {}
        """For each target of an edge, the one that holds the sharding of them all."""
        self.function_bodies = {main}
        self.demands: list[_Use] = []
        self.memberships: list[_Use] = []
        self.guarded: set[Value] = set()
        self.settled = Settled()
        self.index(main)

    def index(self, region: Region) -> None:
        self.homes.update(dict.fromkeys(region.params, region))
        for op in region.instructions:
            for value in op.results:
                self.homes[value] = region
            for slot, value in enumerate(() if is_observer(op) else op.operands):
                self.uses[value].append(use := _Use(op, slot, region))
                if use.demand:
                    self.demands.append(use)
                elif op.op == "sharding_group":
                    self.memberships.append(use)
            if op.op in EDGE_OPS:
                for edge in entry_edges(op) + exit_edges(op):
                    self.owners.update(dict.fromkeys(edge.targets, edge.targets[0]))
                self.function_bodies.update(op.regions if op.op == "call" else ())
                for inner in op.regions:
                    self.index(inner)
        for slot, value in enumerate(region.outputs):
            self.uses[value].append(_Use(None, slot, region))

    def run(self) -> Settled:
        for use in self.demands:
            assert use.op is not None
            if use.op.op == "sharding_constraint":
                self.move_uses_after_chain(use.op, use.region)
            self.copy_onto_input(use.op, use.slot, use.demand)
        self.settle_groups()
        return self.settled

    def owner(self, value: Value) -> Value:
        return self.owners.get(value, value)

    def is_constrained(self, value: Value, besides: Instruction | None = None) -> bool:
        return any(use.demand and use.op is not besides for use in self.uses[value])

    def move_uses_after_chain(self, head: Instruction, region: Region) -> None:
        source, tail = head.operands[0], head
        if self.owner(source).sharding or self.is_constrained(source, besides=head):
            return
        while (
            len(uses := self.uses[tail.result]) == 1 and uses[0].op and uses[0].op.op == "sharding_constraint"
        ):
            tail, region = uses[0].op, uses[0].region
        if tail is head or self.is_constrained(tail.result):
            return
        later = set(region.instructions[region.instructions.index(tail) + 1 :])
        for use in list(self.uses[source]):
            returned = use.op is None and use.region is region and region not in self.function_bodies
            if returned or use.op in later:
                self.move(use, source, tail.result)

    def copy_onto_input(self, op: Instruction, slot: int, sharding: Sharding | None) -> None:
        value = op.operands[slot]
        if self.owner(value).sharding or not sharding or not sharding.is_closed:
            return
        if any(use.demand not in (None, sharding) for use in self.uses[value]):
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
        result, home = Value(value.type, value.name, sharding, declared=sharding), self.homes[value]
        op = Instruction("sharding_constraint", [value], [result], name=like.name, location=like.location)
        home.instructions.insert(self.position_after(value), op)
        self.guarded.add(value)
        for use in list(self.uses[value]):
            self.move(use, value, result)
        self.uses[value].append(_Use(op, 0, home))
        self.homes[result] = home
        return result

    def position_after(self, value: Value) -> int:
        home = self.homes[value]
        if value.producer:
            return home.instructions.index(value.producer) + 1
        # A parameter with an edge of its own is defined by that edge, and those come in order.
        earlier = home.params[: home.params.index(value)] if self.owners.get(value) is value else []
        return len(self.guarded.intersection(earlier))

    def move(self, use: _Use, old: Value, new: Value) -> None:
        use.redirect(new)
        self.uses[old].remove(use)
        self.uses[new].append(use)

    def settle_groups(self) -> None:
        """Groups that share a value are one. Members that disagree each get an open constraint instead."""
        if not self.memberships:
            return
        import networkx as nx  # slow to import, and few programs have groups

        links = nx.Graph()
        marks: dict[Value, Instruction] = {}
        for op in (use.op for use in self.memberships if use.op):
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
        for region in {use.region for use in self.memberships}:
            region.instructions = [op for op in region.instructions if op.op != "sharding_group"]


def _speaks(sharding: Sharding) -> bool:
    """A sharding that is open and empty on every dim has no say in its group."""
    return any(dim.axes or not dim.open for dim in sharding.dims)
