"""Whether a planted fault can change a result, by brute force and with nothing of `spmdsim.checking`.

The sound and the faulty per-device program run on the same inputs, of many scales and ranges. A fault counts
if the bits of a result differ on any of them. It must also differ in float64, by over 1e-7, or it only moves
the rounding, as a softmax that subtracts another maximum does. A narrowed type needs no such second test.
"""

from dataclasses import replace
from functools import cached_property
from itertools import product

import numpy as np

from spmdsim.ir import Attrs, Literal, TensorType
from spmdsim.ir.types import kind_of
from spmdsim.simulation.simulator import Simulator
from spmdsim.support.errors import SpmdsimError

_FLOATS = ((-0.5, 0.5), (0.01, 0.2), (-3, 3))
_INTEGERS = ((0, 4), (0, 16), (0, 64), (-8, 40), (0, 512), (-2000, 2000))


class Effects:
    def __init__(self, program):
        self._program, self._results = program, {}

    def can_change_a_result(self, faulty, fault):
        own, wide = Simulator(faulty), None
        for number, arrays in enumerate(self._inputs):
            if not self._differs(own, number, arrays, False):
                continue
            if fault.kind == "narrowed type" or not self._has_float64:
                return True
            wide = wide or Simulator(_in_float64(faulty))
            if self._differs(wide, number, arrays, True):
                return True
        return False

    @cached_property
    def _inputs(self):
        rng = np.random.default_rng(2024)

        def draw(type, floats, integers):
            kind = type.kind
            if kind in "fc":
                return rng.uniform(*floats, type.shape).astype(type.numpy)
            return rng.integers(*((0, 2) if kind == "b" else integers), type.shape).astype(type.numpy)

        params = self._program.source.main.params
        return [[draw(p.type, f, i) for p in params] for i, f in product(_INTEGERS, _FLOATS)]

    @cached_property
    def _has_float64(self):
        return not any(op.op == "custom_call" and op.results for op in self._program.module.main.walk())

    @cached_property
    def _sound(self):
        return {False: Simulator(self._program), True: Simulator(_in_float64(self._program))}

    def _differs(self, simulator, number, arrays, wide):
        if wide:
            arrays = [array.astype(_wide(array.dtype)) for array in arrays]
        if (number, wide) not in self._results:
            self._results[number, wide] = _run(self._sound[wide], arrays)
        right, got = self._results[number, wide], _run(simulator, arrays)
        if right is None or got is None:
            return right is not None
        return any(
            bool(mine.replica_mismatch) > bool(theirs.replica_mismatch)
            or not _same(mine.array, theirs.array, 1e-7 * wide)
            for mine, theirs in zip(got, right)
        )


def _run(simulator, arrays):
    try:
        return simulator.execute(arrays).results
    except SpmdsimError:
        return None


def _same(got, right, tolerance):
    if kind_of(right.dtype) not in "fc":
        return np.array_equal(got, right)
    got, right = got.astype(np.complex128), right.astype(np.complex128)
    size = max(np.abs(right[np.isfinite(right)]).max(initial=0), 1e-6)
    with np.errstate(all="ignore"):
        return np.allclose(got, right, rtol=0, atol=tolerance * size, equal_nan=True)


def _wide(dtype):
    return {"f": np.float64, "c": np.complex128}.get(kind_of(dtype), dtype)


def _in_float64(program):
    """Floats that are made from bits, as random numbers are, start in their own type."""
    module = program.module.clone()
    casts = [op for op in module.main.walk() if op.op == "bitcast_convert"]
    kept = {op.result for op in casts}
    for value in {*module.main.values(), *module.results} - kept:
        dtype = {"f": "f64", "c": "c128"}.get(value.type.kind, value.type.dtype)
        value.type = TensorType(dtype, value.shape)
    for op in module.main.walk():
        if op.op == "constant":
            op.attrs = Attrs(value=Literal(op.attrs["value"].array.astype(op.result.type.numpy)))
    return replace(program, module=module)
