"""A program's dataflow graph, on networkx. It answers every question about users, producers and slices."""

import math
from collections.abc import Callable, Iterable, Iterator, KeysView, Sequence, Set
from typing import NamedTuple

import networkx as nx

from spmdsim.ir.edges import entry_edges, exit_edges, has_edges
from spmdsim.ir.instruction import Instruction, Region, Value, inputs_of

Node = Instruction | Region | Value
"""A region stands for its return. A value is a node if it is a parameter, or is only passed on by its op."""

Slice = KeysView[Value]
"""A set of values, the nearest first."""

Through = Callable[[Value], object] | None


class Use(NamedTuple):
    """An operand of an instruction, or an output of a region."""

    user: Instruction | Region
    slot: int

    @property
    def op(self) -> Instruction | None:
        return self.user if isinstance(self.user, Instruction) else None


class Graph(nx.MultiDiGraph):
    """One graph holds a whole program, with the regions of its calls, loops and branches, but no combiners.

    Nodes are the IR's own objects, so they outlast edits. Each has its `order` in the program, in which an op
    comes after its regions, and the `region` that it lies in. An edge is keyed by slot, and carries a `value`
    to a use, or to the value that a region's boundary turns it into: a loop's operand becomes its parameters
    and its result. So a slice follows one carry of a loop and not all, and loops make cycles.
    """

    @staticmethod
    def of(main: Region) -> "Graph":
        graph = Graph()
        graph._add_region(main, None)
        return graph

    def node(self, value: Value) -> Node:
        """Where the value's edges start."""
        return value if value in self._node or value.producer is None else value.producer

    def readers(self, value: Value) -> list[tuple[Node, int]]:
        """The end and the slot of each edge that carries the value."""
        # networkx's views cost several times what these dicts do, and this runs for every value.
        return [
            (reader, slot)
            for reader, edges in self._succ[self.node(value)].items()
            for slot, edge in edges.items()
            if edge["value"] is value
        ]

    def uses(self, value: Value) -> list[Use]:
        return [Use(reader, slot) for reader, slot in self.readers(value) if not isinstance(reader, Value)]

    def users(self, value: Value) -> list[Instruction | None]:
        """One for each use. None is a region's return."""
        readers = (reader for reader, _ in self.readers(value) if not isinstance(reader, Value))
        return [reader if isinstance(reader, Instruction) else None for reader in readers]

    def position(self, node: Node) -> int:
        return self._node[node]["order"]

    def home(self, node: Node) -> Region:
        """The region that an instruction lies in, or that defines a value."""
        return self._node[self.node(node) if isinstance(node, Value) else node]["region"]

    def owner(self, region: Region) -> Instruction | None:
        return self._node[region]["owner"]

    def definition(self, value: Value) -> Instruction | None:
        """The op that makes a value, or whose region takes it. A program's signature has none."""
        return value.producer or (self.owner(self.home(value)) if value in self._node else None)

    def enclosing(self, node: Node) -> Iterator[Instruction]:
        """The ops around a node, innermost first."""
        while owner := self.owner(self.home(node)):
            yield (node := owner)

    def sources(self, value: Value) -> list[Value]:
        """What the value is computed from or passed from, in the order of the slots."""
        if value not in self._node and (op := value.producer):
            return [*inputs_of(op)]
        edges = (pair for edges in self._pred[self.node(value)].values() for pair in edges.items())
        return [edge["value"] for _, edge in sorted(edges, key=lambda pair: pair[0])]

    def derived(self, value: Value) -> list[Value]:
        """What is computed or passed directly from the value."""
        found: list[Value] = []
        outgoing = self._succ
        for reader, edges in outgoing[value if value in outgoing else value.producer].items():
            if type(reader) is Instruction:
                made = reader.results
                if made and made[0] in outgoing:  # they are nodes, with edges of their own
                    continue
            else:
                made = [reader] if type(reader) is Value else []
            for edge in edges.values():
                if edge["value"] is value:
                    found += made
        return found

    def upstream(self, values: Iterable[Value], through: Through = None, most: float = math.inf) -> Slice:
        """The backward slice: the values and their sources, but none behind a value that fails `through`."""
        return _reach(values, self.sources, through, most)

    def downstream(self, values: Iterable[Value], through: Through = None, most: float = math.inf) -> Slice:
        """The forward slice."""
        return _reach(values, self.derived, through, most)

    def dependents(self, params: Iterable[Value], ends: Set[Value] = frozenset()) -> list[Value]:
        """The whole forward slice of parameters, in no order. It stops at `ends`, which are parameters too.

        It goes from node to node, which is several times faster than from value to value.
        """
        seen: set[Node] = set(params)
        nodes, outgoing = list(seen), self._succ
        for node in nodes:  # which grow meanwhile
            for reader in () if node in ends else outgoing[node]:
                if reader not in seen:
                    seen.add(reader)
                    nodes.append(reader)
        plain = [node for node in nodes if type(node) is Instruction and not has_edges(node)]
        return [node for node in nodes if type(node) is Value] + [own for op in plain for own in op.results]

    def redirect(self, use: Use, new: Value) -> None:
        """Make a use read another value, in the program as in the graph."""
        values = use.user.operands if isinstance(use.user, Instruction) else use.user.outputs
        old, values[use.slot] = values[use.slot], new
        self.remove_edge(self.node(old), *use)
        self.add_edge(self.node(new), *use, value=new)
        if boundary := use.op or self.owner(self.home(use.user)):
            for reader, slot in self.readers(old):
                if isinstance(reader, Value) and self.definition(reader) is boundary:
                    self.remove_edge(self.node(old), reader, slot)
            self._add_boundary(boundary)

    def insert(self, op: Instruction, region: Region, index: int) -> None:
        """Add an op without regions to the program and the graph. It shares the order of what follows it."""
        follower = region.instructions[index] if index < len(region.instructions) else region
        region.instructions.insert(index, op)
        self._add_op(op, region)
        self._node[op]["order"] = self.position(follower)

    def _add_region(self, region: Region, owner: Instruction | None) -> None:
        for param in region.params:
            self._add(param, region)
        for op in region.instructions:
            self._add_op(op, region)
        self._add(region, region, region.outputs)
        self._node[region]["owner"] = owner

    def _add_op(self, op: Instruction, region: Region) -> None:
        if not has_edges(op):
            self._add(op, region, inputs_of(op) if op.regions else op.operands)
            return
        for inner in op.regions:
            self._add_region(inner, op)
        self._add(op, region, op.operands)
        for result in op.results:
            self._add(result, region)
        self._add_boundary(op)

    def _add_boundary(self, op: Instruction) -> None:
        for edge in entry_edges(op) + exit_edges(op):
            for target in edge.targets:
                self._connect(edge.sources, target)

    # These two are `add_node` and `add_edge` without their checks, which took half the time of a build.

    def _add(self, node: Node, region: Region, reads: Sequence[Value] = ()) -> None:
        nodes = self._node
        nodes[node] = {"order": len(nodes), "region": region}
        self._succ[node], self._pred[node] = {}, {}
        if reads:
            self._connect(reads, node)

    def _connect(self, values: Sequence[Value], reader: Node) -> None:
        incoming, outgoing = self._pred[reader], self._succ
        for slot, value in enumerate(values):
            source = value if value in outgoing else value.producer
            if source in incoming:
                incoming[source][slot] = {"value": value}
            else:
                incoming[source] = outgoing[source][reader] = {slot: {"value": value}}


def _reach(
    start: Iterable[Value], neighbours: Callable[[Value], list[Value]], through: Through, most: float
) -> Slice:
    found = dict.fromkeys(start)
    queue = list(found)
    for nearest in queue:  # which grows meanwhile
        if len(found) >= most:
            break
        for value in neighbours(nearest):
            if value not in found:
                found[value] = None
                if through is None or through(value):
                    queue.append(value)
    return found.keys()
