"""Write out, for every layer, what was made of the short program's."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, count, pairwise
from typing import Any, TypeVar

import numpy as np

from spmdsim.ir import Instruction, Module, Region, Value, inputs_of
from spmdsim.ir.instruction import NOWHERE
from spmdsim.layers.recognition import SHARED
from spmdsim.layers.references import References
from spmdsim.layers.shortening import TAG_END, Place, Shortened, Unsteady
from spmdsim.layers.templates import Template, Things
from spmdsim.support.lazy import LazyMapping

K = TypeVar("K")
V = TypeVar("V")

Translation = Callable[[Any], Any]
"""From an op or a value to its index, or from that to its like in another layer."""


def as_it_is(entry: V, at: Translation) -> V:
    """For an entry that holds no op or value."""
    return entry


class Stretcher:
    """Raises `Unsteady` as soon as two steady layers differ in anything."""

    def __init__(self, short: Shortened) -> None:
        self.places = dict(short.places)
        """It gains what was made of the short program."""
        self._short, self._nodes = replace(short, places=self.places), short.chains.nodes
        self._layers = [*range(short.chains.layers.total), SHARED]
        self._stands_for: dict[int, list[int]] = {layer: [] for layer in (*short.kept, SHARED)}
        for layer in self._layers:
            self._stands_for[self._model(layer)].append(layer)
        self._slots: dict[int, dict[Any, int]] = {layer: {} for layer in self._stands_for}
        for thing, (layer, slot, _) in self.places.items():
            self._slots[layer][thing] = slot
        self._ranks = {
            node: rank for own in self._stands_for for rank, node in enumerate(self._nodes[own].tolist())
        }
        contents = short.chains.contents
        self._things = [list(own.things) for own in contents]
        self._names, self._locations = [own.names for own in contents], [own.locations for own in contents]
        self.mains: list[Region] = []
        """Of the modules that were written out."""
        self._tags: dict[Instruction | None, str] = {}
        """For each op that was made, the op of the source that has its location."""

    def module(
        self, module: Module, nodes: Sequence[int], recorded: Iterable[Value] = ()
    ) -> tuple[Region, list[Value]]:
        """The main region and the results. `nodes` says what each top-level op was made for.

        The `recorded` values are written out too, even those that were removed as dead.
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
        things, names, lines = self._references(), self._references(), self._references()
        templates = {
            layer: Template.of(
                own[layer], returned[layer], things[layer], names[layer], lines[layer], self._tag
            )
            for layer in own
        }
        self._require_steady(templates, things, names, lines)

        # All values come first, since a layer reads those of the layers on both sides.
        models = [(layer, self._model(layer)) for layer in self._layers]
        named = [names[model].table(self._names, layer) for layer, model in models]
        for layer, model in models:
            templates[model].add_values(self._things[layer], named[layer])
        outputs = [
            templates[model].add_ops(
                self._things[layer],
                things[model].table(self._things, layer),
                named[layer],
                lines[model].table(self._locations, layer),
            )
            for layer, model in models
        ]
        whole = self._in_order(self._listed(module.results), outputs.__getitem__)
        region = Region(self._gathered(main.params), self._gathered(main.instructions), whole)
        self.mains.append(region)
        return region, self._gathered(module.results)

    def records(
        self,
        entries: Mapping[K, V],
        moved: Callable[[V, Translation], V],
        fields: Callable[[V], Any] = lambda v: v,
    ) -> LazyMapping[K, V]:
        """Entries about things that have been written out. Two are compared by their `fields`."""
        places, references = self._short.places, self._references()
        keys = self._listed([key for key in entries if key in places])
        templates = {
            layer: [moved(entries[key], references[layer].__getitem__) for key in own]
            for layer, own in keys.items()
        }
        compared = {
            layer: ([places[key].slot for key in keys[layer]], list(map(fields, templates[layer])))
            for layer in self._short.steady
        }
        self._require_steady(compared, references)
        slots = {layer: [places[key].slot for key in own] for layer, own in keys.items()}

        def of_layer(layer: int) -> list[tuple[K, V]]:
            model = self._model(layer)
            at = references[model].table(self._things, layer).__getitem__
            return [(at(slot), moved(entry, at)) for slot, entry in zip(slots[model], templates[model])]

        return LazyMapping(lambda: dict(self._in_order(keys, of_layer)))

    def written(self, thing: K) -> K:
        """A thing of the short program, as it was written out for its own layer."""
        layer, slot, _ = self._short.places[thing]
        return self._things[layer][slot]

    def likes(self, thing: K) -> list[K]:
        own, slot, _ = self._short.places[thing]
        return [self._things[layer][slot] for layer in self._stands_for[own]]

    def _model(self, layer: int) -> int:
        return layer if layer == SHARED or layer in self._short.kept else self._short.model

    def _references(self) -> dict[int, References]:
        return {layer: References(self._short, layer, slots) for layer, slots in self._slots.items()}

    def _require_steady(self, templates: Mapping[int, Any], *references: Mapping[int, References]) -> None:
        model = self._short.model
        if any(templates[layer] != templates[model] for layer in self._short.steady):
            raise Unsteady
        for own in references:
            for layer, layers in self._stands_for.items():
                own[layer].require_like(own[model], layers)

    def _place(self, nodes: Iterable[tuple[Any, int]], recorded: Iterable[Value]) -> dict[int, Things]:
        """Give a slot to each new thing."""
        places, layers = self.places, self._short.chains.layers.layer
        found = {layer: Things([], [], []) for layer in self._stands_for}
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
            slots = dict(zip(chain(*own), count(len(self._things[layer]))))
            self._slots[layer] |= slots
            places |= {thing: Place(layer, slot, homes[thing]) for thing, slot in slots.items()}
        return found

    def _tag(self, op: Instruction) -> Any:
        tag = self._tags.get(op.origin) or op.name.partition(TAG_END)[0] + TAG_END
        if place := self._short.places.get(tag):
            locations = self._locations[place.layer]
            if place.slot < len(locations) and locations[place.slot] == op.location:
                return self._tags.setdefault(op, tag)
        if op.location != NOWHERE:
            raise Unsteady
        return NOWHERE

    def _listed(self, things: Iterable[K]) -> dict[int, list[K]]:
        listed: dict[int, list[K]] = {layer: [] for layer in self._stands_for}
        for thing in things:
            listed[self._short.places[thing].layer].append(thing)
        return listed

    def _gathered(self, things: Sequence[K]) -> list[K]:
        """The likes of these things in every layer, in the whole program's order."""
        listed = self._listed(things)
        slots = {layer: [self._short.places[thing].slot for thing in own] for layer, own in listed.items()}
        return self._in_order(
            listed, lambda layer: [*map(self._things[layer].__getitem__, slots[self._model(layer)])]
        )

    def _in_order(self, listed: Mapping[int, list[Any]], of_layer: Callable[[int], list[V]]) -> list[V]:
        """What each layer has for each of its model's `listed` things, by the nodes that those belong to."""
        places = self._short.places
        ranks = {
            layer: np.array([self._ranks[places[thing].node] for thing in own], int)
            for layer, own in listed.items()
        }
        nodes = np.concatenate([self._nodes[layer][ranks[self._model(layer)]] for layer in self._layers])
        found = list(chain.from_iterable(map(of_layer, self._layers)))
        return [*map(found.__getitem__, np.argsort(nodes, kind="stable").tolist())]
