"""How large the runtime's arrays will be, known from the program alone."""

from collections.abc import Sequence
from functools import cache, cached_property

from spmdsim.ir import Attrs, Module, Value
from spmdsim.ir.variation import Mask, mask_of, variation
from spmdsim.sharding.grid import Grid, Groups


class Storage:
    """A value is stored once for each device that may hold different data. Masks are of `grid`'s axes."""

    def __init__(self, module: Module, grid: Grid, inputs: Sequence[Groups]) -> None:
        """`inputs` has, for each parameter, the devices that are given different data."""
        self.module, self.grid, self._inputs = module, grid, inputs
        self._everywhere = mask_of(range(len(grid.sizes)))
        self.along = cache(self._along)
        self.copies = cache(self._copies)
        self._bytes_of = cache(lambda type, mask: type.numpy_bytes * self.copies(mask))

    @cached_property
    def varies(self) -> dict[Value, Mask]:
        masks = (self._everywhere if (own := self.along(groups)) is None else own for groups in self._inputs)
        return variation(self.module.main, masks, self._everywhere, self._group_axes)

    def nbytes(self, value: Value) -> int:
        """The size of an array that holds the value for all devices."""
        return self._bytes_of(value.type, self.varies[value])

    def _along(self, groups: Groups) -> Mask | None:
        aligned = groups.on(self.grid)
        return mask_of(aligned.axes) if aligned else None

    def _copies(self, mask: Mask) -> int:
        return self.grid.size([axis for axis in range(len(self.grid.sizes)) if mask >> axis & 1])

    def _group_axes(self, attrs: Attrs) -> tuple[Mask, Mask]:
        """Where groups follow no axes of the grid, the runtime gives every device an entry of its own."""
        axes = self.along(attrs["groups"])
        return (self._everywhere, 0) if axes is None else (axes, axes)
