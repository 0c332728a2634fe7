"""StableHLO's simplifier. It runs before calls are inlined, so it sees no further than one function.

An op that goes no longer delays an axis or counts as a use, and one that merges no longer loses an axis.
Where several rewrites match an op, the one that comes first here wins, as in XLA.
"""

from collections import defaultdict
from collections.abc import Callable
from itertools import accumulate

import numpy as np

from spmdsim.ir import Instruction, Literal, Region, Value
from spmdsim.ir.ops import is_identity_of, reducers_of
from spmdsim.propagation.rewrites import control_flow
from spmdsim.propagation.rewrites.lowering import is_reshape
from spmdsim.propagation.rewrites.rewriter import Rewrite, Rewriter, become, is_plain, made_by

Replacement = list[Value] | None

_TABLE: dict[str, list[Rewrite]] = defaultdict(list)
_TABLE["case"] = [control_flow.take_constant_branch]
_TABLE["while"] = [control_flow.skip_loop_that_never_runs, control_flow.capture_invariants]
_TABLE["manual"] = [control_flow.inline_unsplit_manual]


def simplify(main: Region) -> set[Value]:
    """In place. Returns the values that XLA has folded into constants."""
    return set(Rewriter(main, _TABLE, folds=True).run().constants)


def _rewrites(*kinds: str) -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        for kind in kinds:
            _TABLE[kind].append(rewrite)
        return rewrite

    return register


def _fill(op: Instruction, number: object) -> list[Value]:
    return become(op, "constant", [], value=Literal.of(number, op.result.type.dtype))


@_rewrites("broadcast_in_dim")
def merge_broadcasts(op: Instruction, r: Rewriter) -> Replacement:
    """`[8] -> [8, 4] -> [2, 8, 4]` is `[8] -> [2, 8, 4]`."""
    inner = made_by(op.operands[0], "broadcast_in_dim")
    if inner is None or is_reshape(inner) or _is_reshape_by_then(op, r):
        return None
    dims = tuple(op.attrs["broadcast_dimensions"][dim] for dim in inner.attrs["broadcast_dimensions"])
    return become(op, "broadcast_in_dim", inner.operands[:], broadcast_dimensions=dims)


@_rewrites("transpose")
def merge_transposes(op: Instruction, r: Rewriter) -> Replacement:
    """`x.T.T` is one transpose, and then none."""
    if (inner := made_by(op.operands[0], "transpose")) is None or _is_reshape_by_then(op, r):
        return None
    permutation = tuple(inner.attrs["permutation"][dim] for dim in op.attrs["permutation"])
    return become(op, "transpose", inner.operands[:], permutation=permutation)


@_rewrites("broadcast_in_dim", "reshape", "transpose")
def merge_reshapes(op: Instruction, r: Rewriter) -> Replacement:
    """`[8, 4] -> [32] -> [8, 2, 2]` is `[8, 4] -> [8, 2, 2]`, which keeps an axis that is on the 4."""
    inner = op.operands[0].producer
    if not (inner and is_reshape(inner) and is_reshape(op) and is_plain(inner)):
        return None
    if op.result.type == inner.result.type and (op in r.redirected or {op.op, inner.op} != {"reshape"}):
        return None  # XLA has dropped this one before it sees two reshapes
    return become(op, "reshape", inner.operands[:])


@_rewrites("broadcast_in_dim", "concatenate", "convert", "reshape", "reverse", "slice", "transpose", "pad")
def drop_no_op(op: Instruction, r: Rewriter) -> Replacement:
    """`x[:]`, `x.astype(x.dtype)` and the like are `x`."""
    x, attrs = op.operands[0], op.attrs
    if x.type != op.result.type:
        return None
    match op.op:
        case "broadcast_in_dim" | "transpose":
            is_no_op = is_reshape(op)
        case "reverse":
            is_no_op = all(x.shape[dim] == 1 for dim in attrs["dimensions"])
        case "pad":
            is_no_op = not any(
                (*attrs["edge_padding_low"], *attrs["edge_padding_high"], *attrs["interior_padding"])
            )
        case _:
            is_no_op = True
    return [x] if is_no_op else None


@_rewrites("reduce")
def drop_reduction_of_no_dims(op: Instruction, r: Rewriter) -> Replacement:
    """`x.sum(axis=())` is `x`."""
    x, start = op.operands[0], op.operands[-1]
    if op.attrs["dimensions"] or len(op.results) > 1 or x.type != op.result.type or not is_plain(op):
        return None
    reducers = reducers_of(op.regions[0])
    return [x] if reducers and is_identity_of(start, reducers[0]) else None


@_rewrites("broadcast_in_dim")
def broadcast_to_transpose(op: Instruction, r: Rewriter) -> Replacement:
    """A broadcast that only reorders dims is a transpose, which propagates sooner."""
    source, result, dims = op.operands[0].type, op.result.type, op.attrs["broadcast_dimensions"]
    if (source.rank, source.size) != (result.rank, result.size):
        return None
    return become(op, "transpose", op.operands, permutation=tuple(map(dims.index, range(len(dims)))))


@_rewrites("add", "and", "multiply", "or", "subtract", "xor")
def drop_neutral_operand(op: Instruction, r: Rewriter) -> Replacement:
    """`x + 0` and `x * 1` are `x`. For integers, `x * 0` and `x & 0` are 0."""
    neutral = {"and": -1, "multiply": 1}.get(op.op, 0)
    for x, constant in (op.operands, op.operands[::-1])[: 1 if op.op == "subtract" else 2]:
        if constant in r.constants:
            if r.constants.is_all(constant, neutral):
                return [x]
            absorbing = {"and": 0, "multiply": 0, "or": -1}.get(op.op)
            if absorbing is not None and _is_integral(x) and r.constants.is_all(constant, absorbing):
                return [constant]
    return None


@_rewrites("compare", "subtract", "xor")
def cancel_equal_operands(op: Instruction, r: Rewriter) -> Replacement:
    """For integers, `x - x` is 0 and `x == x` is true."""
    left, right = op.operands
    if left is not right or not _is_integral(left):
        return None
    return _fill(op, op.attrs.get("comparison_direction") in ("EQ", "GE", "LE"))


@_rewrites("compare")
def drop_boolean_test(op: Instruction, r: Rewriter) -> Replacement:
    """`p != False` and `p == True` are `p`."""
    number = {"NE": 0, "EQ": 1}.get(op.attrs["comparison_direction"])
    p, constant = op.operands
    return (
        [p]
        if p.type.dtype == "pred" and number is not None and r.constants.is_all(constant, number)
        else None
    )


@_rewrites("select")
def drop_settled_select(op: Instruction, r: Rewriter) -> Replacement:
    """`where(True, x, y)` and `where(p, x, x)` are `x`."""
    predicate, on_true, on_false = op.operands
    if r.constants.are_same(on_true, on_false) or r.constants.is_all(predicate, 1):
        return [on_true]
    return [on_false] if r.constants.is_all(predicate, 0) else None


@_rewrites("select")
def swap_negated_select(op: Instruction, r: Rewriter) -> Replacement:
    """`where(~p, x, y)` is `where(p, y, x)`, also if `~p` is broadcast for this op alone."""
    predicate, on_true, on_false = op.operands
    if negation := made_by(predicate, "not"):
        return become(op, "select", [negation.operands[0], on_false, on_true])
    spread = made_by(predicate, "broadcast_in_dim")
    if spread and (negation := made_by(spread.operands[0], "not")) and r.has_one_use(predicate):
        predicate = r.emit(spread, spread.op, negation.operands[:], predicate.type, **spread.attrs)
        return become(op, "select", [predicate, on_false, on_true])
    return None


@_rewrites("real", "imag")
def take_complex_part(op: Instruction, r: Rewriter) -> Replacement:
    """`real(complex(x, y))` is `x`."""
    pair = made_by(op.operands[0], "complex")
    return [pair.operands[op.op == "imag"]] if pair else None


@_rewrites("iota")
def fold_iota_of_one(op: Instruction, r: Rewriter) -> Replacement:
    """`arange(1)` is 0."""
    return _fill(op, 0) if op.result.shape[op.attrs["iota_dimension"]] == 1 else None


@_rewrites("dynamic_slice")
def make_slice_static(op: Instruction, r: Rewriter) -> Replacement:
    """With constant starts it is a slice, which lets an axis through the dim that it cuts."""
    x, *indices = op.operands
    if (number := r.constants.splat(x)) is not None:
        return _fill(op, number)
    starts = [int(start) for index in indices if (start := r.constants.splat(index)) is not None]
    if len(starts) < len(indices):
        return None
    return become(op, "slice", [x], **_window(x, starts, op.result.shape))


@_rewrites("gather")
def gather_to_slice(op: Instruction, r: Rewriter) -> Replacement:
    """A gather of one window at a constant place, such as `x[1:3, 2]`, is a slice and a reshape."""
    (x, indices), attrs = op.operands, op.attrs
    data = r.constants.get(indices)
    if data is None or attrs["index_vector_dim"] != 0 or indices.type.rank > 1:
        return None
    given = dict(zip(attrs["start_index_map"], np.broadcast_to(data, indices.shape).ravel().tolist()))
    window = _window(x, [given.get(dim, 0) for dim in range(x.type.rank)], attrs["slice_sizes"])
    return become(
        op, "reshape", [r.emit(op, "slice", [x], x.type.with_shape(attrs["slice_sizes"]), **window)]
    )


@_rewrites("dynamic_update_slice")
def drop_trivial_update(op: Instruction, r: Rewriter) -> Replacement:
    """An update of everything is the update, and one of nothing is the operand."""
    x, update, *indices = op.operands
    if x.type == update.type and all(r.constants.is_all(index, 0) for index in indices):
        return [update]
    return None if update.type.size else [x]


@_rewrites("concatenate")
def flatten_concatenate(op: Instruction, r: Rewriter) -> Replacement:
    """`concat(concat(x, y), empty, z)` is `concat(x, y, z)`, if nothing else uses the inner one."""
    dim, pieces = op.attrs["dimension"], []
    for value in op.operands:
        inner = made_by(value, "concatenate")
        if inner and inner.attrs["dimension"] == dim and r.has_one_use(value):
            pieces += inner.operands
        elif value.shape[dim]:
            pieces.append(value)
    return become(op, op.op, pieces, **op.attrs) if pieces and pieces != op.operands else None


@_rewrites("slice")
def slice_only_needed_pieces(op: Instruction, r: Rewriter) -> Replacement:
    """`concat(x, y)[:2]` is `x[:2]`, so `y` has no say in its sharding."""
    whole = made_by(op.operands[0], "concatenate")
    if whole is None or not op.result.type.size:
        return None
    dim, starts, limits = (
        whole.attrs["dimension"],
        list(op.attrs["start_indices"]),
        list(op.attrs["limit_indices"]),
    )
    edges = [0, *accumulate(piece.shape[dim] for piece in whole.operands)]
    needed = [i for i in range(len(whole.operands)) if edges[i] < limits[dim] and edges[i + 1] > starts[dim]]
    if len(needed) == len(whole.operands) or (len(needed) > 1 and not r.has_one_use(whole.result)):
        return None
    front, back = edges[needed[0]], edges[needed[-1] + 1]
    pieces = [whole.operands[i] for i in needed]
    if len(pieces) > 1:
        pieces = [
            r.emit(whole, whole.op, pieces, whole.result.type.with_dim(dim, back - front), dimension=dim)
        ]
    starts[dim] -= front
    limits[dim] -= front
    bounds = {"start_indices": tuple(starts), "limit_indices": tuple(limits)}
    return become(op, "slice", pieces, **op.attrs.updated(**bounds))


def _is_reshape_by_then(op: Instruction, r: Rewriter) -> bool:
    """XLA works from the last op up. It has made this one a reshape before it replaces the operand."""
    return op in r.redirected and is_reshape(op)


def _window(x: Value, starts: list[int], sizes: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """A slice's attributes, with the starts clamped as those of a dynamic one are."""
    first = tuple(min(max(start, 0), whole - size) for start, whole, size in zip(starts, x.shape, sizes))
    limits = tuple(start + size for start, size in zip(first, sizes))
    return {"start_indices": first, "limit_indices": limits, "strides": (1,) * len(first)}


def _is_integral(value: Value) -> bool:
    return value.type.kind in "biu"
