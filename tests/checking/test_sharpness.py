"""A pass must mean something, and a sound program must pass."""

from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from mutation import planting

import spmdsim
from spmdsim.checking.arrays import random_array
from spmdsim.runtime.registry import KERNELS
from spmdsim.scenario.replay import Request, replay

SAMPLES = Path(__file__).parents[1] / "data/samples/checks"
MESH = {"m": 4}


def shaped(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def with_fault(plan, kind, which=0):
    """With no records, so that only results can give it away."""
    fault = [fault for fault in planting.all_faults(plan.partitioned) if fault.kind == kind][which]
    return replace(plan, planned=planting.planted(plan.partitioned, fault, records=False))


@pytest.mark.parametrize(
    "dump", ["embed_swapped", "kv_nooffset", "clip_drop", "grad_f8", "xent_loseall", "adam_nograd"]
)
def test_a_dump_with_a_planted_fault_fails(dump):
    request = Request({"partitioned": SAMPLES / f"{dump}.hlo"})
    report = replay(SAMPLES / f"{dump.partition('_')[0]}.mlir", request).report
    assert report.xla.problems and not report.xla.failure and not report.ours.problems


@pytest.mark.parametrize("name", ["denormal", "relu_grad_bf16", "rnn"])
def test_rounding_passes_with_a_note(cli, name):
    status, out, _ = cli("run", SAMPLES / f"{name}.yaml")
    assert status == 0 and "by rounding alone" in out


def test_inputs_follow_from_the_graph():
    def step(table, ids, w, nu):
        return table[ids] @ w / jnp.sqrt(nu)

    args = shaped(1024, 256), shaped(16, dtype=jnp.int32), shaped(256, 8), shaped(8)
    report = spmdsim.check(step, *args, mesh=MESH, in_specs=(P("m"), None, None, None))
    table, ids, w, nu = report.inputs
    assert report.ok and not report.untested
    assert {0, 255, 256, 511, 512, 767, 768, 1023} <= set(ids.tolist())
    assert nu.min() > 0
    assert np.std(table[ids] @ w) == pytest.approx(np.std(table), rel=0.3)


@pytest.mark.parametrize("kind", ["offset off by one", "dropped offset"])
def test_a_scalar_index_visits_every_shard_and_passes_the_ends(kind):
    def write(cache, new, position):
        return lax.dynamic_update_slice(cache, new, (position, 0))

    args = shaped(64, 4), shaped(2, 4), shaped(dtype=jnp.int32)
    report = spmdsim.check(write, *args, mesh=MESH, in_specs=(P("m"), None, None), out_specs=P("m"))
    assert report.ok
    assert not spmdsim.check(with_fault(report.plan, kind))


def test_a_branch_on_a_step_count_is_taken():
    def sometimes(x, step):
        return lax.cond(step % 1000 == 999, lambda: x / x.sum(), lambda: x)

    report = spmdsim.check(sometimes, shaped(16), shaped(dtype=jnp.int32), mesh=MESH, in_specs=(P("m"), None))
    assert report.ok and not report.untested
    assert not spmdsim.check(with_fault(report.plan, "dropped collective"))


def test_what_was_not_tested_is_said(cli, tmp_path):
    def idle(x):
        guarded = lax.cond(jnp.isnan(x[0]), lambda: x / x.max(), lambda: x)
        return guarded, jnp.where(jnp.isfinite(x), x, x.sum()), x * 0, jnp.sqrt(-jnp.exp(x / 999))

    report = spmdsim.check(idle, shaped(16), mesh=MESH, in_specs=P("m"))
    kinds = sorted(own["kind"] for own in report.to_dict()["untested"])
    assert kinds == ["NaN result", "branch", "collective", "collective", "constant result"]
    assert "not tested: " in repr(report)
    (tmp_path / "idle.mlir").write_text(report.plan.program.to_stablehlo())
    first_line = cli("run", tmp_path / "idle.mlir", tmp_path / "idle.mlir").out.splitlines()[0]
    assert first_line.startswith("PASS") and "1 branch, 2 collectives" in first_line


def test_narrowing_is_a_fault_even_to_a_type_that_the_program_uses():
    def mixed(x, y):
        return x.sum(0) + y.astype(jnp.bfloat16).astype(jnp.float32)

    report = spmdsim.check(mixed, shaped(64, 8), shaped(8), mesh=MESH, in_specs=(P("m"), None), out_specs=P())
    assert report.ok
    assert "a narrowed type" in repr(spmdsim.check(with_fault(report.plan, "narrowed type")))


def test_a_wrong_value_fails_though_the_result_hides_it():
    def decode(x, w):
        return jnp.argmax(x @ w, -1)

    plan = spmdsim.check(
        decode, shaped(2, 32), shaped(32, 8), mesh=MESH, in_specs=(P(None, "m"), P("m"))
    ).plan
    fault = next(own for own in planting.all_faults(plan.partitioned) if own.kind == "scaled by one percent")
    report = spmdsim.check(replace(plan, planned=planting.planted(plan.partitioned, fault)))
    assert not report and report.ours.divergence.value.producer.op == "dot_general"
    assert report.ours.results[0].verdict == "right"


def test_a_kernel_that_loses_a_small_update_fails(monkeypatch):
    def step(w, g):
        return w - 1e-4 * jnp.sin(g)

    monkeypatch.setitem(KERNELS, "sine", lambda op, machine: np.zeros_like)
    assert not spmdsim.check(step, shaped(64), shaped(64), mesh=MESH, in_specs=P("m"))


def test_eigenvector_signs_decide_nothing(monkeypatch):
    right = KERNELS["lapack_ssyevd_ffi"]

    def flipped(op, machine):
        kernel = right(op, machine)
        return lambda x: [-own if index == 0 else own for index, own in enumerate(kernel(x))]

    monkeypatch.setitem(KERNELS, "lapack_ssyevd_ffi", flipped)
    report = spmdsim.check(lambda x: jnp.linalg.eigh(x.T @ x), shaped(32, 6), mesh=MESH, in_specs=P("m"))
    assert [result.verdict for result in report.ours.results] == ["right", "rounding"]


def test_the_order_of_ties_in_an_unstable_sort_decides_nothing():
    def order(keys):
        return lax.sort((keys % 3, jnp.arange(256)), num_keys=1, is_stable=False)

    assert spmdsim.check(order, shaped(256, dtype=jnp.int32), mesh=MESH, in_specs=P("m"))


def test_constants_that_xla_folds_are_no_fault():
    def scaled(x):
        return jax.nn.gelu(x / 3, approximate=False).sum(0) / jnp.sqrt(jnp.bfloat16(24))

    assert spmdsim.check(
        scaled, shaped(16, 8, dtype=jnp.bfloat16), mesh=MESH, in_specs=P("m"), partitioner="xla"
    )


def test_a_scenario_keeps_its_ranges_and_its_plain_inputs(monkeypatch, tmp_path):
    path = tmp_path / "saved.yaml"
    path.write_text(
        "version: 1\nmesh: {m: 4}\nseed: 3\n"
        "inputs: {x: {shape: [8], sharding: [m]}, y: {shape: [8], range: [-9, -8]}}\n"
        "steps: {r: {op: sqrt, args: [x]}, s: {op: add, args: [r, y]}}\n"
    )
    report = replay(path, Request()).report
    assert report.ok and report.inputs[0].min() > 0 and report.inputs[1].max() < -8
    monkeypatch.setitem(KERNELS, "sqrt", lambda op, machine: lambda x: np.sqrt(np.abs(x)))
    report = replay(path, Request()).report
    assert not report.ok
    np.testing.assert_array_equal(report.inputs[0], random_array(report.plan.params[0].type, 3, 0))


def test_a_function_that_xla_expands_is_no_fault_at_any_size():
    assert spmdsim.check(jnp.cosh, shaped(64), mesh=MESH, in_specs=P("m"), partitioner="xla")
