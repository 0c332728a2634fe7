"""The collectives of a per-device program, and the bytes that they move."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from spmdsim.analysis.layers import Layers
from spmdsim.ir import Attrs, Instruction, Module, Region
from spmdsim.ir.loops import trip_count
from spmdsim.ir.ops import WINDOWED
from spmdsim.ir.traffic import is_bound, received_bytes
from spmdsim.layers.rolled import RolledProgram
from spmdsim.layers.rolling import Translation
from spmdsim.layers.shortening import Unsteady
from spmdsim.sharding import Axes, Groups, Mesh
from spmdsim.sharding.grid import index_by_device
from spmdsim.spmd.program import DeviceProgram

SUMS = ("all_reduce", "reduce_scatter")

BY_SUM = "spmdsim.by_sum"
"""The frontend attribute of an all-reduce of shards that are padded with zeros, which only gathers them."""


@dataclass(frozen=True)
class Collective:
    instruction: Instruction
    kind: str
    """As HLO spells it, such as all-gather or ragged-all-to-all. A send counts as its recv."""
    axes: tuple[str, ...] | None
    """The mesh axes that it runs along, or None if its groups follow none."""
    bytes: float
    """Received by one device, each time that it runs."""
    repeats: int | None
    """The product of the trip counts of the loops around it, or None if one is unknown."""

    @property
    def is_bound(self) -> bool:
        """Whether `bytes` is only the most that it can receive, since the amount depends on data."""
        return is_bound(self.instruction)

    @property
    def part_of(self) -> str | None:
        """The all-gather or reduce-scatter that a compiler carries out this way, as in a windowed loop."""
        return _part_of(self.instruction)

    @property
    def label(self) -> str:
        if BY_SUM in self.instruction.frontend:
            return "all-gather by all-reduce"
        return f"windowed {self.part_of}" if self.part_of else self.kind

    @property
    def runs(self) -> int:
        """`repeats`, with a loop of unknown length counted once."""
        return 1 if self.repeats is None else self.repeats

    @property
    def total_bytes(self) -> float:
        return self.bytes * self.runs


class Tally(NamedTuple):
    runs: int = 0
    bytes: float = 0


Tallies = dict[tuple[str, tuple[str, ...] | None], Tally]
"""By kind and axes."""


def collectives(module: Module, mesh: Mesh | None = None) -> list[Collective]:
    """In program order, with axes named after `mesh`, which is the module's own by default."""
    named = mesh or module.mesh

    @cache
    def labels(attrs: Attrs) -> tuple[str, ...] | None:
        axes = axes_along(attrs, named)
        return None if axes is None else tuple(map(named.label, axes))

    return [
        Collective(op, op.op.replace("_", "-"), labels(op.attrs), received_bytes(op), repeats)
        for op, repeats in with_repeats(module.main)
        if op.traits.collective
    ]


def collectives_of(program: DeviceProgram) -> list[Collective]:
    """Those of its per-device module, with a repeated layer's priced once."""

    def find(own: DeviceProgram) -> dict[Instruction, Collective]:
        return {collective.instruction: collective for collective in collectives(own.module)}

    def moved(own: Collective, at: Translation) -> Collective:
        return Collective(at(own.instruction), own.kind, own.axes, own.bytes, own.repeats)

    return list(Layers.of(program).entries(find, moved).values())


def traffic_bytes(program: DeviceProgram | RolledProgram) -> float:
    """The total of `collectives_of`. A rolled program stays rolled, if its like layers receive the same."""
    if isinstance(program, RolledProgram):
        received = {own.instruction: own.total_bytes for own in collectives(program.planned.module)}
        with suppress(Unsteady):
            return sum(program.in_every_layer(received))
        program = program.unrolled
    return total_bytes(collectives_of(program))


def effect_of(collective: Instruction) -> str:
    """The op that says what the collective does to its value."""
    return (_part_of(collective) or collective.op).replace("-", "_")


def _part_of(collective: Instruction) -> str | None:
    return collective.frontend.get(WINDOWED) or collective.frontend.get(BY_SUM)


def axes_along(attrs: Attrs, mesh: Mesh) -> Axes | None:
    """The axes of the collective with these attributes. A permute runs along those that its pairs cross."""
    if "subgroups" in attrs:
        return None
    groups = attrs["groups"]
    axes = mesh.axes_of(groups)
    if axes is None:
        axes = _axes_in_any_order(groups, mesh)
    if not axes or len(axes) == 1 or not attrs.get("pairs"):
        return axes
    senders, receivers = groups.table()[0][np.array(attrs["pairs"]).T]
    places = (index_by_device(mesh.digits([axis]), mesh.device_ids, mesh.count) for axis in axes)
    return tuple(axis for axis, place in zip(axes, places) if (place[senders] != place[receivers]).any())


def _axes_in_any_order(groups: Groups, mesh: Mesh) -> Axes | None:
    """A broadcast lists its source first, so its groups have an axis's members but not its order."""
    table = np.sort(groups.table())
    places = (index_by_device(mesh.digits([axis]), mesh.device_ids, mesh.count) for axis in mesh.axes)
    axes = tuple(axis for axis, place in zip(mesh.axes, places) if np.ptp(place[table[0]]))
    regular = np.sort(mesh.groups_along(axes).table())
    return axes if sorted(regular.tolist()) == sorted(table.tolist()) else None


def total_bytes(found: Iterable[Collective]) -> float:
    return sum(collective.total_bytes for collective in found)


def tally(found: Iterable[Collective]) -> Tallies:
    """The order of a collective's axes does not change what it moves, so it is ignored."""
    tallies: Tallies = {}
    for collective in found:
        key = collective.kind, collective.axes and tuple(sorted(collective.axes))
        runs, moved = tallies.get(key, Tally())
        tallies[key] = Tally(runs + collective.runs, moved + collective.total_bytes)
    return tallies


def with_repeats(region: Region, repeats: int | None = 1) -> Iterator[tuple[Instruction, int | None]]:
    """Every op on tensors, with how often it runs. Each branch of a conditional counts as taken."""
    for op in region.instructions:
        yield op, repeats
        for index, inner in enumerate(op.regions):
            if not op.traits.control_flow:  # a combiner, or what a custom call runs as often as it likes
                if op.op == "custom_call" and holds_collective(inner):
                    yield from with_repeats(inner, None)
            elif op.op != "while":
                yield from with_repeats(inner, repeats)
            elif repeats is None or (trips := trip_count(op)) is None:
                yield from with_repeats(inner, None)
            else:  # the condition runs once more than the body
                yield from with_repeats(inner, repeats * (trips + (index == 0)))


def holds_collective(region: Region) -> bool:
    return any(op.traits.collective for op in region.walk())
