"""An engine for a model that exists only in memory."""

import json
import math
import struct
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samebits.engine.llm import LLM
from samebits.errors import InvalidArgument

_STORED_AS = {"torch.float32": ("F32", 4), "torch.bfloat16": ("BF16", 2), "torch.float16": ("F16", 2)}


def blank_llm(config: Mapping[str, Any], tensors: Mapping[str, Any], **options: Any) -> LLM:
    """It has no tokenizer, and until `update_weights` zeros in the place of these PyTorch tensors."""
    header, end = {}, 0
    for name, tensor in tensors.items():
        if str(tensor.dtype) not in _STORED_AS:
            raise InvalidArgument(f"tensor {name} is {tensor.dtype}, but must be f32, bf16 or f16")
        dtype, size = _STORED_AS[str(tensor.dtype)]
        start, end = end, end + size * math.prod(tensor.shape)
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        with Path(folder, "model.safetensors").open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(file.tell() + end)  # A hole, which takes no room on the disk.
        return LLM(Path(folder), copy_weights=True, **options)
