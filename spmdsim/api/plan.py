"""A partitioned program, and running it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import networkx as nx
import numpy as np

from spmdsim.api.graphs import public_graph
from spmdsim.api.out_shardings import OutputSharding, output_shardings
from spmdsim.api.overrides import WhatIf, apply_overrides, revised, with_revision
from spmdsim.api.planner import Planner, plan_once
from spmdsim.api.program import Program
from spmdsim.formats.exporter import to_stablehlo
from spmdsim.ir import Module, Revision, Value
from spmdsim.ir.printer import print_module
from spmdsim.layers.rolled import RolledProgram
from spmdsim.layers.shortening import Unsteady
from spmdsim.sharding import Sharding
from spmdsim.sharding.placement import Placement
from spmdsim.spmd.program import DeviceProgram
from spmdsim.support.display import drawn
from spmdsim.support.errors import InputError, ReplicaError, SpmdsimError, suggest
from spmdsim.support.plugins import load_plugins

if TYPE_CHECKING:  # planning alone imports no runtime
    from spmdsim.logs.entries import LogEntry
    from spmdsim.simulation.rolled import RolledSimulator
    from spmdsim.simulation.simulator import Execution, Simulator

BACKENDS = ("numpy", "jax")

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Plan:
    """One program that every device runs, with explicit collectives. `str(plan)` prints its IR."""

    written: Program
    planned: DeviceProgram | RolledProgram
    revision: Revision | None = None
    """The annotations that a what-if has changed in the `written` program."""

    def to_stablehlo(self) -> str:
        """The per-device program: local shapes, and StableHLO's collectives."""
        return to_stablehlo(replace(self.partitioned.module, is_partitioned=True))

    def graph(self) -> nx.MultiDiGraph:
        """The per-device program's dataflow, with local types, and shardings where a value has one."""
        program = self.partitioned

        def sharding_of(local: Value) -> Sharding | None:
            return (
                program.contents[local][1].as_sharding(program.source.mesh)
                if local in program.contents
                else None
            )

        return public_graph(program.module, sharding_of, program.source)

    def run(
        self,
        *arrays: Any,
        backend: str = "numpy",
        platform: str | None = None,
        on_log: "Callable[[LogEntry], object] | None" = None,
    ) -> list[np.ndarray]:
        """Whole arrays in, whole arrays out. Raises `ReplicaError` if two copies of a result differ.

        Args:
            backend: "numpy" simulates the devices, and "jax" uses real ones.
            platform: Which real ones: "cpu", "gpu" or "tpu". By default, JAX's default.
            on_log: Called with each entry that the program's logs deliver, in order. Needs "numpy".
        """
        if on_log and backend == "jax":
            raise InputError("the jax backend delivers no logs", "Use the numpy backend.")
        if backend == "numpy" and (results := self._run_rolled(arrays)) is not None:
            return results
        execution = self.execute(arrays, backend, platform)
        if on_log:
            for entry in self.logs_of(execution):
                on_log(entry)
        for value, result in zip(self.results, execution.results):
            if result.replica_mismatch:
                raise ReplicaError(
                    "devices {} and {} hold different copies of one shard".format(*result.replica_mismatch),
                    "Look for a missing reduction; `spmdsim run` names the first op that goes wrong.",
                    value.name,
                )
        return [result.array for result in execution.results]

    @property
    def out_shardings(self) -> list[Placement]:
        """The sharding of each result, on the real device assignment where the program has one."""
        return [output.sharding for output in self.outputs]

    def __repr__(self) -> str:
        return f"<Plan of {self.annotated.name} on {self.annotated.devices} devices>"

    def __str__(self) -> str:
        return print_module(self.partitioned.module)

    def _repr_html_(self) -> str:
        return drawn("plan_html", self)

    # The rest serves the checker and the reports, and is not public.

    @property
    def partitioned(self) -> DeviceProgram:
        """With every layer written out, which neither a run nor the total traffic needs."""
        return self.planned.unrolled if isinstance(self.planned, RolledProgram) else self.planned

    @cached_property
    def program(self) -> Program:
        return with_revision(self.written, self.revision) if self.revision else self.written

    @property
    def annotated(self) -> Module:
        """The global program, with the sharding of each value."""
        return self.partitioned.source

    @property
    def params(self) -> list[Value]:
        return without_tokens(self.annotated.main.params)

    @property
    def results(self) -> list[Value]:
        return without_tokens(self.annotated.results)

    @cached_property
    def outputs(self) -> list[OutputSharding]:
        return self.only_tensors(output_shardings(self.program, self.annotated))

    @cached_property
    def simulator(self) -> "Simulator":
        """Made once, and only if the simulation will fit in memory."""
        from spmdsim.simulation.footprint import simulator_within_memory

        return simulator_within_memory(self.partitioned)

    def execute(
        self, arrays: Sequence[Any], backend: str = "numpy", platform: str | None = None
    ) -> "Execution":
        """Like `run`, but it also returns what the runtime measured, and lets replicas differ."""
        from spmdsim.runtime import Run
        from spmdsim.simulation.simulator import Execution

        self.annotated.require_global("run it")
        if backend not in BACKENDS:
            raise InputError(f"there is no backend {backend!r}", suggest(backend, BACKENDS))
        inputs = with_tokens(self.annotated.main.params, as_inputs(self.params, arrays))
        if backend == "jax":
            from spmdsim.xla.jax_devices import run_on_jax  # the numpy backend starts sooner

            execution = Execution(run_on_jax(self.partitioned, inputs, platform), Run())
        else:
            execution = self.simulator.execute(inputs)
        return Execution(self.only_tensors(execution.results), execution.run)

    def _run_rolled(self, arrays: Sequence[Any]) -> list[np.ndarray] | None:
        """None if anything is amiss. The whole program then says what, since it has the user's names."""
        params = self.written.source.main.params
        with suppress(Unsteady, SpmdsimError):
            if simulator := self._rolled_simulator:
                results = simulator.run(with_tokens(params, as_inputs(without_tokens(params), arrays)))
                if not any(result.replica_mismatch for result in results):
                    return [result.array for result in self.only_tensors(results)]
        return None

    @cached_property
    def _rolled_simulator(self) -> "RolledSimulator | None":
        from spmdsim.simulation.rolled import RolledSimulator

        return RolledSimulator(self.planned) if isinstance(self.planned, RolledProgram) else None

    def only_tensors(self, results: Sequence[T]) -> list[T]:
        signature = self.written.source.results  # reading `annotated` would write the layers out
        return [own for own, value in zip(results, signature) if value.type.dtype != "token"]

    def logs_of(self, execution: "Execution") -> "list[LogEntry]":
        from spmdsim.logs.entries import delivered_logs

        return delivered_logs(execution.run, self.simulator.machine) if execution.run.logs else []


def partition(program: Program) -> Plan:
    """Propagate shardings as XLA's compile path would, then build the per-device program. Needs no data."""
    if program.source.is_partitioned:
        load_plugins()
        return Plan(program, DeviceProgram.of_partitioned(program.source))
    return Plan(program, plan_once(program.source))


class WhatIfs:
    """Plans variants of one program. After the first, each costs a small part of what `partition` does."""

    def __init__(self, program: Program) -> None:
        self._program, self._planner = program, Planner(program.source)

    def plan(self, what_if: WhatIf) -> Plan:
        """The same as `partition(apply_overrides(program, what_if))`."""
        if what_if.mesh or self._program.source.is_partitioned:
            return partition(apply_overrides(self._program, what_if))
        return self.plan_revision(revised(Revision(self._program.source), what_if.specs))

    def plan_revision(self, revision: Revision) -> Plan:
        return Plan(self._program, self._planner.plan(revision), revision if revision.shardings else None)


def without_tokens(values: Sequence[Value]) -> list[Value]:
    """Tokens only order effects, so callers neither pass nor receive them."""
    return [value for value in values if value.type.dtype != "token"]


def with_tokens(params: Sequence[Value], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    given = iter(arrays)
    return [np.array(False) if param.type.dtype == "token" else next(given) for param in params]


def as_inputs(params: Sequence[Value], arrays: Sequence[Any]) -> list[np.ndarray]:
    """Arrays of exactly the parameters' types. Python numbers and lists are converted; arrays never are."""
    if len(arrays) != len(params):
        names = ", ".join(param.name for param in params[:8]) + ", ..." * (len(params) > 8)
        raise InputError(
            f"the program takes {len(params)} arrays, but got {len(arrays)}", f"Pass {names or 'none'}."
        )
    inputs = []
    for param, given in zip(params, arrays):
        remedy = f"Pass an array of shape {param.shape} and dtype {param.type.numpy}."
        try:
            array = np.asarray(given, None if hasattr(given, "dtype") else param.type.numpy)
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"this is not an array: {error}", remedy, param.name) from None
        if (array.shape, array.dtype) != (param.shape, param.type.numpy):
            raise InputError(
                f"expected {param.type}, but got {array.dtype}{list(array.shape)}", remedy, param.name
            )
        inputs.append(array)
    return inputs
