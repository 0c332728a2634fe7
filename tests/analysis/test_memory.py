import jax.numpy as jnp
import pytest
from analysis.programs import arg, costs, costs_of, model, pin
from jax import lax
from workloads import models

KIB = 1024
X = arg((16, 64), "model")  # a shard is 1 KiB


def test_a_chain_of_elementwise_ops_shares_one_buffer():
    memory = costs_of(lambda x: jnp.tanh(jnp.sin(x * 2) + 1), X).memory
    assert (memory.peak_bytes, memory.argument_bytes, memory.result_bytes) == (2 * KIB, KIB, KIB)


def test_a_value_is_held_until_its_last_use():
    def function(x):
        early, late = jnp.sin(x), jnp.cos(x)
        return early * (late + jnp.tanh(late))

    assert costs_of(function, X).memory.peak_bytes == 4 * KIB


def test_a_view_keeps_its_operand_alive_and_takes_nothing_itself():
    def function(x):
        flat = jnp.sin(x).reshape(-1)
        return (jnp.cos(x).reshape(-1) * flat).sum()

    assert costs_of(function, X).memory.peak_bytes == 3 * KIB


def test_a_returned_broadcast_takes_memory():
    assert costs_of(lambda x: pin(jnp.ones((16, 64))), X).memory.peak_bytes == 5 * KIB


def test_a_gathered_copy_is_the_largest_value_at_the_peak():
    found = costs_of(lambda x: pin(x), X)
    assert [(held.name, held.bytes) for held in found.held] == [("all-gather of x", 4 * KIB), ("x", KIB)]
    assert found.memory.peak_bytes == 5 * KIB


def test_a_loop_holds_what_it_captures_and_what_it_stacks():
    def function(x):
        scale = jnp.sin(x)
        return lax.scan(lambda carry, _: (carry * scale, carry), jnp.cos(x), length=10)[1]

    # The argument, the scale, the carry and ten stacked copies, with a few counters.
    assert 13 * KIB <= costs_of(function, X).memory.peak_bytes <= 14 * KIB + 64


def test_branches_do_not_add_up():
    def function(x, choice):
        def through(copies):
            return lambda: pin(jnp.concatenate([x] * copies, 1), "model")[:, 1:65]

        return lax.cond(choice, through(8), through(6))

    assert 10 * KIB <= costs_of(function, X, arg((), dtype=bool)).memory.peak_bytes < 11 * KIB


@pytest.mark.parametrize("name", ["megatron_mlp", "gpt_block_forward", "stencil_2d"])
def test_the_estimate_is_near_what_xla_allocates(name):
    xla = models.CASES[name]().compile().memory_analysis()
    ours = costs(model(name)).memory
    assert ours.argument_bytes == xla.argument_size_in_bytes
    held = xla.argument_size_in_bytes + xla.output_size_in_bytes + xla.temp_size_in_bytes
    assert ours.peak_bytes == pytest.approx(held, rel=0.35)


def test_arithmetic_is_per_device_and_per_trip():
    def function(x, w):
        return lax.scan(lambda x, _: (x @ w, None), x, length=3)[0]

    counters = 3 + 4  # the loop's additions and comparisons
    assert costs_of(function, X, arg((64, 64))).totals.flops == 3 * 2 * 4 * 64 * 64 + counters


def test_arithmetic_of_a_convolution():
    def function(x, w):
        return lax.conv_general_dilated(x, w, (1,), "VALID", feature_group_count=2)

    outputs, taps = 2 * 6 * 8, 2 * 3
    assert costs_of(function, arg((8, 4, 10), "model"), arg((6, 2, 3))).totals.flops == 2 * outputs * taps


def test_a_running_total_is_one_addition_for_each_element():
    assert costs_of(lambda x: jnp.cumsum(x, 1), arg((8, 100), "model")).totals.flops == 2 * 100
