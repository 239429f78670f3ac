"""Finds a model's folder, on disk or on the Hugging Face hub."""

import os
import re
import sys
from pathlib import Path

from samebits import _native
from samebits.errors import InvalidArgument
from samebits.json_files import read_settings
from samebits.weight_files import INDEX, weight_files

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_SMALL_FILES = [
    INDEX,
    "chat_template.jinja",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]


def model_folder(model: str | os.PathLike[str]) -> Path:
    """A folder that exists wins over a hub id of the same name. A path object is never a hub id."""
    path = Path(os.path.expanduser(model))
    if model and os.path.isdir(path):
        return path
    if os.path.isfile(path):
        raise InvalidArgument(f"{path} is a file: give the folder that holds config.json and the weights")
    if not isinstance(model, str) or not _HUB_ID.fullmatch(model):
        raise InvalidArgument(f"there is no folder {os.fspath(model)!r}")
    return _download(model)


def _is_exl3_with_ngrams(config: dict[str, object]) -> bool:
    scheme = config.get("quantization_config")
    is_exl3 = isinstance(scheme, dict) and scheme.get("quant_method") == "exl3"
    return is_exl3 and str(config.get("model_type")).startswith("qwen4_exp")


def _download(hub_id: str) -> Path:
    from samebits.hub_snapshot import HubSnapshot  # Slow to import, and a local model never needs it.

    snapshot = HubSnapshot(hub_id)
    snapshot.fetch_if_listed(_SMALL_FILES)
    _native.check_config(snapshot.folder)  # An unsupported model is refused before its weights are fetched.
    snapshot.fetch(weight_files(snapshot.folder), sys.stderr.isatty())
    # exllamav3 keeps a quantized n-gram table in a file that the index does not list.
    if _is_exl3_with_ngrams(read_settings(snapshot.folder / "config.json")):
        snapshot.fetch_if_listed(["ngram_embedding.safetensors"], sys.stderr.isatty())
    return snapshot.folder
