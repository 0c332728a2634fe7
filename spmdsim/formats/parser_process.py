"""The child process in which jaxlib parses. It aborts on much malformed input, and hangs on some."""

from collections.abc import Callable
from typing import Any, TypeVar

from spmdsim.support.child import Child

_BYTES_PER_SECOND = 2**19
_STARTUP_SECONDS = 30

Result = TypeVar("Result")

parser = Child({"OPENBLAS_NUM_THREADS": "1"})


def start_parser() -> None:
    """Call this before the heavy imports, and the parser is ready by the time they are done."""
    parser.start("spmdsim.formats.jaxlib_parsers")


def call_parser(function: Callable[[Any], Result], source: str | bytes) -> Result:
    """`function` is one of `jaxlib_parsers`. Raises `ChildFailure` if it crashes or hangs."""
    return parser.call(function, source, seconds=_STARTUP_SECONDS + len(source) // _BYTES_PER_SECOND)
