"""Pricing a repeated layer once gives exactly what pricing every op gives, and for less work."""

from collections import Counter

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from layers.layered_programs import MESH, layered_program, pin
from workloads import models

import spmdsim
from spmdsim.analysis import roles
from spmdsim.analysis.costs import unhonoured, unpriced, warnings
from spmdsim.analysis.costs.hardware import load_hardware
from spmdsim.analysis.costs.summary import Costs
from spmdsim.analysis.costs.variation import varying_axes
from spmdsim.analysis.layers import Layers
from spmdsim.analysis.roles import Roles
from spmdsim.api.planner import plan_every_op
from spmdsim.ir import Graph, Revision
from spmdsim.layers import planning
from spmdsim.report.plan_json import plan_json


def by_layer(module):
    """However little the shortcut saves."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "MOST_KEPT", 1)
        rolled = planning.LayerPlanner(module, plan_every_op).plan(Revision(module))
    return rolled and rolled.unrolled


def assert_priced_alike(program, module, name="h100"):
    whole = plan_every_op(Revision(module))
    for chip in (None, load_hardware(name)):
        assert plan_json(Costs(program, chip)) == plan_json(Costs(whole, chip))
    assert facts(program) == facts(whole)


def facts(program):
    """What the report takes from each value. It shows only a few of them."""
    found = {"varying": list(map(varying_axes(program).get, program.module.main.values()))}
    for name, module in (("global", program.source), ("local", program.module)):
        own, values = Roles(module, program), [*module.main.values(), *module.results]
        number = {value: index for index, value in enumerate(values)}.get
        found[name] = [
            (own.is_weight(value), own.is_activation(value), value in own.applied, value in own.caches)
            for value in values
        ]
        found[f"{name} training"] = [
            (number(own.gradients.get(v)), number(own.updates.get(v))) for v in values
        ]
    return found


def stack(step, spec, shape=(8, 8), layers=12):
    def forward(weights, x):
        for w in weights:
            x = step(x, w)
        return x

    x = jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(MESH, spec))
    return spmdsim.load(jax.jit(forward).trace([x] * layers, x), platform="cpu").source


@given(st.integers(0, 2**32), st.sampled_from(["h100", "tpu-v5p"]))
def test_a_random_program_is_priced_exactly(seed, chip):
    module = spmdsim.load(layered_program(seed, layers=14)).source
    if program := by_layer(module):
        assert_priced_alike(program, module, chip)


def test_shards_that_were_never_made_count_alike():
    """A roll becomes a halo exchange, so the shards of its slices are no part of the per-device program."""
    module = stack(lambda x, w: jnp.roll(x, 1, 0) * w, P("a", "b"))
    assert_priced_alike(by_layer(module), module)


def kernel(x, w):
    return jax.ffi.ffi_call("my_kernel", jax.ShapeDtypeStruct(x.shape, x.dtype))(x @ w)


WASTEFUL = {
    "regathered": (lambda x, w: pin(-pin(x * w, P()), P("a")), P("a"), (8, 8)),
    "not-honoured": (lambda x, w: x @ pin(pin(w, P("a")), P()), P(), (8, 8)),
    "replicated": (lambda x, w: jnp.tanh(x @ w), P(), (4096, 4096)),
    "repeated": (lambda x, w: jnp.tanh(x @ w), P("a"), (8, 8)),
    "padding": (lambda x, w: pin(x @ w, P("b")), P(), (5, 5)),
}


@pytest.mark.parametrize("kind", WASTEFUL)
def test_a_warning_counts_every_layer(kind):
    module = stack(*WASTEFUL[kind])
    program = by_layer(module)
    assert kind in [warning.kind for warning in Costs(program).warnings]
    assert_priced_alike(program, module)


def test_an_unpriced_op_counts_in_every_layer():
    module = stack(kernel, P())
    program = by_layer(module)
    assert [own.count for own in Costs(program).unpriced] == [12]
    assert_priced_alike(program, module)


def test_an_analysis_on_which_like_layers_disagree_sees_the_whole_program():
    program = by_layer(stack(lambda x, w: jnp.tanh(x @ w), P("a")))

    def positions(own):
        return {op: index for index, op in enumerate(own.module.main.instructions)}

    def first_half(own):
        return own.module.main.instructions[: len(own.module.main.instructions) // 2]

    layers = Layers.of(program)
    assert layers.entries(positions) == layers.table(positions) == positions(program)
    assert layers.select(first_half) == first_half(program)
    assert layers.members(first_half) == set(first_half(program))


def test_an_entry_that_reaches_through_all_layers_comes_from_the_whole_program():
    program = by_layer(stack(lambda x, w: jnp.tanh(x @ w), P("a")))

    def behind(module):
        return {module.results[0]: list(module.graph.upstream(module.main.outputs))}

    found = Layers.of_module(program.source, program).entries(behind, lambda values, at: [*map(at, values)])
    assert found == behind(program.source)


def test_more_layers_are_analysed_with_no_more_work(monkeypatch):
    calls = Counter()

    def count(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.update([name]) or function(*args))

    analyses = {
        roles: ["_is_per_element", "_cache_operands"],
        unhonoured: ["_against_annotation", "_at_boundary"],
        unpriced: ["cost_gap"],
        warnings: ["_is_users"],
        Graph: ["derived"],
    }
    programs = [by_layer(spmdsim.load(models.gpt_step(n, (2, 4), 64, 8, 8)).source) for n in (8, 16)]
    for owner, names in analyses.items():
        for name in names:
            count(owner, name)

    def work(program):
        calls.clear()
        Costs(program, load_hardware("h100")).work_out()
        return dict(calls)

    fewer, more = map(work, programs)
    assert len(fewer) == sum(map(len, analyses.values()))
    assert {name: more[name] for name in fewer if more[name] > 1.1 * fewer[name]} == {}
