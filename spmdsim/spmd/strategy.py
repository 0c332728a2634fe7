"""Choose the grid axes of each factor of an op, by the bytes that each choice would move."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import product
from typing import NamedTuple

from spmdsim.ir import TensorType
from spmdsim.sharding import Grid
from spmdsim.spmd.assignments import IMPOSSIBLE, Assignment, Run, Score, best_assignment
from spmdsim.spmd.factors import Factor, Where, dims_of
from spmdsim.spmd.halo import halo_width
from spmdsim.spmd.layout import GridAxes, Layout, ceil_div
from spmdsim.spmd.routes import route

_BUSY_ENOUGH = 0.75
# About what an accelerator computes while it receives one byte.
_MULTIPLY_ADDS_PER_BYTE = 500


class Tensor(NamedTuple):
    """An operand with the layouts it is at hand in, or a result with the one it must reach.

    An operand with no layouts can be made in any, for nothing.
    """

    type: TensorType
    layouts: tuple[Layout, ...]


class Problem(NamedTuple):
    factors: tuple[Factor, ...]
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    carried: tuple[int, ...]
    """The operands whose shared pending sum stays pending through the op."""
    heavy: bool
    """Whether the op's arithmetic matters, so that it must not be repeated to save traffic."""


class Strategy(NamedTuple):
    grid: Grid
    assignment: Assignment
    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]


Surcharge = Callable[[Strategy], float]
"""The bytes that a partitioner will move beyond reshards and halos."""


def solve(problem: Problem, surcharge: Surcharge | None) -> Strategy:
    """Ties go to the assignment closest to the results' own layouts."""
    tensors = (*problem.results, *problem.operands)
    layouts = [(tensor.type, tensor.layouts[0]) for tensor in tensors if tensor.layouts]
    grids = [layout.grid for _, layout in layouts if not layout.is_whole] or [layouts[0][1].grid]
    if problem.carried:
        grids = [problem.operands[problem.carried[0]].layouts[0].grid]
    enough = max(_ways(*pair) for pair in layouts)
    least = min(_least_ways(problem), enough) if problem.heavy else 1
    strategy_of = cache(partial(_strategy, problem))

    def score(grid: Grid, assignment: Assignment, to_beat: Score = IMPOSSIBLE) -> Score:
        """Most assignments lose before their last route is planned, and many before their first."""
        to_beat = IMPOSSIBLE if surcharge else to_beat  # a plug-in's may be a discount
        ranked = _heavy_ranking(problem, grid, assignment, least, enough) if problem.heavy else _by_cost
        if ranked(0) >= to_beat or (strategy := strategy_of(grid, assignment)) is None:
            return IMPOSSIBLE
        cost = 0.0
        for own in _costs(problem, strategy):
            if ranked(cost := cost + own) >= to_beat:
                return IMPOSSIBLE
        return ranked(cost + surcharge(_sourced(problem, strategy)) if surcharge else cost)

    sizes = [factor.size for factor in problem.factors]
    found = [
        (grid, best_assignment(list(_runs(problem, grid)), sizes, problem.heavy, partial(score, grid)))
        for grid in dict.fromkeys(grids)
    ]
    best = strategy_of(*(min(found, key=lambda pair: score(*pair)) if found[1:] else found[0]))
    assert best is not None, "splitting nothing is always possible"
    return _sourced(problem, best)


def _by_cost(cost: float) -> Score:
    return (cost,)


def _ways(type: TensorType, layout: Layout) -> float:
    return type.size / max(layout.local_size(type.shape), 1)


def _least_ways(problem: Problem) -> float:
    """The split that the program asks for: the result's, and that of a sum whose operands lie alike."""
    type, (result,) = problem.results[0]
    summed: set[int] = set()
    for factor in (factor for factor in problem.factors if factor.reducer):
        held = [
            set(tensor.layouts[0].dims[dim]) if tensor.layouts[0].grid == result.grid else set()
            for tensor, dim in zip(problem.operands, factor.operands)
            if tensor.layouts and isinstance(dim, int)
        ]
        summed |= set.intersection(*held) if held else set()
    return _ways(type, result) * result.grid.size(summed.difference(result.axes))


def _heavy_ranking(
    problem: Problem, grid: Grid, assignment: Assignment, least: float, enough: float
) -> Callable[[float], Score]:
    """Arithmetic is spread `least` ways at any price, and up to `enough` ways where that saves time."""
    tiles = map(grid.size, assignment)
    ways = math.prod(_speedup(factor.size, own) for factor, own in zip(problem.factors, tiles))
    work = math.prod(factor.size for factor in problem.factors) / max(min(ways * 1.001, enough), 1)
    return lambda cost: (-min(ways * 1.001, least), cost + work / _MULTIPLY_ADDS_PER_BYTE, -ways)


def _speedup(size: int, tiles: int) -> float:
    """How many times less work a device has. A little padding costs less than a reshard, so is forgiven."""
    exact = size / ceil_div(size, tiles) if size else 1
    return tiles if exact >= _BUSY_ENOUGH * tiles else exact


def _carried_axes(problem: Problem) -> GridAxes:
    pending = [set(problem.operands[index].layouts[0].pending) for index in problem.carried]
    return tuple(sorted(set.intersection(*pending))) if pending else ()


def _runs(problem: Problem, grid: Grid) -> Iterator[Run]:
    """The results' come first."""
    carried = _carried_axes(problem)
    places = [(*factor.results, *factor.operands) for factor in problem.factors]
    for index, tensor in enumerate((*problem.results, *problem.operands)):
        if tensor.layouts and tensor.layouts[0].grid == grid:
            for dim, axes in enumerate(tensor.layouts[0].dims):
                if free := tuple(axis for axis in axes if axis not in carried):
                    yield Run(free, [f for f, own in enumerate(places) if dim in dims_of(own[index])], index)


def _strategy(problem: Problem, grid: Grid, assignment: Assignment) -> Strategy | None:
    split = [(factor, axes) for factor, axes in zip(problem.factors, assignment) if axes]
    if any(factor.even and factor.size % grid.size(axes) for factor, axes in split):
        return None
    carried = _carried_axes(problem)
    reducers = {factor.reducer for factor, _ in split if factor.reducer} | ({"add"} if carried else set())
    pending = [*carried, *(axis for factor, axes in split if factor.reducer for axis in axes)]
    if len(reducers) > 1:
        return None
    devices = {tensor.layouts[0].device for tensor in problem.results}
    device = devices.pop() if len(devices) == 1 and not split and not carried else None
    operands, results = [], []
    for index, tensor in enumerate(problem.operands):
        layout = place(grid, tensor.type, [(factor.operands[index], axes) for factor, axes in split])
        if layout is None:
            return None
        operands.append(Layout(grid, layout.dims, carried if index in problem.carried else (), device=device))
    for index, tensor in enumerate(problem.results):
        layout = place(grid, tensor.type, [(factor.results[index], axes) for factor, axes in split])
        if layout is None:
            return None
        results.append(layout._replace(device=device).with_pending(pending, next(iter(reducers), "")))
    return Strategy(grid, assignment, tuple(operands), tuple(results))


def _sources(problem: Problem, strategy: Strategy) -> Iterator[tuple[float, Layout]]:
    split = [factor for factor, axes in zip(problem.factors, strategy.assignment) if axes]
    for index, (tensor, layout) in enumerate(zip(problem.operands, strategy.operands)):
        yield _cheapest_source(tensor, layout, index, split)


def _sourced(problem: Problem, strategy: Strategy) -> Strategy:
    return strategy._replace(operands=tuple(layout for _, layout in _sources(problem, strategy)))


def _costs(problem: Problem, strategy: Strategy) -> Iterator[float]:
    """The bytes that bring in each operand, and then those that deliver each result."""
    for tensor, (fetch, _) in zip(problem.operands, _sources(problem, strategy)):
        yield fetch * tensor.type.element_bytes
    for tensor, layout in zip(problem.results, strategy.results):
        yield route(tensor.type.shape, layout, tensor.layouts[0]).cost * tensor.type.element_bytes


def place(grid: Grid, type: TensorType, placed: Sequence[tuple[Where, GridAxes]]) -> Layout | None:
    """None if two factors would split one dim."""
    dims: list[GridAxes] = [()] * type.rank
    for where, axes in placed:
        own = dims_of(where)
        for dim, part in zip(own, _spread(grid, axes, [type.shape[dim] for dim in own])):
            if dims[dim]:
                return None
            dims[dim] = part
    return Layout(grid, tuple(dims))


def _spread(grid: Grid, axes: GridAxes, sizes: Sequence[int]) -> list[GridAxes]:
    """Fill dims from the major end, so that shards are contiguous runs of the dims taken as one."""
    if len(sizes) > 1:
        for count in range(1, len(axes)):
            if grid.size(axes[:count]) == sizes[0]:
                rest = _spread(grid, axes[count:], sizes[1:])
                if all(size % grid.size(part) == 0 for size, part in zip(sizes[1:], rest)):
                    return [axes[:count], *rest]
    return [axes]


def _cheapest_source(tensor: Tensor, layout: Layout, index: int, split: list[Factor]) -> tuple[float, Layout]:
    """Along a windowed dim, an operand may be split and exchange halos, or be whole and need none."""
    shape = tensor.type.shape
    windowed = [
        (dim, factor, window)
        for factor in split
        if factor.windows
        and (window := factor.windows[index])
        and isinstance(dim := factor.operands[index], int)
    ]

    def fetched(source: Layout) -> float:
        return min([route(shape, start, source).cost for start in tensor.layouts], default=0)

    if not windowed:
        return fetched(layout) if tensor.type.size else 0, layout
    options = []
    for stays_split in product((True, False), repeat=len(windowed)):
        source, halos = layout, 0.0
        for (dim, _, _), stays in zip(windowed, stays_split):
            source = source if stays and shape[dim] and tensor.layouts else source.with_dim(dim, ())
        local = list(source.local_shape(shape))
        for dim, factor, window in windowed:
            if source.dims[dim]:
                width = halo_width(window, factor.size, layout.tiles(dim), shape[dim])
                halos += width * math.prod(local) / local[dim]
            local[dim] = window.inputs(factor.size, layout.tiles(dim), shape[dim])[-1]
        options.append((fetched(source) + halos if tensor.type.size else 0, source))
    return min(options, key=lambda option: option[0])
