"""Group the collectives by the annotations at their roots, and make one row of those that are alike."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property

from spmdsim.analysis.costs.culprits import Blamed, Tracer
from spmdsim.analysis.costs.purposes import MIXED_EXAMPLES, Purpose, Purposes, Verdict
from spmdsim.analysis.costs.traffic import Collective, total_bytes
from spmdsim.analysis.costs.variation import Varying
from spmdsim.analysis.naming import Names
from spmdsim.analysis.shardings.provenance import Provenance
from spmdsim.ir import Value
from spmdsim.sharding import Sharding
from spmdsim.source.scopes import Phase
from spmdsim.spmd.program import DeviceProgram

_GROUPS = {"written": "written in the program", "autodiff": "added by autodiff", "unknown": "in the module"}


@dataclass(frozen=True)
class Row:
    """Collectives that are alike in all but the layer that they are in."""

    members: list[Blamed]
    source: tuple[str, ...]
    value: str
    annotation: str
    conflicting: str
    unsplit: str
    phase: Phase
    purpose: Purpose
    oddity: str
    """What is unexpected about them, if anything in particular."""

    @property
    def first(self) -> Blamed:
        return self.members[0]

    @cached_property
    def runs(self) -> int:
        return sum(member.collective.runs for member in self.members)

    @cached_property
    def bytes(self) -> float:
        return total_bytes(member.collective for member in self.members)


@dataclass(frozen=True)
class Blame:
    """A family of annotations, and the collectives at whose root they are. Some have none at theirs."""

    name: str
    annotations: list[Value]
    spec: Sharding | None
    source: tuple[str, ...]
    rows: list[Row]

    @property
    def bytes(self) -> float:
        return sum(row.bytes for row in self.rows)


def blame(
    program: DeviceProgram,
    found: list[Collective],
    names: Names,
    provenance: Provenance | None,
    varying: Varying,
) -> list[Blame]:
    """For the collectives that were `found` in the program. The most costly first."""
    tracer, purposes = Tracer(program, names, provenance), Purposes(program, names.roles, varying)
    groups: dict[Hashable, list[Blamed]] = defaultdict(list)
    for blamed in map(tracer.trace, found):
        groups[names.family(blamed.culprit) if blamed.culprit else _GROUPS.get(blamed.why)].append(blamed)
    blames = []
    for members in groups.values():
        rows, annotations = _rows(members, names, purposes), _distinct(member.culprit for member in members)
        if annotations and provenance:
            spec, source = provenance.declared(annotations[0]), names.source(names.definition(annotations[0]))
            blames.append(Blame(names.annotated(annotations), annotations, spec, source, rows))
        else:
            blames.append(Blame(_GROUPS.get(members[0].why, "no annotation"), [], None, (), rows))
    return sorted(blames, key=lambda group: -group.bytes)


def _distinct(values: Iterable[Value | None]) -> list[Value]:
    return [value for value in dict.fromkeys(values) if value]


def _rows(members: list[Blamed], names: Names, purposes: Purposes) -> list[Row]:
    alike: dict[Hashable, list[Blamed]] = defaultdict(list)
    for member in members:
        collective, op = member.collective, member.collective.instruction
        what = collective.kind, collective.axes, collective.bytes, collective.repeats is None
        where = (
            (op.origin or op).key,
            names.site(op),
            names.phase(op),
            member.value and names.family(member.value),
        )
        alike[what, where, member.why, member.before, member.after].append(member)

    def mention(annotations: Iterable[Value | None]) -> str:
        families = names.families(_distinct(annotations))
        return names.mention(families[0]) if families else ""

    rows = []
    for own in alike.values():
        first, values = own[0], _distinct(member.value for member in own)
        op, name = first.collective.instruction, names.label(values) if values else ""
        parties = mention(member.annotation for member in own), mention(member.conflicting for member in own)
        unsplit = " or ".join(dict.fromkeys(map(names.name, first.unsplit[:2])))
        rows.append(
            Row(
                own,
                names.source(op),
                name,
                *parties,
                unsplit,
                names.phase(op),
                *_verdict(first, purposes),
            )
        )
    return sorted(rows, key=lambda row: -row.bytes)


def _verdict(blamed: Blamed, purposes: Purposes) -> Verdict:
    """Under vmap, autodiff's sum for an unsplit input has dims that the input lacks."""
    if not blamed.unsplit or not blamed.value:
        return purposes.of(blamed.collective, blamed.why)
    is_mapped = all(value.type.rank < blamed.value.type.rank for value in blamed.unsplit)
    return MIXED_EXAMPLES if is_mapped else Verdict(Purpose.GRADIENT_SUM)
