"""`spmdsim trace`."""

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING

import click

from spmdsim.cli import flags
from spmdsim.cli.options import open_program, parse_hardware
from spmdsim.cli.page import page_file
from spmdsim.report.terminal import make_console, print_json, working
from spmdsim.support.errors import InputError

if TYPE_CHECKING:
    from spmdsim.api.program import Program


class Oracle(StrEnum):
    SHARDY = "shardy"
    XLA = "xla"


@click.command()
@flags.file
@click.option("--value", "values", multiple=True, metavar="VALUE", help="Only the steps behind this value.")
@click.option("--axis", "axes", multiple=True, metavar="AXIS", help="Only the steps that move this axis.")
@click.option("--line", "lines", multiple=True, metavar="FILE:LINE", help="Only this source line's steps.")
@click.option("--all", "everything", is_flag=True, help="Show every step, however many.")
@click.option("--ir", is_flag=True, help="Print the IR after each pass.")
@flags.page
@click.option(
    "--against",
    type=click.Choice(Oracle, case_sensitive=False),
    help="List the values on which the installed XLA, or Shardy's bare pass, disagrees.",
)
@flags.what_if
@flags.lower_for
@flags.reading
@flags.json
def command(
    file: Path,
    values: Sequence[str],
    axes: Sequence[str],
    lines: Sequence[str],
    everything: bool,
    ir: bool,
    html: Path | None,
    no_source: bool,
    against: Oracle | None,
    sets: Sequence[str],
    mesh: str | None,
    hardware: str | None,
    devices: int | None,
    limit: Sequence[str],
    identity: Sequence[str],
    user_package: Sequence[str],
    json: bool,
) -> None:
    """Show propagation step by step, or compare its result with XLA's or Shardy's."""
    from spmdsim.analysis.shardings.trace import filtered, trace_module
    from spmdsim.report import trace as report
    from spmdsim.support.plugins import load_plugins

    if against and (values or axes or lines or ir or html):
        raise InputError(
            "this compares results, so --value, --axis, --line, --ir and --html cannot apply",
            "Leave them out, or leave out --against.",
            "--against",
        )
    page = page_file(html, no_source, file, hardware)
    load_plugins()
    with working("Reading"):
        program = open_program(
            file,
            devices,
            limit,
            sets,
            mesh,
            identity,
            parse_hardware(hardware),
            user_package,
        )
    if against:
        _compare(program, against, json)
        return
    with working("Propagating"):
        trace = filtered(trace_module(program.source, ir), values, axes, lines)
    if page:
        from spmdsim.report.page.plan import trace_page

        page.write(lambda: trace_page(trace))
    if json:
        print_json("trace", report.trace_json(trace))
    else:
        report.print_trace(make_console(), trace, everything)


def _compare(program: "Program", oracle: Oracle, json: bool) -> None:
    from spmdsim.report import trace as report
    from spmdsim.xla.shardy import compare_with_shardy
    from spmdsim.xla.whole_pipeline import compare_with_xla

    with working("Comparing"):
        comparison = (compare_with_xla if oracle is Oracle.XLA else compare_with_shardy)(program.source)
    if json:
        print_json(oracle.value, report.comparison_json(comparison))
    else:
        report.print_comparison(make_console(), comparison)
    if comparison.differences:
        raise SystemExit(1)
