"""`spmdsim diff`."""

from pathlib import Path
from typing import Annotated

import typer

from spmdsim.cli import compiling
from spmdsim.cli.options import (
    Devices,
    Html,
    Identity,
    Json,
    Limit,
    MeshSizes,
    NoSource,
    Set,
    UserPackage,
    open_program,
    parse_what_if,
    prepare_to_read,
)
from spmdsim.cli.page import page_file
from spmdsim.cli.plan import Everything, HardwareChoice
from spmdsim.report.terminal import make_console, print_json, working
from spmdsim.support.errors import InputError
from spmdsim.support.files import python_target


def command(
    first: Annotated[
        Path, typer.Argument(metavar="A", help="The program before, in any format.", callback=prepare_to_read)
    ],
    second: Annotated[
        Path | None, typer.Argument(metavar="[B]", help="The program after. --set and --mesh apply to it.")
    ] = None,
    sets: Set = None,
    mesh: MeshSizes = None,
    hardware: HardwareChoice = None,
    compile_for: compiling.CompileFor = None,
    topology: compiling.Topology = None,
    compiler_flag: compiling.CompilerFlag = None,
    compile_seconds: compiling.CompileSeconds = None,
    partition_only: compiling.PartitionOnly = False,
    everything: Everything = False,
    devices: Devices = None,
    limit: Limit = None,
    identity: Identity = None,
    user_package: UserPackage = None,
    json: Json = False,
    html: Html = None,
    no_source: NoSource = False,
) -> None:
    """Show what changed in shardings, traffic and memory. Without B, compare A with itself as overridden."""
    from spmdsim.analysis.costs.hardware import load_hardware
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
    chip = load_hardware(hardware) if hardware else None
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
