"""`spmdsim search`."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from spmdsim.cli import compiling, flags
from spmdsim.cli.options import parse_hardware, parse_limits, parse_what_if
from spmdsim.cli.page import page_file
from spmdsim.report.terminal import make_console, print_json, working
from spmdsim.support.errors import InputError
from spmdsim.support.files import require_not_an_input, write_file

if TYPE_CHECKING:
    from spmdsim.api.program import Program

_BYTES = re.compile(r"\s*(\d*\.?\d+(?:e\+?\d{1,2})?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


@click.command()
@flags.file
@flags.hardware
@click.option(
    "--max-memory", metavar="BYTES", help="The most memory at the peak, as in 40GiB. [default: the chip's]"
)
@click.option(
    "--chips", type=click.IntRange(min=2), help="Search the shapes of a mesh of this many devices too."
)
@click.option(
    "--pin", multiple=True, metavar="VALUE", help="Keep the annotation of an argument, a pattern or a line."
)
@click.option(
    "--any-traffic", is_flag=True, help="Take the fastest plan, even if it sends more to gain under 10%."
)
@flags.what_if
@click.option("-o", "--output", type=flags.PATH, help="Write the annotated module here.")
@click.option(
    "--budget",
    type=flags.Amount(),
    default=50,
    show_default=True,
    metavar="SECONDS",
    help="Give the best so far after this long.",
)
@flags.compiler
@click.option(
    "--slices", type=click.IntRange(min=1), help="How many TPU slices or GPU nodes the first mesh axes span."
)
@flags.everything
@flags.reading
@flags.json
@flags.page
def command(
    file: Path,
    hardware: str | None,
    max_memory: str | None,
    chips: int | None,
    pin: Sequence[str],
    any_traffic: bool,
    sets: Sequence[str],
    mesh: str | None,
    output: Path | None,
    budget: float,
    compile_for: str | None,
    topology: str | None,
    compiler_flag: Sequence[str],
    compile_seconds: float | None,
    slices: int | None,
    everything: bool,
    devices: int | None,
    limit: Sequence[str],
    identity: Sequence[str],
    user_package: Sequence[str],
    json: bool,
    html: Path | None,
    no_source: bool,
) -> None:
    """Find the shardings with the least step time that fit in memory. Needs no annotations."""
    from spmdsim.api.overrides import apply_overrides
    from spmdsim.report.search import print_search
    from spmdsim.report.search_json import search_json
    from spmdsim.scenario.jobs import build_job, read_source
    from spmdsim.search.finder import Request, confirm, search
    from spmdsim.source.lines import count_as_users

    if not (choice := hardware or compile_for):
        raise InputError("no chip is chosen, so there is no step time to minimise", "Add --hardware CHIP.")
    target = compiling.parse_target(
        compile_for, topology if compile_for else None, compiler_flag, compile_seconds
    )
    chip = parse_hardware(choice, topology, is_compiled=bool(target))
    most = None if max_memory is None else parse_bytes(max_memory)
    assert chip is not None
    what_if, inputs = parse_what_if(sets, mesh), [file, Path(choice)]
    page = page_file(html, no_source, *inputs)
    if html and output and html.resolve() == output.resolve():
        raise InputError("two outputs have the same path", "Give each its own.", "--output and --html")
    if output:
        require_not_an_input(output, inputs)
    with working("Reading") as say:
        source = read_source(file, parse_limits(limit), identity)
        is_traced = bool(source.scenario) or source.function is not None

        def opened(sizes: Mapping[str, int], count: int | None) -> "Program":
            changed = replace(what_if, mesh=sizes)
            job = build_job(source, count, changed if is_traced else parse_what_if((), None), chip.chip)
            inputs.extend(job.files)
            # An axis that no annotation names is of use here, since the search brings its own.
            program = job.program if is_traced else apply_overrides(job.program, changed, complete=False)
            count_as_users(program.source, user_package)
            return program

        def retrace(sizes: Mapping[str, int]) -> "Program":
            return opened(sizes, math.prod(sizes.values()) if source.function is not None else None)

        program = opened(what_if.mesh, devices)
        pins = [*pin, *(name for name, _ in what_if.specs)]
        found = search(
            program,
            Request(chip, most, chips, pins, budget, slices, any_traffic, say),
            retrace if is_traced else None,
        )
        if output:
            write_file(output, found.to_stablehlo(), inputs)
        if target:
            say(f"Compiling for {target.chip}")
            is_comparable = found.written and program.source.devices == found.plan.annotated.devices
            found.compiled = confirm(found, program.source if is_comparable else None, target)
    if page:
        from spmdsim.report.page.search import search_page

        replace(page, inputs=inputs).write(lambda: search_page(found))
    if json:
        print_json("search", search_json(found))
    else:
        print_search(make_console(), found, everything, output)
    compiled = found.compiled
    may_fit = compiled.best.fits if compiled and compiled.best else found.best.fits or found.is_too_close
    if (compiled and compiled.failure) or not may_fit:
        raise SystemExit(1)


def parse_bytes(text: str) -> int:
    if not (found := _BYTES.fullmatch(text)):
        raise InputError(
            f"cannot read {text!r} as a size", "Write it like 40GiB, 40GB or 4e10.", "--max-memory"
        )
    power = "kmgt".index(found[2].lower()) + 1 if found[2] else 0
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)
