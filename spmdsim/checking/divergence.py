"""Find the first op whose result is wrong in the program's own types, where float64 shows no fault."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spmdsim.api.plan import Plan, with_tokens
from spmdsim.checking.compare import compare, is_rounding, tolerances
from spmdsim.checking.diagnosis import Divergence, ShardedValue, diagnose
from spmdsim.checking.pairing import History, Visitor, at_iteration, visiting
from spmdsim.checking.precise import widened
from spmdsim.checking.reference import Reference, unsharded
from spmdsim.ir import Module, Value
from spmdsim.simulation.simulator import Simulator
from spmdsim.spmd.driver import partition_module
from spmdsim.spmd.program import DeviceProgram
from spmdsim.support.errors import SpmdsimError
from spmdsim.xla.prepare import ending_at

# Rounding can flip a few comparisons or ties long before a real fault. Those are named only for want of one.
_FLIPPED_FRACTION = 0.02


class FirstDivergence(NamedTuple):
    divergence: Divergence
    expected: History


class _StopRun(Exception):
    pass


def first_divergence(
    plan: Plan, arrays: Sequence[np.ndarray], reference: Reference
) -> FirstDivergence | None:
    """Compare every value with the same program left unsharded, which also sees into loops and shard_maps.

    If sharding changes nothing, a kernel is at fault, and XLA's own intermediate values decide.
    """
    module, inputs = plan.annotated, with_tokens(plan.annotated.main.params, arrays)
    expected, precise = histories(module, inputs)
    if found := _search(plan, inputs, expected, precise):
        return FirstDivergence(found, expected)
    with suppress(SpmdsimError):
        expected, precise = _xla_histories(module, arrays, reference)
        if found := _search(plan, inputs, expected, precise):
            cause = "it is wrong even unsharded, so look at its numpy kernel first"
            return FirstDivergence(replace(found, causes=(*found.causes, cause)), expected)
    return None


def histories(module: Module, inputs: Sequence[np.ndarray]) -> tuple[History, History]:
    """Every value of the unsharded program, and the same in float64 if the program can run so."""
    counterparts: dict[Value, Value] = {}
    wide = widened(module, counterparts)
    wide_inputs = [array.astype(param.type.numpy) for array, param in zip(inputs, wide.main.params)]
    precise: History = {}
    with suppress(SpmdsimError):
        precise = _unsharded_history(wide, wide_inputs)
    return _unsharded_history(module, inputs), {
        v: precise[own] for v, own in counterparts.items() if own in precise
    }


def _unsharded_history(module: Module, inputs: Sequence[np.ndarray]) -> History:
    counterparts: dict[Value, Value] = {}
    plain = unsharded(module, counterparts)
    originals = {own: value for value, own in counterparts.items()}
    history: History = defaultdict(list, {param: [array] for param, array in zip(module.main.params, inputs)})

    def remember(value: Value, observed: ShardedValue) -> None:
        if value in originals:  # a custom_partitioning op's own function is not
            history[originals[value]].append(observed.assembled().array)

    _observe(plain, partition_module(plain), inputs, remember)
    return dict(history)


def _xla_histories(
    module: Module, arrays: Sequence[np.ndarray], reference: Reference
) -> tuple[History, History]:
    """Like `histories`, from XLA, which can return only the values outside loops and calls."""
    values = [value for op in module.main.instructions for value in op.results if value.type.dtype != "token"]
    exposed = ending_at(module, values)

    def history(results: Sequence[np.ndarray] | None) -> History:
        return {value: [array] for value, array in zip(values, results or ())}

    return history(reference.run(exposed, arrays)), history(reference.run_precisely(exposed, arrays))


def _search(
    plan: Plan, inputs: Sequence[np.ndarray], expected: History, precise: History
) -> Divergence | None:
    allowed = tolerances(plan.annotated)
    times: dict[Value, int] = defaultdict(int)
    found: list[Divergence] = []

    def check(value: Value, observed: ShardedValue) -> None:
        iteration = times[value]
        times[value] += 1
        if value not in expected:
            return
        want = at_iteration(expected[value], iteration)
        actual = observed.assembled()
        comparison = compare(actual.array, want, allowed[value])
        if not actual.replica_mismatch:
            if comparison.ok:
                return
            if value in precise and is_rounding(
                actual.array, want, at_iteration(precise[value], iteration), allowed[value]
            ):
                return
        is_discrete = allowed[value] and value.type.kind not in "fc"
        may_be_rounding = (
            is_discrete and not actual.replica_mismatch and comparison.wrong.mean() < _FLIPPED_FRACTION
        )
        if not (may_be_rounding and found):
            repeats = len(expected[value]) > 1
            found.append(
                diagnose(
                    value,
                    observed,
                    want,
                    allowed[value],
                    plan,
                    plan.annotated.mesh,
                    iteration if repeats else None,
                )
            )
        if not may_be_rounding:
            raise _StopRun

    with suppress(_StopRun):
        _observe(plan.annotated, plan.partitioned, inputs, check)
    return found[-1] if found else None


def _observe(
    module: Module, partitioned: DeviceProgram, inputs: Sequence[np.ndarray], visit: Visitor
) -> None:
    simulator = Simulator(partitioned)
    simulator.execute(inputs, visiting(module, partitioned, simulator.machine, visit))
