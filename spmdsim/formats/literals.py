"""Tensor types and dense constants, between MLIR and the IR."""

import math
import re
from functools import lru_cache

import numpy as np
from jaxlib.mlir import ir

from spmdsim.ir import Literal, TensorType
from spmdsim.ir.types import MLIR_NAMES, kind_of
from spmdsim.support.errors import UnsupportedError

_DTYPES = {mlir: name for name, mlir in MLIR_NAMES.items()}
# jaxlib hands out the data of these types alone, and a splat only by repeating it. The rest is read as text.
_BUFFERED = frozenset({"pred", "f32", "f64", "s8", "s16", "s32", "s64", "u8", "u16", "u32", "u64"})
_NUMBER = re.compile(r"0x[0-9A-Fa-f]+|true|false|[-+]?\d+\.?\d*(?:[eE][-+]?\d+)?")
_SCALAR = re.compile(r"\bvalue = (?:#complex.number<:\w+ )?([^:>}]*)")
_DENSE = re.compile(r"dense<(.*?)> : tensor<", re.DOTALL)


def read_type(type: ir.Type) -> TensorType:
    is_tensor = isinstance(type, ir.RankedTensorType)
    if isinstance(type, ir.ShapedType) and not type.has_static_shape:
        raise UnsupportedError(f"the type {type} has a dynamic shape", "Lower the program for fixed shapes.")
    element = str(type.element_type if is_tensor and type.encoding is None else type)
    if element not in _DTYPES:
        raise UnsupportedError(
            f"the type {str(type)[:200]} is not supported",
            "Use tensors of plain integers, floats or booleans.",
        )
    return TensorType(_DTYPES[element], tuple(type.shape) if is_tensor else ())


def type_text(type: TensorType) -> str:
    element = MLIR_NAMES[type.dtype]
    return element if type.dtype == "token" else f"tensor<{''.join(f'{n}x' for n in type.shape)}{element}>"


def read_literal(op: ir.Operation, type: TensorType) -> Literal | None:
    """A constant op's data, or None if the module does not hold it."""
    if op.name == "chlo.constant_like":
        return _scalar(op, type)
    if type.kind == "c":
        # The Python bindings cannot hand out a complex attribute, but they can print its op.
        return _from_text(op.get_asm(use_local_scope=True, assume_verified=True), type)
    attribute = op.attributes["value"]
    if not isinstance(attribute, ir.DenseElementsAttr):
        return None
    if type.dtype in _BUFFERED and not attribute.is_splat and type.size:
        return Literal(np.array(attribute).astype(type.numpy).reshape(type.shape))
    if type.dtype == "bf16" and attribute.is_splat:  # its text is not exact, and rounding needs ml_dtypes
        number = ir.FloatAttr(attribute.get_splat_value()).value
        if not math.isnan(number):
            return Literal.of(number, type.dtype)
    return (_splat if attribute.is_splat else _from_text)(str(attribute), type)


def literal_text(literal: Literal, type: TensorType) -> str:
    array = literal.array
    if not type.size:
        body = ""
    elif type.dtype == "pred" or (array.size <= 16 and kind_of(array.dtype) in "iu"):
        body = str(array.tolist()).lower()
    else:
        body = f'"0x{array.tobytes().hex()}"'
    return f"dense<{body}> : {type_text(type)}"


def _scalar(op: ir.Operation, type: TensorType) -> Literal | None:
    """As in `value = 1.5 : f32` and `value = #complex.number<:f32 1.0, 2.0>`."""
    text = op.get_asm(use_local_scope=True, assume_verified=True, print_generic_op_form=True)
    return _from_text(f"dense<{_SCALAR.findall(text)[0]}> : tensor<", type)


def _from_text(text: str, type: TensorType) -> Literal | None:
    if not (found := _DENSE.search(text)):
        return None
    body, dtype = found[1], type.numpy
    if body.startswith('"'):
        flat = np.frombuffer(bytes.fromhex(body[3:-1]), dtype)
    else:
        part = np.empty((), dtype).real.dtype if dtype.kind == "c" else dtype
        flat = np.array([_element(token, part) for token in _NUMBER.findall(body)], part).view(dtype)
    return Literal(flat.reshape(() if flat.size == 1 else type.shape))


@lru_cache(maxsize=2**10)
def _splat(text: str, type: TensorType) -> Literal | None:
    """Every layer of a model repeats the same few."""
    return _from_text(text, type)


def _element(token: str, dtype: np.dtype) -> object:
    if token.startswith("0x"):
        return np.array(int(token, 16), f"u{dtype.itemsize}").view(dtype)[()]
    if token in ("true", "false"):
        return token == "true"
    return float(token) if kind_of(dtype) == "f" else int(token)
