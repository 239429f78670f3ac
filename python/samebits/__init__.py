"""LLM inference with the same bits in any batch, on a Hopper GPU or a CPU."""

# Loads Python's own libcrypto before the extension can load the system's, which conda's ssl module rejects.
import hashlib  # noqa: F401
import importlib
from typing import TYPE_CHECKING

from samebits._native import NUMERICS_VERSION, VERSION, EngineStats, ModelInfo
from samebits.audit.divergence import Divergence, kld
from samebits.audit.receipt import Receipt
from samebits.audit.replaying import Difference, Replay, replay
from samebits.audit.verification import Verification, verify
from samebits.engine.llm import LLM
from samebits.engine.request import Request, Settings
from samebits.engine.results import Generation, Interrupted, InvalidLogits, RunReport, Score
from samebits.errors import DeviceError, Error, InvalidArgument

__version__ = VERSION
__all__ = [
    "LLM",
    "NUMERICS_VERSION",
    "DeviceError",
    "Difference",
    "Divergence",
    "EngineStats",
    "Error",
    "Generation",
    "Interrupted",
    "InvalidArgument",
    "InvalidLogits",
    "ModelInfo",
    "Receipt",
    "Replay",
    "Request",
    "RunReport",
    "Score",
    "Settings",
    "Verification",
    "kld",
    "replay",
    "verify",
]

if TYPE_CHECKING:
    from samebits.ops import *  # noqa: F403
else:
    # Listed here so that asking for any other name does not import PyTorch.
    _OPS = """
        Call DenseWeight Exl3Weight Experts Fp8Weight Llama3Scaling MoeCaptures PageTable
        attention_segment_start attention_segments cache_write causal_conv conv_history_shape
        delta_history_shape delta_matrices_shape dense_gemm embedding exl3_decode exl3_input_exponent
        exl3_linears exl3_unpack_signs expand_blocks fp8_gemm fp8_grouped_gemm fp8_masked_gemm fp8_quantize
        fp8_quantize_weight gated_delta_net gated_norm greedy_choice hyper_gates hyper_inject hyper_mean
        hyper_mix index_prepare index_scores index_select last_call linear make_rope_table merge_partials
        moe moe_combine ngram_gate ngram_hash output_gate output_gate_quantize paged_attention resolve_slots
        rms_norm rms_norm_quantize rope rope_cache_write route sample sparse_attention sparse_partials swiglu
        swiglu_quantize topk
    """.split()  # noqa: SIM905

    def __getattr__(name: str) -> object:
        if name != "ops" and name not in _OPS:
            raise AttributeError(f"module 'samebits' has no attribute {name!r}")
        ops = importlib.import_module("samebits.ops")
        globals().update({op: getattr(ops, op) for op in _OPS})
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_OPS})
