"""The same program in float64, to tell rounding from a bug."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from spmdsim.analysis.costs.traffic import with_repeats
from spmdsim.api.custom_partitioning import restore_unpartitioned
from spmdsim.checking.footprint import of_float64
from spmdsim.checking.noise import fix_signs, has_free_signs
from spmdsim.ir import Attrs, Instruction, Literal, Module, Region, TensorType, Value
from spmdsim.ir.ops import is_observer
from spmdsim.runtime.machine import Observer
from spmdsim.simulation.shards import Assembled
from spmdsim.simulation.simulator import Simulator, storage_of
from spmdsim.spmd import Sharded
from spmdsim.spmd.program import DeviceProgram

# These read or depend on a float's bits, so they keep their types and are wrapped in conversions.
_BITWISE = {"bitcast_convert", "custom_call", "next_after", "reduce_precision", "rng_bit_generator"}

_BYTES_PER_OP = 2**14
"""An op takes about as long to start as to compute this much."""
_MATRIX_FLOPS_PER_OP = 2**18
_UNKNOWN_TRIPS = 8
_SMALL_WORK = 2**9
"""Such a run makes under 8 MiB of arrays, and estimating that would take as long as running."""


class WideProgram:
    """A per-device program in float64. It takes the arrays that the original takes, tokens too."""

    def __init__(self, program: DeviceProgram) -> None:
        self.counterparts: dict[Value, Value] = {}
        self.module = widened(program.module, self.counterparts)
        self.own_types = {wide: value.type for value, wide in self.counterparts.items()}
        bound = {
            value: Sharded(tensor.type, tensor.layout, self.counterparts[tensor.local])
            for value, tensor in program.bound.items()
            if tensor.local in self.counterparts
        }
        self.program = replace(program, module=self.module, bound=bound)
        self._limits = program.module.limits
        self._watchers: list[Observer] = [fix_signs] * any(map(has_free_signs, self.module.main.walk()))

    @cached_property
    def work(self) -> float:
        """What a run takes, counted in small ops. It does not depend on the machine, so replays agree."""
        storage, total = storage_of(self.program), 0.0
        for op, repeats in with_repeats(self.module.main):
            size = sum([storage.nbytes(value) for value in op.results])
            own = 1 + size / _BYTES_PER_OP
            if op.op == "sort":  # a sorting network, where the comparator is not a plain one
                own *= 1 + math.log2(op.results[0].shape[op.attrs["dimension"]] + 1) ** 2
            elif size and op.traits.flops and (op.traits.matrix or op.regions):
                copies = size / sum([value.type.numpy_bytes for value in op.results])
                rate = _MATRIX_FLOPS_PER_OP if op.traits.matrix else _BYTES_PER_OP / 8
                own += copies * (op.traits.flops(op) or 0) / rate
            total += own * (_UNKNOWN_TRIPS if repeats is None else repeats)
        return total

    @cached_property
    def simulator(self) -> Simulator:
        if self.work > _SMALL_WORK or any(
            param.type.size > _BYTES_PER_OP for param in self.module.main.params
        ):
            of_float64(self.program).require(self._limits, "it")
        return Simulator(self.program)

    def run(
        self, arrays: Sequence[np.ndarray], observers: Sequence[Observer] = (), most_trips: int | None = None
    ) -> list[Assembled]:
        watchers = [*self._watchers, *observers]

        def observe(op: Instruction, results: list[np.ndarray]) -> None:
            for watcher in watchers:
                watcher(op, results)

        iterations = min(self._limits.iterations, most_trips or self._limits.iterations)
        self.module.limits = replace(self._limits, iterations=iterations)
        return self.simulator.execute(self.inputs(arrays), observe if watchers else None).results

    def inputs(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [array.astype(param.type.numpy) for array, param in zip(arrays, self.module.main.params)]


def wide_type(type: TensorType) -> TensorType:
    return TensorType({"f": "f64", "c": "c128"}.get(type.kind, type.dtype), type.shape)


def widened(module: Module, mapping: dict[Value, Value] | None = None) -> Module:
    """A copy with 64-bit floats, which prints nothing. `mapping` gains each value's counterpart."""
    module = restore_unpartitioned(module.clone(mapping))
    narrow = {value: value.type for value in module.main.values()}
    _widen(module.main, narrow)
    for result in module.results:
        result.type = wide_type(result.type)
    return module


def _widen(region: Region, narrow: dict[Value, TensorType]) -> None:
    for param in region.params:
        param.type = wide_type(param.type)
    instructions = []
    for op in region.instructions:
        for result in op.results:
            result.type = wide_type(result.type)
        if "callback" in op.attrs and not op.results:
            continue
        if op.op in _BITWISE and not op.traits.identity and not is_observer(op):
            instructions += _wrapped(op, narrow)
            continue
        if op.op == "constant" and op.attrs["value"] is not None:
            op.attrs = Attrs(value=Literal(op.attrs["value"].array.astype(op.result.type.numpy)))
        for inner in op.regions:
            _widen(inner, narrow)
        instructions.append(op)
    region.instructions = instructions


def _wrapped(op: Instruction, narrow: dict[Value, TensorType]) -> list[Instruction]:
    def narrowed(value: Value) -> Value:
        return value if narrow[value] == value.type else Value(narrow[value], value.name, value.sharding)

    def conversion(source: Value, target: Value) -> Instruction:
        return Instruction("convert", [source], [target], name=op.name, location=op.location)

    operands, results = list(map(narrowed, op.operands)), list(map(narrowed, op.results))
    before = [conversion(wide, own) for wide, own in zip(op.operands, operands) if wide is not own]
    after = [conversion(own, wide) for wide, own in zip(op.results, results) if wide is not own]
    core = Instruction(op.op, operands, results, op.attrs, op.regions, op.name, op.location, op.frontend)
    return [*before, core, *after]
