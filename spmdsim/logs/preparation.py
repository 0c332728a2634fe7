"""Get the logs of a propagated program ready for the partitioner."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from spmdsim.ir import Instruction, Module, Region, Value
from spmdsim.ir.ops import is_observer
from spmdsim.logs.config import config_text, difference_from_xla, read_config, shared_default_id
from spmdsim.logs.records import hlo_sharding, set_original_sharding
from spmdsim.propagation import Direction, TracedPropagation
from spmdsim.propagation.step import step
from spmdsim.sharding import Sharding
from spmdsim.support.errors import InputError


class _Site(NamedTuple):
    call: Instruction
    region: Region
    manual_axes: tuple[str, ...]
    callee: str


def prepare_logs(propagation: TracedPropagation) -> None:
    """Give each call a unique id, and the `manual_axes` and `original_shardings` that its records need."""
    module = propagation.module
    sites = list(_sites(module.main, (), ""))
    configs = [read_config(site.call) for site in sites]
    _require_unique_ids(list(_sites(propagation.revision.base.main, (), "")))
    _shard_what_only_logs_use(propagation, [value for site in sites for value in site.call.operands])
    calls = [site.call for site in sites]
    module.notes += dict.fromkeys(filter(None, [*map(difference_from_xla, calls), shared_default_id(calls)]))
    taken = {config.callback_id for config in configs}
    fresh = (number for number in count() if number not in taken)
    for site, config in zip(sites, configs):
        config = config._replace(callback_id=next(fresh)) if config.callback_id is None else config
        # The network still has each sharding as it was before export evened it out.
        resolved = (propagation.network.slots[value] for value in site.call.operands)
        shardings = [
            slot.sharding or Sharding.whole(module.mesh, slot.values[0].type.rank) for slot in resolved
        ]
        site.call.attrs = site.call.attrs.updated(
            backend_config=config_text(config),
            manual_axes=site.manual_axes,
            original_shardings=tuple(hlo_sharding(own, module.mesh, site.manual_axes) for own in shardings),
        )


def annotate_logged_values(module: Module) -> None:
    """Show `original_sharding` in a prepared global program, as XLA's own does before it is partitioned."""
    for call in filter(is_observer, module.main.walk()):
        for value, text in zip(call.operands, call.attrs["original_shardings"]):
            set_original_sharding(value, text)


def _shard_what_only_logs_use(propagation: TracedPropagation, logged: list[Value]) -> None:
    """Propagation took these ops for dead. They follow their operands, and have no say in anything else."""
    network, needed = propagation.network, set(logged)
    nodes = []
    for node in reversed(network.nodes) if logged else ():
        if node.erased and node.op and not needed.isdisjoint(node.op.results):
            needed.update(node.inputs)
            nodes.append(node)
    for node in reversed(nodes):
        if rule := node.rule:
            outcome = step(
                rule, [Direction.FORWARD] * len(rule.sizes), [slot.sharding for slot in node.slots]
            )
            for index, sharding in outcome.changes:
                if index >= rule.operand_count:
                    slot = node.slots[index]
                    slot.sharding, slot.values[0].sharding = sharding, sharding.closed()


def _sites(region: Region, manual_axes: tuple[str, ...], callee: str) -> Iterator[_Site]:
    for op in region.instructions:
        if is_observer(op):
            yield _Site(op, region, manual_axes, callee)
        for inner in op.regions:
            yield from _sites(
                inner, manual_axes + op.attrs.get("manual_axes", ()), op.attrs.get("callee", callee)
            )


def _require_unique_ids(sites: list[_Site]) -> None:
    """A function that is called twice has two copies here, but its log is still one call."""
    first: dict[int | None, _Site] = {}
    for site in sites:
        config = read_config(site.call)
        other = first.setdefault(config.callback_id, site)
        is_copy = (
            site.callee
            and site.region is not other.region
            and (site.callee, site.call.location) == (other.callee, other.call.location)
        )
        if config.callback_id is not None and other is not site and not is_copy:
            raise InputError(
                f"the callback_id {config.callback_id} is also that of {other.call.place}",
                "Give each xla.debug.Log call its own id, or none.",
                site.call.place,
            )
