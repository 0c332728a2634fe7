"""What if: the same program with other annotations, or on a mesh of other sizes."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from spmdsim.api.program import Program
from spmdsim.api.resize import BOUNDARIES, caveats, require_grown_axes_in_use, resize
from spmdsim.formats.lowered import LoweredResult, Lowering
from spmdsim.ir import Module, Revision, Value
from spmdsim.sharding import Sharding
from spmdsim.sharding.specs import Spec, from_spec
from spmdsim.source.lookup import find_values, tensor_values
from spmdsim.source.paths import short_names
from spmdsim.support.allocation import building_a_graph
from spmdsim.support.errors import InputError, SpmdsimError, UnsupportedError, suggest


@dataclass(frozen=True)
class WhatIf:
    specs: Sequence[tuple[str, Spec]] = ()
    """Each with the name, pattern or source line of the values to annotate. A later one wins."""
    mesh: Mapping[str, int] = field(default_factory=dict)
    """New sizes for some of the mesh's axes."""

    def __bool__(self) -> bool:
        return bool(self.specs or self.mesh)


@building_a_graph()
def apply_overrides(program: Program, what_if: WhatIf, *, complete: bool = True) -> Program:
    """A changed copy of `program`. Unless the what-if is `complete`, annotations may yet be added to it."""
    if not what_if:
        return program
    program.source.require_global("change its shardings or its mesh")
    if not what_if.mesh:
        return with_revision(program, revised(Revision(program.source), what_if.specs))
    module = program.source.clone()
    try:
        resize(module, what_if.mesh)
        module.notes[:0] = caveats(program.source, module)
        module = revised(Revision(module), what_if.specs).module
        if complete:
            require_grown_axes_in_use(program.source, module)
    except SpmdsimError as error:
        raise error.at("--mesh") from None
    lowering = _lowering_after_sets(program, module) if module.mesh == program.source.mesh else None
    return Program(module, module, lowering)


def revised(revision: Revision, specs: Sequence[tuple[str, Spec]]) -> Revision:
    for name, spec in specs:
        try:
            revision = Revision(revision.base, {**revision.shardings, **_annotations(revision, name, spec)})
        except SpmdsimError as error:
            raise error.at(f"--set {name}") from None
    return revision


def with_revision(program: Program, revision: Revision) -> Program:
    return Program(revision.module, revision.module, _lowering_after_sets(program, revision.module))


def _lowering_after_sets(program: Program, module: Module) -> Lowering | None:
    """The devices stay, and so does what JAX knows of each result that was not set."""
    if program.lowering is None:
        return None
    triples = zip(program.lowering.results, program.source.results, module.results)
    results = [fact if new.sharding is old.sharding else LoweredResult() for fact, old, new in triples]
    return program.lowering._replace(results=results)


def _matching(names: Mapping[Value, str], pattern: str) -> list[Value]:
    """`*` stands for any text. Brackets stand for themselves, since JAX's names are full of them."""
    expression = re.compile(".*".join(map(re.escape, re.split(r"\*+", pattern))), re.DOTALL)
    return [value for value, name in names.items() if expression.fullmatch(name)]


def _named(values: Iterable[Value]) -> dict[Value, str]:
    return {value: value.name for value in values}


def _annotations(revision: Revision, name: str, spec: Spec) -> dict[Value, Sharding]:
    module, found = revision.base, {}
    chosen = targets(module, name, revision.shardings)
    is_signature = {*module.main.params, *module.results}.issuperset(chosen)
    manual = {} if is_signature else _manual_axes_around(module)
    for value in chosen:
        if value.producer and value.producer.op in BOUNDARIES:
            raise UnsupportedError(
                f"the sharding of {value.name} is a shard_map's spec, which fixes the shapes of its body",
                "Set a value before or after the shard_map, or edit the program.",
            )
        try:
            sharding = from_spec(spec, module.mesh, value.type.rank)
        except InputError as error:
            raise InputError(f"{error.cause} ({value.name} is {value.type})", error.remedy) from None
        if taken := [axis.name for axis in sharding.all_axes() if axis.name in manual.get(value, ())]:
            raise InputError(
                f"{value.name} is inside a shard_map that has already split {taken[0]!r}",
                "Use only the axes that the shard_map leaves free.",
            )
        found[value] = replace(sharding, manual=value.sharding.manual if value.sharding else ())
    return found


def targets(module: Module, name: str, set_earlier: Container[Value] = ()) -> list[Value]:
    """Arguments and results go before other values, and annotated values before the rest."""
    signature = [*module.main.params, *module.results]
    if named := [value for value in module.main.params if value.name == name]:
        return named
    if "*" in name:
        found = _matching(_named(signature), name) or _matching(short_names(module), name)
        found = found or _matching(_named(tensor_values(module)), name)
        if not found:
            raise InputError(f"no value matches {name!r}", suggest(name, (v.name for v in signature)))
        return found
    found = find_values(module, name)
    short = short_names(module)
    if results := [value for value in module.results if name in (value.name, short.get(value))]:
        # A step that is also an output shares its name with that result.
        return [value for value in found if value.name == name] + results
    found = [value for value in found if value.sharding or value in set_earlier] or found
    if len({value.type.rank for value in found}) > 1:
        listed = ", ".join(f"{value.name}: {value.type}" for value in found[:6])
        raise InputError(f"{name!r} stands for {len(found)} values of several ranks", f"Name one: {listed}.")
    return found


def _manual_axes_around(module: Module) -> dict[Value, set[str]]:
    around: dict[Value, set[str]] = {}
    for op in module.main.walk():
        if op.op == "manual":
            for value in op.regions[0].values():
                around.setdefault(value, set()).update(op.attrs["manual_axes"])
    return around
