"""A sharding's spellings, a drawing of its tiles, and a comparison of two."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from spmdsim.report.console import coloured, counted, table
from spmdsim.report.terminal import make_console
from spmdsim.sharding import Mesh, Sharding
from spmdsim.sharding.holdings import Difference, Holding, Holdings, device_count
from spmdsim.sharding.placement import NOTATIONS, Placement
from spmdsim.support.errors import SpmdsimError

Shape = Sequence[int] | None

_TITLES = {"v1": "V1", "v2": "V2", "v3": "V3", "shardy": "Shardy", "spec": "JAX"}
_MEANINGS = {
    "unknown": "The sharding is left to propagation.",
    "manual": "Every device holds a tensor of its own.",
    "unreduced": "Every device holds one part of a pending reduction.",
}
_LONG_LIST = re.compile(r"((?:\d+, ?){8})(?:\d+, ?){24,}(\d+)")
_MAX_WIDTH = 100
_MAX_SHOWN = 16
_MAX_COMPARED = 8


def print_shardings(placements: list[Placement], differences: list[Difference | None], shape: Shape) -> None:
    """`differences` compares each later placement with the first."""
    console = make_console()
    for number, placement in enumerate(placements, 1):
        heading = f"sharding {number}" if len(placements) > 1 else ""
        if placement.is_tuple:
            console.print(Text(f"{heading}: a tuple" if heading else "a tuple", "bold"))
            _print_spellings(console, placement)
            for index, element in enumerate(placement.elements):
                console.print(Text(f"\nelement {index}", "bold"))
                _print_tiles(console, element, None)
        else:
            if heading:
                console.print(Text(heading, "bold"))
            _print_spellings(console, placement)
            console.print()
            _print_tiles(console, placement, shape)
        if len(placements) > 1:
            console.print()
    for number, found in enumerate(differences, 2):
        _print_difference(console, number, found, shape)


def shardings_json(placements: list[Placement], differences: list[Difference | None]) -> dict[str, Any]:
    comparisons = [
        {
            "equal": not found,
            "reasons": found.reasons if found else [],
            "devices": found.devices if found else [],
        }
        for found in differences
    ]
    return {"shardings": list(map(_placement_json, placements)), "comparisons": comparisons}


def _placement_json(placement: Placement) -> dict[str, Any]:
    spellings = _spellings(placement)
    holdings = Holdings.of(placement)
    named = placement.written if isinstance(placement.written, Sharding) else None
    return {
        "spellings": {key: text if isinstance(text, str) else None for key, text in spellings.items()},
        "unspellable": {key: error.cause for key, error in spellings.items() if not isinstance(error, str)},
        "mesh": named and named.mesh.sizes,
        "tiles": named and named.tiles,
        "holders": holdings and holdings.box.tolist(),
        "elements": list(map(_placement_json, placement.elements)) if placement.is_tuple else None,
    }


def _spellings(placement: Placement) -> dict[str, str | SpmdsimError]:
    spellings: dict[str, str | SpmdsimError] = {}
    for notation in NOTATIONS:
        try:
            spellings[notation] = placement.to(notation)
        except SpmdsimError as error:
            spellings[notation] = error
    return spellings


def _print_spellings(console: Console, placement: Placement) -> None:
    mesh = placement.written.mesh if isinstance(placement.written, Sharding) else Mesh()
    for notation, text in _spellings(placement).items():
        line = Text(f"{_TITLES[notation]:<8}", "dim")
        if isinstance(text, str):
            shown = coloured(_LONG_LIST.sub(r"\1...\2", text), mesh)
            if notation == "spec" and mesh.shape:
                shown.append(f"  on {mesh}{' with the device order above' * bool(mesh.device_ids)}", "dim")
        else:
            shown = Text(f"none: {text.cause}", "dim")
        console.print(Text.assemble(line, shown), soft_wrap=True)


def _print_tiles(console: Console, placement: Placement, shape: Shape) -> None:
    holdings = Holdings.of(placement)
    if holdings is None:
        count = device_count(placement)
        console.print(f"{count:,} devices are too many to draw." if count else _meaning(placement))
        return
    assert isinstance(placement.written, Sharding)
    tiles, groups, parts, replicas = holdings.box.shape
    split = f" ({' x '.join(map(str, holdings.tiles))})" if len(holdings.tiles) > 1 and tiles > 1 else ""
    console.print(f"{counted(tiles, 'tile')}{split}, each on {counted(groups * parts * replicas, 'device')}")
    if groups > 1:
        console.print(f"| separates the {groups:,} manual groups, each with a tensor of its own")
    if parts > 1:
        console.print(
            f"+ joins the {parts:,} unreduced parts, still to be combined by {placement.written.reducer}"
        )
    console.print(_drawing(holdings, shape, min(console.width, _MAX_WIDTH)))


def _meaning(placement: Placement) -> str:
    """For a sharding that names no devices."""
    state = str(placement)
    return next((text for word, text in _MEANINGS.items() if word in state), "Every device holds the whole.")


def tile_columns(holdings: Holdings) -> list[list[str]]:
    """The drawing's text where there is no lack of room."""
    *down, across = [dim for dim, count in enumerate(holdings.tiles) if count > 1] or [-1]
    if across < 0 or (across == 0 and len(holdings.tiles) > 1):
        return _columns(holdings, None, [0] * (across == 0), None, 1)
    return _columns(holdings, None, down, across, _MAX_SHOWN)


def _drawing(holdings: Holdings, shape: Shape, width: int) -> Table:
    """The last split dim runs across if it fits, and the others down, so that any rank goes on a page."""
    split = [dim for dim, count in enumerate(holdings.tiles) if count > 1]
    layouts = [(split, 1)]
    if split and (split[-1] > 0 or len(holdings.tiles) == 1):
        widest = min(holdings.tiles[split[-1]], _MAX_SHOWN)
        layouts = [(split[:-1], limit) for limit in range(widest, 1, -1)] + layouts
    for down, limit in layouts:
        columns = _columns(holdings, shape, down, split[-1] if down != split else None, limit)
        if sum(max(map(len, column)) + 3 for column in columns) < width:
            break
    headers, *rows = zip(*columns)
    drawing = Table(box=box.SQUARE, show_header=any(headers), header_style="dim", show_lines=len(rows) <= 8)
    for index, header in enumerate(headers):
        drawing.add_column(
            header, justify="center", overflow="fold", style="dim" if down and not index else ""
        )
    for cells in rows:
        drawing.add_row(*map(Text, cells))
    return drawing


def _columns(
    holdings: Holdings, shape: Shape, down: list[int], across: int | None, limit: int
) -> list[list[str]]:
    """The text of the row labels and of at most `limit` columns of tiles, each under its header."""
    counts = holdings.tiles
    grid = holdings.box.reshape(-1, 1 if across is None else counts[across], *holdings.box.shape[1:])
    rows = _abridged(len(grid), _MAX_SHOWN)

    def span(dim: int, index: int) -> str:
        return str(index) if shape is None else _range(index, counts[dim], shape[dim])

    def label(row: int) -> str:
        return ",".join(map(span, down, map(int, np.unravel_index(row, [counts[dim] for dim in down]))))

    def column(index: int | None) -> list[str]:
        if index is None:
            return ["..."] * (len(rows) + 1)
        header = "" if across is None else f"{f'dim {across}: ' * (index == 0)}{span(across, index)}"
        return [header, *("..." if row is None else _holders(grid[row, index]) for row in rows)]

    columns = list(map(column, _abridged(grid.shape[1], limit)))
    if down:
        title = f"dim{'s' * (len(down) > 1)} {','.join(map(str, down))}"
        columns.insert(0, [title, *("..." if row is None else label(row) for row in rows)])
    return columns


def _abridged(count: int, limit: int) -> list[int | None]:
    """The indices to show. None stands for those that are left out."""
    if count <= limit:
        return list(range(count))
    return [*range(min(limit, 8) - 1), None, count - 1]


def _holders(devices: np.ndarray) -> str:
    """One tile's devices, by manual group and unreduced part."""

    def joined(texts: Callable[[int], str], count: int, mark: str) -> str:
        return mark.join("..." if i is None else texts(i) for i in _abridged(count, 4 if count <= 4 else 2))

    def group(index: int) -> str:
        return joined(lambda part: _id_list(devices[index, part].tolist()), devices.shape[1], " + ")

    return joined(group, len(devices), " | ")


def _id_list(ids: list[int]) -> str:
    steps = set(np.diff(ids).tolist())
    if len(ids) > 2 and steps == {1}:
        return f"{ids[0]}-{ids[-1]}"
    if len(ids) > 4 and len(steps) == 1:
        return f"{ids[0]},{ids[1]},..,{ids[-1]}"
    listed = ",".join(map(str, ids[:4]))
    return listed if len(ids) <= 4 else f"{listed} and {len(ids) - 4:,} more"


def _range(index: int, count: int, size: int) -> str:
    """Shards are rounded up, so the last ones may be short or empty."""
    step = math.ceil(size / count)
    return f"{min(index * step, size)}:{min((index + 1) * step, size)}"


def _print_difference(console: Console, number: int, found: Difference | None, shape: Shape) -> None:
    if found is None:
        console.print(
            Text(f"1 and {number} are equal: every device holds the same part in the same state.", "green")
        )
        return
    where = f" on {counted(len(found.devices), 'device')}" if found.devices else ""
    console.print(Text(f"1 and {number} differ{where}:", "bold red"))
    for reason in found.reasons:
        console.print(f"  {reason}")
    if found.holdings and found.devices:
        listing = table("device", "under 1", f"under {number}", right=["device"])
        for device in found.devices[:_MAX_COMPARED]:
            listing.add_row(str(device), *(_held(h.held_by(device), h.tiles, shape) for h in found.holdings))
        console.print(listing)
        if len(found.devices) > _MAX_COMPARED:
            console.print(f"... and {len(found.devices) - _MAX_COMPARED:,} more; --json lists them all.")


def _held(holding: Holding | None, counts: tuple[int, ...], shape: Shape) -> str:
    if holding is None:
        return "nothing"
    if math.prod(counts) == 1:
        text = "the whole"
    elif shape is None or len(shape) != len(counts):
        text = f"tile ({', '.join(map(str, holding.tile))}) of {' x '.join(map(str, counts))}"
    else:
        text = f"[{', '.join(map(_range, holding.tile, counts, shape))}]"
    marks = (("manual group", holding.group), ("unreduced part", holding.part))
    return ", ".join([text, *(f"{name} {index}" for name, index in marks if index is not None)])
