"""Element types, tensor types and constants.

Under numpy 2.4, importing ml_dtypes takes longer than planning a train step, so it waits until it is needed.
"""

import math
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

_NARROW_FLOATS = ("f8E4M3FN", "f8E5M2", "f8E4M3", "f8E3M4", "f8E4M3FNUZ", "f8E5M2FNUZ", "f8E4M3B11FNUZ")


class _Element(NamedTuple):
    mlir: str
    numpy: str
    kind: str
    bits: int


# By HLO's names. A token holds no data, and runs as one boolean.
_ELEMENTS = {
    "pred": _Element("i1", "bool", "b", 8),
    **{f"s{bits}": _Element(f"i{bits}", f"int{bits}", "i", bits) for bits in (2, 4, 8, 16, 32, 64)},
    **{f"u{bits}": _Element(f"ui{bits}", f"uint{bits}", "u", bits) for bits in (2, 4, 8, 16, 32, 64)},
    **{f"f{bits}": _Element(f"f{bits}", f"float{bits}", "f", bits) for bits in (16, 32, 64)},
    "bf16": _Element("bf16", "bfloat16", "f", 16),
    **{
        name.lower(): _Element(name, f"float{name[1]}_{name[2:].lower()}", "f", int(name[1]))
        for name in (*_NARROW_FLOATS, "f8E8M0FNU", "f6E2M3FN", "f6E3M2FN", "f4E2M1FN")
    },
    "c64": _Element("complex<f32>", "complex64", "c", 64),
    "c128": _Element("complex<f64>", "complex128", "c", 128),
    "token": _Element("!stablehlo.token", "bool", "b", 0),
}

MLIR_NAMES = {name: element.mlir for name, element in _ELEMENTS.items()}
NUMPY_NAMES = {name: element.numpy for name, element in _ELEMENTS.items()}
_BITS = {name: element.bits for name, element in _ELEMENTS.items()}


@cache
def numpy_type(dtype: str) -> np.dtype:
    if hasattr(np, name := NUMPY_NAMES[dtype]):
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


def number_type(dtype: str) -> np.dtype:
    """The type in which planning looks at a constant. It holds each of the element type's values exactly."""
    return numpy_type("f32" if dtype == "bf16" else dtype)


@cache
def dtype_name(dtype: np.dtype) -> str:
    """HLO's name for a numpy type."""
    return next(name for name, known in NUMPY_NAMES.items() if known == dtype.name)


@cache
def kind_of(dtype: np.dtype) -> str:
    """numpy's kind letter (b, i, u, f or c), also for the types that numpy calls void."""
    return _ELEMENTS[dtype_name(dtype)].kind


def bit_width(dtype: np.dtype) -> int:
    """Types narrower than a byte still take a whole one in numpy."""
    return _BITS[dtype_name(dtype)]


def integer_range(dtype: np.dtype) -> tuple[int, int]:
    """The least and the greatest value. A boolean's are 0 and 1."""
    kind = kind_of(dtype)
    count = 2 if kind == "b" else 2 ** bit_width(dtype)
    return (-count // 2, count // 2 - 1) if kind == "i" else (0, count - 1)


class TensorType(NamedTuple):
    dtype: str
    shape: tuple[int, ...] = ()

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def numpy(self) -> np.dtype:
        return numpy_type(self.dtype)

    @property
    def kind(self) -> str:
        """As `kind_of` gives it."""
        return _ELEMENTS[self.dtype].kind

    @property
    def element_bytes(self) -> float:
        return _BITS[self.dtype] / 8

    @property
    def nbytes(self) -> int:
        """On a device, which packs elements that are narrower than a byte."""
        return (math.prod(self.shape) * _BITS[self.dtype] + 7) // 8

    @property
    def numpy_bytes(self) -> int:
        """In the simulator, where every element takes whole bytes."""
        return math.prod(self.shape) * self.numpy.itemsize

    def with_shape(self, shape: Iterable[int]) -> "TensorType":
        return TensorType(self.dtype, tuple(shape))

    def with_dim(self, dim: int, size: int) -> "TensorType":
        return TensorType(self.dtype, (*self.shape[:dim], size, *self.shape[dim + 1 :]))

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class Literal:
    """A constant's data, compared bit for bit. An array of rank 0 stands for that value everywhere."""

    __slots__ = ("_data", "_dtype", "_key")

    def __init__(self, array: np.ndarray, dtype: str = "") -> None:
        """With a `dtype`, the array may hold the elements' bits in another type of that width."""
        self._data, self._dtype = array, dtype or dtype_name(array.dtype)
        self._key = (self._dtype, array.shape, array.tobytes())

    @staticmethod
    def of(numbers: Any, dtype: str) -> "Literal":
        """The numbers, rounded to the type."""
        array = np.asarray(numbers)
        if dtype == "bf16":  # which is the upper half of an f32
            upper, lower = np.divmod(array.astype(np.float32).view(np.uint32), 2**16)
            if not lower.any():
                return Literal(np.asarray(upper, np.uint16), dtype)
        return Literal(array.astype(numpy_type(dtype)))

    @property
    def size(self) -> int:
        return self._data.size

    @property
    def array(self) -> np.ndarray:
        return self._data.view(numpy_type(self._dtype))

    @property
    def numbers(self) -> np.ndarray:
        """The data in its `number_type`."""
        if self._dtype == "bf16":
            return np.asarray(self._data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return self.array

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self._key == other._key

    def __repr__(self) -> str:
        return str(self.numbers.tolist()) if self.size <= 8 else "{...}"


def poison(dtype: np.dtype) -> np.ndarray:
    """What padding holds: a value that spoils any result that it leaks into."""
    kind = kind_of(dtype)
    if kind in "iu":
        return np.array(integer_range(dtype)[1] * 5 // 7, dtype)
    return np.array(True if kind == "b" else np.nan).astype(dtype)
