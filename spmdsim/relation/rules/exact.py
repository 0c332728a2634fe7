"""Arithmetic on what depends only on device ids, iotas and constants. The runtime's kernels do it."""

from functools import reduce

import numpy as np

from spmdsim.ir import Attrs, Instruction, TensorType, Value
from spmdsim.ir.types import integer_range, numpy_type
from spmdsim.relation import index_maps as maps
from spmdsim.relation.facts import LARGEST_EXACT
from spmdsim.relation.index_maps import IndexMap, Line, RawLine
from spmdsim.relation.tables import ZERO, Array, compact, memo, with_rank
from spmdsim.runtime.machine import Machine
from spmdsim.runtime.registry import KERNELS


def bounds_of(dtype: str) -> tuple[int, int]:
    return integer_range(numpy_type(dtype))


@memo
def fits_type(map: IndexMap, dtype: str) -> bool:
    low, high = bounds_of(dtype)
    least = map.offset.array.min() + sum(int(line.steps.array.min()) for line in map.lines)
    most = map.offset.array.max() + sum(int(line.steps.array.max()) for line in map.lines)
    return bool(max(low, -LARGEST_EXACT) <= least and most <= min(high, LARGEST_EXACT))


def run_kernel(
    machine: Machine, op: str, attrs: Attrs, dtype: str, arrays: list[Array], dtypes: tuple[str, ...]
) -> Array:
    operands = [Value(TensorType(own, (2,))) for own in dtypes]
    kernel = KERNELS[op](Instruction(op, operands, [Value(TensorType(dtype, (2,)))], attrs), machine)
    typed = [with_rank(array, machine.lead + 1).astype(numpy_type(own)) for array, own in zip(arrays, dtypes)]
    with np.errstate(all="ignore"):
        return kernel(*typed)


@memo
def evaluate(
    machine: Machine,
    op: str,
    attrs: Attrs,
    dtype: str,
    operands: tuple[IndexMap, ...],
    dtypes: tuple[str, ...],
) -> IndexMap | None:
    """The operands cover one region. None if the result is not a sum of one table for each dim."""
    region = operands[0]
    dims = [
        dim for dim in range(len(region.lines)) if any(own.lines[dim].steps is not ZERO for own in operands)
    ]
    if len(dims) > 1 or op not in KERNELS:
        result = _linear(op, operands)
        return result if result and dtype != "pred" and fits_type(result, dtype) else None
    arrays = [own.offset.array + (own.lines[dims[0]].steps.array if dims else 0) for own in operands]
    numbers = compact(run_kernel(machine, op, attrs, dtype, arrays, dtypes))
    if np.abs(numbers.astype(float)).max() > LARGEST_EXACT:
        return None
    numbers = numbers.astype(np.int64)
    lines = (
        RawLine(line.size, numbers, line.mask.array) if dim in dims else Line(line.size, ZERO, line.mask)
        for dim, line in enumerate(region.lines)
    )
    return maps.build(lines, ZERO.array if dims else numbers, region.devices.array)


def _linear(op: str, operands: tuple[IndexMap, ...]) -> IndexMap | None:
    if op == "multiply":
        for one, other in (operands, operands[::-1]):
            if (
                all(line.steps is ZERO for line in other.lines)
                and fits_type(one, "s32")
                and fits_type(other, "s32")
            ):
                return _weighted([(one, other.offset.array)])
    signs = {"add": (1, 1), "subtract": (1, -1), "negate": (-1,), "convert": (1,)}.get(op)
    return _weighted([(own, np.array(sign)) for own, sign in zip(operands, signs)]) if signs else None


def _weighted(parts: list[tuple[IndexMap, Array]]) -> IndexMap:
    region = parts[0][0]
    lines = (
        RawLine(
            line.size, reduce(np.add, [own.lines[dim].steps.array * k for own, k in parts]), line.mask.array
        )
        for dim, line in enumerate(region.lines)
    )
    return maps.build(lines, reduce(np.add, [own.offset.array * k for own, k in parts]), region.devices.array)


@memo
def by_truth(map: IndexMap) -> tuple[IndexMap, IndexMap] | None:
    """The regions where an exact predicate holds, and where it does not."""
    dims = [dim for dim, line in enumerate(map.lines) if line.steps is not ZERO]
    if len(dims) > 1:
        return None
    truth = (map.offset.array + (map.lines[dims[0]].steps.array if dims else 0)) != 0
    everywhere = maps.within(maps.repeating(map.shape), map)
    if not dims:
        return maps.on_devices(everywhere, truth), maps.on_devices(everywhere, ~truth)
    holds, fails = (maps.within(everywhere, maps.along(map.shape, dims[0], own)) for own in (truth, ~truth))
    return holds, fails
