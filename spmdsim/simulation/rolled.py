"""Run a rolled program. A repeated layer's kernels are made once, and called for every layer like it."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from spmdsim.ir import Instruction, Region
from spmdsim.layers.rolled import RolledProgram
from spmdsim.layers.rolling import Translation, translated
from spmdsim.layers.shortening import Unsteady
from spmdsim.runtime.machine import RegionFunction
from spmdsim.runtime.pages import mapped_ahead, room_ahead
from spmdsim.runtime.registry import has_built_in_kernel
from spmdsim.runtime.rematerialization import rematerialized
from spmdsim.runtime.steps import Key, Step
from spmdsim.simulation.footprint import estimate
from spmdsim.simulation.shards import Assembled
from spmdsim.simulation.simulator import Simulator, storage_of
from spmdsim.support.allocation import building_a_graph


class RolledSimulator(Simulator):
    """Its ops are the short program's, so it serves no observer, and its errors name the wrong layer.

    Raises `Unsteady` if like layers would not run alike.
    """

    @building_a_graph()
    def __init__(self, rolled: RolledProgram) -> None:
        short, in_every_layer = rolled.planned, rolled.in_every_layer
        self._rolled, self._storage = rolled, storage_of(short)
        main, varies = short.module.main, self._storage.varies
        if not all(map(has_built_in_kernel, main.walk())):  # a plug-in's is made for each op, as documented
            raise Unsteady
        # Batches and the estimate follow from which devices differ.
        in_every_layer({op: [varies[value] for value in op.results] for op in main.instructions})
        footprint = estimate(short, self._storage, in_every_layer)
        footprint.require(short.module.limits, "running this")
        self._ahead_bytes = room_ahead(footprint.peak_bytes, short.module.limits)
        super().__init__(short, self._storage)
        self._inputs = in_every_layer(dict(zip(main.params, self._inputs)))
        self._outputs = in_every_layer(dict(zip(short.module.results, self._outputs)))

    def run(self, arrays: Sequence[np.ndarray]) -> list[Assembled]:
        with mapped_ahead(0 if self._main else self._ahead_bytes):
            self._main = self._main or self._compile()
            return self.execute(arrays).results

    @building_a_graph()
    def _compile(self) -> RegionFunction:
        in_every_layer, module = self._rolled.in_every_layer, self.machine.module
        main = module.main
        short = rematerialized(self.machine.steps(main), main.outputs, self._storage.nbytes)
        steps = [*chain.from_iterable(in_every_layer(_by_op(short, main), _moved, _wiring))]
        inputs = in_every_layer({param: param for param in main.params}, translated)
        outputs = in_every_layer(dict(zip(module.results, main.outputs)), translated)
        made = set(inputs)
        for step in steps:  # layers may read one another in an order that the few did not show
            if not made.issuperset(step.operands):
                raise Unsteady
            made.update(step.results)
        return self.machine.function(steps, inputs, outputs)


def _by_op(steps: Sequence[Step], main: Region) -> dict[Instruction, list[Step]]:
    """Each op that runs in its place, after the steps that were put off for it."""
    positions = {op: index for index, op in enumerate(main.instructions)}
    found: dict[Instruction, list[Step]] = {}
    waiting, reached = [], -1
    for step in steps:
        waiting.append(step)
        if positions[step.op] > reached:
            found[step.op], waiting, reached = waiting, [], positions[step.op]
    if waiting:
        found.setdefault(main.instructions[-1], []).extend(waiting)
    return found


def _moved(steps: list[Step], at: Translation) -> list[Step]:
    return [Step(op, kernel, [*map(at, reads)], [*map(at, made)]) for op, kernel, reads, made in steps]


def _wiring(steps: list[Step]) -> list[tuple[list[Key], list[Key]]]:
    """Steps that make like values are those of like ops."""
    return [(step.operands, step.results) for step in steps]
