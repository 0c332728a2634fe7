"""How far one array is from another, and how far it may be."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from spmdsim.ir import Module, Region, Value, inputs_of
from spmdsim.ir.types import NUMPY_NAMES, kind_of, numpy_type

_BY_MANTISSA_BITS = ((52, 1e-9), (23, 3e-4), (10, 1e-2), (7, 6e-2), (0, 0.25))

_ROUNDING_SLACK = 4
"""A sharded result may be this many times further from the precise one than the unsharded result is."""


def _tolerance_of(dtype: np.dtype) -> float:
    if kind_of(dtype) not in "fc":
        return 0.0
    return next(bound for bits, bound in _BY_MANTISSA_BITS if ml_dtypes.finfo(dtype).nmant >= bits)


TOLERANCES = {name: _tolerance_of(numpy_type(name)) for name in NUMPY_NAMES}


class Comparison(NamedTuple):
    error: float
    """The largest |actual - expected| / (|expected| + scale), where 90% of |expected| lie below scale."""
    tolerance: float
    wrong: np.ndarray
    """Which elements are beyond the tolerance."""

    @property
    def ok(self) -> bool:
        return not self.wrong.any()


def tolerances(module: Module) -> dict[Value, float]:
    """Each value's tolerance: that of the coarsest float on any path to it."""
    found: dict[Value, float] = {}

    def visit(region: Region, inherited: float) -> None:
        found.update((param, max(inherited, TOLERANCES[param.type.dtype])) for param in region.params)
        for op in region.instructions:
            coarsest = max([0.0, *(found[value] for value in inputs_of(op))])
            for inner in op.regions:
                if op.op == "while":  # what a loop computes late reaches its start in the next iteration
                    coarsest = max([coarsest, *(TOLERANCES[value.type.dtype] for value in inner.values())])
                visit(inner, coarsest)
            coarsest = max([coarsest, *(found[value] for inner in op.regions for value in inner.outputs)])
            found.update((result, max(coarsest, TOLERANCES[result.type.dtype])) for result in op.results)

    visit(module.main, 0.0)
    return found


def relative_errors(actual: np.ndarray, expected: np.ndarray, scale: float | None = None) -> np.ndarray:
    """Infinite where only one array has a NaN or an infinity. Integers that differ at all count as 1."""
    if kind_of(expected.dtype) not in "fc":
        return np.asarray(actual != expected, float)
    wide = np.complex128 if kind_of(expected.dtype) == "c" else np.float64
    got, want = actual.astype(wide), expected.astype(wide)
    with np.errstate(all="ignore"):
        errors = np.abs(got - want) / (np.abs(want) + (scale_of(want) if scale is None else scale))
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    return np.where(same, 0, np.where(np.isnan(errors), np.inf, errors))


def scale_of(array: np.ndarray) -> float:
    """The size of a typical large element. Zeros do not count, so that a sparse array has a scale too."""
    sizes = np.abs(array.astype(np.complex128 if kind_of(array.dtype) == "c" else np.float64))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    # XLA flushes float32's denormals to zero, and numpy does not.
    return max(float(np.quantile(sizes, 0.9)) if sizes.size else 0.0, 1e-30)


def compare(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> Comparison:
    errors = relative_errors(actual, expected)
    tolerance = tolerance if kind_of(expected.dtype) in "fc" else 0.0
    return Comparison(float(errors.max(initial=0)), tolerance, errors > tolerance)


def is_rounding(actual: np.ndarray, expected: np.ndarray, precise: np.ndarray, tolerance: float) -> bool:
    """Whether `actual` is about as close to a higher-precision result as `expected` is."""
    if kind_of(expected.dtype) not in "fc":
        return bool(((actual == expected) | (actual == precise)).all())
    wrong = compare(actual, expected, tolerance).wrong
    scale = scale_of(precise)
    ours, theirs = relative_errors(actual, precise, scale), relative_errors(expected, precise, scale)
    allowed = max(tolerance, _ROUNDING_SLACK * float(theirs[np.isfinite(theirs)].max(initial=0)))
    return bool((ours[wrong] <= allowed).all())


def update_scale(result: np.ndarray, state: np.ndarray) -> float | None:
    """The size of the step from `state` to `result`, if that is so small that the state would hide it."""
    step = result.astype(np.complex128 if kind_of(result.dtype) == "c" else np.float64) - state
    with np.errstate(all="ignore"):
        is_small = np.abs(step).max(initial=0) < np.abs(state).max(initial=0) / 8
    return scale_of(step) if is_small and step.any() else None
