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

import spmdsim
from spmdsim.analysis.costs.summary import Costs
from spmdsim.analysis.costs.traffic import traffic_bytes
from spmdsim.api.overrides import WhatIf, apply_overrides
from spmdsim.api.plan import Plan, WhatIfs
from spmdsim.api.planner import plan_every_op
from spmdsim.api.program import Program
from spmdsim.ir import Revision
from spmdsim.layers import planning, stretching
from spmdsim.propagation import pipeline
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


def assert_replanned_exactly(rng, module, times):
    what_ifs = WhatIfs(Program(module, module))
    for revision in [Revision(module), *(random_revision(rng, module) for _ in range(times))]:
        found, expected = outcome(what_ifs.plan_revision, revision), outcome(afresh, revision)
        assert [name for name in expected if found.get(name) != expected[name]] == []


@settings(phases=[Phase.generate])
@given(seeds)
def test_any_module_is_replanned_exactly(seed):
    rng = random.Random(seed)
    for source in (random_program(rng), random_program(rng), random_lowering(rng)):
        assert_replanned_exactly(rng, spmdsim.load(source).source, 6)


@settings(phases=[Phase.generate], max_examples=settings().max_examples // 3)
@given(seeds)
def test_layers_are_replanned_exactly(seed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "MOST_KEPT", 1)
        assert_replanned_exactly(random.Random(seed), spmdsim.load(layered_program(seed)).source, 3)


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
    # One layer that differs needs a longer short program, which is then kept too.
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
