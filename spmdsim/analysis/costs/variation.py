"""The IR's `variation`, in the names of mesh axes."""

from collections.abc import Iterable
from functools import cache

from spmdsim.analysis.costs.traffic import axes_along
from spmdsim.analysis.layers import Layers
from spmdsim.ir import Attrs, Value
from spmdsim.ir.variation import Mask, mask_of, variation
from spmdsim.sharding import Axis
from spmdsim.spmd.program import DeviceProgram

Varying = dict[Value, frozenset[str]]


def varying_axes(partitioned: DeviceProgram) -> Varying:
    """It errs towards varying: along an axis that is not listed, the devices surely agree."""
    return Layers.of(partitioned).table(_varying_axes)


def _varying_axes(partitioned: DeviceProgram) -> Varying:
    mesh, main = partitioned.module.mesh, partitioned.module.main
    names = list(mesh.sizes)

    def bits(axes: Iterable[Axis]) -> Mask:
        return mask_of(names.index(axis.name) for axis in axes)

    @cache
    def named(mask: Mask) -> frozenset[str]:
        return frozenset(name for index, name in enumerate(names) if mask >> index & 1)

    everywhere = bits(mesh.axes)

    def group_axes(attrs: Attrs) -> tuple[Mask, Mask]:
        axes = axes_along(attrs, mesh)
        return (everywhere, 0) if axes is None else (bits(axes), bits(set(axes).intersection(mesh.axes)))

    shardings = [layout.as_sharding(mesh) for layout in partitioned.inputs]
    masks = [bits(own.all_axes()) if own.mesh == mesh else everywhere for own in shardings]
    return {value: named(mask) for value, mask in variation(main, masks, everywhere, group_axes).items()}
