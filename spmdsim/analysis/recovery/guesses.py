"""Which global value a compiler's collective may move, and for which op."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from spmdsim.analysis.costs.traffic import SUMS
from spmdsim.analysis.recovery.layouts import Shardings, Step
from spmdsim.analysis.recovery.matching import Matcher, distance
from spmdsim.ir import Instruction, Value
from spmdsim.spmd.program import DeviceProgram

REACH = 32
"""How many values on each side of a collective may show what it is for."""

_FARTHEST, _MARGIN = 0.5, 0.1
"""A value whose fingerprint is farther from what is sent, or trails the nearest by more, is another value."""


class Guess(NamedTuple):
    """The collective moves `value`, which is the "operand" or "result" of `op`, or the program's "output"."""

    op: Instruction | None
    why: str
    value: Value


class Guesser:
    def __init__(self, program: DeviceProgram, matcher: Matcher, shardings: Shardings) -> None:
        self._program, self._matcher, self._shardings = program, matcher, shardings
        self._everywhere = tuple(range(len(shardings.grid.sizes)))

    def ranked(self, op: Instruction, step: Step, sent: Value) -> list[Guess]:
        """The likeliest first."""
        graph, local, whole = self._program.module.graph, self._matcher.local, self._matcher.whole
        is_sum = step.kind in SUMS
        earlier = graph.upstream(op.results, passes_sums_on if is_sum else only_moves, REACH)
        later = () if is_sum else graph.downstream(op.results, only_moves, REACH)
        done, to_come = self._work_in(earlier), self._work_in(later)
        too_late = {"operand": done - to_come, "result": to_come - done, "output": set()}
        tagged, gaps, ranks = None if is_sum else self._matcher.tagged(op), {}, {}
        for tier, guess in self._guesses(op, is_sum, earlier, later):
            gap = distance(local.arguments[sent], whole.arguments[guess.value])
            if guess in ranks or gap > _FARTHEST or not _may_be(sent, guess.value):
                continue
            is_read = guess.op and guess.why == "operand"
            onward = whole.results_through(guess.op) if guess.op and is_read else whole.results[guess.value]
            gaps[guess] = gap
            ranks[guess] = (
                guess.op in too_late[guess.why],
                [not self.has_need(guess, own) for own in (step, step._replace(axes=self._everywhere))],
                guess.op is not tagged,
                tier,
                distance(local.results[op.result], onward),
            )
        farthest = min(gaps.values(), default=0) + _MARGIN
        return sorted((own for own in gaps if gaps[own] <= farthest), key=lambda own: (gaps[own], ranks[own]))

    def has_need(self, guess: Guess, step: Step) -> bool:
        """Whether the guess's op, sharded as propagation left it, calls for such a collective."""
        if guess.why == "output":
            source = self._program.source
            result = source.results[source.main.outputs.index(guess.value)]
            return self._shardings.of(result) != self._shardings.of(guess.value)
        assert guess.op is not None
        if step.kind in SUMS:
            return guess.op.traits.reduces or guess.op.op == "add"
        return self._shardings.needs_moving(guess.op, step.axes)

    def _guesses(
        self, op: Instruction, is_sum: bool, earlier: Iterable[Value], later: Iterable[Value]
    ) -> Iterator[tuple[int, Guess]]:
        """A merged sum has the metadata of just one of its parts, so a sum's own comes last."""
        before, after = (
            [value.producer for value in side if value.producer and value.producer is not op]
            for side in (earlier, later)
        )
        sides = [(before, "result"), ([op], "result")]
        if not is_sum:
            sides = [([op], "operand"), ([op], "result"), (after, "operand"), (before, "result")]
        for tier, (ops, why) in enumerate(sides):
            for own in dict.fromkeys(own for near in ops for own in self._matcher.candidates(near)):
                for value in own.operands if why == "operand" else own.results:
                    yield tier, Guess(own, why, value)
        for local, value in zip(self._program.module.main.outputs, self._program.source.main.outputs):
            if local in later and only_moves(local):
                yield len(sides), Guess(value.producer, "output", value)

    def _work_in(self, values: Iterable[Value]) -> set[Instruction]:
        """The global ops that are carried out in making the values, as opposed to prepared for."""
        ops = (value.producer for value in values if value.producer and not only_moves(value))
        return {own for op in ops for own in self._matcher.placed(op) if own.key == op.key}


def only_moves(value: Value) -> bool:
    op = value.producer
    if op is None or not value.shape:
        return op is None
    traits = op.traits
    moves = traits.rearranges or traits.identity or traits.collective or traits.control_flow
    return moves or op.op in ("convert", "concatenate", "dynamic_update_slice")


def passes_sums_on(value: Value) -> bool:
    op = value.producer
    return op is None or op.traits.collective or op.traits.elementwise or only_moves(value)


def _may_be(sent: Value, value: Value) -> bool:
    """A compiler may pad a value or change its precision, but it makes no indices of floats."""
    kinds = {own.type.kind for own in (sent, value)}
    is_mixed = "f" in kinds and not kinds.isdisjoint("iu")
    return not is_mixed and sent.type.size <= 2 * value.type.size
