"""The traits of the built-in ops. An op is named by its key: StableHLO's name, or a custom call's target."""

from functools import partial

from spmdsim.ir import flops
from spmdsim.ir.custom_calls import HOST_TRANSFER
from spmdsim.ir.instruction import Instruction
from spmdsim.ir.ops import DEBUG_LOG, PLACEMENT_CALLS, is_identity_of, reducers_of
from spmdsim.ir.traits import CostGap, OperandSets, register_traits

_FIRST = ((0,),)


def _exact_division(op: Instruction) -> OperandSets:
    return _FIRST if op.result.type.kind in "fc" else ()


def _plain_sum(op: Instruction) -> OperandSets:
    return _FIRST if reducers_of(op.regions[0]) == ("add",) and is_identity_of(op.operands[1], "add") else ()


def _copies_result(op: Instruction) -> int:
    return 2 * op.result.type.nbytes


def _copies_update(op: Instruction) -> int:
    return 2 * op.operands[1].type.nbytes


_computes = partial(register_traits, batchable=True)
_no_arithmetic = partial(register_traits, flops=flops.none)
_elementwise = partial(_computes, elementwise=True, in_place=True, flops=flops.per_element)
_rearranges = partial(_no_arithmetic, rearranges=True, batchable=True)
_identity = partial(_no_arithmetic, identity=True, view=True)
_collective = partial(_no_arithmetic, collective=True)

# StableHLO's elementwise ops, then CHLO's, then the custom calls that JAX lowers two of those to on the CPU.
_elementwise("abs", "and", "atan2", "cbrt", "ceil", "clamp", "compare", "complex", "cosine", "exp2", "fma")
_elementwise("count_leading_zeros", "exponential", "exponential_minus_one", "floor", "imag", "is_finite")
_elementwise("log", "log2", "log_plus_one", "logistic", "maximum", "minimum", "not", "or", "popcnt", "power")
_elementwise("real", "reduce_precision", "remainder", "round_nearest_afz", "round_nearest_even", "rsqrt")
_elementwise("select", "shift_left", "shift_right_arithmetic", "shift_right_logical", "sign", "sine", "sqrt")
_elementwise("tan", "tanh", "xor")
_elementwise("add", "subtract", linear=((0, 1),))
_elementwise("multiply", linear=((0,), (1,)))
_elementwise("negate", linear=_FIRST)
_elementwise("divide", linear=_exact_division)
_elementwise("convert", flops=flops.none)
_elementwise("copy", identity=True, linear=_FIRST, flops=flops.none)
_elementwise("acos", "acosh", "asin", "asinh", "atan", "atanh", "bessel_i1e", "conj", "cosh", "digamma")
_elementwise("erf", "erf_inv", "erfc", "is_inf", "is_neg_inf", "is_pos_inf", "lgamma", "mulhi", "next_after")
_elementwise("polygamma", "sinh", "square", "zeta", "_asin_acos_kernel")
_elementwise("cpu_digamma_ffi", "cpu_lgamma_ffi", batchable=False)

_rearranges("broadcast_in_dim", "reshape", linear=_FIRST, view=True)
_rearranges("reverse", "transpose", linear=_FIRST)
_rearranges("slice", linear=_FIRST, bytes_accessed=_copies_result)
_rearranges("pad")
_rearranges("dynamic_slice", reduces=True, bytes_accessed=_copies_result)
_computes("concatenate", reads_context=True, flops=flops.none)
_computes(
    "dynamic_update_slice", reads_context=True, in_place=True, flops=flops.none, bytes_accessed=_copies_update
)
_computes("gather", reduces=True, indexed=True, flops=flops.none, bytes_accessed=_copies_result)
_computes("scatter", reduces=True, indexed=True, reads_context=True, in_place=True, flops=flops.scatter)

_computes("dot_general", matrix=True, reduces=True, flops=flops.dot)
_computes("ragged_dot", matrix=True, flops=flops.dot)
_computes("convolution", matrix=True, reduces=True, flops=flops.convolution)
_computes("reduce", reduces=True, linear=_plain_sum, flops=flops.reduce)
register_traits("reduce_window", flops=flops.reduce_window)
register_traits("select_and_scatter", flops=flops.select_and_scatter)
register_traits("scan", reads_context=True, flops=flops.scan)
register_traits("map", flops=flops.map_)
register_traits("top_k", flops=flops.top_k)
register_traits("rng", "rng_bit_generator", flops=flops.random_bits)
register_traits("sort", flops=flops.sort)
register_traits("fft", flops=flops.fft)
register_traits("cholesky", flops=flops.cholesky)
register_traits("triangular_solve", flops=flops.triangular_solve)

_no_arithmetic("constant", "bitcast_convert", "after_all", "create_token", "replica_id")
_no_arithmetic("iota", view=True)
_no_arithmetic("axis_index", "expect_replicated", DEBUG_LOG)
_no_arithmetic("partition_id", differs_by_device=True)
register_traits("rng", differs_by_device=True)
_no_arithmetic("infeed", "recv_from_host", differs_by_device=True, effect=True, cost_gap=HOST_TRANSFER)
_no_arithmetic("outfeed", "send_to_host", effect=True, cost_gap=HOST_TRANSFER)
register_traits("broadcast_in_dim", "constant", "iota", numpy_view="repeats")
register_traits("reshape", "reverse", "slice", "transpose", numpy_view="strides")

_identity("sharding_constraint", "reshard", "propagation_barrier", annotation=True)
_identity("optimization_barrier", *PLACEMENT_CALLS)
_no_arithmetic("sharding_group", effect=True)
_no_arithmetic("call", "case", "if", "manual", "while", control_flow=True)
_no_arithmetic("to_global", "to_local")

_collective("all_to_all", "collective_permute", "collective_reduce", "reduce_scatter")
_collective("ragged_all_to_all", in_place=True)
_collective("recv", effect=True)
_no_arithmetic("send", effect=True, bytes_accessed=flops.none)  # its bytes count once, where they arrive
_collective("all_gather", "collective_broadcast", same_for_group=True)
_collective("all_reduce", same_for_group=True, in_place=True)

# The importer expands these where their sizes and labels allow. The rest plan whole, and do not run.
_no_arithmetic("dynamic_pad", "real_dynamic_slice", "bitcast", "stochastic_convert")
register_traits("dynamic_conv", "einsum", "unary_einsum", cost_gap=CostGap("spmdsim has no formula for it"))
