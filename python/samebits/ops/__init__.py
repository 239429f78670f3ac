"""Every op on PyTorch's tensors, also at `samebits.NAME`. Importing this registers `torch.ops.samebits`.

An op runs where its tensors live, on the current stream. A backward pass through it raises. `out=` takes
memory to write to, and `variant=` forces a kernel, which changes no bit. docs/pytorch.md says more.
"""

from samebits.ops import _requirement  # noqa: F401
from samebits.ops._op import Call, last_call
from samebits.ops.activation import output_gate, output_gate_quantize, swiglu, swiglu_quantize
from samebits.ops.attention import cache_write, paged_attention
from samebits.ops.deltanet import (
    causal_conv,
    conv_history_shape,
    delta_history_shape,
    delta_matrices_shape,
    gated_delta_net,
    gated_norm,
)
from samebits.ops.exl3 import exl3_decode, exl3_input_exponent, exl3_unpack_signs
from samebits.ops.experts import Experts, MoeCaptures, moe, moe_combine
from samebits.ops.fp8 import fp8_gemm, fp8_grouped_gemm, fp8_masked_gemm, fp8_quantize, fp8_quantize_weight
from samebits.ops.hyper import hyper_gates, hyper_inject, hyper_mean, hyper_mix
from samebits.ops.indexer import index_prepare, index_scores, index_select
from samebits.ops.layers import dense_gemm, embedding, exl3_linears, linear
from samebits.ops.ngram import ngram_gate, ngram_hash
from samebits.ops.norm import rms_norm, rms_norm_quantize
from samebits.ops.rotary import Llama3Scaling, make_rope_table, rope, rope_cache_write
from samebits.ops.selection import greedy_choice, route, sample, topk
from samebits.ops.sparse import (
    PageTable,
    attention_segment_start,
    attention_segments,
    expand_blocks,
    merge_partials,
    resolve_slots,
    sparse_attention,
    sparse_partials,
)
from samebits.ops.weights import DenseWeight, Exl3Weight, Fp8Weight

__all__ = [
    "Call",
    "DenseWeight",
    "Exl3Weight",
    "Experts",
    "Fp8Weight",
    "Llama3Scaling",
    "MoeCaptures",
    "PageTable",
    "attention_segment_start",
    "attention_segments",
    "cache_write",
    "causal_conv",
    "conv_history_shape",
    "delta_history_shape",
    "delta_matrices_shape",
    "dense_gemm",
    "embedding",
    "exl3_decode",
    "exl3_input_exponent",
    "exl3_linears",
    "exl3_unpack_signs",
    "expand_blocks",
    "fp8_gemm",
    "fp8_grouped_gemm",
    "fp8_masked_gemm",
    "fp8_quantize",
    "fp8_quantize_weight",
    "gated_delta_net",
    "gated_norm",
    "greedy_choice",
    "hyper_gates",
    "hyper_inject",
    "hyper_mean",
    "hyper_mix",
    "index_prepare",
    "index_scores",
    "index_select",
    "last_call",
    "linear",
    "make_rope_table",
    "merge_partials",
    "moe",
    "moe_combine",
    "ngram_gate",
    "ngram_hash",
    "output_gate",
    "output_gate_quantize",
    "paged_attention",
    "resolve_slots",
    "rms_norm",
    "rms_norm_quantize",
    "rope",
    "rope_cache_write",
    "route",
    "sample",
    "sparse_attention",
    "sparse_partials",
    "swiglu",
    "swiglu_quantize",
    "topk",
]
