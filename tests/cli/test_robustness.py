"""Streams that fail, names that are not plain, and limits."""

import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

import spmdsim
from spmdsim.checking.checker import Options, check_plan
from spmdsim.checking.footprint import of_check, of_float64
from spmdsim.checking.precise import WideProgram
from spmdsim.cli import main

SAMPLES = Path(__file__).parents[1] / "data" / "samples" / "formats"
PASSING = SAMPLES / "headerless.hlo"

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full or ulimit -v")


def in_a_shell(line, *arguments, **options):
    """`{}` in the line is the command."""
    words = ["sh", "-c", line.format('"$@"'), "sh", sys.executable, "-m", "spmdsim", *arguments]
    return subprocess.run(words, stderr=subprocess.PIPE, text=True, **options)


@on_linux
@pytest.mark.parametrize(("redirection", "reason"), [(">/dev/full", "No space left"), (">&-", "closed")])
def test_a_report_that_cannot_be_written_exits_2(redirection, reason):
    outcome = in_a_shell(f"{{}} {redirection}", "init", "-")
    assert outcome.returncode == 2 and reason in outcome.stderr and len(outcome.stderr.splitlines()) == 2


@on_linux
@pytest.mark.parametrize("flag", ["--outputs", "--logs", "--record"])
@pytest.mark.parametrize(
    ("path", "reason"), [("/dev/full", "No space left"), ("x" * 300, "too long"), (".", "directory")]
)
def test_a_file_that_cannot_be_written_exits_2(cli, monkeypatch, tmp_path, flag, path, reason):
    monkeypatch.chdir(tmp_path)
    status, _, err = cli("run", PASSING, flag, path)
    assert status == 2 and reason in err and not os.listdir()


@pytest.mark.parametrize("options", [(), ("--json",)])
@pytest.mark.parametrize(("collectives", "status"), [("{}", 0), ("{all-reduce: 1}", 1)])
def test_a_closed_pipe_leaves_the_status_as_it_is(
    monkeypatch, capsys, tmp_path, collectives, status, options
):
    (path := tmp_path / "s.yaml").write_text(
        f"version: 1\nprogram: {PASSING}\nexpect: {{collectives: {collectives}}}"
    )
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main(["run", str(path), *options]) == status
    assert not capsys.readouterr().err


def test_a_run_that_passes_prints_nothing_to_standard_error():
    outcome = in_a_shell("unset TF_CPP_MIN_LOG_LEVEL; {} >/dev/null", "run", PASSING)
    assert (outcome.returncode, outcome.stderr) == (0, "")


def test_an_unforeseen_failure_is_one_message(monkeypatch, capsys):
    monkeypatch.setattr("spmdsim.scenario.replay.partition", lambda program: 1 / 0)
    monkeypatch.setattr(sys, "argv", ["spmdsim", "run", str(PASSING)])
    assert main() == 2
    assert "ZeroDivisionError" in (err := capsys.readouterr().err) and "Traceback" not in err


NAMED = r"""module @"m\0APASS" attributes {mhlo.num_partitions = 2 : i32} {
  sdy.mesh @m = <["a\1B[2J\0APASS"=2]>
  func.func @main(%x: tensor<4xf32> {sdy.sharding = #sdy.sharding<@m, [{"a\1B[2J\0APASS"}]>}
      loc("x\1B[2J\0APASS"))
      -> (tensor<4xf32> {jax.result_info = "y\1B[2J\0APASS", sdy.sharding = #sdy.sharding<@m, [{}]>}) {
    %0 = stablehlo.abs %x : tensor<4xf32> loc("s\1B[2J\0APASS"("f\1B[2J\0APASS.py":1:1))
    return %0 : tensor<4xf32>
  }
}"""


@pytest.mark.parametrize("command", [("run", "-v"), ("plan", "--all"), ("trace",), ("verify",)])
def test_control_characters_print_as_text(cli, tmp_path, command):
    (module := tmp_path / "m\x1b[2J\nPASS.mlir").write_text(NAMED)
    for path in (SAMPLES / "control_characters.yaml", module):
        status, out, err = cli(*command, path)
        assert status == 0 and "\x1b" not in out + err
        assert not [line for line in out.splitlines()[1:] if line.lstrip().startswith("PASS")]
        assert command[0] in ("trace", "verify") or r"\nPASS" in out


AXES = [
    "tensor parallel",
    " a ",
    "a,b",
    "a, b",
    "it's",
    'a"b',
    "a\\b",
    "None",
    "null",
    "1",
    "a:b",
    "a=b",
    "modèle",
    "a\nb",
]


@pytest.mark.parametrize("axis", [*AXES, "UNCONSTRAINED_x", "#a", "a:(1)2", "irregular"])
def test_any_axis_name_survives_a_recording(cli, tmp_path, axis):
    text = (
        (SAMPLES / "spaced_axis.yaml")
        .read_text()
        .replace('"', "")
        .replace("tensor parallel", json.dumps(axis))
    )
    (source := tmp_path / "s.yaml").write_text(text)
    assert cli("run", source, "--record", recorded := tmp_path / "r.yaml").status == 0
    assert "all-reduce" in recorded.read_text()
    assert cli("run", recorded).status == 0


def test_a_constant_trip_count_past_the_limit_is_refused_before_the_loop_starts(cli):
    status, _, err = cli("run", SAMPLES / "long_loop.yaml")
    assert status == 2 and "long_loop.py:3" in err and "would run 2,000,000 times" in err


@on_linux
def test_a_check_that_the_address_space_cannot_hold_is_refused_beforehand():
    outcome = in_a_shell("ulimit -v 4800000; unset XLA_FLAGS; {}", "run", SAMPLES / "big_result.hlo")
    assert outcome.returncode == 2 and "would take about" in outcome.stderr


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_the_estimate_covers_a_whole_check(dtype):
    text = (SAMPLES / "big_result.hlo").read_text().replace("65536", "1024").replace("f32", dtype)
    plan = spmdsim.partition(spmdsim.load(text))
    most = of_float64(WideProgram(plan.partitioned).program).peak_bytes
    least = of_check(plan.partitioned, simulated=True).peak_bytes
    for limit in (most, least):
        plan = spmdsim.partition(spmdsim.load(text, limits=spmdsim.Limits(memory_bytes=limit)))
        tracemalloc.start()
        report = check_plan(plan, Options())
        measured = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert report.ok and limit / 2 < measured < limit
        assert any(own.kind == "float64" for own in report.untested) == (limit == least)
    with pytest.raises(spmdsim.LimitError, match="running and checking"):
        check_plan(
            spmdsim.partition(spmdsim.load(text, limits=spmdsim.Limits(memory_bytes=least - 1))), Options()
        )


@pytest.mark.parametrize("number", ["nan", "-1", "much"])
@pytest.mark.parametrize("command", ["run --tolerance", "plan --budget", "plan --compile-seconds"])
def test_an_amount_must_be_a_number_and_not_negative(cli, command, number):
    name, option = command.split()
    outcome = cli(name, "unread.mlir", option, number)
    assert outcome.status == 2 and f"Invalid value for '{option}'" in outcome.err
