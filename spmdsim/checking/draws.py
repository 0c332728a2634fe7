"""Sets of inputs that exercise a program. Each follows from the seed, the program and its number alone."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import ml_dtypes
import numpy as np

from spmdsim.api.plan import Plan
from spmdsim.checking.arrays import random_array
from spmdsim.checking.demands import Demand, Extent, demands_of
from spmdsim.ir import TensorType


class _Style(NamedTuple):
    data_scale: float = 1
    weight_scale: float = 1
    sign: int = 0
    integers: tuple[int, int] = (0, 4)
    """For those that index nothing."""


# Large and small values take both sides of a threshold. One sign shows a maximum that starts from 0.
_STYLES = (
    _Style(),
    _Style(8, 2, integers=(-100, 100)),
    _Style(1 / 16, 1 / 4, integers=(0, 16)),
    _Style(sign=-1, integers=(-100, 0)),
    _Style(sign=1, integers=(1, 2**20)),
    _Style(512, 4, integers=(0, 2)),
    _Style(1 / 1024, 1 / 32, integers=(0, 1000)),
    _Style(2, 1, integers=(-4, 4)),
)
_TRIPS = (3, 1, 6, 0, 9, 2)
_MOST_EDGES = 64


class Draws:
    """Inputs that are `given` are the same in every draw, and those with `bounds` stay within them."""

    def __init__(
        self,
        plan: Plan,
        seed: int,
        given: Mapping[int, np.ndarray],
        bounds: Mapping[int, tuple[float, float]],
    ) -> None:
        self._params, self._seed, self._given, self._bounds = plan.params, seed, given, bounds
        free = [i for i in range(len(plan.params)) if i not in given and i not in bounds]
        demands = demands_of(plan.annotated) if free else {}
        self._demands = {index: demands[plan.params[index]] for index in free}
        self._loop_bounds = [index for index, demand in self._demands.items() if demand.bounds_a_loop]
        sweeps = [_sweep_length(plan.params[index].type, demand) for index, demand in self._demands.items()]
        self.sweep = max(sweeps, default=1)
        """How many draws it takes for every index to visit every shard and pass both ends."""
        self.count = max(self.sweep, len(_STYLES)) if free else 3 if len(given) < len(plan.params) else 1

    def plain(self) -> list[np.ndarray]:
        """Drawn with no regard to the program. Saved scenarios count on these exact numbers."""
        return [self._stated(index, 0) for index in range(len(self._params))]

    def __getitem__(self, number: int) -> list[np.ndarray]:
        return [
            self._fitted(index, number) if index in self._demands else self._stated(index, number)
            for index in range(len(self._params))
        ]

    def _stream(self, index: int, number: int) -> int:
        return index + number * len(self._params)

    def _stated(self, index: int, number: int) -> np.ndarray:
        if index in self._given:
            return self._given[index]
        type = self._params[index].type
        return random_array(type, self._seed, self._stream(index, number), self._bounds.get(index))

    def _fitted(self, index: int, number: int) -> np.ndarray:
        type, demand = self._params[index].type, self._demands[index]
        rng, kind = np.random.default_rng([self._seed, self._stream(index, number)]), type.kind
        style = _STYLES[number % len(_STYLES)]
        if not type.size or (demand.opaque and not demand.extents):
            return self._stated(index, number)
        if kind == "b":
            # Flags run through their combinations, and masks are also all true and all false.
            share = {3: 0, 4: 1}.get(number, 0.5) if type.size > 1 else (number + 1) >> index % 3 & 1
            return np.asarray(rng.random(type.shape) < (share if type.size > 1 or number > 1 else 1 - number))
        if kind in "fc":
            return _floats(type, demand, style, rng)
        if demand.total is not None:
            groups = type.shape[-1]
            drawn = rng.multinomial(demand.total, rng.dirichlet([2] * groups), type.shape[:-1])
        elif demand.extents:
            drawn = _indices(type, demand, number, rng)
        elif demand.bounds_a_loop:
            # A lower bound usually comes before an upper one.
            place = self._loop_bounds.index(index)
            trips = _TRIPS[number % len(_TRIPS)] + 3 * (
                len(self._loop_bounds) - 1 - place if number % 2 else place
            )
            drawn = rng.integers(0, trips + 1, type.shape) if type.size > 1 else np.array(trips)
        elif number and (marks := _marks(demand)) and type.size == 1:
            drawn = np.array(marks[(number - 1) % len(marks)])
        else:
            drawn = rng.integers(*style.integers, type.shape)
            if number % 2 and (marks := _marks(demand)):
                drawn = np.where(rng.random(type.shape) < 0.5, rng.choice(marks, type.shape), drawn)
        limits = ml_dtypes.iinfo(type.numpy)
        drawn = np.abs(drawn) if kind == "u" or (demand.positive and not demand.extents) else drawn
        clipped = np.clip(drawn, limits.min, min(limits.max, 2**62))
        return np.array(np.broadcast_to(clipped, type.shape)).astype(type.numpy)


def _floats(type: TensorType, demand: Demand, style: _Style, rng: np.random.Generator) -> np.ndarray:
    drawn = rng.uniform(-0.5, 0.5, type.shape)
    if demand.positive or type.dtype == "f8e8m0fnu":
        drawn = np.abs(drawn) + 0.05
    elif style.sign and not demand.fan_in:
        drawn = np.abs(drawn) * style.sign
    if type.kind == "c":
        drawn = drawn + 1j * rng.uniform(-0.5, 0.5, type.shape)
    if demand.invertible and type.rank > 1 and type.shape[-1] == type.shape[-2]:
        size = type.shape[-1]
        drawn = (drawn + np.swapaxes(drawn, -1, -2).conj()) / (2 * size) + np.eye(size)
    elif demand.fan_in:  # a variance of 1 / fan_in keeps a signal's size
        drawn = drawn * math.sqrt(12 / demand.fan_in) * style.weight_scale
    else:
        drawn = drawn * style.data_scale
    if type.kind == "f":
        largest = float(ml_dtypes.finfo(type.numpy).max)
        drawn = np.clip(drawn, -largest, largest)
    return np.asarray(drawn).astype(type.numpy)


def _marks(demand: Demand) -> list[int]:
    """Values at and beside each threshold. The ends of a type only guard against overflow."""
    thresholds = sorted(
        (number for number in demand.thresholds if abs(number) < 2**30), key=abs, reverse=True
    )
    return list(dict.fromkeys(number + step for step in (1, 0, -1) for number in thresholds))


def _positions(extent: Extent) -> tuple[list[int], list[int]]:
    """Within the dim: each shard's first element, then each one's last. And then past both ends."""
    size, shard = extent
    starts = range(0, size, shard)[::-1]
    starts = starts[:: -(-len(starts) // _MOST_EDGES)]
    firsts, lasts = list(starts), [min(start + shard, size) - 1 for start in starts]
    # The two take turns, so that a few draws already meet both kinds of edge and different shards.
    mixed = [pair[place % 2] for place, pair in enumerate(zip(lasts, firsts))]
    return list(dict.fromkeys([*mixed, *firsts, *lasts, 0])), [size + shard, -1, -size - shard - 1, size]


def _sweep(demand: Demand) -> list[int]:
    """What a small index takes in turn."""
    found = []
    for extent in sorted(demand.extents):
        inside, outside = _positions(extent)
        shards = -(-extent.size // extent.shard)
        # Away from any edge, since an offset that is wrong there can still be clamped into place.
        middle = inside[0] - min(extent.shard, inside[0] % extent.shard + 1) // 2
        found += [middle, *inside[1:shards], *outside[:2], inside[0], *inside[shards:], *outside[2:]]
    return list(dict.fromkeys(found + _marks(demand)[:3]))


def _is_small(type: TensorType, demand: Demand) -> bool:
    return type.size < 2 * max(min(-(-size // shard), _MOST_EDGES) for size, shard in demand.extents) + 2


def _sweep_length(type: TensorType, demand: Demand) -> int:
    if not demand.extents or not type.size:
        return 1
    return -(-len(_sweep(demand)) // type.size) + 1 if _is_small(type, demand) else 2 * len(demand.extents)


def _indices(type: TensorType, demand: Demand, number: int, rng: np.random.Generator) -> np.ndarray:
    """The first draw stays within every dim that is indexed, since beyond one JAX may fill in NaN."""
    extents, count = sorted(demand.extents), type.size
    extent = extents[number // 2 % len(extents)]
    inside, outside = _positions(extent)
    if _is_small(type, demand):
        sweep = [own for own in _sweep(demand) if number or 0 <= own < extent.size]
        start = number * count if count == 1 else max(number - 1, 0) * count
        chosen = [sweep[(start + place) % len(sweep)] for place in range(count)]
    else:
        chosen = [*outside * (number % 2), *inside][: max(count * 3 // 4, len(inside))][:count]
        rest = rng.choice(extent.size, min(extent.size, count + len(chosen)), replace=False)
        fresh = rest[~np.isin(rest, chosen)]
        repeated = rng.integers(0, extent.size, count)
        if not demand.distinct:  # a scatter that adds must meet one index twice
            fresh = np.concatenate([chosen[-1:], fresh])
        chosen = np.concatenate([chosen, fresh, repeated])[:count].tolist()
    drawn = np.array(chosen)
    if demand.distinct or demand.ascending:  # JAX wraps a negative index, which may then break the promise
        drawn = np.where(drawn == -1, extent.size + 1, drawn)
    return (np.sort(drawn) if demand.ascending else rng.permutation(drawn)).reshape(type.shape)
