"""Which kind of parallelism each mesh axis serves, judged by what it splits in the per-device program."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Set
from functools import cached_property

from spmdsim.analysis.costs.arithmetic import flops
from spmdsim.analysis.costs.variation import Varying
from spmdsim.analysis.roles import Roles
from spmdsim.ir import Instruction, Value
from spmdsim.spmd.program import DeviceProgram


class Parallelism:
    """An axis can serve two: attention takes an expert axis or a sequence axis for one of the batch."""

    def __init__(self, program: DeviceProgram, varying: Varying) -> None:
        self._program = program
        self.roles = roles = Roles(program.module, program)
        self._varying: Varying = defaultdict(frozenset, varying)
        ops = (op for op in roles.products if op in program.module.graph and not op.traits.indexed)
        self.weights = {op: weight for op in ops if op.results and (weight := roles.weight_operand(op))}
        """The weight that each matmul or kernel applies."""
        inputs = zip(program.module.main.params, program.inputs)
        self._tokens = {
            value: layout
            for value, layout in inputs
            if roles.is_activation(value) and value.type.kind in "iu"
        }

    def splits(self, axes: Set[str], values: Iterable[Value | None]) -> bool:
        """Whether devices along one of the axes hold different parts of one of the values."""
        return any(not axes.isdisjoint(self._varying[value]) for value in values if value)

    @cached_property
    def batch_axes(self) -> set[str]:
        """Those that split the tokens, or that leave the weights whole for most of the arithmetic."""
        mostly = {axis for axis, work in self._work.items() if 2 * work["batch"] > work.total()}
        return mostly.union(*(self._varying[value] for value in self._tokens))

    @cached_property
    def tensor_axes(self) -> set[str]:
        return {axis for axis, work in self._work.items() if work["tensor"]} - self.batch_axes

    @cached_property
    def expert_axes(self) -> set[str]:
        return {axis for axis, work in self._work.items() if work["experts"]} - self.tensor_axes

    @cached_property
    def sequence_axes(self) -> set[str]:
        """Those that split a later dim of the tokens, or one side of attention alone."""
        mesh = self._program.module.mesh
        dims = (dim for layout in self._tokens.values() for dim in layout.as_sharding(mesh).dims[1:])
        found = {axis.name for dim in dims for axis in dim.axes}
        for op in self.roles.matmuls:
            if self.is_attention(op) and len(op.attrs["lhs_batching_dimensions"]) > 1:
                found |= (self._varying[op.operands[0]] ^ self._varying[op.operands[1]]) - self.tensor_axes
        return found - self.expert_axes

    def is_attention(self, op: Instruction) -> bool:
        """A batched product of activations, or a kernel that takes only those."""
        is_batched = bool(op.attrs.get("lhs_batching_dimensions")) or op.op == "custom_call"
        return is_batched and op not in self.weights and op.result not in self.roles.gradients

    def applies_experts(self, op: Instruction) -> bool:
        """Whether the op applies a stack of weights, each to its own tokens."""
        if op not in self.weights:
            return False
        is_grouped = op.op in ("ragged_dot", "custom_call") and self.weights[op].type.rank == 3
        return is_grouped or bool(op.attrs.get("lhs_batching_dimensions"))

    @cached_property
    def _work(self) -> dict[str, Counter[str]]:
        """For each axis, the arithmetic with weights in which it splits the batch, a tensor or experts."""
        work: dict[str, Counter[str]] = defaultdict(Counter)
        for op, weight in self.weights.items():
            split = "experts" if self.applies_experts(op) else "tensor"
            for axis in self._varying[op.result] if op.origin not in self._program.avoided_sums else ():
                work[axis][split if axis in self._varying[weight] else "batch"] += flops(op) or 1
        return work
