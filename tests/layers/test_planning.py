"""Planning a repeated layer once gives exactly what planning every op gives."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from layers.layered_programs import MESH, described, layered_program
from workloads import models

import spmdsim
from spmdsim.analysis.costs.hardware import load_hardware
from spmdsim.analysis.costs.summary import Costs
from spmdsim.api.planner import plan_every_op
from spmdsim.ir import Revision
from spmdsim.layers import planning
from spmdsim.report.plan_json import plan_json


def by_layer(module):
    """The shortcut's plan, however little it saves, and the sizes of the programs that it planned."""
    sizes = []

    def plan(short):
        sizes.append(len(short.base.main.instructions))
        return plan_every_op(short)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "MOST_KEPT", 1)
        rolled = planning.LayerPlanner(module, plan).plan(Revision(module))
    return rolled and rolled.unrolled, sizes


def assert_exact(program, module):
    found, expected = described(program), described(plan_every_op(Revision(module)))
    assert [name for name in expected if found[name] != expected[name]] == []


def lowered(step, layers=12, spec=P("a", "b")):  # noqa: B008
    def forward(weights, x):
        for number, w in enumerate(weights):
            x = step(number, x, w)
        return x

    x = jax.ShapeDtypeStruct((8, 8), jnp.float32, sharding=NamedSharding(MESH, spec))
    return spmdsim.load(jax.jit(forward).trace([x] * layers, x), platform="cpu").source


@example(552)  # its records hold shards that are no part of the program
@given(st.integers(0, 2**32))
def test_a_random_program_is_planned_exactly_or_not_at_all(seed):
    module = spmdsim.load(layered_program(seed)).source
    if program := by_layer(module)[0]:
        assert_exact(program, module)


def test_most_random_programs_take_the_shortcut():
    assert sum(bool(by_layer(spmdsim.load(layered_program(seed)).source)[0]) for seed in range(8)) >= 6


def test_a_train_step_is_planned_from_five_layers_and_reported_alike():
    modules = [spmdsim.load(models.gpt_step(n, (2, 4), 64, 8, 8)).source for n in (5, 10)]
    program, sizes = by_layer(modules[1])
    assert sizes == [len(modules[0].main.instructions)]
    assert_exact(program, modules[1])
    chip = load_hardware("h100")
    assert plan_json(Costs(program, chip)) == plan_json(Costs(plan_every_op(Revision(modules[1])), chip))


def test_layers_that_take_turns_are_one_pattern():
    def step(number, x, w):
        return jnp.tanh(x @ w) if number % 2 else jnp.sin(x @ w.T)

    module = lowered(step, 24)
    program, sizes = by_layer(module)
    assert sizes[-1] <= len(module.main.instructions) / 2
    assert_exact(program, module)


def test_one_layer_with_an_annotation_of_its_own_is_planned_apart():
    module = lowered(lambda number, x, w: jnp.tanh(x @ w), 24)
    module.main.params[11].sharding = module.main.params[11].sharding.with_axes([(), ()])
    program, sizes = by_layer(module)
    assert sizes[-1] <= len(module.main.instructions) / 2
    assert_exact(program, module)


def test_a_counter_that_xla_folds_rules_the_shortcut_out():
    """Only from the ninth layer on is the select settled the other way."""
    counter = []

    def step(number, x, w):
        counter.append(counter[-1] + 1 if counter else jnp.int32(0) + jnp.int32(0))
        return jnp.where(counter[-1] > 7, x @ w, x @ w.T)

    assert by_layer(lowered(step, 16))[0] is None


def test_layers_that_never_settle_rule_the_shortcut_out():
    """The axes change dims in every layer."""
    module = lowered(lambda number, x, w: jnp.tanh(x.T) * jnp.sum(w), 16)
    program, sizes = by_layer(module)
    assert sizes and program is None


def test_the_short_program_stands_for_every_op_once():
    program, _ = by_layer(lowered(lambda number, x, w: jnp.tanh(x @ w), 16))
    short, whole = (own.module.main.instructions for own in (program.short, program))
    pairs = [(op, like) for op in short for like in program.likes(op)]
    assert len(short) < len(pairs) == len(whole) and {like for _, like in pairs} == set(whole)
    assert all(like.op == op.op for op, like in pairs)
    assert {value.name for value in program.short.source.main.params} < {
        value.name for value in program.source.main.params
    }
    found = program.stretched(
        {op: op.operands[0] for op in short if op.operands}, lambda value, at: at(value)
    )
    assert dict(found) == {op: op.operands[0] for op in whole if op.operands}


def test_a_copy_with_another_module_is_priced_from_that_module():
    program, _ = by_layer(lowered(lambda number, x, w: jnp.tanh(x @ w), 16))
    half = plan_every_op(Revision(lowered(lambda number, x, w: jnp.tanh(x @ w), 8)))
    swapped = replace(program, module=half.module)
    assert len(Costs(swapped).collectives) == len(Costs(half).collectives) < len(Costs(program).collectives)
