"""What the inputs of a check left untested: branches, loops, collectives, and results that show nothing."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from spmdsim.analysis.naming import Names, noun
from spmdsim.ir import Instruction, Module, Value
from spmdsim.ir.ops import has_effect
from spmdsim.ir.types import kind_of

_MOSTLY_NAN = 0.25


class Untested(NamedTuple):
    kind: Literal["branch", "loop", "collective", "constant result", "NaN result", "float64", "detail"]
    message: str


def line_of(names: Names, op: Instruction) -> str:
    """The user's line for an op of a per-device program."""
    return next(iter(names.source(op.origin) if op.origin else ()), str(op.location))


def is_mostly_nan(array: np.ndarray) -> bool:
    """Some infinities are usual, in a mask."""
    if kind_of(array.dtype) not in "fc" or not array.size:
        return False
    return bool(np.isnan(array).mean() >= _MOSTLY_NAN or not np.isfinite(array).any())


def dull_results(name: Callable[[int], str], draws: Sequence[Sequence[np.ndarray]]) -> list[Untested]:
    """The results that told nothing in any draw."""
    found = []
    for index, arrays in enumerate(zip(*draws)):
        if all(map(is_mostly_nan, arrays)):
            found.append(
                Untested("NaN result", f"{name(index)} is largely NaN or infinite, which proves little")
            )
        elif _is_constant(arrays):
            found.append(Untested("constant result", f"{name(index)} is always {arrays[0].flat[0]}"))
    return found


def _is_constant(arrays: Sequence[np.ndarray]) -> bool:
    """One draw of a scalar cannot tell, unless it is zero."""
    first = arrays[0]
    can_tell = len(arrays) > 1 or first.size > 1 or not first.any()
    return bool(first.size) and can_tell and all((array == first.flat[0]).all() for array in arrays)


class Coverage:
    """Watches the runs of one per-device program."""

    def __init__(self, module: Module) -> None:
        self._module = module
        ops = list(module.main.walk())
        self._controls = [op for op in ops if op.op in ("case", "if", "while")]
        self._idle = [op for op in ops if op.traits.collective and op.results]
        self._ran: set[Instruction] = set()
        self._watched = {value for op in ops for value in _deciding_operands(op)}
        self._watched.update(value for op in self._idle for value in op.results)
        self._ranges: dict[Value, tuple[float, float]] = {}
        """In this run, the least and the greatest element of each watched value, but for NaNs."""

    @property
    def has_idle_regions(self) -> bool:
        return bool(self._idle_regions())

    def observe(self, op: Instruction, arrays: list[np.ndarray]) -> None:
        self._ran.add(op)
        if self._idle:
            self._measure(op.results, arrays)

    def start(self, inputs: Sequence[np.ndarray]) -> None:
        self._ranges = {}
        self._measure(self._module.main.params, inputs)

    def finish(self, results: Sequence[np.ndarray]) -> None:
        """Strike off the collectives whose data reached a result of this run."""
        if not self._idle:
            return
        waiting = [
            value for value, array in zip(self._module.main.outputs, results) if not is_mostly_nan(array)
        ]
        for op in self._ran:
            if op.op == "while":
                waiting += op.regions[0].outputs
            elif op.op in ("case", "if"):
                waiting.append(op.operands[0])
            elif not op.regions and has_effect(op):
                waiting += op.operands
        reached = set(waiting)
        while waiting:
            fresh = [value for value in self._effective_sources(waiting.pop()) if value not in reached]
            reached.update(fresh)
            waiting += fresh
        live = {value.producer for value in reached if value in self._ranges and not self._is_blank(value)}
        self._idle = [op for op in self._idle if op not in live]

    def untested(self, names: Callable[[], Names], whose: str = "") -> list[Untested]:
        def at(op: Instruction) -> str:
            return f"at {line}" if (line := line_of(names(), op)) else f"%{op.name}"

        found = []
        for op, number in self._idle_regions():
            if op.op == "while":
                found.append(Untested("loop", f"{whose or 'the'} loop {at(op)} never ran its body"))
            else:
                side = f"branch {number}" if op.op == "case" else f"the {('true', 'false')[number]} branch"
                found.append(
                    Untested("branch", f"{side} of {whose or 'the'} conditional {at(op)} was never taken")
                )
        for op in self._idle:
            why = "had no effect on any result" if op in self._ran else "never ran"
            found.append(Untested("collective", f"{whose or 'the'} {noun(op)} {at(op)} {why}"))
        return found

    def _idle_regions(self) -> list[tuple[Instruction, int]]:
        return [
            (op, number)
            for op in self._controls
            for number, region in enumerate(op.regions)
            if op in self._ran and region.instructions and self._ran.isdisjoint(region.instructions)
        ]

    def _measure(self, values: Sequence[Value], arrays: Sequence[np.ndarray]) -> None:
        for value, array in zip(values, arrays):
            if value in self._watched and array.size:
                flat = np.abs(array) if array.dtype.kind == "c" else array
                flat = flat if flat.dtype.kind in "biuf" else flat.astype(np.float64)
                low, high = self._ranges.get(value, (np.inf, -np.inf))
                least, most = float(np.fmin.reduce(flat, None)), float(np.fmax.reduce(flat, None))
                self._ranges[value] = min(low, least), max(high, most)  # a NaN never wins

    def _is_blank(self, value: Value) -> bool:
        """Whether it held nothing but zeros and NaNs. A flag that is false says something."""
        is_float = value.type.kind in "fc"
        return is_float and self._ranges.get(value) in ((0, 0), (np.inf, -np.inf))

    def _effective_sources(self, value: Value) -> list[Value]:
        op, graph = value.producer, self._module.graph
        if op and op not in self._ran:
            return []
        deciding = _deciding_operands(op) if op else []
        if op is None or not deciding:
            return graph.sources(value)
        ranges = [self._ranges.get(own, (-np.inf, np.inf)) for own in deciding]
        if op.op == "select":
            never_true, never_false = ranges[0][1] <= 0, ranges[0][0] >= 1
            dead = [False, never_true, never_false]
        elif op.op in ("maximum", "minimum"):
            dead = [ranges[0][1] < ranges[1][0], ranges[1][1] < ranges[0][0]]
            dead = dead if op.op == "maximum" else dead[::-1]
        else:
            dead = [ranges[1] == (0, 0), ranges[0] == (0, 0), False]
        return [own for own, is_dead in zip(op.operands, dead) if not is_dead]


def _deciding_operands(op: Instruction) -> list[Value]:
    """The operands whose values can cut another one off from the result."""
    if op.op == "select":
        return op.operands[:1]
    return op.operands[:2] if op.op in ("multiply", "maximum", "minimum") or op.traits.matrix else []
