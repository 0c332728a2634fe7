"""`spmdsim explain`."""

from itertools import islice
from typing import Annotated

import typer

from spmdsim.cli.options import (
    Devices,
    File,
    Identity,
    Json,
    Limit,
    LowerFor,
    MeshSizes,
    Set,
    UserPackage,
    open_program,
)
from spmdsim.report.terminal import make_console, print_json, working

_MOST_VALUES = 5


def command(
    file: File,
    value: Annotated[
        str, typer.Argument(help="An argument, variable, step, instruction or result name, or file.py:LINE.")
    ],
    path: Annotated[
        bool, typer.Option("--path", help="List every op that each axis passed through.")
    ] = False,
    everything: Annotated[bool, typer.Option("--all", help="Explain every value that matches.")] = False,
    sets: Set = None,
    mesh: MeshSizes = None,
    hardware: LowerFor = None,
    devices: Devices = None,
    limit: Limit = None,
    identity: Identity = None,
    user_package: UserPackage = None,
    json: Json = False,
) -> None:
    """Say why a value has its sharding, and why its other dims have none."""
    from spmdsim.analysis.costs.hardware import load_hardware
    from spmdsim.analysis.shardings.explain import Explainer, one_of_each_kind, values_to_explain
    from spmdsim.analysis.shardings.provenance import Provenance
    from spmdsim.propagation import propagate_module
    from spmdsim.report.explain import explanation_json, print_explanations
    from spmdsim.report.wording import Wording
    from spmdsim.support.plugins import load_plugins

    load_plugins()
    with working("Propagating"):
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
        provenance = Provenance(propagate_module(program.source, as_compiled=True))
        values = values_to_explain(provenance.propagation, value)
        wording = Wording(provenance)
        every = map(Explainer(provenance).explain, values)
        is_brief = len(values) > _MOST_VALUES and not (everything or json)
        explanations = list(
            islice(one_of_each_kind(every, wording.names), _MOST_VALUES) if is_brief else every
        )
    if json:
        print_json("explain", {"values": [explanation_json(wording, one) for one in explanations]})
    else:
        print_explanations(make_console(), wording, explanations, len(values) - len(explanations), path)
