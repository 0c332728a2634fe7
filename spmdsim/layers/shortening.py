"""The same program with most of its like layers taken out."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from spmdsim.ir import Instruction, Module, Region, Revision, Value, inputs_of
from spmdsim.ir.instruction import clone_instruction, clone_values
from spmdsim.ir.module import Buffers
from spmdsim.layers.chains import Chains, Link
from spmdsim.layers.contents import things_of
from spmdsim.layers.recognition import SHARED

TAG_END = "\0"


class Unsteady(Exception):
    """The layers that were kept do not show what becomes of the others."""


@dataclass(slots=True)
class Place:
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
    places: dict[object, Place]
    things: dict[int, list[Any]]
    """Of each kept layer, and last of what is shared, by slot."""
    steady: frozenset[int]
    """Those of the kept layers that must come out alike."""
    model: int
    """The steady layer that stands for those that were taken out."""
    spare: int
    """Another, to lend to one of those that is set apart. It is the model if there is none."""
    guest: int
    """The layer that the spare stands for: itself, unless it is lent."""
    _links: dict[tuple[int, int, int], frozenset[Link]] = field(default_factory=dict)

    @cached_property
    def models(self) -> dict[int, int]:
        """For each layer of the whole program, and last for what is shared, its stand-in here."""
        hosts = {self.guest if kept == self.spare else kept: kept for kept in self.things}
        return {layer: hosts.get(layer, self.model) for layer in (*range(self.chains.layers.total), SHARED)}

    @cached_property
    def stands_for(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {kept: [] for kept in self.things}
        for layer, kept in self.models.items():
            found[kept].append(layer)
        return found

    @cached_property
    def roles(self) -> dict[int, int]:
        """As `models`, but with one for all the steady layers."""
        return {layer: self.role(kept) for layer, kept in self.models.items()}

    def role(self, kept: int) -> int:
        """The steady layers have one role, and every other has its own."""
        return self.model if kept in self.steady else kept

    def setting_apart(self, layer: int) -> "Shortened":
        """The same module, for a revision in which one more layer differs from its likes."""
        if self.spare == self.model:
            raise Unsteady
        host, guest = (layer, self.guest) if layer in self.steady else (self.spare, layer)
        steady = self.steady - {host}
        return _in_order(replace(self, steady=steady, model=min(steady), guest=guest))

    def revised(self, whole: Revision) -> Revision:
        shardings = {
            things[slot]: sharding
            for kept, things in self.things.items()
            for slot, sharding in self.chains.by_slot(self.stands_for[kept][0], whole.shardings).items()
        }
        return Revision(self.module, shardings)

    def links_to(self, kept: int, place: Place) -> frozenset[Link]:
        """The links by which a kept layer reaches a thing in another."""
        if SHARED in (kept, place.layer):
            return frozenset()
        chains, run = self.chains, int(self.chains.layers.run[place.node])
        if (key := (kept, place.layer, run)) not in self._links:
            followed = ((link, chains.follow(kept, link, self.things)) for link in chains.neighbours[kept])
            links = [link for link, other in followed if other and other.layer == place.layer]
            self._links[key] = frozenset([link for link in links if link.run == run] or links)
        return self._links[key]


def shorten(module: Module, chains: Chains, ends: frozenset[int], with_spare: bool) -> Shortened:
    """Keeps the `ends`, their neighbours, and one more layer, which then has no end for a neighbour.

    A spare is another such layer, for `setting_apart`.
    """
    sequence = chains.layers.sequence
    around = chains.around(ends)
    inner = sorted(set(range(chains.layers.total)) - around)
    model, middle = inner[0], inner[len(inner) // 2]
    # Where layers also read past their neighbours, one that stands alone cannot be spliced in.
    spare = middle if with_spare and len(chains.around({middle})) <= 3 else model
    kept = frozenset({*around, model, spare})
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
    return _in_order(Shortened(short, chains, places, things, kept - ends, model, spare, spare))


def _in_order(short: Shortened) -> Shortened:
    """Roles must take turns as in the whole program. What an end does may change any layer after it."""
    layer = short.chains.layers.layer[short.chains.layers.layer != SHARED]
    whole = np.array([*short.roles.values()])[layer]
    kept = np.array([*map(short.role, short.models)])[layer[np.isin(layer, [*short.things])]]
    if not np.array_equal(*(roles[np.diff(roles, prepend=SHARED) != 0] for roles in (whole, kept))):
        raise Unsteady
    return short


def _depend_on_arguments(main: Region, values: list[Value]) -> bool:
    dependent = set(main.params)
    for op in main.instructions:
        if not dependent.isdisjoint(inputs_of(op)):
            dependent.update(op.results)
    return dependent.issuperset(values)
