"""What is left to compute once a compiler has seen through views and the values that a loop leaves alone."""

from spmdsim.analysis.costs.fusion.kernels import Kind
from spmdsim.ir import Instruction, Region, Value
from spmdsim.ir.ops import TO_DEVICE, TO_HOST, constant_of
from spmdsim.spmd.program import DeviceProgram

_FILLS = ("broadcast_in_dim", "iota")
_DEEPEST_MASK = 8


class Work:
    def __init__(self, program: DeviceProgram, on_host: set[Value], is_tpu: bool) -> None:
        self.ops: dict[Region, dict[Instruction, Kind]] = {}
        """In program order. An inner region comes before the one around it."""
        self.views: dict[Value, Value] = {}
        self.transposed: set[Value] = set()
        """The views whose elements are in another order than their storage's."""
        self.copied: set[Value] = set()
        """The values that are written out whoever reads them."""
        self._minor: dict[Value, int] = {}
        self._on_host, self._is_tpu, self._arguments = on_host, is_tpu, set(program.module.main.params)
        self._bound = program.bound
        self._add(program.module.main)

    def _add(self, region: Region) -> None:
        views, ops, minor = self.views, dict[Instruction, Kind](), self._minor.keys()
        for op in region.instructions:
            if kind := self._kind_of(op):
                if op.regions and kind is Kind.OPAQUE and op.traits.control_flow:
                    self._add_regions(op)
                ops[op] = kind
            else:
                for result, operand in zip(op.results, op.operands):
                    views[result] = views.get(operand, operand)
            if not self._is_tpu:  # whose matmuls read and write any order
                if kind is None and (_reorders(op) or not self.transposed.isdisjoint(op.operands)):
                    self.transposed.update(op.results)
                if kind is Kind.MATRIX or not minor.isdisjoint(op.operands):
                    self._lay_out(op, kind)
            elif op.op == "concatenate":  # it becomes pads, and a TPU fuses no slice into a pad
                parts = (views.get(value, value) for value in op.operands)
                self.copied.update(part for part in parts if part.producer and part.producer.op == "slice")
        self.ops[region] = ops

    def _lay_out(self, op: Instruction, kind: Kind | None) -> None:
        """Follow the dim that a matmul leaves innermost. Where two such orders meet, an operand is copied.

        A dim goes by its place among those longer than 1, which a reshape that adds or drops such dims keeps.
        """
        minor = self._minor
        if kind is Kind.MATRIX and op.result.type.size > 1:
            minor[op.result] = len(_long_dims(op.result)) - 1
        elif kind in (None, Kind.LOOP) and (known := [value for value in op.operands if value in minor]):
            last = known[-1]
            if op.op == "transpose":
                dim = op.attrs["permutation"].index(_long_dims(last)[minor[last]])
                minor[op.result] = _long_dims(op.result).index(dim)
            elif last.shape == op.result.shape or _long_sizes(last) == _long_sizes(op.result):
                minor[op.result] = minor[last]
                for own in known:
                    if minor[own] != minor[last]:
                        self.copied.add(self.views.get(own, own))

    def _add_regions(self, op: Instruction) -> None:
        if op.op == "while":
            condition, body = op.regions
            for slot, operand in enumerate(op.operands):
                if body.outputs[slot] is body.params[slot]:
                    for value in (condition.params[slot], body.params[slot], op.results[slot]):
                        self.views[value] = self.views.get(operand, operand)
        for region in op.regions:
            self._add(region)
            self._sink(region, None if self._is_tpu else self._written_inside(op))

    def _written_inside(self, op: Instruction) -> set[Value]:
        """Our partitioner shares equal ops between regions, so what a loop makes may lie outside it."""
        inside = (inner for region in (op.origin.regions if op.origin else ()) for inner in region.walk())
        made = (
            value
            for inner in inside
            if inner.op in _FILLS or inner.traits.elementwise
            for value in inner.results
        )
        return {self._bound[value].local for value in made if value in self._bound}

    def _sink(self, region: Region, only: set[Value] | None) -> None:
        """A TPU's compiler moves masks and broadcasts into the loop that reads them. A GPU's keeps them."""
        own = self.ops[region]
        sunk: dict[Instruction, Kind] = {}
        refused = set(own)

        def sink(value: Value, depth: int) -> bool:
            op = self.views.get(value, value).producer if only is None or value in only else None
            if op is None or op in refused or op in sunk or depth > _DEEPEST_MASK:
                return op in sunk
            if op.op in _FILLS or (
                op.traits.elementwise and all(sink(each, depth + 1) for each in op.operands if each.shape)
            ):
                sunk[op] = Kind.LOOP
            else:
                refused.add(op)
            return op in sunk

        for op in own:
            for operand in op.operands:
                if operand.shape:
                    sink(operand, 0)
        self.ops[region] = sunk | own

    def _kind_of(self, op: Instruction) -> Kind | None:
        """None for a view."""
        traits, name = op.traits, op.op
        if traits.elementwise and not traits.identity:
            return Kind.LOOP
        if name == "optimization_barrier":
            return Kind.BARRIER
        if op.key in (TO_HOST, TO_DEVICE) and (op.result in self._on_host) != (
            op.operands[0] in self._on_host
        ):
            return Kind.TRANSFER
        if name == "transpose":  # layouts are chosen to spare it, but an argument's is given
            is_given = self.views.get(op.operands[0], op.operands[0]) in self._arguments
            return Kind.LOOP if is_given and _reorders(op) else None
        if traits.identity or name in ("reshape", "bitcast", "to_local", "to_global"):
            return None
        if name == "broadcast_in_dim" and op.result.type.size == op.operands[0].type.size:
            return None
        if traits.rearranges or name in ("iota", "concatenate", "gather", "bitcast_convert"):
            return Kind.LOOP
        if name == "constant":
            return Kind.OPAQUE if constant_of(op.result) is None else Kind.LOOP
        if traits.matrix:  # one that sums over nothing is only a product
            return Kind.LOOP if op.attrs.get("lhs_contracting_dimensions") == () else Kind.MATRIX
        if name in ("reduce", "reduce_window"):
            return Kind.REDUCE
        return Kind.UPDATE if name in ("dynamic_update_slice", "scatter") else Kind.OPAQUE


def _long_dims(value: Value) -> list[int]:
    return [dim for dim, size in enumerate(value.shape) if size > 1]


def _long_sizes(value: Value) -> list[int]:
    return [size for size in value.shape if size > 1]


def _reorders(op: Instruction) -> bool:
    if op.op != "transpose":
        return False
    order = [dim for dim in op.attrs["permutation"] if op.operands[0].shape[dim] > 1]
    return order != sorted(order)
