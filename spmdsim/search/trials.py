"""Plan edited programs in full. Every figure that a search shows comes from here."""

import math
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from spmdsim.analysis.costs.hardware import Hardware
from spmdsim.analysis.costs.summary import Costs
from spmdsim.api.plan import Plan, WhatIfs, partition
from spmdsim.api.program import Program
from spmdsim.ir import Module, Revision, Value
from spmdsim.search.annotations import Annotation, Edit, edited
from spmdsim.sharding import Sharding

_OPS_TO_TRY = 15_000
"""How many ops may be planned in all, to try choices one by one. That takes about three seconds."""
_OPS_PER_PLAN = 12
"""What any plan costs, in ops."""


class OutOfTime(Exception):
    pass


class Budget:
    def __init__(self, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._deadline = clock, clock() + seconds

    def left(self) -> float:
        return self._deadline - self._clock()

    def check(self) -> None:
        if self.left() <= 0:
            raise OutOfTime


@dataclass(frozen=True, eq=False)
class Trial:
    edit: Edit
    plan: Plan
    copies: Mapping[Value, Value]
    hardware: Hardware | None

    @cached_property
    def costs(self) -> Costs:
        return Costs(self.plan.partitioned, self.hardware)

    @property
    def seconds(self) -> float:
        assert self.costs.time is not None
        return self.costs.time.total


class Trials:
    def __init__(self, source: Module, hardware: Hardware | None) -> None:
        self.source, self._hardware = source, hardware
        self.what_ifs = WhatIfs(Program(source, source))
        self._tried: set[Hashable] = set()
        self.allowance = _OPS_TO_TRY // (sum(1 for _ in source.main.walk()) + _OPS_PER_PLAN)
        """How many plans are worth spending on single choices."""

    @property
    def count(self) -> int:
        return len(self._tried)

    def is_new(self, edit: Edit) -> bool:
        return _key(edit) not in self._tried

    def plan(self, edit: Edit) -> Trial:
        self._tried.add(_key(edit))
        if edit.constraints or None in edit.shardings.values():  # which add or remove ops
            module, made = edited(self.source, edit)
            return Trial(edit, partition(Program(module, module)), made, self._hardware)
        revision = Revision(self.source, {value: new for value, new in edit.by_value().items() if new})
        return Trial(edit, self.what_ifs.plan_revision(revision), revision.copies, self._hardware)

    def every_choice(self, edit: Edit, options: Mapping[Annotation, Sequence[Sharding]]) -> Iterable[Edit]:
        """None, if there are too many."""
        if math.prod(map(len, options.values())) > self.allowance:
            return ()
        return (edit.setting(dict(zip(options, choice))) for choice in product(*options.values()))

    def single_changes(
        self, best: Callable[[], Edit], options: Mapping[Annotation, Sequence[Sharding]]
    ) -> Iterator[Edit]:
        """The best edit so far with one annotation changed, until none helps or the allowance is spent."""
        last, before = self.count + self.allowance, None
        while before is not best() and self.count + sum(map(len, options.values())) <= last:
            before = best()
            for annotation, shardings in options.items():
                yield from (best().setting({annotation: sharding}) for sharding in shardings)


def _key(edit: Edit) -> Hashable:
    return frozenset(edit.shardings.items()), edit.constraints
