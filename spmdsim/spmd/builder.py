"""What a partitioner works with: the global program's values as shards, and the means to reshard them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from spmdsim.ir import Attrs, Instruction, Module, Region, TensorType, Value
from spmdsim.propagation.rule import RuleCache, rule_for
from spmdsim.sharding import Groups, Sharding
from spmdsim.source.lines import SourceLines
from spmdsim.spmd.deferral import Liveness
from spmdsim.spmd.emitter import Emitter
from spmdsim.spmd.factors import Factor
from spmdsim.spmd.layout import Layout, Layouts
from spmdsim.spmd.registry import DEFAULT, PARTITIONERS
from spmdsim.spmd.repeats import repeated_dims
from spmdsim.spmd.reshard import emit_step
from spmdsim.spmd.routes import ReshardStep, route
from spmdsim.spmd.strategy import Surcharge
from spmdsim.support.errors import SpmdsimError


@dataclass(eq=False, slots=True)
class Sharded:
    """A global tensor of type `type`, of which each device holds `local`."""

    type: TensorType
    layout: Layout
    local: Value
    uniform: Value | None = None
    """The scalar that every element equals, if there is one. Such a tensor is remade, never moved."""
    value: Value | None = None
    """The value of the global program that this is, once it is bound to one."""
    copies: dict[Layout, Value] = field(default_factory=dict)
    """Every layout in which the tensor is already at hand."""
    unsliced: Layout | None = None
    """The layout that it was computed in, if `layout` is only a slice of that."""

    def __post_init__(self) -> None:
        self.copies[self.layout] = self.local


class Cause(NamedTuple):
    """Why a collective is there. `why` is "operand", "result", "output", "halo", "combine" or "written"."""

    why: str
    value: Value | None = None
    before: Layout | None = None
    after: Layout | None = None


class Reshard(NamedTuple):
    """One step of a reshard, such as "slice" or "all_gather", which brought `source` to `layout`."""

    kind: str
    source: Value
    layout: Layout
    cause: Cause


@dataclass(frozen=True, eq=False)
class Precedents:
    """Choices that follow from an op's signature, and so hold for any annotations."""

    rules: RuleCache = field(default_factory=lambda: RuleCache(rule_for))
    strategies: dict[tuple[Any, ...], Any] = field(default_factory=dict)


_WRITTEN = Cause("written")


class Builder(Emitter):
    def __init__(self, module: Module, precedents: Precedents) -> None:
        super().__init__()
        self.module = module
        self.layouts = Layouts(module)
        self._targets: dict[tuple[int, int], tuple[Layout, Sharding | None]] = {}
        self.bound: dict[Value, Sharded] = {}
        self.causes: dict[Instruction, Cause] = {}
        self.reshards: dict[Value, Reshard] = {}
        self.avoided_sums: dict[Instruction, Groups] = {}
        self.fallbacks: dict[Instruction, str] = {}
        self.notes: list[str] = []
        self.rules, self.strategies = precedents.rules, precedents.strategies
        self.only_shifted: dict[tuple[Value, int], bool] = {}
        self.liveness = Liveness(module)
        self._has_manual_regions = any(op.op in ("manual", "to_local") for op in module.main.walk())
        self._cause = _WRITTEN
        self._made: list[tuple[Sharded, Layout]] = []

    def target(self, value: Value) -> Layout:
        """The layout that propagation gave a value."""
        key = id(value.sharding), len(value.type.shape)  # hashing a sharding costs more than all the rest
        if key not in self._targets:
            self._targets[key] = self.layouts.of(value.sharding, key[1]), value.sharding
        return self._targets[key][0]

    def stated(self, op: Instruction, factors: Sequence[Factor], surcharge: Surcharge | None) -> None:
        """Hears how each op can be split. The search for shardings listens here."""

    def operands(self, op: Instruction) -> list[Sharded]:
        return [*map(self.bound.__getitem__, op.operands)]

    def at(self, op: Instruction) -> str:
        """For a note: ` at model.py:31`, if the op has a line."""
        return "".join(f" at {frame}" for frame in self._lines.of(op)[:1])

    @cached_property
    def _lines(self) -> SourceLines:
        return SourceLines(self.module)

    def scalar(self, value: Value) -> Value:
        """A scalar of the global program, on every device."""
        return self.reshard(self.bound[value], Layout.whole(self.layouts.grid, 0))

    def local(
        self, op: Instruction, operands: Sequence[Value], types: Sequence[TensorType], **changes: Any
    ) -> list[Value]:
        """Emit `op` itself on local values, with `changes` to its attributes."""
        attrs = op.attrs.updated(**changes) if changes else op.attrs
        if "sharding_rule" in attrs:  # it describes the global shapes
            attrs = Attrs({key: value for key, value in attrs.items() if key != "sharding_rule"})
        return self.append(op.op, operands, types, attrs, op.regions, op.name)

    def reshard(self, tensor: Sharded, layout: Layout, why: str = "operand") -> Value:
        """The tensor's shards in `layout`, from the cheapest copy at hand."""
        if (local := tensor.copies.get(layout)) is not None:
            return local
        if tensor.uniform and not layout.pending:
            return self.full(layout.local_type(tensor.type), tensor.uniform)
        if not tensor.type.size:
            return self.full(layout.local_type(tensor.type), self.constant(0, tensor.type.dtype))
        shape = tensor.type.shape
        before = min(tensor.copies, key=lambda start: route(shape, start, layout).cost)
        # What is sent to be combined is partial results, which only bear the name of `tensor.value`.
        is_moved = why != "combine" and route(shape, before, layout).cost
        with self.because(Cause(why, tensor.value, before, layout)):
            if is_moved and (repeated := self._repeats(tensor, before)):
                local = self._move_one_slice(tensor, before, layout, repeated)
            else:
                local = self._move(tensor, before, layout)
        self._keep(tensor, layout, local)
        return local

    def mask(self, local: Value, type: TensorType, layout: Layout, dim: int, fill: Value) -> Value:
        """Overwrite the padding of one dim."""
        if local.shape[dim] * layout.tiles(dim) == type.shape[dim]:
            return local
        real = self.compare("LT", self.positions(layout.groups(dim), local.shape[dim]), type.shape[dim])
        return self.select_along(dim, real, local, fill)

    @contextmanager
    def because(self, cause: Cause) -> Iterator[None]:
        outer, self._cause = self._cause, cause
        try:
            yield
        finally:
            self._cause = outer

    def communicated(self, collective: Instruction) -> None:
        self.causes[collective] = self._cause

    def parameter(self, value: Value, layout: Layout) -> Sharded:
        """Add a parameter to the region being emitted."""
        self.region.params.append(Value(layout.local_type(value.type), value.name))
        return Sharded(value.type, layout, self.region.params[-1])

    def inline(self, region: Region, arguments: Sequence[Sharded]) -> list[Sharded]:
        """Partition a region's instructions into the region being emitted, and return its outputs."""
        origin, frontend = self.origin, self.frontend
        is_call = origin is not None and origin.op == "call"
        for param, argument in zip(region.params, arguments):
            self._bind(param, argument, passing=is_call)
        for op in region.instructions:
            if op in self.liveness.live:
                # An inlined call is gone, so its instructions carry its attributes.
                self.frontend = frontend.updated(**op.frontend) if is_call else op.frontend
                known = len(self._made)
                self._partition(op)
                if op in self.liveness.only_watched:
                    self._forget_copies(known)
        self.origin, self.frontend = origin, frontend
        return [self.bound[value] for value in region.outputs]

    def subregion(self, region: Region, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> Region:
        """Partition a region into one of its own, such as a loop's body."""
        known = len(self._made)
        with self.nested() as local:
            results = self.inline(region, [self.parameter(*pair) for pair in zip(region.params, inputs)])
            local.outputs = [self.reshard(*pair, "output") for pair in zip(results, outputs)]
        self._forget_copies(known)
        return local

    def _partition(self, op: Instruction) -> None:
        self.origin = op
        try:
            if op.results and 0 in op.results[0].type.shape and _is_empty(op):
                results: Sequence[Sharded] = [self._empty(value) for value in op.results]
            else:
                results = (PARTITIONERS.get(op.key) or PARTITIONERS[DEFAULT])(self, op)
            for value, result in zip(op.results, results, strict=True):
                self._bind(value, result, passing=op.op == "call")
        except SpmdsimError as error:
            raise error.at(op.place) from None

    def _empty(self, value: Value) -> Sharded:
        zero, layout = self.constant(0, value.type.dtype), self.target(value)
        return Sharded(value.type, layout, self.full(layout.local_type(value.type), zero))

    def _bind(self, value: Value, tensor: Sharded, passing: bool) -> None:
        """Bring a tensor to its value's layout. One only `passing` a call's boundary keeps its own."""
        target = self.target(value)
        tensor.value = tensor.value or value
        if (
            tensor.layout == target
            or (passing and not value.declared)
            or (tensor.layout.pending and self.liveness.may_stay_pending(value))
        ):
            self.bound[value] = tensor
            return
        settled = Sharded(value.type, target, self.reshard(tensor, target, "result"), tensor.uniform, value)
        # Later ops may skip a slice, but no collective: the value must really get the sharding it was given.
        if not value.declared and not route(value.shape, tensor.layout, target).cost:
            settled.copies[tensor.layout] = tensor.local
            settled.unsliced = tensor.layout
        self.bound[value] = settled

    def _keep(self, tensor: Sharded, layout: Layout, local: Value) -> None:
        if layout not in tensor.copies:
            tensor.copies[layout] = local
            self._made.append((tensor, layout))

    def _forget_copies(self, since: int) -> None:
        for tensor, layout in self._made[since:]:
            tensor.copies.pop(layout, None)
        del self._made[since:]

    def _route(self, shape: tuple[int, ...], start: Layout, goal: Layout) -> tuple[ReshardStep, ...]:
        if self._has_manual_regions and start.grid != goal.grid and not (start.is_whole or goal.is_whole):
            # A permute between grids takes any replica for a sender, but manual axes hold no replicas.
            whole = Layout.whole(start.grid, len(shape))
            return route(shape, start, whole).steps + route(shape, whole, goal).steps
        return route(shape, start, goal).steps

    def _move(self, tensor: Sharded, start: Layout, goal: Layout) -> Value:
        local, shape = tensor.copies[start], tensor.type.shape
        for step in self._route(shape, start, goal):
            moved = emit_step(self, local, shape, start, step)
            self.reshards.setdefault(moved, Reshard(step.kind, local, step.after, self._cause))
            local, start = moved, step.after
            self._keep(tensor, start, local)
        return local

    def _move_one_slice(self, tensor: Sharded, start: Layout, goal: Layout, repeated: list[int]) -> Value:
        local, type, shape = tensor.copies[start], tensor.type, goal.local_shape(tensor.type.shape)
        for dim in repeated:
            local, type = self.slice(local, dim, 0, 1), type.with_dim(dim, 1)
            start, goal = start.with_dim(dim, ()), goal.with_dim(dim, ())
        return self.broadcast(self._move(Sharded(type, start, local), start, goal), shape, range(type.rank))

    def _repeats(self, tensor: Sharded, layout: Layout) -> list[int]:
        """The dims along which every shard holds one slice over and over, and no padding."""
        if tensor.value is None or layout.pending:
            return []
        shape, dims = tensor.type.shape, self._repeated_dims.get(tensor.value, ())
        return [dim for dim in dims if shape[dim] > 1 and shape[dim] % layout.tiles(dim) == 0]

    @cached_property
    def _repeated_dims(self) -> dict[Value, set[int]]:
        return repeated_dims(self.module.main)


def _is_empty(op: Instruction) -> bool:
    return not op.regions and all(0 in value.type.shape for value in op.results)
