"""`spmdsim init`."""

import json
import os
import sys
from importlib.resources import files
from pathlib import Path

import click

from spmdsim.cli import flags
from spmdsim.report.terminal import make_console
from spmdsim.support.errors import InputError
from spmdsim.support.files import write_file


@click.command()
@click.argument(
    "path", type=flags.PATH, default=Path("scenario.yaml"), help="Where to write it, or - for stdout."
)
@click.option("--schema", is_flag=True, help="Print the JSON Schema of scenarios instead.")
def command(path: Path, schema: bool) -> None:
    """Write a starter scenario."""
    starter = files("spmdsim.scenario").joinpath("starter.yaml").read_text()
    if schema:
        from spmdsim.scenario.schema import Scenario

        sys.stdout.write(json.dumps(Scenario.model_json_schema(), indent=2) + "\n")
    elif str(path) == "-":
        sys.stdout.write(starter)
    elif os.path.exists(path):
        raise InputError("the file already exists", "Choose another name.", str(path))
    else:
        write_file(path, starter)
        make_console().print(f"Wrote {path}. Next: spmdsim run {path}", soft_wrap=True)
