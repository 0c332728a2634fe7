"""What one layer of the source holds. Like things of like layers have the same index, their *slot*."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from spmdsim.ir import Instruction, Location, Value
from spmdsim.propagation.call_sites import locations_inside


class Contents(NamedTuple):
    things: list[Any]
    names: list[str]
    locations: list[Location]
    """Those of the ops, once calls are inlined."""

    @staticmethod
    def of(nodes: Sequence[Value | Instruction]) -> "Contents":
        things, ops = things_of(nodes), [node for node in nodes if type(node) is Instruction]
        inside = [
            own for op in ops if op.regions for own in locations_inside(op, op.location, as_compiled=True)
        ]
        return Contents(things, [thing.name for thing in things], [op.location for op in ops] + inside)


def things_of(nodes: Sequence[Value | Instruction]) -> list[Instruction | Value]:
    """The top-level ops, the ops nested in those, and then the values."""
    ops = [node for node in nodes if type(node) is Instruction]
    regions = [region for op in ops for region in op.regions]
    return [
        *ops,
        *[inner for region in regions for inner in region.walk()],
        *[node for node in nodes if type(node) is Value],
        *[value for op in ops for value in op.results],
        *[value for region in regions for value in region.values()],
    ]
