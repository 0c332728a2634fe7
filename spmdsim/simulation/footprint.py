"""How much of this machine's memory a simulation will take, known before any of it is allocated.

The estimate knows how large each array is, which ops are views, and when each array is freed. It is that
of an observed run, which recomputes nothing and overwrites nothing.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from itertools import accumulate, chain
from typing import Any, NamedTuple

from spmdsim.ir import Instruction, Region, Value
from spmdsim.ir.traits import Traits
from spmdsim.ir.types import numpy_type
from spmdsim.runtime.batching import Fusion, schedule
from spmdsim.runtime.numerics import working_type
from spmdsim.runtime.storage import Storage
from spmdsim.simulation.simulator import Simulator, storage_of
from spmdsim.spmd.program import DeviceProgram
from spmdsim.support.errors import LimitError
from spmdsim.support.limits import Limits, address_space_left

_INDEX_COPIES = 3


class Footprint(NamedTuple):
    peak_bytes: int
    largest: str
    """The place of the value that takes the most."""

    def require(self, limits: Limits, doing: str) -> None:
        """Refuse what would pass the limit `memory_bytes`, or the system's limit on this process."""
        peak = self.peak_bytes
        what = f"{doing} would take about {peak / 2**30:,.1f} GiB ({peak:,} bytes)"
        advice = "`spmdsim plan` needs no data, and works at any size. To run it, use smaller shapes."
        limits.require("memory_bytes", peak, what, self.largest, advice)
        if (left := address_space_left()) is not None and peak > left:
            cause = f"{what}, and `ulimit -v` leaves {left / 2**30:,.1f} GiB"
            raise LimitError(cause, advice, self.largest)


def simulator_within_memory(program: DeviceProgram) -> Simulator:
    storage = storage_of(program)
    estimate(program, storage).require(program.module.limits, "running this")
    return Simulator(program, storage)


def _as_listed(entries: Mapping[Any, Any]) -> list[Any]:
    return list(entries.values())


def estimate(
    program: DeviceProgram,
    storage: Storage | None = None,
    in_every_layer: Callable[[Mapping[Any, Any]], list[Any]] = _as_listed,
) -> Footprint:
    """For a rolled program, pass its short one and its `in_every_layer`."""
    main, annotated, storage = program.module.main, program.source, storage or storage_of(program)
    walk = _Allocations(storage)
    held = sum(in_every_layer({param: param.type.numpy_bytes for param in annotated.main.params}))
    held += sum(in_every_layer({own: walk.stored(own) for own in main.params if storage.varies[own]}))
    running = _peak_of(in_every_layer(walk.changes(main)))
    whole = in_every_layer({result: result.type.numpy_bytes for result in annotated.results})
    returned = dict(zip(main.outputs, annotated.results))  # an array that is returned twice counts once
    shards = in_every_layer({result: walk.stored(output) for output, result in returned.items()})
    assembling = sum(shards) + sum(whole) + max(whole, default=0)
    size, place = walk.largest
    for value in (*annotated.main.params, *annotated.main.outputs):
        if value.type.numpy_bytes >= size:
            size, place = value.type.numpy_bytes, value.producer.place if value.producer else value.name
    return Footprint(held + max(running, assembling), place)


def _peak_of(changes: Iterable[tuple[int, int]]) -> int:
    return max(accumulate(chain.from_iterable(changes), initial=0))


class _Allocations:
    def __init__(self, storage: Storage) -> None:
        self.largest = (0, "")
        self._storage, self.stored = storage, storage.nbytes
        self._repeating: set[Value] = set()

    def peak(self, region: Region) -> int:
        """The most that the region's own arrays take at once."""
        return _peak_of(self.changes(region).values())

    def changes(self, region: Region) -> dict[Instruction, tuple[int, int]]:
        """For each op, the change in bytes as it starts, and as it ends."""
        steps = schedule(region, self._storage)
        owner: dict[Value, Value] = {}  # the value whose array a view looks into
        last_use: dict[Value, int] = {}
        sizes: dict[Value, int] = {}
        starts, ends = [0] * len(steps), [0] * (len(steps) + 1)
        for index, (op, inputs, fusion) in enumerate(steps):
            for value in inputs:
                last_use[owner.get(value, value)] = index
            traits, made = op.traits, 0
            if traits.numpy_view and self._stays_a_view(op):
                if inputs:
                    owner[op.result] = owner.get(inputs[0], inputs[0])
                continue
            for result in op.results:
                sizes[result], last_use[result] = self.stored(result), index
                made += sizes[result]
            if traits.control_flow:
                scratch = self._peak_inside(op)
            else:
                scratch = self._batch(op, fusion) if fusion else self._scratch(op, traits, made)
            starts[index], ends[index] = made + scratch, -scratch
            if made > self.largest[0]:
                self.largest = (made, (op.origin or op).place)
        last_use.update({owner.get(value, value): len(steps) for value in region.outputs})
        for value, size in sizes.items():
            ends[last_use[value]] -= size
        return {step.op: (start, end) for step, start, end in zip(steps, starts, ends)}

    def _stays_a_view(self, op: Instruction) -> bool:
        if op.traits.numpy_view == "repeats" or op.operands[0] in self._repeating:
            if op.op == "reshape":  # numpy has to write the repeats out
                return False
            self._repeating.add(op.results[0])
        return True

    def _peak_inside(self, op: Instruction) -> int:
        peak = max(map(self.peak, op.regions))
        if op.op != "while":
            return peak
        # To notice a cycle, the runtime keeps one earlier state.
        body = op.regions[1]
        return peak + sum([self.stored(new) for new, old in zip(body.outputs, body.params) if new is not old])

    def _batch(self, op: Instruction, fusion: Fusion) -> int:
        """What a reduction needs that makes its own operand: one batch of devices, and the running totals."""
        largest, whole = self.largest, self.peak(fusion.terms.rest)
        self.largest = largest  # the fusion's values never exist whole
        totals = 2 * self.stored(op.result) * _widening(op.result.type.dtype)
        return whole * fusion.batch // fusion.members + totals

    def _index_scratch(self, op: Instruction) -> int:
        """Indices are widened to 64 bits and combined, and a scatter's once for each device of its result."""
        indices = op.operands[len(op.results)]
        holder = op.results[0] if op.traits.in_place else indices
        return _INDEX_COPIES * 8 * indices.type.size * self._storage.copies(self._storage.varies[holder])

    def _scratch(self, op: Instruction, traits: Traits, result_bytes: int) -> int:
        """What a kernel needs besides its result: copies of operands, and a convolution's patches."""
        if not op.results or not op.operands:
            return 0
        if traits.indexed:
            return self._index_scratch(op)
        widening = _widening(op.operands[0].type.dtype)
        if not traits.matrix and widening == 1:
            return 0
        scratch = widening * sum([self.stored(value) for value in op.operands])
        if op.op == "convolution" and (features := op.results[0].shape[op.attrs["result_dims"][1]]):
            taps = op.operands[1].type.size // features * op.attrs["feature_group_count"]
            scratch += widening * result_bytes // features * taps
        return scratch + (widening * result_bytes if widening > 1 else 0)


@cache
def _widening(element: str) -> int:
    """How many times larger a value is in the type that kernels compute in."""
    dtype = numpy_type(element)
    return working_type(dtype).itemsize // dtype.itemsize
