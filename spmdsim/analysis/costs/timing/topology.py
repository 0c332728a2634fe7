"""Where a mesh's axes lie on the hardware, as `jax.make_mesh` and `create_hybrid_device_mesh` put them."""

import math
from collections.abc import Iterable, Sequence
from itertools import combinations, product
from typing import TYPE_CHECKING, NamedTuple

from spmdsim.sharding.grid import Digit, prime_factors

if TYPE_CHECKING:  # it brings pydantic
    from spmdsim.analysis.costs.hardware import Hardware

NETWORK = -1
"""The `side` of what lies between slices or nodes."""


class Stretch(NamedTuple):
    """`size` devices that lie `stride` apart along one side of the torus."""

    side: int
    stride: int
    size: int


class Topology:
    """It takes no time for each device."""

    def __init__(self, hardware: "Hardware", mesh_shape: Sequence[int]) -> None:
        devices = math.prod(mesh_shape)
        most = min(devices, hardware.domain_devices or devices)
        if hardware.sides:
            most = min(most, math.prod(hardware.sides) * hardware.devices_per_chip)
        self.domain = next(size for size in range(most, 0, -1) if devices % size == 0)
        """The devices of one slice or node. All are equally large."""
        self.domains = devices // self.domain
        self.sides = _sides(hardware, self.domain)
        """A switch is one side. The devices of one chip are a last side of their own."""
        axis, is_whole = hardware.wrap_axis, self.domain % hardware.wrap_devices == 0
        self._rings = [bool(axis and is_whole and size % axis == 0) for size in self.sides]
        self._rings[hardware.torus_dims :] = [False] * (len(self.sides) - hardware.torus_dims)
        self._places = _place(mesh_shape, self.sides)

    def stretches(self, digits: Iterable[Digit]) -> list[Stretch]:
        """Where the devices that differ in these digits lie: one stretch for each side, innermost first."""
        found: dict[int, Stretch] = {}
        for (stride, size), (position, place) in product(digits, self._places):
            low, high = max(stride, position), min(stride * size, position * place.size)
            if high > low:
                part = Stretch(place.side, place.stride * low // position, -(-high // low))
                known = found.get(place.side, part._replace(size=1))
                found[place.side] = Stretch(part.side, min(part.stride, known.stride), part.size * known.size)
        return list(found.values())

    def is_ring(self, stretch: Stretch) -> bool:
        return self._rings[stretch.side] and stretch.stride * stretch.size >= self.sides[stretch.side]


def _sides(hardware: "Hardware", devices: int) -> list[int]:
    """Unless a topology is given, a slice is as near to a square or a cube as it can be."""
    if not hardware.torus_dims:
        return [devices]
    per_chip = math.gcd(devices, hardware.devices_per_chip)
    chips, given = devices // per_chip, hardware.sides
    if given and math.prod(given) == chips:
        sides = list(given)
    else:
        block = hardware.wrap_axis or 1
        sides = [block if chips % block**hardware.torus_dims == 0 else 1] * hardware.torus_dims
        for prime in reversed(prime_factors(chips // math.prod(sides))):
            sides = sorted([sides[0] * prime, *sides[1:]])
    return sides + [per_chip] * (per_chip > 1)


def _place(mesh_shape: Sequence[int], sides: list[int]) -> list[tuple[int, Stretch]]:
    """Each part of each axis, innermost first, with its stride in the mesh. Outer axes span the network."""
    inner, room = [], math.prod(sides)
    for size in reversed(mesh_shape):
        inner.append(math.gcd(size, room))
        room //= inner[-1]
    shares = _round_a_tray(inner, sides) or _on_whole_sides(inner, sides) or _splitting_sides(inner, sides)
    places, position, strides = [], 1, [1] * len(sides)
    for size, share in zip(reversed(mesh_shape), shares):
        for side in reversed(range(len(sides))):
            places.append((position, Stretch(side, strides[side], share[side])))
            position, strides[side] = position * share[side], strides[side] * share[side]
        places.append((position, Stretch(NETWORK, 1, size // math.prod(share))))
        position *= size // math.prod(share)
    return places


Shares = list[tuple[int, ...]]
"""For each axis, from the last to the first, how much of each side it takes."""


def _round_a_tray(axes: list[int], sides: list[int]) -> Shares | None:
    """JAX orders the chips of a 2x4 slice so that four neighbours in the mesh are a square."""
    if sides != [2, 4]:
        return None
    shares: Shares = []
    for size in axes:
        across = math.gcd(size, 2 // math.prod(share[0] for share in shares))
        shares.append((across, size // across))
    return shares


def _on_whole_sides(axes: list[int], sides: list[int]) -> Shares | None:
    """The last axis chooses first, and takes as many sides as it can."""
    free, shares = range(len(sides)), []
    unused = set(free)
    for size in axes:
        choices = (
            some for count in range(len(sides), -1, -1) for some in combinations(sorted(unused), count)
        )
        taken = next((some for some in choices if math.prod(sides[side] for side in some) == size), None)
        if taken is None:
            return None
        unused -= set(taken)
        shares.append(tuple(sides[side] if side in taken else 1 for side in free))
    return shares


def _splitting_sides(axes: list[int], sides: list[int]) -> Shares:
    """As with `allow_split_physical_axes`."""
    left, shares = sides, []

    def preference(share: tuple[int, ...]) -> tuple[object, ...]:
        whole = [part for part, side in zip(share, sides) if part == side > 1]
        shared = [part for part, rest, side in zip(share, left, sides) if rest < side]
        return math.prod(whole), len(whole), math.prod(shared), share

    for size in axes:
        parts = ([part for part in range(1, math.gcd(size, rest) + 1) if rest % part == 0] for rest in left)
        shares.append(max((share for share in product(*parts) if math.prod(share) == size), key=preference))
        left = [rest // part for rest, part in zip(left, shares[-1])]
    return shares
