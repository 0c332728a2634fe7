"""The order in which a compiler runs kernels. As XLA does, try two, and see which needs less memory."""

import heapq
import math
from collections.abc import Iterable
from functools import partial
from itertools import count
from typing import NamedTuple

from spmdsim.analysis.costs.fusion.kernels import Fusion, Kernel, Kind
from spmdsim.ir import Instruction, Region, Value

_GREEDY_HANDICAP = 1.5
"""Hiding latency undoes much of what the greedy order saves, so it counts only where it saves a third."""
_SCALAR_BYTES, _SMALL_SHARE = 8, 1 / 256


class Schedule(NamedTuple):
    kernels: dict[Region, list[Kernel]]
    slack_bytes: int
    """How much more another order would need that a GPU's compiler may well end up with."""


def schedule(fusion: Fusion, platform: str | None = None) -> Schedule:
    orders, peaks, slack = {}, dict[Region, int](), 0
    for region, kernels in fusion.kernels.items():
        graph = _Dependencies(region, fusion, peaks)
        deep, greedy = graph.with_small_early(graph.depth_first()), graph.with_small_early(graph.greedy())
        deep_peak, greedy_peak = graph.peak(deep), graph.peak(greedy)
        # Round its loops, a TPU's compiler keeps to whichever needs less.
        is_outer = platform == "tpu" and any(kernel.root.op == "while" for kernel in kernels)
        is_greedy = (1 if is_outer else _GREEDY_HANDICAP) * greedy_peak < deep_peak
        peaks[region] = greedy_peak if is_greedy else deep_peak
        orders[region] = [kernels[index] for index in (greedy if is_greedy else deep)]
        if platform != "tpu":
            orders[region] = _with_gradients_sent_last(orders[region])
            slack = max(slack, max(deep_peak, graph.peak(range(len(kernels)))) - peaks[region])
    return Schedule(orders, slack)


def _with_gradients_sent_last(order: list[Kernel]) -> list[Kernel]:
    """A GPU's compiler combines the reduce-scatters that no matmul waits for, and starts them at the end."""
    awaited, spare = set[Value](), set[Kernel]()
    for kernel in reversed(order):
        if (
            kernel.kind is Kind.MATRIX
            or kernel.root.traits.control_flow
            or not awaited.isdisjoint(kernel.outputs)
        ):
            awaited.update(kernel.reads)
        else:
            spare.add(kernel)
    delayed, early, late = set[Value](), [], []
    for kernel in order:
        if (kernel in spare and kernel.root.op == "reduce_scatter") or not delayed.isdisjoint(kernel.reads):
            delayed.update(kernel.outputs)
            late.append(kernel)
        else:
            early.append(kernel)
    return early + late


class _Dependencies:
    """Kernels go by their index, as do the values that the region itself allocates."""

    def __init__(self, region: Region, fusion: Fusion, peaks: dict[Region, int]) -> None:
        kernels = fusion.kernels[region]
        self._before: list[list[int]] = []
        self._after: list[list[int]] = [[] for _ in kernels]
        self._inside = [_most_inside(own.root, peaks) if own.root.regions else 0 for own in kernels]
        self._defined = [0] * len(kernels)
        self._reads: list[list[int]] = []
        self._sizes: list[int] = []
        self._readers: list[list[int]] = []
        makers = {value: index for index, kernel in enumerate(kernels) for value in kernel.outputs}
        allocated: dict[Value, int] = {}
        for index, kernel in enumerate(kernels):
            earlier, reads = dict[int, None](), dict[int, None]()
            for value in kernel.reads:
                if (maker := makers.get(value)) is not None and maker not in earlier:
                    earlier[maker] = None
                    self._after[maker].append(index)
                if (number := allocated.get(value)) is not None and number not in reads:
                    reads[number] = None
                    self._readers[number].append(index)
            self._before.append([*earlier])
            self._reads.append([*reads])
            if kernel.kind is Kind.BARRIER:
                passed = zip(kernel.root.results, map(fusion.stored, kernel.root.operands))
                allocated.update({result: allocated[own] for result, own in passed if own in allocated})
                continue
            for value in kernel.outputs:
                if value not in fusion.on_host:
                    allocated[value] = len(self._sizes)
                    self._sizes.append(size := value.type.nbytes)
                    self._readers.append([])
                    self._defined[index] += size
        self._read_bytes = [sum(map(self._sizes.__getitem__, values)) for values in self._reads]
        returned = list(map(fusion.stored, region.outputs))
        self._roots = [makers[value] for value in returned if value in makers]
        for value in returned:
            if value in allocated:
                self._readers[allocated[value]].append(-1)

    def greedy(self) -> list[int]:
        """XLA's list scheduler: next is whatever frees most, then what has most users, then the newest."""
        unread = list(map(len, self._readers))
        waiting = list(map(len, self._before))
        ready: list[tuple[float, int, int, int]] = []
        order: dict[int, None] = {}
        tickets = count()

        def offer(index: int) -> None:
            freed = sum([self._sizes[value] for value in self._reads[index] if unread[value] == 1])
            growth = self._defined[index] - freed if self._defined[index] > _SCALAR_BYTES else -math.inf
            heapq.heappush(ready, (growth, -len(self._after[index]), -next(tickets), index))

        for index in range(len(waiting)):
            if not waiting[index]:
                offer(index)
        while ready:
            if (index := heapq.heappop(ready)[-1]) in order:
                continue
            order[index] = None
            for value in self._reads[index]:
                unread[value] -= 1
                for reader in self._readers[value] if unread[value] == 1 else ():
                    if reader >= 0 and not waiting[reader] and reader not in order:
                        offer(reader)
            for later in self._after[index]:
                waiting[later] -= 1
                if not waiting[later]:
                    offer(later)
        return list(order)

    def depth_first(self) -> list[int]:
        """From the results back, first through the operand with most sharing behind it, then most bytes."""
        weights: list[tuple[int, int, int]] = []
        total, most_users = 0, len(self._before)
        for index, (earlier, later, size) in enumerate(zip(self._before, self._after, self._defined)):
            total += size
            users = len(later) - 1 if later else 0
            for maker in earlier:
                users += weights[maker][0]
                size += weights[maker][1]
            weights.append((min(users, most_users), min(size, total), -index))

        heaviest_last = partial(sorted, key=weights.__getitem__)
        stack = [index for index, later in enumerate(self._after) if not later] + heaviest_last(self._roots)
        order: dict[int, None] = {}
        entered = set()
        while stack:
            if (index := stack[-1]) in entered:
                order[stack.pop()] = None
            else:
                entered.add(index)
                stack += heaviest_last([maker for maker in self._before[index] if maker not in entered])
        return list(order)

    def with_small_early(self, order: list[int]) -> list[int]:
        """A reduction runs as soon as it can, since XLA fuses it with the others that read its operand."""
        small = _SMALL_SHARE * max(self._defined, default=0)
        sizes = zip(self._defined, self._read_bytes)
        is_small = [defined <= small and defined <= read for defined, read in sizes]
        waiting = list(map(len, self._before))
        done: dict[int, None] = {}
        for first in order:
            stack = [] if first in done else [first]
            while stack:
                done[index := stack.pop()] = None
                for later in self._after[index]:
                    waiting[later] -= 1
                    if not waiting[later] and is_small[later]:
                        stack.append(later)
        return list(done)

    def peak(self, order: Iterable[int]) -> int:
        unread, sizes = list(map(len, self._readers)), self._sizes
        held = most = 0
        for index in order:
            held += self._defined[index]
            if held + self._inside[index] > most:
                most = held + self._inside[index]
            for value in self._reads[index]:
                unread[value] -= 1
                if not unread[value]:
                    held -= sizes[value]
        return most


def _most_inside(op: Instruction, peaks: dict[Region, int]) -> int:
    return max([peaks.get(inner, 0) for inner in op.regions])
