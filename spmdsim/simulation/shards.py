"""Between whole arrays and the runtime's per-device ones. This is where layouts meet data."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from spmdsim.ir import TensorType
from spmdsim.ir.types import poison
from spmdsim.runtime import Machine
from spmdsim.runtime.kernels.shapes import padded
from spmdsim.runtime.numerics import REDUCING_UFUNCS, agree, as_rank, last_dims, widen
from spmdsim.sharding import Grid, Groups
from spmdsim.spmd import Layout, identity_of


class Assembled(NamedTuple):
    array: np.ndarray
    replica_mismatch: tuple[int, int] | None = None
    """Two devices that should hold the same shard and do not. `array` follows the first."""


def layout_groups(layout: Layout) -> list[Groups]:
    return [Groups(layout.grid, axes) for axes in (*layout.dims, layout.pending)]


def distribute(array: np.ndarray, layout: Layout, machine: Machine) -> np.ndarray:
    """Each device's shard. Padding is poisoned, as is what a device should not hold at all."""
    rank, local = array.ndim, layout.local_shape(array.shape)
    if any(layout.dims):
        tiles = [layout.tiles(dim) for dim in range(rank)]
        edges = [(0, count * size - extent) for count, size, extent in zip(tiles, local, array.shape)]
        shards = _blocks(padded(array, poison(array.dtype), edges, [1] * rank), layout, local, machine)
    else:
        shards = array.reshape((1,) * machine.lead + array.shape)
    if layout.pending:
        first = machine.index(Groups(layout.grid, layout.pending)) == 0
        shards = np.where(as_rank(first, rank), shards, identity_of(layout.reducer, array.dtype))
    if layout.device is not None:
        shards = np.where(
            as_rank(machine.grid.device_ids() == layout.device, rank), shards, poison(array.dtype)
        )
    return shards


def _blocks(whole: np.ndarray, layout: Layout, local: tuple[int, ...], machine: Machine) -> np.ndarray:
    """A view, if the layout follows the machine's axes."""
    rank = len(local)
    if (view := _as_view(layout, local, machine.grid)) is not None:
        return whole.reshape(view[0]).transpose(view[1])
    blocks = whole.reshape([size for dim in range(rank) for size in (layout.tiles(dim), local[dim])])
    blocks = blocks.transpose(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2))
    return blocks[tuple(machine.index(layout.groups(dim)) for dim in range(rank))]


@lru_cache(maxsize=2**10)
def _as_view(layout: Layout, local: tuple[int, ...], grid: Grid) -> tuple[list[int], list[int]] | None:
    """A shape that has a dim for each axis of the grid, and the order that puts those first."""
    lead, sizes = len(grid.sizes), dict[int, int]()
    for dim, size in enumerate(local):
        if (groups := layout.groups(dim).on(grid)) is None:
            return None
        sizes |= {axis: grid.sizes[axis] for axis in groups.axes} | {lead + dim: size}
    sizes |= {axis: 1 for axis in range(lead) if axis not in sizes}
    return [*sizes.values()], np.argsort([*sizes]).tolist()


def assemble(shards: np.ndarray, type: TensorType, layout: Layout, machine: Machine) -> Assembled:
    """The whole array, with every replica of every shard compared."""
    lead, ids = machine.lead, machine.grid.device_ids()
    if layout.device is not None:
        owner = tuple(np.argwhere(ids == layout.device)[0])
        return Assembled(np.array(np.broadcast_to(shards, ids.shape + type.shape)[owner]))
    if (whole := _from_blocks(shards, layout, machine)) is not None:
        return Assembled(last_dims(whole, map(slice, type.shape)))
    part = machine.index(Groups(layout.grid, layout.pending + layout.axes))
    devices = np.broadcast_shapes(part.shape, shards.shape[:lead])
    # One row per part, and one column per replica that the array stores apart.
    by_part = np.argsort(np.broadcast_to(part, devices), axis=None, kind="stable")
    holders = by_part.reshape(int(part.max()) + 1, -1)
    stored = np.broadcast_to(shards, devices + shards.shape[lead:])
    replicas = (_stitch(stored[np.unravel_index(column, devices)], type, layout) for column in holders.T)
    first = next(replicas)
    for column, other in enumerate(replicas, 1):
        if not (same := agree(first, other)).all():
            row = _part_holding(np.argwhere(~same)[0], type, layout)
            one, another = ids[np.unravel_index(holders[row, [0, column]], devices)].tolist()
            return Assembled(_combine(first, layout), (one, another))
    return Assembled(_combine(first, layout))


def _from_blocks(shards: np.ndarray, layout: Layout, machine: Machine) -> np.ndarray | None:
    """The inverse of `_blocks`, as a copy, if each shard is stored once and so has no replica to check."""
    local = shards.shape[machine.lead :]
    if layout.pending or (view := _as_view(layout, local, machine.grid)) is None:
        return None
    whole = np.empty([layout.tiles(dim) * size for dim, size in enumerate(local)], shards.dtype)
    blocks = whole.reshape(view[0]).transpose(view[1])
    if blocks.shape != shards.shape:
        return None
    blocks[...] = shards
    return whole


def _part_holding(index: np.ndarray, type: TensorType, layout: Layout) -> int:
    """Which of `_stitch`'s parts an element of its result came from."""
    counts = [layout.grid.size(axes) for axes in (layout.pending, *layout.dims)]
    return int(np.ravel_multi_index(tuple(index // (1, *layout.local_shape(type.shape))), counts))


def _stitch(parts: np.ndarray, type: TensorType, layout: Layout) -> np.ndarray:
    """From [part, *local] to [pending part, *global], without padding."""
    rank, local = type.rank, parts.shape[1:]
    tiles, pending = [layout.tiles(dim) for dim in range(rank)], layout.grid.size(layout.pending)
    interleaved = [axis for dim in range(rank) for axis in (1 + dim, 1 + rank + dim)]
    whole = parts.reshape(pending, *tiles, *local).transpose(0, *interleaved)
    whole = whole.reshape(pending, *(count * size for count, size in zip(tiles, local)))
    return whole[(slice(None), *map(slice, type.shape))]


def _combine(parts: np.ndarray, layout: Layout) -> np.ndarray:
    if not layout.pending:
        return parts[0, ...]
    wide = widen(parts)
    return np.asarray(REDUCING_UFUNCS[layout.reducer].reduce(wide, 0, wide.dtype)).astype(parts.dtype)
