"""How long a kernel takes on one device."""

import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from spmdsim.analysis.costs.arithmetic import flops
from spmdsim.analysis.costs.fusion import Kernel, Kind
from spmdsim.ir import Instruction

if TYPE_CHECKING:  # it brings pydantic
    from spmdsim.analysis.costs.hardware import Hardware

_FEWEST_ROWS = 8
_ALGORITHM = re.compile(r"lhs_precision_type = (\w+).*num_primitive_operations = (\d+)")


class Matmul(NamedTuple):
    batch: float
    rows: float
    columns: float
    depth: float


def multiplies(op: Instruction) -> bool:
    """Whether it runs on the matrix units. A Pallas kernel that states its arithmetic is taken to."""
    if op.op != "custom_call":
        return op.traits.matrix
    is_library = op.key.startswith(("__cublas$", "__cudnn$", "tpu_custom_call", "mosaic_gpu"))
    return bool(op.traits.matrix or op.traits.attention or is_library) and flops(op) > 0


def kernel_seconds(
    kernel: Kernel, hardware: "Hardware", flops_of: Callable[[Instruction], int] = flops
) -> float:
    """`flops_of` may look up what was counted beforehand."""
    root = kernel.root
    if kernel.kind is Kind.BARRIER or not root.results or (root.op == "constant" and len(kernel.ops) == 1):
        return 0
    states_bytes = root.traits.bytes_accessed if kernel.kind is Kind.OPAQUE else None
    stated = states_bytes(root) if states_bytes else None
    if stated == 0 and not flops(root):
        return 0
    if not stated and not any([value.shape for value in (*kernel.outputs, *kernel.reads)]):
        return 0  # counters and offsets
    moved = kernel.read_bytes + kernel.written_bytes if stated is None else stated
    if root.key.startswith("__cublas$"):  # its other result is scratch space
        moved = kernel.read_bytes + root.result.type.nbytes
    if kernel.kind is Kind.LOOP or not multiplies(root):
        return roofline(hardware, moved, sum(map(flops_of, kernel.ops)))
    if attention := root.traits.attention and root.traits.attention(root):
        moved += attention.streamed_bytes
    vector = sum([flops_of(op) for op in kernel.ops if op is not root])
    return roofline(hardware, moved, vector, matrix_seconds(root, hardware))


def roofline(hardware: "Hardware", moved: float, vector_flops: float = 0, matrix: float = 0) -> float:
    """Where arithmetic and memory take equally long, neither quite hides the other: the corner is round."""
    memory = moved / (hardware.memory_bandwidth * hardware.memory_efficiency)
    arithmetic = max(matrix, vector_flops / (hardware.vector_flops or hardware.flops))
    return hardware.kernel_latency + math.hypot(arithmetic, memory)


def matrix_seconds(op: Instruction, hardware: "Hardware") -> float:
    """The time in the matrix units, which work on whole tiles."""
    tile = hardware.matrix_tile
    if attention := op.traits.attention and op.traits.attention(op):
        widths = _padded(attention.key_width, tile), _padded(attention.value_width, tile)
        padded = attention._replace(key_width=widths[0], value_width=widths[1])
        return padded.flops / (hardware.flops * hardware.attention_efficiency)
    if not (count := flops(op)):
        return 0
    if op.op == "custom_call" and not op.key.startswith("__cublas$"):
        return count / (hardware.flops * hardware.matmul_efficiency)
    widest = max((value.type for value in op.operands[:2]), key=lambda type: type.element_bytes)
    return matmul_seconds(_as_matmul(op, count), widest.dtype, hardware, str(op.attrs.get("verbatim", "")))


def matmul_seconds(matmul: Matmul, dtype: str, hardware: "Hardware", precision: str = "") -> float:
    """One operand lies in the units, in whole tiles, and the other streams by. The compiler chooses which."""
    batch, rows, columns, depth = matmul
    tile, fewest = hardware.matrix_tile, min(hardware.matrix_tile, _FEWEST_ROWS)
    area = min(_padded(rows, fewest) * _padded(columns, tile), _padded(rows, tile) * _padded(columns, fewest))
    rate = _peak(dtype, precision, hardware) * hardware.matmul_efficiency
    seconds = 2 * batch * area * _padded(depth, tile) / rate
    if hardware.vector_flops and 1 in (rows, columns, depth):  # XLA makes it a product and a sum
        return min(seconds, 2 * math.prod(matmul) / hardware.vector_flops)
    return seconds


def _peak(dtype: str, precision: str, hardware: "Hardware") -> float:
    """`precision` is the op's `precision_config` and `algorithm`, as written."""
    if dtype in ("c64", "c128"):  # four real products
        return _peak("f32" if dtype == "c64" else "f64", precision, hardware) / 4
    if named := _ALGORITHM.search(precision):
        exact, dtype = "HIGHEST" * (named[1] == "f32"), named[1].lower().removeprefix("t")
        return _peak(dtype, exact, hardware) / max(int(named[2]), 1)
    if dtype == "f32" and hardware.platform == "tpu":  # made of passes in bfloat16
        return hardware.flops / (6 if "HIGHEST" in precision else 3 if "HIGH" in precision else 1)
    if dtype == "f32" and "HIGHEST" in precision and hardware.vector_flops:
        return 2 * hardware.vector_flops  # a GPU's tensor cores would round to TF32
    family = dtype[:2] if dtype[:3] in ("f8e", "f4e") else dtype.replace("u", "s")
    return hardware.flops * hardware.matmul_speedups.get(family, 1)  # type: ignore[call-overload]


def _as_matmul(op: Instruction, count: int) -> Matmul:
    shape, batch = op.result.shape, 1
    if op.op == "dot_general":
        right, attrs = op.operands[1].shape, op.attrs
        batch = math.prod([right[dim] for dim in attrs["rhs_batching_dimensions"]])
        depth = math.prod([right[dim] for dim in attrs["rhs_contracting_dimensions"]])
        columns = math.prod(right) // batch // depth
    elif op.op == "convolution":
        columns = op.operands[1].shape[op.attrs["rhs_dims"][0]]
    else:
        columns = shape[-1] if shape else 1
    size = op.result.type.size
    return Matmul(batch, size / batch / columns, columns, count / 2 / size)


def _padded(size: float, tile: int) -> float:
    return math.ceil(size / tile) * tile
