"""Reductions, whole and windowed. A combiner that is one ufunc runs as that; any other is interpreted."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from spmdsim.ir import Instruction
from spmdsim.ir.ops import identity_of, reducers_of
from spmdsim.runtime.kernels.shapes import padded
from spmdsim.runtime.machine import Machine
from spmdsim.runtime.numerics import REDUCING_UFUNCS, as_rank, fold, last_dims, same_devices, widen
from spmdsim.runtime.registry import Kernel, register_kernel

Array = np.ndarray

_SHORT_ROW = 32
_PAIRWISE_BLOCK = 128
"""numpy adds up a longer row by halves, which rounds less than `einsum` does."""


@register_kernel("reduce")
def reduce(op: Instruction, machine: Machine) -> Kernel:
    lead, count, rank = machine.lead, len(op.results), op.result.type.rank
    axes = tuple(lead + dim for dim in sorted(op.attrs["dimensions"]))
    dtypes = [value.type.numpy for value in op.results]
    length = math.prod(op.operands[0].shape[dim] for dim in op.attrs["dimensions"])
    if not length:
        return lambda *arrays: [
            np.broadcast_to(as_rank(x, rank), x.shape + op.result.shape) for x in arrays[count:]
        ]
    if reducers := reducers_of(op.regions[0]):

        def with_ufunc(name: str, dtype: np.dtype, x: Array, init: Array) -> Array:
            ufunc, x = REDUCING_UFUNCS[name], widen(x.astype(dtype, copy=False))
            return ufunc(_reduced(ufunc, x, axes), as_rank(widen(init), rank)).astype(dtype, copy=False)

        return lambda *arrays: list(map(with_ufunc, reducers, dtypes, arrays, arrays[count:]))
    combine = machine.elementwise(op.regions[0])

    def interpreted(*arrays: Array) -> list[Array]:
        moved = (np.moveaxis(x, axes, range(-len(axes), 0)) for x in arrays[:count])
        flat = [
            x.reshape(*x.shape[: lead + rank], length).astype(dtype, copy=False)
            for x, dtype in zip(moved, dtypes)
        ]
        return combine(*(as_rank(init, rank) for init in arrays[count:]), *fold(combine, flat, -1))

    return interpreted


def _reduced(ufunc: np.ufunc, x: Array, axes: tuple[int, ...]) -> Array:
    """numpy starts a loop for each row, so short rows go to `einsum`, or are halved all in one loop."""
    is_by_row = axes == (x.ndim - 1,)
    if is_by_row and ufunc is np.add and x.dtype.kind == "f" and x.shape[-1] <= _PAIRWISE_BLOCK:
        return np.einsum("...i->...", x)
    is_many_short = is_by_row and x.shape[-1] <= _SHORT_ROW and x.size >= _SHORT_ROW**3
    while is_many_short and x.flags.c_contiguous and x.shape[-1] % 2 == 0:
        flat = x.reshape(-1)
        x = ufunc(flat[::2], flat[1::2]).reshape(*x.shape[:-1], -1)
    return x[..., 0] if is_many_short and x.shape[-1] == 1 else ufunc.reduce(x, axes, x.dtype)


def _taps(op: Instruction, outputs: tuple[int, ...]) -> list[list[slice]]:
    """For each dim and each place in the window: the padded input's elements, one per output."""
    gaps = op.attrs.get("window_dilations", (1,) * len(outputs))
    return [
        [slice(tap * gap, tap * gap + count * stride, stride) for tap in range(size)]
        for size, gap, stride, count in zip(
            op.attrs["window_dimensions"], gaps, op.attrs["window_strides"], outputs
        )
    ]


def _each_tap(op: Instruction, outputs: tuple[int, ...]) -> Iterator[Any]:
    return ((..., *slices) for slices in product(*_taps(op, outputs)))


@register_kernel("reduce_window")
def reduce_window(op: Instruction, machine: Machine) -> Kernel:
    """As in XLA, the initial value counts once per window, and padding not at all."""
    count, shape, outputs = len(op.results), op.operands[0].shape, op.result.shape
    edges, dilations, rank = op.attrs["padding"], op.attrs["base_dilations"], len(outputs)
    taps = _taps(op, outputs)

    def with_ufunc(name: str, x: Array, init: Array) -> Array:
        """Such a reduction can be taken one dim at a time."""
        ufunc, x = REDUCING_UFUNCS[name], widen(x)
        for dim, size in enumerate(shape):
            axis, later = dim - rank, rank - dim - 1
            unit_steps = (
                dilations[dim] == op.attrs["window_strides"][dim] == op.attrs["window_dilations"][dim] == 1
            )
            if unit_steps and len(taps[dim]) == size and edges[dim] in ((size - 1, 0), (0, size - 1)):
                flipped = () if edges[dim][0] else (axis,)
                x = np.flip(ufunc.accumulate(np.flip(x, flipped), axis, x.dtype), flipped)
                continue
            x = padded(
                x, identity_of(name, x.dtype), [edges[dim], *[(0, 0)] * later], [dilations[dim], *[1] * later]
            )
            total, *others = (last_dims(x, [tap, *[slice(None)] * later]) for tap in taps[dim])
            for other in others:
                total = ufunc(total, other)
            x = total
        return ufunc(x, as_rank(widen(init), rank)).astype(init.dtype, copy=False)

    if reducers := reducers_of(op.regions[0]):
        return lambda *arrays: list(map(with_ufunc, reducers, arrays, arrays[count:]))
    combine = machine.elementwise(op.regions[0])

    def interpreted(*arrays: Array) -> list[Array]:
        inputs = [padded(x, init, edges, dilations) for x, init in zip(arrays, arrays[count:])]
        real = padded(np.ones(shape, bool), np.array(False), edges, dilations)
        totals = [as_rank(init, rank) for init in arrays[count:]]
        for tap in _each_tap(op, outputs):
            combined = combine(*totals, *(x[tap] for x in inputs))
            totals = [np.where(real[tap], new, old) for new, old in zip(combined, totals)]
        return totals

    return interpreted


@register_kernel("select_and_scatter")
def select_and_scatter(op: Instruction, machine: Machine) -> Kernel:
    keeps, combine = map(machine.elementwise, op.regions)
    edges, shape, ones = op.attrs["padding"], op.result.shape, [1] * op.result.type.rank
    taps = list(_each_tap(op, op.operands[1].shape))

    def run(*arrays: Array) -> Array:
        x, source, init = same_devices(arrays, machine.lead)
        x, real = padded(x, init, edges, ones), padded(np.ones(shape, bool), np.array(False), edges, ones)
        result = np.broadcast_to(as_rank(init, len(shape)), x.shape).copy()
        if source.size:
            best, winner = x[taps[0]], np.full(source.shape, -1)
            for number, tap in enumerate(taps):
                wins = real[tap] & ((winner < 0) | ~keeps(best, x[tap])[0])
                best, winner = np.where(wins, x[tap], best), np.where(wins, number, winner)
            # Later places in the window belong to earlier sources, and XLA takes the sources in order.
            for number, tap in reversed(list(enumerate(taps))):
                result[tap] = np.where(winner == number, combine(result[tap], source)[0], result[tap])
        return padded(result, init, [(-low, -high) for low, high in edges], ones)

    return run


@register_kernel("scan")
def scan(op: Instruction, machine: Machine) -> Kernel:
    """The body takes a row of each input and the carries, and gives a row of each output and the carries."""
    region, lead = op.regions[0], machine.lead
    body, axis = machine.compile(region, watched=False), lead + op.attrs["dimension"]
    inputs = sum(whole.type != row.type for whole, row in zip(op.operands, region.params))
    outputs = [whole.type for whole, row in zip(op.results, region.outputs) if whole.type != row.type]
    length = (op.operands[0] if inputs else op.results[0]).shape[axis - lead] if inputs or outputs else 0
    positions = range(op.attrs.get("scan_dim_size", length))[:: -1 if op.attrs.get("is_reverse") else 1]

    def run(*arrays: Array) -> list[Array]:
        devices = np.broadcast_shapes((1,) * lead, *(array.shape[:lead] for array in arrays))
        stacks, carries = [np.empty(devices + type.shape, type.numpy) for type in outputs], arrays[inputs:]
        for position in positions:
            results = body(*(x.take(position, axis) for x in arrays[:inputs]), *carries)
            for stack, row in zip(stacks, results):
                np.moveaxis(stack, axis, 0)[position] = row
            carries = tuple(results[len(stacks) :])
        return [*stacks, *carries]

    return run
