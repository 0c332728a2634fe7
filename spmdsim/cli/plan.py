"""`spmdsim plan`."""

from enum import StrEnum
from functools import cache, partial
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from spmdsim.cli import compiling
from spmdsim.cli.options import (
    Devices,
    File,
    Html,
    Identity,
    Json,
    Limit,
    MeshSizes,
    NoSource,
    Set,
    UserPackage,
    open_program,
)
from spmdsim.cli.page import page_file
from spmdsim.report.terminal import make_console, print_json, working
from spmdsim.support.errors import InputError, SpmdsimError
from spmdsim.support.files import write_file

if TYPE_CHECKING:
    from spmdsim.analysis.costs.summary import Costs
    from spmdsim.analysis.review import Review
    from spmdsim.api.program import Program
    from spmdsim.search.suggest import Suggestions
    from spmdsim.xla.compilers import Target


class Partitioner(StrEnum):
    SPMDSIM = "spmdsim"
    XLA = "xla"


HardwareChoice = Annotated[
    str | None,
    typer.Option(
        "--hardware",
        metavar="NAME|FILE",
        help="The chip to plan for: tpu-v4, tpu-v5e, tpu-v5p, tpu-v6e, tpu7x, a100, h100, h200, b200, gb200, "
        "or a YAML file's.",
    ),
]
Everything = Annotated[bool, typer.Option("--all", help="Show every row, not just the largest.")]


def command(
    file: File,
    hardware: HardwareChoice = None,
    sets: Set = None,
    mesh: MeshSizes = None,
    suggest: Annotated[
        bool, typer.Option("--suggest", help="Search for annotations that move less.")
    ] = False,
    budget: Annotated[
        float,
        typer.Option(
            min=0, metavar="SECONDS", help="How long --suggest, or the search for constraints, may take."
        ),
    ] = 30,
    partitioner: Annotated[
        Partitioner, typer.Option(help="With xla, report on the installed XLA's partition.")
    ] = Partitioner.SPMDSIM,
    partitioned: Annotated[
        Path | None, typer.Option(help="Report on the partition in this XLA dump.")
    ] = None,
    compile_for: compiling.CompileFor = None,
    topology: compiling.Topology = None,
    compiler_flag: compiling.CompilerFlag = None,
    compile_seconds: compiling.CompileSeconds = None,
    partition_only: compiling.PartitionOnly = False,
    slices: Annotated[
        int | None, typer.Option(min=1, help="How many TPU slices or GPU nodes the first mesh axes span.")
    ] = None,
    timeline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the step's timeline, for ui.perfetto.dev.")
    ] = None,
    everything: Everything = False,
    devices: Devices = None,
    limit: Limit = None,
    identity: Identity = None,
    user_package: UserPackage = None,
    json: Json = False,
    html: Html = None,
    no_source: NoSource = False,
) -> None:
    """Show the collectives and their causes, memory and time. Needs no data."""
    from spmdsim.analysis.costs.hardware import in_slices, load_hardware, with_topology
    from spmdsim.analysis.costs.summary import Costs
    from spmdsim.api.plan import partition
    from spmdsim.report import plan as report
    from spmdsim.report.timeline import timeline_json

    if partitioned and (sets or mesh or partitioner is Partitioner.XLA):
        raise InputError(
            "a dump is already partitioned, so --set, --mesh and --partitioner cannot apply to it",
            "Leave them out, or use --partitioner xla in place of --partitioned.",
            "--partitioned",
        )
    if compile_for and (partitioned or partitioner is Partitioner.XLA):
        raise InputError(
            "there are two sources of XLA's partition",
            "Leave out --partitioned and --partitioner.",
            "--compile-for",
        )
    page = page_file(html, no_source, file, hardware, partitioned)
    to_compile = None if hardware and not compile_for else topology
    target = compiling.parse_target(compile_for, to_compile, compiler_flag, compile_seconds, partition_only)
    hardware = hardware or compile_for
    chip = load_hardware(hardware) if hardware else None
    if not chip and (slices or timeline):
        raise InputError("no chip is chosen", "Add --hardware CHIP.", "--slices" if slices else "--timeline")
    if chip and topology and (not target or len(topology.split("x")) == chip.torus_dims):
        chip = with_topology(chip, topology)
    with working("Reading"):
        program = open_program(file, devices, limit, sets, mesh, identity, chip, user_package)
    chip = chip and in_slices(chip, program.source.devices, slices)
    with working("Partitioning"):
        costs = Costs(partition(program).partitioned, chip)
    wants_xla = target or partitioned or partitioner is Partitioner.XLA
    review, failure = None, None
    if wants_xla:  # only this needs jax
        from spmdsim.analysis.review import maker_of
        from spmdsim.report.review import print_review, print_xla_failure

        review, failure = _review(program, costs, partitioned, target, budget)
    with working("Adding up the costs"):
        (shown := review.theirs if review else costs).work_out()
    if timeline and shown.time:
        inputs = [Path(path) for path in (file, hardware, partitioned) if path]
        write_file(timeline, dumps(timeline_json(shown, shown.time)), inputs)

    @cache
    def suggestions() -> "Suggestions":
        from spmdsim.search.suggest import suggest
        from spmdsim.search.trials import Budget

        with working("Trying other annotations"):
            return suggest(costs, Budget(budget))

    if page:
        from spmdsim.report.page.plan import plan_page, review_page, with_suggestions

        draw = (
            partial(review_page, review, maker_of(partitioned, target))
            if review
            else partial(plan_page, costs, failure)
        )
        found = suggestions() if suggest else None
        page.write(lambda: with_suggestions(draw(), found) if found else draw())
    if json:
        from spmdsim.report import plan_json

        body = plan_json.plan_json(costs)
        if wants_xla:
            body["xla"] = {"failure": str(failure)} if review is None else plan_json.xla_json(review)
        if suggest:
            body["suggestions"] = plan_json.suggestions_json(suggestions())
        print_json("plan", body)
    else:
        console = make_console()
        if review:
            print_review(console, review, maker_of(partitioned, target), everything)
        else:
            report.print_plan(console, costs, everything)
        if failure:
            print_xla_failure(console, failure)
        if suggest:
            report.print_suggestions(console, costs, suggestions())
    if failure:
        raise typer.Exit(1)


def _review(
    program: "Program", ours: "Costs", dump: Path | None, target: "Target | None", seconds: float
) -> "tuple[Review | None, SpmdsimError | None]":
    """XLA's partition beside ours, or how XLA failed, which is a finding and no error of the user's."""
    from spmdsim.analysis.review import review, xla_partition
    from spmdsim.xla.partition import XlaFailure

    try:
        with working(f"Compiling for {target.chip}" if target else "Reading XLA's partition"):
            theirs, compiler = xla_partition(program.source, dump, target)
    except XlaFailure as failure:
        return None, failure
    with working("Explaining XLA's partition, and trying constraints"):
        return review(theirs, ours, compiler, seconds), None
