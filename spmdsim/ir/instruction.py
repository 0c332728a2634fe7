"""Values, instructions and regions. The global and the per-device program both use it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from spmdsim.ir.traits import NO_TRAITS, TRAITS, Traits
from spmdsim.ir.types import TensorType
from spmdsim.sharding import Sharding


class Frame(NamedTuple):
    file: str
    line: int
    function: str = ""

    def __str__(self) -> str:
        return f"{self.file.replace(chr(92), '/').rpartition('/')[2]}:{self.line}"


class Location(NamedTuple):
    """`scope` is the front end's name for an op, as in `jit(step)/mul`. Frames run innermost first."""

    scope: str = ""
    frames: tuple[Frame, ...] = ()

    def __str__(self) -> str:
        return str(self.frames[0]) if self.frames else ""


class Attrs(dict[str, Any]):
    """An instruction's attributes. They are shared and used as cache keys, so never changed in place."""

    _hash: int | None = None

    def __hash__(self) -> int:  # type: ignore[override]
        if self._hash is None:
            self._hash = hash(frozenset(self.items()))
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Attrs, (dict(self),)

    def updated(self, **changes: Any) -> "Attrs":
        return Attrs(self, **changes) if changes else self


NO_ATTRS = Attrs()
NOWHERE = Location()


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """A result of `producer`, or a region's parameter if that is None."""

    type: TensorType
    name: str = ""
    sharding: Sharding | None = None
    producer: "Instruction | None" = None
    declared: Sharding | None = None
    """After propagation, the annotation that the program itself gave this value."""
    frontend: Attrs = NO_ATTRS
    """A parameter's frontend attributes. A result's are its producer's."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    def __repr__(self) -> str:
        return f"%{self.name}: {self.type}"


@dataclass(eq=False, slots=True, repr=False, init=False)
class Instruction:
    """`op` is StableHLO's name without its dialect. Tuples do not exist: an op has many results instead."""

    op: str
    operands: list[Value]
    results: list[Value]
    attrs: Attrs
    regions: Sequence["Region"]
    name: str
    location: Location
    frontend: Attrs
    origin: "Instruction | None"
    """In a per-device program, the global instruction that this one is a part of."""

    # Written out, since making instructions is much of a plan's time, and `__post_init__` is a second call.
    def __init__(
        self,
        op: str,
        operands: list[Value],
        results: list[Value],
        attrs: Attrs = NO_ATTRS,
        regions: Sequence["Region"] = (),
        name: str = "",
        location: Location = NOWHERE,
        frontend: Attrs = NO_ATTRS,
        origin: "Instruction | None" = None,
    ) -> None:
        self.op, self.operands, self.results = op, operands, results
        self.attrs, self.regions, self.frontend = attrs, regions, frontend
        self.name, self.location, self.origin = name, location, origin
        for result in results:
            result.producer = self

    @property
    def key(self) -> str:
        """What rules, partitioners and kernels are registered under: the op, or a custom call's target."""
        return self.attrs["call_target_name"] if self.op == "custom_call" else self.op

    @property
    def traits(self) -> Traits:
        return TRAITS.get(self.attrs["call_target_name"] if self.op == "custom_call" else self.op, NO_TRAITS)

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def place(self) -> str:
        """Where an error about this instruction points."""
        return f"{self.location} ({self.name})" if self.location.frames else self.name

    def __repr__(self) -> str:
        return f"%{self.name} = {self.key}({', '.join(f'%{value.name}' for value in self.operands)})"


@dataclass(eq=False)
class Region:
    """Instructions in program order. They may use values of the regions around this one."""

    params: list[Value] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def walk(self) -> Iterator[Instruction]:
        """Every instruction, each before those nested in it."""
        for instruction in self.instructions:
            yield instruction
            if instruction.regions:  # which is quicker than a loop over none
                for region in instruction.regions:
                    yield from region.walk()

    def regions(self) -> Iterator["Region"]:
        """This region, and all that are nested in it."""
        yield self
        for instruction in self.instructions:
            for region in instruction.regions:
                yield from region.regions()

    def values(self) -> Iterator[Value]:
        yield from self.params
        for instruction in self.instructions:
            for region in instruction.regions:
                yield from region.values()
            yield from instruction.results

    def captures(self) -> list[Value]:
        """Values that are used here and defined outside."""
        own, used = set(self.params), []
        for inner in self.instructions:
            own.update(inner.results)
            used += inputs_of(inner)
        used += self.outputs
        return [] if own.issuperset(used) else [value for value in dict.fromkeys(used) if value not in own]

    def clone(self, mapping: dict[Value, Value]) -> "Region":
        """A deep copy. `mapping` redirects captured values, and gains every value that is copied."""
        params = clone_values(self.params, mapping)
        instructions = [clone_instruction(instruction, mapping) for instruction in self.instructions]
        return Region(params, instructions, [mapping.get(value, value) for value in self.outputs])


def inputs_of(instruction: Instruction) -> list[Value]:
    """The operands, then what the instruction's regions capture."""
    inputs = instruction.operands
    for region in instruction.regions:
        inputs = inputs + region.captures()
    return inputs


def clone_instruction(source: Instruction, mapping: dict[Value, Value]) -> Instruction:
    return Instruction(
        source.op,
        [*map(mapping.get, source.operands, source.operands)],
        clone_values(source.results, mapping),
        source.attrs,
        [region.clone(mapping) for region in source.regions] if source.regions else (),
        source.name,
        source.location,
        source.frontend,
        source.origin,
    )


def clone_values(values: Iterable[Value], mapping: dict[Value, Value]) -> list[Value]:
    copies = []
    for value in values:
        mapping[value] = copy = Value(
            value.type, value.name, value.sharding, None, value.declared, value.frontend
        )
        copies.append(copy)
    return copies
