"""`spmdsim verify` as users meet it: verdicts, causes, the API and scenarios."""

import json
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from mutation.effects import Effects
from mutation.planting import all_faults, planted, sample

import spmdsim
from spmdsim.cli import main
from spmdsim.relation import prove, relate
from spmdsim.testing import assert_proved

ROOT = Path(__file__).parents[2]
CHECKS = ROOT / "tests/data/samples/checks"
MESH = AbstractMesh((4, 2), ("data", "model"), (AxisType.Auto,) * 2)


def plan_of(function, *inputs, out=None, mesh=MESH):
    """Each input is a shape, a spec and perhaps a dtype."""
    structs = [
        jax.ShapeDtypeStruct(shape, dtype[0] if dtype else jnp.float32, sharding=NamedSharding(mesh, spec))
        for shape, spec, *dtype in inputs
    ]
    jitted = jax.jit(function, out_shardings=None if out is None else NamedSharding(mesh, out))
    return spmdsim.partition(spmdsim.load(jitted.trace(*structs).lower(lowering_platforms=("cpu",))))


def with_fault(plan, kind, op):
    fault = next(own for own in all_faults(plan.partitioned) if (own.kind, own.op) == (kind, op))
    return replace(plan, planned=planted(plan.partitioned, fault))


def mlp(size):
    return plan_of(
        lambda x, w: jnp.tanh(x @ w),
        ((size, size), P("data", "model")),
        ((size, size), P("model", None)),
        out=P("data", None),
    )


def ring(x):
    def step(carry, _):
        total, block = carry
        return (
            total + jnp.sin(block),
            jax.lax.ppermute(block, "data", [(i, (i + 1) % 4) for i in range(4)]),
        ), None

    return jax.lax.psum(jax.lax.scan(step, (x * 0, x), length=4)[0][0], "model")


ROWS, COLUMNS = ((4096, 512), P("data", "model")), ((512, 4096), P("model", "data"))
INDEX = ((), P(), jnp.int32)
PROGRAMS = {
    "uneven halo": (lambda x: jnp.roll(x[:4093], 5, 0).sum(0), ROWS),
    "lookup": (lambda x, i: x[i], ROWS, ((64,), P(), jnp.int32)),
    "scatter": (lambda x, i, u: x.at[i].add(u), ROWS, ((64,), P(), jnp.int32), ((64, 512), P(None, "model"))),
    "cache update": (lambda x, i: jax.lax.dynamic_update_slice(x, x[:3] * 2, (i, 0)), COLUMNS, INDEX),
    "dynamic slice": (lambda x, i: jax.lax.dynamic_slice_in_dim(x, i, 3), COLUMNS, INDEX),
    "running total": (lambda x: jax.lax.cumsum(x, 1, reverse=True), COLUMNS),
    "top-k": (lambda x: jax.lax.top_k(x, 5), COLUMNS),
    "argmax": (lambda x: x.argmax(1), COLUMNS),
    "sort": (lambda x: jnp.sort(x, 1), COLUMNS),
    "pooling": (lambda x: jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (3, 3), (2, 2), "SAME"), ROWS),
    "loop": (lambda x, w: jax.lax.fori_loop(0, 10**6, lambda _, y: jnp.tanh(y @ w @ y), x), ROWS, COLUMNS),
    "branch": (lambda x: jax.lax.cond(x.sum() > 0, lambda: x / x.max(), lambda: x.cumsum(0)), ROWS),
    "manual ring": (
        jax.shard_map(ring, mesh=MESH, in_specs=P("data", "model"), out_specs=P("data", None)),
        ROWS,
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_our_partition_is_proved(name):
    assert_proved(plan_of(*PROGRAMS[name]))


@pytest.mark.parametrize("name", PROGRAMS)
def test_swapped_shards_or_a_dropped_mask_spoil_the_proof(name):
    program = plan_of(*PROGRAMS[name]).partitioned
    kinds = ("swapped shards", "mask always true")
    assert any(prove(planted(program, own)) for own in all_faults(program) if own.kind in kinds)


def pooled(x):
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 1), (1, 2, 1), "SAME")


def mean_of_convolution(x, w):
    return jax.lax.conv(jnp.tanh(x), w, (1,), "SAME").mean()


def gated_scan(gates, x):
    return jax.lax.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (gates, x), axis=1)[1]


BATCH = ((8, 16, 32), P("data", None, "model"))
GRADIENTS = {
    "max pooling": (lambda x: jnp.sin(pooled(x)).sum(), BATCH),
    "a mean of a convolution": (mean_of_convolution, BATCH, ((4, 16, 1), P())),
    "a mean of a padded convolution": (mean_of_convolution, BATCH, ((4, 16, 3), P())),
    "an associative scan": (lambda gates, x: jnp.sin(gated_scan(gates, x)).sum(), BATCH, BATCH),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_a_gradient_is_proved_and_no_fault_that_matters_is(name):
    loss, *inputs = GRADIENTS[name]
    plan = plan_of(jax.grad(loss), *inputs, out=P("data"))
    assert_proved(plan)
    program, effects = plan.partitioned, Effects(plan.partitioned)
    for fault in sample(program, 0, 20):
        faulty = planted(program, fault)
        assert prove(faulty) or not effects.can_change_a_result(faulty, fault), fault


def test_no_sum_is_said_to_be_missing_where_tiles_of_padding_look_alike():
    def total(x, fill):
        padded = jax.lax.pad(x, fill, [(5, 5, 1), (0, 0, 0)])
        return jnp.tanh(jax.lax.with_sharding_constraint(padded, NamedSharding(mesh, P("a", "b"))).sum())

    mesh = AbstractMesh((3, 4), ("a", "b"), (AxisType.Auto,) * 2)
    plan = plan_of(total, ((2, 4), P()), ((), P()), mesh=mesh)
    assert not any(failure.is_certain for failure in prove(plan.partitioned))


def test_no_sum_is_said_to_be_missing_where_known_indices_need_none():
    def add_to_rows(x, updates):
        numbers = jax.lax.ScatterDimensionNumbers((0, 1), (), (0,))
        return jax.lax.scatter_add(x, jax.lax.broadcasted_iota(jnp.int32, (8, 12, 1), 1), updates, numbers)

    plan = plan_of(add_to_rows, ((12, 4), P("data", "model")), ((1, 1, 8, 12), P()), out=P("data", "model"))
    assert not any(failure.is_certain for failure in prove(plan.partitioned))


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("dropped collective", "a missing sum over model"), ("doubled collective", "not a partial result")],
)
def test_a_small_run_confirms_a_fault(kind, cause):
    proof = spmdsim.verify(with_fault(mlp(16), kind, "all_reduce"))
    assert proof.verdict == "refuted"
    assert cause in proof.findings[0].cause
    assert proof.counterexample


def test_a_missing_sum_is_refuted_at_full_size_with_its_line():
    proof = spmdsim.verify(with_fault(mlp(2**16), "dropped collective", "all_reduce"))
    (finding,) = proof.findings
    assert (proof.verdict, proof.counterexample) == ("refuted", [])
    assert finding.line.startswith("test_verify.py:")
    assert finding.cause.startswith("a missing sum over model: tanh")
    with pytest.raises(AssertionError, match="REFUTED"):
        assert_proved(with_fault(mlp(2**16), "dropped collective", "all_reduce"))


def test_wrong_groups_and_a_wrong_offset_are_refuted_at_full_size():
    proof = spmdsim.verify(with_fault(mlp(2**16), "groups along another axis", "all_reduce"))
    assert (proof.verdict, proof.findings[0].cause[:12]) == ("refuted", "wrong groups")
    plan = plan_of(jnp.multiply, ((2**16, 2**16), P("data")), ((2**16, 2**16), P()), out=P("data"))
    proof = spmdsim.verify(with_fault(plan, "dropped offset", "dynamic_slice"))
    assert (proof.verdict, proof.findings[0].cause[:14]) == ("refuted", "a wrong offset")


def test_a_window_that_sees_only_padding_is_not_taken_for_a_fault():
    def convolve(x, w):
        return jax.lax.conv_general_dilated(x, w, (1,), [(24, 24)])

    for x, w in [(P(None, "model"), P(None, "model")), (P(None, None, "data"), P(None, None, "model"))]:
        plan = plan_of(convolve, ((1, 2, 8), x), ((2, 2, 2), w), out=P())
        assert not any(failure.is_certain for failure in prove(plan.partitioned))


def test_a_narrowed_sum_is_not_proved():
    assert spmdsim.verify(with_fault(mlp(2**16), "narrowed type", "all_reduce")).verdict == "unknown"


@pytest.mark.parametrize("dump", sorted(CHECKS.glob("*.hlo")), ids=lambda path: path.stem)
def test_no_faulty_dump_is_proved(dump, capsys):
    program = CHECKS / f"{dump.stem.partition('_')[0]}.mlir"
    assert main(["verify", str(program), "--partitioned", str(dump), "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["verdict"] in ("refuted", "unknown")
    assert report["findings"][0]["op"]["line"]


def test_xlas_partition_is_proved_against_its_partitioners_input(capsys):
    assert main(["verify", str(CHECKS / "xent.mlir"), "--partitioner", "xla"]) == 0
    assert capsys.readouterr().out.startswith("PROVED")


def test_one_partition_is_chosen(capsys):
    assert main(["verify", str(CHECKS / "xent.mlir"), "--partitioner", "xla", "--partitioned", "x.hlo"]) == 2
    assert "one partition is proved at a time" in capsys.readouterr().err


def test_a_scenario_that_does_not_run_can_be_proved(tmp_path, capsys):
    (tmp_path / "xent.mlir").write_text((CHECKS / "xent.mlir").read_text())
    (tmp_path / "large.yaml").write_text("version: 1\nprogram: xent.mlir\nrun: false\nverify: true\n")
    assert main(["run", str(tmp_path / "large.yaml")]) == 0
    assert "proved for every input" in capsys.readouterr().out


def test_relate_says_what_a_collective_moves_without_the_records():
    program = mlp(64).partitioned
    ((op, (movement,)),) = relate(replace(program, bound={}, causes={}, reshards={})).items()
    cause = program.causes[op]
    assert movement == (cause.value, cause.before, cause.after)
