import numpy as np
import pytest

from spmdsim import InputError
from spmdsim.ir import Attrs, Instruction, Module, Region, TensorType, Value
from spmdsim.ir.edit import remove_dead, replace_uses
from spmdsim.ir.ops import identity_of, reducer_region, reducers_of
from spmdsim.ir.traffic import ring_bytes
from spmdsim.ir.types import NUMPY_NAMES, bit_width, dtype_name, kind_of, numpy_type
from spmdsim.ir.verify import verify
from spmdsim.runtime.numerics import REDUCING_UFUNCS, widen

VECTOR = TensorType("f32", (4,))
DTYPES = [numpy_type(name) for name in NUMPY_NAMES if name not in ("token", "f8e8m0fnu")]


def chain(*ops):
    region = Region([Value(VECTOR, "x")])
    last = region.params[0]
    for op in ops:
        region.instructions.append(Instruction(op, [last], [Value(VECTOR, op)], name=op))
        last = region.instructions[-1].result
    region.outputs = [last]
    return Module("chain", region, [Value(VECTOR)])


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_a_reducer_ignores_its_identity(dtype):
    numbers = widen(np.array([0, 1, -1]).astype(dtype))
    for name, ufunc in REDUCING_UFUNCS.items():
        if kind_of(dtype) in "biu" or name not in ("and", "or", "xor"):
            assert ufunc(numbers, widen(identity_of(name, dtype))).tolist() == numbers.tolist(), name


def test_bit_widths():
    names = ("s4", "u2", "f4e2m1fn", "f8e5m2", "bf16", "pred", "c64")
    assert [bit_width(numpy_type(name)) for name in names] == [4, 2, 4, 8, 16, 8, 64]


def test_only_commutative_combiners_are_reducers():
    assert reducers_of(reducer_region("add", "f32")) == ("add",)
    assert reducers_of(reducer_region("add", "pred")) == ("or",)
    assert reducers_of(reducer_region("subtract", "f32")) is None
    scan_body = reducer_region("add", "f32")
    scan_body.outputs *= 2
    assert reducers_of(scan_body) is None


def test_ring_prices():
    ops = ("all_gather", "all_reduce", "reduce_scatter", "all_to_all", "collective_permute")
    assert [ring_bytes(op, 100, 4) for op in ops] == [300, 150, 75, 75, 100]


def test_dead_instructions_go_unless_they_have_an_effect():
    main = chain("sine", "cosine", "tanh", "abs").main
    sine, cosine, _, last = main.instructions
    cosine.attrs = Attrs(has_side_effect=True)
    replace_uses(main, {last.result: main.params[0]})
    remove_dead(main)
    assert (main.instructions, main.outputs) == ([sine, cosine], main.params)


def test_the_verifier_rejects_a_use_before_its_definition():
    module = chain("sine", "cosine")
    verify(module)
    module.main.instructions.reverse()
    with pytest.raises(InputError, match=r"cosine: %sine.* is used before it is defined"):
        verify(module)


def test_the_verifier_rejects_mismatched_types():
    module = chain("sine")
    module.main.params[0].type = TensorType("f32", (5,))
    with pytest.raises(InputError, match="does not match"):
        verify(module)
    module = chain("sine")
    module.results[0].type = TensorType("s32", (4,))
    with pytest.raises(InputError, match="signature"):
        verify(module)
