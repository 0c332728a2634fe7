"""Plan a JAX function on a mesh, and read off what the plan moves."""

import math
import tracemalloc
from collections import Counter

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from partitioning.oracle import assert_close

import spmdsim
from spmdsim.ir.traffic import received_bytes


def mesh_of(**axes):
    return Mesh(
        np.array(jax.devices()[: math.prod(axes.values())]).reshape(tuple(axes.values())), tuple(axes)
    )


def checked_plan(function, mesh, *inputs, out=None):
    """Each input is (array, spec). The plan's results are compared with JAX's on one device."""
    arrays = [array for array, _ in inputs]
    structs = [
        jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=NamedSharding(mesh, spec)) for a, spec in inputs
    ]
    sharded = jax.jit(function, out_shardings=None if out is None else NamedSharding(mesh, out))
    plan = spmdsim.partition(spmdsim.load(sharded.lower(*structs)))
    for actual, expected in zip(plan.run(*arrays), jax.tree.leaves(jax.jit(function)(*arrays)), strict=True):
        assert_close(actual, np.asarray(expected))
    return plan


def measured_run(plan, *arrays):
    """The results, and the most bytes that the run held at once."""
    tracemalloc.start()
    try:
        return plan.run(*arrays), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def plan_hlo(body):
    return spmdsim.partition(spmdsim.load(f"HloModule test\nENTRY main {{{body}}}"))


def traffic(plan):
    """The bytes that one device receives, by kind of collective."""
    totals = Counter()
    for op in plan.partitioned.causes:
        totals[op.op] += received_bytes(op)
    return dict(totals)
