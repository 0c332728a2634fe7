"""From the options that choose a real compiler, to that compiler and what it makes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from spmdsim.report.terminal import working
from spmdsim.support.errors import InputError

if TYPE_CHECKING:
    from spmdsim.api.program import Program
    from spmdsim.spmd.program import DeviceProgram
    from spmdsim.xla.compilers import Target


def parse_target(
    chip: str | None,
    topology: str | None,
    flags: Sequence[str],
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
    for flag in flags:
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
