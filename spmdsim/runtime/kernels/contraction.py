"""Dots and convolutions, as batched matrix products."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from spmdsim.ir import Instruction
from spmdsim.ir.ops import ragged_outer_dims
from spmdsim.ir.types import kind_of
from spmdsim.runtime.kernels.shapes import padded
from spmdsim.runtime.machine import Machine
from spmdsim.runtime.numerics import as_rank, convert, last_dims, sliding_windows, working_type
from spmdsim.runtime.registry import Kernel, register_kernel
from spmdsim.runtime.reuse import allocates
from spmdsim.runtime.sums import Members, spread, sums_devices

Pairs = Sequence[tuple[int, int]]
Shape = tuple[int, ...]


class _Regrouping(NamedTuple):
    order: list[int]
    shape: list[int]


def contract(x: np.ndarray, y: np.ndarray, lead: int, batch: Pairs, summed: Pairs) -> np.ndarray:
    """A dot_general on every device."""
    of_x, of_y, back = _regroupings(x.shape, y.shape, lead, tuple(batch), tuple(summed))
    left, right = _as_matrices(x, of_x), _as_matrices(y, of_y)
    product = left * right if left.shape[-1] == 1 else np.matmul(left, right, order="C")
    return product.reshape(back.shape).transpose(back.order)


def _as_matrices(array: np.ndarray, regrouping: _Regrouping) -> np.ndarray:
    matrices = array.transpose(regrouping.order).reshape(regrouping.shape)
    suits_blas = min(matrices.strides[-2:]) == matrices.itemsize
    return matrices if suits_blas else np.ascontiguousarray(matrices)


@lru_cache(maxsize=2**10)
def _regroupings(x: Shape, y: Shape, lead: int, batch: Pairs, summed: Pairs) -> tuple[_Regrouping, ...]:
    """From each operand to a stack of matrices, and from their product to the result.

    A device dim along which only one side varies joins that side's rows or columns. Each device's
    result is the same as if it had worked alone, and BLAS gets a few large products instead of many small.
    """
    devices = range(lead)
    both = [axis for axis in devices if x[axis] == y[axis]]
    x_only, y_only = ([axis for axis in devices if a[axis] > b[axis]] for a, b in ((x, y), (y, x)))

    def to_matrices(
        shape: Shape, side: int, own: list[int], idle: list[int]
    ) -> tuple[_Regrouping, list[int]]:
        stack, inner = ([lead + pair[side] for pair in pairs] for pairs in (batch, summed))
        free = own + [axis for axis in range(lead, len(shape)) if axis not in stack and axis not in inner]
        first, second = (free, inner) if side == 0 else (inner, free)
        # The stack keeps its dims, since merging them would often take a copy.
        sizes = [shape[axis] for axis in both + stack]
        sizes += [math.prod([shape[axis] for axis in group]) for group in (first, second)]
        return _Regrouping(idle + both + stack + first + second, sizes), free

    (left, rows), (right, columns) = to_matrices(x, 0, x_only, y_only), to_matrices(y, 1, y_only, x_only)
    stacked = both + [lead + pair[0] for pair in batch]
    shape = [x[axis] for axis in stacked + rows] + [y[axis] for axis in columns]
    labels = stacked + rows + columns
    order = [labels.index(axis) for axis in devices]
    order += [place for place, axis in enumerate(labels) if axis >= lead]
    return left, right, _Regrouping(order, shape)


def accumulator(op: Instruction) -> np.dtype:
    result = working_type(op.result.type.numpy)
    alike = [working_type(v.type.numpy) for v in op.operands[:2] if v.type.kind == kind_of(result)]
    return np.result_type(result, *alike)


def dot_dims(op: Instruction) -> tuple[Pairs, Pairs]:
    batch, summed = (
        list(zip(op.attrs[f"lhs_{role}_dimensions"], op.attrs[f"rhs_{role}_dimensions"]))
        for role in ("batching", "contracting")
    )
    return batch, summed


@register_kernel("dot_general")
@allocates
def dot_general(op: Instruction, machine: Machine) -> Kernel:
    wide, dtype, dims = accumulator(op), op.result.type.numpy, dot_dims(op)

    def run(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return contract(convert(x, wide), convert(y, wide), machine.lead, *dims).astype(dtype, copy=False)

    return run


@sums_devices(dot_general)
def summed_dot(
    op: Instruction, machine: Machine, members: Members, x: np.ndarray, y: np.ndarray
) -> np.ndarray:
    """The members' products added up are one product, in which the members are summed dims."""
    lead, wide, (batch, summed) = machine.lead, accumulator(op), dot_dims(op)
    x, y = convert(x, wide), convert(y, wide)
    for axis, count in members.items():  # what the members share need not be repeated for each
        if x.shape[axis] == 1:
            y = spread(y, {axis: count}).sum(axis, wide, keepdims=True)
        elif y.shape[axis] == 1:
            x = x.sum(axis, wide, keepdims=True)
    axes, places = list(members), range(-len(members), 0)
    x, y = (np.expand_dims(np.moveaxis(array, axes, places), axes) for array in (x, y))
    added = [(x.ndim - lead + place, y.ndim - lead + place) for place in places]
    return contract(x, y, lead, batch, [*added, *summed]).astype(op.result.type.numpy, copy=False)


@register_kernel("ragged_dot")
def ragged_dot(op: Instruction, machine: Machine) -> Kernel:
    """One dot per group, with the rows of the other groups masked."""
    lead, wide, (batch, summed) = machine.lead, accumulator(op), dot_dims(op)
    (ragged,), group_dims = op.attrs["lhs_ragged_dimensions"], op.attrs["rhs_group_dimensions"]
    if ragged in dict(batch):
        plain = dot_general(op, machine)
        return lambda x, y, sizes: plain(x, y)
    batch, summed = (
        [(left, right - sum(dim < right for dim in group_dims)) for left, right in pairs]
        for pairs in (batch, summed)
    )
    shape = op.operands[0].shape
    varying = [lead + dim for dim in (*ragged_outer_dims(op), ragged)]

    def one_group(x: np.ndarray, y: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        positions = np.arange(shape[ragged])
        inside = (start[..., None] <= positions) & (positions < end[..., None])
        inside = np.moveaxis(as_rank(inside, len(shape) - len(varying)), range(lead, inside.ndim), varying)
        return contract(np.where(inside, x, 0), y, lead, batch, summed)

    def run(x: np.ndarray, y: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        x, y, sizes = convert(x, wide), convert(y, wide), np.moveaxis(sizes.astype(np.int64), -1, 0)
        weights = np.moveaxis(y, lead + group_dims[0], 0) if group_dims else [y] * len(sizes)
        products = [
            one_group(x, own, end - size, end) for own, size, end in zip(weights, sizes, sizes.cumsum(0))
        ]
        result = np.sum(products, 0) if group_dims else np.stack(products, lead)
        return result.astype(op.result.type.numpy)

    return run


@register_kernel("convolution")
def convolution(op: Instruction, machine: Machine) -> Kernel:
    attrs, lead, wide, type = op.attrs, machine.lead, accumulator(op), op.result.type
    batch_groups, feature_groups = attrs["batch_group_count"], attrs["feature_group_count"]
    groups, spatial = batch_groups * feature_groups, type.rank - 2
    outputs = [type.shape[dim] for dim in attrs["result_dims"]]

    def canonical(array: np.ndarray, dims: tuple[int, ...]) -> np.ndarray:
        return convert(array, wide).transpose(*range(lead), *(lead + dim for dim in dims))

    def run(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        x = padded(
            canonical(x, attrs["lhs_dims"]), np.zeros((), wide), attrs["padding"], attrs["lhs_dilation"]
        )
        y = canonical(y, attrs["rhs_dims"])
        y = np.flip(y, tuple(dim - spatial for dim in range(spatial) if attrs["window_reversal"][dim]))
        y = y.reshape(*y.shape[:lead], groups, outputs[1] // groups, *y.shape[lead + 1 :])
        # To [group, batch, feature, *space]; one of the two group counts is 1.
        devices, space, features = x.shape[:lead], x.shape[lead + 2 :], y.shape[lead + 2]
        x = x.reshape(*devices, batch_groups, outputs[0], feature_groups, features, *space)
        x = np.swapaxes(x, lead + 1, lead + 2).reshape(*devices, groups, outputs[0], features, *space)
        reach = [(size - 1) * gap + 1 for size, gap in zip(y.shape[lead + 3 :], attrs["rhs_dilation"])]
        steps = [slice(None, None, step) for step in (*attrs["window_strides"], *attrs["rhs_dilation"])]
        patches = last_dims(sliding_windows(x, reach), steps)
        taps = [(2, 2), *((3 + spatial + dim, 3 + dim) for dim in range(spatial))]
        result = contract(patches, y, lead, [(0, 0)], taps)  # [group, batch, *space, feature]
        result = np.moveaxis(result, (lead, -1), (lead + 1, lead + 2)).reshape(*result.shape[:lead], *outputs)
        placed = np.moveaxis(result, range(lead, result.ndim), [lead + dim for dim in attrs["result_dims"]])
        return placed.astype(type.numpy, copy=False)

    return run
