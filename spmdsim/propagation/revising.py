"""Propagate other annotations without rewriting the module and building its network again.

The passes before the engine ask little about a sharding, mostly whether there is one. So for most changes
the ops, their order and their links stand, and only the engine's start differs.
"""

from collections.abc import Mapping
from functools import cached_property

from spmdsim.ir import Module, Revision, Value
from spmdsim.propagation.constraints import Settled, demand
from spmdsim.propagation.pipeline import Linked, link, propagate_linked
from spmdsim.propagation.record import TracedPropagation
from spmdsim.propagation.rewrites import loop_opening
from spmdsim.sharding import Sharding
from spmdsim.support.lazy import LazyMapping


class Propagator:
    """For revisions of one module, as XLA would compile them."""

    def __init__(self, base: Module) -> None:
        self._linked = link(Revision(base), as_compiled=True)
        self._signature = {*self._linked.module.main.params, *self._linked.module.results}

    def propagate(self, revision: Revision) -> TracedPropagation:
        declared = {self._linked.counterparts[value]: own for value, own in revision.shardings.items()}
        starts = {value: sharding.without_unit_axes() for value, sharding in declared.items()}
        if not self._is_revisable or not all(self._links_stand(value, starts) for value in starts):
            return propagate_linked(link(revision, as_compiled=True))
        copies: dict[Value, Value] = {}
        linked = self._copy(revision, copies)
        for value, sharding in declared.items():
            copies[value].declared, linked.network.slots[copies[value]].sharding = sharding, starts[value]
        for value, op in self._linked.settled.copied.items():
            if op.op == "sharding_constraint" and (start := starts.get(op.result)):
                copy = copies[value]  # it is declared if it is a constraint's, which was added for this one
                copy.declared, linked.network.slots[copy].sharding = copy.declared and start, start
        return propagate_linked(linked)

    def _links_stand(self, value: Value, starts: Mapping[Value, Sharding]) -> bool:
        """Whether the passes before the engine would treat the value's new annotation as they did its old."""
        old, new, op = value.sharding, starts[value], value.producer
        if value not in self._linked.network.slots:
            return False
        if loop_opening(value.declared and old) != loop_opening(new) and self._has_loops:
            return False
        if value in self._signature:
            return (
                bool(value.declared) or value in self._linked.module.results or not self._demands(value, {})
            )
        if not (op and op.op == "sharding_constraint" and value.declared and old):
            return False  # an annotated op is neither simplified, folded nor inlined
        if old.is_closed != new.is_closed or old.unreduced or new.unreduced:
            return False
        before, after = (self._demands(op.operands[0], changed) for changed in ({}, starts))
        return [*map(before.index, before)] == [*map(after.index, after)]

    def _demands(self, value: Value, changed: Mapping[Value, Sharding]) -> list[Sharding]:
        """What constraints and manual regions ask of the value. It takes that on if they agree."""
        found = []
        for use in self._linked.module.graph.uses(value):
            if use.op and (asked := demand(use)):
                found.append(asked if use.op.regions else changed.get(use.op.result, asked))
        return found

    @cached_property
    def _is_revisable(self) -> bool:
        """Groups compare their members' shardings, and a constraint that has none may pass another's on."""
        settled = self._linked.settled
        blanks = (value.producer for value in settled.copied if not value.declared)
        return not settled.groups and not any(op and op.op == "sharding_constraint" for op in blanks)

    @cached_property
    def _has_loops(self) -> bool:
        return any(op.op == "while" for op in self._linked.module.main.walk())

    def _copy(self, revision: Revision, copies: dict[Value, Value]) -> Linked:
        own = self._linked
        module = own.module.clone(copies)
        ops = dict(zip(own.module.main.walk(), module.main.walk()))
        adopted = {copies[value]: copies[source] for value, source in own.settled.adopted.items()}
        copied = {copies[value]: ops[op] for value, op in own.settled.copied.items()}
        return Linked(
            revision,
            module,
            LazyMapping(lambda: {value: copies.get(copy, copy) for value, copy in own.counterparts.items()}),
            {copies[value]: ops[loop] for value, loop in own.opened.items()},
            Settled(adopted=adopted, copied=copied),
            own.network.translated(copies, ops),
        )
