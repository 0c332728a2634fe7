"""A per-device program that was planned from a few of its layers, and keeps those for pricing it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from spmdsim.ir import Instruction, Value
from spmdsim.layers.rolling import Translation
from spmdsim.layers.shortening import Unsteady
from spmdsim.layers.stretching import Stretcher
from spmdsim.spmd.program import DeviceProgram

Thing = TypeVar("Thing", Value, Instruction)
V = TypeVar("V")


@dataclass(frozen=True, eq=False)
class LayeredProgram(DeviceProgram):
    """Ops and values may be the global program's or the per-device one's."""

    planned: DeviceProgram = field(kw_only=True, repr=False)
    """The short program, with tags for names."""
    stretcher: Stretcher = field(kw_only=True, repr=False)

    @property
    def is_as_planned(self) -> bool:
        """False for a copy that was given another module, for which the short program does not stand."""
        return self.stretcher.mains == [self.source.main, self.module.main]

    @cached_property
    def short(self) -> DeviceProgram:
        """The layers that were really planned, under their own names."""
        for module in (self.planned.source, self.planned.module):
            things: list[Instruction | Value] = [*module.main.walk(), *module.main.values(), *module.results]
            for thing in things:
                thing.name = self.stretcher.written(thing).name
        return self.planned

    def likes(self, thing: Thing) -> list[Thing]:
        """All that a thing of the short program stands for, by layer."""
        return self.stretcher.likes(thing)

    def stretched(
        self, entries: Mapping[Thing, V], moved: Callable[[V, Translation], V]
    ) -> Mapping[Thing, V] | None:
        """Entries about the short program, for every layer, or None if its like layers differ in them.

        `moved` copies an entry, and translates each op and value in it.
        """
        try:
            return self.stretcher.records(self.stretcher.roller.records(entries, moved))
        except Unsteady:
            return None
