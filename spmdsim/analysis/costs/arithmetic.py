"""The arithmetic of an instruction and of a program."""

from spmdsim.analysis.costs.traffic import with_repeats
from spmdsim.analysis.layers import Layers
from spmdsim.ir import Instruction, Module
from spmdsim.ir.flops import count
from spmdsim.ir.ops import constant_of
from spmdsim.spmd.program import DeviceProgram


def is_view(op: Instruction) -> bool:
    """Whether a compiler reads through the op, so that its results take no memory or time of their own."""
    return op.traits.view or (op.op == "constant" and constant_of(op.result) is not None)


def executed(module: Module) -> list[tuple[Instruction, int]]:
    """Each op on tensors, with how often it runs. A loop of unknown length counts once."""
    return [(op, 1 if repeats is None else repeats) for op, repeats in with_repeats(module.main)]


def total_flops(module: Module, plan: DeviceProgram | None = None) -> int:
    """With the `plan` that the module is a part of, a repeated layer is counted once."""
    return sum(Layers.of_module(module, plan).table(_flops_of_all_runs).values())


def flops_by_op(program: DeviceProgram) -> dict[Instruction, int]:
    """Of one run of each op of the per-device program."""
    layers = Layers.of_module(program.module, program)
    return layers.table(lambda module: {op: flops(op) for op, _ in with_repeats(module.main)})


def _flops_of_all_runs(module: Module) -> dict[Instruction, int]:
    return {op: amount * runs for op, runs in executed(module) if (amount := flops(op))}


def flops(op: Instruction) -> int:
    """Zero if unknown. `unpriced.py` lists those ops."""
    return count(op) or 0
