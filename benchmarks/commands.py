"""Time whole processes on one saved train step, and print a Markdown table.

The compilers' rows need the environment that `make test-compilers` sets up.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).parents[1]
COMPILERS = ROOT / ".venv-compilers/bin/python"
OFFLINE = ["unshare", "-n", *["-r"] * bool(os.getuid())]
"""libtpu is to reach no network."""

SAVE = """import sys, jax
from workloads.production import CASES
open(sys.argv[1], "w").write(CASES["llama8b_fsdp_tp"].lower(jax.devices()).as_text(debug_info=True))"""
PARSE = """import sys, jax
from jax.interpreters.mlir import ir, make_ir_context
ir.Module.parse(open(sys.argv[1]).read(), make_ir_context())"""
PLAN_TWICE = """import sys, bench
seconds = bench.time_what_ifs(sys.argv[1])
print(seconds["first written out"], seconds["every layer written out"])"""


def output_of(*command: object, **environment: str) -> str:
    paths = os.pathsep.join(str(ROOT / folder) for folder in ("", "tests", "benchmarks"))
    environment |= {"PYTHONPATH": paths, "JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}
    environment["PYTHONDONTWRITEBYTECODE"] = ""  # pip has compiled jax, and would have compiled us
    return subprocess.check_output(list(map(str, command)), env=os.environ | environment, text=True)


def seconds(*command: object) -> float:
    with tempfile.TemporaryDirectory() as empty_cache:
        start = time.perf_counter()
        output_of(*command, XDG_CACHE_HOME=empty_cache)
        return time.perf_counter() - start


def medians(samples: Iterable[Iterable[float]]) -> list[float]:
    return [statistics.median(column) for column in zip(*samples)]


def print_rows(module: Path, repeats: int, chips: list[str]) -> None:
    def row(title: str, ours: float, baseline: float) -> None:
        print(f"| {title} | {ours:.2f} s | {baseline:.2f} s | {ours / baseline:.2f} |", flush=True)

    print(f"| {module.name} | spmdsim | Baseline | Ratio |\n|---|---|---|---|")
    plan = ("-m", "spmdsim", "plan", module)
    seconds(sys.executable, *plan)  # which writes our bytecode
    # The two take turns, since a shared host's speed drifts.
    ours, parsing = medians(
        (seconds(sys.executable, *plan), seconds(sys.executable, "-c", PARSE, module)) for _ in range(repeats)
    )
    row("`plan`, against importing jax and parsing", ours, parsing)
    first, again = medians(
        map(float, output_of(sys.executable, "-c", PLAN_TWICE, module).split()) for _ in range(repeats)
    )
    row("Planning again with one annotation changed, against first", again, first)
    for chip in chips:
        compiling = seconds(*OFFLINE, COMPILERS, *plan, "--compile-for", chip, "--budget", 0)
        row(f"`plan`, against `plan --compile-for {chip}`", ours, compiling)


def installed_chips() -> list[str]:
    packages = {"h100": "jax_cuda12_pjrt", "tpu-v5p": "libtpu"}
    return [chip for chip, name in packages.items() if any(COMPILERS.parents[1].glob(f"lib/*/*/{name}-*"))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module", nargs="?", type=Path, help="by default, our Llama 8B step on 64 devices")
    parser.add_argument("--repeat", type=int, default=9, help="processes per figure; the median counts")
    parser.add_argument("--no-compilers", action="store_true")
    arguments = parser.parse_args()
    chips = [] if arguments.no_compilers else installed_chips()
    with tempfile.TemporaryDirectory() as folder:
        module = arguments.module or Path(folder, "llama8b_fsdp_tp.mlir")
        if not arguments.module:
            output_of(
                sys.executable, "-c", SAVE, module, XLA_FLAGS="--xla_force_host_platform_device_count=64"
            )
        print_rows(module, arguments.repeat, chips)


if __name__ == "__main__":
    main()
