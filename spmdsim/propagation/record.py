"""What a propagation leaves behind: its result, and how each value came by its sharding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from spmdsim.ir import Instruction, Module, Revision, Value
from spmdsim.propagation.engine import Event
from spmdsim.propagation.network import Network
from spmdsim.propagation.step import Offer
from spmdsim.sharding import Sharding


class Change(NamedTuple):
    """A step that gave axes to one of an op's `tensors`, or with no op, to a result or what it returns."""

    op: Instruction | None
    tensors: tuple[Value, ...]
    target: int
    before: Sharding | None
    accepted: tuple[Offer, ...]
    round: tuple[int, int]
    """The priority and the tier."""
    step: int | None
    """Its place among the events, where those were kept."""


@dataclass(frozen=True)
class Propagation:
    revision: Revision
    module: Module
    base_counterparts: Mapping[Value, Value]
    """As `counterparts`, by the values of the revision's base."""
    copied: Mapping[Value, Instruction]
    """The values that took on the sharding of a closed constraint, and that constraint."""
    adopted: Mapping[Value, Value]
    """The values that took on the annotation of a constraint or of a group's member, and that value."""
    in_shardings: Mapping[Instruction, tuple[Sharding, ...]]
    """What each manual region's in-shardings were before propagation."""
    owners: Mapping[Value, Value]
    """The values that share another's sharding, as a loop's parameters share its result's."""
    changes: Mapping[Value, Sequence[Change]]
    """For each value that has a sharding of its own, the steps that changed it or one of its group."""

    @property
    def source(self) -> Module:
        return self.revision.module

    @cached_property
    def counterparts(self) -> Mapping[Value, Value]:
        """For each value of `source`, its copy. That of a constant or a region's parameter may be gone."""
        return self.revision.rekeyed(self.base_counterparts)


@dataclass(frozen=True)
class TracedPropagation(Propagation):
    """With every step. The network's slots keep the shardings as the engine left them, still open."""

    network: Network
    events: list[Event]


def owners_of(network: Network) -> dict[Value, Value]:
    return {value: slot.values[0] for value, slot in network.slots.items() if slot.values[0] is not value}


def changes_of(events: Sequence[Event]) -> dict[Value, Sequence[Change]]:
    found: dict[Value, list[Change]] = {}
    for step, (node, priority, tier, before, outcome, _) in enumerate(events):
        tensors = tuple([slot.values[0] for slot in node.slots])
        for index, _ in outcome.changes:
            change = Change(node.op, tensors, index, before[index], outcome.accepted, (priority, tier), step)
            slot = node.slots[index]
            for member in (slot.base or slot).group or [slot]:
                found.setdefault(member.values[0], []).append(change)
    return dict(found)
