"""Compute a large reduction's partial results a few devices at a time.

The gradient of a 16 MiB weight takes 64 GiB on 4,096 devices until its all-reduce, and 16 MiB after it. So
the ops that only feed the reduction wait for it, and it runs them on one batch of devices after another. Each
device still makes its own partial result, rounded to its own type, and only the collective combines them.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from spmdsim.ir import Instruction, Region, TensorType, Value, inputs_of
from spmdsim.ir.ops import ELEMENTWISE, MATRIX_OPS, reducers_of
from spmdsim.runtime.registry import KERNELS, KernelFactory
from spmdsim.sharding import Grid

AT_ONCE_BYTES = 2**27
"""Partial results that take no more than this on all devices together are made in one go."""
BATCH_BYTES = 2**22
"""Small enough to be still in the processor's cache when it is added up."""

# Their kernels take the device dims from their arguments, so they can run on any batch of devices.
_BATCHABLE = ELEMENTWISE.union(
    MATRIX_OPS,
    {"broadcast_in_dim", "concatenate", "dynamic_slice", "dynamic_update_slice", "gather", "pad"},
    {"reduce", "reshape", "reverse", "scatter", "slice", "transpose"},
)
_TAKE_PARTIALS: set[KernelFactory] = set()


def takes_partials(factory: KernelFactory) -> KernelFactory:
    """Marks a reduction's kernel that accepts `Partials`. One that a plugin puts in its place gets arrays."""
    _TAKE_PARTIALS.add(factory)
    return factory


class Stage(NamedTuple):
    """An instruction, as it is run. With a `feed` that makes its operand, its inputs are that region's."""

    op: Instruction
    inputs: list[Value]
    feed: Region | None = None


def stages(region: Region, grid: Grid) -> list[Stage]:
    """The region's instructions in order, with those that only feed a large reduction moved into it."""
    listed = [Stage(op, inputs_of(op)) for op in region.instructions]
    large = [index for index, stage in enumerate(listed) if _is_large_reduction(stage.op, grid)]
    if not large:
        return listed
    uses = Counter([*region.outputs, *(value for stage in listed for value in stage.inputs)])
    places = {op: index for index, op in enumerate(region.instructions)}
    moved: set[Instruction] = set()
    for index in large:
        op = listed[index].op
        if feeders := _feeders(op.operands[0], uses, places):
            feed = Region([], sorted(feeders, key=places.__getitem__), op.operands)
            listed[index] = Stage(op, feed.captures(), feed)
            moved.update(feeders)
    return [stage for stage in listed if stage.op not in moved]


def _is_large_reduction(op: Instruction, grid: Grid) -> bool:
    if KERNELS.get(op.op) not in _TAKE_PARTIALS or len(op.operands) != 1:
        return False
    is_large = op.operands[0].type.nbytes * grid.count > AT_ONCE_BYTES
    return is_large and bool(reducers_of(op.regions[0]) and op.attrs["groups"].on(grid))


def _feeders(partial: Value, uses: Counter[Value], places: dict[Instruction, int]) -> list[Instruction]:
    """The ops that nothing else needs, back to where their results are smaller than `partial`."""
    found, wanted, claimed = [], [partial], Counter[Value]()
    while wanted:
        value = wanted.pop()
        claimed[value] += 1
        op = value.producer
        if op is None or op not in places or claimed[value] < uses[value]:
            continue
        if op.op in _BATCHABLE and len(op.results) == 1 and value.type.size >= partial.type.size:
            found.append(op)
            wanted += inputs_of(op)
    return found


@dataclass(frozen=True)
class Partials:
    """A reduction's operand that is yet to be made. `make` gives it for the devices of its arguments."""

    type: TensorType
    make: Callable[..., np.ndarray]
    arguments: Sequence[np.ndarray]

    def batches(self, grid: Grid, axes: Sequence[int]) -> Iterator[np.ndarray]:
        """Arrays that have, between them, one entry for each member of the groups along `axes`."""
        devices = list(np.broadcast_shapes(*(array.shape[: len(grid.sizes)] for array in self.arguments)))
        others = math.prod(size for axis, size in enumerate(devices) if axis not in axes)
        room = max(BATCH_BYTES // (self.type.nbytes * others), 1)
        runs = {}
        for axis in sorted(axes, reverse=True):
            size, step = grid.sizes[axis], min(grid.sizes[axis], room)
            runs[axis] = [range(start, min(start + step, size)) for start in range(0, size, step)]
            room //= step
        for chosen in product(*runs.values()):
            members = dict(zip(runs, chosen))
            made = self.make(*[_of_members(array, members) for array in self.arguments])
            yield np.broadcast_to(
                made, [len(members.get(axis, range(n))) for axis, n in enumerate(made.shape)]
            )


def _of_members(array: np.ndarray, members: dict[int, range]) -> np.ndarray:
    index = [slice(None)] * array.ndim
    for axis, run in members.items():
        if array.shape[axis] > 1:
            index[axis] = slice(run.start, run.stop)
    return array[tuple(index)]
