"""A region as a list of kernel calls, and the values that each call is the last to need."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from spmdsim.ir import Instruction
from spmdsim.runtime.registry import Kernel

Key = Any
"""What an array is kept under: its value, or a number where one op stands for those of many layers."""


class Step(NamedTuple):
    op: Instruction
    kernel: Kernel
    operands: list[Key]
    results: list[Key]


def finished_by(steps: Sequence[Step], outputs: Iterable[Key]) -> list[list[Key]]:
    """For each step, the values that nothing reads after it, unless they are made again first."""
    finished: list[list[Key]] = []
    needed = set(outputs)
    for _, _, operands, results in reversed(steps):
        finished.append(own := [])
        for value in results:
            if value in needed:
                needed.remove(value)
            else:
                own.append(value)
        for value in operands:
            if value not in needed:
                needed.add(value)
                own.append(value)
    return finished[::-1]
