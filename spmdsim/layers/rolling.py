"""Turn what was made of the short program into a template for each layer, and see that like ones agree."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, count, pairwise, repeat
from typing import Any, NamedTuple, TypeVar

import numpy as np

from spmdsim.ir import Instruction, Module, Region, Value, inputs_of
from spmdsim.ir.instruction import NOWHERE
from spmdsim.layers.references import References, Referents
from spmdsim.layers.shortening import TAG_END, Place, Shortened, Unsteady
from spmdsim.layers.templates import Template, Things

K = TypeVar("K")
V = TypeVar("V")

Translation = Callable[[Any], Any]
"""From an op or a value to its index, or from that to its like in another layer."""


def as_it_is(entry: V, at: Translation) -> V:
    """For an entry that holds no op or value."""
    return entry


def translated(thing: V, at: Translation) -> V:
    """For an entry that is an op or a value."""
    return at(thing)


class RolledModule(NamedTuple):
    short: Module
    templates: dict[int, Template]
    """By kept layer."""
    things: Referents
    names: Referents
    lines: Referents


class RolledRecords(NamedTuple):
    """The `keys` and `entries` are by kept layer, and the entries have indices in place of ops and values."""

    keys: dict[int, list[Any]]
    entries: dict[int, list[Any]]
    referents: Referents
    moved: Callable[[Any, Translation], Any]


class Roller:
    """Raises `Unsteady` as soon as two steady layers differ in anything."""

    def __init__(self, short: Shortened) -> None:
        self.places = dict(short.places)
        """It gains what was made of the short program."""
        self._short, self._nodes = replace(short, places=self.places), short.chains.nodes
        self.contents = short.chains.contents
        self.models, self.stands_for = short.models, short.stands_for
        self._references = {layer: References(things) for layer, things in short.things.items()}
        tags = {layer: [thing.name for thing in things] for layer, things in short.things.items()}
        self._names, self._lines = ({layer: References(own) for layer, own in tags.items()} for _ in range(2))
        self._tags: dict[Instruction | None, str] = {}
        """For each op that was made, the op of the source that has its location."""

    def module(self, module: Module, nodes: Sequence[int], recorded: Iterable[Value] = ()) -> RolledModule:
        """`nodes` says what each top-level op was made for.

        The `recorded` values are kept too, even those that were removed as dead.
        """
        short, main = self._short, module.main
        if any([earlier > later for earlier, later in pairwise(nodes)]):
            raise Unsteady
        params, results = (
            list(zip(values, [short.places[value].node for value in sources], strict=True))
            for values, sources in (
                (main.params, short.module.main.params),
                (module.results, short.module.results),
            )
        )
        ops = list(zip(main.instructions, nodes))
        own = self._place([*params, *ops, *results], recorded)
        returned: dict[int, list[Value]] = {layer: [] for layer in own}
        for result, output in zip(module.results, main.outputs):
            returned[short.places[result].layer].append(output)
        things, names, lines = self._references, self._names, self._lines
        templates = {
            layer: Template.of(
                own[layer], returned[layer], things[layer], names[layer], lines[layer], self._tag
            )
            for layer in own
        }
        self._require_steady(templates)
        return RolledModule(module, templates, *(Referents(short, own) for own in (things, names, lines)))

    def records(
        self,
        entries: Mapping[K, V],
        moved: Callable[[V, Translation], V],
        fields: Callable[[V], Any] = lambda v: v,
    ) -> RolledRecords:
        """Entries about things of the modules that have been rolled. Two are compared by their `fields`."""
        places, references = self.places, self._references
        keys = self.by_layer([key for key in entries if key in places])
        templates = {
            layer: [moved(entries[key], references[layer].__getitem__) for key in own]
            for layer, own in keys.items()
        }
        referents = Referents(self._short, references)
        compared = {
            layer: ([places[key].slot for key in keys[layer]], list(map(fields, templates[layer])))
            for layer in self._short.steady
        }
        self._require_steady(compared)
        return RolledRecords(keys, templates, referents, moved)

    def slot_count(self, kept: int) -> int:
        return len(self._references[kept])

    def by_layer(self, things: Iterable[K]) -> dict[int, list[K]]:
        listed: dict[int, list[K]] = {layer: [] for layer in self.stands_for}
        for thing in things:
            listed[self.places[thing].layer].append(thing)
        return listed

    def in_order(self, listed: Mapping[int, list[Any]], of_layer: Callable[[int], list[V]]) -> list[V]:
        """What each layer has for each of its model's `listed` things, by the nodes that those belong to."""
        ranks = {
            layer: np.searchsorted(self._nodes[layer], [self.places[thing].node for thing in own])
            for layer, own in listed.items()
        }
        nodes = np.concatenate([self._nodes[layer][ranks[model]] for layer, model in self.models.items()])
        found = list(chain.from_iterable(map(of_layer, self.models)))
        return [*map(found.__getitem__, np.argsort(nodes, kind="stable").tolist())]

    def _require_steady(self, templates: Mapping[int, Any]) -> None:
        if any(templates[layer] != templates[self._short.model] for layer in self._short.steady):
            raise Unsteady

    def _place(self, nodes: Iterable[tuple[Any, int]], recorded: Iterable[Value]) -> dict[int, Things]:
        """Give a slot to each new thing."""
        places, layers = self.places, self._short.chains.layers.layer
        found = {layer: Things([], [], []) for layer in self.stands_for}
        homes: dict[object, int] = {}

        def add(things: Iterable[Any], node: int, own: Things) -> None:
            for thing in things:
                if thing in places or thing in homes:  # a combiner may serve several ops
                    continue
                homes[thing] = node
                if type(thing) is Value:
                    own.values.append(thing)
                elif type(thing) is Region:
                    own.regions.append(thing)
                    add((*thing.params, *thing.instructions), node, own)
                else:
                    own.ops.append(thing)
                    add((*thing.results, *thing.regions), node, own)

        for thing, node in nodes:
            add((thing,), node, found[layers.item(node)])
        unseen = [value for value in recorded if value not in homes]
        while unseen:
            if (op := unseen.pop().producer) and op.origin in places and op not in homes:
                node = places[op.origin].node
                add((op,), node, found[layers.item(node)])
                unseen += inputs_of(op)
        for layer, own in found.items():
            things, first = [*chain(*own)], self.slot_count(layer)
            self._references[layer].update(zip(things, count(first)))
            places.update(
                zip(things, map(Place, repeat(layer), count(first), map(homes.__getitem__, things)))
            )
        return found

    def _tag(self, op: Instruction) -> Any:
        tag = self._tags.get(op.origin) or op.name.partition(TAG_END)[0] + TAG_END
        if place := self.places.get(tag):
            locations = self.contents[place.layer].locations
            if place.slot < len(locations) and locations[place.slot] == op.location:
                return self._tags.setdefault(op, tag)
        if op.location != NOWHERE:
            raise Unsteady
        return NOWHERE
