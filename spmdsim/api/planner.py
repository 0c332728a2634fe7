"""From a module to its per-device program: once, or again and again with other annotations."""

from dataclasses import replace
from functools import cache

from spmdsim.api.custom_partitioning import consult_partitioners
from spmdsim.ir import Module, Revision
from spmdsim.layers.planning import LayerPlanner
from spmdsim.layers.rolled import RolledProgram
from spmdsim.logs.barriers import read_through_barriers
from spmdsim.logs.preparation import prepare_logs
from spmdsim.propagation import Propagator, TracedPropagation
from spmdsim.propagation.pipeline import link, propagate_linked
from spmdsim.spmd.builder import Precedents
from spmdsim.spmd.driver import partition_module
from spmdsim.spmd.program import DeviceProgram
from spmdsim.support.allocation import building_a_graph
from spmdsim.support.plugins import load_plugins


@building_a_graph()
def plan_once(module: Module) -> DeviceProgram | RolledProgram:
    return LayerPlanner(module, plan_every_op).plan(Revision(module)) or plan_every_op(Revision(module))


def plan_every_op(revision: Revision) -> DeviceProgram:
    load_plugins()
    return _partitioned(propagate_linked(link(revision, as_compiled=True)), Precedents())


class Planner:
    """The module must not change, nor may a rule or a partitioner be registered, while this is in use."""

    def __init__(self, module: Module) -> None:
        load_plugins()
        self._propagator = cache(Propagator)
        """The module's, or that of a short program that stands for it."""
        self._precedents = Precedents()
        self._by_layer = LayerPlanner(module, self._plan_every_op, with_spare=True)

    @building_a_graph()
    def plan(self, revision: Revision) -> DeviceProgram | RolledProgram:
        return self._by_layer.plan(revision) or self._plan_every_op(revision)

    def _plan_every_op(self, revision: Revision) -> DeviceProgram:
        return _partitioned(self._propagator(revision.base).propagate(revision), self._precedents)


def _partitioned(propagation: TracedPropagation, precedents: Precedents) -> DeviceProgram:
    prepare_logs(propagation)
    consult_partitioners(propagation.module)
    partitioned = partition_module(propagation.module, precedents)
    read_through_barriers(partitioned.module.main)
    return replace(partitioned, propagation=propagation)
