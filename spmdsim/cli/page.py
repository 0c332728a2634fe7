"""`--html`, which several commands share."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from spmdsim.report.terminal import working
from spmdsim.support.errors import InputError
from spmdsim.support.files import require_not_an_input, write_file

if TYPE_CHECKING:
    from spmdsim.report.page.document import Page


@dataclass(frozen=True)
class PageFile:
    path: Path
    with_source: bool
    inputs: list[Path]

    def write(self, page: "Callable[[], Page]") -> None:
        with working("Drawing the page"):
            write_file(self.path, page().html(self.with_source), self.inputs)


def page_file(path: Path | None, no_source: bool, *inputs: Path | str | None) -> PageFile | None:
    """Refuses a bad path before the work is done, not after."""
    if path is None:
        if no_source:
            raise InputError("no page is asked for", "Add --html FILE.", "--no-source")
        return None
    if not path.resolve().parent.is_dir():
        raise InputError(f"there is no folder {path.parent}", "Make it first.", "--html")
    protected = [Path(own) for own in inputs if own]
    require_not_an_input(path, protected)
    return PageFile(path, not no_source, protected)
