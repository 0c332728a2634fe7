"""What can be read off one instruction, beyond its traits: its effects, its combiner, its constant."""

import numpy as np

from spmdsim.ir.instruction import Instruction, Region, Value
from spmdsim.ir.traits import OperandSets
from spmdsim.ir.types import TensorType, integer_range, kind_of

TO_HOST, TO_DEVICE = "MoveToHost", "MoveToDevice"
PLACEMENT_CALLS = frozenset({TO_HOST, TO_DEVICE, "LayoutConstraint", "annotate_device_placement"})
"""Custom calls that choose a memory or a layout, and leave the values alone."""

_ANY_FIELD = ("gees", "geev", "gehrd", "geqp3", "geqrf", "gesdd", "gesvd", "getrf", "gtsv", "potrf", "trsm")
LAPACK_CALLS = {
    f"lapack_{precision}{routine}_ffi": routine
    for precisions, routines in (
        ("sd", (*_ANY_FIELD, "orgqr", "ormqr", "syevd", "sytrd")),
        ("cz", (*_ANY_FIELD, "ungqr", "unmqr", "heevd", "hetrd")),
    )
    for precision in precisions
    for routine in routines
}
"""The custom calls that JAX lowers linear algebra to on the CPU, and the routine of each."""

PYTHON_CALLBACKS = frozenset(
    f"xla_{ffi}python_{platform}_callback"
    for ffi in ("", "ffi_", "ffi_partitioned_")
    for platform in ("cpu", "gpu")
)

IDLE_CALLS = frozenset({"InspectSharding", "control_dep", "dce_sink"})
"""Custom calls that have no results, and only steer or watch the compiler."""

WINDOWED = "spmdsim.windowed"
"""The frontend attribute of a windowed loop and its permutes: the collective that they stand for."""
BLOCKING = "spmdsim.blocking"
"""That of a collective which the compiler's schedule runs with nothing beside it."""
DIM_LABELS = "spmdsim.dim_labels"
"""That of a library's convolution, for the attribute that the conversion from HLO drops."""

DEBUG_LOG = "xla.debug.Log"
CUSTOM_PARTITIONING = "CustomSPMDPartitioning"

_REDUCERS = frozenset({"add", "multiply", "maximum", "minimum", "and", "or", "xor"})
_BOOLEAN_REDUCERS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}


def has_effect(instruction: Instruction) -> bool:
    """Whether the instruction matters even if nothing uses its results."""
    if instruction.traits.effect or instruction.attrs.get("has_side_effect"):
        return True
    regions = instruction.regions
    return bool(regions) and any(has_effect(inner) for region in regions for inner in region.instructions)


def is_observer(instruction: Instruction) -> bool:
    """Whether the instruction only watches its operands, so that no pass may count it as a use."""
    return instruction.op == "custom_call" and instruction.key == DEBUG_LOG


def linear_operands(op: Instruction) -> OperandSets:
    """Sets of operands such that, with the others held fixed, the op of their sums is the sum of the ops."""
    linear = op.traits.linear
    return linear(op) if callable(linear) else linear


def lapack_batch_rank(call: Instruction) -> int:
    """How many leading dims count matrices."""
    return max(value.type.rank for value in call.operands) - 2


def ragged_outer_dims(dot: Instruction) -> tuple[int, ...]:
    """The dims of a ragged dot's left side that its group sizes vary along, in the sizes' order."""
    batch, summed = dot.attrs["lhs_batching_dimensions"], dot.attrs["lhs_contracting_dimensions"]
    (ragged,) = dot.attrs["lhs_ragged_dimensions"]
    free = tuple(dim for dim in range(dot.operands[0].type.rank) if dim not in batch + summed)
    dims = batch + (summed if ragged in summed else free)
    return dims[: dims.index(ragged)][: dot.operands[2].type.rank - 1]


def reducers_of(region: Region) -> tuple[str, ...] | None:
    """The commutative op that a combiner applies to each pair of parameters, if it is that simple."""
    count = len(region.outputs)
    if len(region.params) != 2 * count:
        return None
    names = []
    for index, output in enumerate(region.outputs):
        producer = output.producer
        if producer is None or producer.op not in _REDUCERS:
            return None
        if set(producer.operands) != {region.params[index], region.params[count + index]}:
            return None
        boolean = output.type.dtype == "pred"
        names.append(_BOOLEAN_REDUCERS.get(producer.op, producer.op) if boolean else producer.op)
    return tuple(names)


def reducer_region(reducer: str, dtype: str) -> Region:
    scalar = TensorType(dtype)
    params = [Value(scalar, "lhs"), Value(scalar, "rhs")]
    op = _BOOLEAN_REDUCERS.get(reducer, reducer) if dtype == "pred" else reducer
    combine = Instruction(op, list(params), [Value(scalar, op)], name=op)
    return Region(params, [combine], list(combine.results))


def identity_of(reducer: str, dtype: np.dtype) -> np.ndarray:
    """The value that `reducer` ignores."""
    kind = kind_of(dtype)
    if kind == "b":
        return np.array(reducer in ("and", "minimum", "multiply"))
    if reducer not in ("maximum", "minimum"):
        return np.array({"multiply": 1, "and": -1}.get(reducer, 0)).astype(dtype)
    if kind in "iu":
        least, greatest = integer_range(dtype)
        return np.array(least if reducer == "maximum" else greatest, dtype)
    infinity = np.array(-np.inf if reducer == "maximum" else np.inf).astype(dtype)
    if np.isinf(infinity):
        return infinity
    import ml_dtypes

    finite = ml_dtypes.finfo(dtype)  # some 8-bit floats have no infinity
    return np.array(finite.min if reducer == "maximum" else finite.max, dtype)


def constant_of(value: Value) -> np.ndarray | None:
    """The one number that every element of a value is known to hold, in its `number_type`."""
    producer = value.producer
    if producer is None:
        return None
    if producer.op in ("broadcast_in_dim", "reshape", "copy") or producer.traits.annotation:
        return constant_of(producer.operands[0])
    literal = producer.attrs.get("value") if producer.op == "constant" else None
    return literal.numbers.reshape(()) if literal is not None and literal.size == 1 else None


def is_identity_of(value: Value, reducer: str) -> bool:
    """Whether the value is known to be one that `reducer` ignores."""
    return (number := constant_of(value)) is not None and bool(number == identity_of(reducer, number.dtype))
