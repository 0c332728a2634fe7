"""Run a per-device program, ours or XLA's, from whole arrays to whole arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spmdsim.ir import TensorType
from spmdsim.runtime import Machine, Run
from spmdsim.runtime.machine import Observer, RegionFunction
from spmdsim.runtime.storage import Storage
from spmdsim.sharding import Groups, Sharding
from spmdsim.simulation.shards import Assembled, assemble, distribute, layout_groups
from spmdsim.spmd import Layout
from spmdsim.spmd.program import DeviceProgram


def storage_of(program: DeviceProgram) -> Storage:
    def apart(layout: Layout) -> Groups:
        is_alone = layout.device is not None
        axes = range(len(layout.grid.sizes)) if is_alone else sorted(layout.axes + layout.pending)
        return Groups(layout.grid, tuple(axes))

    return Storage(program.module, program.grid, list(map(apart, program.inputs)))


@dataclass(frozen=True)
class Execution:
    results: list[Assembled]
    run: Run


class Output(NamedTuple):
    """What it takes to put a result together."""

    type: TensorType
    layout: Layout
    manual: Groups | None


class Simulator:
    def __init__(self, program: DeviceProgram, storage: Storage | None = None) -> None:
        self._inputs = program.inputs
        self._outputs = [
            Output(value.type, layout, _manual_groups(value.sharding))
            for value, layout in zip(program.source.results, program.outputs)
        ]
        edges = {*program.inputs, *program.outputs}
        boundaries = [groups for edge in edges for groups in layout_groups(edge)]
        boundaries += [output.manual for output in self._outputs if output.manual]
        self.machine = Machine(program.module, program.grid, boundaries, storage or storage_of(program))
        self._main: RegionFunction | None = None

    def execute(self, arrays: Sequence[np.ndarray], observe: Observer | None = None) -> Execution:
        shards = [distribute(*pair, self.machine) for pair in zip(arrays, self._inputs)]
        outputs, run = self.machine.execute(shards, observe, self._main)
        results = [
            assemble(self._of_device_0(own, manual), type, layout, self.machine)
            for own, (type, layout, manual) in zip(outputs, self._outputs)
        ]
        return Execution(results, run)

    def _of_device_0(self, shards: np.ndarray, manual: Groups | None) -> np.ndarray:
        """Along a result's manual axes, devices hold values of their own and not replicas."""
        place = np.argwhere(self.machine.grid.device_ids() == 0)[0] if manual else ()
        for axis in aligned.axes if manual and (aligned := self.machine.aligned(manual)) else ():
            shards = shards.take([place[axis]], axis, mode="clip")
        return shards


def _manual_groups(sharding: Sharding | None) -> Groups | None:
    return sharding.mesh.groups_along(sharding.manual) if sharding and sharding.manual else None
