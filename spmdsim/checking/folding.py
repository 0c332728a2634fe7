"""Constants that a compiler folded: `x / 3` becomes `x * 0.334` in bfloat16, and that is no fault."""

from collections.abc import Callable, Iterable, Mapping

import ml_dtypes
import numpy as np

from spmdsim.checking.noise import FLOAT32_NOISE, FLOAT64_NOISE, Noise
from spmdsim.ir import Attrs, Instruction, Literal, Module, TensorType, Value
from spmdsim.ir.types import kind_of


def unfold_constants(
    local: Module, whole: Module, own_types: Mapping[Value, TensorType], computed: Callable[[], np.ndarray]
) -> Noise:
    """Give the float64 program `local` the exact value of each constant that is only `whole`'s, rounded.

    `computed` lists the numbers that `whole` derives from its constants. Returns the noise that stands for
    the constants which could not be traced.
    """
    theirs, ours = _constants(whole), _constants(local)
    known = _numbers(theirs.values())
    novel = {
        op: numbers
        for op, numbers in ours.items()
        if own_types.get(op.result, op.result.type).dtype not in ("f64", "c128")
        and not (np.isin(numbers, known) | _is_power_of_two(numbers)).all()
    }
    with np.errstate(all="ignore"):
        untraced = _trace(novel, np.concatenate([known, computed()]), own_types) if novel else 0.0
        kept, moved = _numbers(_constants(local).values()), {}
        for op, numbers in theirs.items():
            dtype = own_types.get(op.result, op.result.type).numpy
            if _is_power_of_two(numbers).all() or kind_of(dtype) != "f" or dtype == np.float64:
                continue
            # A reciprocal is not novel if the program happens to hold that number too.
            inverse = (1 / numbers).astype(dtype).astype(np.float64)
            if (np.isin(inverse, kept) & (inverse != 1 / numbers)).any():
                moved[op] = float(ml_dtypes.finfo(dtype).eps) / 2
            elif not np.isin(numbers, kept).all():
                moved[op] = max(untraced, FLOAT32_NOISE)
    # Numbers from nowhere are those of a polynomial that stands for a function, good to float32's precision.
    return Noise(FLOAT32_NOISE if untraced else FLOAT64_NOISE, moved)


def _trace(
    novel: Mapping[Instruction, np.ndarray], known: np.ndarray, own_types: Mapping[Value, TensorType]
) -> float:
    """Put back the numbers that are `known`, or their reciprocals. Returns how coarse the others are."""
    narrow = {type.numpy for type in own_types.values() if type.dtype in ("bf16", "f16")}
    types = [*sorted(narrow, key=lambda dtype: ml_dtypes.finfo(dtype).nmant), np.dtype(np.float32)]
    sizes = np.abs(known[np.isfinite(known) & (known != 0)])
    candidates, coarsest = np.concatenate([sizes, 1 / sizes]), 0.0
    for op, numbers in novel.items():
        # A late pass may have widened a bfloat16 constant to float32.
        dtype = next((own for own in types if (numbers.astype(own) == numbers).all()), types[-1])
        if (exact := _unrounded(numbers, candidates, dtype)) is not None and op.result.type.dtype == "f64":
            op.attrs = Attrs(value=Literal(np.full(op.attrs["value"].array.shape, exact)))
        elif not np.isin(np.abs(numbers), candidates).all():
            coarsest = max(coarsest, float(ml_dtypes.finfo(dtype).eps) / 2)
    return coarsest


def _unrounded(numbers: np.ndarray, candidates: np.ndarray, dtype: np.dtype) -> float | None:
    """The candidate that the one number is nearest to, if rounding can account for the gap."""
    if numbers.size != 1 or not candidates.size:
        return None
    gaps = np.abs(candidates / abs(numbers[0]) - 1)
    nearest = candidates[gaps.argmin()]
    needs_rounding = np.float64(np.asarray(nearest).astype(dtype)) != nearest
    is_near = gaps.min() <= float(ml_dtypes.finfo(dtype).eps)
    return float(np.copysign(nearest, numbers[0])) if needs_rounding and is_near else None


def _constants(module: Module) -> dict[Instruction, np.ndarray]:
    """The distinct finite numbers of each float constant."""
    found = {}
    for op in module.main.walk():
        if op.op == "constant" and op.attrs["value"] is not None and op.result.type.kind in "fc":
            array = op.attrs["value"].array.ravel()
            parts = np.concatenate([array.real, array.imag]) if array.dtype.kind == "c" else array
            parts = parts.astype(np.float64)[np.isfinite(parts)]
            found[op] = np.unique(parts) if parts.size > 1 else parts
    return found


def _numbers(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.unique(np.concatenate([np.zeros(1), *arrays]))


def _is_power_of_two(numbers: np.ndarray) -> np.ndarray:
    return np.isin(np.frexp(numbers)[0], (-0.5, 0, 0.5))
