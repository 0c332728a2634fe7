"""Source locations and the names that hide in them."""

import re

from jaxlib.mlir import ir

from spmdsim.ir import Frame, Location
from spmdsim.sharding.scanner import escape
from spmdsim.support.text import visible

NAME_MARK = "\u241f"
"""Conversion from HLO keeps only an instruction's `op_name`, so that is made `name, line, scope`, with this
mark for the commas."""

_PARSED_TEXT = "-"
_MAX_FRAMES = 200
_RESULT_NAME = re.compile(r"%([\w.$-]+)[^=]*=\s*$")
_ARGUMENT_NAME = re.compile(r"%([\w.$-]+)")


class LocationReader:
    """An op with no location of its own is placed at its line in the module's text."""

    def __init__(self, file: str, text: str, is_hlo: bool = False) -> None:
        self._file, self.is_hlo = file, is_hlo
        self._lines = text.split("\n")
        self._frames: dict[ir.Attribute, tuple[Frame, ...]] = {}

    def read(self, location: ir.Location) -> tuple[Location, str]:
        """The location, and the name that the text gave to the value there, if any."""
        if isinstance(location, ir.NameLoc):
            return self._named(location, ())
        if isinstance(location, ir.FusedLoc) and location.locations:
            first, *others = location.locations
            if isinstance(first, ir.NameLoc) and others:  # HLO's op_name, then its source_file
                return self._named(first, self._stack(others[-1]))
            return self.read(first)
        return Location("", self._stack(location)), self._spelled_name(location)

    def in_text(self, location: ir.Location) -> str:
        """Where to mend a malformed op: its line in the module if that is known, else its source line."""
        while isinstance(location, ir.FusedLoc) and location.locations:
            location = location.locations[0]
        if isinstance(location, ir.NameLoc) and (marked := _marked(self._past_op_type(location).name_str)):
            return f"{self._file}:{marked[1]} ({marked[0]})"
        found, name = self.read(location)
        if not found.frames:
            return self._file
        file, line, _ = found.frames[0]
        if file != self._file:
            return f"{self._file}, at the op from {found}" if self._file else str(found)
        return f"{file}:{line} ({name})" if name else f"{file}:{line}"

    def _named(self, location: ir.NameLoc, otherwise: tuple[Frame, ...]) -> tuple[Location, str]:
        location = self._past_op_type(location)
        scope, inner = location.name_str, location.child_loc
        name = scope if self.is_hlo else ""
        if self.is_hlo and (marked := _marked(scope)):
            name, line, scope = marked
            otherwise = otherwise or (Frame(self._file, line),)
        while isinstance(inner, ir.NameLoc) and not isinstance(inner.child_loc, ir.FileLineColLoc):
            scope, inner = inner.name_str, inner.child_loc
        return Location(visible(scope), self._stack(inner) or otherwise), visible(name)

    def _past_op_type(self, location: ir.NameLoc) -> ir.NameLoc:
        """Newer XLA wraps an instruction's `op_name` in its `op_type`."""
        is_wrapped = self.is_hlo and NAME_MARK not in location.name_str
        return location.child_loc if is_wrapped and isinstance(location.child_loc, ir.NameLoc) else location

    def _stack(self, location: ir.Location) -> tuple[Frame, ...]:
        """Stacks share their outer frames, so each is read only as far as a caller that is known."""
        calls = []
        while (frames := self._frames.get(key := location.attr)) is None:
            if not isinstance(location, ir.CallSiteLoc):
                frames = self._frames[key] = self._outermost(location)
                break
            calls.append((key, location.callee))
            location = location.caller
        for key, callee in reversed(calls):
            frames = self._frames[key] = (self._stack(callee) + frames)[:_MAX_FRAMES]
        return frames

    def _outermost(self, location: ir.Location) -> tuple[Frame, ...]:
        if isinstance(location, ir.NameLoc):
            inner, name = self._stack(location.child_loc), visible(location.name_str)
            return tuple([Frame(file, line, function or name) for file, line, function in inner])
        if isinstance(location, ir.FileLineColLoc):
            file = location.filename
            return (Frame(self._file if file == _PARSED_TEXT else visible(file), location.start_line),)
        return ()

    def _spelled_name(self, location: ir.Location) -> str:
        if not isinstance(location, ir.FileLineColLoc) or location.filename != _PARSED_TEXT:
            return ""
        if not 0 < location.start_line <= len(self._lines):
            return ""
        line, column = self._lines[location.start_line - 1], location.start_col - 1
        found = _ARGUMENT_NAME.match(line, column) or _RESULT_NAME.search(line[:column])
        return found[1] if found else ""


def _marked(op_name: str) -> tuple[str, int, str] | None:
    parts = op_name.split(NAME_MARK, 2)
    return (parts[0], int(parts[1]), parts[2]) if len(parts) == 3 and parts[1].isdecimal() else None


def location_text(location: Location) -> str:
    stack = ""
    for file, line, function in reversed(location.frames):
        frame = f'"{escape(file)}":{line}:0'
        frame = f'"{escape(function)}"({frame})' if function else frame
        stack = f"callsite({frame} at {stack})" if stack else frame
    if not location.scope:
        return f"loc({stack or 'unknown'})"
    return f'loc("{escape(location.scope)}"({stack}))' if stack else f'loc("{escape(location.scope)}")'
