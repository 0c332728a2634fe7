"""One layer's values, regions and ops as plain data, which can be compared and made again.

Each field is a column, so that writing out a layer runs no Python but the constructors.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise, repeat, starmap
from operator import add, attrgetter
from typing import Any, NamedTuple

from spmdsim.ir import Instruction, Location, Region, Value
from spmdsim.layers.references import References
from spmdsim.layers.shortening import TAG_END, Unsteady


class Things(NamedTuple):
    """In the order of their slots."""

    values: list[Value]
    regions: list[Region]
    ops: list[Instruction]


class _Lists(NamedTuple):
    """A list of things for each row."""

    indices: list[int]
    rows: list[slice]

    @staticmethod
    def of(lists: Sequence[Sequence[Hashable]], references: References) -> "_Lists":
        bounds = pairwise(accumulate(map(len, lists), initial=0))
        return _Lists([*map(references.__getitem__, chain.from_iterable(lists))], [*starmap(slice, bounds)])

    def at(self, table: list[Any], kind: Callable[[Iterable[Any]], Any] = list) -> Iterator[Any]:
        return map(kind(map(table.__getitem__, self.indices)).__getitem__, self.rows)


class _Names(NamedTuple):
    """Each is that of a thing of the source, and a suffix."""

    indices: list[int]
    suffixes: list[str]

    @staticmethod
    def of(things: Iterable[Value | Instruction], references: References) -> "_Names":
        parts = [thing.name.partition(TAG_END) for thing in things]
        return _Names([references[tag + end] for tag, end, _ in parts], [suffix for _, _, suffix in parts])

    def at(self, names: list[str]) -> Iterator[str]:
        return map(add, map(names.__getitem__, self.indices), self.suffixes)


class Template(NamedTuple):
    """The fields of the things, with indices in place of other things, names and locations."""

    value_fields: list[list[Any]]
    value_names: _Names
    op_fields: list[list[Any]]
    op_wiring: list[_Lists]
    op_names: _Names
    origins: list[int]
    lines: list[int]
    region_wiring: list[_Lists]
    outputs: list[int]

    @staticmethod
    def of(
        own: Things,
        outputs: list[Value],
        things: References,
        names: References,
        lines: References,
        located_as: Callable[[Instruction], Hashable],
    ) -> "Template":
        for attrs in {id(op.attrs): op.attrs for op in own.ops}.values():
            if any([type(value) is str and TAG_END in value for value in attrs.values()]):
                raise Unsteady  # a plug-in has put a name there
        return Template(
            _columns(own.values, "type", "sharding", "declared", "frontend"),
            _Names.of(own.values, names),
            _columns(own.ops, "op", "attrs", "frontend"),
            [_Lists.of(column, things) for column in _columns(own.ops, "operands", "results", "regions")],
            _Names.of(own.ops, names),
            [things[op.origin] for op in own.ops],
            [lines[located_as(op)] for op in own.ops],
            [
                _Lists.of(column, things)
                for column in _columns(own.regions, "params", "instructions", "outputs")
            ],
            [things[output] for output in outputs],
        )

    def add_values(self, own: list[Any], names: list[str]) -> None:
        """Append a layer's values, and its regions, still empty, to its list of things."""
        types, shardings, declared, frontends = self.value_fields
        own += map(Value, types, self.value_names.at(names), shardings, repeat(None), declared, frontends)
        own += [Region() for _ in self.region_wiring[0].rows]

    def add_ops(
        self, own: list[Any], table: list[Any], names: list[str], lines: list[Location]
    ) -> list[Value]:
        """Append its ops, and fill its regions. Returns the outputs that it gives."""
        (kinds, attrs, frontends), (operands, results, inner) = self.op_fields, self.op_wiring
        params, instructions, outputs = self.region_wiring
        regions = own[len(own) - len(params.rows) :]
        own += map(
            Instruction,
            kinds,
            operands.at(table),
            results.at(table),
            attrs,
            inner.at(table, tuple),
            self.op_names.at(names),
            map(lines.__getitem__, self.lines),
            frontends,
            map(table.__getitem__, self.origins),
        )
        for region, *parts in zip(regions, params.at(table), instructions.at(own), outputs.at(table)):
            region.params, region.instructions, region.outputs = parts
        return [*map(table.__getitem__, self.outputs)]


def _columns(things: Sequence[object], *fields: str) -> list[list[Any]]:
    return [[*map(attrgetter(field), things)] for field in fields]
