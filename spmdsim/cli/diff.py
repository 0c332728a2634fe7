"""`spmdsim diff`."""

from collections.abc import Sequence
from pathlib import Path

import click

from spmdsim.cli import compiling, flags
from spmdsim.cli.options import open_program, parse_hardware, parse_what_if
from spmdsim.cli.page import page_file
from spmdsim.report.terminal import make_console, print_json, working
from spmdsim.support.errors import InputError
from spmdsim.support.files import python_target


@click.command()
@click.argument(
    "first",
    type=flags.PATH,
    metavar="A",
    help="The program before, in any format.",
    callback=flags.prepare_to_read,
)
@click.argument(
    "second",
    type=flags.PATH,
    required=False,
    metavar="[B]",
    help="The program after. --set and --mesh apply to it.",
)
@flags.what_if
@flags.hardware
@flags.compiler
@flags.partition_only
@flags.everything
@flags.reading
@flags.json
@flags.page
def command(
    first: Path,
    second: Path | None,
    sets: Sequence[str],
    mesh: str | None,
    hardware: str | None,
    compile_for: str | None,
    topology: str | None,
    compiler_flag: Sequence[str],
    compile_seconds: float | None,
    partition_only: bool,
    everything: bool,
    devices: int | None,
    limit: Sequence[str],
    identity: Sequence[str],
    user_package: Sequence[str],
    json: bool,
    html: Path | None,
    no_source: bool,
) -> None:
    """Show what changed in shardings, traffic and memory. Without B, compare A with itself as overridden."""
    from spmdsim.analysis.costs.summary import Costs
    from spmdsim.analysis.difference import difference
    from spmdsim.api.overrides import WhatIf
    from spmdsim.api.plan import WhatIfs, partition
    from spmdsim.report.diff import print_diff, print_xla_diff
    from spmdsim.report.plan_json import diff_json, xla_diff_json

    if not (second or sets or mesh):
        raise InputError("there is nothing to compare with", "Give a second program, or --set or --mesh.")
    page = page_file(html, no_source, first, second, hardware)
    target = compiling.parse_target(compile_for, topology, compiler_flag, compile_seconds, partition_only)
    hardware = hardware or compile_for
    chip = parse_hardware(hardware)
    with working("Planning"):
        before = open_program(
            first, devices, limit, identities=identity, hardware=chip, user_packages=user_package
        )
        # A new mesh may need a function traced again, but a pipe cannot be read twice.
        if second or (mesh and (first.is_file() or python_target(str(first)))):
            after = open_program(second or first, devices, limit, sets, mesh, identity, chip, user_package)
            plans = partition(before), partition(after)
        else:
            what_ifs = WhatIfs(before)
            changed = what_ifs.plan(parse_what_if(sets, mesh))  # first, since its names may be wrong
            plans = what_ifs.plan(WhatIf()), changed
        found = difference(*(Costs(plan.partitioned, chip) for plan in plans))
    theirs = target and (compiling.compiled(before, target), compiling.compiled(plans[1].program, target))
    if page:
        from spmdsim.report.page.diff import diff_page

        names = first.name, (second or first).name + ", as overridden" * bool(sets or mesh)
        page.write(lambda: diff_page(found, names, (target.chip, *theirs) if target and theirs else None))
    if json:
        print_json("diff", diff_json(found) | ({"xla": xla_diff_json(*theirs)} if theirs else {}))
    else:
        titles = str(first), str(second or first) + ", as overridden" * bool(sets or mesh)
        print_diff(make_console(), found, titles, everything)
        if target and theirs:
            print_xla_diff(make_console(), target.chip, *theirs, found.mesh)
