"""The ways to run each op, from the factors that its own partitioner states."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from spmdsim.ir import Instruction, Module, Value
from spmdsim.search.prices import Numbers, Prices
from spmdsim.spmd.builder import Builder, Precedents, Sharded
from spmdsim.spmd.factors import Factor, factors_of
from spmdsim.spmd.halo import halo_width
from spmdsim.spmd.layout import GridAxes, Layout
from spmdsim.spmd.registry import DEFAULT, PARTITIONERS
from spmdsim.spmd.strategy import Strategy, Surcharge, place


@dataclass(frozen=True, eq=False)
class Strategies:
    """Each array, and each tensor's tuple of layouts, has an entry for each strategy."""

    operands: list[Numbers]
    results: list[Numbers]
    shares: np.ndarray
    """The part of the work that one device does."""
    exchanges: np.ndarray
    """The seconds and bytes of halos, and of what else the partitioner moves itself."""
    deciding: list[int]
    """The operands that have every factor, so that their layout settles the strategy."""
    has_sums: bool

    def __len__(self) -> int:
        return len(self.shares)


class _Stated(Exception):
    pass


class _Listener(Builder):
    """Runs a partitioner only until it has stated its factors."""

    def target(self, value: Value) -> Layout:
        # No operand lies like this, so no partitioner takes a shortcut.
        return Layout.whole(self.layouts.grid, value.type.rank)._replace(device=0)

    def stated(self, op: Instruction, factors: Sequence[Factor], surcharge: Surcharge | None) -> None:
        raise _Stated(op, tuple(factors), surcharge)

    def factors(self, op: Instruction) -> tuple[tuple[Factor, ...], Surcharge | None]:
        """A partitioner that chooses for itself is taken to follow the op's rule."""
        self.origin = op
        for value in op.operands:
            self.bound[value] = Sharded(value.type, Layout.whole(self.layouts.grid, value.type.rank), value)
        try:
            (PARTITIONERS.get(op.key) or PARTITIONERS[DEFAULT])(self, op)
        except _Stated as stated:
            if stated.args[0] is op:
                return stated.args[1:]
        rule = self.rules.of(op)
        return tuple(factors_of(rule, [v.shape for v in (*op.operands, *op.results)]) if rule else ()), None


class Catalogue:
    def __init__(self, module: Module, prices: Prices) -> None:
        self._listener, self._prices = _Listener(module, Precedents()), prices
        self._known: dict[Hashable, Strategies] = {}

    def of(self, op: Instruction) -> Strategies:
        is_empty = any(not value.type.size for value in (*op.operands, *op.results))
        factors, surcharge = ((), None) if is_empty else self._listener.factors(op)
        factors = tuple(factor for factor in factors if surcharge or _xla_splits(op, factor))
        key = (
            factors,
            surcharge and (op.key, op.attrs),
            *(value.shape for value in (*op.operands, *op.results)),
        )
        if key not in self._known:
            self._known[key] = self._list(op, factors, surcharge)
        return self._known[key]

    def _list(self, op: Instruction, factors: Sequence[Factor], surcharge: Surcharge | None) -> Strategies:
        prices = self._prices
        deals = prices.deals([factor.size for factor in factors])
        found = [own for deal in deals if (own := self._strategy(op, factors, deal))]
        used = [factor for index, factor in enumerate(factors) if any(own.assignment[index] for own in found)]
        exchanges = np.zeros((len(found), 2))
        for row, own in zip(exchanges, found):
            if sent := _halo_bytes(op, factors, own) + (surcharge(own) if surcharge else 0):
                row[:] = prices.collective("collective_permute", sum(own.assignment, ()), sent)
        return Strategies(
            [tuple(map(prices.number, column)) for column in zip(*(own.operands for own in found))],
            [tuple(map(prices.number, column)) for column in zip(*(own.results for own in found))],
            np.array([1 / prices.grid.size(sum(own.assignment, ())) for own in found]),
            exchanges,
            [slot for slot in range(len(op.operands)) if all(f.operands[slot] is not None for f in used)],
            any(factor.reducer for factor in used),
        )

    def _strategy(
        self, op: Instruction, factors: Sequence[Factor], deal: Sequence[GridAxes]
    ) -> Strategy | None:
        """None unless every tensor splits evenly."""
        grid, layouts = self._prices.grid, []
        split = [(factor, axes) for factor, axes in zip(factors, deal) if axes]
        for index, value in enumerate((*op.operands, *op.results)):
            layout = place(
                grid, value.type, [((*own.operands, *own.results)[index], axes) for own, axes in split]
            )
            if layout is None or any(size % layout.tiles(dim) for dim, size in enumerate(value.shape)):
                return None
            layouts.append(layout)
        if len({factor.reducer for factor, _ in split if factor.reducer}) > 1:
            return None
        pending, count = [axis for factor, axes in split if factor.reducer for axis in axes], len(op.operands)
        results = tuple(layout.with_pending(pending) for layout in layouts[count:])
        return Strategy(grid, tuple(deal), tuple(layouts[:count]), results)


def _xla_splits(op: Instruction, factor: Factor) -> bool:
    """XLA gathers a dim that is sliced at a computed place, such as a scan's stack of layers, and an FFT."""
    if op.op == "dynamic_update_slice":
        return factor.operands[1] is not None
    return op.op != "fft" and not (op.op == "dynamic_slice" and factor.reducer)


def _halo_bytes(op: Instruction, factors: Sequence[Factor], strategy: Strategy) -> float:
    sent = 0.0
    for factor, axes in zip(factors, strategy.assignment):
        for window, dim, value, layout in zip(
            factor.windows, factor.operands, op.operands, strategy.operands
        ):
            if axes and window and isinstance(dim, int):
                local = layout.local_type(value.type)
                width = halo_width(window, factor.size, strategy.grid.size(axes), value.shape[dim])
                sent += width * local.nbytes / local.shape[dim]
    return sent
