import os
import shutil
import subprocess
import sys
from pathlib import Path

import grimp
import networkx as nx
import pytest
from workloads import models

ROOT = Path(__file__).parents[1]
PACKAGES = ("spmdsim", "partitioners")


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count too."""
    found = grimp.build_graph(*PACKAGES, exclude_type_checking_imports=True, cache_dir=None)
    imports = nx.DiGraph(
        {module: found.find_modules_directly_imported_by(module) for module in found.modules}
    )
    assert imports.has_edge("spmdsim.cli.run", "spmdsim.scenario.replay")
    assert [circle for circle in nx.strongly_connected_components(imports) if len(circle) > 1] == []


def test_only_public_modules_stand_outside_a_package():
    assert {path.stem for path in (ROOT / "spmdsim").glob("*.py")} == {"__init__", "__main__", "limits"}


def test_the_linter_refuses_a_sharding_in_the_runtime(tmp_path):
    for package in PACKAGES:
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "spmdsim/runtime/planted.py").write_text("from spmdsim.sharding import Mesh\n")
    linter = "import sys; from importlinter.cli import lint_imports; sys.exit(lint_imports(no_cache=True))"
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "COLUMNS": "200"}
    outcome = subprocess.run(
        [sys.executable, "-c", linter], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert outcome.returncode == 1
    assert "The runtime never sees a sharding BROKEN" in outcome.stdout
    assert "spmdsim.runtime.planted -> spmdsim.sharding" in outcome.stdout


@pytest.mark.parametrize("name", ["int4_gather.hlo", "fsdp_embedding.mlir"])
def test_a_saved_module_is_planned_without_jax(name):
    module = Path(__file__).parent / "data/samples/programs" / name
    script = "import sys; from spmdsim.cli import main; sys.exit(main(sys.argv[1:]) or 'jax' in sys.modules)"
    command = [sys.executable, "-c", script, "plan", module, "--hardware", "h100"]
    assert subprocess.run(command, capture_output=True).returncode == 0


def imported_by(script: str, *arguments: object) -> set[str]:
    script = f"import sys; {script}; print(*sys.modules, file=sys.stderr)"
    outcome = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stderr
    return set(outcome.stderr.split())


@pytest.mark.parametrize("name", ["int4_gather.hlo", "fsdp_embedding.mlir"])
def test_a_plain_plan_imports_only_what_it_needs(name):
    module = Path(__file__).parent / "data/samples/programs" / name
    found = imported_by("from spmdsim.cli import main; assert main() == 0", "plan", module)
    ours = {f"spmdsim.{part}" for part in ("checking", "cli.run", "reference", "relation", "search", "xla")}
    ours |= {"spmdsim.runtime", *["spmdsim.formats.hlo"] * name.endswith(".mlir")}
    assert "spmdsim.report.plan" in found
    assert not found & {"bs4", "jax", "pydantic", "pygments", "ruamel.yaml", "scipy", *ours}


def test_a_bf16_model_is_planned_without_ml_dtypes(tmp_path):
    (module := tmp_path / "llama.mlir").write_text(models.llama_block_bf16().as_text())
    assert "dense<1.000000e+00> : tensor<bf16>" in module.read_text()
    script = "from spmdsim.cli import main; assert main() == 0"
    assert "ml_dtypes" not in imported_by(script, "plan", module, "--hardware", "h100")


def test_the_parser_gets_its_file_before_numpy_is_imported():
    assert not imported_by("import spmdsim.cli.app, spmdsim.cli.plan") & {"jaxlib", "networkx", "numpy"}


def test_the_parser_reads_ahead_without_the_ir():
    module = Path(__file__).parent / "data/samples/programs/fsdp_embedding.mlir"
    script = "from spmdsim.formats.read_ahead import Path, _read; assert _read(Path(sys.argv[1])).bytecode"
    assert not imported_by(script, module) & {"ml_dtypes", "networkx", "spmdsim.ir"}
