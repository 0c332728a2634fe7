"""The work of fused attention kernels, from their shapes and settings. Most carry no cost estimate."""

import base64
import math
import re
from functools import lru_cache
from typing import NamedTuple

from spmdsim.ir.backend_config import json_field
from spmdsim.ir.instruction import Instruction

_CAUSAL_MASKS = range(2, 6)  # of Transformer Engine's NVTE_Mask_Type
_PALLAS_NAME = re.compile(r"(splash_m[hq]a|flash_mha_bwd)_(fwd|dq|dkv)|^_flash_attention_kernel")
_BLOCK = re.compile(r'block_(q|kv)(?:_dq|_dkv)?\\*":\s*(\d+)')
_SEQUENCE_MINOR = re.compile(r'([qkv])_layout\\*":\s*2')


class Matmuls(NamedTuple):
    """How many matmuls of the scores' size run over the keys' width, and how many over the values'."""

    keys: int
    values: int


# What each kernel runs, and what of that is no repeat: a backward pass computes the scores again.
_PASSES = {
    "fwd": (Matmuls(1, 1), Matmuls(1, 1)),
    "bwd": (Matmuls(3, 2), Matmuls(2, 2)),
    "dkv": (Matmuls(2, 2), Matmuls(1, 2)),
    "dq": (Matmuls(2, 1), Matmuls(1, 0)),
}


class Attention(NamedTuple):
    stage: str
    """A key of `_PASSES`."""
    key_width: int
    value_width: int
    scores: int
    """Those that the mask leaves, in all heads and sequences."""
    masked_scores: int = 0
    """Those that are computed only because they share a block with the others."""
    streamed_bytes: int = 0
    """For each block of one sequence, the other is read again. Zero if the blocks are unknown."""

    @property
    def flops(self) -> int:
        return (self.scores + self.masked_scores) * self._per_score(_PASSES[self.stage][0])

    @property
    def model_flops(self) -> int:
        return self.scores * self._per_score(_PASSES[self.stage][1])

    def _per_score(self, matmuls: Matmuls) -> int:
        return 2 * (matmuls.keys * self.key_width + matmuls.values * self.value_width)


def cudnn(op: Instruction) -> Attention | None:
    """What `jax.nn.dot_product_attention` calls."""
    config = json_field(op.attrs.get("backend_config", ""), "cudnn_fmha_backend_config") or {}
    sizes = config.get("intermediate_tensor_shape", {}).get("dimensions")
    is_sparse = int(config.get("sliding_window_length", 0)) or int(config.get("max_seg_per_batch", 1)) > 1
    if not sizes or is_sparse:
        return None
    scores = math.prod(map(int, sizes)) // (2 if "CAUSAL" in config.get("mask_type", "") else 1)
    keys, values = op.operands[0].shape[-1], op.operands[2].shape[-1]
    return Attention("bwd" if "Backward" in op.key else "fwd", keys, values, scores)


def transformer_engine(op: Instruction) -> Attention | None:
    config = dict(op.attrs.get("config", ()))
    sizes = [config.get(key, 0) for key in ("input_batch", "attn_heads", "q_max_seqlen", "kv_max_seqlen")]
    keys, values = (config.get(key, config.get("head_dim", 0)) for key in ("qk_head_dim", "v_head_dim"))
    is_sparse = config.get("window_size_left", -1) >= 0 or config.get("max_segments_per_seq", 1) > 1
    if is_sparse or not all([*sizes, keys, values]):
        return None
    scores = math.prod(sizes) // (2 if config.get("mask_type") in _CAUSAL_MASKS else 1)
    return Attention("fwd" if "forward" in op.key else "bwd", keys, values, scores)


def pallas(op: Instruction) -> Attention | None:
    """JAX's splash attention and flash attention for TPUs, which are known by their names."""
    written = op.origin or op  # a compiled module keeps only the scope
    named = _PALLAS_NAME.search(f"{written.attrs.get('kernel_name', '')} {written.location.scope} {op.name}")
    floats = [value.type for value in op.operands if value.type.kind == "f"]
    arrays = [type.shape for type in floats[:3]]
    if not named or len(arrays) < 3 or not all(len(shape) >= 2 and all(shape) for shape in arrays):
        return None
    settings = op.frontend.get("kernel_metadata", "")
    flipped = _SEQUENCE_MINOR.findall(settings)
    (rows, keys), (columns, _), (_, values) = (
        shape[:-3:-1] if name in flipped else shape[-2:] for name, shape in zip("qkv", arrays)
    )
    is_splash, stage = named[0].startswith("splash"), named[2] or "fwd"
    if stage == "dkv" and any(value.type.rank > len(arrays[0]) for value in op.results):
        stage = "bwd"  # the fused kernel also returns dq, once for each block of keys
    scores = computed = rows * columns
    # The forward kernel's settings list the others' blocks too, after its own.
    blocks = {name: int(size) for name, size in reversed(_BLOCK.findall(settings))}
    if _computes_a_mask(op.attrs.get("backend_config", "")):
        # Blocks on the diagonal are computed whole.
        scores, computed = scores // 2, min(scores, (scores + rows * max(blocks.values(), default=0)) // 2)
        if is_splash and len(blocks) == 2 and op.operands[0].type.rank == 3:  # a window narrows the grid
            computed = min(computed, math.prod([*op.operands[0].shape[1:], *blocks.values()]))
    heads, scores = math.prod(arrays[0][:-2]), min(scores, computed)
    held = blocks.get("q" if stage in ("fwd", "dq") else "kv", 0)
    streamed = heads * computed // held * (keys + values) * floats[0].with_shape(()).nbytes if held else 0
    return Attention(stage, keys, values, heads * scores, heads * (computed - scores), streamed)


@lru_cache(maxsize=64)
def _computes_a_mask(config: str) -> bool:
    """A causal or a local mask compares positions, and nothing else in these kernels counts them out."""
    try:
        return b"iota" in base64.b64decode(json_field(config, "custom_call_config", "body"))
    except (TypeError, ValueError):
        return False
