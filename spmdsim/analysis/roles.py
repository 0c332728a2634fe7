"""Which values are weights, activations and gradients, from the dataflow alone.

It works on a global program and on a per-device one, since a collective only moves its operand.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Set
from functools import cache, cached_property, partial
from typing import NamedTuple

from spmdsim.analysis.layers import Layers
from spmdsim.ir import Graph, Instruction, Module, TensorType, Value
from spmdsim.layers.rolling import Translation
from spmdsim.source.paths import Path, path_of
from spmdsim.source.scopes import read_scope
from spmdsim.spmd.program import DeviceProgram

_TOKEN_TYPES = ("pred", "u8", "s16", "u16", "s32", "u32", "s64", "u64")
"""Ids, masks and pixels. Quantised weights are narrower, or signed."""


class _Ingredients(NamedTuple):
    """What a result is made of, element by element, back to the sums and the arguments. The nearest first."""

    state: list[Value]
    """The arguments among them."""
    from_state: list[Value]
    others: list[Value]
    products: list[Instruction]
    """The ops at the far end that may apply a weight."""

    def moved(self, at: Translation) -> "_Ingredients":
        return _Ingredients(*[[*map(at, things)] for things in self])


class Roles:
    def __init__(self, module: Module, plan: DeviceProgram | None = None) -> None:
        """With the `plan` that the module is a part of, a repeated layer is followed once."""
        self._module, self._graph = module, module.graph
        self._layers = Layers.of_module(module, plan)
        self._arguments = set(module.main.params)
        self._originals: dict[Value, Value] = {}

    def original(self, value: Value) -> Value:
        """What the value is only a cast, a slice, a view or a copy of, through calls and loops too."""
        chain = []
        while value not in self._originals and (source := self._copied_from(value)):
            chain.append(value)
            value = source
        value = self._originals.get(value, value)
        self._originals.update(dict.fromkeys(chain, value))
        return value

    def initial_argument(self, value: Value) -> Value | None:
        """The argument that a loop's carry starts as."""
        loop = self._graph.definition(value)
        start = self.original(self._graph.sources(value)[0]) if loop and loop.op == "while" else None
        return start if start in self._arguments else None

    def is_activation(self, value: Value) -> bool:
        """Whether it depends on the batch."""
        return value in self._activations

    def is_weight(self, value: Value) -> bool:
        """Whether it depends on arguments, but not on the batch. With no batch, there are no weights."""
        return bool(self._activations) and value in self._from_arguments and value not in self._activations

    def weight_operand(self, op: Instruction) -> Value | None:
        """The weight that the op applies to an activation, as a matmul, a lookup or a kernel does."""
        if not _may_apply_weight(op):
            return None
        if len(op.attrs.get("lhs_batching_dimensions", ())) > 1:
            return None  # attention, whose cache may be as fixed as a weight
        weights = [value for value in op.operands if value.type.rank > 1 and self.is_weight(value)]
        if op.traits.indexed and weights != op.operands[:1]:
            return None
        is_applied = weights and any(map(self.is_activation, op.operands))
        return max(weights, key=lambda value: value.type.size) if is_applied else None

    @cached_property
    def products(self) -> list[Instruction]:
        """The matmuls, lookups and kernels: all that may apply a weight."""
        return self._layers.select(lambda module: filter(_may_apply_weight, module.main.walk()))

    @cached_property
    def matmuls(self) -> list[Instruction]:
        return list(filter(is_matmul, self.products))

    @cached_property
    def applied(self) -> Set[Value]:
        """All that a matmul depends on. An optimizer's state is not among it."""
        return self._layers.members(_behind_matmuls)

    @cached_property
    def caches(self) -> set[Value]:
        """The arguments that attention reads, or that the program writes a part of."""
        users = self._layers.select(lambda module: filter(_cache_operands, module.main.walk()))
        found = (value for op in users for value in _cache_operands(op))
        originals = set(map(self.original, found))
        return self._arguments.intersection(self.initial_argument(value) or value for value in originals)

    @property
    def gradients(self) -> dict[Value, Value]:
        """For each value on the way from a weight's gradient to the optimizer, that weight."""
        return self._training[0]

    @property
    def updates(self) -> dict[Value, Value]:
        """For each value that the optimizer computes from a weight's old state, that weight."""
        return self._training[1]

    def _copied_from(self, value: Value) -> Value | None:
        op = self._graph.definition(value)
        if op is None:
            return None
        if self._graph.node(value) is not value:
            return op.operands[0] if len(op.results) == 1 and _copies(op) else None
        sources = self._graph.sources(value)
        if op.op == "while":  # only what the body hands back unchanged
            return sources[0] if sources[1] in self._graph.derived(sources[0]) else None
        return sources[0] if len(sources) == 1 else None

    @cached_property
    def _from_arguments(self) -> set[Value]:
        return self._layers.members(
            lambda module: module.graph.dependents(value for value in module.main.params if value.shape)
        )

    @cached_property
    def _activations(self) -> set[Value]:
        """The batch is the arguments that hold tokens, and then one side of each matmul that lacks it."""
        found = self._layers.members(_from_tokens)
        carries = [value for value in self._layers.select(_carries) if value in found]
        found.difference_update(carries)

        def is_new(value: Value) -> bool:
            """In a loop over steps, a weight stays a weight after its update."""
            state = self.initial_argument(value) if value.producer is None else None
            return value not in found and (state is None or state in found)

        def add(batch: list[Value]) -> None:
            found.update(batch)
            found.update([value for value in self._graph.downstream(batch, is_new) if is_new(value)])

        add(list(filter(is_new, carries)))
        for op in self.matmuls:
            if found.isdisjoint(op.operands[:2]):
                add(self._batch_of(op, has_batch=bool(found)))
        return found

    def _batch_of(self, matmul: Instruction, has_batch: bool) -> list[Value]:
        """Which arguments behind a matmul of arguments are its input, and not its weights."""
        left, right = map(self._inputs_behind, matmul.operands[:2])
        if not left or not right or (has_batch and set(map(_tree_of, left)) == set(map(_tree_of, right))):
            return []  # a product of weights, such as a low-rank update
        if (own := self._weight_evidence(left[0])) != (other := self._weight_evidence(right[0])):
            return left if own < other else right
        # Attention takes no weight. Otherwise the custom is `x @ w`.
        return left + right if matmul.attrs.get("lhs_batching_dimensions") else left

    def _inputs_behind(self, operand: Value) -> list[Value]:
        """The arguments that a matmul's operand is made of, apart from a norm's scale and the like."""
        reached = self._graph.upstream(
            [operand], lambda value: not (value.producer and is_matmul(value.producer))
        )
        arguments = [value for value in reached if value in self._arguments and value.shape]
        fewest = min(map(self._weight_evidence, arguments), default=None)
        return [value for value in arguments if self._weight_evidence(value) == fewest]

    def _weight_evidence(self, argument: Value) -> tuple[int, bool]:
        """Weights come many to a pytree. And a first layer's gradient needs its input, but not its weight."""
        return self._leaves[_tree_of(argument)], argument not in self._reread

    @cached_property
    def _leaves(self) -> Counter[Path]:
        return Counter(map(_tree_of, self._module.main.params))

    @cached_property
    def _reread(self) -> set[Value]:
        products = self._layers.select(lambda module: (op for op in module.main.walk() if op.traits.matrix))
        backward = (op for op in products if read_scope(op.location.scope).phase == "backward")
        # A scan's first layer shares its code with the others, whose inputs' gradients do need the weight.
        single = (op for op in backward if all(outer.op != "while" for outer in self._graph.enclosing(op)))
        return {self.original(value) for op in single for value in op.operands}

    @cached_property
    def _training(self) -> tuple[dict[Value, Value], dict[Value, Value]]:
        """Walk back from each result of a weight's type, element by element, to the sums that feed it."""
        weights: dict[TensorType, dict[Value, int]] = defaultdict(dict)
        for position, value in enumerate(self._module.main.params):
            if self.is_weight(value) and value in self.applied:
                weights[value.type][value] = position
        ingredients = self._layers.entries(partial(_ingredients, set(weights)), _Ingredients.moved)
        activations, path = self._activations, cache(path_of)
        gradients: dict[Value, Value] = {}
        updates: dict[Value, Value] = {}
        for output, result in zip(self._module.main.outputs, self._module.results):
            if output.type not in weights or output not in activations:
                continue
            state, from_state, others, products = ingredients[result]
            if any(map(self.weight_operand, products)):
                continue  # an activation that happens to have a weight's type
            if weight := _weight_of(result, state, weights[output.type], path):
                for found, values in ((updates, from_state), (gradients, others)):
                    for value in values:
                        if value in activations and value not in found:
                            found[value] = weight
        return gradients, updates


def is_matmul(op: Instruction) -> bool:
    """An einsum that sums over nothing, such as a norm's `...k,k->...k`, is only a product."""
    return op.traits.matrix and op.attrs.get("lhs_contracting_dimensions") != ()


def _behind_matmuls(module: Module) -> Iterable[Value]:
    return module.graph.upstream(value for op in module.main.walk() if is_matmul(op) for value in op.operands)


def _may_apply_weight(op: Instruction) -> bool:
    traits = op.traits
    if op.op == "custom_call" or (traits.indexed and not traits.in_place):
        return True
    return traits.matrix and is_matmul(op)


def _cache_operands(op: Instruction) -> list[Value]:
    traits = op.traits
    if op.op == "dynamic_update_slice" or (traits.indexed and traits.in_place):
        return op.operands[:1]
    return op.operands if traits.matrix and len(op.attrs.get("lhs_batching_dimensions", ())) > 1 else []


def _from_tokens(module: Module) -> Iterable[Value]:
    """As far as the loops' carries. Whether one of those is a weight depends on where it came from."""
    tokens = [value for value in module.main.params if value.shape and value.type.dtype in _TOKEN_TYPES]
    return module.graph.dependents(tokens, set(_carries(module)))


def _carries(module: Module) -> list[Value]:
    loops = (op for op in module.main.walk() if op.op == "while")
    return [param for loop in loops for region in loop.regions for param in region.params]


def _ingredients(types: Set[TensorType], module: Module) -> dict[Value, _Ingredients]:
    """Of each result that has one of the types."""
    graph, arguments, found = module.graph, set(module.main.params), {}
    is_per_element = cache(partial(_is_per_element, graph))
    for output, result in zip(module.main.outputs, module.results):
        if output.type in types:
            walked = graph.upstream([output], is_per_element, math.inf if is_per_element(output) else 1)
            state = [value for value in walked if value in arguments and value.shape]
            updated = graph.downstream(state, walked.__contains__)
            found[result] = _Ingredients(
                state,
                [value for value in walked if value in updated],
                [value for value in walked if value not in updated],
                [op for value in walked if (op := value.producer) and _may_apply_weight(op)],
            )
    return found


def _is_per_element(graph: Graph, value: Value) -> bool:
    op = value.producer
    if not value.shape or op is None or graph.node(value) is value:
        return bool(value.shape)
    if op.op == "reduce":  # the transpose of a broadcast sums over dims of size 1 in a step of their own
        return value.type.size == op.operands[0].type.size
    is_stacking = op.op in ("concatenate", "dynamic_update_slice")
    return op.traits.elementwise or op.traits.collective or is_stacking or _copies(op)


def _copies(op: Instruction) -> bool:
    traits = op.traits
    if op.op == "broadcast_in_dim":
        return op.result.type.size == op.operands[0].type.size
    moves = traits.collective and not op.regions
    return traits.identity or traits.rearranges or moves or op.op in ("convert", "to_local", "to_global")


def _tree_of(argument: Value) -> Path:
    """The function's parameter that a leaf belongs to."""
    path = path_of(argument.name)
    return path[: 2 if path[:1] in (("args",), ("kwargs",)) else 1]


def _weight_of(
    result: Value, state: list[Value], candidates: dict[Value, int], path: Callable[[str], Path]
) -> Value | None:
    """The weight that a result updates, or else the one whose bare gradient it is, by its path.

    `candidates` have their positions among the arguments.
    """
    if state:
        return min(candidates.keys() & state, key=candidates.__getitem__, default=None)
    end = path(result.name)

    def shared_keys(value: Value) -> int:
        for count, (own, other) in enumerate(zip(reversed(end), reversed(path(value.name)))):
            if own != other:
                return count
        return len(end)

    best = max(candidates, key=shared_keys)
    return best if len(candidates) == 1 or shared_keys(best) else result
