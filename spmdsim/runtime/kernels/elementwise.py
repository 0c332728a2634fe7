"""Elementwise ops, with XLA's results where numpy's differ."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import ml_dtypes
import numpy as np

from spmdsim.ir import Instruction
from spmdsim.ir.types import bit_width, numpy_type
from spmdsim.runtime.machine import Machine, compact
from spmdsim.runtime.numerics import (
    REDUCING_UFUNCS,
    as_rank,
    bits_of,
    convert,
    total_order,
    widen,
    working_type,
)
from spmdsim.runtime.registry import Kernel, register_kernel

Array = np.ndarray


def _special(name: str, *arrays: Array) -> Array:
    from scipy import special  # slow to import, and most programs never need it

    return getattr(special, name)(*arrays)


def _divide(x: Array, y: Array) -> Array:
    """Integers round toward zero, and dividing by zero sets every bit."""
    if x.dtype.kind not in "iu":
        return x / y
    safe = np.where(y == 0, 1, y)
    return np.where(y == 0, ~np.zeros((), x.dtype), (x - np.fmod(x, safe)) // safe)


def _remainder(x: Array, y: Array) -> Array:
    return np.where(y == 0, x, np.fmod(x, y)) if x.dtype.kind in "iu" else np.fmod(x, y)


def _power(x: Array, y: Array) -> Array:
    if x.dtype.kind != "i":
        return np.power(x, y)
    return np.where((y < 0) & (np.abs(x) != 1), 0, np.power(x, np.where(y < 0, y & 1, y)))


def _unsigned(x: Array, width: int) -> Array:
    return bits_of(x) & (2**width - 1)


def _shift_left(x: Array, y: Array, width: int) -> Array:
    # numpy already shifts everything out when an unsigned amount reaches the width.
    return (bits_of(x) << _unsigned(y, width)).view(x.dtype)


def _shift_right_logical(x: Array, y: Array, width: int) -> Array:
    return (_unsigned(x, width) >> _unsigned(y, width)).view(x.dtype)


def _shift_right_arithmetic(x: Array, y: Array, width: int) -> Array:
    spare = 8 * x.itemsize - width
    amount = np.minimum(_unsigned(y, width), width - 1) + spare
    return (bits_of(x, signed=True) << spare >> bits_of(amount, signed=True)).view(x.dtype)


def _count_leading_zeros(x: Array, width: int) -> Array:
    smeared = _unsigned(x, width)
    for shift in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> shift
    return width - np.bitwise_count(smeared)


def _multiply_high(x: Array, y: Array, width: int) -> Array:
    return (x.astype(object) * y.astype(object) >> width).astype(x.dtype)


def _fused_multiply_add(x: Array, y: Array, z: Array) -> Array:
    """numpy has none, so the product is kept in the next wider type."""
    return x.astype(np.longdouble if x.dtype == np.float64 else np.float64) * y + z


def _round_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _complex(real: Array, imaginary: Array) -> Array:
    result = np.empty(np.broadcast_shapes(real.shape, imaginary.shape), np.result_type(real, np.complex64))
    result.real, result.imag = real, imaginary
    return result


def _atan2(y: Array, x: Array) -> Array:
    return -1j * np.log((x + 1j * y) / np.sqrt(x * x + y * y)) if x.dtype.kind == "c" else np.arctan2(y, x)


def _asin_acos_kernel(z: Array) -> Array:
    """What CHLO builds both on: asin(z) is atan2(z.real, w.real) + i * sign(z.imag) * w.imag."""
    rise = np.abs(np.arcsin(z).imag)
    return _complex(np.cosh(rise) * np.sin(np.arccos(np.abs(z.real) + 1j * z.imag).real), rise)


def _lgamma(x: Array) -> Array:
    return np.where(np.isinf(x), np.inf, _special("gammaln", x))


def _digamma(x: Array) -> Array:
    return np.where((x <= 0) & (x == np.floor(x)), np.nan, _special("digamma", x))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **REDUCING_UFUNCS,
    **{name: getattr(np, name) for name in ("abs", "ceil", "conj", "floor", "imag", "log", "real")},
    **{name: getattr(np, name) for name in ("cosh", "sinh", "sqrt", "square", "subtract", "tan", "tanh")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh")},
    **{name: partial(_special, name) for name in ("erf", "erfc", "polygamma", "zeta")},
    "_asin_acos_kernel": _asin_acos_kernel,
    "atan2": _atan2,
    "bessel_i1e": partial(_special, "i1e"),
    "cbrt": lambda x: x ** (1 / 3) if x.dtype.kind == "c" else np.cbrt(x),
    "complex": _complex,
    "copy": lambda x: x,
    "cosine": np.cos,
    "cpu_digamma_ffi": partial(_special, "digamma"),  # infinite at zero, where CHLO's is NaN
    "cpu_lgamma_ffi": _lgamma,
    "digamma": _digamma,
    "divide": _divide,
    "erf_inv": partial(_special, "erfinv"),
    "exp2": np.exp2,
    "exponential": np.exp,
    "exponential_minus_one": np.expm1,
    "fma": _fused_multiply_add,
    "is_finite": np.isfinite,
    "is_inf": np.isinf,
    "is_neg_inf": np.isneginf,
    "is_pos_inf": np.isposinf,
    "lgamma": _lgamma,
    "log2": np.log2,
    "log_plus_one": np.log1p,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "negate": np.negative,
    "not": np.invert,
    "power": _power,
    "remainder": _remainder,
    "round_nearest_afz": _round_away,
    "round_nearest_even": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sign": lambda x: np.where(x == 0, x, np.sign(x)),
    "sine": np.sin,
}
_BIT_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "count_leading_zeros": _count_leading_zeros,
    "mulhi": _multiply_high,
    "popcnt": lambda x, width: np.bitwise_count(_unsigned(x, width)),
    "shift_left": _shift_left,
    "shift_right_arithmetic": _shift_right_arithmetic,
    "shift_right_logical": _shift_right_logical,
}
_COMPARISONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}


@register_kernel(*_FUNCTIONS)
def elementwise(op: Instruction, machine: Machine) -> Kernel:
    type = op.results[0].type
    if op.op in ("divide", "remainder", "and") and type.numpy.kind in "iu" and type.size == 1:
        # JAX's axis_index is partition_id, divided and wrapped. Most devices then agree again.
        return lambda *arrays: compact(_FUNCTIONS[op.op](*arrays), machine.lead)
    return _typed(op.key, op.operands[0].type.dtype, type.dtype)


@cache
def _typed(key: str, operand: str, result: str) -> Kernel:
    function, source, dtype = _FUNCTIONS[key], numpy_type(operand), numpy_type(result)
    if working_type(source) != source:
        return lambda *arrays: function(*map(widen, arrays)).astype(dtype, copy=False)
    if source == dtype and dtype.kind == "f":  # a bare ufunc may be given an operand to write over
        function = np.divide if key == "divide" else function
        if isinstance(function, np.ufunc):
            return function
    return lambda *arrays: function(*arrays).astype(dtype, copy=False)


@register_kernel(*_BIT_FUNCTIONS)
def on_bits(op: Instruction, machine: Machine) -> Kernel:
    dtype = op.result.type.numpy
    function = partial(_BIT_FUNCTIONS[op.op], width=bit_width(dtype))
    return lambda *arrays: function(*map(widen, arrays)).astype(dtype, copy=False)


@register_kernel("X64Combine")
def x64_combine(op: Instruction, machine: Machine) -> Kernel:
    """From the low and the high 32 bits."""
    return lambda low, high: (bits_of(low) | bits_of(high).astype(np.uint64) << 32).view(op.result.type.numpy)


@register_kernel("next_after")
def next_after(op: Instruction, machine: Machine) -> Kernel:
    return np.nextafter


@register_kernel("compare")
def compare(op: Instruction, machine: Machine) -> Kernel:
    test = _COMPARISONS[op.attrs["comparison_direction"]]
    key = total_order if op.attrs.get("compare_type") == "TOTALORDER" else widen
    return lambda x, y: test(key(x), key(y))


@register_kernel("select")
def select(op: Instruction, machine: Machine) -> Kernel:
    missing = op.result.type.rank - op.operands[0].type.rank
    return lambda condition, x, y: np.where(as_rank(condition, missing), x, y)


@register_kernel("clamp")
def clamp(op: Instruction, machine: Machine) -> Kernel:
    def run(low: Array, x: Array, high: Array) -> Array:
        low, high = (widen(as_rank(bound, x.ndim - bound.ndim)) for bound in (low, high))
        return np.minimum(np.maximum(widen(x), low), high).astype(x.dtype, copy=False)

    return run


@register_kernel("convert")
def convert_(op: Instruction, machine: Machine) -> Kernel:
    return partial(convert, dtype=op.result.type.numpy)


@register_kernel("bitcast_convert")
def bitcast_convert(op: Instruction, machine: Machine) -> Kernel:
    type = op.result.type
    old, new = (1 if own.dtype == "pred" else bit_width(own.numpy) for own in (op.operands[0].type, type))
    if op.operands[0].shape == type.shape:  # XLA takes a boolean for a byte
        old = new = max(old, new)

    def run(x: Array) -> Array:
        raw = np.ascontiguousarray(x).reshape(-1).view(np.uint8)
        if old < 8 or new < 8:  # such types are stored one to a byte
            bits = np.unpackbits(raw[:, None], 1, min(old, 8), "little")
            raw = np.packbits(bits.reshape(-1, min(new, 8)), 1, "little").reshape(-1)
        return raw.view(type.numpy).reshape(x.shape[: machine.lead] + type.shape)

    return run


@register_kernel("reduce_precision")
def reduce_precision(op: Instruction, machine: Machine) -> Kernel:
    own, exponent_bits = ml_dtypes.finfo(op.result.type.numpy), op.attrs["exponent_bits"]
    dropped = own.nmant - op.attrs["mantissa_bits"]

    def run(x: Array) -> Array:
        rounded = x
        if dropped > 0:  # to nearest, ties to even
            bits = bits_of(x)
            bias = (bits >> dropped & 1) + ((1 << dropped - 1) - 1)
            rounded = (bits + bias >> dropped << dropped).view(x.dtype)
        wide = widen(rounded)
        if exponent_bits < own.nexp:
            largest, size = 2 ** (exponent_bits - 1) - 1, np.abs(wide)
            wide = np.where(size >= 2.0 ** (largest + 1), np.copysign(np.inf, wide), wide)
            wide = np.where(size < 2.0 ** (1 - largest), np.copysign(0, wide), wide)
        return np.where(np.isnan(x), x, wide.astype(x.dtype))

    return run


@register_kernel("map")
def map_(op: Instruction, machine: Machine) -> Kernel:
    return machine.elementwise(op.regions[0])
