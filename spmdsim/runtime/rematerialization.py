"""Make a backward pass's elementwise residuals again, where they are needed, and do not keep them.

Most of what autodiff saves is a few elementwise ops away from something else that it saves. Those ops take
less time than the fresh memory does in which their results would wait.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from spmdsim.ir import Value
from spmdsim.runtime.steps import Step

LEAST_SAVED_BYTES = 2**24
SMALL_BYTES = 2**16
"""A value up to this size is cheaper to keep."""


def rematerialized(steps: list[Step], outputs: Sequence[Value], nbytes: Callable[[Value], int]) -> list[Step]:
    """The same steps, of which some run later or twice, if that lowers the peak."""
    sizes: dict[Value, int] = {}  # of the large values that are made here; a view has that of its array
    for op, _, operands, results in steps:
        for result in results:
            size = sum([sizes.get(own, 0) for own in operands]) if op.traits.numpy_view else nbytes(result)
            if size > SMALL_BYTES:
                sizes[result] = size
    live = _live_bytes(steps, outputs, sizes)
    if live.max(initial=0) <= LEAST_SAVED_BYTES:
        return steps
    turn = int(live.argmax())
    saved = {*outputs, *(value for step in steps[turn:] for value in step.operands)}
    recipes: dict[Value, int] = {}
    for index, (op, _, operands, _) in enumerate(steps[:turn]):
        is_cheap = (op.traits.elementwise or op.traits.numpy_view) and op.op != "custom_call"
        if not is_cheap or op.result not in sizes:
            continue
        if all([own in saved or own in recipes or own not in sizes for own in operands]):
            recipes[op.result] = index

    before, needed = [], set[Value]()
    for step in reversed(steps[:turn]):
        if not (step.op.results and step.op.result in recipes) or step.op.result in needed:
            before.append(step)
            needed.update(step.operands)
    changed = before[::-1]
    for step in steps[turn:]:
        if not recipes.keys().isdisjoint(step.operands):
            changed += _taken(recipes, step.operands, steps)
        changed.append(step)
    changed += _taken(recipes, outputs, steps)
    return changed if _live_bytes(changed, outputs, sizes).max() <= live[turn] - LEAST_SAVED_BYTES else steps


def _taken(recipes: dict[Value, int], wanted: Sequence[Value], steps: list[Step]) -> list[Step]:
    """The steps that make these values. A recipe is used once, so no op runs more than twice."""
    found, waiting = [], list(wanted)
    while waiting:
        if (index := recipes.pop(waiting.pop(), None)) is not None:
            found.append(index)
            waiting += steps[index].operands
    return [steps[index] for index in sorted(found)]


def _live_bytes(steps: list[Step], outputs: Sequence[Value], sizes: Mapping[Value, int]) -> np.ndarray:
    """What waits for each step or a later one."""
    waiting = {value: sizes.get(value, 0) for value in outputs}
    total, live = sum(waiting.values()), []
    for _, _, operands, results in reversed(steps):
        for value in results:
            total -= waiting.pop(value, 0)
        for value in operands:
            if value in sizes and value not in waiting:
                total += waiting.setdefault(value, sizes[value])
        live.append(total)
    return np.array(live[::-1], float)
