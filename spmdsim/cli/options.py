"""The options that commands share, and opening the program that they name."""

from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from spmdsim.formats.read_ahead import read_ahead
from spmdsim.support.errors import InputError, suggest
from spmdsim.support.files import python_target
from spmdsim.support.limits import Limits

if TYPE_CHECKING:
    from spmdsim.analysis.costs.hardware import Hardware
    from spmdsim.api.overrides import WhatIf
    from spmdsim.api.program import Program


def prepare_to_read(files: Any) -> Any:
    """Called as the arguments are parsed, so that the parser's process works while we import."""
    listed = files if isinstance(files, list | tuple) else [files]
    if saved := [Path(file) for file in listed if not python_target(str(file))]:
        read_ahead(saved[0])
    return files


File = Annotated[
    Path,
    typer.Argument(
        help="HLO, StableHLO, FILE:ENTRY, a scenario, train.py:step, an XLA dump folder, or - for stdin.",
        callback=prepare_to_read,
    ),
]
Devices = Annotated[
    int | None,
    typer.Option(
        "--devices", min=1, help="The device count, if the file lacks it; for Python, that of jax.devices()."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Html = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", help="Also save the report as a page to explore.")
]
NoSource = Annotated[
    bool, typer.Option("--no-source", help="Keep the text of your source files out of the page.")
]
Limit = Annotated[list[str] | None, typer.Option("--limit", metavar="NAME=N", help="Raise a limit.")]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="VALUE=SPEC", help="Annotate a value otherwise: w=\"P('model', None)\"."),
]
LowerFor = Annotated[
    str | None,
    typer.Option(
        "--hardware", metavar="NAME|FILE", help="Lower a Python function for this chip, as plan does."
    ),
]
Identity = Annotated[
    list[str] | None,
    typer.Option("--identity", metavar="TARGET", help="Take this custom call to return its operands."),
]
UserPackage = Annotated[
    list[str] | None,
    typer.Option("--user-package", metavar="NAME", help="Show this installed package's lines as your own."),
]
MeshSizes = Annotated[
    str | None, typer.Option("--mesh", metavar="AXIS=N,...", help="Resize the mesh's axes.")
]


def parse_limits(settings: list[str] | None) -> Limits:
    names, chosen = [field.name for field in fields(Limits)], {}
    for setting in settings or ():
        name, _, number = setting.partition("=")
        if name not in names:
            raise InputError(f"there is no limit {name!r}", suggest(name, names), "--limit")
        try:
            chosen[name] = int(float(number))
        except (ValueError, OverflowError):
            raise InputError(f"{number!r} is not a number", f"Write {name}=1e9, say.", "--limit") from None
    return Limits(**chosen)


def parse_what_if(sets: list[str] | None, mesh: str | None) -> "WhatIf":
    """`sets` are like `w=P('model', None)`, and `mesh` like `data=8,model=2`."""
    from spmdsim.api.overrides import WhatIf
    from spmdsim.sharding.specs import parse_mesh, read_spec

    specs = []
    for setting in sets or ():
        name, equals, spec = (part.strip() for part in setting.partition("="))
        if not (name and equals):
            raise InputError(f"cannot read {setting!r}", "Write it like w=\"P('model', None)\".", "--set")
        try:
            specs.append((name, read_spec(spec)))
        except InputError as error:
            raise error.at(f"--set {name}") from None
    try:
        return WhatIf(specs, parse_mesh(mesh).sizes if mesh else {})
    except InputError as error:
        raise error.at("--mesh") from None


def open_program(
    file: Path,
    devices: int | None,
    limits: list[str] | None,
    sets: list[str] | None = None,
    mesh: str | None = None,
    identities: list[str] | None = None,
    hardware: "Hardware | None" = None,
    user_packages: list[str] | None = None,
) -> "Program":
    """A scenario stands for its program. A Python function is lowered for the hardware's chip."""
    from spmdsim.scenario.jobs import build_job, read_source
    from spmdsim.source.lines import count_as_users

    what_if = parse_what_if(sets, mesh)
    source = read_source(file, parse_limits(limits), identities or ())
    program = build_job(source, devices, what_if, hardware.chip if hardware else None).program
    count_as_users(program.source, user_packages or ())
    return program
