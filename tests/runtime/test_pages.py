"""Memory that is mapped ahead of a run."""

import threading
import tracemalloc

import pytest

from spmdsim import Limits
from spmdsim.runtime import pages


def test_what_is_mapped_ahead_fits_beside_the_peak(monkeypatch):
    limits = Limits(memory_bytes=2**30)
    found = [pages.room_ahead(peak, limits) for peak in (1000, 2**29, 2**30 - 5)]
    assert found == [1000, pages.MOST_AHEAD_BYTES, 5]
    monkeypatch.setattr(pages, "address_space_left", lambda: 2**40)
    assert pages.room_ahead(2**29, limits) == 0


def test_a_run_that_fails_leaves_no_thread_and_no_memory():
    threads = set(threading.enumerate())
    tracemalloc.start()
    with pytest.raises(ZeroDivisionError), pages.mapped_ahead(pages.MOST_AHEAD_BYTES):
        raise ZeroDivisionError
    left, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert left < 2**20 < peak and set(threading.enumerate()) <= threads
