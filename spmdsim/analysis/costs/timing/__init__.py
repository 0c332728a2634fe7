"""An estimate of one step's time. docs/time.md sets out the model, and how far off it is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from spmdsim.analysis.costs.arithmetic import flops_by_op
from spmdsim.analysis.costs.fusion import Fusion
from spmdsim.analysis.costs.timing.links import Interconnect
from spmdsim.analysis.costs.timing.timeline import Scheduler, Timeline, Work
from spmdsim.analysis.costs.timing.topology import Topology
from spmdsim.analysis.costs.timing.utilization import model_flops
from spmdsim.analysis.costs.traffic import Collective
from spmdsim.ir import Instruction
from spmdsim.spmd.program import DeviceProgram

if TYPE_CHECKING:  # it brings pydantic
    from spmdsim.analysis.costs.hardware import Hardware


@dataclass(frozen=True)
class StepTime:
    """In seconds. The total is compute, and what compute does not hide of the collectives and the copies."""

    hardware: "Hardware"
    topology: Topology
    timeline: Timeline
    matrix: float
    other: float
    collectives: Mapping[Instruction, float]
    """The time of all of each one's runs, hidden or not."""
    exposed: Mapping[Instruction, float]
    """What each collective adds to the step."""
    host: float
    """Of the copies to the host and from it."""
    exposed_host: float
    model_flops: float

    @property
    def compute(self) -> float:
        return self.matrix + self.other

    @property
    def communication(self) -> float:
        return sum(self.collectives.values())

    @property
    def exposed_communication(self) -> float:
        return sum(self.exposed.values())

    @property
    def total(self) -> float:
        return self.compute + self.exposed_communication + self.exposed_host

    @property
    def mfu(self) -> float:
        """Of the peak rate for bfloat16."""
        return self.model_flops / (self.hardware.flops * self.total) if self.total else 0


def step_time(
    program: DeviceProgram, hardware: "Hardware", fusion: Fusion, collectives: Sequence[Collective]
) -> StepTime:
    module = program.module
    has_no_mesh = program.source.is_partitioned
    interconnect = Interconnect(
        hardware, module.mesh, [own.instruction for own in collectives if has_no_mesh]
    )
    # A compiler's module already has the pipelining that it will get.
    scheduler = Scheduler(
        fusion, flops_by_op(program), hardware, interconnect, pipelines_loops=not module.is_partitioned
    )
    ((timeline, _),) = scheduler.timelines(module.main)
    alone = {
        own.instruction: own.runs * interconnect.transfer(own.instruction).seconds for own in collectives
    }
    seconds, exposed_host = dict.fromkeys(Work, 0.0), 0.0
    exposed: dict[Instruction, float] = {}
    for span, runs in timeline.walk():
        seconds[span.work] += runs * span.seconds
        if span.work is Work.COLLECTIVE:
            exposed[span.kernel.root] = exposed.get(span.kernel.root, 0) + runs * span.exposed
        else:
            exposed_host += runs * span.exposed
    return StepTime(
        hardware,
        interconnect.topology,
        timeline,
        seconds[Work.MATRIX],
        seconds[Work.VECTOR],
        alone,
        alone | exposed,  # one inside a custom call is in no span
        seconds[Work.TO_HOST] + seconds[Work.FROM_HOST],
        exposed_host,
        model_flops(program),
    )
