"""What the engine works on: slots that hold shardings, and nodes that link slots by a rule."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from spmdsim.ir import Instruction, Value
from spmdsim.ir.ops import has_effect
from spmdsim.propagation.rule import Rule
from spmdsim.sharding import Sharding

Translation = Callable[[Sharding], Sharding]


@dataclass(eq=False, slots=True, repr=False)
class Slot:
    """One sharding, shared by `values`."""

    values: list[Value]
    sharding: Sharding | None
    watchers: list["Node"] = field(default_factory=list)
    """The nodes to revisit after a change, in the order in which they are pushed."""
    group: Sequence["Slot"] = ()
    """The members of its sharding group, itself among them. A change to one is a change to all."""
    view: "Slot | None" = None
    """At a manual boundary, the same sharding as it looks from the other side."""
    base: "Slot | None" = None
    """For such a view, the slot that it shows."""
    translate: Translation | None = None
    """From this side of a manual boundary to the other."""

    def assign(self, sharding: Sharding) -> None:
        self.sharding = sharding
        if self.view and self.translate:
            self.view.sharding = self.translate(sharding)


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """An op, or one of its data-flow edges. With no op, it links a returned value to the signature."""

    op: Instruction | None
    rule: Rule | None
    slots: list[Slot]
    inputs: Sequence[Value] = ()
    is_edge: bool = False
    is_entry: bool = False
    """Whether it is an edge into a call or a manual region."""
    erased: bool = False
    pending: bool = False
    settled: bool = False
    """No visit can change anything, in any tier, until one of its slots changes."""
    position: int = 0

    @property
    def is_removable(self) -> bool:
        op = self.op
        return not (
            self.is_edge or op is None or op.op in ("sharding_constraint", "custom_call") or has_effect(op)
        )


@dataclass(frozen=True, eq=False)
class Network:
    as_compiled: bool
    dead: Set[object]
    """The ops that XLA removes before propagation, and their regions. They only follow their operands."""
    slots: dict[Value, Slot] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    result_nodes: list[Node] = field(default_factory=list)
    producers: dict[Value, Node] = field(default_factory=dict)
    use_counts: dict[Value, int] = field(default_factory=Counter)
    manual_entries: dict[Instruction, list[Slot]] = field(default_factory=dict)
    users: dict[Value, list[Node]] = field(default_factory=dict)
    """Only the removal of dead code asks for these."""

    def has_several_users(self, value: Value) -> bool:
        """An op that uses the value twice is one user, and so is the return."""
        live = [node for node in self.users.get(value, ()) if not node.erased]
        users = {(node.op, node.is_entry) for node in live}
        return len(users) > 1 or (bool(users) and len(live) < self.use_counts[value])

    def translated(self, values: Mapping[Value, Value], ops: Mapping[Any, Instruction]) -> "Network":
        """For a copy of a module that is as compiled, and has no sharding groups, before the engine runs."""
        value, views = values.__getitem__, [slot.view for slot in self.slots.values() if slot.view]
        slots = {
            slot: Slot([*map(value, slot.values)], slot.sharding, translate=slot.translate)
            for slot in (*self.slots.values(), *views)
        }
        for view in views:
            assert view.base is not None
            slots[view].base, slots[view.base].view = slots[view.base], slots[view]
        nodes = {
            node: Node(
                ops.get(node.op),
                node.rule,
                [*map(slots.__getitem__, node.slots)],
                [*map(value, node.inputs)],
                node.is_edge,
                node.is_entry,
                node.erased,
            )
            for node in (*self.nodes, *self.result_nodes)
        }
        for slot, copy in slots.items():
            copy.watchers = [*map(nodes.__getitem__, slot.watchers)]
        return Network(
            self.as_compiled,
            {ops[op] for op in self.dead if op in ops},
            {values[own]: slots[slot] for own, slot in self.slots.items()},
            [*map(nodes.__getitem__, self.nodes)],
            [*map(nodes.__getitem__, self.result_nodes)],
            {values[own]: nodes[node] for own, node in self.producers.items()},
            Counter({values[own]: count for own, count in self.use_counts.items()}),
            {ops[op]: [slots[slot] for slot in own] for op, own in self.manual_entries.items()},
        )
