"""The fewest changes to a program's own annotations that make it send less."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from spmdsim.analysis.costs.hardware import load_hardware
from spmdsim.analysis.costs.summary import Costs, Totals
from spmdsim.analysis.costs.traffic import traffic_bytes
from spmdsim.analysis.naming import Names, pattern
from spmdsim.api.overrides import WhatIf, targets
from spmdsim.ir import Value
from spmdsim.search.annotations import Annotation, Edit, find_annotations
from spmdsim.search.prices import Cost
from spmdsim.search.space import Objective, Space
from spmdsim.search.trials import Budget, OutOfTime, Trials
from spmdsim.sharding import Sharding
from spmdsim.sharding.specs import Spec
from spmdsim.support.errors import SpmdsimError

EXTRA_ARITHMETIC = 0.05
"""Computing everything everywhere moves nothing, so arithmetic may rise by no more than this share."""

_PER_EDIT = (0.1, 0.01)
"""The shares of the traffic that an edit has to save, in one solve and in the next."""

Change = dict[str, Spec]
"""For each name that `--set` takes, a spec."""


class Suggestion(NamedTuple):
    """`totals` hold once this change and those before it are made."""

    change: Change
    totals: Totals
    saved_bytes: float
    sources: dict[str, tuple[str, ...]]
    """The lines of each name that stands for a constraint."""


@dataclass(frozen=True)
class Suggestions:
    steps: list[Suggestion]
    tried: int
    is_complete: bool
    """False if the time ran out first."""

    @property
    def change(self) -> Change:
        """All the changes together."""
        return {name: spec for step in self.steps for name, spec in step.change.items()}


def suggest(costs: Costs, budget: Budget) -> Suggestions:
    costs.program.source.require_global("suggest other shardings")
    search, is_complete = _Suggester(costs, budget), False
    with suppress(OutOfTime, KeyboardInterrupt):
        if costs.totals.traffic_bytes:
            search.improve()
        is_complete = True
    return Suggestions(list(search.steps()), search.trials.count, is_complete and search.is_in_steps)


class _Suggester:
    def __init__(self, costs: Costs, budget: Budget) -> None:
        assert costs.program.propagation is not None
        self._source, self._costs, self._budget = costs.program.propagation.source, costs, budget
        self._names = Names(self._source)
        self.trials = Trials(self._source, costs.hardware)
        self._edit, self._sent = Edit(), costs.totals.traffic_bytes
        self.is_in_steps = True

    def improve(self) -> None:
        self._budget.check()
        annotations = find_annotations(self._source, self._names)
        hardware = self._costs.hardware or load_hardware("h100")  # only bytes count, so any chip will do
        space = Space(self._source, self._names, annotations, self._costs, None, hardware)
        options = {
            own: [sharding for sharding in space.shardings(own) if _is_spelled(sharding)]
            for own in annotations
            if own.written and not own.pinned
        }
        baseline, weights = self._costs.totals, {Cost.BYTES: 1.0}
        unchanged = space.solve(
            Objective(weights, 10 * baseline.traffic_bytes), float("inf"), self._budget.left
        )
        most_bytes = 1.001 * space.footprint.peak(unchanged.choice)[1]
        for share in _PER_EDIT:
            objective = Objective(
                weights, share * baseline.traffic_bytes, baseline.flops * (1 + EXTRA_ARITHMETIC)
            )
            solution = space.solve(objective, most_bytes, self._budget.left)
            chosen = {own: space.chosen(space.options[own], solution) for own in options}
            changed = {
                own: space.prices.sharding(new) for own, new in chosen.items() if new != space.written(own)
            }
            self._try(Edit(changed), 1 - _PER_EDIT[-1] * bool(self._edit.shardings))
        for edit in self.trials.single_changes(lambda: self._edit, options):
            self._try(edit)
        for annotation in list(self._edit.shardings):
            fewer = {own: sharding for own, sharding in self._edit.shardings.items() if own is not annotation}
            self._try(Edit(fewer), may_tie=True)

    def steps(self) -> Iterator[Suggestion]:
        """Each is planned from its flags, as users pass them. Edits that save nothing alone go together."""
        before = self._costs.totals
        made: Change = {}
        waiting: Change = {}
        sources: dict[str, tuple[str, ...]] = {}
        for count, (annotation, sharding) in enumerate(self._edit.shardings.items(), 1):
            assert sharding is not None
            names = self._set_names(annotation)
            waiting |= dict.fromkeys(names, Spec.of(sharding))
            sources |= {
                name: self._names.source(value.producer) for name in names for value in annotation.inner[:1]
            }
            if count < len(self._edit.shardings) and self._budget.left() <= 0:
                self.is_in_steps = False
                continue
            changed = self.trials.what_ifs.plan(WhatIf(list((made | waiting).items())))
            if traffic_bytes(changed.planned) >= before.traffic_bytes:
                continue
            if self._is_allowed(totals := Costs(changed.partitioned, self._costs.hardware).totals):
                lines = {name: sources[name] for name in waiting if sources.get(name)}
                yield Suggestion(waiting, totals, before.traffic_bytes - totals.traffic_bytes, lines)
                made, waiting, before = made | waiting, {}, totals

    def _try(self, edit: Edit, most: float = 1, may_tie: bool = False) -> None:
        if not edit.shardings or not (may_tie or self.trials.is_new(edit)):
            return
        self._budget.check()
        trial = self.trials.plan(edit)
        sent = traffic_bytes(trial.plan.planned)
        saves = sent < most * self._sent or (may_tie and sent == self._sent)
        if saves and self._is_allowed(trial.costs.totals):
            self._edit, self._sent = edit, sent

    def _is_allowed(self, totals: Totals) -> bool:
        baseline = self._costs.totals
        return totals.peak_bytes <= baseline.peak_bytes and totals.flops <= baseline.flops * (
            1 + EXTRA_ARITHMETIC
        )

    def _set_names(self, annotation: Annotation) -> list[str]:
        """The shortest way to tell `--set` of just these values. A constraint goes by its line."""
        families = [list(annotation.inner)] if annotation.inner else self._names.families(annotation.values)
        return [name for family in families for name in self._spelled(family)]

    def _spelled(self, family: list[Value]) -> list[str]:
        own = list(dict.fromkeys(value.name for value in family))
        op = family[0].producer
        lines = self._names.site(op) if op and op.traits.annotation else ()
        for name in (*reversed(lines), pattern(own)):
            with suppress(SpmdsimError):
                if set(targets(self._source, name)) == set(family):
                    return [name]
        return own


def _is_spelled(sharding: Sharding) -> bool:
    """A PartitionSpec has whole axes."""
    return set(sharding.dim_axes()) <= set(sharding.mesh.axes)
