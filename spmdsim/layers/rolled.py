"""A plan that holds a repeated layer once. Every choice is made, and is known to hold in every layer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from spmdsim.ir import Instruction, Revision
from spmdsim.layers.program import LayeredProgram
from spmdsim.layers.rolling import RolledRecords, Roller, Translation, as_it_is
from spmdsim.layers.shortening import TAG_END, Shortened, Unsteady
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
            "base_counterparts": roller.records(own.base_counterparts, _moved),
            "copied": roller.records(own.copied, _moved),
            "adopted": roller.records(own.adopted, _moved),
            "in_shardings": roller.records(own.in_shardings, as_it_is),
            "owners": roller.records(own.owners, _moved),
            "changes": roller.records(own.changes, _moved_changes),
        }

    def in_every_layer(self, figures: Mapping[Instruction, T]) -> list[T] | None:
        """Figures of the `planned` ops, for those of the whole program in order. None if layers differ."""
        roller = self._roller
        try:
            keys, entries, *_ = roller.records(figures, as_it_is)
        except Unsteady:
            return None
        return roller.in_order(keys, lambda layer: entries[roller.models[layer]])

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
