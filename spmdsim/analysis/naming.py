"""What reports call things: the user's source lines, and one name for the same value in every layer."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import groupby, pairwise

from spmdsim.ir import Frame, Instruction, Module, Value
from spmdsim.ir.source import user_frames, variables_of

_NUMBER = re.compile(r"(\d+)")
_MOST_FRAMES = 3
_STATEMENTS = {"manual": "shard_map", "reshard": "reshard", "sharding_constraint": "constraint"}


class Names:
    """Knows which of a program's functions are helpers, whose lines say little without their callers'."""

    def __init__(self, module: Module) -> None:
        callers: dict[tuple[str, str], set[Frame]] = defaultdict(set)
        for frames in {op.location.frames for op in module.main.walk()}:
            for frame, caller in pairwise(frames):
                if (frame.file, frame.function) != (caller.file, caller.function):
                    callers[frame.file, frame.function].add(caller)
        self._helpers = {function for function, sites in callers.items() if len(sites) > 1}
        self._sources: dict[tuple[Frame, ...], tuple[str, ...]] = {}
        self._variables = {value: variable.name for value, variable in variables_of(module).items()}
        self._signature = {*module.main.params, *module.results}
        self._owners: dict[Value, Instruction] = {}
        self._parents: dict[Instruction, Instruction] = {}
        for op in module.main.walk():
            for region in op.regions:
                self._owners.update(dict.fromkeys(region.params, op))
                self._parents.update(dict.fromkeys(region.instructions, op))

    def source(self, op: Instruction | None) -> tuple[str, ...]:
        """The innermost line of the user's own, then its caller for as long as it is in a helper."""
        frames = self._frames(op)
        if (lines := self._sources.get(frames)) is None:
            own = [frame for _, (*_, frame) in groupby(user_frames(frames), str)]  # a lambda shares its line
            count = 1
            while count < min(len(own), _MOST_FRAMES) and self._is_in_helper(own[count - 1]):
                count += 1
            lines = self._sources[frames] = tuple(map(str, own[:count]))
        return lines

    def definition(self, value: Value) -> Instruction | None:
        """The op that makes a value, or whose region takes it. Arguments and results have none."""
        return value.producer or self._owners.get(value)

    def site(self, op: Instruction | None) -> tuple[str, ...]:
        """`source`, unless that is a line of the module's text, which no two layers share."""
        return self.source(op) if is_in_python(self._frames(op)) else ()

    def family(self, value: Value) -> Hashable:
        """Equal for values that differ only in the numbers in their names, as those of two layers do."""
        site = self.site(self.definition(value))
        return stem(value), value in self._signature, value.type, value.declared, site

    def families(self, values: Iterable[Value]) -> list[list[Value]]:
        found: dict[Hashable, list[Value]] = defaultdict(list)
        for value in values:
            found[self.family(value)].append(value)
        return list(found.values())

    def label(self, family: Sequence[Value]) -> str:
        """The user's variable, or else the family's `pattern`, unless that is only MLIR's numbering."""
        variables = {self._variables.get(value, "") for value in family}
        if len(variables) == 1 and (variable := variables.pop()):
            return variable
        name, first = pattern(family), family[0].name
        if name.strip("*#0123456789") and name != "arg*":
            return name
        return "%" * first[:1].isdigit() + first + ", ..." * (name != first)

    def mention(self, family: Sequence[Value]) -> str:
        """How a sentence refers to annotations. Users know a constraint by its line, not by its name."""
        op = self.definition(family[0])
        if op and op.op in _STATEMENTS and (source := self.source(op)):
            return f"the {_STATEMENTS[op.op]} at {source[-1]}"
        return self.label(family)

    def _frames(self, op: Instruction | None) -> tuple[Frame, ...]:
        """An op in one of JAX's own jitted functions has no line of the user's, so it takes its call's."""
        if op is None:
            return ()
        outer: Instruction | None = op.origin or op
        while outer and not is_in_python(outer.location.frames):
            outer = self._parents.get(outer)
        return (outer or op).location.frames

    def _is_in_helper(self, frame: Frame) -> bool:
        return (frame.file, frame.function) in self._helpers or frame.function.endswith("<lambda>")


def is_in_python(frames: Sequence[Frame]) -> bool:
    """An op with no location is placed at its line in the module's text, where there are no functions."""
    return bool(frames and frames[0].function)


def stem(value: Value) -> str:
    """The value's name, with the numbers that tell layers apart made equal."""
    return _NUMBER.sub("0", value.name)


def pattern(values: Sequence[Value]) -> str:
    """A family's name, with `*` for each number that varies: `blocks[*]['down']`."""
    columns = zip(*(_NUMBER.split(value.name) for value in values))
    return "".join(parts[0] if len(set(parts)) == 1 else "*" for parts in columns)
