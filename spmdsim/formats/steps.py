"""Write one op as several."""

from collections.abc import Callable, Sequence

from spmdsim.ir import NO_ATTRS, Attrs, Instruction, Literal, Region, TensorType, Value
from spmdsim.ir.ops import reducer_region

Shape = tuple[int, ...]


class Steps:
    """Appends the instructions that stand for `op`, and leaves out those that would do nothing."""

    def __init__(self, op: Instruction, append: Callable[[Instruction], None]) -> None:
        self.op, self._append = op, append

    def add(
        self,
        kind: str,
        operands: list[Value],
        type: TensorType,
        attrs: Attrs = NO_ATTRS,
        regions: Sequence[Region] = (),
    ) -> Value:
        result = Value(type, self.op.name)
        self._append(Instruction(kind, operands, [result], attrs, regions, self.op.name, self.op.location))
        return result

    def full(self, type: TensorType, number: complex) -> Value:
        literal = Literal.of(number, type.dtype)
        return self.broadcast(
            self.add("constant", [], type.with_shape(()), Attrs(value=literal)), type.shape, ()
        )

    def zeros(self, type: TensorType) -> Value:
        return self.full(type, 0)

    def broadcast(self, value: Value, shape: Shape, dims: Sequence[int]) -> Value:
        if shape == value.shape and list(dims) == sorted(dims):
            return value
        attrs = Attrs(broadcast_dimensions=tuple(dims))
        return self.add("broadcast_in_dim", [value], value.type.with_shape(shape), attrs)

    def convert(self, value: Value, dtype: str) -> Value:
        return (
            value
            if dtype == value.type.dtype
            else self.add("convert", [value], TensorType(dtype, value.shape))
        )

    def apply(self, kind: str, first: Value, *others: Value | float) -> Value:
        """An elementwise op, whose later operands may be numbers."""
        operands = [own if isinstance(own, Value) else self.full(first.type, own) for own in others]
        return self.add(kind, [first, *operands], first.type)

    def sum(self, value: Value, dims: Sequence[int]) -> Value:
        if not dims:
            return value
        type = value.type.with_shape(size for dim, size in enumerate(value.shape) if dim not in dims)
        operands = [value, self.zeros(type.with_shape(()))]
        return self.add(
            "reduce", operands, type, Attrs(dimensions=tuple(dims)), [reducer_region("add", type.dtype)]
        )

    def reshape(self, value: Value, shape: Shape) -> Value:
        return value if shape == value.shape else self.add("reshape", [value], value.type.with_shape(shape))

    def transpose(self, value: Value, order: Shape) -> Value:
        if list(order) == sorted(order):
            return value
        type = value.type.with_shape(value.shape[dim] for dim in order)
        return self.add("transpose", [value], type, Attrs(permutation=order))

    def slice(self, value: Value, starts: Shape, shape: Shape) -> Value:
        if shape == value.shape:
            return value
        limits = tuple(start + size for start, size in zip(starts, shape))
        bounds = Attrs(start_indices=starts, limit_indices=limits, strides=(1,) * len(shape))
        return self.add("slice", [value], value.type.with_shape(shape), bounds)

    def pad(self, value: Value, shape: Shape) -> Value:
        if shape == value.shape:
            return value
        none, high = (0,) * len(shape), tuple(new - old for new, old in zip(shape, value.shape))
        edges = Attrs(edge_padding_low=none, edge_padding_high=high, interior_padding=none)
        zero = self.zeros(value.type.with_shape(()))
        return self.add("pad", [value, zero], value.type.with_shape(shape), edges)
