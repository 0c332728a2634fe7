"""What all reports share: colours, tables and units."""

import re
from collections.abc import Iterable

from rich import box
from rich.table import Table
from rich.text import Text

from spmdsim.sharding import Mesh, Sharding, spell
from spmdsim.support.text import visible

_AXIS_COLOURS = ("cyan", "magenta", "green", "yellow", "blue", "red")


def axis_colour(name: str, mesh: Mesh) -> str:
    names = list(mesh.sizes)
    return _AXIS_COLOURS[names.index(name) % len(_AXIS_COLOURS)] if name in names else ""


def coloured(text: str, mesh: Mesh) -> Text:
    """`text` with each quoted axis name in that axis's colour."""
    result = Text(text)
    for name in mesh.sizes:
        result.highlight_regex(rf"'{re.escape(name)}(:\(\d+\)\d+)?'", axis_colour(name, mesh))
    return result


def spec_text(sharding: Sharding | None) -> Text:
    return coloured(spell.spec(sharding), sharding.mesh if sharding else Mesh())


def shown_axes(mesh: Mesh) -> tuple[tuple[str, int], ...]:
    """Headers leave out the axes of size 1, of which MaxText has a dozen."""
    return tuple(axis for axis in mesh.shape if axis[1] > 1) or mesh.shape[:1]


def mesh_text(mesh: Mesh) -> str:
    return visible(str(Mesh(shown_axes(mesh))))


def axes_text(axes: Iterable[str] | None, mesh: Mesh) -> Text:
    if axes is None:
        return Text("irregular groups")
    return Text(", ").join(Text(visible(axis), axis_colour(axis.partition(":(")[0], mesh)) for axis in axes)


def table(*columns: str, right: Iterable[str] = ()) -> Table:
    """A table in the house style. Cells wrap rather than lose text."""
    result = Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="dim", collapse_padding=True
    )
    for column in columns:
        result.add_column(column, justify="right" if column in right else "left", overflow="fold")
    return result


def size_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(count) < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
