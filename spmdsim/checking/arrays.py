"""A program's inputs and outputs: drawn from a seed, or kept in .npz files."""

import io
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from spmdsim.ir import TensorType, Value
from spmdsim.ir.types import integer_range, kind_of
from spmdsim.support.errors import InputError, suggest
from spmdsim.support.files import write_file
from spmdsim.support.limits import Limits

# Floats this small neither overflow a deep network nor vanish; integers this small are valid indices.
_DEFAULT_RANGES = {"f": (-0.5, 0.5), "c": (-0.5, 0.5), "i": (0, 4), "u": (0, 4), "b": (0, 2)}


def random_array(
    type: TensorType, seed: int, index: int, bounds: tuple[float, float] | None = None
) -> np.ndarray:
    """Uniform in [low, high). Each input has its own stream, so giving one leaves the others as they were."""
    rng, kind = np.random.default_rng([seed, index]), type.kind
    low, high = bounds or _DEFAULT_RANGES[kind]
    if kind in "iub":
        _, largest = integer_range(type.numpy)
        wide = np.uint64 if low >= 0 else np.int64
        drawn = rng.integers(int(low), min(int(high) - 1, largest), type.shape, wide, endpoint=True)
    else:
        drawn = rng.uniform(low, high, type.shape)
        drawn = drawn + 1j * rng.uniform(low, high, type.shape) if kind == "c" else drawn
    return np.asarray(drawn).astype(type.numpy)


def read_arrays(path: Path, limits: Limits) -> dict[str, np.ndarray]:
    """The arrays of an .npz file, or the one of an .npy file under the file's stem. Nothing is unpickled."""
    remedy = "Save numeric arrays with numpy.savez."
    try:
        limits.require("file_bytes", path.stat().st_size, "the file is too large", str(path))
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                size = sum(member.file_size for member in archive.infolist())
            limits.require("memory_bytes", size, f"the arrays unpack to {size:,} bytes", str(path))
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {path.stem: loaded}
        with loaded:
            return {name: np.asarray(loaded[name]) for name in loaded.files}
    except OSError as error:
        raise InputError(
            f"cannot read the file: {error.strerror or error}", "Check the path.", str(path)
        ) from None
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        cause = "it is not an .npz of plain arrays" if "pickle" in str(error) else str(error)
        raise InputError(f"cannot read the arrays: {cause}", remedy, str(path)) from None


def match_arrays(
    arrays: Mapping[str, np.ndarray], params: Sequence[Value], place: str
) -> dict[int, np.ndarray]:
    """By parameter index. Keys are parameter names, or numpy's own `arr_0`, `arr_1`, ..."""
    indices = {f"arr_{index}": index for index in range(len(params))}
    indices |= {name: index for index, name in enumerate(unique_names(param.name for param in params))}
    matched = {}
    for name, array in arrays.items():
        if name not in indices:
            names = [param.name for param in params]
            raise InputError(f"the program has no input {name!r}", suggest(name, names), place)
        matched[indices[name]] = as_type(array, params[indices[name]], place)
    return matched


def as_type(array: np.ndarray, param: Value, place: str) -> np.ndarray:
    """numpy cannot name bfloat16 or float8 in a file, so those come as raw bytes or as exact float32."""
    dtype = param.type.numpy
    if array.dtype.kind == "V" and array.dtype.names is None and array.itemsize == dtype.itemsize:
        array = array.view(dtype)
    elif array.dtype == _stored_type(dtype) and array.dtype != dtype:
        narrowed = array.astype(dtype)
        array = narrowed if np.array_equal(narrowed.astype(array.dtype), array, equal_nan=True) else array
    if (array.shape, array.dtype.newbyteorder("=")) != (param.shape, dtype):
        raise InputError(
            f"{param.name} is {array.dtype}{list(array.shape)}, but the program takes {param.type}",
            f"Save it with shape {param.shape} and dtype {dtype}.",
            place,
        )
    return array.astype(dtype, copy=False)


def write_arrays(path: Path, arrays: Iterable[tuple[str, np.ndarray]], inputs: Iterable[Path] = ()) -> None:
    """Types that numpy cannot name are widened, without loss, so that plain `numpy.load` reads them."""
    listed = list(arrays)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, (_, array) in zip(unique_names(name for name, _ in listed), listed):
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, np.asarray(array).astype(_stored_type(array.dtype)), allow_pickle=False)
    write_file(path, buffer.getvalue(), inputs)


def unique_names(names: Iterable[str]) -> list[str]:
    seen: dict[str, int] = {}
    unique = []
    for name in names:
        seen[name] = seen.get(name, -1) + 1
        unique.append(f"{name}~{seen[name]}" if seen[name] else name)
    return unique


def _stored_type(dtype: np.dtype) -> np.dtype:
    if dtype.type.__module__ == "numpy":
        return dtype
    return np.dtype(np.float32 if kind_of(dtype) == "f" else f"{kind_of(dtype)}1")
