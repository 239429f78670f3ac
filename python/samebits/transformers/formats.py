"""What a config says of quantization. Which modules are quantized is never taken from it."""

import json
import re
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers import PreTrainedConfig

from samebits import _native
from samebits.errors import InvalidArgument

HALF_TYPES = (torch.bfloat16, torch.float16)
FLOAT_TYPES = (torch.float32, *HALF_TYPES)
BLOCK = 128
_FP8_METHODS = ("fp8", "compressed-tensors")

# Small matrices whose errors matter much, as in the engine.
_NEVER_QUANTIZED = {"gate", "router", "shared_expert_gate", "in_proj_a", "in_proj_b", "index_qk_proj"}


def blocks(size: int) -> int:
    return -(-size // BLOCK)


def _scheme(config: PreTrainedConfig) -> dict[str, Any]:
    return dict(getattr(config, "quantization_config", None) or {})


@dataclass(frozen=True)
class Formats:
    exl3: bool
    ue8m0: bool
    quantizes: bool

    @classmethod
    def of(cls, config: PreTrainedConfig, quant: str | None) -> Self:
        if quant not in (None, "fp8"):
            raise InvalidArgument(f"quant must be 'fp8' or None, not {quant!r}")
        scheme = _scheme(config)
        tail = getattr(config, "hybrid_tr3_tail", None)
        in_pieces = isinstance(tail, dict) and tail.get("format") == "exl3-trellis"
        exl3 = in_pieces or scheme.get("quant_method") == "exl3"
        if quant and exl3:
            raise InvalidArgument("an EXL3 model is already quantized, and cannot be quantized to fp8")
        return cls(exl3, scheme.get("scale_fmt") == "ue8m0", quant is not None)

    def quantizes_module(self, path: str) -> bool:
        in_a_layer = re.search(r"(^|\.)\d+\.", path) is not None
        return self.quantizes and in_a_layer and path.rpartition(".")[2] not in _NEVER_QUANTIZED

    def note_in(self, config: PreTrainedConfig, unquantized: list[str]) -> None:
        """So that save_pretrained's config describes the FP8 tensors that it writes."""
        stored = getattr(config, "quantization_config", None)
        # An object is that of one of transformers' own quantizers.
        if not stored or (isinstance(stored, dict) and stored.get("quant_method") in _FP8_METHODS):
            scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
            config.quantization_config = scheme | {
                "weight_block_size": [BLOCK, BLOCK],
                "modules_to_not_convert": unquantized,
                **({"scale_fmt": "ue8m0"} if self.ue8m0 else {}),
            }


def scheme_options(config: PreTrainedConfig) -> str:
    """As the engine's reader takes them."""
    sections = {
        "quantization_config": _scheme(config) or None,
        "hybrid_tr3_tail": getattr(config, "hybrid_tr3_tail", None),
    }
    try:
        return json.dumps(sections, allow_nan=False, default=str)
    except ValueError as error:
        raise InvalidArgument(f"config.json: quantization_config is not valid JSON: {error}") from error


def require_loadable(config: PreTrainedConfig) -> None:
    _native.check_scheme(scheme_options(config))
