"""Propagation as a list of steps, the conflicts that it leaves, and filters over both."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from spmdsim.analysis.shardings.provenance import Provenance
from spmdsim.analysis.shardings.refusals import Loss, Refusals, losses
from spmdsim.ir import Instruction, Module, Value
from spmdsim.ir.printer import print_module
from spmdsim.propagation import Direction, Rule, TracedPropagation, propagate_module
from spmdsim.propagation.engine import Event
from spmdsim.sharding import Axes, Sharding
from spmdsim.source.lookup import find_instructions, find_values, tensor_values
from spmdsim.support.errors import InputError, suggest


class Change(NamedTuple):
    """`gains` lists the new axes by the value that they came from."""

    value: Value
    before: Sharding | None
    after: Sharding
    gains: dict[Value, Axes]


class TraceStep(NamedTuple):
    """Steps and rounds count from 1. With no op, a returned value met the signature."""

    number: int
    priority: int
    round: int
    op: Instruction | None
    rule: Rule
    direction: Direction
    changes: list[Change]
    losses: list[Loss]


@dataclass(frozen=True)
class Trace:
    provenance: Provenance[TracedPropagation]
    steps: list[TraceStep]
    conflicts: list[Loss]
    """What is still refused at the end: the places where a tensor may have to be resharded."""
    passes: dict[str, str]
    """The IR after each pass, if it was asked for."""

    @property
    def module(self) -> Module:
        return self.provenance.propagation.module


def trace_module(source: Module, keep_ir: bool = False) -> Trace:
    passes: dict[str, str] = {}

    def keep(name: str, module: Module) -> None:
        passes[name] = print_module(module)

    propagation = propagate_module(source, as_compiled=True, observe=keep if keep_ir else None)
    return replace(trace_of(propagation), passes=passes)


def trace_of(propagation: TracedPropagation) -> Trace:
    steps = [_step(number, event) for number, event in enumerate(propagation.events, 1)]
    refusals, network = Refusals(), propagation.network
    conflicts = [loss for node in network.nodes + network.result_nodes for loss in refusals.at(node)]
    return Trace(Provenance(propagation), steps, conflicts, {})


def _step(number: int, event: Event) -> TraceStep:
    node, outcome = event.node, event.outcome
    assert node.rule is not None
    after, direction, changes = list(event.before), Direction.NONE, {}
    for index, sharding in outcome.changes:
        after[index], before, slot = sharding, event.before[index], node.slots[index]
        had = set(before.dim_axes()) if before else set()
        gains: dict[Value, Axes] = {}
        for offer in sorted(outcome.accepted, key=lambda offer: offer.target_dim):
            if offer.target == index:
                source = node.slots[offer.source].values[0]
                gains[source] = (*gains.get(source, ()), *(axis for axis in offer.axes if axis not in had))
        direction |= Direction.BACKWARD if index < node.rule.operand_count else Direction.FORWARD
        if slot.base and slot.translate:  # the step saw the value from across a manual boundary
            before, sharding = before and slot.translate(before), slot.translate(sharding)
        changes[slot] = Change(slot.values[0], before, sharding, gains)
    refused = losses(node, after, event.refused)
    return TraceStep(
        number, event.priority, event.tier + 1, node.op, node.rule, direction, list(changes.values()), refused
    )


def filtered(trace: Trace, values: Sequence[str], axes: Sequence[str], lines: Sequence[str]) -> Trace:
    """Keep what matches one of the values, one of the axes and one of the lines, of those that are given.

    A value also keeps the earlier steps that carried its axes to it.
    """
    steps, conflicts, module, provenance = trace.steps, trace.conflicts, trace.module, trace.provenance
    if values:
        found = [value for query in values for value in find_values(module, query)]
        wanted = set(map(provenance.owner, found))
        carried = {hop.step for value in found for root in provenance.roots(value) for hop in root.path}
        steps = [
            step
            for step in steps
            if step.number - 1 in carried
            or any(c.value in wanted or not wanted.isdisjoint(c.gains) for c in step.changes)
        ]
        conflicts = [loss for loss in conflicts if loss.value in wanted or loss.source in wanted]
    if axes:
        known = [name for mesh in module.meshes.values() for name in mesh.sizes]
        for name in axes:
            if name not in known:
                raise InputError(f"the program has no axis {name!r}", suggest(name, known), "--axis")
        steps = [step for step in steps if any(name in axes for name in _axis_names(step))]
        conflicts = [loss for loss in conflicts if loss.axis.name in axes]
    if lines:
        ops = {op for line in lines for op in find_instructions(module, line)}
        steps = [step for step in steps if step.op in ops]
        conflicts = [loss for loss in conflicts if loss.op in ops]
    return replace(trace, steps=steps, conflicts=conflicts)


def _axis_names(step: TraceStep) -> Iterable[str]:
    gained = [axis for change in step.changes for axes in change.gains.values() for axis in axes]
    return (axis.name for axis in (*gained, *(loss.axis for loss in step.losses)))


def reach(trace: Trace) -> Counter[Value]:
    """For each annotation, how many other values have an axis from it."""
    roots = trace.provenance.roots
    return Counter(
        annotation
        for value in tensor_values(trace.module)
        for annotation in dict.fromkeys(root.annotation for root in roots(value))
        if annotation is not value
    )
