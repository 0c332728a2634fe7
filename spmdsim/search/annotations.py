"""What a user can annotate, in the groups that must change together, and a program with other annotations."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Set
from dataclasses import dataclass
from typing import NamedTuple

from networkx.utils import UnionFind

from spmdsim.analysis.constraints.expressions import lanes_of
from spmdsim.analysis.constraints.insertion import Constraint, add_constraints
from spmdsim.analysis.naming import Names
from spmdsim.api.resize import BOUNDARIES
from spmdsim.ir import Instruction, Module, Value
from spmdsim.ir.edit import replace_uses
from spmdsim.sharding import Sharding
from spmdsim.source.lookup import tensor_values
from spmdsim.source.paths import path_of


@dataclass(frozen=True, eq=False)
class Annotation:
    """Tied arguments and results, or what one constraint in the source became."""

    arguments: tuple[Value, ...] = ()
    results: tuple[Value, ...] = ()
    inner: tuple[Value, ...] = ()
    pinned: frozenset[Value] = frozenset()
    """These keep their shardings, and the rest follow them."""

    @property
    def values(self) -> tuple[Value, ...]:
        return (*self.arguments, *self.results, *self.inner)

    @property
    def written(self) -> Sharding | None:
        deciding = (value for value in self.values if value in self.pinned or not self.pinned)
        return next((value.sharding for value in deciding if value.sharding), None)


class Edit(NamedTuple):
    """An annotation that is not listed stays as written, and None removes one."""

    shardings: Mapping[Annotation, Sharding | None] = {}
    constraints: tuple[Constraint, ...] = ()

    def setting(self, shardings: Mapping[Annotation, Sharding | None]) -> "Edit":
        return self._replace(shardings={**self.shardings, **shardings})

    def by_value(self) -> dict[Value, Sharding | None]:
        listed = self.shardings.items()
        return {value: new for own, new in listed for value in own.values if value not in own.pinned}


def edited(source: Module, edit: Edit) -> tuple[Module, dict[Value, Value]]:
    """A copy of the program, and each value's copy."""
    copies: dict[Value, Value] = {}
    module, removed = source.clone(copies), set[Instruction]()
    for value, sharding in edit.by_value().items():
        copy = copies[value]
        copy.sharding, copy.declared = sharding, None
        if sharding is None and copy.producer and copy.producer.traits.annotation:
            removed.add(copy.producer)
    if removed:
        sources: dict[Value, Value] = {}
        for op in filter(removed.__contains__, module.main.walk()):
            sources[op.result] = sources.get(op.operands[0], op.operands[0])
        for region in list(module.main.regions()):
            region.instructions = [op for op in region.instructions if op not in removed]
        replace_uses(module.main, sources)
    if edit.constraints:
        add_constraints(module, copies, edit.constraints)
    return module, copies


def find_annotations(module: Module, names: Names, pins: Set[Value] = frozenset()) -> list[Annotation]:
    """Every argument is in one. Other values are if they are annotated, or tied to an argument."""

    def pinned(values: Iterable[Value]) -> frozenset[Value]:
        return frozenset(value for value in values if value in pins or _must_stay(value, module))

    found, params = [], set(module.main.params)
    for group in _tied(module, names):
        arguments = tuple(value for value in group if value in params)
        results = tuple(value for value in group if value not in params)
        if group[0].type.dtype != "token" and (arguments or group[0].sharding):
            found.append(Annotation(arguments, results, (), pinned(group)))
    lines: dict[Hashable, list[Value]] = defaultdict(list)
    for value in tensor_values(module):
        if value.sharding and value not in params and not _is_manual(value, module):
            site = names.site(names.definition(value))
            lines[site or value, value.type.rank, value.sharding].append(value)
    return found + [Annotation(inner=tuple(group), pinned=pinned(group)) for group in lines.values()]


def _must_stay(value: Value, module: Module) -> bool:
    """Some annotations say what a value is or where a callback runs, and some belong to a shard_map."""
    sharding, graph = value.sharding, module.graph
    if sharding is None:
        return False
    enters = (value.producer or value in graph) and any(
        op and op.op == "to_local" for op in graph.users(value)
    )
    return bool(sharding.unreduced or sharding.manual or sharding.mesh.device is not None or enters)


def _is_manual(value: Value, module: Module) -> bool:
    op = module.graph.definition(value)
    return op is not None and any(own.op in BOUNDARIES for own in (op, *module.graph.enclosing(op)))


def _tied(module: Module, names: Names) -> list[list[Value]]:
    """Like layers; a parameter, its optimizer's state and its gradient; and old and new state."""
    params, ties = module.main.params, UnionFind()
    is_named = any(len(path_of(value.name)) > 1 and not value.name[-1].isdigit() for value in params)
    lanes = {} if is_named else lanes_of(module)
    layers: dict[Hashable, Value] = {}
    for value in params:
        key = names.stem(value) if is_named and len(path_of(value.name)) > 1 else lanes.get(value, value)
        ties.union(value, layers.setdefault((key, value.type), value))
    arguments, outputs = set(params), dict(zip(module.results, module.main.outputs))
    for result, old in _old_state(module, names).items():
        if old in arguments and old.type == result.type:
            made_of = module.graph.upstream([outputs[result]], _keeps_elements) if old.shape else ()
            if outputs[result].producer and not _keeps_elements(outputs[result]):
                made_of = ()
            state = (value for value in made_of if value in arguments and value.shape == old.shape)
            ties.union(result, old, *state)
    groups: dict[Value, list[Value]] = defaultdict(list)
    for value in (*params, *module.results):
        groups[ties[value]].append(value)
    return list(groups.values())


def _keeps_elements(value: Value) -> bool:
    op = value.producer
    return op is None or op.traits.elementwise or op.traits.identity or op.op == "call"


def _old_state(module: Module, names: Names) -> dict[Value, Value]:
    """For each result that the next step takes as an argument, or that is a gradient, that argument."""
    params, roles, found = module.main.params, names.roles, {}
    by_path = {(path[1:], value.type): value for value in params if len(path := path_of(value.name)) > 1}
    for result, output in zip(module.results, module.main.outputs):
        path = path_of(result.name)
        keys = ((path[start:], result.type) for start in range(1, len(path)))
        namesakes = (by_path[key] for key in keys if key in by_path and not "".join(key[0]).isdecimal())
        if old := roles.updates.get(output) or roles.gradients.get(output) or next(namesakes, None):
            found[result] = old
    donated = {params[index]: slot for index, slot in module.buffers.donated.items() if index < len(params)}
    taken = {module.results[slot]: old for old, slot in donated.items() if slot is not None}
    spare = defaultdict(list)
    for result in reversed(module.results):
        if result not in taken:
            spare[result.type].append(result)
    for old, slot in donated.items():
        if slot is None and spare[old.type]:  # the compiler pairs them in order
            taken[spare[old.type].pop()] = old
    return found | taken
