"""What every report calls values, ops and lines, with one name for the same value in every layer."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import cache

from spmdsim.analysis.roles import Roles, is_matmul
from spmdsim.ir import Instruction, Module, Value
from spmdsim.source.lines import SourceLines, Stack, is_in_python
from spmdsim.source.paths import short_names
from spmdsim.source.scopes import Phase, Scope, read_scope
from spmdsim.source.variables import Variables
from spmdsim.spmd.program import DeviceProgram

_NUMBER = re.compile(r"(\d+)")
_NUMBERED_WORD = re.compile(r"[A-Za-z_]*\d+")
_GENERATED = re.compile(r"([\w-]*\.\d+(\.clone)*|\d+|(arg|iterArg_?|cst_?|c_)\d*|c)(#\d+)?")
_MOST_MODULES = 4
_NOUNS = {
    "broadcast_in_dim": "broadcast",
    "case": "branch",
    "dot_general": "matmul",
    "if": "branch",
    "manual": "shard_map",
    "propagation_barrier": "barrier",
    "sharding_constraint": "constraint",
    "while": "loop",
}
_PHASES: tuple[Phase, ...] = ("recomputed", "backward", "forward")


def noun(op: Instruction) -> str:
    """What a user calls the op's kind."""
    if op.op == "dot_general" and (read_scope(op.location.scope).einsum or "einsum" in op.location.scope):
        return "einsum"
    if op.traits.collective:
        return op.op.replace("_", "-")
    return f"call to {op.attrs['callee']}" if op.op == "call" else _NOUNS.get(op.op, op.key)


class Names:
    """For one global program. An op or a value of a per-device program goes by its origin's name."""

    def __init__(self, module: Module, plan: DeviceProgram | None = None) -> None:
        """With the module's `plan`, the roles of a repeated layer's values are worked out once."""
        self._graph = module.graph
        self.roles = Roles(module, plan)
        self._lines = SourceLines(module)
        self._signature = {value: value.name for value in (*module.main.params, *module.results)}
        self._signature |= short_names(module)
        words = {word for value in module.main.params for word in _NUMBERED_WORD.findall(value.name)}
        variants = Counter(_NUMBER.sub("0", word) for word in words)
        # `wi_0` and `wi_1` are two weights, not two layers.
        own_numbers = {word for word in words if word[0].isalpha() and variants[_NUMBER.sub("0", word)] < 3}
        self.variable = cache(Variables(self._graph).of)
        self.name, self.family = cache(self._name), cache(self._family)
        self._spelled_lines, self._stem_of = cache(_spelled_lines), cache(self._without_layers)
        self._word_stem = cache(lambda word: word if word in own_numbers else _NUMBER.sub("0", word))

    # Ops.

    def source(self, op: Instruction | None) -> tuple[str, ...]:
        """The lines that tell the op apart, innermost first."""
        return self._spelled_lines(self._lines.of(op))

    def site(self, op: Instruction | None) -> tuple[str, ...]:
        """`source`, unless that is a line of the module's text, which no two layers share."""
        frames = self._lines.of(op)
        return self._spelled_lines(frames) if is_in_python(frames) else ()

    def phase(self, op: Instruction | None) -> Phase:
        found = {scope.phase for scope in self._scopes(op)}
        return found.pop() if len(found) == 1 else next((phase for phase in _PHASES if phase in found), "")

    def definition(self, value: Value) -> Instruction | None:
        """The op that makes a value, or whose region takes it. Arguments and results have none."""
        return self._graph.definition(value)

    def _scopes(self, op: Instruction | None) -> list[Scope]:
        """Innermost first. In a called function, a scope says nothing of the caller's."""
        return [read_scope(own.location.scope) for own in self._lines.around(op)]

    # Values.

    def _name(self, value: Value) -> str:
        """The first that there is of: a name of the user's, a weight's, a variable's, and a description."""
        if given := self._given(value):
            return given
        if value.producer and value.producer not in self._graph:
            return _spelled(value.name)
        original = self.roles.original(value)
        if original is value or not self.roles.is_weight(original):
            if variable := self.variable(value):
                return variable.name
            if weight := self.roles.gradients.get(value):
                return f"gradient of {self.name(weight)}"
            if weight := self.roles.updates.get(value):
                return f"update of {self.name(weight)}"
        if original is not value:
            return self.name(original)
        users = self._graph.users(value)
        if len(users) == 1 and (user := users[0]) and user.traits.annotation:
            variable = self.variable(user.result)
            if name := self._given(user.result) or (variable and variable.name):
                return name
        return self._described(value) or _spelled(value.name)

    def _given(self, value: Value) -> str:
        """A name in the signature, or one that a person wrote."""
        return self._signature.get(value) or ("" if _GENERATED.fullmatch(value.name) else value.name)

    def _described(self, value: Value) -> str:
        """As in `layers/mlp/wi_0 einsum bd,df->bf`, `matmul with w_up` or `add in RMSNorm`."""
        op = self.definition(value)
        if op is None:
            return ""
        if op.op == "while":
            return self._carried(value)
        scopes, frames = self._scopes(op), self._lines.of(op)
        modules = "/".join(next((scope.modules for scope in scopes if scope.modules), ())[-_MOST_MODULES:])
        einsum = next((scope.einsum for scope in scopes[:2] if scope.einsum), "")
        what = f"einsum {einsum}" if einsum and is_matmul(op) else noun(op)
        if modules:
            return f"{modules} {what}"
        if weight := self.roles.weight_operand(op):
            argument = self._signature.get(self.roles.original(weight))
            if argument and (is_in_python(frames) or not _GENERATED.fullmatch(argument)):
                return f"{what} with {argument}" if is_matmul(op) else f"{what} from {argument}"
        if einsum and is_matmul(op):
            return what
        if not is_in_python(frames):
            return ""
        function = frames[0].function.removesuffix(".__call__").rpartition("<locals>.")[2]
        return what if function.startswith("<") else f"{what} in {function}"

    def _carried(self, value: Value) -> str:
        """A loop's carry goes by what its body computes, and a scan's stacked output by one of its rows."""
        if argument := self.roles.initial_argument(value):
            return self.name(argument)
        returned = self.roles.original(self._graph.sources(value)[1])
        op = returned.producer
        if op is None or op.op == "while":
            return "loop carry"
        is_stacked = op.op == "dynamic_update_slice"
        return f"stacked {self.name(op.operands[1])}" if is_stacked else self.name(returned)

    # Families.

    def stem(self, value: Value) -> str:
        """The value's name, with the numbers that tell layers apart made equal."""
        return self._stem_of(self.name(value))

    def _without_layers(self, name: str) -> str:
        return _NUMBERED_WORD.sub(lambda word: self._word_stem(word[0]), name)

    def _family(self, value: Value) -> Hashable:
        """Equal for values that differ only in the numbers in their names, as those of two layers do."""
        site = self.site(self.definition(value))
        return self.stem(value), value in self._signature, value.type, value.declared, site

    def families(self, values: Iterable[Value]) -> list[list[Value]]:
        found: dict[Hashable, list[Value]] = defaultdict(list)
        for value in values:
            found[self.family(value)].append(value)
        return list(found.values())

    def label(self, family: Sequence[Value]) -> str:
        """The family's `pattern`, unless that would only be MLIR's numbering."""
        names = list(dict.fromkeys(map(self.name, family)))
        name = pattern(names)
        return f"{names[0]}, ..." if name != names[0] and _GENERATED.fullmatch(names[0].lstrip("%")) else name

    def annotated(self, family: Sequence[Value]) -> str:
        """What heads the traffic that annotations cause. A constraint's result has its operand's name."""
        op, label = self.definition(family[0]), self.label(family)
        is_own_name = self._given(family[0]) or self.variable(family[0])
        return f"{noun(op)} on {label}" if op and op.traits.annotation and not is_own_name else label

    def mention(self, family: Sequence[Value]) -> str:
        """How a sentence refers to annotations. Users know a constraint by its line, not by its name."""
        op = self.definition(family[0])
        if op and (op.traits.annotation or op.op == "manual") and (source := self.source(op)):
            return f"the {noun(op)} at {source[0]}"
        return self.label(family)


def pattern(names: Sequence[str]) -> str:
    """One name for several, with `*` for each number that varies: `blocks[*]['down']`."""
    columns = zip(*map(_NUMBER.split, names))
    return "".join(parts[0] if len(set(parts)) == 1 else "*" for parts in columns)


def _spelled_lines(frames: Stack) -> tuple[str, ...]:
    return tuple(map(str, frames))


def _spelled(name: str) -> str:
    """A name such as `7` keeps its `%`, to read as a name."""
    return f"%{name}" if name[:1].isdigit() else name
