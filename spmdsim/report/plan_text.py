"""The phrases, units and layout that the reports of `plan` and `diff` share."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.padding import Padding
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from spmdsim.report.console import axes_text, size_text
from spmdsim.sharding import Mesh

Part = tuple[RenderableType, int]
"""Something to show, and its indent."""


def show(console: Console, part: RenderableType, indent: int = 0) -> None:
    """Print with a margin that wrapped lines keep too."""
    console.print(_indented(part, indent, console.width))


def _indented(part: RenderableType, indent: int, width: int) -> RenderableType:
    """rich's `Padding` lays its content out twice, which a table or a single line does not need."""
    is_line = isinstance(part, Text) and part.plain.isprintable() and 0 < part.cell_len <= width - indent
    if is_line or (isinstance(part, Table) and part.row_count):
        return _Indented(part, indent)
    return Padding(part, (0, 0, 0, indent), expand=False)


@dataclass(frozen=True)
class _Indented:
    part: RenderableType
    indent: int

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if isinstance(self.part, Text):
            lines = [list(Text().append(self.part).render(console))]
        else:
            narrower = options.update_width(options.max_width - self.indent)
            lines = console.render_lines(self.part, narrower, pad=False)
        margin = [Segment(" " * self.indent)] * bool(self.indent)
        for line in lines:
            yield from (*margin, *line, Segment.line())


def show_heading(console: Console, heading: str, style: str = "bold") -> None:
    show(console, Text(f"\n{heading}", style))


def show_sections(console: Console, *sections: tuple[str, Iterable[Part]]) -> None:
    """Each heading with its parts, unless it has none."""
    for heading, parts in sections:
        if shown := list(parts):
            show_heading(console, heading)
            width = console.width
            console.print(Group(*[_indented(part, indent, width) for part, indent in shown]))


def show_notes(console: Console, notes: Sequence[str]) -> None:
    for note in notes:
        console.print(Text.assemble(("note: ", "bold yellow"), note))


def more_text(count: int, bytes: float = 0) -> Text:
    size = f", {size_text(bytes)}" if bytes else ""
    return Text(f"and {count:,} more{size} (see --all)", "dim")


def more(count: int, bytes: float = 0, indent: int = 2) -> Iterator[Part]:
    if count:
        yield more_text(count, bytes), indent


def source_text(source: Sequence[str]) -> str:
    return " from ".join(source)


def kind_text(kind: str, axes: Sequence[str] | None, mesh: Mesh, runs: int = 1) -> Text:
    times = f"{runs:,} x " * (runs != 1)
    return Text.assemble(f"{times}{kind} over ", "one device" if axes == () else axes_text(axes, mesh))


def flops_text(count: float) -> str:
    for prefix in ("", "k", "M", "G", "T", "P"):
        if count < 1000 or prefix == "P":
            break
        count /= 1000
    return f"{count:.1f} {prefix}FLOP" if prefix else f"{count:.0f} FLOP"


def seconds_text(seconds: float) -> str:
    for unit in ("s", "ms", "us", "ns"):
        if seconds >= 1 or not seconds or unit == "ns":
            break
        seconds *= 1000
    return f"{seconds:.1f} {unit}"
