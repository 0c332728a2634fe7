"""How long a collective takes, and which links it keeps busy."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from spmdsim.analysis.costs.timing.topology import NETWORK, Stretch, Topology
from spmdsim.analysis.costs.traffic import SUMS, axes_along
from spmdsim.ir import Attrs, Instruction
from spmdsim.ir.pairs import distances
from spmdsim.ir.traffic import group_size, payload_bytes
from spmdsim.sharding import Mesh
from spmdsim.sharding.grid import Digit, cuts_of, is_chain

if TYPE_CHECKING:  # it brings pydantic
    from spmdsim.analysis.costs.hardware import Hardware

_POINT_TO_POINT = ("collective_permute", "collective_broadcast", "collective_reduce", "recv")
_LINKS_WITHIN_A_CHIP = 6
"""Between the two devices of a TPU7x, by Google Cloud's documentation."""


class Transfer(NamedTuple):
    seconds: float
    links: frozenset[tuple[int, bool]]
    """Sides of the torus, each with a direction. Transfers that share one take turns."""
    drag: float
    """The share of its speed that compute loses meanwhile. Waiting for the network costs it nothing."""


class Interconnect:
    """Prices collectives on one mesh. `seconds` takes a few microseconds, and needs no program."""

    def __init__(self, hardware: "Hardware", mesh: Mesh, unnamed: Iterable[Instruction] = ()) -> None:
        """A compiled module has lost its mesh. The groups of its collectives, `unnamed`, show the axes."""
        self._hardware, self._mesh = hardware, mesh
        self._digits, self._transfer = cache(self._find_digits), cache(self._price)
        shape = list(mesh.sizes.values())
        cuts = cuts_of(digit for op in unnamed for digit in self._digits(op.attrs)) | {1, mesh.count}
        if len(shape) == 1 and is_chain(cuts):
            chain = sorted(cuts, reverse=True)
            shape = [outer // inner for outer, inner in pairwise(chain)]
        self.topology = Topology(hardware, shape)
        self._stretches = cache(self.topology.stretches)

    def transfer(self, op: Instruction) -> Transfer:
        return self._transfer(op.op, op.attrs, payload_bytes(op))

    def seconds(self, op: str, held: float, digits: Sequence[Digit]) -> float:
        """`held` is what one device holds beforehand, and `digits` are of `mesh.digits(axes)`."""
        return self._seconds(op, held, digits)[0]

    def _seconds(self, op: str, held: float, digits: Sequence[Digit]) -> tuple[float, float]:
        """In all, and the part of it that is not spent on the network alone."""
        hardware, stretches = self._hardware, self._stretches(tuple(digits))
        near = [stretch for stretch in stretches if stretch.side != NETWORK]
        domains = math.prod(stretch.size for stretch in stretches if stretch.side == NETWORK)
        count = math.prod(size for _, size in digits)
        if count == 1:
            return 0, 0
        if op == "ragged_all_to_all":  # as the even exchange in which a device receives as much
            op, held = "all_to_all", held * count / (count - 1)
        whole = held * count if op == "all_gather" else held
        if op in _POINT_TO_POINT and domains > 1:
            near = []
        within = self._on_torus if hardware.torus_dims else self._on_switch
        hops, wire = within(op, whole, near) if near else (0, 0)
        latency = hardware.launch_latency + hops * hardware.link_latency
        local = latency + wire
        if domains > 1:
            hops, across = self._on_network(op, whole, count // domains, domains)
            latency += hops * hardware.network_latency
            # NCCL streams through both at once. Between TPU slices, the parts run one after the other.
            wire = wire + across if hardware.torus_dims else max(wire, across)
        # A short message goes by a protocol with half the bandwidth, and a long one has more to set up.
        setups = 2 if op == "all_to_all" else _phases(op)  # sends and receives are set up apart
        setup = min(wire, setups * hardware.bulk_latency)
        return latency + wire + setup, local + setup

    def _on_torus(self, op: str, whole: float, near: list[Stretch]) -> tuple[float, float]:
        """The hops, and the seconds on the wire. Groups that interleave along a side share its links."""
        hardware = self._hardware
        rate = hardware.link_bandwidth * hardware.link_efficiency
        between_chips = [stretch for stretch in near if stretch.side < hardware.torus_dims]
        if not between_chips:
            return 1, _phases(op) * whole / (1 if op in _POINT_TO_POINT else 2) / _LINKS_WITHIN_A_CHIP / rate
        shared_rate = rate / hardware.devices_per_chip
        if op in _POINT_TO_POINT:
            stride = between_chips[0].stride
            return stride, whole * stride / shared_rate
        ways = {stretch: 1 + self.topology.is_ring(stretch) for stretch in between_chips}
        hops = sum(stride * (size // 2 if way == 2 else size - 1) for (_, stride, size), way in ways.items())
        if op == "all_to_all":  # the links across the middle of the worst side bound it
            share = max(stride * size / (4 * way) for (_, stride, size), way in ways.items())
            return hops, whole * share / shared_rate
        # Every side carries a part at once. A chip receives only once what both its devices need.
        links = sum(way / stretch.stride for stretch, way in ways.items())
        sent = whole * (1 - 1 / math.prod(stretch.size for stretch in ways))
        return _phases(op) * hops, _phases(op) * sent / links / (shared_rate if near == [*ways] else rate)

    def _on_switch(self, op: str, whole: float, near: list[Stretch]) -> tuple[float, float]:
        hardware, count = self._hardware, near[0].size
        rate = hardware.link_bandwidth * hardware.link_efficiency
        if op in _POINT_TO_POINT:
            return 1, whole / rate
        own = hardware.own_copy_cost * (op != "reduce_scatter") + hardware.own_sum_cost * (op in SUMS)
        hops, wire = _phases(op) * (count - 1), whole * (_phases(op) * (count - 1) + own) / count / rate
        direct = min(hops, 2 + 4 * math.log2(count))  # what does not go round a ring takes a few rounds
        if op == "all_reduce" and (efficiency := hardware.switch_sum_efficiency):
            # A device sends all that it has, and then the share that the switch added up for it.
            return direct, min(wire, whole * (1 + 1 / count) / (hardware.link_bandwidth * efficiency))
        return direct if op == "all_to_all" else hops, wire

    def _on_network(self, op: str, whole: float, neighbours: int, domains: int) -> tuple[float, float]:
        hardware = self._hardware
        rate = (hardware.network_bandwidth or hardware.link_bandwidth) * hardware.link_efficiency
        if op in _POINT_TO_POINT:
            return 1, whole / rate
        if op == "all_to_all":
            return 1, whole * (1 - 1 / domains) / rate
        # Domains form a tree, and each of a domain's devices carries a part.
        depth = math.ceil(math.log2(domains))
        return _phases(op) * depth, _phases(op) * whole / neighbours * (1 - 1 / domains) / rate

    def _find_digits(self, attrs: Attrs) -> list[Digit]:
        """Groups that follow no axes are taken for neighbours."""
        axes = axes_along(attrs, self._mesh)
        digits = [Digit(1, group_size(attrs))] if axes is None else self._mesh.digits(axes)
        if (step := _usual_step(attrs)) and len(digits) == 1 and digits[0].size % abs(step) == 0:
            return [Digit(digits[0].stride * abs(step), digits[0].size // abs(step))]
        return digits

    def _price(self, op: str, attrs: Attrs, held: int) -> Transfer:
        digits = self._digits(attrs)
        sides = [stretch.side for stretch in self._stretches(tuple(digits))]
        directions: Sequence[bool] = (False, True)
        if op in _POINT_TO_POINT and self._hardware.torus_dims and NETWORK not in sides:
            sides, directions = sides[:1], [_usual_step(attrs) > 0]
        links = frozenset((side, direction) for side in sides for direction in directions)
        seconds, local = self._seconds(op, held, digits)
        return Transfer(seconds, links, self._hardware.overlap_cost * local / seconds if seconds else 0)


def _phases(op: str) -> int:
    """An all-reduce is a reduce-scatter and an all-gather."""
    return 2 if op == "all_reduce" else 1


def _usual_step(attrs: Attrs) -> int:
    """How far most of a permute's pairs reach within their group, or 0."""
    steps = distances(attrs.get("pairs") or ())
    return steps.most_common(1)[0][0] if steps else 0
