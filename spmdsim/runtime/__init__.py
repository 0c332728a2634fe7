"""The numpy runtime. It runs per-device programs, and never sees a sharding."""

from spmdsim.runtime import kernels as _kernels  # noqa: F401 (fills the table)
from spmdsim.runtime import pages as _pages  # noqa: F401 (readies the allocator)
from spmdsim.runtime.machine import Machine, Run
from spmdsim.runtime.registry import Kernel, register_kernel

__all__ = ["Kernel", "Machine", "Run", "register_kernel"]
