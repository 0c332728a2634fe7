"""Planning handles bf16 constants and integer bounds without ml_dtypes, which is the oracle here."""

import ml_dtypes
import numpy as np
import pytest

import spmdsim
from spmdsim.ir import Literal, TensorType
from spmdsim.ir.types import NUMPY_NAMES, integer_range, numpy_type

EVERY_BF16 = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16)
NAMES = [name for name in NUMPY_NAMES if name not in ("pred", "token")]


def test_a_literals_numbers_are_exact_and_lead_back_to_its_bits():
    literal = Literal(EVERY_BF16)
    np.testing.assert_array_equal(literal.numbers, EVERY_BF16.astype(np.float32), strict=True)
    again = Literal.of(literal.numbers, "bf16")
    assert again == literal
    assert (again.array.dtype, again.array.tobytes()) == (EVERY_BF16.dtype, EVERY_BF16.tobytes())


@pytest.mark.parametrize(
    "numbers", [0, -0.0, True, 257, 0.1, 1 + 2**-30, 1 + 3 * 2**-8, 1e-42, -np.inf, np.nan, [1, 0.3], []]
)
def test_numbers_are_rounded_as_ml_dtypes_rounds_them(numbers):
    assert Literal.of(numbers, "bf16") == Literal(np.asarray(numbers).astype(ml_dtypes.bfloat16))


def test_equal_bits_of_different_types_are_different_literals():
    assert Literal.of(0, "bf16") != Literal.of(0, "u16") != Literal.of(0, "f16")


@pytest.mark.parametrize("bits", [0x0000, 0x8000, 0x0001, 0x3DCD, 0x7F7F, 0xFF80, 0x7F81, 0xFFC5])
def test_a_splat_is_read_bit_for_bit(bits):
    text = f"""func.func @main() -> tensor<4xbf16> {{
      %0 = stablehlo.constant dense<0x{bits:04X}> : tensor<4xbf16>
      return %0 : tensor<4xbf16>
    }}"""
    (result,) = spmdsim.partition(spmdsim.load(text)).run()
    assert result.view(np.uint16).tolist() == [bits] * 4


def test_a_boolean_ranges_from_0_to_1():
    assert integer_range(np.dtype(bool)) == (0, 1)


@pytest.mark.parametrize("name", NAMES)
def test_widths_and_bounds(name):
    type, dtype = TensorType(name, (8,)), numpy_type(name)
    info = ml_dtypes.iinfo(dtype) if type.kind in "iu" else ml_dtypes.finfo(dtype)
    assert type.nbytes == info.bits * (2 if type.kind == "c" else 1)
    assert type.numpy_bytes == 8 * dtype.itemsize
    if type.kind in "iu":
        assert integer_range(dtype) == (info.min, info.max)
