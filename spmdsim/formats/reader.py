"""Read a program from wherever it is, telling the formats apart by content."""

import numbers
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jaxlib.mlir import ir

from spmdsim.formats import evidence
from spmdsim.formats.bytecode import bytecode_in, holds_bytecode
from spmdsim.formats.dumps import module_in_dump
from spmdsim.formats.entries import choose_computation, choose_excerpt, choose_function
from spmdsim.formats.excerpt import excerpts, holds_module
from spmdsim.formats.importer import MALFORMED, import_module
from spmdsim.formats.jaxlib_parsers import parse_mlir
from spmdsim.formats.locations import LocationReader
from spmdsim.formats.mlir import parse_bytecode, parse_text
from spmdsim.formats.read_ahead import reading_of
from spmdsim.ir import Module
from spmdsim.support.errors import InputError, LimitError, SpmdsimError
from spmdsim.support.files import split_entry
from spmdsim.support.limits import Limits
from spmdsim.support.text import decode, name_of, normalize, read_bytes


def is_program(content: bytes) -> bool:
    """Whether this is HLO, StableHLO or bytecode. A scenario is not, even with a module inside it."""
    try:
        if holds_bytecode(content) or reading_of(content, keep=True):
            return True
        return holds_module(decode(content, ""))
    except InputError:
        return False


def read_module(source: Any, devices: int | None, limits: Limits, entry: str = "") -> Module:
    """`source` is a path, a module's text or bytecode, a `jax.stages.Lowered` or a `jax.export.Exported`."""
    if hasattr(source, "compiler_ir"):
        with _reading("", devices):
            lowered = source.compiler_ir("stablehlo")
            return import_any_mlir(lowered, LocationReader("", ""), devices, limits)
    source = getattr(source, "mlir_module_serialized", source)
    if isinstance(source, bytes) or (isinstance(source, str) and _is_module_text(source)):
        return read_content(source, "<text>", devices, limits, entry)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"cannot load a value of type {type(source).__name__}",
            "Pass a path, module text, or jax.jit(f).lower(*args).",
        )
    path, named = split_entry(Path(os.fsdecode(source)))
    path = module_in_dump(path) if os.path.isdir(path) else path
    return read_content(read_bytes(path, limits), name_of(path), devices, limits, entry or named)


def read_content(
    content: str | bytes, file: str, devices: int | None, limits: Limits, entry: str = ""
) -> Module:
    """`file` is what errors and locations call the content. `entry` chooses a module or function in it."""
    with _reading(file, devices):
        limits.require("file_bytes", len(content), f"the module has {len(content):,} bytes")
        ahead = reading_of(content)
        if isinstance(content, bytes) and holds_bytecode(content):
            parsed, locations = parse_bytecode(bytecode_in(content)), LocationReader(file, "")
        else:
            modules = ahead.excerpts if ahead else excerpts(_text_of(content, file))
            excerpt, entry = choose_excerpt(modules, entry, file)
            text = excerpt.text(file, limits)
            if excerpt.is_hlo:
                from spmdsim.formats.partitioned import read_any_hlo  # a global MLIR module needs none of it

                return read_any_hlo(choose_computation(text, entry, file), file, devices, limits)
            locations, bytecode = LocationReader(file, text), ahead and ahead.bytecode
            parsed = parse_mlir(bytecode) if bytecode else parse_text(text, file, locations)
        return import_any_mlir(choose_function(parsed, entry, file), locations, devices, limits)


def import_any_mlir(
    source: ir.Module, locations: LocationReader, devices: int | None, limits: Limits
) -> Module:
    """A global program, or a per-device one if the module shows that it is."""
    module = import_module(source, locations, devices, None, limits)
    if why := evidence.in_mlir(source, module):
        from spmdsim.formats.partitioned import take_as_partitioned

        take_as_partitioned(module, why, "")
    return module


def _text_of(content: str | bytes, file: str) -> str:
    return normalize(content) if isinstance(content, str) else decode(content, file)


@contextmanager
def _reading(file: str, devices: Any) -> Iterator[None]:
    """Whatever goes wrong inside comes out as one of our own errors, with a place."""
    if devices is not None and (not isinstance(devices, numbers.Integral) or int(devices) < 1):
        raise InputError(f"the device count is {devices!r}", "Give a whole number, 1 or more.")
    try:
        yield
    except SpmdsimError as error:
        raise error.at(file) from error.__cause__
    except RecursionError:
        raise LimitError("the module is nested too deeply for Python", "Flatten it.", file) from None
    except MALFORMED as error:
        remedy = "Correct them, or print the module again."
        raise InputError("cannot make sense of the module's attributes", remedy, file) from error


def _is_module_text(source: str) -> bool:
    return not source.strip() or (("\n" in source or "{" in source) and not os.path.exists(source))
