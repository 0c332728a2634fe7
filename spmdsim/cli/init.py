"""`spmdsim init`."""

import json
import os
import sys
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from spmdsim.report.terminal import make_console
from spmdsim.support.errors import InputError
from spmdsim.support.files import write_file


def command(
    path: Annotated[Path, typer.Argument(help="Where to write it, or - for stdout.")] = Path("scenario.yaml"),
    schema: Annotated[
        bool, typer.Option("--schema", help="Print the JSON Schema of scenarios instead.")
    ] = False,
) -> None:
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
