import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "tests/data/samples"
LINEAR = SAMPLES / "gspmd_v1.mlir"


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def test_the_report_has_the_verdict_the_device_the_results_and_the_collectives(cli):
    status, out, _ = cli("run", ROOT / "scenarios/megatron_mlp.yaml")
    assert status == 0 and out.startswith("PASS")
    assert all(
        part in out for part in ("unsharded, on ", "P('data')", "all-reduce  model", "megatron_mlp.yaml:13")
    )
    assert not any(line.endswith(" ") or "\x1b" in line for line in out.splitlines())


@pytest.mark.parametrize("keys", [("x", "w", "b"), ("arr_0", "arr_1", "arr_2")])
def test_inputs_and_outputs(cli, tmp_path, keys):
    np.savez(tmp_path / "in.npz", **dict(zip(keys, (ones(8, 16), ones(16, 12), ones(12)))))
    assert cli("run", LINEAR, "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out").status == 0
    np.testing.assert_array_equal(np.load(tmp_path / "out")["result"], np.full((8, 12), 17))


def test_bfloat16_comes_as_raw_bytes_or_as_exact_float32(cli, tmp_path):
    scenario, saved = ROOT / "scenarios/sequence_parallel.yaml", tmp_path / "in.npz"
    for x, status in (
        (ones(2, 16, 32, dtype=ml_dtypes.bfloat16), 0),
        (ones(2, 16, 32), 0),
        (ones(2, 16, 32) / 3, 2),
    ):
        np.savez(saved, x=x)
        outcome = cli("run", scenario, "--inputs", saved)
        assert outcome.status == status
        assert "lacks w_up, w_down" in outcome.out or "the program takes bf16" in outcome.err


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": ones(8, 15)}, "x is float32[8, 15], but the program takes f32[8,16]"),
        ({"x": ones(8, 16, dtype=np.float64)}, "dtype float32"),
        ({"ww": ones(16, 12)}, "Did you mean 'w'"),
        ({"x": np.array([{}], object)}, "plain arrays"),
    ],
)
def test_bad_inputs_are_refused(cli, tmp_path, arrays, message):
    np.savez(tmp_path / "in.npz", **arrays)
    status, _, err = cli("run", LINEAR, "--inputs", tmp_path / "in.npz")
    assert status == 2 and "in.npz" in err and message in err


def test_the_seed_changes_the_inputs(cli, tmp_path):
    for seed in (1, 2):
        cli("run", LINEAR, "--seed", seed, "--outputs", tmp_path / f"{seed}.npz")
    assert (tmp_path / "1.npz").read_bytes() != (tmp_path / "2.npz").read_bytes()


@pytest.mark.parametrize("flag", ["--outputs", "--logs", "--record", "--reproducer"])
def test_an_input_is_never_overwritten(cli, tmp_path, flag):
    program = tmp_path / "m.mlir"
    program.write_bytes(LINEAR.read_bytes())
    (tmp_path / "link").symlink_to(program)
    status, _, err = cli("run", program, flag, tmp_path / "link")
    assert status == 2 and "would overwrite an input" in err
    assert program.read_bytes() == LINEAR.read_bytes()


@pytest.mark.parametrize("path", sorted((SAMPLES / "bad").iterdir()), ids=lambda path: path.name)
def test_bad_programs_exit_2_with_a_place_and_a_remedy(cli, path):
    status, out, err = cli("run", path)
    assert (status, out) == (2, "")
    assert path.name in err and len(err.splitlines()) >= 2


def test_an_absent_platform_is_an_error(cli):
    import jax

    absent = "gpu" if jax.default_backend() == "tpu" else "tpu"
    status, _, err = cli("run", LINEAR, "--platform", absent)
    assert status == 2 and absent in err


def test_the_jax_backend_gives_the_same_verdict(cli):
    (run,) = json.loads(cli("run", LINEAR, "--backend", "jax", "--platform", "cpu", "--json").out)["runs"]
    assert (run["backend"], run["results"][0]["verdict"]) == ("jax", "right")


def test_a_recorded_scenario_passes_until_the_plan_changes(cli, tmp_path):
    source = ROOT / "scenarios/fsdp.yaml"
    pinned = tmp_path / "pinned.yaml"
    assert cli("run", source, "--mesh", "data=4", "--record", pinned).status == 0
    assert "mesh: {data: 4}" in pinned.read_text() and "&batch" in pinned.read_text()
    assert cli("run", pinned).status == 0
    status, out, _ = cli("run", pinned, "--set", "params.up=P()")
    assert status == 1
    assert "sharding of params.up: expected P('data'), got P()" in out
    assert "all-gather over data: expected 2, got 1" in out


def test_a_module_is_recorded_with_its_overrides(cli, tmp_path):
    pinned = tmp_path / "pinned.yaml"
    cli("run", LINEAR, "--set", "w=P('axis_1', None)", "--seed", 4, "--record", pinned)
    (run,) = json.loads(cli("run", pinned, "--json").out)["runs"]
    assert run["ok"] and run["seed"] == 4 and run["bytes"] > 0
    assert f"bytes: {run['bytes']}" in pinned.read_text()


def test_a_recording_replays_on_the_given_inputs(cli, tmp_path):
    (tmp_path / "s.yaml").write_text(
        "version: 1\nmesh: {i: 2}\ninputs:\n  x: &same {shape: [4], value: 2, sharding: [i]}\n  y: *same\n"
        "  z:\n    shape: [4]  # four\n    range: [0, 1]\n"
        "steps:\n  s: {op: multiply, args: [x, y]}\n  t: {op: add, args: [s, z]}\n"
    )
    np.savez(tmp_path / "in.npz", x=5 * ones(4), z=ones(4, dtype=">f4"))
    pinned = tmp_path / "pinned.yaml"
    assert cli("run", tmp_path / "s.yaml", "--inputs", tmp_path / "in.npz", "--record", pinned).status == 0
    assert cli("run", pinned, "--outputs", tmp_path / "out.npz").status == 0
    assert np.load(tmp_path / "out.npz")["t"].tolist() == [11] * 4
    assert "# four" in pinned.read_text()


def test_a_recording_says_when_it_cannot_keep_the_inputs(cli, tmp_path):
    np.savez(tmp_path / "in.npz", ones(8, 16))
    pinned = tmp_path / "pinned.yaml"
    assert (
        "pass --inputs again" in cli("run", LINEAR, "--inputs", tmp_path / "in.npz", "--record", pinned).out
    )
    assert cli("run", pinned).status == 0


def test_a_scenario_that_only_plans_records_no_inputs(cli, tmp_path):
    source, pinned = tmp_path / "s.yaml", tmp_path / "pinned.yaml"
    source.write_text(
        "version: 1\nrun: false\nmesh: {i: 2}\ninputs: {x: {shape: [4]}}\nsteps: {y: {op: abs, args: [x]}}\n"
    )
    np.savez(tmp_path / "in.npz", x=ones(3))
    assert cli("run", source, "--inputs", tmp_path / "in.npz", "--record", pinned).status == 0
    assert cli("run", pinned).status == 0


def test_init_writes_a_scenario_that_passes_and_never_overwrites(cli, tmp_path):
    path = tmp_path / "first.yaml"
    assert cli("init", path).status == cli("run", path).status == 0
    path.write_text("mine")
    assert cli("init", path).status == 2 and path.read_text() == "mine"


def test_the_schema_in_the_docs_is_current(cli):
    documented = json.loads((ROOT / "docs/scenario.schema.json").read_text())
    assert json.loads(cli("init", "--schema").out) == documented
