"""Values that do not end up sharded as their annotations, or the ops next to them, ask."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from spmdsim.analysis.layers import Layers
from spmdsim.analysis.naming import Names
from spmdsim.ir import Value
from spmdsim.layers.rolling import Translation
from spmdsim.sharding import Axis, Sharding, merge_axes, spell
from spmdsim.spmd import Layout
from spmdsim.spmd.program import DeviceProgram

_OPERAND = "\0"


class Unhonoured(NamedTuple):
    """What happened, in a sentence that follows the value's name, and what to do."""

    outcome: str
    remedy: str
    operand: Value | None = None
    """The value whose name takes the place of `_OPERAND` in the outcome."""

    def moved(self, at: Translation) -> "Unhonoured":
        return self if self.operand is None else self._replace(operand=at(self.operand))

    def told(self, names: Names) -> str:
        return self.outcome.replace(_OPERAND, names.label([self.operand])) if self.operand else self.outcome


def find_unhonoured(program: DeviceProgram) -> dict[Value, Unhonoured]:
    layers = Layers.of(program)
    found = dict(layers.entries(_against_annotations, Unhonoured.moved))
    for value, fault in layers.entries(_at_boundaries).items():
        found.setdefault(value, fault)
    return found


def quoted(axes: Iterable[Axis]) -> str:
    return " and ".join(dict.fromkeys(repr(axis.name) for axis in axes))


def _against_annotations(program: DeviceProgram) -> dict[Value, Unhonoured]:
    annotated = (
        value for value in (*program.source.main.values(), *program.source.results) if value.declared
    )
    return {value: fault for value in annotated if (fault := _against_annotation(value, program))}


def _at_boundaries(program: DeviceProgram) -> dict[Value, Unhonoured]:
    module, bound, found = program.source, program.bound, {}
    for param in module.main.params:
        if param in bound and (fault := _at_boundary(param, "argument", bound[param].copies, program)):
            found[param] = fault
    for result, output in zip(module.results, module.main.outputs):
        if output in bound and (fault := _at_boundary(result, "result", [bound[output].layout], program)):
            found[result] = fault
    return found


def _against_annotation(value: Value, program: DeviceProgram) -> Unhonoured | None:
    local, op = program, value.producer
    if not _meets(value.sharding, value.declared):
        outcome = f"asks for {spell.spec(value.declared)}, but gets {spell.spec(value.sharding)}"
        return Unhonoured(outcome, "Use axes that divide its dims, or leave no dim unconstrained.")
    if op is None or not op.traits.annotation:
        return None
    source = op.operands[0]
    if (tensor := local.bound.get(value)) is None:
        if source not in local.bound or _meets(source.sharding, value.declared):
            return None
        kept = f"{_OPERAND} stays {spell.spec(source.sharding)}"
        outcome = f"asks for {spell.spec(value.declared)}, but nothing uses its result, and {kept}"
        return Unhonoured(outcome, "Use the value that the constraint returns.", source)
    step = local.reshards.get(tensor.local)
    users = local.module.graph.users(tensor.local) if step else []
    if step and step.kind == "slice" and users and all(user and user.op == "all_gather" for user in users):
        axes = quoted(tensor.layout.as_sharding(program.source.mesh).dim_axes())
        outcome = f"splits {_OPERAND} over {axes}, and it is gathered again before any op uses it"
        return Unhonoured(outcome, "Remove that constraint, or shard the ops around it alike.", source)
    return None


def _at_boundary(
    value: Value, role: str, inside: Iterable[Layout], program: DeviceProgram
) -> Unhonoured | None:
    """JAX's arguments and results are split evenly, and as a PartitionSpec can spell."""
    if value.declared and value.declared.is_closed:
        return None
    mesh, own = program.source.mesh, value.sharding
    kept = f"is only {spell.spec(own)}" if own and any(own.dim_axes()) else "is replicated"
    for dim, layout in _split_further(value, list(inside)):
        axes, size, ways = layout.as_sharding(mesh).dims[dim].axes, value.shape[dim], layout.tiles(dim)
        if size % ways:
            return Unhonoured(
                f"({value.type}) {kept}: dim {dim} is split {ways:,} ways over {quoted(axes)} inside the "
                f"program, but {size:,} does not divide by {ways:,}, and JAX pads no {role}",
                "Round the dim up to a multiple of the axes' size, or split another dim.",
            )
        if role == "result" and (parts := [axis for axis in axes if axis not in mesh.axes]):
            return Unhonoured(
                f"({value.type}) {kept}: dim {dim} is split over only a part of {quoted(parts)} inside the "
                "program, and a PartitionSpec cannot say so",
                "Give the result an out_sharding, or make that part a mesh axis of its own.",
            )
    return None


def _split_further(value: Value, layouts: Sequence[Layout]) -> Iterator[tuple[int, Layout]]:
    """The dims that were left to propagation, with the layouts that split them more than the value is."""
    own, declared = value.sharding, value.declared
    if any(sharding and sharding.mesh.device is not None for sharding in (own, declared)):
        return
    for dim, size in enumerate(value.shape):
        if size > 1 and (not declared or declared.dims[dim].open):
            tiles = own.tiles[dim] if own else 1
            yield from ((dim, layout) for layout in layouts if layout.tiles(dim) > tiles)


@lru_cache(maxsize=2**12)
def _meets(actual: Sharding | None, wanted: Sharding | None) -> bool:
    """Whether each dim has the axes that were asked for, and, unless it is open, no others."""
    if wanted is None or not wanted.mesh.shape:
        return True
    own = actual.on(wanted.mesh) if actual else Sharding.whole(wanted.mesh, len(wanted.dims))
    if own is None:
        return False
    for got, asked in zip(own.dims, wanted.dims):
        has, needs = (merge_axes(axis for axis in dim.axes if axis.size > 1) for dim in (got, asked))
        extends = len(has) >= len(needs) and all(need.starts(axis) for need, axis in zip(needs, has))
        if has != needs and not (asked.open and extends):
            return False
    return True
