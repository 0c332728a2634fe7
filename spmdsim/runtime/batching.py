"""Compute a large reduction's partial results a few devices at a time.

The gradient of a 16 MiB weight takes 64 GiB on 4,096 devices until its all-reduce, and 16 MiB after it. So
the ops that only feed the reduction wait for it, and it runs them on one batch of devices after another. A
partial result is still rounded to its own type, and only the collective combines them.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from spmdsim.ir import Instruction, Region, TensorType, Value, inputs_of
from spmdsim.ir.ops import reducers_of
from spmdsim.runtime.registry import KERNELS, KernelFactory
from spmdsim.runtime.storage import Storage
from spmdsim.runtime.sums import Terms
from spmdsim.sharding.grid import Grid

AT_ONCE_BYTES = 2**27
"""Partial results that take no more than this on all devices together are made in one go."""
BATCH_BYTES = 2**22
"""Small enough to be still in the processor's cache when it is added up."""

_TAKE_PARTIALS: set[KernelFactory] = set()


def takes_partials(factory: KernelFactory) -> KernelFactory:
    """Marks a reduction's kernel that accepts `Partials`. One that a plugin puts in its place gets arrays."""
    _TAKE_PARTIALS.add(factory)
    return factory


class Fusion(NamedTuple):
    """The ops that make a reduction's operand. They run on `batch` of a group's `members` at a time."""

    region: Region
    terms: Terms
    members: int
    batch: int
    nbytes: int
    """What its values would take on all devices together."""


class ScheduledOp(NamedTuple):
    """An instruction, as it is run. With a `fusion`, its inputs are the fusion's."""

    op: Instruction
    inputs: list[Value]
    fusion: Fusion | None = None


def schedule(region: Region, storage: Storage | None) -> list[ScheduledOp]:
    """The region's instructions in order, with those that only feed a large reduction moved into it."""
    ops = region.instructions
    listed = [*map(ScheduledOp, ops, map(inputs_of, ops))]
    if storage is None:
        return listed
    large = [index for index, op in enumerate(ops) if op.regions and _is_large_reduction(op, storage)]
    if not large:
        return listed
    moved: set[Instruction] = set()
    for index in large:
        if fusion := _fusion_into(listed[index].op, storage):
            listed[index] = ScheduledOp(listed[index].op, fusion.region.captures(), fusion)
            moved.update(fusion.region.instructions)
    return [scheduled for scheduled in listed if scheduled.op not in moved]


def _is_large_reduction(op: Instruction, storage: Storage) -> bool:
    if KERNELS.get(op.op) not in _TAKE_PARTIALS or len(op.operands) != 1 or "subgroups" in op.attrs:
        return False
    (partial,) = op.operands
    if partial.type.numpy_bytes * storage.grid.count <= AT_ONCE_BYTES:  # spares a small program its masks
        return False
    return storage.nbytes(partial) > AT_ONCE_BYTES and bool(reducers_of(op.regions[0]))


def _fusion_into(reduction: Instruction, storage: Storage) -> Fusion | None:
    """The ops that nothing else needs, back to values that are small, or that members of a group share."""
    (partial,), graph = reduction.operands, storage.module.graph
    apart = storage.varies[partial] & (storage.along(reduction.attrs["groups"]) or 0)
    found, wanted, claimed = [], [partial] if apart else [], Counter[Value]()
    while wanted:
        value = wanted.pop()
        claimed[value] += 1
        op = value.producer
        if (
            op is None
            or graph.home(op) is not graph.home(reduction)
            or claimed[value] < len(graph.uses(value))
        ):
            continue
        is_large = value.type.size >= partial.type.size or storage.nbytes(value) > AT_ONCE_BYTES
        if (
            is_large
            and storage.varies[value] & apart == apart
            and op.traits.batchable
            and len(op.results) == 1
        ):
            found.append(op)
            wanted += inputs_of(op)
    if not found:
        return None
    region = Region([], sorted(found, key=graph.position), [partial])
    is_sum, along = (
        reducers_of(reduction.regions[0]) == ("add",),
        storage.along(reduction.attrs["groups"]) or 0,
    )
    terms = Terms.of(region, is_sum, graph, lambda value: not storage.varies[value] & along)
    held = [*(op.result for op in terms.rest.instructions), *terms.rest.outputs]
    written = [
        storage.nbytes(value)
        for value in held
        if storage.varies[value] & apart
        and not (value.producer and value.producer.traits.numpy_view == "repeats")
    ]
    members = storage.copies(apart)
    # A sum is written once for each batch, so a batch's other values may as well be as large.
    room = max(BATCH_BYTES, storage.nbytes(partial) // members * bool(terms.summed))
    batch = min(max(room * members // max(written, default=1), 1), members)
    return Fusion(region, terms, members, batch, sum(storage.nbytes(op.result) for op in found))


@dataclass(frozen=True)
class Partials:
    """A reduction's operand that is yet to be made. `make` gives it for a batch of members."""

    type: TensorType
    make: Callable[..., np.ndarray]
    arguments: Sequence[np.ndarray]
    batch: int

    def batches(self, grid: Grid, axes: Sequence[int]) -> Iterator[np.ndarray]:
        """Arrays whose entries along `axes` combine to what all the members of each group do."""
        runs, room = {}, self.batch
        for axis in sorted(axes, reverse=True):
            size = step = grid.sizes[axis]
            if any(array.shape[axis] > 1 for array in self.arguments):
                step = min(size, room)
                room //= step
            runs[axis] = [range(start, min(start + step, size)) for start in range(0, size, step)]
        for chosen in product(*runs.values()):
            members = dict(zip(runs, chosen))
            counts = {axis: len(members[axis]) for axis in sorted(members)}
            yield self.make(counts, *[_of_members(array, members) for array in self.arguments])


def _of_members(array: np.ndarray, members: dict[int, range]) -> np.ndarray:
    index = [slice(None)] * array.ndim
    for axis, run in members.items():
        if array.shape[axis] > 1:
            index[axis] = slice(run.start, run.stop)
    return array[tuple(index)]
