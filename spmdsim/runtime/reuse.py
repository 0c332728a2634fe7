"""Use memory again. An elementwise op writes over an operand that nothing else will read."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from spmdsim.runtime.registry import KERNELS, Kernel, KernelFactory
from spmdsim.runtime.steps import Key, Step

_LEAST_ELEMENTS = 2**12

_ALLOCATING: set[KernelFactory] = set()


def allocates(factory: KernelFactory) -> KernelFactory:
    """Marks a kernel whose result shares no memory with any other array."""
    _ALLOCATING.add(factory)
    return factory


def in_place(steps: Sequence[Step], finished: Sequence[list[Key]]) -> list[Step]:
    """The same steps, with kernels that write over the operands that they finish."""
    unshared, changed = _unshared(steps), list(steps)
    for index, (op, kernel, operands, results) in enumerate(steps):
        if isinstance(kernel, np.ufunc) and (spare := unshared.intersection(finished[index])):
            slots = tuple([slot for slot, value in enumerate(operands) if value in spare])
            changed[index] = Step(op, _overwriting(kernel, slots), operands, results)
    return changed


def _unshared(steps: Sequence[Step]) -> set[Key]:
    """The values that have an array of their own, of which no reader keeps a view."""
    own, viewed = set[Key](), set[Key]()
    for op, kernel, operands, results in steps:
        if isinstance(kernel, np.ufunc) or KERNELS.get(op.key) in _ALLOCATING:
            own.update(results)
        else:
            viewed.update(operands)
    return own - viewed


@cache
def _overwriting(ufunc: np.ufunc, spare: tuple[int, ...]) -> Kernel:
    """`spare` are the operands that it may write over. One can, if it has an entry for all the devices."""

    def run(*arrays: np.ndarray) -> np.ndarray:
        for index in spare:
            own = arrays[index]
            if own.size >= _LEAST_ELEMENTS and np.broadcast(*arrays).shape == own.shape:
                return ufunc(*arrays, out=own)
        return ufunc(*arrays)

    return run
