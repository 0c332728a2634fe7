"""How one layer refers to things, in a form that holds for any layer like it."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

from spmdsim.ir import Instruction, Value
from spmdsim.layers.chains import Link
from spmdsim.layers.shortening import Place, Shortened, Unsteady


class References(dict[Hashable, Any]):
    """Turns things into indices of a table: a layer's own by their slots, and others from the end."""

    def __init__(self, own: Iterable[Hashable]) -> None:
        super().__init__(zip(own, count()))
        self._outside: list[Hashable] = []

    def __missing__(self, thing: Hashable) -> int:
        self._outside.append(thing)
        return self.setdefault(thing, -len(self._outside))

    def take_outside(self) -> list[Hashable]:
        """The others so far. They are forgotten, so that the next table has only its own."""
        outside, self._outside = self._outside, []
        for thing in outside:
            del self[thing]
        return outside


class _Unplaced(NamedTuple):
    """What is no part of a program, such as an op's stock name, or no longer is."""

    thing: Hashable

    def find(self, things: Sequence[list[Any]], layer: int) -> Any:
        return self.thing


class _Fixed(NamedTuple):
    """The same thing for every layer."""

    layer: int
    slot: int

    def find(self, things: Sequence[list[Any]], layer: int) -> Any:
        return things[self.layer][self.slot]


class _Linked(NamedTuple):
    """A neighbour's thing."""

    neighbours: Mapping[int, int]
    """For each layer of the whole program that refers to it."""
    slots: Mapping[int, int]
    """By neighbour, since an end keeps its things in slots of its own."""

    def find(self, things: Sequence[list[Any]], layer: int) -> Any:
        neighbour = self.neighbours[layer]
        return things[neighbour][self.slots[neighbour]]


_Referent = _Unplaced | _Fixed | _Linked


class Referents:
    """What one table's indices mean. Raises `Unsteady` unless they mean the same in all steady layers."""

    def __init__(self, short: Shortened, references: Mapping[int, References]) -> None:
        self._short = short
        outside = {kept: own.take_outside() for kept, own in references.items()}
        self._by_role: dict[int, list[_Referent]] = {}
        for alike in ([*short.steady], *([kept] for kept in outside.keys() - short.steady)):
            if len({len(outside[kept]) for kept in alike}) > 1:
                raise Unsteady
            columns = zip(*[outside[kept] for kept in alike])
            self._by_role[short.role(alike[0])] = [self._referent(alike, likes) for likes in columns][::-1]

    def table(self, things: Sequence[list[Any]], layer: int) -> list[Any]:
        """For a layer of the whole program. `things` has a list for each layer."""
        referents = self._by_role[self._short.roles[layer]]
        return things[layer] + [referent.find(things, layer) for referent in referents]

    def _referent(self, alike: list[int], likes: Sequence[Hashable]) -> _Referent:
        """`likes` has what one index stands for in each of the kept layers that are `alike`."""
        short = self._short
        places = [place for thing in likes if (place := short.places.get(thing))]
        is_one_thing = len(set(likes)) == 1
        if not places and (is_one_thing or all(isinstance(thing, Value | Instruction) for thing in likes)):
            return _Unplaced(likes[0])
        if len(places) < len(likes):
            raise Unsteady
        if links := frozenset.intersection(*map(short.links_to, alike, places)):
            return self._linked(short.role(alike[0]), links, places)
        if not is_one_thing or places[0].layer in short.steady:
            raise Unsteady
        return _Fixed(short.stands_for[places[0].layer][0], places[0].slot)

    def _linked(self, role: int, links: frozenset[Link], places: list[Place]) -> _Linked:
        short = self._short
        slots = {short.role(place.layer): place.slot for place in places}
        if any(slots[short.role(place.layer)] != place.slot for place in places):
            raise Unsteady
        neighbours = {}
        for layer in (layer for layer, own in short.roles.items() if own == role):
            neighbours[layer], *others = {short.chains.neighbours[layer][link].layer for link in links}
            if others or short.roles[neighbours[layer]] not in slots:  # no kept layer shows such a pair
                raise Unsteady
        return _Linked(neighbours, {other: slots[short.roles[other]] for other in neighbours.values()})
