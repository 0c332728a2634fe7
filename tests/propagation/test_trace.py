import io
import json
import signal

import jax.numpy as jnp
import pytest
from propagation.mlp_model import mlp, text_of
from propagation.snippets import expand

import spmdsim
from spmdsim.analysis.shardings.trace import trace_module
from spmdsim.propagation.rule import RULES
from spmdsim.report.terminal import make_console
from spmdsim.report.trace import print_trace
from spmdsim.support.child import call_in_child
from spmdsim.xla import shardy


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("trace") / "mlp.mlir"
    path.write_text(text_of(mlp))
    return path


def steps_of(cli, *arguments):
    return json.loads(cli("trace", *arguments, "--json").out)["steps"]


def test_a_step_has_its_op_rule_direction_before_and_after(cli, model):
    out = cli("trace", model).out
    assert "→ einsum  mlp_model.py:10  ijl,lk->ijk" in out
    assert "hidden  P() → P('data', None, 'model')  from x and w_up" in out
    assert "! at the einsum at mlp_model.py:12, 'data' from w_down lost dim 2 of out" in out
    assert "\x1b" not in out


def test_the_steps_add_up_to_the_result(cli, model):
    last = {c["value"]["name"]: c["after"] for step in steps_of(cli, model) for c in step["changes"]}
    for name, after in last.items():
        assert json.loads(cli("explain", model, name, "--json").out)["values"][0]["sharding"] == after
    assert len(last) > 5


def test_filters(cli, model):
    def kinds(*options):
        return [step["op"] and step["op"]["kind"] for step in steps_of(cli, model, *options)]

    assert kinds("--line", "mlp_model.py:10") == ["dot_general"]
    assert "add" in kinds("--axis", "data")
    assert "add" not in kinds("--axis", "model")
    assert kinds("--value", "active")[:2] == ["dot_general", "multiply"]
    assert kinds("--axis", "model", "--line", "mlp_model.py:13") == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--axis", "modle"], "Did you mean 'model'?"),
        (["--line", "mlp_model.py"], "is not a source line"),
        (["--against", "shardy", "--ir"], "cannot apply"),
    ],
)
def test_bad_options(cli, model, options, message):
    outcome = cli("trace", model, *options)
    assert (outcome.status, message in outcome.err) == (2, True)


def test_the_ir_is_printed_after_each_pass(cli, model):
    passes = json.loads(cli("trace", model, "--ir", "--json").out)["passes"]
    assert list(passes) == ["import", "split constants", "apply constraints", "propagate", "export"]
    assert ["'model', ?" in text for text in passes.values()] == [False, False, False, True, False]
    assert "IR after export" in cli("trace", model, "--ir").out


def test_a_terminal_gets_a_colour_for_each_axis_and_no_line_over_its_width(model):
    console = make_console(
        file=io.StringIO(), force_terminal=True, color_system="standard", width=80, record=True
    )
    print_trace(console, trace_module(spmdsim.load(model).source), everything=False)
    assert "\x1b[36m'data'" in console.file.getvalue()
    assert "\x1b[35m'model'" in console.file.getvalue()
    assert max(map(len, console.export_text().splitlines())) <= 80


def test_a_long_trace_gives_way_to_an_overview(cli, tmp_path):
    ops = "".join(f"%v{n + 1} = stablehlo.negate %v{n} : <8>\n" for n in range(300))
    path = tmp_path / "long.mlir"
    path.write_text(expand(f"func.func @main(%v0: <8> @[{{a}}]) -> <8> {{\n{ops}return %v300 : <8> }}"))
    out = cli("trace", path).out
    assert len(out.splitlines()) < 40
    assert "300  v0 = P('a')" in out
    assert cli("trace", path, "--all").out.count("→ negate") == 300


def test_an_overview_has_one_row_for_the_same_annotation_in_every_layer(cli, tmp_path):
    params = "".join(f"%w{n}: <8> @[{{{'ab'[n == 0]}}}],\n" for n in range(120))
    ops = "".join(f"%v{n} = stablehlo.negate %w{n} : <8>\n" for n in range(120))
    returned = f"return {', '.join(f'%v{n}' for n in range(120))} : {', '.join(['<8>'] * 120)}"
    signature = f"({params[:-2]}) -> ({', '.join(['<8>'] * 120)})"
    (tmp_path / "wide.mlir").write_text(expand(f"func.func @main{signature} {{\n{ops}{returned} }}"))
    out = cli("trace", tmp_path / "wide.mlir").out
    assert "119  w* = P('a'), on 119 x f32[8]" in out and "1  w0 = P('b')" in out


def test_shardy_agrees_and_the_ops_that_it_cannot_see_are_named(cli, tmp_path):
    path = tmp_path / "chlo.mlir"
    path.write_text(text_of(lambda *arguments: jnp.arctanh(mlp(*arguments))))
    outcome = cli("trace", path, "--against", "shardy")
    assert outcome.status == 0
    assert "agrees on all" in outcome.out
    assert "no rule for atanh (1 op)" in outcome.out


def test_a_disagreement_is_listed_and_fails(cli, model, monkeypatch):
    monkeypatch.setitem(RULES, "multiply", lambda op: None)
    outcome = cli("trace", model, "--against", "shardy", "--json")
    (first, *_) = (
        one for one in json.loads(outcome.out)["differences"] if one["name"].startswith("broadcast")
    )
    assert outcome.status == 1
    assert first["line"] == "mlp_model.py:11"
    assert first["shardy"] == "P('data', None, 'model')"


def test_a_crash_of_shardy_is_reported(cli, model, monkeypatch):
    monkeypatch.setattr(
        shardy, "call_in_child", lambda *_: call_in_child(signal.raise_signal, signal.SIGKILL)
    )
    outcome = cli("trace", model, "--against", "shardy")
    assert (outcome.status, "it crashed (Killed" in outcome.err) == (2, True)
