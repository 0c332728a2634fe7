"""One propagation step through one rule: a pure function, so that equal steps are computed once."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum
from itertools import repeat
from typing import NamedTuple

from spmdsim.propagation.projection import Projection, dividing_prefix, is_prefix, project
from spmdsim.propagation.rule import Direction, Rule
from spmdsim.sharding import Axes, Axis, Dim, Mesh, Sharding, axes_size

_OPEN = Dim(open=True)


class Reason(Enum):
    """Why axes that one tensor offered did not reach another."""

    CONFLICT = "conflict"
    BLOCKED = "blocked"
    CLOSED = "closed"
    REPLICATED = "replicated"
    INDIVISIBLE = "indivisible"
    TAKEN = "taken"
    RESULT_LIMIT = "result limit"
    STRIDED = "strided"
    BARRIER = "barrier"
    LATE = "late"
    MESH = "mesh"
    SUB_AXIS = "sub-axis"


class Offer(NamedTuple):
    """Axes on a dim of tensor `source`, offered to a dim of tensor `target`. Operands count first."""

    factor: int
    source: int
    source_dim: int
    target: int
    target_dim: int
    axes: Axes
    reason: Reason | None = None


class Outcome(NamedTuple):
    changes: tuple[tuple[int, Sharding], ...] = ()
    accepted: tuple[Offer, ...] = ()
    refused: tuple[Offer, ...] = ()
    """Only if the step was asked to explain itself."""


def step(
    rule: Rule, directions: Sequence[Direction], shardings: Sequence[Sharding | None], explains: bool = False
) -> Outcome:
    """`directions` has one entry per factor, and `shardings` one per tensor."""
    meshes = {sharding.mesh for sharding in shardings if sharding and not sharding.mesh.is_placeholder}
    if len(meshes) != 1 or not any(directions):
        return Outcome()
    mesh = meshes.pop()
    if mesh.device is not None or not (explains or _may_change(rule, shardings)):
        return Outcome()
    propagation = _FactorPropagation(rule, mesh, directions, shardings)
    outcome = propagation.run()
    return outcome._replace(refused=tuple(propagation.refusals())) if explains else outcome


def _may_change(rule: Rule, shardings: Sequence[Sharding | None]) -> bool:
    """Half of all steps find every dim closed, or each factor's dims split alike."""
    held: dict[tuple[int, ...], set[Axes]] = defaultdict(set)
    is_open = False
    for sharding, factors in zip(shardings, rule.tensors):
        for own, dim in zip(factors, sharding.dims if sharding else repeat(_OPEN)):
            held[own].add(dim.axes)
            is_open |= dim.open
    is_compound = any([len(own) > 1 for own in held])
    return is_open and (is_compound or any([len(axes) > 1 for axes in held.values()]))


class _FactorPropagation:
    def __init__(
        self, rule: Rule, mesh: Mesh, directions: Sequence[Direction], old: Sequence[Sharding | None]
    ):
        self.rule, self.mesh, self.directions = rule, mesh, directions
        self.tensors = [
            project(sharding or Sharding.whole(mesh, len(dims), open=True), dims, rule.sizes)
            for sharding, dims in zip(old, rule.tensors)
        ]
        self.held = [{factor: own.axes for factor, own in tensor.factors.items()} for tensor in self.tensors]
        self.sizes = [math.prod([rule.sizes[factor] for factor in held]) for held in self.held]
        self.operands = range(rule.operand_count)
        self.results = range(rule.operand_count, len(self.tensors))
        self.accepted: list[Offer] = []
        self.reasons: dict[tuple[int, int], Reason] = {}

    def run(self) -> Outcome:
        candidates = {
            factor: axes for factor in range(len(self.rule.sizes)) if (axes := self.candidate(factor))
        }
        sources = {factor: self.source(factor, axes) for factor, axes in candidates.items()}

        def precedence(factor: int) -> tuple[int, ...]:
            ways = axes_size(candidates[factor]) if self.rule.elementwise else 0
            return -self.sizes[sources[factor]], -ways, sources[factor], factor

        for target in (*self.results, *self.operands):
            for factor in sorted(candidates.keys() & self.held[target].keys(), key=precedence):
                self.extend(target, factor, candidates[factor], sources[factor])
        changes = []
        for index in sorted({offer.target for offer in self.accepted}):
            tensor = self.tensors[index]
            if (rebuilt := tensor.rebuild(self.mesh, self.rule.sizes)).dims != tensor.sharding.dims:
                changes.append((index, rebuilt))
        changed = dict(changes)
        accepted = tuple(offer for offer in self.accepted if self.holds(offer, changed.get(offer.target)))
        return Outcome(tuple(changes), accepted)

    def holds(self, offer: Offer, rebuilt: Sharding | None) -> bool:
        """A factor's axes fall off their dim if a factor before it is not split all the way."""
        if rebuilt and any(map(offer.axes[-1].overlaps, rebuilt.dims[offer.target_dim].axes)):
            return True
        self.tensors[offer.target].factors[offer.factor].axes = self.held[offer.target][offer.factor]
        self.reasons[offer.target, offer.factor] = Reason.STRIDED
        return False

    def candidate(self, factor: int) -> Axes:
        """The longest axes that all tensors can agree on. In a one-way step the receivers can only cut."""
        direction = self.directions[factor]
        if not direction or factor in self.rule.blocked:
            return ()
        sides = (
            (self.results, self.operands)
            if direction == Direction.BACKWARD
            else (self.operands, self.results)
        )
        agreed: Axes = ()
        may_grow = True
        for side in sides:
            for index in side:
                agreed, may_grow = _agree(agreed, self.held[index].get(factor, ()), may_grow)
            may_grow &= direction == Direction.BOTH
        return agreed

    def source(self, factor: int, axes: Axes) -> int:
        holders = [index for index, held in enumerate(self.held) if is_prefix(axes, held.get(factor, ()))]
        return max(holders, key=self.sizes.__getitem__)

    def extend(self, target: int, factor: int, candidate: Axes, source: int) -> None:
        tensor = self.tensors[target]
        own = tensor.factors[factor]
        axes = candidate
        for reason, allowed in self.limits(target, factor, candidate):
            if allowed != axes and is_prefix(allowed, axes):
                axes, self.reasons[target, factor] = allowed, reason
        if axes != own.axes and is_prefix(own.axes, axes):
            source_dim = self.tensors[source].factors[factor].dim
            self.accepted.append(Offer(factor, source, source_dim, target, own.dim, axes))
            own.axes = axes

    def limits(self, target: int, factor: int, axes: Axes) -> Iterator[tuple[Reason, Axes]]:
        """Prefixes of `axes`, of which the tensor can take the shortest."""
        tensor = self.tensors[target]
        own, sharding = tensor.factors[factor], tensor.sharding
        if own.closed or own.overflow:
            yield Reason.INDIVISIBLE if sharding.dims[own.dim].open else Reason.CLOSED, own.axes
        yield (
            Reason.REPLICATED,
            _clear_of(axes, [*sharding.replicated, *sharding.unreduced, *sharding.manual]),
        )
        if not own.is_last:
            yield Reason.INDIVISIBLE, dividing_prefix(axes, self.rule.sizes[factor])[0]
        yield Reason.TAKEN, _clear_of(axes, _axes_of_other_factors(tensor, factor))
        if self.rule.elementwise and target in self.operands:
            for result in self.results:
                yield Reason.RESULT_LIMIT, self.tensors[result].factors[factor].axes

    def refusals(self) -> Iterator[Offer]:
        """For each tensor, the distinct axes that others hold on its factors and that it did not get."""
        holders: dict[int, dict[Axes, list[int]]] = defaultdict(lambda: defaultdict(list))
        for source, other in enumerate(self.tensors):
            for factor, own in other.factors.items():
                if self.flows(factor, source):
                    holders[factor][self.held[source][factor] + own.overflow].append(source)
        for target, tensor in enumerate(self.tensors):
            for factor, own in tensor.factors.items():
                offered = (
                    (source, axes)
                    for axes, sources in holders[factor].items()
                    for source in [source for source in sources[:2] if source != target][:1]
                )
                for source, axes in sorted(offered):
                    if not is_prefix(axes, own.axes + own.overflow):
                        source_dim = self.tensors[source].factors[factor].dim
                        reason = self.reason(factor, source, target)
                        yield Offer(factor, source, source_dim, target, own.dim, axes, reason)

    def reason(self, factor: int, source: int, target: int) -> Reason:
        tensor = self.tensors[target]
        own = tensor.factors[factor]
        if not tensor.sharding.dims[own.dim].open:
            return Reason.CLOSED
        if factor in self.rule.blocked:
            return Reason.BLOCKED
        if is_prefix(self.held[source][factor], own.axes):  # only the source's overflow stayed behind
            return Reason.INDIVISIBLE
        return self.reasons.get((target, factor), Reason.CONFLICT)

    def flows(self, factor: int, source: int) -> bool:
        needed = Direction.FORWARD if source in self.operands else Direction.BACKWARD
        return bool(self.directions[factor] & needed)


def _agree(old: Axes, new: Axes, may_grow: bool) -> tuple[Axes, bool]:
    if is_prefix(new, old):
        return old, may_grow
    if is_prefix(old, new):
        return new if may_grow else old, may_grow
    index = next(index for index, (a, b) in enumerate(zip(old, new)) if a != b)
    smaller = [a for a, b in ((old[index], new[index]), (new[index], old[index])) if a.starts(b)]
    return (*old[:index], *smaller), False


def _axes_of_other_factors(tensor: Projection, factor: int) -> list[Axis]:
    return [
        axis for other, own in tensor.factors.items() if other != factor for axis in own.axes + own.overflow
    ]


def _clear_of(axes: Axes, taken: Sequence[Axis]) -> Axes:
    """The longest prefix that overlaps nothing in `taken`."""
    for index, axis in enumerate(axes):
        free: Axis | None = axis
        for other in taken:
            free = free and free.before(other)
        if free != axis:
            return (*axes[:index], free) if free else axes[:index]
    return axes
