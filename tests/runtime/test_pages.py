"""Memory that is mapped ahead of a long program's first run."""

import threading
import tracemalloc

import numpy as np
import pytest

import spmdsim
from spmdsim.runtime.pages import MOST_AHEAD_BYTES, mapped_ahead
from spmdsim.simulation import footprint

SIZE = 2**23


def traced_runs(limits):
    """The most bytes that each of two runs holds."""
    text = f"HloModule test\nENTRY main {{\nx = f32[{SIZE}] parameter(0)\nROOT y = f32[{SIZE}] negate(x)\n}}"
    plan, x, peaks = spmdsim.partition(spmdsim.load(text, limits=limits)), np.ones(SIZE, np.float32), []
    for _ in range(2):
        tracemalloc.start()
        (y,) = plan.run(x)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert (y == -1).all()
    return peaks, footprint.estimate(plan.partitioned).peak_bytes


def test_only_a_long_programs_first_run_maps_ahead_and_only_within_the_limit(monkeypatch):
    (first, _), estimate = traced_runs(spmdsim.Limits())
    assert first < MOST_AHEAD_BYTES
    monkeypatch.setattr(footprint, "_LONG_PROGRAM_OPS", 1)
    (first, second), _ = traced_runs(spmdsim.Limits())
    assert second < MOST_AHEAD_BYTES < first
    assert max(traced_runs(spmdsim.Limits(memory_bytes=estimate))[0]) < MOST_AHEAD_BYTES


def test_a_run_that_fails_leaves_no_thread_and_no_memory():
    threads = set(threading.enumerate())
    tracemalloc.start()
    with pytest.raises(ZeroDivisionError), mapped_ahead(MOST_AHEAD_BYTES):
        raise ZeroDivisionError
    left, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert left < 2**20 < peak and set(threading.enumerate()) <= threads
