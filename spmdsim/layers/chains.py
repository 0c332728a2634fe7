"""Which layers are exactly alike, and which hands what to which."""

from collections import Counter
from collections.abc import Container, Hashable, Mapping, Set
from functools import cached_property
from itertools import compress, count
from typing import NamedTuple, TypeVar

import numpy as np

from spmdsim.ir import Value
from spmdsim.layers.contents import Contents
from spmdsim.layers.recognition import SHARED, Layers
from spmdsim.sharding import Sharding

T = TypeVar("T")


class Link(NamedTuple):
    """One of the ways in which each layer reads from another, or with `is_outgoing`, is read by another."""

    lane: int
    slot: int
    run: int
    """That of the node in the other layer."""
    is_outgoing: bool


class Neighbour(NamedTuple):
    layer: int
    edge: int


class Chains:
    def __init__(self, layers: Layers) -> None:
        self.layers, sequence, layer = layers, layers.sequence, layers.layer
        self.nodes = _grouped(layer, layers.total)
        """For each layer, and last for what is shared."""
        self.neighbours: list[dict[Link, Neighbour]] = [{} for _ in range(layers.total)]
        self.ends: set[int] = set()
        """Layers that cannot stand for others: unlike the rest, first or last in a run, or read outside."""

        reading, read = layer[sequence.readers], layer[sequence.sources]
        self.ends.update(read[reading == SHARED].tolist())
        for run in range(layers.run.max() + 1):
            if len(order := layer[(layers.run == run) & (layer != SHARED)]):
                self.ends.update(order[[0, -1]].tolist())
        crosses = (reading != read) & (reading != SHARED) & (read != SHARED)
        for edge in np.flatnonzero(crosses).tolist():
            self._link(edge)

        values = _grouped(layer[sequence.definers], layers.total)
        places = np.empty(len(sequence.values), np.int64)
        for own in values:
            places[own] = np.arange(len(own))
        read_places = places[sequence.read]
        wiring = np.where(read == SHARED, -2 - read_places, np.where(crosses, -1, read_places))
        parts = zip(self.nodes[:-1], values, _grouped(reading, layers.total))
        unlike = _odd(
            {
                number: (
                    sequence.kinds[nodes].tobytes(),
                    sequence.annotations[own].tobytes(),
                    wiring[edges].tobytes(),
                )
                for number, (nodes, own, edges) in enumerate(parts)
            }
        )
        handed = {
            number: frozenset((link, read_places[other.edge]) for link, other in own.items())
            for number, own in enumerate(self.neighbours)
        }
        self.ends |= unlike
        self.ends.discard(SHARED)
        near = self.around(self.ends)
        self.ends |= _odd({number: own for number, own in handed.items() if number not in near})
        links = {number: frozenset(own) for number, own in enumerate(self.neighbours)}
        self.ends |= _odd({number: own for number, own in links.items() if number not in self.ends})

    @cached_property
    def contents(self) -> list[Contents]:
        """For each layer, and last for what is shared."""
        nodes = self.layers.sequence.nodes
        return [Contents.of([nodes[number] for number in own.tolist()]) for own in self.nodes]

    def by_slot(self, layer: int, entries: Mapping[Value, T]) -> dict[int, T]:
        """The entries about a layer's values."""
        things = self.contents[layer].things
        return {slot: entries[things[slot]] for slot in compress(count(), map(entries.__contains__, things))}

    def ends_with(self, shardings: Mapping[Value, Sharding]) -> frozenset[int]:
        """Once these values have other annotations, which may set further layers apart."""
        usual = set(range(self.layers.total)) - self.ends if shardings else set()
        changes = {layer: tuple(self.by_slot(layer, shardings).items()) for layer in sorted(usual)}
        return frozenset(self.ends | _odd(changes))

    def around(self, layers: Set[int]) -> set[int]:
        """These layers and their neighbours."""
        return {*layers, *(other.layer for own in layers for other in self.neighbours[own].values())}

    def follow(self, layer: int, link: Link, kept: Container[int]) -> Neighbour | None:
        """The nearest of the `kept` layers along a link."""
        for _ in self.neighbours:
            other = self.neighbours[layer].get(link)
            if other is None or other.layer in kept:
                return other
            layer = other.layer
        return None

    def _link(self, edge: int) -> None:
        sequence, layer, run, lane = (
            self.layers.sequence,
            self.layers.layer,
            self.layers.run,
            self.layers.lane,
        )
        reader, source, slot = sequence.readers[edge], sequence.sources[edge], int(sequence.slots[edge])
        for own, other in ((reader, source), (source, reader)):
            link = Link(int(lane[reader]), slot, int(run[other]), own is source)
            neighbour = Neighbour(int(layer[other]), edge)
            if (known := self.neighbours[layer[own]].setdefault(link, neighbour)) != neighbour:
                self.ends.update((int(layer[own]), neighbour.layer, known.layer))


def _grouped(layer: np.ndarray, total: int) -> list[np.ndarray]:
    """The indices that have each layer, and then those that have none."""
    shared, *groups = np.split(
        np.argsort(layer, kind="stable"), np.cumsum(np.bincount(layer + 1, minlength=total + 1))[:-1]
    )
    return [*groups, shared]


def _odd(keys: Mapping[int, Hashable]) -> set[int]:
    usual = [key for key, _ in Counter(keys.values()).most_common(1)]
    return {number for number, key in keys.items() if key not in usual}
