"""The commands under one name, and how their failures become a message and an exit status."""

import os
import sys
import traceback
from importlib import import_module
from pathlib import Path

import click

from spmdsim.cli.streams import guarded_errors, guarded_output
from spmdsim.report.terminal import print_error
from spmdsim.support.accelerators import keep_to_the_cpu
from spmdsim.support.errors import ReplicaError, SpmdsimError, out_of_memory

_COMMANDS = ("run", "verify", "plan", "search", "trace", "explain", "diff", "convert", "sharding", "init")


def dispatch(arguments: list[str] | None) -> int:
    with guarded_errors():
        try:
            with guarded_output():
                _app(sys.argv[1:] if arguments is None else arguments)(arguments, prog_name="spmdsim")
        except SystemExit as stop:
            return int(stop.code or 0)
        except SpmdsimError as error:
            print_error(error)
            return 1 if isinstance(error, ReplicaError) else 2
        except MemoryError as error:
            print_error(out_of_memory(error))
            return 2
        except Exception as error:
            if arguments is not None or sys.flags.dev_mode:  # a programmer is there to read the traceback
                raise
            print_error(_unforeseen(error))
            return 2
    return 0


class _Commands(click.Group):
    def list_commands(self, context: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, context: click.Context) -> object:
        try:
            return super().invoke(context)
        except KeyboardInterrupt:  # click would exit with 1, which says that a check failed
            raise SystemExit(130) from None


def _app(arguments: list[str]) -> click.Group:
    """With only the command that the arguments name, if they name one, since each takes time to import."""
    names = [first for first in arguments[:1] if first in _COMMANDS] or _COMMANDS
    return _Commands(
        commands={name: import_module(f"spmdsim.cli.{name}").command for name in names},
        callback=_before_any_command,
        help="Propagate, partition, run and explain sharded tensor programs, for any number of devices.",
    )


@click.pass_context
def _before_any_command(context: click.Context) -> None:
    if context.invoked_subcommand != "run":  # the others only plan
        keep_to_the_cpu()
        if "numpy" not in sys.modules:  # its idle BLAS threads would spin on the core that the parser needs
            os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def _unforeseen(error: Exception) -> SpmdsimError:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return SpmdsimError(
        f"spmdsim failed on this input, in {Path(frame.filename).name}:{frame.lineno}: {error!r:.400}",
        "That is a bug of ours. Please report it, with the traceback from `python -X dev -m spmdsim ...`.",
    )
