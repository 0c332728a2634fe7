"""Time spmdsim beside stock JAX on an unrolled GPT train step, and print a Markdown table.

Each measurement is a fresh process, since JAX fixes its device count and caches what it compiles.
"""

import argparse
import json
import math
import os
import re
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

Sizes = tuple[int, int, int]

TOY = (128, 64, 16)  # width, batch, sequence
WIDE = (256, 256, 16)  # the least that divides among 256 x 256 devices
GPT3 = (12288, 1024, 2048)


class Case(NamedTuple):
    engine: str
    """xla compiles and runs on host devices; spmdsim partitions and simulates; plan only partitions.

    replan goes on to what-ifs.
    """
    layers: int
    mesh: tuple[int, int]
    sizes: Sizes = TOY


class Row(NamedTuple):
    title: str
    ours: tuple[Case, str]
    baseline: tuple[Case, str]


def _against_xla(title: str, figure: str, layers: int, mesh: tuple[int, int], sizes: Sizes = TOY) -> Row:
    """Stock JAX runs on 256 host devices at most."""
    most = min(mesh[0], 16), min(mesh[1], 16)
    return Row(
        title, (Case("spmdsim", layers, mesh, sizes), figure), (Case("xla", layers, most, sizes), figure)
    )


def _planned(layers: int, mesh: tuple[int, int] = (64, 64), figure: str = "prepare") -> tuple[Case, str]:
    return Case("plan", layers, mesh, GPT3), figure


def _replanned(title: str, change: str, stage: str) -> Row:
    case = Case("replan", 96, (64, 64), GPT3)
    return Row(title, (case, f"{change} {stage}"), (case, f"first {stage}"))


ROWS = [
    _against_xla("First answer, 32 layers on 8 devices, against XLA", "answer", 32, (2, 4)),
    _against_xla("First answer, 4 layers on 256 devices, against XLA", "answer", 4, (16, 16)),
    _against_xla("Repeat run, 4 layers on 8 devices, against XLA", "repeat", 4, (2, 4)),
    _against_xla("Repeat run, 4 layers on 256 devices, against XLA", "repeat", 4, (16, 16)),
    _against_xla("First answer on 65,536 devices, against XLA on 256", "answer", 4, (256, 256), WIDE),
    _against_xla("Peak memory on 65,536 devices, against XLA on 256", "memory", 4, (256, 256), WIDE),
    Row(
        "Planning GPT-3 on 4,096 devices, against JAX's lowering", _planned(96), _planned(96, figure="lower")
    ),
    _replanned("A what-if on GPT-3 with its traffic, against the first plan", "every layer", "priced"),
    _replanned("The same what-if with every layer written out", "every layer", "written out"),
    _replanned("A what-if in one layer alone: the median of its weights", "median", "priced"),
    _replanned("A what-if in one layer alone: the slowest", "slowest", "priced"),
    Row("Planning 100 layers, against 10", _planned(100), _planned(10)),
    Row("Planning 4,096 devices, against 8", _planned(10), _planned(10, (2, 4))),
]


def time_what_ifs(source: Any, each_weight: bool = False) -> dict[str, float]:
    """The first plan, which loads the program, and what-ifs that replicate a weight.

    They are a large weight in every layer, and then perhaps `each_weight` of one layer from the middle.
    """
    from spmdsim import load
    from spmdsim.analysis.costs.traffic import traffic_bytes
    from spmdsim.api.overrides import WhatIf
    from spmdsim.api.plan import WhatIfs
    from spmdsim.sharding.specs import read_spec

    def priced(*replicated: str) -> tuple[Any, float]:
        start = time.perf_counter()
        variant = what_ifs.plan(WhatIf([(name, read_spec("P()")) for name in replicated]))
        traffic_bytes(variant.planned)
        return variant, time.perf_counter() - start

    start = time.perf_counter()
    what_ifs = WhatIfs(program := load(source))
    loading = time.perf_counter() - start
    weights = [own for own in program.source.main.params if re.match(r"\w+\['(params|model)'", own.name)]
    large = max(weights[len(weights) // 2 :], key=lambda weight: weight.type.size).name
    seconds, plans = {}, []
    for name, before, change in (
        ("first", loading, []),
        ("every layer", 0, [re.sub(r"\[\d+\]", "[*]", large)]),
    ):
        variant, planning = priced(*change)
        start = time.perf_counter()
        plans.append(variant.partitioned)
        seconds[f"{name} priced"] = before + planning
        seconds[f"{name} written out"] = before + planning + time.perf_counter() - start
    if each_weight:
        layer = large.rpartition("[")[0]
        each = [priced(weight.name)[1] for weight in weights if weight.name.startswith(layer)]
        seconds |= {"median priced": statistics.median(each), "slowest priced": max(each)}
    return seconds


def measure(case: Case) -> dict[str, float]:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    import jax
    from workloads import models

    import spmdsim

    seconds: dict[str, float] = {}

    def timed(name: str, action: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        result = action()
        seconds[name] = time.perf_counter() - start
        return result

    lowered = timed("lower", lambda: models.gpt_step(case.layers, tuple(case.mesh), *case.sizes))
    if case.engine == "xla":
        compiled = timed("prepare", lowered.compile)
    elif case.engine == "replan":
        seconds |= time_what_ifs(lowered, each_weight=True)
    else:
        plan = timed("prepare", lambda: spmdsim.partition(spmdsim.load(lowered)))
    if case.engine in ("xla", "spmdsim"):
        from spmdsim.checking.arrays import random_array  # here, so that "prepare" pays for its own imports
        from spmdsim.ir import TensorType
        from spmdsim.ir.types import dtype_name

        types = [TensorType(dtype_name(arg.dtype), arg.shape) for arg in jax.tree.leaves(lowered.args_info)]
        arrays = [random_array(type, 0, index) for index, type in enumerate(types)]
        if case.engine == "xla":
            placed = jax.device_put(lowered.in_tree.unflatten(arrays)[0], compiled.input_shardings[0])
        for name in ("first", "repeat"):
            timed(
                name,
                lambda: (
                    jax.block_until_ready(compiled(*placed)) if case.engine == "xla" else plan.run(*arrays)
                ),
            )
        seconds["answer"] = seconds["prepare"] + seconds["first"]
    kibibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1024 if sys.platform == "darwin" else 1)
    if case.engine == "spmdsim" and case.layers <= 4 and not (report := spmdsim.check(plan, *arrays)):
        sys.exit(repr(report))
    return {**seconds, "memory": kibibytes / 2**20}


@cache
def median_of(repeats: int, case: Case) -> dict[str, float]:
    hosts = math.prod(case.mesh) if case.engine == "xla" else 1
    environment = {
        **os.environ,
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={hosts}",
    }
    command = [sys.executable, __file__, "--case", json.dumps(case)]
    samples = [json.loads(subprocess.check_output(command, env=environment)) for _ in range(repeats)]
    return {figure: statistics.median(sample[figure] for sample in samples) for figure in samples[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=3, help="processes per figure; the median counts")
    parser.add_argument("-k", default="", help="only the rows whose title holds this")
    parser.add_argument("--case", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.case:
        print(json.dumps(measure(Case(*json.loads(arguments.case)))))
        return
    print("| Measure | spmdsim | Baseline | Ratio |\n|---|---|---|---|")
    for row in (row for row in ROWS if arguments.k in row.title):
        ours, baseline = (median_of(arguments.repeat, case)[figure] for case, figure in row[1:])
        unit = "GiB" if row.ours[1] == "memory" else "s"
        print(
            f"| {row.title} | {ours:.2f} {unit} | {baseline:.2f} {unit} | {ours / baseline:.2f} |", flush=True
        )


if __name__ == "__main__":
    main()
