"""Keep page faults off the run. A fresh array takes one for every 4 KiB, which costs more than adding to it.

glibc serves from its heap what is no larger than the largest block yet freed, of up to 32 MiB, and gives the
heap's top back to the system beyond twice that (mallopt(3)). With other allocators this module gains nothing.
"""

import mmap
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from spmdsim.support.limits import Limits, address_space_left

_BLOCK_BYTES = 31 * 2**20
MOST_AHEAD_BYTES = 2 * _BLOCK_BYTES
"""About what another core touches while a rolled program's steps are made. After that, BLAS needs it."""

np.empty(_BLOCK_BYTES, np.uint8)  # which is freed at once, so that later arrays come from the heap


def room_ahead(peak_bytes: int, limits: Limits) -> int:
    """How much to map. The run may not take it up, so it has to fit beside the run's peak."""
    if address_space_left() is not None:
        return 0
    return min(peak_bytes, MOST_AHEAD_BYTES, limits.memory_bytes - peak_bytes)


@contextmanager
def mapped_ahead(nbytes: int) -> Iterator[None]:
    """Meanwhile, another thread touches this much of the heap and frees it, for the next arrays to take."""
    if nbytes < _BLOCK_BYTES:
        yield
        return
    pool = ThreadPoolExecutor(1)
    for _ in range(nbytes // _BLOCK_BYTES):
        pool.submit(np.empty(_BLOCK_BYTES, np.uint8)[:: mmap.PAGESIZE].fill, 0)
    top = np.empty(_BLOCK_BYTES, np.uint8)  # what is freed below it stays mapped
    try:
        yield
    finally:
        pool.shutdown(cancel_futures=True)
        del top
