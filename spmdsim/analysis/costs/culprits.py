"""Trace one collective to the annotation at its root, and to the one that conflicts with it."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache, cached_property, partial
from typing import NamedTuple

from spmdsim.analysis.costs.traffic import Collective, axes_along
from spmdsim.analysis.naming import Names
from spmdsim.analysis.shardings.provenance import Provenance
from spmdsim.ir import Frame, Instruction, Value
from spmdsim.ir.ops import linear_operands
from spmdsim.propagation import Rule, rule_for
from spmdsim.propagation.rule import RuleCache
from spmdsim.sharding import Axes, Axis, Mesh, Sharding
from spmdsim.source.scopes import read_scope
from spmdsim.spmd.builder import Cause
from spmdsim.spmd.program import DeviceProgram

_IMPLICIT_SUMS = ("psum_invariant", "psum2")
"""What JAX transposes a replicated value's use in a shard_map to."""

_LOOK_BACK = 64
"""How many ops before a collective may have put its axes there. The bound keeps blame linear."""


class Blamed(NamedTuple):
    collective: Collective
    why: str
    """As docs/json.md lists them, such as "operand" or "sum"."""
    value: Value | None
    before: Sharding | None = None
    after: Sharding | None = None
    annotation: Value | None = None
    """Where the axes that the collective runs along came from."""
    conflicting: Value | None = None
    """Another annotation, which wants those axes elsewhere or nowhere."""
    culprit: Value | None = None
    """Whichever of the two is the nearer cause."""
    unsplit: tuple[Value, ...] = ()
    """For a sum that autodiff added to a shard_map, the inputs that it may be the gradient of."""


def _passes_sums_on(op: Instruction) -> bool:
    traits = op.traits
    return not traits.reduces and (traits.identity or traits.control_flow or bool(linear_operands(op)))


def _origins_before(collective: Instruction) -> Iterator[Instruction]:
    """The global ops that led to a collective, nearest first."""
    queue, seen = deque([collective]), {collective}
    while queue:
        op = queue.popleft()
        if op.origin:
            yield op.origin
        for value in op.operands:
            if value.producer and value.producer not in seen and len(seen) < _LOOK_BACK:
                seen.add(value.producer)
                queue.append(value.producer)


def _factors_along(rule: Rule | None, op: Instruction, value: Value, axes: Axes) -> set[int]:
    """The factors of the op's rule that the axes split in one of its tensors."""
    tensors = [*op.operands, *op.results]
    if rule is None or value.sharding is None or value not in tensors:
        return set()
    dims = zip(rule.tensors[tensors.index(value)], value.sharding.dims)
    return {factors[0] for factors, dim in dims if any(a.overlaps(b) for a in dim.axes for b in axes)}


def _placed_along(mesh: Mesh, sharding: Sharding, axes: Axes) -> list[tuple[int, Axis]]:
    """Each axis of the sharding that may overlap one of `axes` of the mesh, with its dim."""
    found = []
    for index, dim in enumerate(sharding.dims):
        for axis in dim.axes:
            other = sharding.mesh
            own = (axis,) if other == mesh else mesh.axes_for(other.digits([axis]), other.device_ids)
            if own is None or any(part.overlaps(wanted) for part in own for wanted in axes):
                found.append((index, axis))
    return found


class Tracer:
    def __init__(self, program: DeviceProgram, names: Names, provenance: Provenance | None) -> None:
        self._program, self._names, self._provenance = program, names, provenance
        self._mesh = mesh = program.source.mesh
        self._axes = cache(lambda attrs: axes_along(attrs, mesh))
        self._spelled = cache(lambda layout: layout and layout.as_sharding(mesh))
        self._placed_along, self._rules = cache(partial(_placed_along, mesh)), RuleCache(rule_for)
        self._results = dict(zip(program.module.main.outputs, program.source.results))

    def trace(self, collective: Collective) -> Blamed:
        op = collective.instruction
        if (cause := self._program.causes.get(op)) is None:
            return Blamed(collective, "unknown", None if self._provenance else next(iter(op.operands), None))
        why, value, origin = self._why(op, cause), cause.value, op.origin
        if why == "written" and origin:
            return self._written(collective, origin)
        axes = self._axes(op.attrs) or self._mesh.axes
        roots = (self._root(values, axes) for values in self._suspects(op, why, value))
        annotation = next(filter(None, roots), None)
        other = None if why in ("sum", "halo", "combine") else self._conflicting(op, cause, axes, annotation)
        if annotation is None:  # the value was whole or on one device, so what wants it elsewhere is to blame
            annotation, other = other or self._stated(value), None
        # Of two annotations that clash at an op, the one on the op's own operand is the nearer cause.
        is_far = why == "operand" and value and annotation not in (value, self._names.roles.original(value))
        culprit = other if is_far and origin and other in origin.operands else annotation
        before, after = self._spelled(cause.before), self._spelled(cause.after)
        return Blamed(collective, why, value, before, after, annotation, other, culprit)

    def _written(self, collective: Collective, origin: Instruction) -> Blamed:
        """Autodiff gives a collective of its own the line of the op that it transposes."""
        value = next(iter(origin.operands), None)
        if self._names.phase(origin) != "backward" or origin.location.frames[:1] not in self._forward_lines:
            return Blamed(collective, "written", value)
        along = {axis.name for axis in self._axes(collective.instruction.attrs) or ()}
        manual = next((op for op in self._program.source.graph.enclosing(origin) if op.op == "manual"), None)
        unsplit = []
        if manual and read_scope(origin.location.scope).primitive.startswith(_IMPLICIT_SUMS):
            inputs = zip(manual.operands, manual.attrs["in_shardings"], manual.regions[0].params)
            for operand, sharding, param in inputs:
                fits = param.shape and sorted(param.shape) == sorted(origin.result.shape[-param.type.rank :])
                if fits and along.isdisjoint(axis.name for axis in sharding.dim_axes()):
                    unsplit.append(operand)
        return Blamed(collective, "autodiff", value, unsplit=tuple(unsplit))

    @cached_property
    def _forward_lines(self) -> set[tuple[Frame, ...]]:
        ops = (op for op in self._program.source.main.walk() if op.location.frames)
        return {op.location.frames[:1] for op in ops if self._names.phase(op) != "backward"}

    def _why(self, op: Instruction, cause: Cause) -> str:
        origin = op.origin
        if cause.why == "written":
            return "written" if origin and origin.traits.collective else "combine"
        if op.op in ("all_reduce", "reduce_scatter") and cause.before and cause.before.pending:
            return "sum"
        if cause.why != "output" and origin and origin.traits.annotation:
            return "constraint"
        return cause.why

    def _suspects(self, collective: Instruction, why: str, value: Value | None) -> Iterator[list[Value]]:
        """The values that may have brought the collective's axes to it, likeliest first."""
        if why == "sum":  # it is there because of a split dim that some earlier op summed over
            yield from (op.operands for op in _origins_before(collective) if not _passes_sums_on(op))
        if value:
            yield [value]
        yield from (op.operands[:_LOOK_BACK] for op in _origins_before(collective))

    def _root(self, values: Iterable[Value], axes: Axes, besides: Value | None = None) -> Value | None:
        """The annotation that put one of `axes` on one of the values. One on a value itself goes first."""
        found, provenance = None, self._provenance
        for value in values:
            if provenance and value.sharding:
                for dim, axis in self._placed_along(value.sharding, axes):
                    annotation = provenance.trail(value, dim, axis).annotation
                    if annotation is not besides:
                        if annotation is value:
                            return value
                        found = found or annotation
            declared = value.declared
            if (
                declared
                and value is not besides
                and any(a.overlaps(b) for a in declared.unreduced for b in axes)
            ):
                return value
        return found

    def _conflicting(
        self, op: Instruction, cause: Cause, axes: Axes, annotation: Value | None
    ) -> Value | None:
        origin = op.origin
        if cause.why == "output":
            result = self._results.get(op.result)
            stated = [result if result and result.declared else None]
        elif cause.why == "result" or (origin and origin.traits.annotation):
            stated = [self._stated(value) for value in (origin.results if origin else ())]
        else:
            stated = []
        if found := next((value for value in stated if value and value is not annotation), None):
            return found
        others = [*origin.operands, *origin.results] if origin and not origin.regions else []
        others = [value for value in others if value is not cause.value]
        if origin and cause.value and len(others) > 1:
            rule = self._rules.of(origin)
            own = _factors_along(rule, origin, cause.value, axes)
            differing = [value for value in others if _factors_along(rule, origin, value, axes) != own]
            if found := self._root(differing, axes, annotation):
                return found
        return self._root(others, axes, annotation)

    def _stated(self, value: Value | None) -> Value | None:
        """The value if it is annotated, or the constraint that it took its sharding from."""
        if value is None or value.declared:
            return value
        constraint = self._provenance and self._provenance.propagation.copied.get(value)
        return constraint.result if constraint and constraint.traits.annotation else None
