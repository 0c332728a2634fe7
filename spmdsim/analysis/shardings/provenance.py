"""Where each axis on each value came from: the annotation, and the path that it took."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from spmdsim.ir import Instruction, Value
from spmdsim.propagation import Propagation
from spmdsim.sharding import Axis, Sharding

P = TypeVar("P", bound=Propagation, covariant=True)


class Hop(NamedTuple):
    """An axis moving from a dim of one value to a dim of another.

    `op` is None between a returned value and the signature, and between members of a sharding group.
    `step` indexes the propagation's events, and is None for what was settled before the first of them.
    """

    op: Instruction | None
    source: Value
    source_dim: int
    target: Value
    target_dim: int
    step: int | None = None
    is_group: bool = False


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Trail:
    """A linked list, so that the paths of a long program share their beginnings."""

    annotation: Value
    hop: Hop | None = None
    earlier: "Trail | None" = None


@dataclass(frozen=True)
class Root:
    """Why `axis` is on `dim` of a value. `spec` is what the program says about `annotation`."""

    dim: int
    axis: Axis
    annotation: Value
    spec: Sharding | None
    trail: Trail

    @property
    def path(self) -> list[Hop]:
        """The hops from the annotation to the value. There are none if the value itself is annotated."""
        hops, trail = [], self.trail
        while trail.hop and trail.earlier:
            hops.append(trail.hop)
            trail = trail.earlier
        return hops[::-1]


_Place = tuple[Value, int, Axis]
"""An axis on a dim of a value."""


class Provenance(Generic[P]):
    """Reads the record of one propagation. Values are those of `propagation.module`."""

    def __init__(self, propagation: P) -> None:
        self.propagation = propagation
        self._trails: dict[_Place, Trail] = {}
        self._in_shardings = {
            param: sharding
            for op, shardings in propagation.in_shardings.items()
            for param, sharding in zip(op.regions[0].params, shardings)
        }

    def roots(self, value: Value) -> list[Root]:
        """One for each axis on each dim of the value, in order."""
        dims = value.sharding.dims if value.sharding else ()
        return [self.root(value, index, axis) for index, dim in enumerate(dims) for axis in dim.axes]

    def root(self, value: Value, dim: int, axis: Axis) -> Root:
        trail = self.trail(value, dim, axis)
        return Root(dim, axis, trail.annotation, self.declared(trail.annotation), trail)

    def trail(self, value: Value, dim: int, axis: Axis) -> Trail:
        """An axis that arrived in parts is traced by the part that came first."""
        start = place = (self.owner(value), dim, axis)
        pending: dict[_Place, Hop] = {}
        while place not in self._trails:
            arrival = None if place in pending else self._arrival(place)
            if arrival is None:
                self._trails[place] = Trail(place[0])
                pending.pop(place, None)
            else:
                hop, part = arrival
                pending[place] = hop
                place = (self.owner(hop.source), hop.source_dim, part)
        trail = self._trails[place]
        for place, hop in reversed(pending.items()):
            trail = self._trails[place] = Trail(trail.annotation, hop, trail)
        return self._trails[start]

    def declared(self, value: Value) -> Sharding | None:
        """The value's annotation. That of a manual region's parameter is its in-sharding."""
        return value.declared or self._in_shardings.get(value)

    def annotated(self, value: Value) -> Value:
        """The value whose annotation this one began with: itself, its constraint, or one of its group."""
        while hop := self._settled(value, 0):
            value = hop.source
        return value

    def owner(self, value: Value) -> Value:
        """A loop's parameters share the sharding of its result, which stands for them all."""
        return self.propagation.owners.get(value, value)

    def _arrival(self, place: _Place) -> tuple[Hop, Axis] | None:
        """The hop that first brought a part of the axis here, and that part."""
        value, dim, axis = place
        for op, tensors, index, before, accepted, _, step in self.propagation.changes.get(value, ()):
            if before and before.dims and any(map(axis.overlaps, before.dims[dim].axes)):
                break
            for offer in accepted:
                if offer.target != index or offer.target_dim != dim:
                    continue
                if part := next(filter(axis.overlaps, offer.axes), None):
                    if tensors[index] is not value:
                        return Hop(None, tensors[index], dim, value, dim, step, is_group=True), axis
                    return Hop(op, tensors[offer.source], offer.source_dim, value, dim, step), part
        hop = self._settled(value, dim)
        return (hop, axis) if hop else None

    def _settled(self, value: Value, dim: int) -> Hop | None:
        """How a value came by a sharding before propagation began."""
        source, op = self.propagation.adopted.get(value), self.propagation.copied.get(value)
        return Hop(op, source, dim, value, dim, is_group=op is None) if source else None
