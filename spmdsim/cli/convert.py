"""`spmdsim convert`: rewrite a module's annotations in another notation."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from spmdsim.cli import flags
from spmdsim.cli.options import open_program, parse_limits
from spmdsim.report.terminal import make_console, print_json
from spmdsim.support.errors import SpmdsimError
from spmdsim.support.files import python_target, require_not_an_input, split_entry, write_file
from spmdsim.support.text import STANDARD_INPUT, name_of, read_bytes


@click.command()
@flags.file
@click.option("--to", required=True, metavar="FORM", help="shardy, v1, v2 or v3.")
@click.option("--axes", metavar="AXIS[=N],...", help="Names for the mesh's axes, with sizes or not.")
@click.option("-o", "--output", type=flags.PATH, help="Write here, not to stdout.")
@flags.devices
@flags.limit
@flags.identity
@flags.json
def command(
    file: Path,
    to: str,
    axes: str | None,
    output: Path | None,
    devices: int | None,
    limit: Sequence[str],
    identity: Sequence[str],
    json: bool,
) -> None:
    """Rewrite a module's annotations as Shardy's, or as GSPMD's in V1, V2 or V3. The result is StableHLO."""
    from spmdsim.formats.convert import convert
    from spmdsim.formats.dumps import module_in_dump
    from spmdsim.formats.markers import remove_markers
    from spmdsim.formats.reader import is_program, read_content
    from spmdsim.logs.insertion import restore_header_logs

    limits = parse_limits(limit)
    given, (file, entry) = file, split_entry(file)
    file = module_in_dump(file) if os.path.isdir(file) else file
    if output:
        require_not_an_input(output, [file])
    content = b"" if entry and python_target(str(given)) else read_bytes(file, limits)
    if is_program(content) or str(file) == STANDARD_INPUT:
        source = read_content(content, name_of(file), devices, limits, entry)
        restore_header_logs(source)
        remove_markers(source, identity)  # the built-in ones stay, for the vendor's compiler
    else:
        source, content = open_program(given, devices, limit, identities=identity).source, b""
    try:
        converted = convert(source, to, axes, content)
    except SpmdsimError as error:
        raise error.at(name_of(file)) from None
    if output:
        write_file(output, converted.text, [file])
    if json:
        meshes = [{"axes": mesh.sizes, "device_ids": mesh.device_ids} for mesh in converted.meshes]
        module = None if output else converted.text
        print_json("convert", {"to": to, "meshes": meshes, "notes": converted.notes, "module": module})
        return
    if not output:
        sys.stdout.write(converted.text)
    for note in converted.notes:
        make_console(stderr=True).print(f"note: {note}", soft_wrap=True)
