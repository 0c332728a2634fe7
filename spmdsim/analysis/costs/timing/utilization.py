"""The arithmetic that a model needs, however it is run. MFU compares that with what the chips could do."""

import math
from collections.abc import Iterable, Iterator

from spmdsim.analysis.costs.arithmetic import flops
from spmdsim.analysis.costs.timing.compute import multiplies
from spmdsim.analysis.costs.traffic import trip_count
from spmdsim.analysis.layers import Layers
from spmdsim.ir import Instruction, Region
from spmdsim.source.scopes import read_scope
from spmdsim.spmd.program import DeviceProgram


def model_flops(program: DeviceProgram) -> float:
    """Of one device's share of the global program: its matmuls, less those recomputed or masked out."""
    source = program.source

    def of(ops: Iterable[Instruction]) -> float:
        total = 0.0
        for op in ops:
            if read_scope(op.location.scope).phase == "recomputed":
                continue
            if not _is_nested(op):
                attention = op.traits.attention and op.traits.attention(op)
                total += attention.model_flops if attention else flops(op)
                continue
            runs = trip_count(op) if op.op == "while" else 1
            if op.op == "manual":
                runs = math.prod(source.mesh.sizes.get(axis, 1) for axis in op.attrs["manual_axes"])
            total += (1 if runs is None else runs) * sum(of(_counted(region)) for region in op.regions)
        return total

    counted = Layers.of(program).select(lambda own: _counted(own.source.main))
    return of(counted) / (1 if source.is_partitioned else source.devices)


def _counted(region: Region) -> Iterator[Instruction]:
    return (op for op in region.instructions if _is_nested(op) or multiplies(op))


def _is_nested(op: Instruction) -> bool:
    return bool(op.regions) and op.traits.control_flow
