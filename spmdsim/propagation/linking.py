"""Build a module's network: a slot for each sharding, and a node for each op and data-flow edge."""

from collections.abc import Sequence, Set
from dataclasses import replace
from functools import partial

from spmdsim.ir import Instruction, Module, Region, Value
from spmdsim.ir.edges import Edge, entry_edges, exit_edges, has_edges
from spmdsim.ir.ops import is_observer
from spmdsim.propagation.network import Network, Node, Slot, Translation
from spmdsim.propagation.rewrites import extra_uses, hlo_rule, is_alias
from spmdsim.propagation.rule import Rule, RuleCache, identity_rule, rule_for
from spmdsim.sharding import Axes, Sharding


class NetworkBuilder:
    def __init__(
        self, module: Module, groups: list[list[Value]], as_compiled: bool, dead: Set[object]
    ) -> None:
        """The ops and regions that are `dead` are no uses, and are not in `module` yet."""
        self.network = network = Network(as_compiled, dead)
        self.slots, self.nodes, self.producers = network.slots, network.nodes, network.producers
        self._graph = module.graph
        self._nodes: dict[object, Node] = {}
        """By their counterpart in the graph: an op, or the first target of an edge."""
        self._rules = RuleCache(hlo_rule if as_compiled else rule_for)
        self._as_compiled, self._dead = as_compiled, dead
        self._signature = set(module.results)

        for value in (*module.main.params, *module.results):
            self._slot([value])
        self._add_region(module.main)
        for output, result in zip(module.main.outputs, module.results):
            rule = identity_rule(output.shape, 1)
            network.result_nodes.append(
                Node(None, rule, [self.slots[output], self.slots[result]], is_edge=True)
            )
        for slot in dict.fromkeys(self.slots.values()):
            if slot.values[0].type.shape or not as_compiled:  # a scalar's uses matter only to dead code
                self._order_watchers(slot)
        for node in self.nodes if as_compiled else ():
            for value in extra_uses(node.op) if node.op and node.rule else ():
                network.use_counts[value] += 1
        for group in groups:
            members = list(dict.fromkeys(self.slots[value] for value in group))
            for value in group:
                network.use_counts[value] += 1  # to Shardy, membership is a use
                self.slots[value].group = members

    def _slot(self, values: list[Value]) -> Slot:
        slot = Slot(values, values[0].sharding)
        for value in values:
            self.slots[value] = slot
        return slot

    def _add_region(self, region: Region) -> None:
        for op in region.instructions:
            self._add_op(op)

    def add_dead(self, region: Region) -> None:
        """Dead ops get erased nodes, and an alias shares its operand's sharding."""
        for op in region.instructions:
            if op in self._dead:
                self._add_op(op)
            elif op.regions and op.traits.control_flow:
                for inner in op.regions:
                    self.add_dead(inner)

    def _add_op(self, op: Instruction) -> None:
        if has_edges(op):
            self._add_edges(op)
        elif op in self._dead and is_alias(op):
            slot = self.slots[op.result] = self.slots[op.operands[0]]
            slot.values.append(op.result)
        else:
            slots = [self.slots[value] for value in op.operands] + [
                self._slot([value]) for value in op.results
            ]
            if not is_observer(op):
                self._add_node(Node(op, self._rule(op), slots, op.operands), op.results)
            if op.op == "rng_bit_generator":
                self._keep_state_whole(op.operands[0])

    def _keep_state_whole(self, state: Value) -> None:
        """Shardy does not shard a generator's state through the call that assembles it."""
        node = self.producers.get(state)
        if node and node.rule and node.op and node.op.key == "X64Combine":
            node.rule = replace(node.rule, blocked=frozenset(range(len(node.rule.sizes))))

    def _add_node(self, node: Node, defines: Sequence[Value]) -> None:
        node.position, node.erased = len(self.nodes), node.op in self._dead
        self.nodes.append(node)
        self._nodes[defines[0] if node.is_edge else node.op] = node
        for value in defines:
            self.producers[value] = node

    def _add_edges(self, op: Instruction) -> None:
        entries, exits = entry_edges(op), exit_edges(op)
        for edge in entries + exits:
            self._slot(edge.targets)
        for index, edge in enumerate(entries):
            self._add_edge(op, edge, self._manual_entry(op, index) if op.op == "manual" else None)
            self.nodes[-1].is_entry = True
        for region in op.regions:
            self._add_region(region)
        for edge in exits:
            self._add_edge(op, edge, self._manual_exit(op, edge) if op.op == "manual" else None)

    def _add_edge(self, op: Instruction, edge: Edge, stand_in: Slot | None) -> None:
        slots = [*(self.slots[value] for value in edge.sources), stand_in or self.slots[edge.targets[0]]]
        rule = identity_rule(edge.sources[0].shape, len(edge.sources))
        self._add_node(Node(op, rule, slots, edge.sources, is_edge=True), edge.targets[:1])

    def _manual_entry(self, op: Instruction, index: int) -> Slot:
        """The in-sharding: the parameter's sharding as it looks from outside."""
        names, inner = op.attrs["manual_axes"], self.slots[op.regions[0].params[index]]
        outward = partial(_with_manual_axes, op.attrs["in_shardings"][index], names)
        outer = _add_view(inner, outward, partial(Sharding.without, names=names))
        self.network.manual_entries.setdefault(op, []).append(outer)
        return outer

    def _manual_exit(self, op: Instruction, edge: Edge) -> Slot:
        """The out-sharding as it looks from inside."""
        names, outer = op.attrs["manual_axes"], self.slots[edge.targets[0]]
        if outer.sharding is None:
            return outer
        outward = partial(_with_manual_axes, outer.sharding, names)
        return _add_view(outer, partial(Sharding.without, names=names), outward)

    def _order_watchers(self, slot: Slot) -> None:
        """Shardy's results depend on this order: the worklist is a stack, so the last pushed acts first."""
        owner, *others = slot.values
        producer, users = self.producers.get(owner), self._count_users(owner)
        watchers = [user for value in others for user in reversed(self._count_users(value))]
        if producer:
            watchers.append(producer)
        # MLIR reverses a value's uses when it rewires them to an edge.
        watchers += users if producer and producer.is_edge else reversed(users)
        # An operand's change does not push the edge into a call or manual region: that waits for a sweep.
        slot.watchers = [node for node in watchers if node is producer or not node.is_entry]

    def _count_users(self, value: Value) -> list[Node]:
        """Note how many uses the value has, logs aside, and return the nodes that read it, in order."""
        users, count = [], 0
        for reader, _ in self._graph.readers(value) if value not in self._signature else ():
            if node := self._nodes.get(reader):
                users.append(node)
            if not isinstance(reader, Value) and reader not in self._dead:
                count += not (isinstance(reader, Instruction) and is_observer(reader))
        if len(users) > 1:
            users.sort(key=lambda node: node.position)
        self.network.use_counts[value], self.network.users[value] = count, users
        return users

    def _rule(self, op: Instruction) -> Rule | None:
        if op.op == "constant" or (not self._as_compiled and op.attrs.get("dialect") == "chlo"):
            return None
        if op.op == "broadcast_in_dim" and not op.operands[0].type.shape:
            return None  # it links nothing, and programs are full of these
        rule = self._rules.of(op)
        return rule if rule and rule.sizes else None


def _add_view(base: Slot, there: Translation, back: Translation) -> Slot:
    base.view = Slot(base.values, base.sharding and there(base.sharding), base=base, translate=back)
    base.translate = there
    return base.view


def _with_manual_axes(declared: Sharding, names: tuple[str, ...], free: Sharding) -> Sharding:
    """A manual body sees only the free axes. The manual ones stay outside, major-most."""

    def manual(axes: Axes) -> Axes:
        return tuple(axis for axis in axes if axis.name in names)

    joined = free.with_axes(manual(own.axes) + dim.axes for own, dim in zip(declared.dims, free.dims))
    return replace(
        joined,
        replicated=free.mesh.in_order(free.replicated + manual(declared.replicated)),
        unreduced=free.mesh.in_order(free.unreduced + manual(declared.unreduced)),
    )
