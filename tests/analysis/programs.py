"""Small programs for the tests of the analyses."""

import inspect
from functools import cache

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from workloads import models

import spmdsim
from spmdsim.analysis.costs.summary import Costs
from spmdsim.api.overrides import apply_overrides
from spmdsim.api.plan import Plan
from spmdsim.api.program import Program
from spmdsim.cli.options import parse_what_if

MESH = AbstractMesh((2, 4), ("data", "model"), (AxisType.Auto,) * 2)


def arg(shape, *spec, dtype=jnp.float32, mesh=MESH):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))


def pin(x, *spec):
    return jax.lax.with_sharding_constraint(x, NamedSharding(MESH, P(*spec)))


def lower(function, *args):
    return jax.jit(function, keep_unused=True).trace(*args).lower(lowering_platforms=("cpu",))


def costs_of(function, *args, hardware=None):
    return costs(spmdsim.load(lower(function, *args)), hardware)


def costs(program, hardware=None):
    return Costs(spmdsim.partition(program).partitioned, hardware)


def plan_of(costs):
    program = costs.program
    written = program.propagation.source if program.propagation else program.source
    return Plan(Program(written, written), program)


@cache
def model(name):
    return spmdsim.load(models.CASES[name]())


def forms(make_lowered):
    """A program's text as Shardy MLIR, as HLO, and as GSPMD MLIR. `make_lowered` must use real devices."""
    lowered = make_lowered()
    hlo = lowered.as_text("hlo", debug_info=True)
    return {"mlir": lowered.as_text(debug_info=True), "hlo": hlo, "gspmd": _as_gspmd(make_lowered)}


def _as_gspmd(make_lowered):
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        return make_lowered().as_text()
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)


def line_of(function, text):
    """`file.py:LINE` for the line of a function that holds `text`."""
    lines, start = inspect.getsourcelines(function)
    (offset,) = [offset for offset, line in enumerate(lines) if text in line]
    return f"{inspect.getsourcefile(function).rpartition('/')[2]}:{start + offset}"


def overridden(program, sets, mesh):
    return apply_overrides(program, parse_what_if(sets or (), mesh))
