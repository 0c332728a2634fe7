"""Which values StableHLO's folder turns into constants. The ops stay: only the knowledge is needed."""

from collections.abc import Callable

import numpy as np

from spmdsim.ir import Instruction, Literal, Value
from spmdsim.ir.types import kind_of

_ELEMENT_LIMIT = 65536
"""XLA's, for the folds that make more data."""
_INDEX_VECTOR = 16
"""Data that varies is computed up to this size, which covers the start indices of a gather."""

_EXACT: dict[str, Callable[..., np.ndarray]] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "maximum": np.maximum,
    "minimum": np.minimum,
    "multiply": np.multiply,
    "negate": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "select": np.where,
    "sign": np.sign,
    "subtract": np.subtract,
}
_COMPARISONS = {"EQ": np.equal, "NE": np.not_equal, "LT": np.less, "GT": np.greater}
_COMPARISONS |= {"LE": np.less_equal, "GE": np.greater_equal}
_MOVES = ("broadcast_in_dim", "concatenate", "reshape", "reverse", "slice", "transpose")
_FOLDED = {*_EXACT, *_MOVES, "compare", "convert", "divide", "remainder", "exponential", "log", "logistic"}
_FOLDED |= {"cosine", "sine", "tan", "tanh", "rsqrt", "sqrt", "round_nearest_afz", "round_nearest_even"}


class Constants(dict[Value, np.ndarray | None]):
    """The numbers in each constant: of rank 0 if all are equal, and None if they are not computed."""

    def splat(self, value: Value) -> np.ndarray | None:
        data = self.get(value)
        return data if data is not None and not data.ndim else None

    def is_all(self, value: Value, number: int) -> bool:
        data = self.splat(value)
        return (
            data is not None
            and kind_of(data.dtype) != "c"
            and bool(data == np.array(number).astype(data.dtype))
        )

    def are_same(self, left: Value, right: Value) -> bool:
        """Equal constants are merged into one value."""
        first, second = self.get(left), self.get(right)
        return left is right or (
            first is not None and second is not None and Literal(first) == Literal(second)
        )

    def fold(self, op: Instruction) -> None:
        if op.op == "constant":
            literal = op.attrs["value"]
            data = literal and literal.numbers
        elif op.op in _FOLDED and all(map(self.__contains__, op.operands)) and self._is_folded(op):
            data = self._evaluate(op)
        else:
            return
        if not op.result.sharding:
            is_splat = data is not None and data.size and data.ndim and (data == data.flat[0]).all()
            self[op.result] = np.asarray(data.flat[0]) if data is not None and is_splat else data

    def _is_folded(self, op: Instruction) -> bool:
        if op.op == "broadcast_in_dim":
            return self.splat(op.operands[0]) is not None or op.result.type.size == op.operands[0].type.size
        return op.op not in ("concatenate", "convert") or op.result.type.size <= _ELEMENT_LIMIT

    def _evaluate(self, op: Instruction) -> np.ndarray | None:
        arrays = [data for value in op.operands if (data := self[value]) is not None]
        if len(arrays) < len(op.operands) or any([data.size > _INDEX_VECTOR for data in arrays]):
            return None
        if op.op in _MOVES:
            return _moved(op, arrays)
        if any([value.type.kind == "c" for value in (*op.operands, op.result)]):
            return None
        with np.errstate(all="ignore"):
            data = _computed(op, arrays)
            return None if data is None else Literal.of(data, op.result.type.dtype).numbers


def _moved(op: Instruction, arrays: list[np.ndarray]) -> np.ndarray | None:
    first = arrays[0]
    if all([not data.ndim and data.tobytes() == first.tobytes() for data in arrays]):
        return first
    if op.op == "concatenate" and op.result.type.size <= _INDEX_VECTOR:
        pieces = [np.broadcast_to(data, value.shape) for data, value in zip(arrays, op.operands)]
        return np.concatenate(pieces, op.attrs["dimension"])
    return first.reshape(op.result.shape) if op.op == "reshape" else None


def _computed(op: Instruction, arrays: list[np.ndarray]) -> np.ndarray | None:
    """Only what numpy computes just as every backend does, since the rewrites act on the result."""
    first, kind = arrays[0], op.result.type.kind
    if op.op == "compare" and op.attrs.get("compare_type") != "TOTALORDER":
        return _COMPARISONS[op.attrs["comparison_direction"]](*arrays)
    if op.op == "convert":
        wide = first.astype(np.float64)
        is_kept = Literal.of(wide, op.result.type.dtype).numbers.astype(np.float64) == wide
        return wide if (is_kept & (abs(wide) < 2**53)).all() else None
    if op.op == "divide" and kind == "f":
        return first / arrays[1]
    if op.op in ("divide", "remainder") and kind in "iu" and (first >= 0).all() and (arrays[1] > 0).all():
        return first // arrays[1] if op.op == "divide" else first % arrays[1]
    if kind == "b" and op.op in ("subtract", "negate", "sign"):
        return None
    return _EXACT[op.op](*arrays) if op.op in _EXACT else None
