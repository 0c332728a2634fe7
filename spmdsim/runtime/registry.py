"""The table of kernels, keyed by op or by custom-call target."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from spmdsim.ir import Instruction

if TYPE_CHECKING:
    from spmdsim.runtime.machine import Machine

Kernel = Callable[..., Any]
"""Takes one array per operand, and returns one array or a list of them. See docs/extending.md#kernels."""

KernelFactory = Callable[[Instruction, "Machine"], Kernel]
"""Called once per instruction, so that a kernel does as little as possible on each run."""

KERNELS: dict[str, KernelFactory] = {}


def register_kernel(*keys: str) -> Callable[[KernelFactory], KernelFactory]:
    def register(factory: KernelFactory) -> KernelFactory:
        KERNELS.update(dict.fromkeys(keys, factory))
        return factory

    return register


def has_built_in_kernel(op: Instruction) -> bool:
    return getattr(KERNELS.get(op.key), "__module__", "").startswith("spmdsim.")
