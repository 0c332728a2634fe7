"""Find where a per-device program keeps a value in a narrower float than the global program does.

A run in float64 cannot see this, since it widens that type too.
"""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

from spmdsim.checking.pairing import History
from spmdsim.ir import Instruction, Module, Value
from spmdsim.ir.types import kind_of, numpy_type

_SAMPLES = 8
_SAME = 1e-11


class Narrowing(NamedTuple):
    op: Instruction
    before: Value
    carried: list[Value]
    """`before`, and what it becomes by moves, casts and collectives. One may be a global value."""

    def __str__(self) -> str:
        source = self.op.origin or self.op
        types = f"from {self.before.type.dtype} to {self.op.results[0].type.dtype}"
        return f"a narrowed type: {source.place} takes a value {types}, which the program does not"


@cache
def _holds(wide: str, narrow: str) -> bool:
    """Whether every number of one float type is also one of the other."""
    first, second = (ml_dtypes.finfo(numpy_type(name)) for name in (wide, narrow))
    return first.nmant >= second.nmant and first.nexp >= second.nexp


def _floats(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if value.type.kind in "fc"]


def suspects(local: Module) -> list[Narrowing]:
    """The ops that narrow a float, but for those that are known to stand for a global op which does."""
    found = []
    for op in local.main.walk():
        if op.op != "convert" and not op.traits.matrix:
            continue
        before, dtype = op.operands[0], op.results[0].type.dtype
        if len(_floats([before, op.results[0]])) < 2 or _holds(dtype, before.type.dtype):
            continue
        if (
            op.origin and dtype in [value.type.dtype for value in op.origin.results]
        ) or op not in local.graph:
            continue
        if not _is_default_precision(local, op):
            carried = local.graph.downstream(op.results, _is_moved, most=16)
            found.append(Narrowing(op, before, [op.result, *filter(_is_moved, list(carried)[1:])]))
    return found


def _is_moved(value: Value) -> bool:
    op = value.producer
    if op is None or op.op in ("convert", "concatenate"):
        return True
    return op.traits.rearranges or op.traits.identity or op.traits.collective or op.traits.control_flow


def _is_default_precision(local: Module, op: Instruction) -> bool:
    """A TPU's matmuls take float32 operands as bfloat16, unless the program asks for more."""

    def is_still_narrow(value: Value) -> bool:
        return value.type.dtype == "bf16" and _is_moved(value)

    ends = [
        value for value in local.graph.downstream(op.results, is_still_narrow) if not is_still_narrow(value)
    ]
    return (
        op.op == "convert"
        and op.result.type.dtype == "bf16"
        and bool(ends)
        and all(
            value.producer and value.producer.traits.matrix and value.type.dtype == "f32" for value in ends
        )
    )


def is_foreign(narrowing: Narrowing, dtypes: set[str]) -> bool:
    """Whether the global program, which has these types, has no float as narrow."""
    narrow = narrowing.op.result.type.dtype
    return not any(kind_of(numpy_type(own)) in "fc" and _holds(narrow, own) for own in dtypes)


def sample(array: np.ndarray) -> np.ndarray:
    """Some elements that are unlikely to turn up anywhere by chance."""
    flat = np.real(array).ravel()
    flat = flat[:: max(flat.size // 256, 1)]
    flat = np.unique(flat[np.isfinite(flat) & (flat * 64 % 1 != 0)])
    return flat[:: max(flat.size // _SAMPLES, 1)]


def confirmed(
    found: list[Narrowing], samples: Mapping[Value, np.ndarray], history: History
) -> list[Narrowing]:
    """Those whose elements the global program holds too, in a run in float64, but only in wider types."""

    @cache
    def elements(dtype: str, as_narrow: bool) -> np.ndarray:
        values = [value for value in _floats(history) if _holds(dtype, value.type.dtype) == as_narrow]
        return np.sort(np.concatenate([[0.0], *(np.real(own).ravel() for v in values for own in history[v])]))

    def occur(numbers: np.ndarray, table: np.ndarray) -> np.ndarray:
        margin = np.abs(numbers) * _SAME
        return np.searchsorted(table, numbers - margin) < np.searchsorted(table, numbers + margin)

    def is_fault(narrowing: Narrowing) -> bool:
        dtype = narrowing.op.result.type.dtype
        taken = [samples[value] for value in narrowing.carried if value in samples and samples[value].size]
        if any(occur(numbers, elements(dtype, True)).mean() > 0.25 for numbers in taken):
            return False
        return any(occur(numbers, elements(dtype, False)).mean() > 0.75 for numbers in taken)

    return list(filter(is_fault, found))
