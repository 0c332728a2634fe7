"""The command line. Commands import what they need when they run, so `--help` starts without jax."""

import atexit
import gc
import sys
import traceback
from glob import glob
from importlib import import_module
from pathlib import Path

import typer

from spmdsim.cli.streams import guarded_errors, guarded_output
from spmdsim.report.terminal import print_error
from spmdsim.support.accelerators import keep_to_the_cpu
from spmdsim.support.errors import ReplicaError, SpmdsimError, out_of_memory

_COMMANDS = ("run", "verify", "plan", "search", "trace", "explain", "diff", "convert", "sharding", "init")

app = typer.Typer(
    help="Propagate, partition, run and explain sharded tensor programs, for any number of devices.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback()
def _before_any_command(context: typer.Context) -> None:
    if context.invoked_subcommand != "run":  # the others only plan
        keep_to_the_cpu()


for _name in _COMMANDS:
    app.command(_name)(import_module(f"spmdsim.cli.{_name}").command)


def main(arguments: list[str] | None = None) -> int:
    """The exit status is 0 if all is well, 1 if a check failed, and 2 if the input or the usage is wrong."""
    atexit.register(gc.freeze)  # or Python spends seconds taking a large graph apart, only to exit
    if arguments is None:  # the process is ours, and most of what it makes, modules and graphs, stays alive
        gc.set_threshold(200_000)
    _hide_idle_libtpu()
    with guarded_errors():
        try:
            with guarded_output():
                app(arguments, prog_name="spmdsim")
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


def _unforeseen(error: Exception) -> SpmdsimError:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return SpmdsimError(
        f"spmdsim failed on this input, in {Path(frame.filename).name}:{frame.lineno}: {error!r:.400}",
        "That is a bug of ours. Please report it, with the traceback from `python -X dev -m spmdsim ...`.",
    )


def _hide_idle_libtpu() -> None:
    """With no TPU here, it is only for compiling. If JAX started it, it would ask a cloud server."""
    if not (glob("/dev/accel*") or glob("/dev/vfio/[0-9]*")):
        sys.modules.setdefault("libtpu", None)  # type: ignore[arg-type]
