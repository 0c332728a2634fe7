"""Propagate and partition a program's like layers once.

The ordinary passes run on the program with all but a few of those layers taken out. If the ones that are left
come out alike in every op, sharding and step of propagation, the passes have reached a steady state, and
would do the same in any number of layers. Otherwise the whole program is planned.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from spmdsim.ir import Instruction, Module, Revision
from spmdsim.ir.ops import is_observer
from spmdsim.layers.chains import Chains
from spmdsim.layers.nodes import Nodes
from spmdsim.layers.program import LayeredProgram
from spmdsim.layers.recognition import SHARED, Layers, find_layers
from spmdsim.layers.shortening import TAG_END, Shortened, Unsteady, shorten
from spmdsim.layers.stretching import Stretcher, Translation, as_it_is
from spmdsim.propagation import Propagation
from spmdsim.propagation.record import Change
from spmdsim.spmd.builder import Cause, Reshard, Sharded
from spmdsim.spmd.program import DeviceProgram
from spmdsim.support.errors import SpmdsimError

T = TypeVar("T")

LEAST_LAYERS = 6
MOST_KEPT = 0.6
"""The share of a program's nodes that may stay, for the shortcut to be worth its cost."""
_PATTERNS = (1, 2, 3, 4, 6)
"""How many layers a pattern may have, as where sliding and full attention take turns."""


class LayerPlanner:
    """For revisions of one module. Its layers are found once, and each short program is made once."""

    def __init__(self, module: Module, plan: Callable[[Revision], DeviceProgram]) -> None:
        self._module, self._plan = module, plan
        self._chains: dict[int, Chains] = {}
        self._shortened: dict[tuple[Chains, frozenset[int]], Shortened] = {}

    def plan(self, revision: Revision) -> DeviceProgram | None:
        """What `plan` gives for the revision, or None if there is no shortcut to that."""
        for chains, ends in self._choices(revision):
            # An error is left for the whole program to raise, which has the user's names.
            with suppress(Unsteady, SpmdsimError):
                if (chains, ends) not in self._shortened:
                    self._shortened[chains, ends] = shorten(self._module, chains, ends)
                short = self._shortened[chains, ends]
                if any([is_observer(op) or "partitioner" in op.attrs for op in short.module.main.walk()]):
                    return None  # each log has a number of its own, and users' partitioners are to be called
                program = self._plan(short.revised(revision))
                new_notes = set(program.module.notes) - set(self._module.notes)
                if new_notes or TAG_END in "".join(program.fallbacks.values()):
                    return None  # other layers would have other lines and names
                return _stretched(program, short, revision)
        return None

    @cached_property
    def _layers(self) -> Layers | None:
        return find_layers(Nodes(self._module), LEAST_LAYERS)

    def _choices(self, revision: Revision) -> Iterator[tuple[Chains, frozenset[int]]]:
        """The ends as they are, and then with their neighbours, for passes that take a layer to settle."""
        if (layers := self._layers) is None or _annotates_a_call(revision):
            return
        for size in _PATTERNS:
            if size not in self._chains:
                merged = np.where(layers.layer == SHARED, SHARED, layers.layer // size)
                self._chains[size] = Chains(layers._replace(total=-(-layers.total // size), layer=merged))
            chains = self._chains[size]
            if _is_worthwhile(chains, ends := chains.ends_with(revision.shardings)):
                yield chains, ends
                if _is_worthwhile(chains, wider := frozenset(chains.around(ends))):
                    yield chains, wider
                return


def _annotates_a_call(revision: Revision) -> bool:
    """It is then no longer inlined, and keeps a name that the comparison of layers has passed over."""
    inner = revision.shardings.keys() - {*revision.base.main.params, *revision.base.results}
    return any(value.producer is None or value.producer.op == "call" for value in inner)


def _is_worthwhile(chains: Chains, ends: frozenset[int]) -> bool:
    _, *removed = set(range(chains.layers.total)) - chains.around(ends) or [SHARED]
    return sum(len(chains.nodes[layer]) for layer in removed) > (1 - MOST_KEPT) * len(chains.layers.layer)


def _stretched(program: DeviceProgram, short: Shortened, revision: Revision) -> DeviceProgram:
    stretcher = Stretcher(short)
    records, places = stretcher.records, stretcher.places
    main, results = stretcher.module(program.source, _nodes_by_name(program.source.main.instructions, short))
    annotated = replace(program.source, main=main, results=results, buffers=revision.base.buffers)

    nodes = [
        places[
            program.source.results[program.for_results[op]] if op in program.for_results else op.origin
        ].node
        for op in program.module.main.instructions
    ]
    shards = (local for tensor in program.bound.values() for local in tensor.copies.values())
    main, results = stretcher.module(program.module, nodes, shards)
    edges = [*program.source.main.params, *program.source.results]
    layouts = list(records(dict(zip(edges, program.inputs + program.outputs)), as_it_is).values())
    own = program.propagation
    assert own is not None
    return LayeredProgram(
        replace(program.module, main=main, results=results),
        annotated,
        program.grid,
        layouts[: len(main.params)],
        layouts[len(main.params) :],
        records(program.bound, _moved_tensor, _tensor_fields),
        records(program.causes, _moved_cause),
        records(program.reshards, _moved_reshard),
        records(program.fallbacks, as_it_is),
        records(program.avoided_sums, as_it_is),
        Propagation(
            revision,
            annotated,
            records(own.base_counterparts, _moved),
            records(own.copied, _moved),
            records(own.adopted, _moved),
            records(own.in_shardings, as_it_is),
            records(own.owners, _moved),
            records(own.changes, _moved_changes),
        ),
        planned=program,
        stretcher=stretcher,
    )


def _nodes_by_name(ops: Sequence[Instruction], short: Shortened) -> list[int]:
    """An op that is named after an earlier node, as a constant's copy is, goes with the op after it."""
    named = [short.places.get(op.name.partition(TAG_END)[0] + TAG_END) for op in ops]
    nodes = np.array([place.node if place else -1 for place in named])
    last = short.places[short.module.main.instructions[-1]].node
    in_place = np.where(nodes == np.maximum.accumulate(nodes), nodes, last)
    return np.minimum.accumulate(in_place[::-1])[::-1].tolist()


def _moved(thing: T, at: Translation) -> T:
    return at(thing)


def _moved_cause(cause: Cause, at: Translation) -> Cause:
    return Cause(cause.why, at(cause.value), cause.before, cause.after)


def _moved_reshard(step: Reshard, at: Translation) -> Reshard:
    return Reshard(step.kind, at(step.source), step.layout, _moved_cause(step.cause, at))


def _moved_tensor(tensor: Sharded, at: Translation) -> Sharded:
    copies = {layout: at(local) for layout, local in tensor.copies.items()}
    local, uniform, value = at(tensor.local), at(tensor.uniform), at(tensor.value)
    return Sharded(tensor.type, tensor.layout, local, uniform, value, copies, tensor.unsliced)


def _tensor_fields(tensor: Sharded) -> tuple[object, ...]:
    return tensor.type, tensor.layout, tensor.uniform, tensor.value, tensor.copies, tensor.unsliced


def _moved_changes(changes: Sequence[Change], at: Translation) -> Sequence[Change]:
    return [
        Change(at(op), (*map(at, tensors),), target, before, accepted, round, None)
        for op, tensors, target, before, accepted, round, _ in changes
    ]
