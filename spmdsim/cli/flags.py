"""The arguments and options that several commands take, as decorators."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from spmdsim.formats.read_ahead import read_ahead
from spmdsim.support.files import python_target

PATH = click.Path(readable=False, path_type=Path)
"""Unchecked, since whoever opens it can say more about what is wrong."""


class Amount(click.FloatRange):
    """Not negative. No range excludes NaN, since it compares false with both ends."""

    name = "number"

    def __init__(self, most: float | None = None) -> None:
        super().__init__(min=0, max=most)

    def convert(self, value: Any, parameter: click.Parameter | None, context: click.Context | None) -> float:
        if math.isnan(number := super().convert(value, parameter, context)):
            self.fail(f"{value!r} is not a number.", parameter, context)
        return number


def prepare_to_read(context: click.Context, parameter: click.Parameter, files: Any) -> Any:
    """Called as the arguments are parsed, so that the parser's process works while we import."""
    listed = files if isinstance(files, tuple) else [files]
    if saved := [file for file in listed if not python_target(str(file))]:
        read_ahead(saved[0])
    return files


file = click.argument(
    "file",
    type=PATH,
    help="HLO, StableHLO, FILE:ENTRY, a scenario, train.py:step, an XLA dump folder, or - for stdin.",
    callback=prepare_to_read,
)
devices = click.option(
    "--devices",
    type=click.IntRange(min=1),
    help="The device count, if the file lacks it; for Python, that of jax.devices().",
)
json = click.option("--json", is_flag=True, help="Print the report as JSON.")
html = click.option("--html", type=PATH, metavar="FILE", help="Also save the report as a page to explore.")
no_source = click.option(
    "--no-source", is_flag=True, help="Keep the text of your source files out of the page."
)
limit = click.option("--limit", multiple=True, metavar="NAME=N", help="Raise a limit.")
sets = click.option(
    "--set",
    "sets",
    multiple=True,
    metavar="VALUE=SPEC",
    help="Annotate a value otherwise: w=\"P('model', None)\".",
)
lower_for = click.option(
    "--hardware", metavar="NAME|FILE", help="Lower a Python function for this chip, as plan does."
)
identity = click.option(
    "--identity", multiple=True, metavar="TARGET", help="Take this custom call to return its operands."
)
user_package = click.option(
    "--user-package", multiple=True, metavar="NAME", help="Show this installed package's lines as your own."
)
mesh = click.option("--mesh", metavar="AXIS=N,...", help="Resize the mesh's axes.")
hardware = click.option(
    "--hardware",
    metavar="NAME|FILE",
    help="The chip to plan for: tpu-v4, tpu-v5e, tpu-v5p, tpu-v6e, tpu7x, a100, h100, h200, b200, gb200, "
    "or a YAML file's.",
)
everything = click.option("--all", "everything", is_flag=True, help="Show every row, not just the largest.")
compile_for = click.option(
    "--compile-for", metavar="CHIP", help="Use the real compiler of this --hardware preset."
)
topology = click.option(
    "--topology", metavar="AxB[xC]", help="The chips of a TPU slice, or hosts x GPUs to compile for."
)
compiler_flag = click.option(
    "--compiler-flag", multiple=True, metavar="NAME=VALUE", help="Pass the compiler a flag."
)
compile_seconds = click.option(
    "--compile-seconds",
    type=Amount(most=1e6),
    help="How long the compiler may take. [default: 1800]",
)
partition_only = click.option(
    "--partition-only", is_flag=True, help="Stop the compiler after its partitioner, which takes seconds."
)


def _together(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


compiler = _together(compile_for, topology, compiler_flag, compile_seconds)
page = _together(html, no_source)
reading = _together(devices, limit, identity, user_package)
what_if = _together(sets, mesh)
