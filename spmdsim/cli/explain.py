"""`spmdsim explain`."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import click

from spmdsim.cli import flags
from spmdsim.cli.options import open_program, parse_hardware
from spmdsim.report.terminal import make_console, print_json, working

_MOST_VALUES = 5


@click.command()
@flags.file
@click.argument("value", help="An argument, variable, step, instruction or result name, or file.py:LINE.")
@click.option("--path", is_flag=True, help="List every op that each axis passed through.")
@click.option("--all", "everything", is_flag=True, help="Explain every value that matches.")
@flags.what_if
@flags.lower_for
@flags.reading
@flags.json
def command(
    file: Path,
    value: str,
    path: bool,
    everything: bool,
    sets: Sequence[str],
    mesh: str | None,
    hardware: str | None,
    devices: int | None,
    limit: Sequence[str],
    identity: Sequence[str],
    user_package: Sequence[str],
    json: bool,
) -> None:
    """Say why a value has its sharding, and why its other dims have none."""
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
            parse_hardware(hardware),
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
