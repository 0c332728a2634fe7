"""Read the values of the shared options, and open the program that they name."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from spmdsim.support.errors import InputError, suggest
from spmdsim.support.limits import Limits

if TYPE_CHECKING:
    from spmdsim.analysis.costs.hardware import Hardware
    from spmdsim.api.overrides import WhatIf
    from spmdsim.api.program import Program


def parse_limits(settings: Sequence[str]) -> Limits:
    names, chosen = [field.name for field in fields(Limits)], {}
    for setting in settings:
        name, _, number = setting.partition("=")
        if name not in names:
            raise InputError(f"there is no limit {name!r}", suggest(name, names), "--limit")
        try:
            chosen[name] = int(float(number))
        except (ValueError, OverflowError):
            raise InputError(f"{number!r} is not a number", f"Write {name}=1e9, say.", "--limit") from None
    return Limits(**chosen)


def parse_hardware(
    choice: str | None, topology: str | None = None, is_compiled: bool = False
) -> "Hardware | None":
    """Where a compiler is given the `topology` too, it may be one of hosts and GPUs, which is no torus."""
    if not choice:
        return None
    from spmdsim.analysis.costs.hardware import load_hardware, with_topology  # pydantic is slow to import

    chip = load_hardware(choice)
    is_torus = topology and (not is_compiled or len(topology.split("x")) == chip.torus_dims)
    return with_topology(chip, topology) if topology and is_torus else chip


def parse_what_if(sets: Sequence[str], mesh: str | None) -> "WhatIf":
    """`sets` are like `w=P('model', None)`, and `mesh` like `data=8,model=2`."""
    from spmdsim.api.overrides import WhatIf
    from spmdsim.sharding.specs import parse_mesh, read_spec

    specs = []
    for setting in sets:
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
    limits: Sequence[str],
    sets: Sequence[str] = (),
    mesh: str | None = None,
    identities: Sequence[str] = (),
    hardware: "Hardware | None" = None,
    user_packages: Sequence[str] = (),
) -> "Program":
    """A scenario stands for its program. A Python function is lowered for the hardware's chip."""
    from spmdsim.scenario.jobs import build_job, read_source
    from spmdsim.source.lines import count_as_users

    what_if = parse_what_if(sets, mesh)
    source = read_source(file, parse_limits(limits), identities)
    program = build_job(source, devices, what_if, hardware.chip if hardware else None).program
    count_as_users(program.source, user_packages)
    return program
