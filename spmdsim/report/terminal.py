"""Where reports go: the console, the JSON envelope, errors and progress. A command starts with no more."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.segment import Segment
from rich.text import Text

from spmdsim.support.errors import SpmdsimError
from spmdsim.support.text import visible

JSON_VERSION = 1

_PIPED_WIDTH = 120


class _Console(Console):
    def _render_buffer(self, buffer: Iterable[Segment]) -> str:
        """rich passes on the escapes in a user's text, and pads lines with spaces even in a pipe."""
        text = super()._render_buffer(map(_as_text, buffer))
        return text if self.is_terminal else re.sub(r" +\n", "\n", text)


def _as_text(segment: Segment) -> Segment:
    return (
        segment
        if segment.control
        else segment._replace(text="\n".join(map(visible, segment.text.split("\n"))))
    )


def make_console(stderr: bool = False, **options: Any) -> Console:
    """Markup is off, so that a name such as `p['down']` or `[bold]` prints as it is."""
    console = _Console(stderr=stderr, markup=False, emoji=False, highlight=False, **options)
    if not console.is_terminal and "width" not in options:
        console.width = max(console.width, _PIPED_WIDTH)
    return console


def json_text(kind: str, body: dict[str, Any]) -> str:
    return json.dumps({"version": JSON_VERSION, "kind": kind, **body}, indent=2, allow_nan=False) + "\n"


def print_json(kind: str, body: dict[str, Any]) -> None:
    sys.stdout.write(json_text(kind, body))


def print_error(error: SpmdsimError) -> None:
    place = f"{visible(error.place)}: " if error.place else ""
    text = Text.assemble(("error: ", "bold red"), (place, "bold"), error.cause)
    make_console(stderr=True).print(
        text + Text(f"\n  {error.remedy}" if error.remedy else ""), soft_wrap=True
    )


@contextmanager
def working(description: str) -> Iterator[Callable[[str], None]]:
    """A progress bar on a terminal, for as long as the block runs. It leaves no trace.

    The block gets a function that changes the description.
    """
    console = make_console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(visible(description), total=None)
        with redirect_stdout(sys.stderr):  # what a user's function prints is no part of a report
            yield lambda doing: progress.update(task, description=visible(doing))
