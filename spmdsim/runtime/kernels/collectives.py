"""Collectives: the only kernels in which data passes from one device to another."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from spmdsim.ir import Instruction
from spmdsim.ir.ops import reducers_of
from spmdsim.ir.traffic import received_bytes
from spmdsim.runtime.batching import Partials, takes_partials
from spmdsim.runtime.machine import Machine
from spmdsim.runtime.numerics import REDUCING_UFUNCS, agree, as_rank, fold, widen
from spmdsim.runtime.registry import Kernel, register_kernel
from spmdsim.runtime.sums import spread
from spmdsim.support.errors import ReplicaError

Array = np.ndarray


class _Exchange:
    """Lines up the members of each group along one new axis, right after the device dims."""

    def __init__(self, op: Instruction, machine: Machine) -> None:
        groups = op.attrs["groups"]
        self.op, self.machine, self.lead, self.size = op, machine, machine.lead, groups.size
        aligned = machine.aligned(groups)
        self.axes = aligned.axes if aligned else None
        # For groups that follow no axes of the grid: the members' positions, one row per group.
        self.positions = (
            np.argsort(machine.grid.device_ids(), axis=None)[groups.table()] if not aligned else None
        )

    def spread(self, x: Array) -> Array:
        """A view with an entry for every member, also where they hold the same."""
        sizes, axes = self.machine.grid.sizes, range(self.lead) if self.axes is None else self.axes
        return spread(x, {axis: sizes[axis] for axis in axes})

    def collect(self, x: Array) -> Array:
        x, shape = self.spread(x), x.shape[self.lead :]
        if self.axes is None:
            members = x.reshape(self.machine.grid.count, *shape)[self.positions]
            return members.reshape(len(members), *[1] * (self.lead - 1), self.size, *shape)
        outer = [1 if axis in self.axes else size for axis, size in enumerate(x.shape[: self.lead])]
        return np.moveaxis(x, self.axes, self._last()).reshape(*outer, self.size, *shape)

    def deliver(self, y: Array) -> Array:
        """The inverse of `collect`. An axis of size 1 goes to every member."""
        sizes, shape = self.machine.grid.sizes, y.shape[self.lead + 1 :]
        if self.axes is None:
            result = np.empty((self.machine.grid.count, *shape), y.dtype)
            result[self.positions] = y.reshape(len(y), y.shape[self.lead], *shape)
            return result.reshape(sizes + shape)
        if y.shape[self.lead] == 1:
            return y.squeeze(self.lead)
        outer = [size for axis, size in enumerate(y.shape[: self.lead]) if axis not in self.axes]
        return np.moveaxis(
            y.reshape(*outer, *(sizes[axis] for axis in self.axes), *shape), self._last(), self.axes
        )

    def kernel(self, transfer: Callable[..., Array]) -> Kernel:
        """Apply `transfer` to each operand in turn."""
        return self.joint_kernel(lambda *arrays: map(transfer, arrays))

    def joint_kernel(self, transfer: Callable[..., Iterable[Array]]) -> Kernel:
        price = received_bytes(self.op)

        def run(*arrays: Array | Partials) -> list[Array]:
            self.machine.run.received[self.op] += price  # type: ignore[assignment]
            return list(map(self.deliver, transfer(*arrays)))

        return run

    def by_subgroup(self, transfer: Callable[..., Array], *collected: Array) -> Array:
        """Apply `transfer` to the members of each listed group, or of the whole. The others get zeros."""
        if "subgroups" not in self.op.attrs:
            return transfer(*collected)
        result = np.zeros(collected[0].shape, collected[0].dtype)
        for group in map(list, self.op.attrs["subgroups"]):
            own = transfer(*(members.take(group, self.lead) for members in collected))
            np.moveaxis(result, self.lead, 0)[group] = np.moveaxis(own, self.lead, 0)
        return result

    def split(self, y: Array, dim: int) -> Array:
        """[devices, member, ...] to [devices, part of `dim`, member, ...]."""
        axis = self.lead + 1 + dim
        parts = y.reshape(*y.shape[:axis], self.size, y.shape[axis] // self.size, *y.shape[axis + 1 :])
        return np.moveaxis(parts, axis, self.lead)

    def join(self, y: Array, dim: int) -> Array:
        """[devices, receiver, sender, ...] to [devices, receiver, ...], the senders joined along `dim`."""
        axis = self.lead + 1 + dim
        y = np.moveaxis(y, self.lead + 1, axis)
        return y.reshape(*y.shape[:axis], y.shape[axis] * y.shape[axis + 1], *y.shape[axis + 2 :])

    def reducer(self) -> Callable[[Array], Array]:
        """From a value to its combination, with a member axis of size 1."""
        region, lead = self.op.regions[0], self.lead
        names = reducers_of(region)
        if not names:
            combine = self.machine.elementwise(region)
            return lambda x: np.expand_dims(fold(combine, [self.collect(x)], lead)[0], lead)
        ufunc = REDUCING_UFUNCS[names[0]]

        def combined(members: Array, axes: int | tuple[int, ...]) -> Array:
            return ufunc.reduce(members, axes, members.dtype, keepdims=True)

        def reduce(x: Array) -> Array:
            if self.axes is None:
                return combined(self.collect(widen(x)), lead).astype(x.dtype)
            if not isinstance(x, Partials):
                total = combined(self.spread(widen(x)), self.axes)
                return np.expand_dims(total.astype(x.dtype, copy=False), lead)
            batches = x.batches(self.machine.grid, self.axes)
            total = combined(widen(next(batches)), self.axes)
            for batch in map(widen, batches):
                is_one_member = batch.shape == total.shape
                ufunc(total, batch if is_one_member else combined(batch, self.axes), out=total)
            return np.expand_dims(total.astype(x.type.numpy, copy=False), lead)

        return reduce

    def _last(self) -> Sequence[int]:
        return range(self.lead - len(self.axes or ()), self.lead)


@register_kernel("all_reduce")
@takes_partials
def all_reduce(op: Instruction, machine: Machine) -> Kernel:
    exchange = _Exchange(op, machine)
    if "subgroups" in op.attrs:
        combine, lead = machine.elementwise(op.regions[0]), machine.lead

        def total(members: Array) -> Array:
            return np.expand_dims(fold(combine, [members], lead)[0], lead)

        return exchange.kernel(lambda x: exchange.by_subgroup(total, exchange.collect(x)))
    return exchange.kernel(exchange.reducer())


@register_kernel("reduce_scatter")
@takes_partials
def reduce_scatter(op: Instruction, machine: Machine) -> Kernel:
    exchange = _Exchange(op, machine)
    reduce, dim = exchange.reducer(), op.attrs["scatter_dimension"]
    return exchange.kernel(lambda x: exchange.split(reduce(x), dim).squeeze(machine.lead + 1))


@register_kernel("all_gather")
def all_gather(op: Instruction, machine: Machine) -> Kernel:
    exchange, dim = _Exchange(op, machine), op.attrs["all_gather_dim"]
    return exchange.kernel(lambda x: exchange.join(np.expand_dims(exchange.collect(x), machine.lead), dim))


@register_kernel("all_to_all")
def all_to_all(op: Instruction, machine: Machine) -> Kernel:
    exchange, split, join = _Exchange(op, machine), op.attrs["split_dimension"], op.attrs["concat_dimension"]
    return exchange.kernel(lambda x: exchange.join(exchange.split(exchange.collect(x), split), join))


@register_kernel("collective_broadcast", "collective_reduce")
def rooted(op: Instruction, machine: Machine) -> Kernel:
    """An extra operand names a root for each of the others. A device in no group gets zeros."""
    exchange, lead, count = _Exchange(op, machine), machine.lead, len(op.results)
    combine = machine.elementwise(op.regions[0]) if op.regions else None

    def in_group(members: Array, roots: Array) -> Array:
        size, rank = members.shape[lead], members.ndim - lead - 1
        root = as_rank(roots.take([0], lead).clip(0, size - 1), rank)
        if combine is None:
            return np.take_along_axis(members, root, lead)
        total = np.expand_dims(fold(combine, [members], lead)[0], lead)
        return np.where(as_rank(np.arange(size), rank) == root, total, np.zeros((), total.dtype))

    def transfer(*arrays: Array) -> Iterator[Array]:
        is_dynamic = len(arrays) > count
        roots = (
            exchange.collect(arrays[-1]) if is_dynamic else np.zeros((*[1] * lead, exchange.size, count), int)
        )
        for index, x in enumerate(arrays[:count]):
            yield exchange.by_subgroup(in_group, exchange.collect(x), roots[..., index])

    return exchange.joint_kernel(transfer)


@register_kernel("ragged_all_to_all")
def ragged_all_to_all(op: Instruction, machine: Machine) -> Kernel:
    """XLA leaves slices that overlap or overrun undefined. Here the later one wins, and reads are clamped."""
    exchange, lead, row_rank = _Exchange(op, machine), machine.lead, op.result.type.rank - 1
    rows, last = np.arange(op.result.shape[0]), op.operands[0].shape[0] - 1

    def transfer(*arrays: Array) -> Iterator[Array]:
        operand, result, *slices = map(exchange.collect, arrays[:5])
        # Each becomes [devices, sender, receiver, slice].
        slices = [own.reshape(*own.shape[:-1], exchange.size, -1).astype(np.int64) for own in slices]
        for sender, index in np.ndindex(exchange.size if last >= 0 else 0, slices[0].shape[-1]):
            source, size, target = (own[..., sender, :, index, None] for own in slices)
            read = as_rank((rows - target + source).clip(0, last), row_rank)
            arriving = np.take_along_axis(operand.take([sender], lead), read, lead + 1)
            result = np.where(as_rank((target <= rows) & (rows < target + size), row_rank), arriving, result)
        yield result

    return exchange.joint_kernel(transfer)


@register_kernel("collective_permute")
def collective_permute(op: Instruction, machine: Machine) -> Kernel:
    exchange, devices = _Exchange(op, machine), (slice(None),) * machine.lead
    senders, receivers = np.array(op.attrs["pairs"], int).reshape(-1, 2).T

    def transfer(x: Array) -> Array:
        members = exchange.collect(x)
        result = np.zeros(members.shape, members.dtype)
        result[(*devices, receivers)] = members[(*devices, senders)]
        return result

    return exchange.kernel(transfer)


@register_kernel("expect_replicated")
def expect_replicated(op: Instruction, machine: Machine) -> Kernel:
    exchange = _Exchange(op, machine)

    def run(x: Array) -> list[Array]:
        if machine.run.active is None and any(
            x.shape[axis] > 1 for axis in exchange.axes or range(machine.lead)
        ):
            members = exchange.collect(x)
            if not agree(members.take([0], machine.lead), members).all():
                name, along = op.name, ", ".join(map(repr, op.attrs["along"]))
                raise ReplicaError(
                    f"the shard_map output {name} is declared replicated along {along}, but differs",
                    "Reduce it with psum or pmean, or name the axis in its out_specs.",
                )
        return []

    return run
