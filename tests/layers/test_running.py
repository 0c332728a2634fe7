"""Running a repeated layer's kernels for every layer gives exactly what running every op gives."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from layers.layered_programs import MESH, layered_program
from workloads import models

import spmdsim
from spmdsim.api.planner import plan_every_op
from spmdsim.checking.arrays import random_array
from spmdsim.ir import Revision
from spmdsim.layers import planning
from spmdsim.layers.rolled import RolledProgram
from spmdsim.layers.shortening import Unsteady
from spmdsim.runtime import batching, rematerialization, reuse
from spmdsim.runtime.registry import KERNELS
from spmdsim.simulation.footprint import estimate
from spmdsim.simulation.rolled import RolledSimulator


def both_plans(program):
    plan = spmdsim.partition(program)
    arrays = [random_array(param.type, 0, index) for index, param in enumerate(program.source.main.params)]
    return plan, replace(plan, planned=plan_every_op(Revision(program.source))), arrays


def bits(arrays):
    return [(array.dtype, array.shape, array.tobytes()) for array in arrays]


def is_run_rolled(seed):
    """With thresholds so low that small arrays too are recomputed and overwritten, and at times batched."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "MOST_KEPT", 1)
        patch.setattr(reuse, "_LEAST_ELEMENTS", 1)
        patch.setattr(rematerialization, "SMALL_BYTES", 0)
        patch.setattr(rematerialization, "LEAST_SAVED_BYTES", 2**30 * (seed % 3 == 1))
        patch.setattr(batching, "AT_ONCE_BYTES", 2**30 * (seed % 4 != 3))
        plan, whole, arrays = both_plans(spmdsim.load(layered_program(seed)))
        expected = bits(whole.run(*arrays))
        assert bits(plan.run(*arrays)) == bits(plan.run(*arrays)) == expected
        if not isinstance(rolled := plan.planned, RolledProgram):
            return False
        try:
            found = RolledSimulator(rolled).run(arrays)
        except Unsteady:
            return False
        assert bits(result.array for result in found) == expected
        by_layer = estimate(rolled.planned, in_every_layer=rolled.in_every_layer)
        assert by_layer.peak_bytes == estimate(whole.partitioned).peak_bytes
        return True


@given(st.integers(0, 2**32))
def test_a_random_program_runs_to_the_same_bits(seed):
    is_run_rolled(seed)


def test_half_of_the_random_programs_run_rolled():
    """In the others the plan, or what is recomputed, differs from layer to layer."""
    assert sum(map(is_run_rolled, range(8))) >= 4


def test_a_train_step_runs_without_being_written_out(monkeypatch):
    monkeypatch.setattr(rematerialization, "LEAST_SAVED_BYTES", 0)
    monkeypatch.setattr(rematerialization, "SMALL_BYTES", 0)
    plan, whole, arrays = both_plans(spmdsim.load(models.gpt_step(14, (2, 4), 64, 8, 8)))
    expected = whole.run(*arrays)
    monkeypatch.delattr(RolledProgram, "unrolled")
    assert bits(plan.run(*arrays)) == bits(expected)


def test_a_plug_ins_kernel_is_made_for_every_op(monkeypatch):
    plan, _, arrays = counting_up(spmdsim.Limits())
    names = []
    monkeypatch.setitem(KERNELS, "abs", lambda op, machine: names.append(op.name) or np.abs)
    plan.run(*arrays)
    assert names == [op.name for op in plan.partitioned.module.main.walk() if op.op == "abs"]
    assert len(names) == 20


def counting_up(limits):
    """Layer by layer, from x to a bound of that layer's own."""

    def forward(bounds, x):
        for bound in bounds:
            x = lax.while_loop(lambda x, bound=bound: x.sum() < bound.sum(), lambda x: x + 1, jnp.abs(x))
        return x

    x = jax.ShapeDtypeStruct((8, 8), jnp.float32, sharding=NamedSharding(MESH, P("a")))
    plan, whole, _ = both_plans(
        spmdsim.load(jax.jit(forward).trace([x] * 20, x), platform="cpu", limits=limits)
    )
    assert isinstance(plan.planned, RolledProgram)
    return plan, whole, [np.full((8, 8), 1000 if layer == 11 else 1, np.float32) for layer in range(21)]


@pytest.mark.parametrize("limit", [{"iterations": 100}, {"memory_bytes": 1000}])
def test_an_error_is_that_of_the_whole_program(limit):
    *plans, arrays = counting_up(spmdsim.Limits(**limit))
    errors = []
    for plan in plans:
        with pytest.raises(spmdsim.LimitError) as raised:
            plan.run(*arrays)
        errors.append(str(raised.value))
    assert errors[0] == errors[1]


def test_a_wrong_argument_is_named():
    plan, _, arrays = counting_up(spmdsim.Limits())
    arrays[11] = arrays[11][:4]
    with pytest.raises(spmdsim.InputError, match=r"bounds\[11\]"):
        plan.run(*arrays)


def test_a_program_whose_layers_are_all_dead_runs():
    type = "tensor<8x8xf32>"
    arguments = ", ".join(f"%{name}: {type}" for name in ["x0", *(f"w{layer}" for layer in range(20))])
    layers = "\n".join(
        f"%m{n} = stablehlo.multiply %x{n}, %w{n} : {type}\n%x{n + 1} = stablehlo.tanh %m{n} : {type}"
        for n in range(20)
    )
    text = f"func.func @main({arguments}) -> {type} {{\n{layers}\nreturn %x0 : {type}\n}}"
    plan, _, arrays = both_plans(spmdsim.load(text))
    assert isinstance(plan.planned, RolledProgram)
    assert bits(plan.run(*arrays)) == bits(arrays[:1])
