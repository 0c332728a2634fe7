"""When each kernel and each transfer of a step runs on one device."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, NamedTuple

from spmdsim.analysis.costs.fusion import Fusion, Kernel, Kind
from spmdsim.analysis.costs.timing import streams
from spmdsim.analysis.costs.timing.compute import kernel_seconds, multiplies
from spmdsim.analysis.costs.timing.links import Interconnect
from spmdsim.analysis.costs.timing.pipelining import hurry_transfers, pipelined
from spmdsim.analysis.costs.timing.streams import COMPUTE, Resources, Task
from spmdsim.analysis.costs.traffic import trip_count
from spmdsim.ir import Instruction, Region
from spmdsim.ir.ops import BLOCKING

if TYPE_CHECKING:  # it brings pydantic
    from spmdsim.analysis.costs.hardware import Hardware

_ON_COMPUTE: Resources = frozenset({COMPUTE})
_NOTHING: Resources = frozenset()


class Work(StrEnum):
    MATRIX = "matrix"
    VECTOR = "vector"
    COLLECTIVE = "collective"
    TO_HOST = "to host"
    FROM_HOST = "from host"
    CONTROL = "control flow"


_TRANSFERS = (Work.COLLECTIVE, Work.TO_HOST, Work.FROM_HOST)


@dataclass(eq=False, slots=True)
class Span:
    """Times count from the start of the timeline that holds it."""

    kernel: Kernel
    work: Work
    start: float
    end: float
    seconds: float
    """What it takes with nothing beside it."""
    exposed: float
    """What compute lost to a transfer."""
    resources: Resources
    """Spans that share one never overlap."""
    inside: "Sequence[tuple[Timeline, int]]"
    """A loop's iterations or a conditional's branches, in order, each with how often it runs in a row."""


@dataclass(frozen=True, eq=False)
class Timeline:
    """One run of a region. A loop's body is scheduled once, however often it runs."""

    seconds: float
    spans: list[Span]
    resources: Resources = field(repr=False)

    def walk(self, runs: int = 1) -> Iterator[tuple[Span, int]]:
        """Every span, those in loops too, with how often it runs."""
        for span in self.spans:
            yield span, runs
            for timeline, repeats in span.inside:
                yield from timeline.walk(runs * repeats)


class _Priced(NamedTuple):
    work: Work
    seconds: float
    resources: Resources
    drag: float = 0
    inside: Sequence[tuple[Timeline, int]] = ()


@dataclass(frozen=True)
class Scheduler:
    fusion: Fusion
    flops: Mapping[Instruction, int]
    hardware: "Hardware"
    interconnect: Interconnect
    pipelines_loops: bool

    def timelines(self, region: Region, runs: int = 1) -> list[tuple[Timeline, int]]:
        """Of `runs` runs in a row. One stands for the first one's start and the last one's end."""
        kernels = self.fusion.kernels[region]
        priced = [self._price(kernel) for kernel in kernels]
        maker = {value: index for index, kernel in enumerate(kernels) for value in kernel.outputs}
        tasks = []
        for kernel, own in zip(kernels, priced):
            after = {maker[value] for value in kernel.reads if value in maker}
            tasks.append(Task(own.seconds, own.resources, list(after), drag=own.drag))
        is_transfer = [own.work in _TRANSFERS for own in priced]
        is_heavy = [own.work in (Work.MATRIX, Work.CONTROL) for own in priced]
        hurry_transfers(tasks, is_transfer, is_heavy)
        alone = _timeline(kernels, priced, tasks)
        if runs > 1 and self.pipelines_loops and any(is_transfer):
            steady = _timeline(kernels, priced, pipelined(region, self.fusion, tasks, is_transfer, is_heavy))
            if steady.seconds < alone.seconds:
                return [(alone, 1), (steady, runs - 1)]
        return [(alone, runs)] if runs else []

    def _price(self, kernel: Kernel) -> _Priced:
        root, fusion = kernel.root, self.fusion
        if root.traits.collective:
            seconds, links, drag = self.interconnect.transfer(root)
            blocked = _ON_COMPUTE if BLOCKING in root.frontend else _NOTHING
            return _Priced(Work.COLLECTIVE, seconds, links | blocked, drag)
        if root.traits.control_flow:
            return self._control_flow(root)
        if fusion.on_host:
            writes_host = not fusion.on_host.isdisjoint(kernel.outputs)
            is_empty = all(
                value.producer and value.producer.key == "AllocateBuffer" for value in kernel.reads
            )
            if not is_empty and (crossing := fusion.host_link_bytes(kernel)):
                work = Work.TO_HOST if writes_host else Work.FROM_HOST
                return _Priced(work, crossing / self.hardware.host_bandwidth, frozenset({work}))
            if writes_host:
                return _Priced(Work.VECTOR, 0, _NOTHING)
        work = Work.MATRIX if kernel.kind is not Kind.LOOP and multiplies(root) else Work.VECTOR
        seconds = kernel_seconds(kernel, self.hardware, self.flops.__getitem__)
        return _Priced(work, seconds, _ON_COMPUTE if seconds else _NOTHING)

    def _control_flow(self, op: Instruction) -> _Priced:
        """As for traffic, every branch counts as taken, and a loop of unknown length runs once."""
        if op.op == "while" and (trips := trip_count(op)) is not None:
            condition, body = op.regions
            inside = [(self.timelines(condition)[0][0], trips + 1), *self.timelines(body, trips)]
        else:
            inside = [pair for region in op.regions for pair in self.timelines(region)]
        used: set[Hashable] = {COMPUTE}.union(*(timeline.resources for timeline, _ in inside))
        seconds = sum(timeline.seconds * runs for timeline, runs in inside)
        return _Priced(Work.CONTROL, seconds, frozenset(used), inside=inside)


def _timeline(kernels: list[Kernel], priced: list[_Priced], tasks: list[Task]) -> Timeline:
    run = streams.run(tasks)
    spans = []
    for kernel, own, start, end, exposed in zip(kernels, priced, run.starts, run.ends, run.exposed):
        if own.work is Work.COLLECTIVE and COMPUTE in own.resources:
            exposed = own.seconds
        if own.seconds or own.inside:
            spans.append(Span(kernel, own.work, start, end, own.seconds, exposed, own.resources, own.inside))
    return Timeline(run.seconds, spans, _NOTHING.union(*{own.resources for own in priced}))
