"""Propagation from end to end: prepare a copy of the module, run the engine, and close the result."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, lru_cache
from itertools import takewhile
from typing import NamedTuple

from spmdsim.ir import Instruction, Module, Revision, Value
from spmdsim.propagation import rewrites
from spmdsim.propagation.call_sites import place_in_calls
from spmdsim.propagation.constants import split_constants
from spmdsim.propagation.constraints import Settled, apply_constraints
from spmdsim.propagation.engine import Engine, interned
from spmdsim.propagation.linking import NetworkBuilder
from spmdsim.propagation.network import Network
from spmdsim.propagation.projection import dividing_prefix
from spmdsim.propagation.record import TracedPropagation, changes_of, owners_of
from spmdsim.sharding import Sharding
from spmdsim.support.allocation import building_a_graph
from spmdsim.support.lazy import LazyMapping

Observer = Callable[[str, Module], None]
"""Called with the name of each pass, and the module as that pass left it."""


class Linked(NamedTuple):
    """A copy of a module, with all done to it that comes before the engine."""

    revision: Revision
    module: Module
    counterparts: Mapping[Value, Value]
    """By the values of the revision's base."""
    opened: Mapping[Value, Instruction]
    """The results of the constraints that were added for a loop, each with that loop."""
    settled: Settled
    network: Network


def _unobserved(name: str, module: Module) -> None:
    pass


@building_a_graph()
def propagate_module(source: Module, as_compiled: bool, observe: Observer | None = None) -> TracedPropagation:
    """Leaves `source` unchanged.

    Shardy's pass, run alone, has no rules for CHLO ops and evens out even the boundary shardings that the
    user closed. `as_compiled` follows XLA, which `rewrites` the module first and pads uneven boundaries.
    """
    notify = observe or _unobserved
    return propagate_linked(link(Revision(source), as_compiled, notify), notify)


def link(revision: Revision, as_compiled: bool, notify: Observer = _unobserved) -> Linked:
    """`revising.py` must know each way in which these passes depend on an annotation."""
    revision.base.require_global("propagate its shardings")
    counterparts: dict[Value, Value] = {}
    module = revision.clone(counterparts)
    place_in_calls(module.main, as_compiled)
    folded = rewrites.simplify(module.main) if as_compiled else set()
    ranks = rewrites.hlo_ranks(module.main) if as_compiled else {}
    if as_compiled:
        rewrites.inline_calls(module.main)
    _normalize(module)
    opened = rewrites.open_loop_captures(module.main) if as_compiled else {}
    notify("import", module)
    split_constants(module.main, as_compiled, folded)
    notify("split constants", module)
    order = rewrites.HloOrder(module, ranks) if as_compiled else None
    dead = order.dead if order else set()
    settled = apply_constraints(module, dead)
    builder = NetworkBuilder(module, settled.groups, as_compiled, dead)
    if order:
        order.restore(settled.was_edited)
        builder.add_dead(module.main)
    notify("apply constraints", module)
    return Linked(revision, module, counterparts, opened, settled, builder.network)


def propagate_linked(linked: Linked, notify: Observer = _unobserved) -> TracedPropagation:
    """In place."""
    revision, module, counterparts, opened, settled, network = linked
    in_shardings = {op: op.attrs["in_shardings"] for op in network.manual_entries}
    engine = Engine(network)
    events = engine.run()
    engine.follow([node for node in network.nodes if node.op in network.dead])
    for value, slot in network.slots.items():
        value.sharding = slot.sharding
    for op, slots in network.manual_entries.items():
        op.attrs = op.attrs.updated(in_shardings=tuple(slot.sharding for slot in slots))
    for value, loop in opened.items():  # the user wrote no constraint, so reports speak of the loop
        assert value.producer is not None
        value.producer.op, network.producers[value].op = "reshape", loop
    notify("propagate", module)
    _close(module, network.as_compiled)
    notify("export", module)
    return TracedPropagation(
        revision,
        module,
        counterparts,
        settled.copied,
        settled.adopted,
        in_shardings,
        LazyMapping(lambda: owners_of(network)),
        LazyMapping(lambda: changes_of(events)),
        network,
        events,
    )


def _normalize(module: Module) -> None:
    without_unit_axes = cache(Sharding.without_unit_axes)
    for value in (*module.main.values(), *module.results):
        if value.sharding:
            value.declared = value.declared or value.sharding
            value.sharding = without_unit_axes(value.sharding)
    for op in module.main.walk():
        if op.op == "call":
            _fill_open(op.regions[0].params)
            _fill_open(op.results)
        if op.op == "manual":
            names = op.attrs["manual_axes"]
            entering = (_reserve(without_unit_axes(sharding), names) for sharding in op.attrs["in_shardings"])
            op.attrs = op.attrs.updated(in_shardings=tuple(entering))
            for param, sharding in zip(op.regions[0].params, op.attrs["in_shardings"]):
                param.sharding = sharding.without(names)
            for result in op.results:
                result.sharding = result.sharding and _reserve(result.sharding, names)


def _fill_open(values: list[Value]) -> None:
    """Shardy annotates all of a call's arguments or results, or none. That ties the rest to a mesh."""
    mesh = next((value.sharding.mesh for value in values if value.sharding), None)
    if mesh and mesh.device is None:
        for value in values:
            value.sharding = value.sharding or Sharding.whole(mesh, value.type.rank, open=True)


def _reserve(sharding: Sharding, manual_axes: tuple[str, ...]) -> Sharding:
    """Mark the manual axes that a boundary does not use as replicated, so that none propagates onto it."""
    used = {axis.name for axis in sharding.all_axes()}
    unused = [axis for axis in sharding.mesh.axes if axis.name in manual_axes and axis.name not in used]
    return (
        replace(sharding, replicated=sharding.mesh.in_order([*sharding.replicated, *unused]))
        if unused
        else sharding
    )


def _close(module: Module, as_compiled: bool) -> None:
    def even_out(values: list[Value], may_pad: bool) -> None:
        for value in values:
            pads = may_pad and bool(value.declared)
            value.sharding = value.sharding and _evened(value.sharding, value.shape, pads)

    boundary = [*module.main.params, *module.results]
    even_out(boundary, as_compiled)
    for op in module.main.walk():
        if op.op in ("call", "manual"):
            even_out(op.results + op.regions[0].params, as_compiled and op.op == "call")
        if op.op == "manual":
            entering = zip(op.attrs["in_shardings"], op.operands)
            op.attrs = op.attrs.updated(in_shardings=tuple(_closed(_evened(s, v.shape)) for s, v in entering))
    for value in boundary:
        value.sharding = value.sharding and _without_open_sub_axes(value.sharding)
    for value in (*module.main.values(), *module.results):
        value.sharding = value.sharding and _closed(value.sharding)


@lru_cache(maxsize=2**12)
def _closed(sharding: Sharding) -> Sharding:
    return interned(sharding.closed())


@lru_cache(maxsize=2**12)
def _evened(sharding: Sharding, shape: tuple[int, ...], pads: bool = False) -> Sharding:
    return sharding.with_axes(
        dim.axes if pads and not dim.open else dividing_prefix(dim.axes, size)[0]
        for dim, size in zip(sharding.dims, shape)
    )


@lru_cache(maxsize=2**12)
def _without_open_sub_axes(sharding: Sharding) -> Sharding:
    """A PartitionSpec cannot name a sub-axis, so none may propagate to the program's signature."""
    whole = sharding.mesh.axes
    return sharding.with_axes(
        tuple(takewhile(whole.__contains__, dim.axes)) if dim.open else dim.axes for dim in sharding.dims
    )
