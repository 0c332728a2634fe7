"""Run a per-device program on all devices at once.

A value is one array with a leading dim per grid axis, so one numpy call serves every device.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from spmdsim.ir import Instruction, Module, Region
from spmdsim.runtime import batching, reuse
from spmdsim.runtime.registry import KERNELS, Kernel
from spmdsim.runtime.rematerialization import rematerialized
from spmdsim.runtime.steps import Key, Step, finished_by
from spmdsim.runtime.storage import Storage
from spmdsim.sharding.grid import Grid, Groups, cuts_of, index_by_device
from spmdsim.support.allocation import building_a_graph
from spmdsim.support.errors import SpmdsimError, UnsupportedError

Observer = Callable[[Instruction, list[np.ndarray]], None]
"""Called after each instruction, with its results. It may put other arrays in the list."""

RegionFunction = Callable[..., list[np.ndarray]]
"""Takes a region's parameters, then its captures."""


@dataclass
class Run:
    """What one run of the program has done so far."""

    observe: Observer | None = None
    received: Counter[Instruction] = field(default_factory=Counter)
    """The bytes that each collective has delivered to one device, priced as a ring."""
    active: np.ndarray | None = None
    """Under a branch or loop that some devices have left, those that still take part."""
    logs: list[tuple[Instruction, Sequence[np.ndarray], np.ndarray | None]] = field(default_factory=list)
    """Each time that a log ran: the call, its operands, and the devices that were active."""


class Machine:
    def __init__(
        self, module: Module, grid: Grid, boundaries: Iterable[Groups] = (), storage: Storage | None = None
    ) -> None:
        """`grid` is merged into as few axes as the program's groups, and `boundaries`, allow.

        With `storage`, large reductions run in batches.
        """
        used = {*boundaries, *(op.attrs["groups"] for op in module.main.walk() if "groups" in op.attrs)}
        cuts: set[int] = set()
        for groups in used:
            if local := groups.on(grid):
                cuts |= cuts_of(grid.digits(local.axes))
        self.grid = Grid(Grid.from_cuts(cuts, grid.count).sizes or (1,), grid.order)
        self.lead = len(self.grid.sizes)
        self.aligned = cache(lambda groups: groups.on(self.grid))
        """The same groups along the machine's axes, if they follow any."""
        self.module = module
        self.run = Run()
        self._storage = storage
        self._indices: dict[Groups, np.ndarray] = {}
        self._main: RegionFunction | None = None
        self._lock = threading.Lock()

    def execute(
        self,
        inputs: Sequence[np.ndarray],
        observe: Observer | None = None,
        main: RegionFunction | None = None,
    ) -> tuple[list[np.ndarray], Run]:
        """`main` is a `function` of this machine's, to run in place of the module."""
        with self._lock, np.errstate(all="ignore"):
            run_main = main or self.prepare()
            run = self.run = Run(observe)
            return run_main(*inputs), run

    @building_a_graph()
    def prepare(self) -> RegionFunction:
        """Make every kernel, once. An op that cannot run is refused here."""
        self._main = self._main or self.compile(self.module.main)
        return self._main

    def index(self, groups: Groups) -> np.ndarray:
        """Each device's place in its group."""
        if groups not in self._indices:
            grid = groups.grid
            by_device = index_by_device(grid.digits(groups.axes), grid.order, grid.count)
            self._indices[groups] = compact(by_device[self.grid.device_ids()], self.lead)
        return self._indices[groups]

    def compile(self, region: Region, watched: bool = True) -> RegionFunction:
        is_main, plain = region is self.module.main, self.steps(region)
        inputs = region.params if is_main else [*region.params, *region.captures()]

        @cache
        @building_a_graph()
        def function_for(is_observed: bool) -> RegionFunction:
            steps = plain  # an observer sees each op once, and in order
            if self._storage and is_main and not is_observed:
                steps = rematerialized(plain, region.outputs, self._storage.nbytes)
            return self.function(steps, inputs, region.outputs, is_observed)

        return lambda *arrays: function_for(watched and bool(self.run.observe))(*arrays)

    def steps(self, region: Region) -> list[Step]:
        return [
            Step(op, self._fused(op, fusion) if fusion else self._kernel(op), inputs, op.results)
            for op, inputs, fusion in batching.schedule(region, self._storage)
        ]

    def function(
        self, steps: list[Step], inputs: Sequence[Key], outputs: Sequence[Key], is_observed: bool = False
    ) -> RegionFunction:
        """An observer may keep what it is shown, so nothing is then overwritten."""
        finished = finished_by(steps, outputs)
        steps = steps if is_observed else reuse.in_place(steps, finished)

        def run_steps(*arrays: np.ndarray) -> list[np.ndarray]:
            values = dict(zip(inputs, arrays))
            observe = self.run.observe if is_observed else None
            for (op, kernel, operands, made), last_read in zip(steps, finished):
                try:
                    results = kernel(*map(values.__getitem__, operands))
                except SpmdsimError as error:
                    raise error.at((op.origin or op).place) from None
                if type(results) is not list:
                    results = [results]
                if observe:
                    observe(op, results := list(results))
                values.update(zip(made, results))
                for value in last_read:
                    del values[value]
            return [values[value] for value in outputs]

        return run_steps

    def elementwise(self, region: Region) -> RegionFunction:
        """A region of scalars, applied to arrays of any one rank: their dims pass for device dims."""
        run_region = self.compile(region, watched=False)

        def apply(*arrays: np.ndarray) -> list[np.ndarray]:
            arrays = np.broadcast_arrays(*arrays)
            flat = (-1, *[1] * (self.lead - 1))
            results = run_region(*(array.reshape(flat) for array in arrays))
            return [np.broadcast_to(r.reshape(-1), arrays[0].size).reshape(arrays[0].shape) for r in results]

        return apply

    def _fused(self, op: Instruction, fusion: batching.Fusion) -> Kernel:
        """A reduction that makes its own operand, a batch of devices at a time."""
        reduce, run_fused, type = self._kernel(op), self.compile(fusion.region), op.operands[0].type
        terms = fusion.terms
        run_rest = self.compile(terms.rest, watched=False)
        inputs = [fusion.region.captures().index(value) for value in terms.rest.captures()]

        def make(members: dict[int, int], *arrays: np.ndarray) -> np.ndarray:
            made = run_rest(*[arrays[index] for index in inputs])
            return terms.combine(dict(zip(terms.rest.outputs, made)), members, self)

        def run(*arrays: np.ndarray) -> Any:
            # Batches hide values from an observer, so for one they are the last resort.
            if self.run.observe and fusion.nbytes <= self.module.limits.memory_bytes // 4:
                return reduce(*run_fused(*arrays))
            return reduce(batching.Partials(type, make, arrays, fusion.batch))

        return run

    def _kernel(self, op: Instruction) -> Kernel:
        if (factory := KERNELS.get(op.key)) is None:
            raise UnsupportedError(
                f"spmdsim cannot run {op.key}",
                "`spmdsim plan` works without running it. To run it, register a kernel (docs/extending.md).",
                (op.origin or op).place,
            )
        may_be_empty = op.results and 0 in op.results[0].type.shape and not op.regions
        if may_be_empty and not any([value.type.size for value in op.results]):
            empty = [np.zeros((1,) * self.lead + value.shape, value.type.numpy) for value in op.results]
            return lambda *arrays: list(empty)
        try:
            return factory(op, self)
        except SpmdsimError as error:
            raise error.at((op.origin or op).place) from None


def compact(array: Any, lead: int) -> np.ndarray:
    """Shrink to 1 each device dim along which the data turns out to be the same."""
    for axis in range(lead):
        first = array[(slice(None),) * axis + (slice(0, 1),)]
        if array.shape[axis] > 1 and (array == first).all():
            array = first
    return array
