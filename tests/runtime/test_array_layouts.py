"""Kernels take shortcuts by the strides and sizes of their arrays, which must not change a result."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import spmdsim
from spmdsim.runtime.kernels.contraction import contract

LAYOUTS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.T.copy().T,
    "stack inside": lambda x: np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1),
    "reversed": lambda x: x[:, ::-1, ::-1],
    "strided": lambda x: x.repeat(2, -1)[..., ::2],
    "repeated stack": lambda x: np.broadcast_to(x[:, :1], x.shape),
    "repeated rows": lambda x: np.broadcast_to(x[:, :, :1], x.shape),
}


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return np.random.default_rng(0).integers(-9, 9, shape).astype(np.float32)


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
def test_a_batched_product(left, right):
    x, y = LAYOUTS[left](whole_numbers(2, 3, 4, 5)), LAYOUTS[right](whole_numbers(2, 3, 5, 6))
    np.testing.assert_array_equal(contract(x, y, 1, [(0, 0)], [(2, 1)]), np.einsum("dbik,dbkj->dbij", x, y))


def planned(function, x, spec):
    sharding = NamedSharding(Mesh(np.array(jax.devices()[:8]).reshape(2, 4), ("a", "b")), spec)
    return spmdsim.partition(spmdsim.load(jax.jit(function, in_shardings=sharding).lower(x)))


@pytest.mark.parametrize("length", [1, 7, 128, 2**20])
def test_a_rows_sum_stays_accurate_at_any_length(length):
    x = np.full((2, length), 0.1, np.float32)
    (total,) = planned(lambda x: x.sum(-1), x, P("a")).run(x)
    np.testing.assert_allclose(total, x.sum(-1, np.float64), rtol=1e-6)


@pytest.mark.parametrize("spec", [P(), P("a"), P("b", "a"), P(None, ("b", "a"))])
def test_a_result_is_an_array_of_its_own(spec):
    x = whole_numbers(4, 8)
    (result,) = planned(lambda x: x, x, spec).run(x)
    np.testing.assert_array_equal(result, x, strict=True)
    assert result.flags.writeable and not np.shares_memory(result, x)
