"""What a page holds, and what Python hands out. No browser is needed."""

import json
import pickle
import subprocess
import sys
from html import unescape
from pathlib import Path

import pytest

import spmdsim
from page.models import data_of, line_of, train_step
from spmdsim.analysis.outline import Outline
from spmdsim.analysis.shardings.explain import Explainer
from spmdsim.analysis.shardings.provenance import Provenance
from spmdsim.analysis.shardings.survey import Survey
from spmdsim.propagation import TracedPropagation, propagate_module
from spmdsim.source.lookup import tensor_values

SCENARIOS = Path(__file__).parents[2] / "scenarios"
MLP = SCENARIOS / "megatron_mlp.yaml"


@pytest.fixture(scope="module")
def answer():
    return spmdsim.describe(train_step(), "h100")


@pytest.fixture(scope="module")
def side(answer):
    return data_of(answer.to_html())["sides"][0]


def test_the_page_adds_up_to_the_report(answer, side):
    members = [member for row in side["collectives"] for member in row["members"]]
    assert sum(size for *_, size in members) == answer["traffic_bytes"] > 0
    stays, peak = side["memory"]["stays"], side["memory"]["peak"]
    alive = zip(stays["first"], stays["length"], stays["bytes"])
    assert (
        sum(size for first, length, size in alive if first <= peak <= first + length) == answer["peak_bytes"]
    )
    assert side["timeline"]["regions"][0]["nanoseconds"] == round(answer["estimate"]["seconds"] * 1e9)


def test_every_collective_lies_on_an_edge(side):
    sources = side["values"]["sources"]
    edges = [(moved, user) for row in side["collectives"] for moved, user, *_ in row["members"]]
    assert edges and all(user - moved in sources[user] for moved, user in edges)


def test_a_plan_made_layer_by_layer_is_explained_as_a_whole():
    plan = spmdsim.partition(train_step(24))
    assert not isinstance(plan.partitioned.propagation, TracedPropagation)
    side = data_of(spmdsim.describe(plan).to_html())["sides"][0]
    for sharding, roots in zip(side["values"]["sharding"], side["why"]["roots"], strict=True):
        dims = side["shardings"][sharding]["dims"] if sharding >= 0 else []
        axes = [(dim, axis) for dim, split in enumerate(dims) for axis in split["axes"]]
        assert [(dim, side["strings"][axis]) for dim, axis, _ in roots] == axes


def test_folds_hold_each_value_once_and_stay_small():
    module = spmdsim.partition(train_step()).annotated
    outline = Outline(module)
    held = [value for fold in outline.root.walk() for value in fold.values]
    assert sorted(map(id, held)) == sorted(map(id, tensor_values(module) + module.results))
    assert all(fold.size for fold in outline.root.walk())
    phases = {fold.label: fold for fold in outline.root.children.values()}
    for phase in ("forward", "backward"):
        assert [fold.repeats for fold in phases[phase].walk() if fold.kind == "layers"] == [8]

    lines = [
        f"v{index + 1} = f32[2] {('sine', 'negate')[index.bit_count() % 2]}(v{index})"
        for index in range(2000)
    ]
    flat = Outline(
        spmdsim.load("\n".join(["HloModule m", "ENTRY e {", "v0 = f32[2] parameter(0)", *lines, "}"])).source
    )
    assert max(len(fold.values) + len(fold.children) for fold in flat.root.walk()) <= 64


@pytest.mark.parametrize("name", ["gpt_train_step", "mixture_of_experts", "shard_map", "halo_convolution"])
def test_a_survey_finds_the_reasons_that_explain_does(name):
    from spmdsim.cli.options import open_program

    source = open_program(SCENARIOS / f"{name}.yaml", None, ()).source
    provenance = Provenance(propagate_module(source, as_compiled=True))

    def reasons(explainer):
        found = map(explainer.explain, tensor_values(provenance.propagation.module))
        return [({lost.dim for lost in one.lost_axes}, [dim[:2] for dim in one.unsharded]) for one in found]

    assert reasons(Survey(provenance)) == reasons(Explainer(provenance))


def test_the_source_goes_in_only_around_the_ops_and_only_if_wanted(answer, side):
    (file,) = (file for file in side["files"] if file["title"] == "models.py")
    texts = {number: "".join(text for text, _ in pieces) for number, pieces in file["text"]}
    assert texts[line_of("jnp.tanh")] == '    hidden = jnp.tanh(x @ weights["up"])'
    assert line_of("import gzip") not in texts
    assert str(Path(__file__).parent) not in json.dumps(side)
    assert "jnp" not in json.dumps(data_of(answer.to_html(source=False)))


def test_a_module_cannot_bring_another_kind_of_file_into_the_page(cli, tmp_path):
    (secret := tmp_path / "key.pem").write_text("a secret\n" * 100)
    text = train_step(1).to_stablehlo().replace(str(Path(__file__).with_name("models.py")), str(secret))
    (tmp_path / "m.mlir").write_text(text)
    assert cli("plan", tmp_path / "m.mlir", "--html", tmp_path / "p.html").status == 0
    files = data_of((tmp_path / "p.html").read_text())["sides"][0]["files"]
    assert {"title": "key.pem", "text": []} in files


@pytest.mark.parametrize(
    "command", [["plan"], ["trace"], ["run"], ["search", "--hardware", "h100"], ["diff", "--mesh", "data=4"]]
)
def test_a_bad_path_is_refused(cli, tmp_path, command):
    (scenario := tmp_path / "s.yaml").write_text(MLP.read_text())
    for flags, cause in [
        (["--html", scenario], "would overwrite an input"),
        (["--html", tmp_path / "none/p.html"], "there is no folder"),
        (["--no-source"], "no page is asked for"),
    ]:
        outcome = cli(*command, scenario, *flags)
        assert outcome.status == 2 and cause in outcome.err
    assert scenario.read_text() == MLP.read_text()


def test_the_page_has_the_suggestions(cli, tmp_path):
    outcome = cli(
        "plan", MLP, "--set", "w_up=P('model')", "--suggest", "--json", "--html", tmp_path / "p.html"
    )
    (shown,) = data_of((tmp_path / "p.html").read_text())["sections"]
    sets = json.loads(outcome.out)["suggestions"]["sets"]
    assert sets and all(own in shown["notes"][0] for own in sets)


def test_answers_equal_the_json_of_the_commands(cli, tmp_path):
    first, second = tmp_path / "a.mlir", tmp_path / "b.mlir"
    first.write_text(train_step(1).to_stablehlo())
    second.write_text(train_step(1, up=("data",)).to_stablehlo())
    for found, command in [
        (spmdsim.describe(first, "tpu-v5e"), ["plan", first, "--hardware", "tpu-v5e"]),
        (
            spmdsim.describe(first, partitioner="xla", budget=0),
            ["plan", first, "--partitioner=xla", "--budget=0"],
        ),
        (spmdsim.explain(first, "hidden"), ["explain", first, "hidden"]),
        (spmdsim.diff(first, second, "h100"), ["diff", first, second, "--hardware", "h100"]),
    ]:
        assert found == json.loads(cli(*command, "--json").out) == pickle.loads(pickle.dumps(found))
        assert data_of(unescape(found._repr_html_()))["kind"] == command[0]


def test_a_sharding_draws_its_tiles_without_jax():
    script = """if True:
        import sys, spmdsim
        sharding = spmdsim.parse_sharding("P('<i>', 'b')", {"<i>": 2, "b": 2, "c": 2})
        print(sharding._repr_html_(), "jax" in sys.modules)
    """
    drawn = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert drawn.count("<td") == 4 and ">6,7</td>" in drawn
    assert "&lt;i&gt;" in drawn and "<i>" not in drawn and drawn.endswith("False\n")


def test_the_page_carries_the_licences_of_its_libraries(answer):
    manifest = json.loads((SCENARIOS.parent / "frontend/package.json").read_text())
    page = answer.to_html()
    assert all(f"{name} {version}\n" in page for name, version in manifest["dependencies"].items())
