"""A scenario's inputs: their types, and their data where the scenario gives it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spmdsim.checking.arrays import as_type, read_arrays
from spmdsim.ir import TensorType, Value
from spmdsim.ir.types import NUMPY_NAMES, dtype_name, integer_range, kind_of, numpy_type
from spmdsim.scenario.document import Document
from spmdsim.scenario.schema import Input, Scenario, require_dtype
from spmdsim.support.errors import InputError, suggest
from spmdsim.support.limits import Limits


@dataclass(frozen=True)
class Declared:
    spec: Input
    dtype: str | None
    data: np.ndarray | None

    @property
    def type(self) -> TensorType:
        """For a program that is traced from its inputs."""
        if self.spec.shape is None and self.data is None:
            raise InputError("the input has no shape", "Give one, as in `shape: [16, 32]`; a scalar's is [].")
        shape = self.data.shape if self.spec.shape is None and self.data is not None else self.spec.shape
        return TensorType(self.dtype or self._natural_dtype(), tuple(shape or ()))

    def array_for(self, param: Value) -> np.ndarray | None:
        stated = TensorType(
            self.dtype or param.type.dtype, param.shape if self.spec.shape is None else tuple(self.spec.shape)
        )
        if stated != param.type:
            raise InputError(
                f"the input is {stated}, but the program takes {param.type}", "Correct it, or leave it out."
            )
        if self.data is None or self.spec.file:
            return None if self.data is None else as_type(self.data, param, "")
        if self.data.shape not in ((), param.shape):
            raise InputError(
                f"the value has shape {list(self.data.shape)}, not {list(param.shape)}", "Correct it."
            )
        with np.errstate(all="ignore"):
            typed = self.data.astype(param.type.numpy)
        if kind_of(typed.dtype) in "biu" and (typed.astype(self.data.dtype) != self.data).any():
            raise InputError(f"{param.type.dtype} cannot hold the value", "Change the value or the dtype.")
        return np.broadcast_to(typed, param.shape)

    def bounds_for(self, param: Value) -> tuple[float, float]:
        assert self.spec.range is not None
        low, high = self.spec.range
        kind = param.type.kind
        if kind in "iub":
            least, most = integer_range(param.type.numpy)
            if low % 1 or high % 1 or low < least or high > most + 1:
                raise InputError(
                    f"{param.type.dtype} cannot cover the range", f"Use integers from {least} to {most + 1}."
                )
        if not low < high:
            raise InputError(f"the range [{low:g}, {high:g}) is empty", "Put the lower bound first.")
        return low, high

    def _natural_dtype(self) -> str:
        if self.data is None or (self.data.dtype.kind != "b" and not self.spec.file):
            return "f32"
        if self.data.dtype not in map(numpy_type, NUMPY_NAMES):
            raise InputError(f"the file holds {self.data.dtype}", "Give the input's dtype, or save numbers.")
        return dtype_name(self.data.dtype)


def read_inputs(scenario: Scenario, document: Document, folder: Path, limits: Limits) -> dict[str, Declared]:
    declared = {}
    for name, spec in scenario.inputs.items():
        with document.at("inputs", name, "dtype"):
            dtype = require_dtype(spec.dtype) if spec.dtype else None
        with document.at("inputs", name):
            if len(ways := [key for key in ("range", "value", "file") if getattr(spec, key) is not None]) > 1:
                raise InputError(f"the input has both {ways[0]} and {ways[1]}", "Keep one.")
            data = _from_file(folder / spec.file, name, limits) if spec.file else _from_value(spec)
        declared[name] = Declared(spec, dtype, data)
    return declared


def _from_file(path: Path, name: str, limits: Limits) -> np.ndarray:
    try:
        arrays = read_arrays(path, limits)
    except InputError as error:
        raise InputError(f"{path}: {error.cause}", error.remedy) from None
    if name not in arrays and len(arrays) != 1:
        raise InputError(f"{path} has no array {name!r}", suggest(name, arrays))
    array = arrays.get(name, next(iter(arrays.values())))
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _from_value(spec: Input) -> np.ndarray | None:
    if spec.value is None:
        return None
    try:
        if (array := np.array(spec.value)).dtype.kind in "biuf":
            return array
    except ValueError:
        pass
    raise InputError("the value is not a rectangular list of numbers", "Give rows of one length.")
