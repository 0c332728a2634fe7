"""Have the parser's child decode, search and parse a file while we are still importing.

It reports only success. A file with any fault is read again in the ordinary way, which words the error.
"""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from spmdsim.formats.bytecode import holds_bytecode
from spmdsim.formats.parser_process import parser, start_parser
from spmdsim.support.child import ChildFailure
from spmdsim.support.errors import SpmdsimError
from spmdsim.support.files import split_entry
from spmdsim.support.limits import DEFAULT_LIMITS
from spmdsim.support.text import STANDARD_INPUT, decode

if TYPE_CHECKING:
    from spmdsim.formats.excerpt import Excerpt

_MAX_BYTES = 2**25
"""A larger file would take longer than the imports do, and be held in memory several times over."""
_SECONDS = 10


class Reading(NamedTuple):
    """What the child made of a file that holds HLO or MLIR as text."""

    content: bytes
    excerpts: "list[Excerpt]"
    bytecode: bytes | None
    """Of the only excerpt, if that is valid MLIR."""


_latest: Reading | None = None


def read_ahead(path: Path) -> None:
    """Starts the parser, and does not wait for it."""
    global _latest
    _latest = None
    start_parser()
    if str(path) != STANDARD_INPUT:
        parser.begin(_read, path)


def reading_of(content: str | bytes, keep: bool = False) -> Reading | None:
    """The child's reading, if it was of these very bytes. It is given once, unless it is kept."""
    global _latest
    try:
        latest = parser.finish(_SECONDS) or _latest
    except (ChildFailure, SpmdsimError):
        latest = None
    _latest = latest if keep else None
    return latest if latest and latest.content == content else None


def _read(path: Path) -> Reading | None:
    # These bring numpy and jaxlib, which the parent must not wait for before it hands over the file.
    from spmdsim.formats.excerpt import excerpts, holds_module
    from spmdsim.formats.jaxlib_parsers import from_mlir

    path = split_entry(path)[0]
    try:
        if not path.is_file() or path.stat().st_size > _MAX_BYTES:  # a pipe can be read only once
            return None
        content = path.read_bytes()
    except OSError:
        return None
    if holds_bytecode(content) or not holds_module(text := decode(content, "")):
        return None
    found = excerpts(text)
    if len(found) > 1 or found[0].is_hlo:
        return Reading(content, found, None)
    parsed = from_mlir(found[0].text("", DEFAULT_LIMITS).encode(errors="replace"))
    return Reading(content, found, parsed if isinstance(parsed, bytes) else None)
