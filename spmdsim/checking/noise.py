"""How much a value may vary through nobody's fault: by rounding, ties and the signs of eigenvectors.

No formula bounds that for a whole program, so it is measured, on runs with such noise put in on purpose.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from spmdsim.ir import Instruction, TensorType, Value
from spmdsim.ir.ops import LAPACK_CALLS, reducers_of
from spmdsim.ir.types import kind_of
from spmdsim.runtime.machine import Observer

FLOAT64_NOISE = 2.0**-42
FLOAT32_NOISE = 2.0**-20
"""Each is well above its type's rounding, so that whatever rounding tips over, the noise tips over too."""

RUNS = 6
_MARGIN = 8
# These pick a value or change its sign. Noise in them would break `x == x.max()`.
_EXACT = {
    "abs",
    "clamp",
    "copy",
    "imag",
    "maximum",
    "minimum",
    "negate",
    "real",
    "reduce_precision",
    "select",
}
_VECTORS = {"syevd": (0, None), "heevd": (0, None), "gesdd": (2, 3), "gesvd": (2, 3)}
"""The result whose columns are vectors of arbitrary sign, and the one whose rows go with them."""


@dataclass(frozen=True, eq=False)
class Noise:
    size: float | None
    """Relative, in the result of each op that rounds. None rounds every value to its own type."""
    constants: Mapping[Instruction, float] = field(default_factory=dict)
    """The constants that a compiler folded away, and how far that may have moved each."""
    signs: bool = False

    def observer(self, run: int, own_types: Mapping[Value, TensorType]) -> Observer:
        """For a float64 program whose values had `own_types`. Odd runs mirror the run before."""
        rng, direction = np.random.default_rng(run // 2), (-1) ** run

        def disturb(op: Instruction, arrays: list[np.ndarray]) -> None:
            if op in self.constants:
                arrays[0] = arrays[0] * (1 + direction * self.constants[op] * rng.choice([-1, -0.6, 0.6, 1]))
            elif op.op == "top_k" or (op.op == "sort" and not op.attrs.get("is_stable")):
                _shuffle_ties(op, arrays, run)
            elif self.signs and LAPACK_CALLS.get(op.key) in _VECTORS:
                _turn_vectors(op, arrays, lambda vectors: direction * rng.choice([-1, 1], vectors.shape[-1]))
            if _rounds(op):
                for index, value in enumerate(op.results):
                    if value.type.kind in "fc":
                        own = own_types.get(value, value.type).numpy
                        arrays[index] = self._disturbed(arrays[index], own, run)

        return disturb

    def _disturbed(self, array: np.ndarray, own: np.dtype, run: int) -> np.ndarray:
        info, wide = ml_dtypes.finfo(own), np.asarray(array, _widest(own))
        keeps_its_type = array.dtype != wide.dtype  # a custom call's kernel
        size = 4 * float(info.eps) if keeps_its_type else self.size or max(float(info.eps), FLOAT64_NOISE)
        # Equal values must stay equal, so the noise is a hash of the value.
        bits = np.asarray(wide.real + wide.imag, np.float64).view(np.uint64)
        hashed = (bits ^ bits >> 29) * np.uint64((0x9E3779B97F4A7C15 * (run // 2 * 2 + 1)) % 2**64)
        noisy = wide * (1 + (-1) ** run * size * ((hashed >> 11) / 2.0**52 - 1))
        if self.size is None:
            noisy = noisy.astype(own).astype(wide.dtype)
            noisy = np.where(
                np.abs(noisy) < np.finfo(np.float32).tiny * (run % 2), 0, noisy
            )  # as XLA flushes
        # What needs no rounding gets none: counts and masks stay whole numbers.
        if keeps_its_type or self.size:
            is_exact = (wide == np.round(wide)) & (np.abs(wide) < 2**24)
        else:
            is_exact = wide == wide.astype(own).astype(wide.dtype)
        return np.where(is_exact, wide, noisy).astype(array.dtype)


def _widest(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.complex128 if kind_of(dtype) == "c" else np.float64)


def _rounds(op: Instruction) -> bool:
    if op.op in _EXACT or op.traits.identity or op.traits.rearranges or op.traits.control_flow:
        return False
    if (
        op.traits.elementwise
        or op.traits.matrix
        or op.op in ("custom_call", "fft", "cholesky", "triangular_solve")
    ):
        return True
    sums = op.regions and {"add", "multiply"}.intersection(reducers_of(op.regions[-1]) or ())
    return bool(sums)


def _shuffle_ties(op: Instruction, arrays: list[np.ndarray], run: int) -> None:
    rank, rng = op.results[0].type.rank, np.random.default_rng(run)
    axis = op.attrs.get("dimension", -1) % rank - rank
    spread = [np.moveaxis(array, axis, -1) for array in np.broadcast_arrays(*arrays)]
    keys = spread[0]
    ranks = np.cumsum(keys != np.roll(keys, 1, -1), -1)
    # A rotation moves every element of a tie, and a shuffle also reaches what lies far off.
    is_first = np.diff(ranks, prepend=-1) != 0
    order = np.argsort(ranks + (rng.random(keys.shape[-1]) if run else is_first / 2), -1, kind="stable")
    arrays[:] = [np.moveaxis(np.take_along_axis(array, order, -1), -1, axis) for array in spread]


def has_free_signs(op: Instruction) -> bool:
    return LAPACK_CALLS.get(op.key) in _VECTORS


def fix_signs(op: Instruction, arrays: list[np.ndarray]) -> None:
    """An observer that turns each eigenvector or singular vector so that its largest entry is positive."""

    def turns(vectors: np.ndarray) -> np.ndarray:
        largest = np.take_along_axis(vectors, np.abs(vectors).argmax(-2, keepdims=True), -2)
        return np.where(largest == 0, 1, np.abs(largest) / largest)

    if has_free_signs(op) and all(value.type.size for value in op.results):
        _turn_vectors(op, arrays, turns)


def _turn_vectors(op: Instruction, arrays: list[np.ndarray], turns_of: Callable[..., np.ndarray]) -> None:
    columns, rows = _VECTORS[LAPACK_CALLS[op.key]]
    vectors = arrays[columns]
    turns = np.broadcast_to(turns_of(vectors), (*vectors.shape[:-2], 1, vectors.shape[-1]))
    arrays[columns] = (vectors * turns).astype(vectors.dtype)
    if rows is not None:
        paired = min(vectors.shape[-1], arrays[rows].shape[-2])
        arrays[rows] = arrays[rows].copy()
        arrays[rows][..., :paired, :] *= np.swapaxes(turns, -1, -2)[..., :paired, :].conj()


def beyond_noise(
    actual: np.ndarray,
    exact: np.ndarray,
    wrong: np.ndarray,
    noisy: Iterable[np.ndarray],
    anywhere: bool = False,
) -> np.ndarray:
    """Which of the `wrong` elements differ from `exact` by more than the `noisy` runs do. Reads few of those.

    With `anywhere`, the noise of one element counts for all: in a narrow type, each run tips others over.
    """
    error, spread = distance(actual, exact), np.zeros(exact.shape)
    for other in noisy:
        spread = np.maximum(spread, distance(other, exact))
        finite = spread[np.isfinite(spread)]
        usual = float(np.quantile(finite, 1 if anywhere else 0.9)) if finite.size else 0.0
        if kind_of(exact.dtype) in "fc":
            wrong = wrong & (error > (_MARGIN / 2 if anywhere else _MARGIN) * (spread + usual))
        elif anywhere and np.count_nonzero(wrong) <= 2 * np.count_nonzero(spread):
            wrong = np.zeros(exact.shape, bool)
        else:
            wrong = wrong & (spread == 0)
        if not wrong.any():
            break
    return wrong


def distance(actual: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """Infinite where only one has a NaN or an infinity."""
    if kind_of(exact.dtype) not in "fc":
        return np.asarray(actual != exact, float)
    got, want = (array.astype(_widest(exact.dtype), copy=False) for array in (actual, exact))
    with np.errstate(all="ignore"):
        gap = np.abs(got - want)
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    return np.where(same, 0, np.where(np.isnan(gap), np.inf, gap))
