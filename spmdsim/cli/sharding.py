"""`spmdsim sharding`: spell, draw and compare shardings. It never imports jax."""

import re
from collections.abc import Sequence

import click

from spmdsim.cli import flags
from spmdsim.report.sharding import print_shardings, shardings_json
from spmdsim.report.terminal import print_json
from spmdsim.sharding import Mesh, Sharding
from spmdsim.sharding.holdings import difference
from spmdsim.sharding.placement import as_mesh, parse_sharding
from spmdsim.sharding.tiles import is_anonymous
from spmdsim.support.errors import InputError, SpmdsimError


@click.command()
@click.argument("texts", nargs=-1, required=True, metavar="TEXT...", help="V1, V2, V3, Shardy or P(...).")
@click.option("--mesh", metavar="AXIS=N,...", help="The mesh of a P(...) or an @mesh.")
@click.option("--shape", metavar="N,...", help="Label tiles with index ranges.")
@click.option("--to", metavar="NOTATION", help="Print only v1, v2, v3, shardy or spec.")
@flags.json
def command(texts: Sequence[str], mesh: str | None, shape: str | None, to: str | None, json: bool) -> None:
    """Spell a sharding in every notation and draw its tiles; given more, compare each with the first."""
    if to and json:
        raise InputError("--to prints bare text", "Leave it out: --json has every spelling.")
    sizes = None if shape is None else _parse_shape(shape)
    given = as_mesh(mesh) or _first_named_mesh(texts)
    placements = []
    for number, text in enumerate(texts, 1):
        try:
            placements.append(parse_sharding(text, given, None if sizes is None else len(sizes)))
        except SpmdsimError as error:
            raise error.at(f"sharding {number}" if len(texts) > 1 else "") from None
    if to:
        print("\n".join(placement.to(to) for placement in placements))
        return
    differences = [difference(placements[0], other) for other in placements[1:]]
    if json:
        print_json("sharding", shardings_json(placements, differences))
    else:
        print_shardings(placements, differences, sizes)


def _parse_shape(text: str) -> list[int]:
    sizes = re.split(r"\s*[,x]\s*", text.strip("[]() ,")) if text.strip("[]() ,") else []
    if not all(re.fullmatch(r"[0-9]{1,18}", size) for size in sizes):
        raise InputError(f"cannot read the shape {text!r}", "Write it like 16,32.", "--shape")
    return list(map(int, sizes))


def _first_named_mesh(texts: Sequence[str]) -> Mesh | None:
    """A text that has no axis names of its own borrows another's."""
    for text in texts:
        try:
            placement = parse_sharding(text)
        except SpmdsimError:
            continue  # it may need the mesh; if it is wrong, the caller says so
        if isinstance(placement.written, Sharding) and not is_anonymous(placement.written.mesh):
            return placement.written.mesh
    return None
