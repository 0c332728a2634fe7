"""Named meshes, and their axes and sub-axes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from spmdsim.sharding.grid import Digit, Grid, Groups, Order, cuts_of, is_chain, reorder_digits
from spmdsim.support.errors import InputError, suggest


class Axis(NamedTuple):
    """The part of a mesh axis that spans `pre` to `pre * size`; Shardy writes `"x":(pre)size`."""

    name: str
    pre: int
    size: int

    @property
    def end(self) -> int:
        return self.pre * self.size

    def overlaps(self, other: "Axis") -> bool:
        return self.name == other.name and self.pre < other.end and other.pre < self.end

    def coexists(self, other: "Axis") -> bool:
        """Whether one way of splitting the axis yields both."""
        return self.name != other.name or is_chain({self.pre, self.end, other.pre, other.end})

    def starts(self, other: "Axis") -> bool:
        """Whether this is `other`, or its major part."""
        return self.name == other.name and self.pre == other.pre and other.size % self.size == 0

    def before(self, other: "Axis") -> "Axis | None":
        """The major part of this axis that stays free when `other` is taken."""
        if not self.coexists(other):
            return None
        if not self.overlaps(other):
            return self
        return Axis(self.name, self.pre, other.pre // self.pre) if self.pre < other.pre else None


Axes = tuple[Axis, ...]


def axes_size(axes: Iterable[Axis]) -> int:
    return math.prod([axis.size for axis in axes])


def merge_axes(axes: Iterable[Axis]) -> Axes:
    """Join adjacent sub-axes: `x:(1)2, x:(2)2` is `x:(1)4`."""
    merged: list[Axis] = []
    for axis in axes:
        if merged and merged[-1].name == axis.name and merged[-1].end == axis.pre:
            merged[-1] = merged[-1]._replace(size=merged[-1].size * axis.size)
        else:
            merged.append(axis)
    return tuple(merged)


@dataclass(frozen=True)
class Mesh:
    """With no axes, a mesh is either one device (`device_ids` names it) or a placeholder for any mesh."""

    shape: tuple[tuple[str, int], ...] = ()
    device_ids: Order = None

    @staticmethod
    def of(sizes: Mapping[str, int]) -> "Mesh":
        return Mesh(tuple(sizes.items())).validated()

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.shape, self.device_ids or ()))

    @cached_property
    def sizes(self) -> dict[str, int]:
        return dict(self.shape)

    @cached_property
    def count(self) -> int:
        return math.prod(self.sizes.values())

    @cached_property
    def axes(self) -> Axes:
        return tuple(Axis(name, 1, size) for name, size in self.shape)

    @property
    def device(self) -> int | None:
        """The one device of a maximal mesh."""
        return self.device_ids[0] if self.device_ids and not self.shape else None

    @property
    def is_placeholder(self) -> bool:
        return not self.shape and not self.device_ids

    def __str__(self) -> str:
        if self.device is not None:
            return f"device {self.device}"
        return ", ".join(f"{name}={size}" for name, size in self.shape)

    def axis(self, name: str) -> Axis:
        if name not in self.sizes:
            raise InputError(f"the mesh ({self}) has no axis {name!r}", suggest(name, self.sizes))
        return Axis(name, 1, self.sizes[name])

    def label(self, axis: Axis, quote: str = "") -> str:
        name = f"{quote}{axis.name}{quote}"
        return name if axis.size == self.sizes.get(axis.name) else f"{name}:({axis.pre}){axis.size}"

    def in_order(self, axes: Iterable[Axis]) -> Axes:
        """Axes whose order has no meaning, in their canonical order."""
        names = list(self.sizes)
        return merge_axes(sorted(axes, key=lambda axis: (names.index(axis.name), axis.pre)))

    def digits(self, axes: Iterable[Axis]) -> list[Digit]:
        return [Digit(self._span(axis.name) // axis.end, axis.size) for axis in axes if axis.size > 1]

    def axes_for(self, digits: Sequence[Digit], order: Order) -> Axes | None:
        """The axes and sub-axes that read like `digits` of `order`, or None if this mesh has none."""
        own = reorder_digits(digits, order, self.device_ids, self.count)
        if own is None:
            return None
        axes = []
        for stride, size in own:
            for name, full in self.shape:
                span = self._span(name)
                high, low = min(span, stride * size), max(span // full, stride)
                if high > low:
                    if not is_chain({span, span // full, stride, stride * size}):
                        return None
                    axes.append(Axis(name, span // high, high // low))
        return tuple(axes)

    def groups_along(self, axes: Iterable[Axis]) -> Groups:
        digits = self.digits(axes)
        grid = Grid.from_cuts(cuts_of(digits), self.count, self.device_ids)
        return Groups(grid, grid.axes_for(digits, self.device_ids) or ())

    def axes_of(self, groups: Groups) -> Axes | None:
        """The inverse of `groups_along`, or None if the groups follow no axes of this mesh."""
        return self.axes_for(groups.grid.digits(groups.axes), groups.grid.order)

    def validated(self) -> "Mesh":
        if len(self.sizes) != len(self.shape):
            raise InputError(f"the mesh ({self}) repeats an axis name", "Give each axis its own name.")
        if any(size < 1 for _, size in self.shape):
            raise InputError(f"the mesh ({self}) has an axis with no devices", "Make each size at least 1.")
        require_countable(self.count)
        ids = self.device_ids
        if ids and self.shape and (len(ids) != self.count or sorted(ids) != list(range(len(ids)))):
            raise InputError(
                f"the device list {_device_list_fault(ids, self.count)}",
                f"List each of the devices 0 to {self.count - 1} exactly once.",
            )
        return self

    def require_within(self, devices: int) -> None:
        """Refuse a mesh that a program on this many devices cannot use."""
        if self.device is not None and self.device >= devices:
            raise InputError(
                f"a value is placed on device {self.device}, but the program has {devices} devices",
                "Devices count from 0. Correct the sharding, or pass --devices.",
            )
        if self.count not in (1, devices):
            raise InputError(
                f"a sharding covers {self.count} devices, but the program has {devices}",
                "Every sharding must cover all devices. Correct it, num_partitions or --devices.",
            )

    def _span(self, name: str) -> int:
        """How many consecutive positions one sweep of the axis covers."""
        return math.prod(size for _, size in self.shape[list(self.sizes).index(name) :])


def require_countable(devices: int) -> None:
    if devices >= 2**63:
        raise InputError("the sizes multiply to more devices than 64 bits can count", "Correct the sizes.")


def _device_list_fault(ids: Sequence[int], count: int) -> str:
    if len(ids) != count:
        return f"has {len(ids)} entries for {count} devices"
    seen: set[int] = set()
    for device in ids:
        if device in seen:
            return f"repeats device {device}"
        seen.add(device)
    return f"names device {max(ids)}, but has only {count} entries"
