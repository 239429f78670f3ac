"""Lets transformers' own from_pretrained load EXL3 checkpoints."""

from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.quantizers.auto import (
    AUTO_QUANTIZER_MAPPING,
    register_quantization_config,
    register_quantizer,
)
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from samebits import _native
from samebits.errors import InvalidArgument
from samebits.transformers.formats import require_loadable
from samebits.transformers.loading import load, usable_device

_METHOD = "exl3"


class Exl3Config(QuantizationConfigMixin):
    """The converter's notes. Each module's width and codebook come from its own tensors."""

    def __init__(self, **notes: Any) -> None:
        vars(self).update(notes, quant_method=_METHOD)


class Exl3Quantizer(HfQuantizer):
    """transformers would cast and fuse what it reads, so it is shown an empty model, which we then fill."""

    requires_calibration = True  # It cannot quantize.
    _device: Any = "cpu"

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.bfloat16  # Of the empty model. The stored embeddings decide.

    def update_device_map(self, device_map: Any) -> None:
        places = list(device_map.values()) if isinstance(device_map, dict) else [device_map or "cpu"]
        if len(set(places)) != 1:
            raise InvalidArgument("an EXL3 model is loaded onto one device, but device_map names several")
        self._device = usable_device(places[0])

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **options: Any) -> None:
        require_loadable(model.config)
        if not options.get("checkpoint_files"):
            raise InvalidArgument("an EXL3 model is loaded from safetensors files, not from a state_dict")
        files = [Path(file) for file in options["checkpoint_files"]]
        self._checkpoint = _native.Checkpoint(files[0].parent)
        if others := set(files) - set(self._checkpoint.files()):
            raise InvalidArgument(
                f"an EXL3 model is loaded from model.safetensors or its shards, not {min(others)}"
            )
        empty: dict[str, Any] = {
            "_modules": {},
            "all_tied_weights_keys": {},
            "_keys_to_ignore_on_load_unexpected": {""},
        }
        # It would look for the device of a parameter, to fetch kernels from the hub.
        empty |= {"_kernels_device": torch.device("cpu"), "_use_kernels": False}
        self._hidden = {name: getattr(model, name, False) for name in empty}
        vars(model).update(empty)

    def update_weight_conversions(self, weight_conversions: Any, model: object = None) -> list[Any]:
        return []

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **options: Any) -> PreTrainedModel:
        vars(model).update(vars(self).pop("_hidden"))
        return load(model, vars(self).pop("_checkpoint"), self._device, quant=None)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False


def register() -> None:
    """Another library's EXL3 loader keeps its place."""
    if _METHOD not in AUTO_QUANTIZER_MAPPING:
        register_quantization_config(_METHOD)(Exl3Config)
        register_quantizer(_METHOD)(Exl3Quantizer)
