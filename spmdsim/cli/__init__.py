"""The command line. Commands import what they need when they run, so `--help` starts without jax."""

import atexit
import gc
import sys
from glob import glob


def main(arguments: list[str] | None = None) -> int:
    """The exit status is 0 if all is well, 1 if a check failed, and 2 if the input or the usage is wrong."""
    atexit.register(gc.freeze)  # or Python spends seconds taking a large graph apart, only to exit
    if arguments is None:  # the process is ours, and most of what it makes, modules and graphs, stays alive
        gc.set_threshold(500_000)  # above the 350,000 objects that the imports make, with jax
    _hide_idle_libtpu()
    from spmdsim.cli.app import dispatch  # only now, or the collector would keep visiting click and rich

    return dispatch(arguments)


def _hide_idle_libtpu() -> None:
    """With no TPU here, it is only for compiling. If JAX started it, it would ask a cloud server."""
    if not (glob("/dev/accel*") or glob("/dev/vfio/[0-9]*")):
        sys.modules.setdefault("libtpu", None)  # type: ignore[arg-type]
