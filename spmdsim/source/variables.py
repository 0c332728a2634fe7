"""What the user's own source says about a program: whose files they are, and which variables hold values."""

import ast
import re
import warnings
from collections.abc import Iterator
from functools import cache, cached_property, lru_cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from spmdsim.ir.graph import Graph
from spmdsim.ir.instruction import Frame, Instruction, Region, Value
from spmdsim.source.scopes import read_scope

_PACKAGES = re.compile(r"(?:^|/)(?:site|dist)-packages/")
_PYTHONS_OWN = re.compile(r"/lib/python3[\d.]*/|^<frozen ")
_LARGEST_SOURCE = 2**21


@lru_cache(maxsize=2**10)
def is_installed(file: str, user_packages: tuple[str, ...] = ()) -> bool:
    """Whether a file is a library's, such as flax's or Python's own, and not in a package of the user's."""
    if name := package_of(file):
        return not any(name.startswith(f"{package}.") for package in user_packages)
    return bool(_PYTHONS_OWN.search(file.replace("\\", "/")))


def package_of(file: str) -> str:
    """`flax.linen.linear.py`, for a file that pip installed."""
    *folders, inside = _PACKAGES.split(file.replace("\\", "/"))
    return inside.replace("/", ".") if folders else ""


class Variable(NamedTuple):
    name: str
    assignment: Frame


class Variables:
    """The variable that a value was assigned to, where the source file can still be read.

    `hidden = relu(x @ w)` makes several values. The one that another statement reads is `hidden`.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._statements, self._assignment = cache(_statements), cache(self._find_assignment)

    def of(self, value: Value) -> Variable | None:
        op = value.producer
        if op is None or len(op.results) != 1 or op not in self._graph or not _is_written(op):
            return None
        if (found := self._assignment(op.location.frames)) is None:
            return None
        stack, (depth, lines, variable) = op.location.frames[::-1], found
        is_private = all(_is_within(other, stack, depth, lines) for other in self._readers(value))
        return None if is_private else variable

    def _find_assignment(self, frames: tuple[Frame, ...]) -> tuple[int, range, Variable] | None:
        """The innermost that the stack passes through: its depth, its statement's lines, and its variable."""
        stack = frames[::-1]
        for depth in reversed(range(min(self._outside, len(stack) - 1), len(stack))):
            frame = stack[depth]
            lines, function, name = self._statements(frame.file).get(frame.line, (range(0), "", ""))
            if name and frame.function.rpartition(".")[2] in ("", function):
                return depth, lines, Variable(name, frame)
        return None

    @cached_property
    def _outside(self) -> int:
        """The frames that all ops share lead up to the traced function: `lowered = jit(f).lower(x)`."""
        stacks: dict[int, tuple[Frame, ...]] = {}  # many ops share one stack object
        for op in self._graph:
            if type(op) is Instruction and id(op.location.frames) not in stacks and _is_written(op):
                stacks[id(op.location.frames)] = op.location.frames
        levels = zip(*(frames[::-1] for frames in set(stacks.values())))
        return len(list(takewhile(lambda frames: len(set(frames)) == 1, levels)))

    def _readers(self, value: Value) -> Iterator[tuple[Frame, ...]]:
        """Their stacks, outermost first. A return has none, and that of a call is not in the source."""
        for reader, _ in self._graph.readers(value):
            if isinstance(reader, Instruction):
                if _is_written(reader):
                    yield reader.location.frames[::-1]
            elif isinstance(reader, Region):
                owner = self._graph.owner(reader)
                if owner is None or (_is_written(owner) and owner.op != "call"):
                    yield ()


def _is_written(op: Instruction) -> bool:
    """JAX gives an op of the backward pass the line of the op that it differentiates."""
    return bool(op.location.frames) and read_scope(op.location.scope).phase != "backward"


def _is_within(other: tuple[Frame, ...], stack: tuple[Frame, ...], depth: int, lines: range) -> bool:
    if len(other) <= depth or other[:depth] != stack[:depth]:
        return False
    return other[depth].file == stack[depth].file and other[depth].line in lines


def _statements(file: str) -> dict[int, tuple[range, str, str]]:
    """For each line of an assignment to one name: the statement's lines, its function, and that name."""
    path = Path(file)
    try:
        if path.suffix != ".py" or is_installed(file) or not path.is_file():
            return {}
        with path.open("rb") as stream, warnings.catch_warnings(action="ignore"):
            tree = ast.parse(stream.read(_LARGEST_SOURCE))
        return {line: found for found in _assignments(tree, "<module>") for line in found[0]}
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return {}


def _assignments(parent: ast.AST, function: str) -> Iterator[tuple[range, str, str]]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Name):
                yield range(node.lineno, (node.end_lineno or node.lineno) + 1), function, target.id
        elif not isinstance(node, ast.expr):
            yield from _assignments(node, node.name if isinstance(node, ast.FunctionDef) else function)
