"""Write out every layer from its template."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from spmdsim.ir import Module, Region
from spmdsim.layers.rolling import RolledModule, RolledRecords, Roller
from spmdsim.support.lazy import LazyMapping

K = TypeVar("K")


class Stretcher:
    """Modules are to be written out in the order in which they were rolled, which is that of their slots."""

    def __init__(self, roller: Roller) -> None:
        self.roller, self._places, self._models = roller, roller.places, roller.models
        self._things = [list(own.things) for own in roller.contents]
        self._names = [own.names for own in roller.contents]
        self._locations = [own.locations for own in roller.contents]
        self.mains: list[Region] = []
        """Of the modules that were written out."""

    def module(self, rolled: RolledModule) -> Module:
        (short, templates, things, names, lines), models = rolled, self._models.items()
        # All values come first, since a layer reads those of the layers on both sides.
        named = {layer: names.table(self._names, layer) for layer in self._models}
        for layer, model in models:
            templates[model].add_values(self._things[layer], named[layer])
        outputs = {
            layer: templates[model].add_ops(
                self._things[layer],
                things.table(self._things, layer),
                named[layer],
                lines.table(self._locations, layer),
            )
            for layer, model in models
        }
        returned = self.roller.in_order(self.roller.by_layer(short.results), outputs.__getitem__)
        main = Region(self._gathered(short.main.params), self._gathered(short.main.instructions), returned)
        self.mains.append(main)
        return replace(short, main=main, results=self._gathered(short.results))

    def records(self, rolled: RolledRecords) -> LazyMapping[Any, Any]:
        keys, entries, referents, moved = rolled

        def written_out() -> dict[Any, Any]:
            slots = self._slots(keys)

            def of_layer(layer: int) -> list[tuple[Any, Any]]:
                model = self._models[layer]
                at = referents.table(self._things, layer).__getitem__
                return [(at(slot), moved(entry, at)) for slot, entry in zip(slots[model], entries[model])]

            return dict(self.roller.in_order(keys, of_layer))

        return LazyMapping(written_out)

    def written(self, thing: K) -> K:
        """A thing of the short program, as it was written out for the first layer that it stands for."""
        place = self._places[thing]
        return self._things[self.roller.stands_for[place.layer][0]][place.slot]

    def likes(self, thing: K) -> list[K]:
        place = self._places[thing]
        return [self._things[layer][place.slot] for layer in self.roller.stands_for[place.layer]]

    def _gathered(self, things: Sequence[K]) -> list[K]:
        """The likes of these things in every layer, in the whole program's order."""
        listed = self.roller.by_layer(things)
        slots = self._slots(listed)
        return self.roller.in_order(
            listed, lambda layer: [*map(self._things[layer].__getitem__, slots[self._models[layer]])]
        )

    def _slots(self, listed: dict[int, list[Any]]) -> dict[int, list[int]]:
        return {layer: [self._places[thing].slot for thing in own] for layer, own in listed.items()}
