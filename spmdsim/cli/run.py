"""`spmdsim run`."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from spmdsim.cli import compiling, flags, options
from spmdsim.cli.page import page_file
from spmdsim.report.console import counted
from spmdsim.report.terminal import make_console, print_json, working
from spmdsim.support.accelerators import claim_gpu_memory_as_needed, keep_to_the_cpu
from spmdsim.support.errors import InputError
from spmdsim.support.files import require_not_an_input, write_file
from spmdsim.xla.host_devices import start_reference

if TYPE_CHECKING:
    from spmdsim.logs.entries import LogEntry
    from spmdsim.scenario.replay import Outcome, Request


@click.command()
@click.argument(
    "files",
    type=flags.PATH,
    nargs=-1,
    required=True,
    help="Modules, train.py:step, scenarios, folders of scenarios, or - for stdin.",
    callback=flags.prepare_to_read,
)
@click.option("--seed", type=click.IntRange(min=0), help="Draws the inputs that are not given. [default: 0]")
@click.option("--inputs", type=flags.PATH, metavar="NPZ", help="Read inputs, by name or as arr_0, arr_1, ...")
@click.option("--outputs", type=flags.PATH, metavar="NPZ", help="Save the sharded program's results.")
@click.option("--tolerance", type=flags.Amount(), help="Replace the dtypes' tolerances.")
@click.option("--watch", multiple=True, metavar="VALUE", help="Log a value, by name or FILE:LINE.")
@click.option("--logs", type=flags.PATH, metavar="NPZ", help="Save the logged tensors.")
@flags.what_if
@click.option("--platform", metavar="cpu|gpu|tpu", help="Where JAX runs.")
@click.option("--backend", metavar="numpy|jax", help="Simulated devices, or real ones.")
@click.option("--partitioner", metavar="spmdsim|xla", help="Also check XLA's partition.")
@click.option("--partitioned", type=flags.PATH, metavar="FILE", help="Also check a partitioned XLA dump.")
@flags.compiler
@click.option("--record", type=flags.PATH, metavar="YAML", help="Write a scenario that pins this plan.")
@click.option(
    "--reproducer",
    type=flags.PATH,
    metavar="YAML|PY",
    help="Write the smallest failing scenario, or JAX script.",
)
@flags.reading
@click.option("-v", "--verbose", is_flag=True, help="Show every report and every row.")
@flags.json
@flags.page
def command(
    files: Sequence[Path],
    seed: int | None,
    inputs: Path | None,
    outputs: Path | None,
    tolerance: float | None,
    watch: Sequence[str],
    logs: Path | None,
    sets: Sequence[str],
    mesh: str | None,
    platform: str | None,
    backend: str | None,
    partitioner: str | None,
    partitioned: Path | None,
    compile_for: str | None,
    topology: str | None,
    compiler_flag: Sequence[str],
    compile_seconds: float | None,
    record: Path | None,
    reproducer: Path | None,
    devices: int | None,
    limit: Sequence[str],
    identity: Sequence[str],
    user_package: Sequence[str],
    verbose: bool,
    json: bool,
    html: Path | None,
    no_source: bool,
) -> None:
    """Partition programs, run them, and check them against their unsharded results."""
    claim_gpu_memory_as_needed()
    if platform == "cpu" or compile_for:
        keep_to_the_cpu()
    start_reference()
    from spmdsim.report.run import print_outcome, print_totals
    from spmdsim.report.run_json import outcome_json
    from spmdsim.scenario.replay import Request, expand, replay

    chosen: dict[str, Any] = {"seed": seed, "tolerance": tolerance, "platform": platform, "backend": backend}
    chosen |= {"partitioner": partitioner, "partitioned": partitioned}
    if compile_for and (partitioned or partitioner or platform not in (None, "cpu")):
        remedy = "Leave out --partitioned, --partitioner and --platform."
        raise InputError("the chip's partition runs on simulated devices", remedy, "--compile-for")
    chosen["target"] = compiling.parse_target(
        compile_for, topology, compiler_flag, compile_seconds, bool(compile_for)
    )
    given = {key: value for key, value in chosen.items() if value is not None}
    what_if, limits = options.parse_what_if(sets, mesh), options.parse_limits(limit)
    request = Request(given, devices, inputs, what_if, [*watch], limits, [*identity], [*user_package])
    paths = list(expand(files))
    saves = {"--outputs": outputs, "--logs": logs, "--record": record, "--reproducer": reproducer}
    saves["--html"], page = html, page_file(html, no_source)
    _require_safe({flag: path for flag, path in saves.items() if path}, paths, [inputs, partitioned])
    console, status, listed, outcomes = make_console(), 0, [], []
    for path in paths:
        with working(f"Running {path}"):
            outcome = replay(path, request)
        if json:
            listed.append(outcome_json(outcome))
        if not json or outcome.status == 2:
            print_outcome(
                console, outcome, brief=len(paths) > 1 and not verbose and not json, everything=verbose
            )
        for line in _save(outcome, request, outputs, logs, record, reproducer):
            make_console(stderr=json).print(line, soft_wrap=True)
        if page and outcome.status != 2:
            from spmdsim.report.page.run import run_page

            draw = partial(run_page, Path(outcome.name).name, outcome.report, outcome.problems)
            replace(page, inputs=outcome.files).write(draw)
        status = max(status, outcome.status)
        outcomes.append((outcome.status, outcome.report.device if outcome.report is not None else ""))
    if json:
        print_json("run", {"ok": not status, "runs": listed})
    elif len(paths) > 1:
        print_totals(console, outcomes)
    raise SystemExit(status)


def _require_safe(saves: dict[str, Path], programs: list[Path], other_inputs: list[Path | None]) -> None:
    """Refuse before the work is done, not after."""
    if len(set(map(os.path.realpath, saves.values()))) < len(saves):
        raise InputError("two outputs have the same path", "Give each its own.", " and ".join(saves))
    for flag, path in saves.items():
        if len(programs) > 1:
            raise InputError(
                f"there are {len(programs)} programs, and one file to write", "Run one at a time.", flag
            )
        if not os.path.isdir(os.path.dirname(os.path.realpath(path))):
            raise InputError(f"there is no folder {path.parent}", "Make it first.", flag)
        require_not_an_input(path, [*programs, *filter(None, other_inputs)])


def _save(
    outcome: "Outcome",
    request: "Request",
    outputs: Path | None,
    logs: Path | None,
    record: Path | None,
    reproducer: Path | None,
) -> Iterator[str]:
    from spmdsim.checking.arrays import write_arrays
    from spmdsim.scenario.record import are_input_names, recorded
    from spmdsim.scenario.reproducer import write_reproducer

    report, protected = outcome.report, outcome.files
    if report is None or outcome.source is None:
        return
    if outputs and report.ours.results:
        write_arrays(outputs, [(result.name, result.actual) for result in report.ours.results], protected)
        yield f"\nWrote {counted(len(report.ours.results), 'result')} to {outputs}."
    elif outputs:
        yield f"\nThere are no results to write to {outputs}."
    if logs:
        write_arrays(logs, _log_arrays(report.logs), protected)
        yield f"\nWrote {counted(len(report.logs), 'logged value')} to {logs}."
    if record:
        write_file(record, recorded(outcome.source, request, report, outcome.input_keys, record), protected)
        yield f"\nPinned this plan in {record}."
        if not are_input_names(outcome.input_keys, report.plan):
            yield f"The arrays of {request.inputs} are not under the inputs' names, so pass --inputs again."
    if reproducer and len(report.problems) > len(report.unmet):
        with working("Cutting the program down"):
            count = write_reproducer(report, request, reproducer, protected)
        kind = "script" if reproducer.suffix == ".py" else "scenario"
        yield f"\nWrote a failing {kind} of {counted(count, 'op')} to {reproducer}."
    elif reproducer:
        yield f"\nEvery result is right, so there is nothing to write to {reproducer}."


def _log_arrays(entries: list["LogEntry"]) -> Iterator[tuple[str, Any]]:
    """Keys are `name`, with `@iteration` if the log ran more than once, and `/deviceN` for a shard."""
    repeated = {entry.record.callback_id for entry in entries if entry.iteration}
    for entry in entries:
        key = f"{entry.name}@{entry.iteration}" if entry.record.callback_id in repeated else entry.name
        if entry.record.partitioned:
            yield from ((f"{key}/device{device}", shard) for device, shard in entry.shards.items())
        else:
            yield key, entry.tensor
