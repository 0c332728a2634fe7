"""Run a per-device program, ours or XLA's, from whole arrays to whole arrays."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spmdsim.runtime import Machine, Run
from spmdsim.runtime.machine import Observer
from spmdsim.runtime.pages import mapped_ahead
from spmdsim.runtime.storage import Storage
from spmdsim.sharding import Groups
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


class Simulator:
    def __init__(self, program: DeviceProgram, storage: Storage | None = None, ahead_bytes: int = 0) -> None:
        """`ahead_bytes` of memory are mapped while the first run makes its kernels."""
        self._program, self._ahead_bytes = program, ahead_bytes
        edges = {*program.inputs, *program.outputs}
        boundaries = [groups for edge in edges for groups in layout_groups(edge)]
        shardings = (value.sharding for value in program.source.results)
        self._manual = [
            own.mesh.groups_along(own.manual) if own and own.manual else None for own in shardings
        ]
        boundaries += filter(None, self._manual)
        self.machine = Machine(program.module, program.grid, boundaries, storage or storage_of(program))

    def execute(self, arrays: Sequence[np.ndarray], observe: Observer | None = None) -> Execution:
        ahead_bytes, self._ahead_bytes = self._ahead_bytes, 0
        with mapped_ahead(ahead_bytes):
            shards = [distribute(*pair, self.machine) for pair in zip(arrays, self._program.inputs)]
            outputs, run = self.machine.execute(shards, observe)
        outputs = list(map(self._of_device_0, outputs, self._manual))
        results = zip(outputs, (value.type for value in self._program.source.results), self._program.outputs)
        return Execution([assemble(*result, self.machine) for result in results], run)

    def _of_device_0(self, shards: np.ndarray, manual: Groups | None) -> np.ndarray:
        """Along a result's manual axes, devices hold values of their own and not replicas."""
        grid = self.machine.grid
        place = np.argwhere(grid.device_ids() == 0)[0] if manual else ()
        for axis in aligned.axes if manual and (aligned := manual.on(grid)) else ():
            shards = shards.take([place[axis]], axis, mode="clip")
        return shards
