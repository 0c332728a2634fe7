"""Faults planted in real partitions must fail the check, whenever they can change a result."""

import os
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
from mutation import planting
from mutation.effects import Effects
from workloads import models

import spmdsim
from spmdsim.checking import checker
from spmdsim.ir.verify import verify
from spmdsim.scenario.replay import Request, replay

GALLERY = Path(__file__).parents[2] / "scenarios"
QUICK = [
    "decode_kv_cache",
    "ring_attention",
    "vocab_embedding_grad",
    "uneven_shards.yaml",
    "megatron_mlp.yaml",
]
# These do not run, or take seconds a run.
LEFT_OUT = {"axis_used_twice.yaml", "gpt3_plan.yaml", "many_devices.yaml"}
ALL = [*models.CASES, *sorted({path.name for path in GALLERY.glob("*.yaml")} - LEFT_OUT)]


@pytest.fixture(autouse=True)
def only_the_verdict(monkeypatch):
    """One reference serves every fault in a program, and no time goes on naming the wrong op."""
    reference = cache(checker.Reference)
    monkeypatch.setattr(checker, "Reference", lambda module, _, platform: reference(module, None, platform))
    monkeypatch.setattr(checker, "first_divergence", lambda *_: None)


def plan_of(name):
    if name in models.CASES:
        return spmdsim.partition(spmdsim.load(models.CASES[name](), limits=spmdsim.Limits(iterations=500)))
    return replay(GALLERY / name, Request(limits=spmdsim.Limits(iterations=500))).report.plan


def outcomes(plan, seed, count):
    """Each fault that can change a result, and whether it is caught. Half are judged as a bare dump is."""
    effects = Effects(plan.partitioned)
    for number, fault in enumerate(planting.sample(plan.partitioned, seed, count)):
        faulty = planting.planted(plan.partitioned, fault, records=bool(number % 2))
        verify(faulty.module)
        if effects.can_change_a_result(faulty, fault):
            try:
                yield fault, not spmdsim.check(replace(plan, planned=faulty), seed=seed).ok
            except spmdsim.SpmdsimError as error:
                yield fault, "loop" in error.cause


@pytest.mark.parametrize("name", QUICK)
def test_planted_faults_are_caught(name):
    plan = plan_of(name)
    assert spmdsim.check(plan)
    found = dict(outcomes(plan, seed=0, count=8))
    assert len(found) >= 4
    assert [str(fault) for fault, is_caught in found.items() if not is_caught] == []


@pytest.mark.fuzz
def test_the_share_of_faults_caught():
    seed, count = int(os.environ.get("FUZZ_SEED", "0")), int(os.environ.get("FUZZ_FAULTS", "100"))
    planted, missed = Counter(), []
    for name in ALL:
        plan = plan_of(name)
        assert spmdsim.check(plan, seed=seed), name
        for fault, is_caught in outcomes(plan, seed, count):
            planted[fault.kind] += 1
            missed += [] if is_caught else [f"{name}: {fault}"]
        print(f"{name}: so far {planted.total() - len(missed)} of {planted.total()} caught", flush=True)
    print(*missed, f"{len(planted)} kinds: {dict(planted)}", sep="\n")
    assert len(missed) <= 0.02 * planted.total()
