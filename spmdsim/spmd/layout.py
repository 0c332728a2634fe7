"""Layouts: shardings as the partitioner sees them, on a grid whose every axis has a prime size.

With prime axes there are no sub-axes to reason about: a mesh axis of 4 is two grid axes of 2.
"""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from spmdsim.ir import Module, TensorType
from spmdsim.sharding import Axes, Dim, Grid, Groups, Mesh, Sharding
from spmdsim.sharding.grid import cuts_of
from spmdsim.sharding.tiles import anonymous_mesh, common_cuts

GridAxes = tuple[int, ...]


def ceil_div(size: int, parts: int) -> int:
    return -(-size // parts)


class Layout(NamedTuple):
    """Shards all have one shape. Where a dim does not divide, the last ones end in padding."""

    grid: Grid
    dims: tuple[GridAxes, ...]
    pending: GridAxes = ()
    """Along these axes devices hold partial results, which `reducer` has yet to combine."""
    reducer: str = "add"
    device: int | None = None
    """The only device that holds the value, if there is one."""

    @staticmethod
    def whole(grid: Grid, rank: int) -> "Layout":
        return Layout(grid, ((),) * rank)

    @property
    def axes(self) -> GridAxes:
        return sum(self.dims, ())

    @property
    def is_whole(self) -> bool:
        """Whether a device that holds any of the value holds all of it."""
        return not self.pending and not any(self.dims)

    def tiles(self, dim: int) -> int:
        return self.grid.size(self.dims[dim])

    def groups(self, dim: int) -> Groups:
        return Groups(self.grid, self.dims[dim])

    def with_dim(self, dim: int, axes: GridAxes) -> "Layout":
        dims = (*self.dims[:dim], axes, *self.dims[dim + 1 :])
        return Layout(self.grid, dims, self.pending, self.reducer, self.device)

    def with_pending(self, axes: Iterable[int], reducer: str = "") -> "Layout":
        pending = tuple(sorted(axes))
        reducer = (reducer or self.reducer) if pending else "add"
        return Layout(self.grid, self.dims, pending, reducer, self.device)

    def local_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        size = self.grid.size
        return tuple([ceil_div(n, size(axes)) if axes else n for n, axes in zip(shape, self.dims)])

    def local_type(self, type: TensorType) -> TensorType:
        return _local_type(self, type) if any(self.dims) else type

    def local_size(self, shape: tuple[int, ...]) -> int:
        return math.prod(self.local_shape(shape))

    @lru_cache(maxsize=2**12)  # noqa: B019, since a layout is plain data
    def as_sharding(self, mesh: Mesh) -> Sharding:
        """In the axes of `mesh` if it can express this layout, else in anonymous ones."""
        if self.device is not None:
            return Sharding(Mesh((), (self.device,)), ())
        own = anonymous_mesh(self.grid.sizes, self.grid.order)

        def named(axes: GridAxes) -> Axes:
            return tuple(own.axes[axis] for axis in axes)

        dims = tuple(Dim(named(axes)) for axes in self.dims)
        sharding = Sharding(own, dims, unreduced=named(self.pending), reducer=self.reducer)
        return sharding.on(mesh) or sharding


@lru_cache(maxsize=2**12)
def _local_type(layout: Layout, type: TensorType) -> TensorType:
    """Every layer of a model asks for the same few."""
    return TensorType(type.dtype, layout.local_shape(type.shape))


class Layouts:
    """Turns a module's shardings into layouts, on one grid wherever they allow it."""

    def __init__(self, module: Module) -> None:
        mesh, values = module.mesh, (*module.main.values(), *module.results)
        # Most values share a few objects, which are slow to hash.
        used = dict.fromkeys({id(value.sharding): value.sharding for value in values}.values())
        spread = [sharding for sharding in used if sharding and sharding.mesh.count == module.devices]
        whole_axes = Sharding(mesh, tuple(Dim((axis,)) for axis in mesh.axes))
        cuts, _ = common_cuts([whole_axes, *spread], mesh.device_ids, module.devices)
        self.grid = _shared(Grid.from_cuts(cuts, module.devices, mesh.device_ids).in_primes())

    def of(self, sharding: Sharding | None, rank: int) -> Layout:
        return _layout(self.grid, sharding, rank)


@lru_cache(maxsize=2**6)
def _shared(grid: Grid) -> Grid:
    """One object for equal grids, so that the layouts in caches that outlive a plan compare at no cost."""
    return grid


@lru_cache(maxsize=2**12)
def _layout(grid: Grid, sharding: Sharding | None, rank: int) -> Layout:
    if sharding is None or sharding.is_replicated:
        return Layout.whole(grid, rank)
    mesh, devices = sharding.mesh, grid.count
    mesh.require_within(devices)
    if mesh.device is not None:
        return Layout.whole(grid, rank)._replace(device=mesh.device if devices > 1 else None)
    digits = [mesh.digits(axes) for axes in (*(dim.axes for dim in sharding.dims), sharding.unreduced)]
    if any(grid.axes_for(own, mesh.device_ids) is None for own in digits):
        cuts = cuts_of(digit for own in digits for digit in own)
        grid = _shared(Grid.from_cuts(cuts, devices, mesh.device_ids).in_primes())
    *dims, pending = (grid.axes_for(own, mesh.device_ids) or () for own in digits)
    return Layout(grid, tuple(dims)).with_pending(pending, sharding.reducer)
