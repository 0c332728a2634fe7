"""Where XLA may gather a whole value that our partitioner keeps split."""

from collections.abc import Iterator

from spmdsim.analysis.layers import Layers
from spmdsim.analysis.roles import Roles
from spmdsim.ir import Instruction, Value
from spmdsim.spmd.program import DeviceProgram


def possible_gather_bytes(program: DeviceProgram, roles: Roles) -> int:
    """Of all such values together, since XLA may keep each from the forward pass to the backward."""
    if program.module.is_partitioned:
        return 0
    wholes = [value for op in unsplit_by_xla(program) for value in (op.operands[0], op.result)]
    for op in {op.origin for op in program.causes if op.op == "all_to_all"}:
        if op and op.traits.matrix:
            wholes.append(roles.weight_operand(op) or min(op.operands[:2], key=_size))
    return sum({roles.original(value): _size(value) for value in sorted(wholes, key=_size)}.values())


def unsplit_by_xla(program: DeviceProgram) -> list[Instruction]:
    """XLA has no rule for an FFT's batch dims, nor for a scatter's window that covers a part of a dim."""
    return Layers.of(program).select(_unsplit)


def _unsplit(program: DeviceProgram) -> Iterator[Instruction]:
    for op in program.source.main.walk():
        if op.op in ("fft", "scatter") and (tensor := program.bound.get(op.operands[0])):
            split = [dim for dim, axes in enumerate(tensor.layout.dims) if axes]
            if op.op == "scatter":
                split = [dim for dim in split if dim in _partly_covered(op)]
            if split and op not in program.fallbacks:
                yield op


def _size(value: Value) -> int:
    return value.type.nbytes


def _partly_covered(scatter: Instruction) -> list[int]:
    attrs, operand, update = scatter.attrs, scatter.operands[0], scatter.operands[-1]
    absent = (*attrs["inserted_window_dims"], *attrs.get("input_batching_dims", ()))
    windowed = [dim for dim in range(operand.type.rank) if dim not in absent]
    pairs = zip(windowed, attrs["update_window_dims"])
    return [dim for dim, own in pairs if update.shape[own] < operand.shape[dim]]
