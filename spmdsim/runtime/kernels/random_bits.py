"""Counter-based generators, bit for bit as XLA runs them on the CPU, where the default is Philox.

Both are from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3". A state is a key and a counter.
"""

import math

import numpy as np

from spmdsim.ir import Instruction, TensorType
from spmdsim.runtime.machine import Machine
from spmdsim.runtime.registry import Kernel, register_kernel
from spmdsim.support.errors import InputError

Array = np.ndarray

_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = 0x1BD11BDA
_PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def _halves(word: Array) -> list[Array]:
    """The low 32 bits, then the high."""
    return [word.astype(np.uint32), (word >> 32).astype(np.uint32)]


def _joined(low: Array, high: Array) -> Array:
    return low.astype(np.uint64) | high.astype(np.uint64) << 32


def _threefry(key: Array, counter: Array) -> list[Array]:
    keys = _halves(key)
    keys.append(keys[0] ^ keys[1] ^ _THREEFRY_PARITY)
    x, y = (half + own for half, own in zip(_halves(counter), keys))
    for step in range(1, 6):
        for rotation in _THREEFRY_ROTATIONS[1 - step % 2]:
            x = x + y
            y = x ^ (y << rotation | y >> 32 - rotation)
        x, y = x + keys[step % 3], y + keys[(step + 1) % 3] + step
    return [x, y]


def _philox(key: Array, low: Array, high: Array) -> list[Array]:
    keys, words = _halves(key), _halves(low) + _halves(high)
    for _ in range(10):
        first, second = (_halves(w.astype(np.uint64) * m) for w, m in zip(words[::2], _PHILOX_MULTIPLIERS))
        words = [second[1] ^ words[1] ^ keys[0], second[0], first[1] ^ words[3] ^ keys[1], first[0]]
        keys = [own + step for own, step in zip(keys, _PHILOX_KEY_STEPS)]
    return words


def _draw_threefry(state: Array, type: TensorType) -> tuple[Array, Array]:
    """A counter gives 64 bits. Narrower types share it between neighbours along one dim."""
    devices, shape = state.shape[:-1], type.shape or (1,)
    is_wide = type.numpy.itemsize == 8
    dim = next((dim for dim, size in enumerate(shape) if size % 2 == 0), shape.index(max(shape)))
    counted = shape if is_wide else (*shape[:dim], (shape[dim] + 1) // 2, *shape[dim + 1 :])
    words = _threefry(state[..., :1], state[..., 1:2] + np.arange(math.prod(counted), dtype=np.uint64))
    after = state.copy()
    after[..., 1] += np.uint64(math.prod(counted))
    if is_wide:
        return after, _joined(*words)
    paired = np.stack([word.reshape(devices + counted) for word in words], len(devices) + dim + 1)
    merged = paired.reshape(*devices, *shape[:dim], 2 * counted[dim], *shape[dim + 1 :])
    return after, merged.take(range(shape[dim]), len(devices) + dim)


def _draw_philox(state: Array, type: TensorType) -> tuple[Array, Array]:
    """A counter of 128 bits gives 128. In a state of two words, the key doubles as its high half."""
    per_counter = 2 if type.numpy.itemsize == 8 else 4
    count = -(-type.size // per_counter)
    key, start = state[..., :1], state[..., 1:2]
    low = start + np.arange(count + 1, dtype=np.uint64)
    high = (state[..., 2:3] if state.shape[-1] > 2 else key) + (low < start)
    words = _philox(key, low[..., :-1], high[..., :-1])
    if per_counter == 2:
        words = [_joined(*words[:2]), _joined(*words[2:])]
    after = np.concatenate([key, low[..., -1:], high[..., -1:]], -1)[..., : state.shape[-1]]
    return after, np.stack(words, -1).reshape(*state.shape[:-1], -1)[..., : type.size]


@register_kernel("rng_bit_generator")
def rng_bit_generator(op: Instruction, machine: Machine) -> Kernel:
    state_type, type = op.operands[0].type, op.results[1].type
    if state_type not in (TensorType("u64", (2,)), TensorType("u64", (3,))):
        raise InputError(f"a generator's state cannot be {state_type}", "Pass u64[2], or u64[3] for Philox.")
    draw = _draw_threefry if op.attrs["rng_algorithm"] == "THREE_FRY" else _draw_philox

    def run(state: Array) -> list[Array]:
        after, bits = draw(state, type)
        bits = bits.reshape(state.shape[:-1] + type.shape).astype(f"u{type.numpy.itemsize}")
        return [after, bits.view(type.numpy) if type.kind == "f" else bits.astype(type.numpy)]

    return run
