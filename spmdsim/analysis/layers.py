"""Analyse a repeated layer once.

A plan that was made by layer keeps the few layers that were really planned. An analysis runs on those, and if
the like ones agree, what it found there holds for every layer. If they do not, or if the program was planned
in full, the same analysis runs on all of it.

That is exact for an analysis that follows three rules:

- What it says of an op or a value follows from that one's neighbours, and from what it says of those. So it
  returns all that it worked out on the way, and not only the end of a chain.
- It counts neither layers, arguments nor users.
- It reads no names and no locations, in which like layers may differ.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Generic, TypeVar

from spmdsim.ir import Instruction, Module, Value
from spmdsim.layers.program import LayeredProgram
from spmdsim.layers.rolling import Translation, as_it_is
from spmdsim.spmd.program import DeviceProgram

Subject = TypeVar("Subject", DeviceProgram, Module)
Thing = TypeVar("Thing", Value, Instruction)
V = TypeVar("V")


@dataclass(frozen=True)
class Layers(Generic[Subject]):
    """A plan, or one of its two modules. Each method gives what `find` gives for the `whole`."""

    whole: Subject
    _short: Subject
    _plan: LayeredProgram | None = None

    @staticmethod
    def of(program: DeviceProgram) -> "Layers[DeviceProgram]":
        if isinstance(program, LayeredProgram) and program.is_as_planned:
            return Layers[DeviceProgram](program, program.short, program)
        return Layers(program, program)

    @staticmethod
    def of_module(module: Module, plan: DeviceProgram | None) -> "Layers[Module]":
        """`plan`, if there is one, has the module as its global or its per-device program."""
        if isinstance(plan, LayeredProgram) and plan.is_as_planned:
            return Layers(module, plan.short.source if module is plan.source else plan.short.module, plan)
        return Layers(module, module)

    def entries(
        self,
        find: Callable[[Subject], Mapping[Thing, V]],
        moved: Callable[[V, Translation], V] = as_it_is,
    ) -> Mapping[Thing, V]:
        """In program order, if `find` keeps to that. `moved` translates the ops and values in an entry."""
        found = self._plan.stretched(find(self._short), moved) if self._plan else None
        return find(self.whole) if found is None else found

    def select(self, find: Callable[[Subject], Iterable[Thing]]) -> list[Thing]:
        """The ops or values that `find` yields, in program order."""
        return list(self.entries(lambda subject: dict.fromkeys(find(subject))))

    def table(self, find: Callable[[Subject], dict[Thing, V]]) -> dict[Thing, V]:
        """Several times faster than `entries`, but in no order, and an entry holds no op or value."""
        if plan := self._plan:
            found = find(self._short)
            if self._is_steady(plan, found):
                return {like: entry for thing, entry in found.items() for like in plan.likes(thing)}
        return find(self.whole)

    def members(self, find: Callable[[Subject], Iterable[Thing]]) -> set[Thing]:
        """The ops or values that `find` yields, in whatever order."""
        if plan := self._plan:
            found = dict.fromkeys(find(self._short))
            if self._is_steady(plan, found):
                return set(chain.from_iterable(map(plan.likes, found)))
        return set(find(self.whole))

    def _is_steady(self, plan: LayeredProgram, found: Mapping[Thing, Any]) -> bool:
        """Layers are compared entry by entry, and a search may meet like things in another order in each."""
        return plan.stretched({own: found[own] for own in self._things if own in found}, as_it_is) is not None

    @cached_property
    def _things(self) -> list[Any]:
        return _things(self._short)


def _things(subject: DeviceProgram | Module) -> list[Value | Instruction]:
    if isinstance(subject, DeviceProgram):
        return _things(subject.source) + _things(subject.module)
    return [*subject.main.walk(), *subject.main.values(), *subject.results]
