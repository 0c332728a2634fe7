"""The memory that a check takes: the simulation, and beside it the reference and the comparison."""

from collections.abc import Iterable

from spmdsim.ir import Value
from spmdsim.simulation.footprint import Footprint, estimate
from spmdsim.spmd.program import DeviceProgram

# Drawing and comparing work on one array at a time, in float64, with this many temporaries of that size.
_DRAWING_COPIES = 3
_COMPARING_COPIES = 7


def of_check(program: DeviceProgram, simulated: bool) -> Footprint:
    """XLA's own arrays are taken to be no larger than the simulation's."""
    params, results = program.source.main.params, program.source.results
    inputs, outputs = _total(params), _total(results)
    simulation, largest = estimate(program)
    stages = [
        inputs + _DRAWING_COPIES * _largest(params),
        inputs + 2 * outputs + (simulation if simulated else inputs + outputs),  # while the reference runs
        inputs + 2 * outputs + _COMPARING_COPIES * _largest(results),
    ]
    return Footprint(max(stages), largest)


def of_float64(wide: DeviceProgram) -> Footprint:
    """For a run in float64, during which the check keeps its own arrays and the exact results."""
    params, results = wide.source.main.params, wide.source.results
    exact = sum(map(_wide_bytes, results))
    kept = 2 * _total(params) + 2 * _total(results) + 2 * sum(map(_wide_bytes, params)) + 4 * exact
    simulation, largest = estimate(wide)
    return Footprint(kept + max(simulation, _COMPARING_COPIES * _largest(results)), largest)


def _total(values: Iterable[Value]) -> int:
    return sum([value.type.numpy_bytes for value in values])


def _largest(values: Iterable[Value]) -> int:
    return max(map(_wide_bytes, values), default=0)


def _wide_bytes(value: Value) -> int:
    return value.type.size * (16 if value.type.kind == "c" else 8)
