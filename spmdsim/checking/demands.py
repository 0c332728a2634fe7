"""What a program asks of each input, read from its graph: an index range, a sign, a scale."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from spmdsim.analysis.roles import Roles, is_matmul
from spmdsim.ir import Instruction, Module, Value
from spmdsim.ir.ops import LAPACK_CALLS, constant_of, reducers_of

_NEED_POSITIVE = {"sqrt", "rsqrt", "log", "log2", "log_plus_one", "power", "lgamma", "digamma"}
_KEEP_SIGN = {"add", "concatenate", "convert", "dynamic_update_slice", "gather", "minimum", "scatter", "tanh"}
_NEAR = 64
"""How many values are searched for what an index, a bound or a weight comes from."""


class Extent(NamedTuple):
    """An index may be 0 to `size - 1`, and selects from a dim that has shards of `shard` elements."""

    size: int
    shard: int


@dataclass
class Demand:
    positive: bool = False
    invertible: bool = False
    """It is factored or solved with, so it should be symmetric, with a heavy diagonal."""
    fan_in: float = 0
    """For a weight, the number of terms that it is summed over, less what the program divides by itself."""
    extents: set[Extent] = field(default_factory=set)
    distinct: bool = False
    ascending: bool = False
    bounds_a_loop: bool = False
    thresholds: set[int] = field(default_factory=set)
    """The constants that an integer is compared with, or divided by."""
    total: int | None = None
    """What group sizes add up to."""
    opaque: bool = False
    """An op reads it whose valid range we do not know."""


def demands_of(module: Module) -> dict[Value, Demand]:
    reader = _Reader(module)
    for op in module.main.walk():
        if op in module.graph:
            reader.read(op)
    for value in reader.kept_positive():
        reader.found[value].positive = True
    return {param: reader.found[param] for param in module.main.params}


def _is_integer(value: Value) -> bool:
    return value.type.kind in "iu"


class _Reader:
    def __init__(self, module: Module) -> None:
        self.found: dict[Value, Demand] = defaultdict(Demand)
        self._graph, self._roles, self._devices = module.graph, Roles(module), module.devices
        self._params = set(module.main.params)
        self._positive: list[Value] = []

    def read(self, op: Instruction) -> None:
        for index, extent in self._indices(op):
            for demand in self._integers_behind(index):
                demand.extents.update([extent] * (extent.size > 1))
                demand.ascending |= bool(op.attrs.get("indices_are_sorted"))
                demand.distinct |= op.op == "scatter" and (
                    bool(op.attrs.get("unique_indices")) or not reducers_of(op.regions[0])
                )
        if op.op in ("compare", "remainder", "minimum", "maximum") and _is_integer(op.operands[0]):
            self._read_bound(op)
        elif op.op == "while":
            for demand in self._integers_behind(op.regions[0].outputs[0], through_masks=True):
                demand.bounds_a_loop = True
        elif op.op in _NEED_POSITIVE or op.op == "divide":
            self._positive.append(op.operands[op.op == "divide"])
        elif op.op in ("cholesky", "triangular_solve") or LAPACK_CALLS.get(op.key) in ("potrf", "trsm"):
            near = self._graph.upstream(op.operands[:1], most=_NEAR)
            for param in self._params.intersection(near):
                self.found[param].invertible |= param.shape == op.operands[0].shape
        elif op.op in ("custom_call", "ragged_all_to_all") and not op.traits.identity:
            for operand in op.operands:
                for demand in self._integers_behind(operand):
                    demand.opaque = True
        if op.op == "ragged_dot":
            for demand in self._integers_behind(op.operands[2]):
                demand.total = op.operands[0].shape[op.attrs["lhs_ragged_dimensions"][0]]
        if is_matmul(op):
            self._read_weight(op)

    # Indices and bounds.

    def _indices(self, op: Instruction) -> Iterator[tuple[Value, Extent]]:
        if op.op == "gather":
            for dim in op.attrs["start_index_map"]:
                yield op.operands[1], self._extent(op.operands[0], dim, op.attrs["slice_sizes"][dim])
        elif op.op == "scatter":
            for dim in op.attrs["scatter_dims_to_operand_dims"]:
                yield op.operands[len(op.results)], self._extent(op.operands[0], dim, 1)
        elif op.op in ("dynamic_slice", "dynamic_update_slice"):
            whole = op.operands[0]
            window = op.result if op.op == "dynamic_slice" else op.operands[1]
            for dim, start in enumerate(op.operands[len(op.operands) - whole.type.rank :]):
                yield start, self._extent(whole, dim, window.shape[dim])
        elif op.op == "case":
            yield op.operands[0], Extent(len(op.regions), 1)

    def _extent(self, value: Value, dim: int, window: int) -> Extent:
        sharding, size = value.sharding, value.shape[dim]
        axes = sharding.dims[dim].axes if sharding and sharding.dims else ()
        return Extent(size - window + 1, max(-(-size // math.prod(axis.size for axis in axes)), 1))

    def _read_bound(self, op: Instruction) -> None:
        """A comparison with an iota is an index too: a one-hot label, a position or a length."""
        for own, other in (op.operands, op.operands[::-1]):
            if (number := constant_of(other)) is not None:
                for demand in self._integers_behind(own):
                    demand.thresholds.add(int(number))
                continue
            near = self._graph.upstream([other], _is_integer, most=8)
            iota = next((v.producer for v in near if v.producer and v.producer.op == "iota"), None)
            if iota and op.op == "compare":
                size = iota.result.shape[iota.attrs["iota_dimension"]]
                dims = [dim for dim, n in enumerate(op.result.shape) if n == size]
                shard = min((self._extent(op.result, dim, 1).shard for dim in dims), default=size)
                for demand in self._integers_behind(own):
                    demand.extents.update([Extent(size, shard)] * (size > 1))

    def _integers_behind(self, value: Value, through_masks: bool = False) -> list[Demand]:
        kinds = "iub" if through_masks else "iu"
        if value.type.kind not in kinds:
            return []
        near = self._graph.upstream([value], lambda own: own.type.kind in kinds, _NEAR)
        return [self.found[own] for own in near if own in self._params and _is_integer(own)]

    # Weights.

    def _read_weight(self, op: Instruction) -> None:
        """A weight's first matmul is the forward one."""
        (left, left_gain), (right, right_gain) = map(self._unscaled, op.operands[:2])
        weights = [value for value in (right, left) if value in self._params and value.type.rank > 1]
        if not weights or self.found[weights[0]].fan_in or not op.operands[1].type.size:
            return
        if op.op == "convolution":
            terms = op.operands[1].type.size // op.result.shape[op.attrs["result_dims"][1]]
        else:
            terms = math.prod(op.operands[0].shape[dim] for dim in op.attrs["lhs_contracting_dimensions"])
        users = self._graph.users(op.result)
        after = _scaling(users[0]) if len(users) == 1 and users[0] else None
        gain = left_gain * right_gain * (after[1] if after else 1)
        self.found[weights[0]].fan_in = min(max(terms * gain**2, 0.25), 4 * terms)

    def _unscaled(self, value: Value) -> tuple[Value, float]:
        value, gain = self._roles.original(value), 1.0
        while value.producer and (scaling := _scaling(value.producer)):
            value, gain = self._roles.original(scaling[0]), gain * scaling[1]
        return value, gain

    # Signs.

    def kept_positive(self) -> set[Value]:
        found, waiting = set(self._positive), list(self._positive)
        while waiting:
            fresh = [value for value in self._signs_behind(waiting.pop()) if value not in found]
            found.update(fresh)
            waiting += fresh
        return found

    def _signs_behind(self, value: Value) -> list[Value]:
        """What should be positive for the value to be. A square or an exponential needs nothing."""
        op = value.producer
        if op is None or self._graph.node(value) is value:
            return self._graph.sources(value)
        if op.op in ("multiply", "divide") or op.traits.matrix:
            roots = {self._roles.original(operand) for operand in op.operands}
            is_scaled = any(self._is_scalar(operand) for operand in op.operands)
            return op.operands if len(roots) > 1 and (is_scaled or roots <= self._params) else []
        if op.op in ("select", "subtract"):
            return op.operands[1:] if op.op == "select" else op.operands[:1]
        keeps = op.op in _KEEP_SIGN or op.op.startswith("reduce") or op.traits.collective
        return op.operands if keeps or op.traits.rearranges or op.traits.identity else []

    def _is_scalar(self, value: Value) -> bool:
        op = value.producer
        return value.type.size == 1 or bool(
            op and op.op == "broadcast_in_dim" and self._is_scalar(op.operands[0])
        )


def _scaling(op: Instruction) -> tuple[Value, float] | None:
    """The operand and the factor, if the op multiplies or divides by a constant."""
    if op.op in ("multiply", "divide"):
        for own, other in (op.operands, op.operands[::-1])[: 1 + (op.op == "multiply")]:
            number = constant_of(other)
            if number is not None and 1e-30 < (size := abs(complex(number))) < 1e30:
                return own, size if op.op == "multiply" else 1 / size
    return None
