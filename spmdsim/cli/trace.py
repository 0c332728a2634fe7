"""`spmdsim trace`."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from spmdsim.cli.options import (
    Devices,
    File,
    Html,
    Identity,
    Json,
    Limit,
    LowerFor,
    MeshSizes,
    NoSource,
    Set,
    UserPackage,
    open_program,
)
from spmdsim.cli.page import page_file
from spmdsim.report.terminal import make_console, print_json, working
from spmdsim.support.errors import InputError

if TYPE_CHECKING:
    from spmdsim.api.program import Program


class Oracle(StrEnum):
    SHARDY = "shardy"
    XLA = "xla"


def command(
    file: File,
    values: Annotated[
        list[str] | None, typer.Option("--value", metavar="VALUE", help="Only the steps behind this value.")
    ] = None,
    axes: Annotated[
        list[str] | None, typer.Option("--axis", metavar="AXIS", help="Only the steps that move this axis.")
    ] = None,
    lines: Annotated[
        list[str] | None, typer.Option("--line", metavar="FILE:LINE", help="Only this source line's steps.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Show every step, however many.")] = False,
    ir: Annotated[bool, typer.Option("--ir", help="Print the IR after each pass.")] = False,
    html: Html = None,
    no_source: NoSource = False,
    against: Annotated[
        Oracle | None,
        typer.Option(help="List the values on which the installed XLA, or Shardy's bare pass, disagrees."),
    ] = None,
    sets: Set = None,
    mesh: MeshSizes = None,
    hardware: LowerFor = None,
    devices: Devices = None,
    limit: Limit = None,
    identity: Identity = None,
    user_package: UserPackage = None,
    json: Json = False,
) -> None:
    """Show propagation step by step, or compare its result with XLA's or Shardy's."""
    from spmdsim.analysis.costs.hardware import load_hardware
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
            load_hardware(hardware) if hardware else None,
            user_package,
        )
    if against:
        _compare(program, against, json)
        return
    with working("Propagating"):
        trace = filtered(trace_module(program.source, ir), values or (), axes or (), lines or ())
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
        raise typer.Exit(1)
