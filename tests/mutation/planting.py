"""Plant one fault in a copy of a per-device program, ours or XLA's.

`sample(program, seed, count)` picks faults, evenly over the kinds, and `planted(program, fault)` applies one.
Every faulty program is still well typed. Not every fault changes a result: see `effects.py`.
"""

import random
from collections import defaultdict
from dataclasses import replace
from itertools import chain, zip_longest
from typing import NamedTuple

import ml_dtypes
import numpy as np

from spmdsim.ir import Attrs, Instruction, Literal, TensorType, Value
from spmdsim.ir.ops import constant_of, reducer_region, reducers_of
from spmdsim.sharding import Groups
from spmdsim.spmd import Sharded

KINDS = {}
"""For each kind of fault: whether it fits an op, and how to plant it there."""


class Fault(NamedTuple):
    kind: str
    position: int
    """Of the op, in `module.main.walk()`."""
    op: str

    def __str__(self):
        return f"{self.kind} at op {self.position} ({self.op})"


def all_faults(program):
    on_tensors = set(_tensor_ops(program.module.main))
    return [
        Fault(name, position, op.op)
        for position, op in enumerate(program.module.main.walk())
        if op in on_tensors and op.results and op.results[0].type.size
        for name, (fits, _) in KINDS.items()
        if fits(op)
    ]


def sample(program, seed, count):
    rng, by_kind = random.Random(seed), defaultdict(list)
    faults = all_faults(program)
    for fault in rng.sample(faults, len(faults)):
        by_kind[fault.kind].append(fault)
    rounds = zip_longest(*rng.sample(list(by_kind.values()), len(by_kind)))
    return list(filter(None, chain.from_iterable(rounds)))[:count]


def planted(program, fault, records=True):
    """Without `records`, nothing ties the copy to the global program, as in a dump with no metadata."""
    copies = {}
    module = program.module.clone(copies)
    op = list(module.main.walk())[fault.position]
    KINDS[fault.kind][1](_Site(module, program.grid, op), op)
    if not records:
        for own in module.main.walk():
            own.origin = None
    bound = {
        value: Sharded(tensor.type, tensor.layout, copies[tensor.local])
        for value, tensor in program.bound.items()
        if records and tensor.local in copies
    }
    return replace(program, module=module, bound=bound, causes={}, reshards={})


def _tensor_ops(region):
    for op in region.instructions:
        yield op
        for inner in op.regions if op.traits.control_flow else ():
            yield from _tensor_ops(inner)


class _Site:
    """Emits ops just before `op`."""

    def __init__(self, module, grid, op):
        self.op, self.everyone = op, Groups(grid, tuple(range(len(grid.sizes))))
        self.region = next(region for region in module.main.regions() if op in region.instructions)

    def emit(self, name, operands, type=None, regions=(), **attrs):
        result = Value(type or operands[-1].type, "planted")
        op = Instruction(name, operands, [result], Attrs(attrs), regions, "planted")
        self.region.instructions.insert(self.region.instructions.index(self.op), op)
        return result

    def full(self, number, type):
        literal = Literal(np.array(number).astype(type.numpy))
        scalar = self.emit("constant", [], TensorType(type.dtype), value=literal)
        return self.emit("broadcast_in_dim", [scalar], type, broadcast_dimensions=())

    def on_last_device(self, there, elsewhere):
        index = self.emit("axis_index", [], TensorType("s32"), groups=self.everyone)
        last = self.full(self.everyone.size - 1, index.type)
        is_last = self.emit("compare", [index, last], TensorType("pred"), comparison_direction="EQ")
        return self.emit("select", [is_last, there, elsewhere])

    def result(self):
        """What the op computed, ahead of `becomes`."""
        return self.emit(self.op.op, self.op.operands, self.op.result.type, self.op.regions, **self.op.attrs)

    def becomes(self, value):
        self.op.op, self.op.operands, self.op.attrs, self.op.regions = "copy", [value], Attrs(), ()


def kind(fits):
    def register(plant):
        KINDS[plant.__name__.replace("_", " ")] = fits, plant
        return plant

    return register


def _is(*names):
    return lambda op: op.op in names and len(op.results) == 1


def _is_float(value):
    return value.type.kind == "f"


def _is_exchange(op):
    return op.traits.collective and len(op.operands) == len(op.results) == 1 and op.attrs["groups"].size > 1


def _is_sum(op):
    return _is_exchange(op) and bool(op.regions) and reducers_of(op.regions[0]) == ("add",)


def _carries_floats(op):
    return (_is_exchange(op) or op.traits.matrix) and _is_float(op.operands[0]) and _is_float(op.result)


def _other_axes(op):
    groups = op.attrs["groups"]
    first = groups.axes[0]
    return [axis for axis in groups.others if groups.grid.sizes[axis] == groups.grid.sizes[first]]


def _start_slots(op):
    first = {"dynamic_slice": 1, "dynamic_update_slice": 2}.get(op.op, len(op.operands))
    return [slot for slot in range(first, len(op.operands)) if constant_of(op.operands[slot]) is None]


def _is_index_arithmetic(op):
    return _is("add", "subtract")(op) and op.result.type.kind in "iu"


# Collectives.


@kind(lambda op: _is_exchange(op) and op.result.type == op.operands[0].type)
def dropped_collective(site, op):
    site.becomes(op.operands[0])


@kind(lambda op: _is_sum(op) and op.op == "all_reduce")
def doubled_collective(site, op):
    op.operands = [site.result()]


@kind(lambda op: _is_exchange(op) and op.regions and _is_float(op.result))
def wrong_reducer(site, op):
    op.regions = [reducer_region("maximum" if _is_sum(op) else "add", op.result.type.dtype)]


@kind(lambda op: _is_exchange(op) and op.op == "all_reduce" and len(op.attrs["groups"].axes) > 1)
def groups_too_small(site, op):
    groups = op.attrs["groups"]
    op.attrs = op.attrs.updated(groups=groups._replace(axes=groups.axes[1:]))


@kind(lambda op: _is_exchange(op) and _other_axes(op))
def groups_along_another_axis(site, op):
    groups = op.attrs["groups"]
    op.attrs = op.attrs.updated(groups=groups._replace(axes=(_other_axes(op)[0], *groups.axes[1:])))


@kind(lambda op: _is_exchange(op) and op.op != "all_reduce")
def groups_in_another_order(site, op):
    table = op.attrs["groups"].table().copy()
    table[-1, [-2, -1]] = table[-1, [-1, -2]]
    op.attrs = op.attrs.updated(groups=Groups.from_table(table))


@kind(lambda op: _is_exchange(op) and op.attrs.get("pairs"))
def missing_pair(site, op):
    op.attrs = op.attrs.updated(pairs=op.attrs["pairs"][:-1])


@kind(lambda op: _is_exchange(op) and op.attrs.get("pairs"))
def reversed_pairs(site, op):
    op.attrs = op.attrs.updated(pairs=tuple(pair[::-1] for pair in op.attrs["pairs"]))


@kind(_is_sum)
def lost_partial_sum(site, op):
    op.operands = [site.on_last_device(site.full(0, op.operands[0].type), op.operands[0])]


# Data.


@kind(lambda op: _is_exchange(op) or op.traits.matrix or _is("gather", "dynamic_slice", "scatter")(op))
def swapped_shards(site, op):
    last = site.everyone.size - 1
    pairs = tuple(zip(range(last + 1), [*range(last - 1), last, last - 1])) if last else ((0, 0),)
    op.operands[0] = site.emit("collective_permute", op.operands[:1], groups=site.everyone, pairs=pairs)


@kind(lambda op: _carries_floats(op) or (_is("add", "multiply")(op) and _is_float(op.result)))
def zeroed_operand(site, op):
    op.operands[-1] = site.full(0, op.operands[-1].type)


@kind(_carries_floats)
def scaled_by_one_percent(site, op):
    op.operands[0] = site.emit("multiply", [op.operands[0], site.full(1.01, op.operands[0].type)])


@kind(lambda op: _carries_floats(op) and ml_dtypes.finfo(op.operands[0].type.numpy).nmant > 3)
def narrowed_type(site, op):
    type = op.operands[0].type
    narrow = "bf16" if ml_dtypes.finfo(type.numpy).nmant > 7 else "f8e4m3fn"
    op.operands[0] = site.emit(
        "convert", [site.emit("convert", op.operands[:1], type._replace(dtype=narrow))], type
    )


@kind(lambda op: _is("concatenate")(op) and len(op.operands) > 1)
def swapped_pieces(site, op):
    op.operands = op.operands[::-1]


@kind(lambda op: _is("reduce", "pad")(op) and _is_float(op.result))
def wrong_initial_value(site, op):
    op.operands[1] = site.full(0 if constant_of(op.operands[1]) else 1, op.operands[1].type)


# Offsets and masks.


@kind(lambda op: _start_slots(op) or _is_index_arithmetic(op))
def dropped_offset(site, op):
    for slot in _start_slots(op)[:1] or [1]:
        op.operands[slot] = site.full(0, op.operands[slot].type)


@kind(_start_slots)
def offset_off_by_one(site, op):
    start = op.operands[slot := _start_slots(op)[0]]
    op.operands[slot] = site.on_last_device(site.emit("subtract", [start, site.full(1, start.type)]), start)


_NEARLY = {"LT": "LE", "LE": "LT", "GT": "GE", "GE": "GT"}


@kind(
    lambda op: (
        op.op == "compare"
        and op.attrs["comparison_direction"] in _NEARLY
        and op.operands[0].type.kind in "iu"
    )
)
def bound_off_by_one(site, op):
    op.attrs = op.attrs.updated(comparison_direction=_NEARLY[op.attrs["comparison_direction"]])


@kind(_is("select"))
def mask_always_true(site, op):
    site.becomes(op.operands[1])


@kind(_is("select"))
def mask_always_false(site, op):
    site.becomes(op.operands[2])


@kind(_is("clamp"))
def dropped_clamp(site, op):
    site.becomes(op.operands[1])


# Loops.


def _changing_floats(loop):
    body = loop.regions[1]
    pairs = enumerate(zip(body.params, body.outputs))
    return [slot for slot, (old, new) in pairs if old is not new and _is_float(old)]


@kind(lambda op: op.op == "while" and _changing_floats(op))
def stale_carry(site, op):
    slot, body = _changing_floats(op)[-1], op.regions[1]
    body.outputs[slot] = body.params[slot]
