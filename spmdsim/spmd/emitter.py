"""Append instructions to the per-device program. Everything here is in local shapes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from spmdsim.ir import NO_ATTRS, Attrs, Instruction, Literal, Region, TensorType, Value
from spmdsim.ir.instruction import NOWHERE
from spmdsim.ir.ops import identity_of, reducer_region, reducers_of
from spmdsim.ir.traits import NO_TRAITS, TRAITS
from spmdsim.ir.types import integer_range, number_type, poison
from spmdsim.sharding import Groups

INDEX = "s32"


class Emitter:
    """An instruction equal to an earlier one is not emitted again, so each reshard happens once."""

    def __init__(self) -> None:
        self.region = Region()
        self.origin: Instruction | None = None
        self.frontend = NO_ATTRS
        self._emitted: dict[tuple[Any, ...], list[Value]] = {}

    @contextmanager
    def nested(self) -> Iterator[Region]:
        """Emit into a new region, whose instructions are forgotten once it ends."""
        outer, origin, known = self.region, self.origin, len(self._emitted)
        self.region = Region()
        try:
            yield self.region
        finally:
            self.region, self.origin = outer, origin
            while len(self._emitted) > known:
                self._emitted.popitem()

    def append(
        self,
        op: str,
        operands: Sequence[Value],
        types: Sequence[TensorType],
        attrs: Attrs = NO_ATTRS,
        regions: Sequence[Region] = (),
        name: str = "",
    ) -> list[Value]:
        traits, origin = TRAITS.get(op, NO_TRAITS), self.origin
        results: list[Value] = []
        if types and not traits.effect and op not in ("custom_call", "rng"):
            key = (op, attrs, self.frontend or None, *operands, *types, *(regions and _bodies(op, regions)))
            if (known := self._emitted.setdefault(key, results)) is not results:
                return known
        name = name or op
        if len(types) == 1:
            results.append(Value(types[0], name))
        else:
            results += [Value(type, f"{name}#{index}") for index, type in enumerate(types)]
        location = origin.location if origin else NOWHERE
        instruction = Instruction(
            op, [*operands], results, attrs, regions, name, location, self.frontend, origin
        )
        self.region.instructions.append(instruction)
        if (instruction.traits if op == "custom_call" else traits).collective:
            self.communicated(instruction)
        return results

    def communicated(self, collective: Instruction) -> None:
        """A hook, called once for each new collective."""

    def emit(
        self, op: str, operands: Sequence[Value], type: TensorType, reducer: str = "", **attrs: Any
    ) -> Value:
        """One instruction with one result. `reducer` names the op of its combining region, if it has one."""
        regions = [reducer_region(reducer, type.dtype)] if reducer else ()
        return self.append(op, operands, [type], Attrs(attrs), regions)[0]

    def constant(self, value: Any, dtype: str = INDEX) -> Value:
        return self.emit("constant", [], TensorType(dtype, np.shape(value)), value=Literal.of(value, dtype))

    def poison(self, dtype: str) -> Value:
        return self.constant(poison(number_type(dtype)), dtype)

    def identity(self, reducer: str, dtype: str) -> Value:
        return self.constant(identity_of(reducer, number_type(dtype)), dtype)

    def iota(self, size: int) -> Value:
        return self.emit("iota", [], TensorType(INDEX, (size,)), iota_dimension=0)

    def axis_index(self, groups: Groups) -> Value:
        """Each device's place in its group."""
        if not groups.axes:
            return self.constant(0)
        return self.emit("axis_index", [], TensorType(INDEX), groups=groups)

    def offset(self, groups: Groups, shard_size: int) -> Value:
        """Where each device's shard starts."""
        return self.apply("multiply", self.axis_index(groups), shard_size)

    def positions(self, groups: Groups, shard_size: int) -> Value:
        """The global index of each element of a shard, along one dim."""
        return self.apply("add", self.iota(shard_size), self.offset(groups, shard_size))

    def lookup(self, groups: Groups, table: Mapping[int, int], default: int | None = None) -> Value:
        """A number for each place in the group. With no default, places that are left out may get any."""
        filler = next(iter(table.values())) if default is None else default
        entries = np.full(groups.size, filler)
        entries[list(table)] = list(table.values())
        if (entries == entries[0]).all():
            return self.constant(entries[0])
        return self.reshape(self.dynamic_slice(self.constant(entries), 0, self.axis_index(groups), 1), ())

    def full(self, type: TensorType, value: Value) -> Value:
        """A scalar repeated to a shape. Any other value is returned as it is."""
        return self.broadcast(value, type.shape, ()) if type.shape and not value.shape else value

    def broadcast(self, value: Value, shape: tuple[int, ...], dims: Sequence[int]) -> Value:
        if value.shape == shape:
            return value
        type = TensorType(value.type.dtype, shape)
        return self.append("broadcast_in_dim", [value], [type], _along(tuple(dims)))[0]

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        type = value.type.with_shape(shape)
        return value if type == value.type else self.emit("reshape", [value], type)

    def convert(self, value: Value, dtype: str) -> Value:
        type = TensorType(dtype, value.shape)
        return value if type == value.type else self.emit("convert", [value], type)

    def apply(self, op: str, left: Value, right: Value | int) -> Value:
        """A binary elementwise op. `right` may be a scalar or a number."""
        return self.emit(op, [left, self._like(left, right)], left.type)

    def compare(self, direction: str, left: Value, right: Value | int) -> Value:
        operands = [left, self._like(left, right)]
        return self.emit("compare", operands, TensorType("pred", left.shape), comparison_direction=direction)

    def within(self, value: Value, low: Value | int, high: Value | int) -> Value:
        return self.apply("and", self.compare("GE", value, low), self.compare("LT", value, high))

    def clamp_index(self, index: Value, low: int, high: int) -> Value:
        """Clamped in its own type first, since narrowing could wrap it back into range."""
        least, greatest = integer_range(index.type.numpy)
        raised = self.apply("maximum", index, max(low, least))
        return self.convert(self.apply("minimum", raised, min(high, greatest)), INDEX)

    def select(self, condition: Value, chosen: Value, otherwise: Value) -> Value:
        operands = [self.full(chosen.type, condition), chosen, self.full(chosen.type, otherwise)]
        return self.emit("select", operands, chosen.type)

    def select_along(self, dim: int, condition: Value, chosen: Value, otherwise: Value) -> Value:
        """`condition` is a vector along `dim`."""
        return self.select(self.broadcast(condition, chosen.shape, (dim,)), chosen, otherwise)

    def on_first(self, groups: Groups, value: Value, otherwise: Value) -> Value:
        """Keep a value on one device of each group, so that a reduction counts it once."""
        if not groups.axes:
            return value
        return self.select(self.compare("EQ", self.axis_index(groups), 0), value, otherwise)

    def slice(self, value: Value, dim: int, start: int, limit: int) -> Value:
        type, rank = value.type.with_dim(dim, limit - start), value.type.rank
        if type == value.type:
            return value
        starts, limits = _only_at(rank, dim, start), value.type.with_dim(dim, limit).shape
        return self.emit(
            "slice", [value], type, start_indices=starts, limit_indices=limits, strides=(1,) * rank
        )

    def dynamic_slice(self, value: Value, dim: int, start: Value, size: int) -> Value:
        starts = [start if other == dim else self.constant(0) for other in range(value.type.rank)]
        type = value.type.with_dim(dim, size)
        return self.emit("dynamic_slice", [value, *starts], type, slice_sizes=type.shape)

    def slice_at(self, value: Value, dim: int, groups: Groups, starts: Mapping[int, int], size: int) -> Value:
        """A slice whose start depends on the device's place in its group."""
        if len(distinct := set(starts.values())) == 1:
            return self.slice(value, dim, start := distinct.pop(), start + size)
        return self.dynamic_slice(value, dim, self.lookup(groups, starts), size)

    def pad(
        self, value: Value, dim: int, low: int, high: int, interior: int = 0, fill: Value | None = None
    ) -> Value:
        """Pads with poison unless told otherwise."""
        if not (low or high or interior):
            return value
        size, rank = value.shape[dim], value.type.rank
        return self.emit(
            "pad",
            [value, fill or self.poison(value.type.dtype)],
            value.type.with_dim(dim, low + size + max(size - 1, 0) * interior + high),
            edge_padding_low=_only_at(rank, dim, low),
            edge_padding_high=_only_at(rank, dim, high),
            interior_padding=_only_at(rank, dim, interior),
        )

    def concatenate(self, values: Sequence[Value], dim: int) -> Value:
        type = values[0].type.with_dim(dim, sum(value.shape[dim] for value in values))
        return values[0] if len(values) == 1 else self.emit("concatenate", values, type, dimension=dim)

    def _like(self, model: Value, value: Value | int) -> Value:
        return self.full(
            model.type, value if isinstance(value, Value) else self.constant(value, model.type.dtype)
        )


@cache
def _along(dims: tuple[int, ...]) -> Attrs:
    return Attrs(broadcast_dimensions=dims)


def _bodies(op: str, regions: Sequence[Region]) -> list[object]:
    """Two combiners are equal if they name the same reducer. Other regions compare by identity."""
    return [(op != "while" and len(own.params) == 2 and reducers_of(own)) or own for own in regions]


def _only_at(rank: int, dim: int, number: int) -> tuple[int, ...]:
    return tuple(number if other == dim else 0 for other in range(rank))
