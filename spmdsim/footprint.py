"""How much of this machine's memory a simulation will take, known before any of it is allocated.

The runtime stores a value once for each device that may hold different data, so the estimate follows which
grid axes each value varies along. It also knows which ops are views, and when each array is freed.
"""

from functools import cache
from typing import NamedTuple

from spmdsim.ir import Instruction, Module, Region, Value
from spmdsim.ir.ops import MATRIX_OPS
from spmdsim.ir.spread import Mask, mask_of, spread
from spmdsim.runtime.batching import AT_ONCE_BYTES, BATCH_BYTES, stages
from spmdsim.runtime.numerics import working_type
from spmdsim.sharding import Groups
from spmdsim.spmd.driver import Partitioned

_SPREADS = frozenset({"broadcast_in_dim", "constant", "iota"})
"""Their results are views that repeat a few elements."""
_VIEWS = frozenset({"reshape", "reverse", "slice", "transpose"})
_CONTROL_FLOW = frozenset({"while", "case", "if"})
_SAME_FOR_GROUP = frozenset({"all_gather", "all_reduce", "collective_broadcast"})


class Footprint(NamedTuple):
    peak_bytes: int
    largest: str
    """The place of the value that takes the most."""


def require_memory(partitioned: Partitioned, annotated: Module) -> None:
    """Refuse to simulate a program that would pass the limit `memory_bytes`."""
    peak, largest = estimate(partitioned, annotated)
    annotated.limits.require(
        "memory_bytes",
        peak,
        f"running this would take about {peak / 2**30:,.1f} GiB ({peak:,} bytes)",
        largest,
        "`spmdsim plan` needs no data, and works at any size. To run it, use smaller shapes.",
    )


def estimate(partitioned: Partitioned, annotated: Module) -> Footprint:
    main, walk = partitioned.module.main, _Walk(partitioned)
    held = sum([param.type.nbytes for param in annotated.main.params])
    held += sum([walk.stored(param) for param in main.params if walk.varies[param]])
    running = walk.peak(main)
    whole = [result.type.nbytes for result in annotated.results]
    assembling = (
        sum([walk.stored(output) for output in set(main.outputs)]) + sum(whole) + max(whole, default=0)
    )
    size, place = walk.largest
    for value in (*annotated.main.params, *annotated.main.outputs):
        if value.type.nbytes >= size:
            size, place = value.type.nbytes, value.producer.place if value.producer else value.name
    return Footprint(held + max(running, assembling), place)


def _stored_apart(partitioned: Partitioned) -> dict[Value, Mask]:
    """For each value, the grid axes along which the runtime keeps an entry for every device."""
    grid, main = partitioned.grid, partitioned.module.main
    everywhere = mask_of(range(len(grid.sizes)))

    @cache
    def along(groups: Groups) -> Mask | None:
        aligned = groups.on(grid)
        return mask_of(aligned.axes) if aligned else None

    def transfer(op: Instruction, before: Mask) -> Mask:
        if "groups" not in op.attrs:
            return everywhere if op.op == "partition_id" else before
        if (axes := along(op.attrs["groups"])) is None:
            return everywhere
        return before & ~axes if op.op in _SAME_FOR_GROUP else before | axes

    params = {
        param: mask_of(layout.axes + layout.pending) if layout.device is None else everywhere
        for param, layout in zip(main.params, partitioned.inputs)
    }
    return spread(main, params, transfer)


class _Walk:
    def __init__(self, partitioned: Partitioned) -> None:
        self.varies = _stored_apart(partitioned)
        self.largest = (0, "")
        self._grid = partitioned.grid
        self._copies: dict[Mask, int] = {}
        self._repeating: set[Value] = set()

    def stored(self, value: Value) -> int:
        """The bytes of an array that holds the value for all devices."""
        mask = self.varies[value]
        if mask not in self._copies:
            axes = range(len(self._grid.sizes))
            self._copies[mask] = self._grid.size([axis for axis in axes if mask >> axis & 1])
        return value.type.nbytes * self._copies[mask]

    def peak(self, region: Region) -> int:
        """The most that the region's own arrays take at once."""
        steps = stages(region, self._grid)
        owner: dict[Value, Value] = {}  # the value whose array a view looks into
        last_use: dict[Value, int] = {}
        made: list[tuple[int, Value, int]] = []
        change = [0] * (len(steps) + 2)
        for index, (op, inputs, feed) in enumerate(steps):
            for value in inputs:
                last_use[owner.get(value, value)] = index
            scratch = self._peak_inside(op)
            if self._is_view(op):
                if inputs:
                    owner[op.result] = owner.get(inputs[0], inputs[0])
                continue
            sizes = [self.stored(result) for result in op.results]
            made += [(index, *pair) for pair in zip(op.results, sizes)]
            scratch += self._batch(op, feed) if feed else self._scratch(op, sum(sizes))
            change[index] += scratch
            change[index + 1] -= scratch
            if sum(sizes) > self.largest[0]:
                self.largest = (sum(sizes), (op.origin or op).place)
        last_use.update({owner.get(value, value): len(steps) for value in region.outputs})
        for index, value, size in made:
            change[index] += size
            change[last_use.get(value, index) + 1] -= size
        live = highest = 0
        for step in change:
            live += step
            highest = max(highest, live)
        return highest

    def _is_view(self, op: Instruction) -> bool:
        if op.op in _SPREADS or (op.op in _VIEWS and op.operands[0] in self._repeating):
            if op.op == "reshape":  # numpy has to write the repeats out
                return False
            self._repeating.add(op.results[0])
            return True
        return op.op in _VIEWS

    def _peak_inside(self, op: Instruction) -> int:
        if op.op not in _CONTROL_FLOW:
            return 0
        peak = max(map(self.peak, op.regions))
        if op.op != "while":
            return peak
        # To notice a cycle, the runtime keeps one earlier state.
        body = op.regions[1]
        return peak + sum([self.stored(new) for new, old in zip(body.outputs, body.params) if new is not old])

    def _batch(self, op: Instruction, feed: Region) -> int:
        """What a reduction needs that makes its own operand: one batch of devices, and the running totals."""
        largest, whole = self.largest, self.peak(feed)
        if (stored := self.stored(op.operands[0])) <= AT_ONCE_BYTES:
            return whole
        self.largest = largest  # the feed's values never exist whole
        total = self.stored(op.result)
        return whole * max(BATCH_BYTES, total) // stored + 2 * total * _widening(op.result)

    def _scratch(self, op: Instruction, result_bytes: int) -> int:
        """What a kernel needs besides its result: copies of operands, and a convolution's patches."""
        if not op.results or not op.operands or op.op in _CONTROL_FLOW:
            return 0
        widening = _widening(op.operands[0])
        if op.op not in MATRIX_OPS and widening == 1:
            return 0
        scratch = widening * sum([self.stored(value) for value in op.operands])
        if op.op == "convolution" and (features := op.results[0].shape[op.attrs["result_dims"][1]]):
            taps = op.operands[1].type.size // features * op.attrs["feature_group_count"]
            scratch += widening * result_bytes // features * taps
        return scratch + (widening * result_bytes if widening > 1 else 0)


def _widening(value: Value) -> int:
    """How many times larger a value is in the type that kernels compute in."""
    dtype = value.type.numpy
    return working_type(dtype).itemsize // dtype.itemsize
