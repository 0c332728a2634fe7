"""What each collective is for, in the field's words. It follows from the dataflow, never from axis names."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from spmdsim.analysis.costs.parallelism import Parallelism
from spmdsim.analysis.costs.traffic import SUMS, Collective, effect_of
from spmdsim.analysis.costs.variation import Varying
from spmdsim.analysis.roles import Roles, is_matmul
from spmdsim.ir import Instruction, Value
from spmdsim.spmd.program import DeviceProgram

Axes = frozenset[str]

_REACH = 200
"""How many values around a collective may show its purpose. The residual stream would lead to them all."""


class Purpose(StrEnum):
    WEIGHT_GATHER = "fsdp-gather"
    GRADIENT_SCATTER = "gradient-reduce-scatter"
    GRADIENT_SUM = "gradient-all-reduce"
    UPDATE_GATHER = "update-gather"
    TENSOR_SUM = "tensor-parallel-sum"
    TENSOR_GATHER = "tensor-parallel-gather"
    EXPERT = "expert-exchange"
    SEQUENCE = "sequence-parallel-exchange"
    LOOKUP = "embedding-lookup"
    HALO = "halo-exchange"
    REDUCTION = "reduction"
    WRITTEN = "written"
    UNKNOWN = "unknown"
    """In a program that we did not partition, what follows no scheme may still be meant."""
    UNEXPECTED = "unexpected"


class Verdict(NamedTuple):
    purpose: Purpose
    oddity: str = ""
    """What is amiss with the collective, where we can say more than that it follows no scheme."""


def _odd(oddity: str) -> Verdict:
    return Verdict(Purpose.UNEXPECTED, oddity)


_SLICED_SUM = Verdict(
    Purpose.GRADIENT_SUM,
    "the sum is then sliced: a reduce-scatter, which XLA may make of the two, sends half",
)
_MISLAID_GRADIENT = _odd("the gradient is sharded otherwise than its weight or its optimizer state")
_SUMMED_BATCH = _odd(
    "activations are summed over an axis that splits the batch; FSDP would gather the weight"
)
_GATHERED_BATCH = _odd("activations are gathered along an axis that splits the batch")
_NEEDLESS_WEIGHT_GATHER = _odd("the weight is gathered along an axis that does not split the batch there")
_BETWEEN_EXPERTS = _odd("it lies between two of the experts' matmuls, which could share one sharding")
_BETWEEN_MATMULS = _odd("one matmul splits it and the next takes it whole, but could sum over the split")
_GATHERED_EXPERTS = _odd("each device gathers what all experts hold, instead of sending its tokens to them")
SPARES_A_SUM = (
    "it stands in for a sum of partial results, which sends more, and which XLA is likely to choose"
)
MIXED_EXAMPLES = _odd(
    "it adds up different devices' per-example gradients; `lax.pcast` the input to varying first"
)


class Purposes:
    """Reads the per-device program alone, so it serves shard_maps and compilers' output too."""

    def __init__(self, program: DeviceProgram, roles: Roles, varying: Varying) -> None:
        """`roles` are those of the global program, which show a gradient that a compiler sums piecemeal."""
        self._causes, self._global_roles = program.causes, roles
        self._mesh, self._graph = program.module.mesh, program.module.graph
        self._split = Parallelism(program, varying)
        self._roles = self._split.roles
        self._recovered = program.causes if program.module.is_partitioned else {}
        self._avoided_sums = program.avoided_sums
        self._matmuls = {op.origin: op for op in self._roles.matmuls}
        self._weight_shapes = {tuple(sorted(weight.shape)) for weight in self._split.weights.values()}

    def of(self, collective: Collective, why: str) -> Verdict:
        """`why` is the cause that blame found."""
        op = collective.instruction
        axes = frozenset(label.partition(":(")[0] for label in collective.axes or self._mesh.sizes)
        is_ours = why not in ("written", "autodiff", "unknown")
        if why in ("halo", "combine"):
            return Verdict(Purpose.HALO if why == "halo" else Purpose.REDUCTION)
        if why in ("operand", "result") and (instead := self._in_place_of_sum(op, axes)):
            return instead
        if self._gathers_experts(op, axes):
            return _GATHERED_EXPERTS
        verdict = self._scheme(op, axes, is_ours) if op.operands and op.results else None
        if verdict and (is_ours or verdict.purpose is not Purpose.UNEXPECTED):
            return verdict
        return Verdict(
            Purpose.UNEXPECTED if is_ours else Purpose.UNKNOWN if why == "unknown" else Purpose.WRITTEN
        )

    def _gathers_experts(self, op: Instruction, axes: Axes) -> bool:
        """Whether XLA gathers a stack of matrices along the stack. We do so only where it is cheapest."""
        cause, matmul = self._recovered.get(op), op.origin
        if not (cause and cause.before and matmul and matmul.op == "dot_general" and cause.why == "operand"):
            return False
        stack = matmul.attrs[f"{'lhs' if cause.value is matmul.operands[0] else 'rhs'}_batching_dimensions"]
        if effect_of(op) != "all_gather" or len(stack) != 1 or len(cause.before.dims) != 3:
            return False
        return any(axis.name in axes for axis in cause.before.as_sharding(self._mesh).dims[stack[0]].axes)

    def _in_place_of_sum(self, op: Instruction, axes: Axes) -> Verdict | None:
        """What our partitioner sends to spare a sum has the purpose of that sum."""
        groups = self._avoided_sums.get(op.origin) if op.origin else None
        if (
            not groups
            or op.regions
            or axes.isdisjoint(axis.name for axis in self._mesh.axes_of(groups) or ())
        ):
            return None
        matmul = self._matmuls.get(op.origin)
        if matmul and matmul.result in self._roles.gradients:
            return Verdict(Purpose.GRADIENT_SUM, SPARES_A_SUM)
        return None if axes & self._split.batch_axes else Verdict(Purpose.TENSOR_SUM, SPARES_A_SUM)

    def _scheme(self, op: Instruction, axes: Axes, is_ours: bool) -> Verdict | None:
        moved, roles = op.operands[0], self._roles
        if effect_of(op) in SUMS:
            return self._sum(op, axes)
        if op.op == "collective_permute" and (total := moved.producer) and total.op == "reduce_scatter":
            return self._sum(total, axes)  # it only puts the shards of that sum in order
        if roles.is_weight(moved):
            return self._weight_move(op, axes)
        if moved in roles.updates and effect_of(op) == "all_gather":
            return Verdict(Purpose.UPDATE_GATHER)
        if moved in roles.gradients or moved in roles.updates:
            return None if moved.producer and is_matmul(moved.producer) else _MISLAID_GRADIENT
        if op.op == "collective_permute" and not is_ours and axes & self._split.sequence_axes:
            return Verdict(Purpose.SEQUENCE)  # ring attention
        return self._expert_move(op, axes) or self._activation_move(op, axes)

    def _sum(self, op: Instruction, axes: Axes) -> Verdict:
        roles, split = self._roles, self._split
        reached = self._graph.upstream(op.results, _passes_sums_on, _REACH)
        producers = (value.producer for value in reached if not _passes_sums_on(value))
        source = next((own for own in producers if own and split.splits(axes, own.results)), None)
        is_over_batch = bool(axes & split.batch_axes)
        weight = next(filter(None, map(roles.gradients.get, [*op.operands, *op.results])), None)
        if (
            weight
            or ((cause := self._causes.get(op)) and cause.value in self._global_roles.gradients)
            or (is_over_batch and source and self._is_shaped_like_gradient(source))
        ):
            if effect_of(op) == "reduce_scatter":
                return Verdict(Purpose.GRADIENT_SCATTER)
            is_sliced = is_over_batch and all(split.splits({axis}, [weight]) for axis in axes)
            return _SLICED_SUM if is_sliced else Verdict(Purpose.GRADIENT_SUM)
        if source is None or not op.result.shape or not roles.is_activation(op.result):
            return Verdict(Purpose.REDUCTION)
        if axes & split.expert_axes and is_matmul(source):
            return Verdict(Purpose.EXPERT)
        if is_over_batch and split.splits(axes, [roles.weight_operand(source)]):
            return Verdict(Purpose.LOOKUP) if source.traits.indexed else _SUMMED_BATCH
        if axes & split.sequence_axes and split.is_attention(source):
            return Verdict(Purpose.SEQUENCE)
        return Verdict(Purpose.TENSOR_SUM if axes & split.tensor_axes else Purpose.REDUCTION)

    def _is_shaped_like_gradient(self, op: Instruction) -> bool:
        """For an optimizer that mixes a gradient's elements, as Adafactor does, `Roles` finds none."""
        is_outer_product = is_matmul(op) and op not in self._split.weights
        return is_outer_product and tuple(sorted(op.result.shape)) in self._weight_shapes

    def _weight_move(self, op: Instruction, axes: Axes) -> Verdict | None:
        """FSDP gathers a weight for activations that are split along the same axes."""
        reached = self._graph.downstream(op.results, self._roles.is_weight, _REACH)
        activations = list(filter(self._roles.is_activation, reached))
        if not activations or not any(
            value.producer and effect_of(value.producer) == "all_gather" for value in reached
        ):
            return None
        return (
            Verdict(Purpose.WEIGHT_GATHER)
            if self._split.splits(axes, activations)
            else _NEEDLESS_WEIGHT_GATHER
        )

    def _expert_move(self, op: Instruction, axes: Axes) -> Verdict | None:
        split = self._split
        if op.op == "ragged_all_to_all":
            return Verdict(Purpose.EXPERT)
        if effect_of(op) == "collective_permute" or not axes & split.expert_axes:
            return None
        sides = self._neighbours(op, past_collectives=True)
        sides = [[own for own in side if own.result not in self._roles.gradients] for side in sides]
        if all(side and all(map(split.applies_experts, side)) for side in sides):
            return _BETWEEN_EXPERTS
        is_next_to_experts = any(split.applies_experts(own) for side in sides for own in side)
        return Verdict(Purpose.EXPERT) if is_next_to_experts else None

    def _activation_move(self, op: Instruction, axes: Axes) -> Verdict | None:
        split, (before, after) = self._split, self._neighbours(op)
        if axes & split.sequence_axes and any(map(split.is_attention, before + after)):
            return Verdict(Purpose.SEQUENCE)
        if op.op == "all_to_all":  # of the rows that were looked up, or of their gradient
            lookups = before[:1] + [own for own in after if own.traits.in_place]
        else:
            lookups = after if op.result.type.kind in "iu" else []
        if any(own.traits.indexed and split.splits(axes, own.results) for own in lookups):
            return Verdict(Purpose.LOOKUP)
        if effect_of(op) != "all_gather" or not self._roles.is_activation(op.result):
            return None
        if axes & split.batch_axes:
            return _GATHERED_BATCH
        if not any(is_matmul(own) and split.splits(axes, own.operands) for own in after):
            return None
        return _BETWEEN_MATMULS if before and all(map(is_matmul, before)) else Verdict(Purpose.TENSOR_GATHER)

    def _neighbours(self, collective: Instruction, past_collectives: bool = False) -> list[list[Instruction]]:
        """The nearest matmuls, kernels, lookups and collectives before it, and those after it."""

        def is_passed(value: Value) -> bool:
            op = value.producer
            return op is None or (past_collectives if op.traits.collective else not self._does_work(op))

        def ops_in(values: Iterable[Value]) -> list[Instruction]:
            ops = dict.fromkeys(value.producer for value in values if value.shape and not is_passed(value))
            return [op for op in ops if op and op is not collective]

        def through(value: Value) -> bool:
            return value.producer is collective or (bool(value.shape) and is_passed(value))

        slices = self._graph.upstream, self._graph.downstream
        return [ops_in(reach(collective.results[:1], through, _REACH)) for reach in slices]

    def _does_work(self, op: Instruction) -> bool:
        traits, roles = op.traits, self._roles
        if traits.indexed:
            return bool(roles.weight_operand(op)) or op.result in roles.gradients
        return is_matmul(op) or (op.op == "custom_call" and not (traits.elementwise or traits.identity))


def _passes_sums_on(value: Value) -> bool:
    op = value.producer
    return (
        op is None
        or op.traits.collective
        or not (op.traits.reduces or op.traits.matrix or op.op == "custom_call")
    )
