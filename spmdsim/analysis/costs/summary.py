"""What a per-device program costs one device in one step."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from spmdsim.analysis.costs.arithmetic import total_flops
from spmdsim.analysis.costs.blame import Blame, blame
from spmdsim.analysis.costs.breakdown import Share, break_down
from spmdsim.analysis.costs.fusion import Fusion, Schedule, fuse, schedule
from spmdsim.analysis.costs.memory.advice import Saving, find_savings
from spmdsim.analysis.costs.memory.compiled import compiled_memory
from spmdsim.analysis.costs.memory.contents import Contents, Held
from spmdsim.analysis.costs.memory.estimate import estimate_memory
from spmdsim.analysis.costs.memory.timeline import Memory
from spmdsim.analysis.costs.memory.verdict import Fit, Verdict, judge_fit
from spmdsim.analysis.costs.timing import StepTime, step_time
from spmdsim.analysis.costs.timing.hotspots import Hotspot, find_hotspots
from spmdsim.analysis.costs.traffic import Collective, collectives_of, total_bytes
from spmdsim.analysis.costs.unpriced import Unpriced, find_unpriced
from spmdsim.analysis.costs.variation import Varying, varying_axes
from spmdsim.analysis.costs.warnings import Warning, find_warnings
from spmdsim.analysis.naming import Names
from spmdsim.analysis.shardings.provenance import Provenance
from spmdsim.spmd.program import DeviceProgram
from spmdsim.support.allocation import building_a_graph

if TYPE_CHECKING:  # it brings pydantic
    from spmdsim.analysis.costs.hardware import Hardware


class Totals(NamedTuple):
    traffic_bytes: float
    peak_bytes: int
    flops: int


@dataclass(frozen=True, eq=False)
class Costs:
    """Each part is worked out when it is first asked for. None needs data."""

    program: DeviceProgram
    hardware: "Hardware | None" = None

    @building_a_graph()
    def work_out(self) -> None:
        """Do now all that a full report will ask for."""
        _ = self.totals, self.hotspots, self.breakdown, self.warnings, self.held, self.unpriced

    @cached_property
    def collectives(self) -> list[Collective]:
        return collectives_of(self.program)

    @cached_property
    def fusion(self) -> Fusion:
        return fuse(self.program, self.platform)

    @cached_property
    def schedule(self) -> Schedule:
        return schedule(self.fusion, self.platform)

    @property
    def platform(self) -> str | None:
        return self.hardware.platform if self.hardware else None

    @cached_property
    def memory(self) -> Memory:
        return compiled_memory(self.program) or estimate_memory(
            self.program, self.fusion, self.schedule, self.platform
        )

    @cached_property
    @building_a_graph()
    def totals(self) -> Totals:
        memory = self.program.memory or self.memory  # the compiler's own figures, where it gave them
        flops = total_flops(self.program.module, self.program)
        return Totals(total_bytes(self.collectives), memory.peak_bytes, flops)

    @cached_property
    def time(self) -> StepTime | None:
        hardware = self.hardware
        return step_time(self.program, hardware, self.fusion, self.collectives) if hardware else None

    @cached_property
    def hotspots(self) -> list[Hotspot]:
        return find_hotspots(self.time, self.names) if self.time else []

    @cached_property
    def fit(self) -> Fit | None:
        if self.hardware is None:
            return None
        slack = 0 if self.memory.is_compiled else self.schedule.slack_bytes
        return judge_fit(self.program, self.memory, slack, self.names.roles, self.hardware)

    @property
    def fits(self) -> bool | None:
        """False too where it is too close to call."""
        return self.fit.verdict is Verdict.FITS if self.fit else None

    @cached_property
    def names(self) -> Names:
        return Names(self.program.source, self.program)

    @cached_property
    def blame(self) -> list[Blame]:
        if not self.collectives:
            return []
        return blame(self.program, self.collectives, self.names, self._provenance, self._varying)

    @cached_property
    def breakdown(self) -> list[Share]:
        return break_down((row for group in self.blame for row in group.rows), self.time)

    @cached_property
    def warnings(self) -> list[Warning]:
        if self.program.source.devices == 1:
            return []
        return find_warnings(self.program, self.names, self._provenance, self._varying)

    @cached_property
    def unpriced(self) -> list[Unpriced]:
        return find_unpriced(self.program, self.names)

    @cached_property
    def contents(self) -> Contents:
        return Contents(self.program, self.memory, self.names)

    @cached_property
    def held(self) -> list[Held]:
        """At the peak."""
        return self.contents.held(self.memory.peak_step)

    @cached_property
    def held_on_host(self) -> list[Held]:
        """At the host's own peak."""
        profile = self.memory.host_profile
        return self.contents.held(profile.index(max(profile)), on_host=True)

    @cached_property
    def savings(self) -> list[Saving]:
        return find_savings(self.program, self.memory, self.contents, self.held, self.names)

    @cached_property
    def _varying(self) -> Varying:
        return varying_axes(self.program)

    @cached_property
    def _provenance(self) -> Provenance | None:
        return Provenance(self.program.propagation) if self.program.propagation else None
