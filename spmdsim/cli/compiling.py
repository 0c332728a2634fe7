"""The options that choose a real compiler, which `plan`, `diff` and `run` share."""

from typing import TYPE_CHECKING, Annotated

import typer

from spmdsim.report.terminal import working
from spmdsim.support.errors import InputError

if TYPE_CHECKING:
    from spmdsim.api.program import Program
    from spmdsim.spmd.program import DeviceProgram
    from spmdsim.xla.compilers import Target

CompileFor = Annotated[
    str | None,
    typer.Option("--compile-for", metavar="CHIP", help="Use the real compiler of this --hardware preset."),
]
Topology = Annotated[
    str | None,
    typer.Option(
        "--topology", metavar="AxB[xC]", help="The chips of a TPU slice, or hosts x GPUs to compile for."
    ),
]
CompilerFlag = Annotated[
    list[str] | None, typer.Option("--compiler-flag", metavar="NAME=VALUE", help="Pass the compiler a flag.")
]
CompileSeconds = Annotated[
    float | None,
    typer.Option("--compile-seconds", min=0, max=1e6, help="How long the compiler may take. [default: 1800]"),
]
PartitionOnly = Annotated[
    bool,
    typer.Option("--partition-only", help="Stop the compiler after its partitioner, which takes seconds."),
]


def parse_target(
    chip: str | None,
    topology: str | None,
    flags: list[str] | None,
    seconds: float | None,
    partition_only: bool = False,
) -> "Target | None":
    if chip is None:
        given = {"--topology": topology, "--compiler-flag": flags, "--compile-seconds": seconds}
        for option, value in (given | {"--partition-only": partition_only}).items():
            if value:
                raise InputError("no compiler is chosen", "Add --compile-for CHIP.", option)
        return None

    from spmdsim.xla.compilers import Target, stay_on_cpu

    settings = []
    for flag in flags or ():
        name, equals, value = flag.lstrip("-").partition("=")
        settings.append((name, value if equals else "true"))
    target = Target(chip.lower(), topology, settings, partition_only, seconds or Target.seconds)
    target.versions()  # a missing package is reported before any work is done
    stay_on_cpu()
    return target


def compiled(program: "Program", target: "Target") -> "DeviceProgram":
    from spmdsim.xla.compilers import compile_for

    with working(f"{'Partitioning' if target.partition_only else 'Compiling'} for {target.chip}"):
        return compile_for(program.source, target)
