"""The ops whose costs are not known in full, so that no total is taken for more than it is."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

from spmdsim.analysis.costs.traffic import holds_collective, trip_count
from spmdsim.analysis.layers import Layers
from spmdsim.analysis.naming import Names
from spmdsim.ir import Instruction, Region, flops
from spmdsim.ir.custom_calls import EVERY_TOTAL, LOCAL_LIBRARIES
from spmdsim.ir.traits import TRAITS, CostGap
from spmdsim.spmd.program import DeviceProgram
from spmdsim.spmd.registry import PARTITIONERS

_UNKNOWN_CALL = CostGap("spmdsim does not know this call, which may also communicate", EVERY_TOTAL)
_UNKNOWN_OP = CostGap("spmdsim does not know this op, which may also communicate", EVERY_TOTAL)
_NO_FORMULA = CostGap("spmdsim has no formula for its arithmetic")
_UNKNOWN_TRIPS = "its trip count is not a constant, so its body counts once"


@dataclass(frozen=True)
class Unpriced:
    """Ops that are alike in all but the layer that they are in."""

    op: str
    """The op's name, or a custom call's target."""
    reason: str
    affects: tuple[str, ...]
    """Some of "traffic", "arithmetic", "memory" and "time"."""
    only_adds: bool
    """Whether what is missing can only raise those totals."""
    count: int
    """How often the op occurs in the program, whatever loops are around it."""
    source: tuple[str, ...]


def find_unpriced(program: DeviceProgram, names: Names) -> list[Unpriced]:
    """Those that affect traffic come first."""
    alike: dict[tuple[str, CostGap, Hashable], list[Instruction]] = defaultdict(list)
    for op, gap in Layers.of(program).entries(lambda own: dict(_gaps_in(own.module.main))).items():
        alike[op.key, gap, names.site(op)].append(op)
    found = []
    for (key, gap, _), ops in alike.items():
        affects = tuple(total for total in gap.affects if total != "traffic" or program.module.devices > 1)
        found.append(Unpriced(key, gap.reason, affects, gap.only_adds, len(ops), names.source(ops[0])))
    return sorted(found, key=lambda unpriced: "traffic" not in unpriced.affects)


def affecting(total: str, found: Iterable[Unpriced]) -> list[Unpriced]:
    return [unpriced for unpriced in found if total in unpriced.affects]


def cost_gap(op: Instruction) -> CostGap | None:
    """What is unknown about one op of a per-device program, apart from what its regions hold."""
    if stated := op.traits.cost_gap:
        return stated(op) if callable(stated) else stated
    if op.op == "while" and trip_count(op) is None:
        moves_data = any(map(holds_collective, op.regions))
        return CostGap(_UNKNOWN_TRIPS, ("traffic",) * moves_data + ("arithmetic", "time"))
    if flops.count(op) is not None:
        return None
    # Whoever registers a kernel or a partitioner promises that the op works on each device's own data.
    if op.key in TRAITS or op.key in PARTITIONERS or op.key.startswith(LOCAL_LIBRARIES):
        return _NO_FORMULA
    from spmdsim.runtime.registry import KERNELS  # few plans get here, and the rest import no runtime

    if op.key in KERNELS:
        return _NO_FORMULA
    return _UNKNOWN_CALL if op.op == "custom_call" else _UNKNOWN_OP


def _gaps_in(region: Region) -> Iterator[tuple[Instruction, CostGap]]:
    for op in region.instructions:
        if gap := cost_gap(op):
            yield op, gap
        if op.regions and op.traits.control_flow:
            for inner in op.regions:
                yield from _gaps_in(inner)
