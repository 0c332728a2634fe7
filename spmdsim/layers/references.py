"""How one layer refers to things, in a form that holds for any layer like it."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from spmdsim.ir import Instruction, Value
from spmdsim.layers.chains import Link
from spmdsim.layers.recognition import SHARED
from spmdsim.layers.shortening import Place, Shortened, Unsteady


class _Outside(NamedTuple):
    thing: Hashable
    place: Place | None
    """None for what is no part of a program, such as an op's stock name, or no longer is."""
    links: list[Link]
    """None if every layer refers to this very thing."""


class References(dict[Hashable, Any]):
    """Turns things into indices of a `table`: a layer's own by their slots, and others from the end."""

    def __init__(self, short: Shortened, layer: int, slots: Mapping[Hashable, int]) -> None:
        self._short, self._layer, self._places, self._slots = short, layer, short.places, slots
        self._others: list[Hashable] = []

    def __missing__(self, thing: Hashable) -> int:
        if thing in self._slots:
            return self.setdefault(thing, self._slots[thing])
        self._others.append(thing)
        return self.setdefault(thing, -len(self._others))

    def table(self, things: Sequence[list[Any]], layer: int) -> list[Any]:
        """What the indices mean in a layer of the whole program. `things` has a list for each layer."""
        outside = [
            things[self._reached(layer, links) if links else place.layer][place.slot] if place else thing
            for thing, place, links in self._outside
        ]
        return things[layer] + outside[::-1]

    def require_like(self, model: "References", layers: Sequence[int]) -> None:
        """Unless these can be followed from each of the `layers`, and if steady, are like the model's."""
        for _, _, links in self._outside:
            for layer in layers if len(links) > 1 else ():
                self._reached(layer, links)
        if self._layer in self._short.steady and not (
            len(self._outside) == len(model._outside) and all(self._agreements(model))
        ):
            raise Unsteady

    @cached_property
    def _outside(self) -> list[_Outside]:
        found = []
        for thing in self._others:
            place = self._places.get(thing)
            is_linked = place and SHARED not in (place.layer, self._layer)
            links = self._short.links_to(self._layer, place) if place and is_linked else []
            if place and place.layer in self._short.steady and not links:
                raise Unsteady
            found.append(_Outside(thing, place, links))
        return found

    def _reached(self, layer: int, links: list[Link]) -> int:
        neighbours = self._short.chains.neighbours[layer]
        if len(links) == 1:
            return neighbours[links[0]].layer
        first, *others = {neighbours[link].layer for link in links}
        if others:
            raise Unsteady
        return first

    def _agreements(self, model: "References") -> Iterator[bool]:
        for own, usual in zip(self._outside, model._outside):
            if own.place is None or usual.place is None:
                is_gone = own.place is usual.place and isinstance(own.thing, Value | Instruction)
                yield is_gone or own.thing == usual.thing
            elif not usual.links:
                yield own.thing == usual.thing
            else:  # an end keeps its things in slots of its own
                is_end = own.place.layer not in self._short.steady
                yield not set(own.links).isdisjoint(usual.links) and (
                    is_end or own.place.slot == usual.place.slot
                )
