"""Whether a program fits a chip, given how far the estimate has been from the compilers."""

from enum import Enum
from typing import TYPE_CHECKING, NamedTuple

from spmdsim.analysis.costs.memory.timeline import Memory
from spmdsim.analysis.costs.xla_gathers import possible_gather_bytes
from spmdsim.analysis.roles import Roles
from spmdsim.spmd.program import DeviceProgram

if TYPE_CHECKING:  # it brings pydantic
    from spmdsim.analysis.costs.hardware import Hardware

_USABLE_SHARE = {"tpu": 0.96, "gpu": 0.95}
"""A TPU's runtime keeps up to 4% for itself. On a GPU, CUDA and NCCL allocate outside XLA's pool."""
GPU_DEFAULT_SHARE = 0.75
"""What JAX lets XLA take, unless XLA_PYTHON_CLIENT_MEM_FRACTION says more."""

# Each of these multiplies the temporaries, since arguments and results are known exactly. They come from
# benchmarks/memory_error.py.
_MOST = {"tpu": 1.9, "gpu": 1.3}
"""Our error, and what a compiler allocates beyond what is alive at once."""
_BESIDE_A_COPY = 1.15
_LEAST, _LEAST_IF_COMPILED = 0.5, 0.95
"""A compiler that is short of memory computes values again."""


class Verdict(Enum):
    FITS = "fits"
    TOO_CLOSE = "too close to call"
    DOES_NOT_FIT = "does not fit"


class Fit(NamedTuple):
    least_bytes: int
    most_bytes: int
    """The range of what the compiler may allocate."""
    usable_bytes: int
    gather_bytes: int = 0
    """The part of `most_bytes` that is for values which XLA may gather, and we keep split."""

    @property
    def verdict(self) -> Verdict:
        if self.most_bytes <= self.usable_bytes:
            return Verdict.FITS
        return Verdict.DOES_NOT_FIT if self.least_bytes > self.usable_bytes else Verdict.TOO_CLOSE


def judge_fit(program: DeviceProgram, memory: Memory, slack: int, roles: Roles, hardware: "Hardware") -> Fit:
    """`slack` is what another order of the kernels may add."""
    platform = hardware.platform or ""
    usable = int(hardware.memory_bytes * _USABLE_SHARE.get(platform, min(_USABLE_SHARE.values())))
    if stated := program.memory:
        if platform != "tpu":
            return Fit(stated.needed_bytes, stated.needed_bytes, usable)
        # A TPU's compiler refuses a program whose peak is too high, but not one whose buffers are.
        return Fit(
            min(stated.peak_bytes, stated.needed_bytes), stated.needed_bytes, int(hardware.memory_bytes)
        )
    fixed = memory.fixed_bytes
    temporaries = memory.peak_bytes - fixed
    least = (_LEAST_IF_COMPILED if memory.is_compiled else _LEAST) * temporaries
    # A compiler may want a second layout of any one temporary, or of a result that a loop fills.
    movable = (own for own in memory.buffers if (own.is_carried or not own.is_fixed) and not own.on_host)
    copy = max((own.size for own in movable), default=0)
    most = max(
        _MOST.get(platform, _MOST["tpu"]) * temporaries, _BESIDE_A_COPY * temporaries + max(copy, slack)
    )
    gathers = possible_gather_bytes(program, roles)
    return Fit(fixed + int(least), fixed + int(most) + gathers, usable, gathers)
