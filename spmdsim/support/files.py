"""Write files so that nothing is ever lost."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from spmdsim.support.errors import InputError


def python_target(program: str) -> tuple[str, str] | None:
    """The file and the function, if this is like `train.py:step`."""
    found = re.fullmatch(r"(.+\.py)(?::(\S*))?", program.strip())
    return (found[1], found[2] or "") if found else None


def split_entry(path: Path) -> tuple[Path, str]:
    """`log.txt:jit_step` is a file and an entry in it, unless a file has that whole name."""
    parts = str(path).split(":")
    for count in range(len(parts), 0, -1):
        if parts[count - 1] and os.path.exists(file := ":".join(parts[:count])):
            return Path(file), ":".join(parts[count:])
    return path, ""


def require_not_an_input(path: Path, inputs: Iterable[Path]) -> None:
    for source in (split_entry(own)[0] for own in inputs):
        if os.path.exists(path) and os.path.exists(source) and path.samefile(source):
            raise InputError(
                "this would overwrite an input", "Choose another name for the output.", str(path)
            )


def write_file(path: Path, content: str | bytes, inputs: Iterable[Path] = ()) -> None:
    """The file gets all of `content` or stays as it was. It may not be one of `inputs`."""
    require_not_an_input(path, inputs)
    data = content.encode() if isinstance(content, str) else content
    target = Path(os.path.realpath(path))
    draft = target.parent / f".spmdsim.{os.urandom(4).hex()}"
    try:
        if path.exists() and not path.is_file():  # a device or a pipe cannot be replaced
            path.write_bytes(data)
            return
        with draft.open("xb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except BrokenPipeError:
        pass  # its reader has all that it wants
    except OSError as error:
        remedy = "Check the path, and the space that is left there."
        raise InputError(f"cannot write the file: {error.strerror}", remedy, str(path)) from None
    finally:
        if os.path.exists(draft):
            draft.unlink()
