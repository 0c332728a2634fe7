"""A region as a list of kernel calls, and the values that each call is the last to need."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from spmdsim.ir import Instruction, Value
from spmdsim.runtime.registry import Kernel


class Step(NamedTuple):
    op: Instruction
    kernel: Kernel
    operands: list[Value]


def finished_by(steps: Sequence[Step], outputs: Iterable[Value]) -> list[list[Value]]:
    """For each step, the values that nothing reads after it, unless they are made again first."""
    finished: list[list[Value]] = []
    needed = set(outputs)
    for op, _, operands in reversed(steps):
        finished.append(own := [])
        for value in op.results:
            if value in needed:
                needed.remove(value)
            else:
                own.append(value)
        for value in operands:
            if value not in needed:
                needed.add(value)
                own.append(value)
    return finished[::-1]
