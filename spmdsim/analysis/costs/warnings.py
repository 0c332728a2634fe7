"""Signs that a sharding wastes traffic, memory or arithmetic."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from spmdsim.analysis.costs.arithmetic import executed, flops, is_view
from spmdsim.analysis.costs.traffic import axes_along
from spmdsim.analysis.costs.unhonoured import find_unhonoured, quoted
from spmdsim.analysis.costs.variation import Varying
from spmdsim.analysis.layers import Layers
from spmdsim.analysis.naming import Names
from spmdsim.analysis.shardings.provenance import Provenance
from spmdsim.ir import Instruction, TensorType, Value, inputs_of
from spmdsim.ir.ops import CUSTOM_PARTITIONING
from spmdsim.layers.rolling import Translation
from spmdsim.propagation import rule_for
from spmdsim.sharding import Sharding, spell
from spmdsim.sharding.parse import leaves_of, parse_hlo_sharding
from spmdsim.spmd import Layout
from spmdsim.spmd.program import DeviceProgram

LARGE_BYTES = 16 * 2**20
REPEATED_SHARE = 0.2
PADDING_SHARE = 0.2
PADDED_SIZE = 0.1
"""Padding is ignored in shards smaller than this share of the largest."""


@dataclass(frozen=True)
class Warning:
    """docs/plan.md lists the kinds, such as "fallback" and "replicated"."""

    kind: str
    message: str
    remedy: str
    source: tuple[str, ...]
    count: int = 1
    """How many places it stands for."""
    bytes: int | None = None
    """What one device holds of the values in question, all together."""


def find_warnings(
    program: DeviceProgram, names: Names, provenance: Provenance | None, varying: Varying
) -> list[Warning]:
    """By kind, and within a kind the largest first."""
    search = _Search(program, names, provenance, varying)
    finders = [search.rematerialized, search.regathered, search.fallbacks, search.not_honoured]
    finders += [search.replicated, search.repeated, search.padding]
    return [
        warning for find in finders for warning in sorted(find(), key=lambda warning: -(warning.bytes or 0))
    ]


class _Padded(NamedTuple):
    holder: Value
    """The first padded value that has this very shard."""
    shard: TensorType
    layout: Layout
    share: float

    def moved(self, at: Translation) -> "_Padded":
        return _Padded(at(self.holder), self.shard, self.layout, self.share)


class _Search:
    """The functions after this class find the places, once for a repeated layer. It groups and names them."""

    def __init__(
        self, program: DeviceProgram, names: Names, provenance: Provenance | None, varying: Varying
    ) -> None:
        self._program, self._names, self._provenance, self._varying = program, names, provenance, varying
        self._mesh, self._local, self._layers = program.source.mesh, program.module, Layers.of(program)

    def rematerialized(self) -> Iterator[Warning]:
        reported = self._program.rematerializations
        places = Counter((self._names.source(own.origin), own.before, own.after) for own in reported)
        for (source, *ends), count in places.items():
            before, after = map(self._in_axes, ends)
            yield Warning(
                "rematerialized",
                f"XLA finds no way from {before} to {after} but to gather the value whole, which it calls "
                "an involuntary full rematerialization",
                "Constrain the value to a sharding between the two, or make the two agree.",
                source,
                count,
            )

    def _in_axes(self, hlo: str) -> str:
        """In the mesh's own axes, if they can spell it."""
        leaf = next(iter(leaves_of(parse_hlo_sharding(hlo))), None)
        named = leaf.on(self._mesh) if isinstance(leaf, Sharding) else None
        return spell.spec(named) if named else hlo

    def regathered(self) -> Iterator[Warning]:
        causes, gathers = self._program.causes, dict[Value, Instruction]()
        for op in reversed(self._layers.select(_only_split)):
            if op.op == "all_gather" and op in causes and (value := causes[op].value):
                gathers[value] = op
        for family in self._names.families(reversed(gathers)):
            op = gathers[family[0]]
            yield Warning(
                "regathered",
                f"{self._names.label(family)} ({family[0].type}) is gathered over {self._gathered_axes(op)} "
                "and split again before any op needs it whole",
                "Remove the constraint that gathers it, or give that constraint the later sharding.",
                self._names.source(op),
                len(family),
                sum(gathers[value].result.type.nbytes for value in family),
            )

    def fallbacks(self) -> Iterator[Warning]:
        alike: dict[Hashable, list[Instruction]] = defaultdict(list)
        reasons = self._program.fallbacks
        for op, reason in reasons.items():
            alike[reason, self._names.site(op)].append(op)
        for ops in alike.values():
            name = self._names.label(ops[0].results[:1]) if ops[0].results else ops[0].key
            yield Warning(
                "fallback",
                f"the operands of {name} are gathered, because {reasons[ops[0]]}",
                _fallback_remedy(ops[0]),
                self._names.source(ops[0]),
                len(ops),
            )

    def not_honoured(self) -> Iterator[Warning]:
        faults = find_unhonoured(self._program)
        for family in self._names.families(faults):
            fault = faults[family[0]]
            message = f"{self._names.mention(family)} {fault.told(self._names)}"
            yield Warning("not-honoured", message, fault.remedy, self._source(family[0]), len(family))

    def replicated(self) -> Iterator[Warning]:
        firsts = [value for value, is_news in self._layers.entries(_large_and_whole).items() if is_news]
        for family in self._names.families(firsts):
            name = self._names.label(family)
            yield Warning(
                "replicated",
                f"{name} ({family[0].type}) is replicated on all {self._local.devices:,} devices",
                "If memory is short, shard it with in_shardings or with_sharding_constraint.",
                self._source(family[0]),
                len(family),
                sum(value.type.nbytes for value in family),
            )

    def repeated(self) -> Iterator[Warning]:
        amounts, varying = self._layers.table(_users_flops), self._varying
        by_axes: dict[frozenset[str], int] = defaultdict(int)
        for op, amount in amounts.items():
            by_axes[varying[op.result]] += amount
        for name in [name for name, size in self._mesh.shape if size > 1]:
            repeated = sum(amount for axes, amount in by_axes.items() if name not in axes)
            if repeated and (share := repeated / sum(by_axes.values())) >= REPEATED_SHARE:
                by_source: dict[tuple[str, ...], int] = defaultdict(int)
                for op in self._local.main.walk():
                    if op in amounts and name not in varying[op.result]:
                        by_source[self._names.source(op)] += amounts[op]
                yield Warning(
                    "repeated",
                    f"{share:.0%} of the arithmetic is repeated by all "
                    f"{self._mesh.sizes[name]:,} devices along {name!r}",
                    f"Shard a dim of those ops' operands over {name!r}, or give its devices to another axis.",
                    max(by_source, key=by_source.__getitem__),
                )

    def padding(self) -> Iterator[Warning]:
        padded = self._layers.entries(_much_padded, _Padded.moved)
        alike: dict[Hashable, dict[Value, Value]] = defaultdict(dict)
        for value, (holder, _, layout, _) in padded.items():
            roots = self._provenance.roots(value) if self._provenance else []
            uneven = (root.annotation for root in roots if value.shape[root.dim] % layout.tiles(root.dim))
            alike[self._names.family(next(uneven, value))].setdefault(holder, value)
        for found in alike.values():
            value = max(found.values(), key=lambda own: padded[own].share * own.type.nbytes)
            _, _, layout, share = padded[value]
            spec = spell.spec(layout.as_sharding(self._mesh))
            name = self._names.label([value])
            yield Warning(
                "padding",
                f"{share:.0%} of the shards of {name} ({value.type}) is padding, "
                f"since {spec} does not divide it",
                "Round the dim up to a multiple of the axes' size, or split another dim.",
                self._source(value),
                len(found),
                sum(padded[own].shard.nbytes for own in found),
            )

    def _source(self, value: Value) -> tuple[str, ...]:
        """A result has the line of the op that fills it."""
        module = self._program.source
        if value in module.results:
            value = module.main.outputs[module.results.index(value)]
        return self._names.source(self._names.definition(value))

    def _gathered_axes(self, gather: Instruction) -> str:
        return quoted(axes_along(gather.attrs, self._mesh) or self._mesh.axes)


def _only_split(program: DeviceProgram) -> list[Instruction]:
    """The gathers and per-element ops whose results only lead to each device taking its own shard of them."""
    splits = {
        op
        for local, step in program.reshards.items()
        if step.kind == "slice" and (op := local.producer) and op.result is local
    }
    read = {value for op in splits for value in inputs_of(op)}
    found = []
    for op, _ in reversed(executed(program.module)) if splits else ():
        if op.results and op.result in read and (op.op == "all_gather" or _is_per_element(op)):
            users = program.module.graph.users(op.result)
            if users and splits.issuperset(users):
                found.append(op)
                if op.op != "all_gather":
                    splits.add(op)
                    read.update(inputs_of(op))
    return found[::-1]


def _large_and_whole(program: DeviceProgram) -> dict[Value, bool]:
    """The large values that every device holds all of, and whether each is news."""
    manual = (op for op in program.source.main.walk() if op.op == "manual")
    per_device = {value for op in manual for value in op.regions[0].values()}
    found, large = [], dict[Value, Value]()
    for value, tensor in program.bound.items():
        if not tensor.layout.is_whole or tensor.layout.device is not None or value in per_device:
            continue
        maker = tensor.local.producer
        is_manual = value.sharding and value.sharding.manual
        if value.type.nbytes >= LARGE_BYTES and not is_manual and not (maker and is_view(maker)):
            found.append(value)
            large.setdefault(tensor.local, value)
    # What is computed from such a value, element by element, is no news.
    firsts = {value for local, value in large.items() if not _follows(local, large)}
    return {value: value in firsts for value in found}


def _users_flops(program: DeviceProgram) -> dict[Instruction, int]:
    """Of all runs of each op that the user wrote, unless it works on one element."""
    ops = ((op, runs) for op, runs in executed(program.module) if _is_users(op, program))
    return {op: amount for op, runs in ops if (amount := flops(op) * runs) > runs}


def _is_users(op: Instruction, program: DeviceProgram) -> bool:
    """Offsets, masks and the combining of each shard's result are the partitioner's own work."""
    if not op.origin or (op.origin.op != op.op and not (op.traits.matrix and op.origin.traits.matrix)):
        return False
    source = op.operands[0].producer if op.operands else None
    cause = program.causes.get(source) if source else None
    return not cause or cause.why != "combine"


def _much_padded(program: DeviceProgram) -> dict[Value, _Padded]:
    @cache
    def padding(whole: TensorType, shard: TensorType, layout: Layout) -> float:
        held = shard.size * layout.grid.size(layout.axes)
        return 1 - whole.size / held if held else 0

    shards = {tensor.local.type for tensor in program.bound.values()}
    least = PADDED_SIZE * max((shard.size for shard in shards), default=0)
    found, holders = {}, dict[Value, Value]()
    for value, tensor in program.bound.items():
        local, share = tensor.local, padding(value.type, tensor.local.type, tensor.layout)
        if share >= PADDING_SHARE and local.type.size >= least:
            found[value] = _Padded(holders.setdefault(local, value), local.type, tensor.layout, share)
    return found


def _is_per_element(op: Instruction) -> bool:
    traits = op.traits
    return traits.elementwise or (traits.rearranges and not traits.reduces and op.op != "broadcast_in_dim")


def _follows(local: Value, large: dict[Value, Value]) -> bool:
    op = local.producer
    return op is not None and _is_per_element(op) and any(value in large for value in op.operands)


def _fallback_remedy(op: Instruction) -> str:
    is_unknown = op.op == "custom_call" and op.key != CUSTOM_PARTITIONING and rule_for(op) is None
    if is_unknown and len(op.results) == 1 and [value.type for value in op.operands] == [op.result.type]:
        return (
            f"If the call only returns its operand, pass --identity {op.key}. Else, wrap it in a shard_map."
        )
    return "Split other dims, or wrap the op in a shard_map."
