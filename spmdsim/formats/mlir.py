"""Parse MLIR: text, or bytecode that is plain or portable (VHLO)."""

from bisect import bisect_left

from jaxlib.mlir import ir

from spmdsim.formats import jaxlib_parsers
from spmdsim.formats.diagnostics import UPGRADE, crash_error, mlir_error
from spmdsim.formats.jaxlib_parsers import Refusal, from_mlir, later_version
from spmdsim.formats.locations import LocationReader
from spmdsim.formats.parser_process import call_parser
from spmdsim.support.child import ChildFailure
from spmdsim.support.errors import InputError, UnsupportedError


def parse_text(text: str, file: str, locations: LocationReader) -> ir.Module:
    source = text.encode(errors="replace")
    try:
        parsed = call_parser(from_mlir, source)
    except ChildFailure as failure:
        line = None if failure.timed_out else _crashing_line(source)
        raise crash_error(failure, f"{file}:{line}" if line else file) from None
    if isinstance(parsed, Refusal):
        raise mlir_error(parsed, locations, text, file)
    return jaxlib_parsers.parse_mlir(parsed)


def parse_bytecode(bytecode: bytes) -> ir.Module:
    try:
        parsed = call_parser(from_mlir, bytecode)
    except ChildFailure:
        parsed = None
    if isinstance(parsed, bytes):
        return jaxlib_parsers.parse_mlir(parsed)
    if versions := later_version(bytecode):
        cause = "the module is of StableHLO {}, and the installed jaxlib reads up to {}".format(*versions)
        raise UnsupportedError(cause, f"To read it, {UPGRADE}.")
    raise InputError(
        "this MLIR bytecode is damaged, or newer than the installed jaxlib",
        f"Save it again in binary mode, give the module's text, or {UPGRADE}.",
    )


def _crashing_line(source: bytes) -> int | None:
    """The parser reads from the top, so it crashes on every start of the text that includes that line.

    A crash that takes the whole module is the verifier's, and has no line.
    """
    lines = source.rstrip().split(b"\n")

    def crashes(count: int) -> bool:
        try:
            call_parser(from_mlir, b"\n".join([*lines[:count], b"}}"]))  # so that it is never complete
        except ChildFailure:
            return True
        return False

    return bisect_left(range(len(lines)), True, key=crashes) if crashes(len(lines)) else None
