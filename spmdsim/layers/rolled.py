"""A plan that holds a repeated layer once. Every choice is made, and is known to hold in every layer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count, islice
from typing import Any, TypeVar

import numpy as np

from spmdsim.ir import Instruction, Revision
from spmdsim.layers.program import LayeredProgram
from spmdsim.layers.rolling import RolledRecords, Roller, Translation, as_it_is, translated
from spmdsim.layers.shortening import TAG_END, Shortened
from spmdsim.layers.stretching import Stretcher
from spmdsim.propagation import Propagation
from spmdsim.propagation.record import Change
from spmdsim.spmd.builder import Cause, Reshard, Sharded
from spmdsim.spmd.program import DeviceProgram
from spmdsim.support.allocation import building_a_graph

T = TypeVar("T")


class RolledProgram:
    def __init__(self, planned: DeviceProgram, short: Shortened, revision: Revision) -> None:
        """`planned` is the plan of `short`. Raises `Unsteady` unless its like layers agree in everything."""
        self.planned, self._revision = planned, revision
        source, main, own = planned.source, planned.module.main, planned.propagation
        assert own is not None
        self._roller = roller = Roller(short)
        self._source = roller.module(source, _nodes_by_name(source.main.instructions, short))
        made_for = (
            source.results[planned.for_results[op]] if op in planned.for_results else op.origin
            for op in main.instructions
        )
        shards = (local for tensor in planned.bound.values() for local in tensor.copies.values())
        self._module = roller.module(planned.module, [roller.places[own].node for own in made_for], shards)
        edges = [*source.main.params, *source.results]
        self._layouts = roller.records(dict(zip(edges, planned.inputs + planned.outputs)), as_it_is)
        self._partitioner_records = {
            "bound": roller.records(planned.bound, _moved_tensor, _tensor_fields),
            "causes": roller.records(planned.causes, _moved_cause),
            "reshards": roller.records(planned.reshards, _moved_reshard),
            "fallbacks": roller.records(planned.fallbacks, as_it_is),
            "avoided_sums": roller.records(planned.avoided_sums, as_it_is),
        }
        self._propagation_records = {
            "base_counterparts": roller.records(own.base_counterparts, translated),
            "copied": roller.records(own.copied, translated),
            "adopted": roller.records(own.adopted, translated),
            "in_shardings": roller.records(own.in_shardings, as_it_is),
            "owners": roller.records(own.owners, translated),
            "changes": roller.records(own.changes, _moved_changes),
        }

    def in_every_layer(
        self,
        entries: Mapping[Any, T],
        moved: Callable[[T, Translation], T] = as_it_is,
        fields: Callable[[T], Any] = lambda entry: entry,
    ) -> list[T]:
        """Entries about the `planned` ops or values, for those of the whole program, in its order.

        `moved` copies an entry with each value in it translated, here to a number that is that value's own.
        Raises `Unsteady` if like layers differ in their entries' `fields`.
        """
        roller = self._roller
        keys, templates, referents, _ = roller.records(entries, moved, fields)
        if moved is as_it_is:
            return roller.in_order(keys, lambda layer: templates[roller.models[layer]])

        def of_layer(layer: int) -> list[T]:
            at = referents.table(self._numbers, layer).__getitem__
            return [moved(entry, at) for entry in templates[roller.models[layer]]]

        return roller.in_order(keys, of_layer)

    @cached_property
    def _numbers(self) -> list[list[int]]:
        """By layer and slot."""
        numbers, roller = count(), self._roller
        return [list(islice(numbers, roller.slot_count(model))) for model in roller.models.values()]

    @cached_property
    @building_a_graph()
    def unrolled(self) -> LayeredProgram:
        stretcher = Stretcher(self._roller)
        annotated = replace(stretcher.module(self._source), buffers=self._revision.base.buffers)
        module = stretcher.module(self._module)
        layouts, params = list(stretcher.records(self._layouts).values()), len(module.main.params)

        def written_out(fields: Mapping[str, RolledRecords]) -> dict[str, Any]:
            return {name: stretcher.records(records) for name, records in fields.items()}

        return LayeredProgram(
            module,
            annotated,
            self.planned.grid,
            layouts[:params],
            layouts[params:],
            **written_out(self._partitioner_records),
            propagation=Propagation(self._revision, annotated, **written_out(self._propagation_records)),
            planned=self.planned,
            stretcher=stretcher,
        )


def _nodes_by_name(ops: Sequence[Instruction], short: Shortened) -> list[int]:
    """An op that is named after an earlier node, as a constant's copy is, goes with the op after it."""
    named = [short.places.get(op.name.partition(TAG_END)[0] + TAG_END) for op in ops]
    nodes = np.array([place.node if place else -1 for place in named])
    last = short.places[short.module.main.instructions[-1]].node
    in_place = np.where(nodes == np.maximum.accumulate(nodes), nodes, last)
    return np.minimum.accumulate(in_place[::-1])[::-1].tolist()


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
