"""Planning again with other annotations gives exactly what planning the edited program afresh gives."""

import random
import re
from collections import Counter

import jax
import jax.numpy as jnp
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from layers.layered_programs import MESH, described, layered_program, pin
from propagation.random_lowerings import random_lowering
from propagation.random_programs import random_program
from workloads import models

import spmdsim
from spmdsim.analysis.costs.hardware import load_hardware
from spmdsim.analysis.costs.summary import Costs
from spmdsim.analysis.costs.traffic import traffic_bytes
from spmdsim.api.overrides import WhatIf, apply_overrides
from spmdsim.api.plan import Plan, WhatIfs
from spmdsim.api.planner import plan_every_op
from spmdsim.api.program import Program
from spmdsim.ir import Revision
from spmdsim.layers import planning, stretching
from spmdsim.propagation import pipeline
from spmdsim.report.plan_json import plan_json
from spmdsim.sharding import Dim, Sharding
from spmdsim.sharding.specs import read_spec
from spmdsim.source.lookup import tensor_values

seeds = st.integers(0, 2**32)


def random_sharding(rng, mesh, rank):
    dims = [[] for _ in range(rank)]
    for axis in rng.sample(mesh.axes, len(mesh.axes)) if rank else ():
        if rng.random() < 0.6:
            rng.choice(dims).append(axis)
    return Sharding(mesh, tuple(Dim(tuple(axes), rng.random() < 0.1) for axes in dims))


def random_revision(rng, module):
    """Of arguments, results, constraints or any values, alone or with their likes in other layers."""
    manual = [op for op in module.main.walk() if op.op == "manual"]
    fixed = {value for op in manual for value in (*op.results, *op.regions[0].values())}
    values = [value for value in tensor_values(module) if value not in fixed]
    constraints = [value for value in values if value.producer and value.producer.op == "sharding_constraint"]

    def family(value):
        return (
            (value.type, value.producer.op, value.producer.location)
            if value.producer
            else (
                value.type,
                re.sub(r"\d+", "", value.name, count=1),
            )
        )

    shardings = {}
    for _ in range(rng.randint(1, 2)):
        pool = rng.choice([module.main.params, module.results, constraints, constraints, values]) or values
        chosen = rng.choice(pool)
        likes = [own for own in pool if family(own) == family(chosen)] if rng.random() < 0.6 else [chosen]
        shardings |= dict.fromkeys(likes, random_sharding(rng, module.mesh, chosen.type.rank))
    return Revision(module, shardings)


def outcome(plan, revision):
    try:
        variant = plan(revision)
        traffic = traffic_bytes(variant.planned)
        return described(variant.partitioned) | {"traffic": traffic}
    except spmdsim.SpmdsimError as error:
        return {"error": str(error)}


def afresh(revision):
    module = revision.clone({})
    return Plan(Program(module, module), plan_every_op(Revision(module)))


def random_revisions(rng, module, times):
    return [Revision(module), *(random_revision(rng, module) for _ in range(times))]


def assert_replanned_exactly(module, revisions):
    what_ifs = WhatIfs(Program(module, module))
    for revision in revisions:
        found, expected = outcome(what_ifs.plan_revision, revision), outcome(afresh, revision)
        assert [name for name in expected if found.get(name) != expected[name]] == []


@settings(phases=[Phase.generate])
@given(seeds)
def test_any_module_is_replanned_exactly(seed):
    rng = random.Random(seed)
    for source in (random_program(rng), random_program(rng), random_lowering(rng)):
        module = spmdsim.load(source).source
        assert_replanned_exactly(module, random_revisions(rng, module, 6))


@settings(phases=[Phase.generate], max_examples=settings().max_examples // 3)
@given(seeds)
def test_layers_are_replanned_exactly(seed):
    module = spmdsim.load(layered_program(seed)).source
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "MOST_KEPT", 1)
        assert_replanned_exactly(module, random_revisions(random.Random(seed), module, 3))


@settings(phases=[Phase.generate], max_examples=settings().max_examples // 3)
@given(seeds)
def test_a_change_in_any_one_layer_is_replanned_exactly(seed):
    rng, module = random.Random(seed), spmdsim.load(layered_program(seed)).source
    revisions = [
        Revision(module, {param: random_sharding(rng, module.mesh, param.type.rank)})
        for param in rng.sample(module.main.params, 3)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "MOST_KEPT", 1)
        assert_replanned_exactly(module, revisions)


def test_of_two_layers_that_need_one_reshard_the_earlier_makes_it():
    """Layer 20 is written to need it, and each other layer is then changed to."""

    def forward(weights, bias, x):
        for w in weights:
            x = x + pin(w * bias, P("a"))
        return x

    def argument(spec):
        return jax.ShapeDtypeStruct((8, 8), jnp.float32, sharding=NamedSharding(MESH, spec))

    weights = [argument(P(None, "b") if layer == 20 else P("a")) for layer in range(32)]
    module = spmdsim.load(
        jax.jit(forward).trace(weights, argument(P()), argument(P("a"))), platform="cpu"
    ).source
    unusual = module.main.params[20].sharding
    assert_replanned_exactly(module, [Revision(module, {w: unusual}) for w in module.main.params[:32]])


@pytest.fixture
def model():
    def loss(params, x):
        for w in params:
            x = pin(jnp.tanh(x @ w), P("a"))
        return x.sum()

    x = jax.ShapeDtypeStruct((8, 8), jnp.float32, sharding=NamedSharding(MESH, P("a", "b")))
    return spmdsim.load(jax.jit(jax.grad(loss)).trace([x] * 32, x), platform="cpu")


@pytest.mark.parametrize("layers", ["*", "15"])
def test_a_what_if_neither_copies_the_program_nor_finds_its_layers_again(model, monkeypatch, layers):
    what_ifs, calls = WhatIfs(model), Counter()
    first = what_ifs.plan(WhatIf())
    before = described(first.partitioned)
    assert first.partitioned.short  # as a report would, which gives its ops their names

    def count(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.update([name]) or function(*args))

    count(planning, "find_layers")
    count(pipeline, "split_constants")
    count(model.source, "clone")
    change = WhatIf([(f"params[{layers}]", read_spec("P()"))])
    plan = what_ifs.plan(change)
    # Here a change reaches the layer's neighbours. That needs a longer short program, which is then kept too.
    assert set(calls) == (set() if layers == "*" else {"split_constants"})
    calls.clear()
    what_ifs.plan(change)
    assert not calls
    monkeypatch.undo()

    edited = apply_overrides(model, change)
    assert str(plan.program) == str(edited) != str(model)
    assert described(plan.partitioned) == described(plan_every_op(Revision(edited.source))) != before
    assert described(first.partitioned) == before


@pytest.mark.parametrize("layers", ["*", "15"])
def test_a_what_ifs_traffic_is_known_without_writing_its_layers_out(model, monkeypatch, layers):
    change = WhatIf([(f"params[{layers}]", read_spec("P()"))])
    expected = Costs(plan_every_op(Revision(apply_overrides(model, change).source))).totals.traffic_bytes
    assert expected != Costs(spmdsim.partition(model).partitioned).totals.traffic_bytes
    monkeypatch.delattr(stretching.Stretcher, "module")
    assert traffic_bytes(WhatIfs(model).plan(change).planned) == expected


def test_one_short_program_serves_a_change_in_any_layer_of_a_train_step(monkeypatch):
    program = spmdsim.load(models.gpt_step(12, (2, 4), 64, 8, 8))
    what_ifs, chip = WhatIfs(program), load_hardware("h100")
    first = what_ifs.plan(WhatIf())
    for layer in (0, 1, 2, 4, 6, 9, 10, 11):
        change = WhatIf([(f"state['params']['blocks'][{layer}]['up']", read_spec("P()"))])
        with monkeypatch.context() as patch:
            patch.delattr(pipeline, "split_constants")
            plan = what_ifs.plan(change)
        expected = plan_every_op(Revision(apply_overrides(program, change).source))
        assert traffic_bytes(plan.planned) == traffic_bytes(expected) != traffic_bytes(first.planned)
        assert described(plan.partitioned) == described(expected)
        assert plan_json(Costs(plan.partitioned, chip)) == plan_json(Costs(expected, chip))


@pytest.mark.parametrize("layers", [11, 16, 17])
def test_layers_that_read_past_their_neighbours_do_without_a_spare(layers, monkeypatch):
    def forward(weights, x):
        earlier = x
        for w in weights:
            earlier, x = x, jnp.tanh(x @ w) + earlier
        return x

    monkeypatch.setattr(planning, "MOST_KEPT", 1)
    x = jax.ShapeDtypeStruct((8, 8), jnp.float32, sharding=NamedSharding(MESH, P("a", "b")))
    program = spmdsim.load(jax.jit(forward).trace([x] * layers, x), platform="cpu")
    assert type(WhatIfs(program).plan(WhatIf()).planned) is type(spmdsim.partition(program).planned)
    module, whole = program.source, Sharding.whole(program.source.mesh, 2)
    assert_replanned_exactly(module, [Revision(module, {w: whole}) for w in module.main.params])
