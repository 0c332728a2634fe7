"""What the pass knows of a value: which elements of which terms it holds, or why it lost track."""

from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from spmdsim.ir import Instruction, Literal
from spmdsim.ir.ops import identity_of
from spmdsim.ir.types import kind_of, numpy_type
from spmdsim.relation import index_maps as maps
from spmdsim.relation import terms
from spmdsim.relation.index_maps import IndexMap, Shape, Source
from spmdsim.relation.overlaps import merged, shared_volume, volume
from spmdsim.relation.sums import Pending
from spmdsim.relation.tables import FALSE, TRUE, ZERO, Array, Table, Unproved, memo, table
from spmdsim.relation.terms import Term

MOST_PIECES = 1024
LARGEST_EXACT = 2**60
UNMASKED = "it uses a gather from a shard, whose foreign rows are not masked"


class Piece(NamedTuple):
    """Wherever `map` covers, the value is that element of `term`, or a partial result of it."""

    term: Term
    map: IndexMap
    pending: Pending | None = None

    @property
    def is_exact(self) -> bool:
        return self.term.op == "integers" and not self.pending


class Known(NamedTuple):
    """The pieces are disjoint. An element that none covers, such as padding, may hold anything."""

    dtype: str
    shape: Shape
    pieces: tuple[Piece, ...]

    @property
    def pending(self) -> Pending | None:
        for piece in self.pieces:
            if piece.pending:
                return piece.pending
        return None

    def with_pieces(self, pieces: Iterable[Piece]) -> "Known":
        return union(self.dtype, self.shape, pieces)


class Guarded(NamedTuple):
    """A gather from a shard. It is `value` where the device owns what `indices` point to, else anything."""

    value: Known
    indices: Known
    owns: Any
    axes: frozenset[int]
    """The grid axes along which devices own different rows."""


def moved(
    fact: Known | Guarded, move: Callable[[Known], Known], crossed: frozenset[int] = frozenset()
) -> Known | Guarded:
    """`crossed` has the grid axes along which the move sends data."""
    if isinstance(fact, Known):
        return move(fact)
    if fact.axes & crossed:
        raise Unproved(UNMASKED)
    return fact._replace(value=move(fact.value), indices=move(fact.indices))


class Certainty(IntEnum):
    UNKNOWN = 0
    UNSUMMED = 1
    """Wrong, unless a later collective still makes up for the missing reduction."""
    MISPLACED = 2
    """Wrong on some devices, unless a later mask discards their part."""
    WRONG = 3


class Lost(NamedTuple):
    """`op` is where the relation broke. Every value that depends on it carries the same record."""

    op: Instruction | None
    cause: str
    certainty: Certainty = Certainty.UNKNOWN
    pending: Pending | None = None
    """The reduction that is missing, if that is the cause."""


class Mismatch(Unproved):
    """More than a gap in the rules: the programs are seen to differ."""

    def __init__(self, cause: str, certainty: Certainty, pending: Pending | None = None) -> None:
        super().__init__(cause)
        self.certainty, self.pending = certainty, pending


Fact = Known | Guarded | Lost


def whole(term: Term, shape: Shape, copy: Table = ZERO) -> Known:
    return Known(term.dtype, shape, (Piece(term, maps.row_major(shape, copy)),) if all(shape) else ())


def exact(dtype: str, map: IndexMap) -> Known:
    return Known(dtype, map.shape, (Piece(terms.integers(dtype), map),))


def per_device(dtype: str, numbers: Table, shape: Shape = ()) -> Known:
    return exact(dtype, maps.repeating(shape, numbers))


def is_integral(dtype: str) -> bool:
    return kind_of(numpy_type(dtype)) in "biu"


@memo
def literal(dtype: str, shape: Shape, data: Literal) -> Known:
    array = data.array
    if array.ndim and array.tobytes() == array.flat[0].tobytes() * array.size:
        array = np.asarray(array.flat[0])
    long = [dim for dim, size in enumerate(array.shape) if size > 1]
    if is_integral(dtype) and len(long) <= 1 and abs(array.astype(float)).max() < LARGEST_EXACT:
        numbers = array.astype(np.int64).ravel()
        lines = (
            maps.RawLine(n, numbers, TRUE.array) if [d] == long else maps.Line(n) for d, n in enumerate(shape)
        )
        return exact(dtype, maps.build(lines, ZERO.array if long else numbers, TRUE.array))
    term = terms.constant(dtype, Literal(array))
    return whole(term, shape) if array.ndim else Known(dtype, shape, (Piece(term, maps.repeating(shape)),))


@memo
def identity(reducer: str, dtype: str, shape: Shape = ()) -> Known:
    return literal(dtype, shape, Literal(identity_of(reducer, numpy_type(dtype))))


def number_of(piece: Piece) -> Any:
    """The one number that a piece holds everywhere, or None."""
    if piece.pending or not piece.term.is_constant:
        return None
    if piece.term.op == "constant":
        return piece.term.number
    element = maps.only_element(piece.map)
    return element and element.array[0]


@memo
def is_identity(piece: Piece, reducer: str) -> bool:
    number = number_of(piece)
    return number is not None and bool(number == identity_of(reducer, numpy_type(piece.term.dtype)))


def numbers_of(value: Known) -> Table | None:
    """For an exact value that is the same in all its elements, that number on each device."""
    if len(value.pieces) == 1 and (piece := value.pieces[0]).is_exact and maps.is_total(piece.map):
        return piece.map.offset if all(line.is_constant for line in piece.map.lines) else None
    return None


def union(dtype: str, shape: Shape, pieces: Iterable[Piece]) -> Known:
    kept: list[Piece] = []
    for piece in pieces:
        if piece.map.devices is FALSE:
            continue
        for place, other in enumerate(kept):
            if (
                other.term is piece.term
                and other.pending == piece.pending
                and (both := merged(other.map, piece.map))
            ):
                kept[place] = other._replace(map=both)
                break
        else:
            kept.append(piece)
            if len(kept) > MOST_PIECES:
                raise Unproved("a value is put together from too many pieces")
    return Known(dtype, shape, tuple(kept))


def mapped(value: Known, shape: Shape, change: Callable[[IndexMap], IndexMap]) -> Known:
    return union(
        value.dtype, shape, [Piece(term, change(map), pending) for term, map, pending in value.pieces]
    )


def rearranged(value: Known, shape: Shape, sources: tuple[Source, ...]) -> Known:
    return mapped(value, shape, lambda map: maps.rearranged(map, shape, sources))


def window(value: Known, starts: tuple[Table, ...], shape: Shape) -> Known:
    """What lies beyond the value's edges is not covered."""
    return rearranged(value, shape, maps.window_sources(value.shape, starts, shape))


def cut(value: Known, dim: int, start: Table, size: int) -> Known:
    starts = tuple(start if other == dim else ZERO for other in range(len(value.shape)))
    return window(value, starts, (*value.shape[:dim], size, *value.shape[dim + 1 :]))


def layer(value: Known, dim: int, position: int) -> Known:
    """`value[..., position, ...]`, without the dim."""
    sources = [
        (d - (d > dim), None) if d != dim else (None, table(position)) for d in range(len(value.shape))
    ]
    return rearranged(value, (*value.shape[:dim], *value.shape[dim + 1 :]), tuple(sources))


def broadcast(value: Known, shape: Shape, dims: Sequence[int] = ()) -> Known:
    sources = tuple([(dim if size == shape[dim] else None, None) for dim, size in zip(dims, value.shape)])
    return rearranged(value, shape, sources)


def transposed(value: Known, order: Sequence[int]) -> Known:
    shape = tuple([value.shape[dim] for dim in order])
    return rearranged(value, shape, tuple([(order.index(dim), None) for dim in range(len(order))]))


def reshaped(value: Known, shape: Shape) -> Known:
    if shape == value.shape:
        return value
    pieces = [
        Piece(term, own, pending) for term, map, pending in value.pieces for own in maps.reshaped(map, shape)
    ]
    return union(value.dtype, shape, pieces)


def concatenated(values: Sequence[Known], dim: int) -> Known:
    size, start, pieces = sum(value.shape[dim] for value in values), 0, list[Piece]()
    for value in values:
        placed = cut(value, dim, table(-start), size)
        pieces += placed.pieces
        start += value.shape[dim]
    return placed.with_pieces(pieces)


def within(value: Known, regions: Iterable[IndexMap]) -> list[Piece]:
    return [
        piece._replace(map=maps.within(piece.map, region)) for region in regions for piece in value.pieces
    ]


def holding(actual: Sequence[Piece], expected: Sequence[Piece]) -> Array:
    """The devices on which `actual` is `expected`, wherever that covers."""
    devices = TRUE.array
    for piece in expected:
        if piece not in actual:
            same = [own.map for own in actual if own.term is piece.term and not own.pending]
            devices = devices & (sum(shared_volume(map, piece.map) for map in same) == volume(piece.map))
    return devices


def is_covered(value: Known) -> bool:
    """Whether every element is known on every device."""
    if len(value.pieces) == 1:
        return maps.is_total(value.pieces[0].map)
    return bool(np.all(sum(volume(piece.map) for piece in value.pieces) == np.prod(value.shape)))


def axes_of(values: Iterable[Known]) -> frozenset[int]:
    return frozenset().union(*[maps.axes_of(piece.map) for value in values for piece in value.pieces])
