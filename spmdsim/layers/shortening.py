"""The same program with most of its like layers taken out."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from spmdsim.ir import Instruction, Module, Region, Revision, Value, inputs_of
from spmdsim.ir.instruction import clone_instruction, clone_values
from spmdsim.ir.module import Buffers
from spmdsim.layers.chains import Chains, Link
from spmdsim.layers.contents import things_of
from spmdsim.layers.recognition import SHARED

TAG_END = "\0"


class Unsteady(Exception):
    """The layers that were kept do not show what becomes of the others."""


class Place(NamedTuple):
    """Where an op, a value or a region of the short program belongs."""

    layer: int
    slot: int
    """Its index among the things of its layer. Like things of like layers have the same."""
    node: int
    """The node of the whole program that it is, lies in, or was made for."""


@dataclass(frozen=True)
class Shortened:
    module: Module
    """Its names are tags, which are keys of `places`, so that whatever is named after a thing leads to it."""
    chains: Chains
    kept: frozenset[int]
    steady: frozenset[int]
    """Those of the kept layers that must come out alike."""
    model: int
    """The steady layer that stands for those that were taken out."""
    places: dict[object, Place]
    things: dict[int, list[Any]]
    """Of each kept layer, and of what is shared, by slot."""
    _links: dict[tuple[int, int, int], list[Link]] = field(default_factory=dict)

    def revised(self, whole: Revision) -> Revision:
        shardings = {
            things[slot]: sharding
            for layer, things in self.things.items()
            for slot, sharding in self.chains.by_slot(layer, whole.shardings).items()
        }
        return Revision(self.module, shardings)

    def links_to(self, layer: int, place: Place) -> list[Link]:
        """The links by which a kept layer reaches a thing in another."""
        chains, run = self.chains, int(self.chains.layers.run[place.node])
        if (key := (layer, place.layer, run)) not in self._links:
            followed = ((link, chains.follow(layer, link, self.kept)) for link in chains.neighbours[layer])
            links = [link for link, other in followed if other and other.layer == place.layer]
            self._links[key] = [link for link in links if link.run == run] or links
        return self._links[key]


def shorten(module: Module, chains: Chains, ends: frozenset[int]) -> Shortened:
    """Keeps the `ends`, their neighbours, and one more layer, which then has no end for a neighbour."""
    sequence = chains.layers.sequence
    around = chains.around(ends)
    model = min(set(range(chains.layers.total)) - around)
    kept = frozenset({*around, model})
    spliced: dict[int, list[tuple[Value, Value]]] = {}
    handed = []
    for own in kept:
        for link, (_, edge) in chains.neighbours[own].items():
            if not link.is_outgoing:
                if (source := chains.follow(own, link, kept)) is None:
                    raise Unsteady
                old, new = (sequence.values[sequence.read[number]] for number in (edge, source.edge))
                spliced.setdefault(sequence.readers[edge], []).append((old, new))
                handed += [new] * (own == model)

    copies: dict[Value, Value] = {}
    nodes: dict[int, Value | Instruction] = {}
    main, results = Region(), []
    for number in sorted(number for own in (*kept, SHARED) for number in chains.nodes[own].tolist()):
        node = sequence.nodes[number]
        for old, new in spliced.get(number, ()):
            if new not in copies:
                raise Unsteady
            copies[old] = copies[new]
        if isinstance(node, Instruction):
            nodes[number] = op = clone_instruction(node, copies)
            main.instructions.append(op)
        elif number < sequence.ops.start:
            nodes[number] = param = clone_values([node], copies)[0]
            main.params.append(param)
        else:
            nodes[number] = result = clone_values([node], copies)[0]
            results.append(result)
            main.outputs.append(copies[module.main.outputs[number - sequence.ops.stop]])
    if not _depend_on_arguments(main, [copies[value] for value in handed]):
        raise Unsteady  # XLA folds such a value, a layer's number say, and may do otherwise in any layer

    places: dict[object, Place] = {}
    things: dict[int, list[Any]] = {}
    for own in (*kept, SHARED):
        numbers = chains.nodes[own].tolist()
        things[own] = things_of([nodes[number] for number in numbers])
        homes = {thing: number for number in numbers for thing in things_of([nodes[number]])}
        for slot, thing in enumerate(things[own]):
            thing.name = f"{len(places)}{TAG_END}"
            places[thing] = places[thing.name] = Place(own, slot, homes[thing])
    short = replace(module, main=main, results=results, notes=list(module.notes), buffers=Buffers())
    return Shortened(short, chains, kept, kept - ends, model, places, things)


def _depend_on_arguments(main: Region, values: list[Value]) -> bool:
    dependent = set(main.params)
    for op in main.instructions:
        if not dependent.isdisjoint(inputs_of(op)):
            dependent.update(op.results)
    return dependent.issuperset(values)
