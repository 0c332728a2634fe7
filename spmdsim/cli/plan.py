"""`spmdsim plan`."""

from collections.abc import Sequence
from enum import StrEnum
from functools import cache, partial
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING

import click

from spmdsim.cli import compiling, flags
from spmdsim.cli.options import open_program, parse_hardware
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


@click.command()
@flags.file
@flags.hardware
@flags.what_if
@click.option("--suggest", is_flag=True, help="Search for annotations that move less.")
@click.option(
    "--budget",
    type=flags.Amount(),
    default=30,
    show_default=True,
    metavar="SECONDS",
    help="How long --suggest, or the search for constraints, may take.",
)
@click.option(
    "--partitioner",
    type=click.Choice(Partitioner, case_sensitive=False),
    default="spmdsim",
    show_default=True,
    help="With xla, report on the installed XLA's partition.",
)
@click.option("--partitioned", type=flags.PATH, help="Report on the partition in this XLA dump.")
@flags.compiler
@flags.partition_only
@click.option(
    "--slices", type=click.IntRange(min=1), help="How many TPU slices or GPU nodes the first mesh axes span."
)
@click.option(
    "--timeline", type=flags.PATH, metavar="FILE", help="Write the step's timeline, for ui.perfetto.dev."
)
@flags.everything
@flags.reading
@flags.json
@flags.page
def command(
    file: Path,
    hardware: str | None,
    sets: Sequence[str],
    mesh: str | None,
    suggest: bool,
    budget: float,
    partitioner: Partitioner,
    partitioned: Path | None,
    compile_for: str | None,
    topology: str | None,
    compiler_flag: Sequence[str],
    compile_seconds: float | None,
    partition_only: bool,
    slices: int | None,
    timeline: Path | None,
    everything: bool,
    devices: int | None,
    limit: Sequence[str],
    identity: Sequence[str],
    user_package: Sequence[str],
    json: bool,
    html: Path | None,
    no_source: bool,
) -> None:
    """Show the collectives and their causes, memory and time. Needs no data."""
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
    chip = parse_hardware(hardware, topology, is_compiled=bool(target))
    if not chip and (slices or timeline):
        raise InputError("no chip is chosen", "Add --hardware CHIP.", "--slices" if slices else "--timeline")
    with working("Reading"):
        program = open_program(file, devices, limit, sets, mesh, identity, chip, user_package)
    if chip:
        from spmdsim.analysis.costs.hardware import in_slices

        chip = in_slices(chip, program.source.devices, slices)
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
        raise SystemExit(1)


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
