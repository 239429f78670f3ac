"""Finds a model's folder, on disk or on the Hugging Face hub."""

import os
import re
import sys
from pathlib import Path

from samebits import _native
from samebits.errors import InvalidArgument
from samebits.json_files import read_settings

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    _INDEX,
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]


def model_folder(model: str | os.PathLike[str]) -> Path:
    """A folder that exists wins over a hub id of the same name. A path object is never a hub id."""
    path = Path(os.path.expanduser(model))
    if model and path.is_dir():
        return path
    if path.is_file():
        raise InvalidArgument(f"{path} is a file: give the folder that holds config.json and the weights")
    if not isinstance(model, str) or not _HUB_ID.fullmatch(model):
        raise InvalidArgument(f"there is no folder {os.fspath(model)!r}")
    return _download(model)


def _is_exl3_with_ngrams(config: dict[str, object]) -> bool:
    scheme = config.get("quantization_config")
    is_exl3 = isinstance(scheme, dict) and scheme.get("quant_method") == "exl3"
    return is_exl3 and str(config.get("model_type")).startswith("qwen4_exp")


def _download(hub_id: str) -> Path:
    # An unsupported model is refused before its weights are fetched.
    folder = _fetch(hub_id, _SMALL_FILES, revision=None, show_progress=False)
    _native.check_config(folder)
    weight_map = read_settings(folder / _INDEX).get("weight_map")
    shards = (
        sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else ["model.safetensors"]
    )
    # exllamav3 keeps a quantized n-gram table in a file that the index does not list.
    if _is_exl3_with_ngrams(read_settings(folder / "config.json")):
        shards.append("ngram_embedding.safetensors")
    if all((folder / shard).is_file() for shard in shards):
        return folder
    # A snapshot's folder is named after its commit.
    return _fetch(hub_id, shards, revision=folder.name, show_progress=sys.stderr.isatty())


def _fetch(hub_id: str, files: list[str], revision: str | None, show_progress: bool) -> Path:
    # Slow to import, and a local model never needs them.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    hide_bars = not show_progress and not are_progress_bars_disabled()
    if hide_bars:
        disable_progress_bars()
    try:
        return Path(snapshot_download(hub_id, allow_patterns=files, revision=revision))
    except Exception as error:  # The hub client passes on the errors of whichever HTTP library it uses.
        cause = " ".join(str(error).split())
        raise InvalidArgument(
            f"{hub_id} is not a folder, and fetching it from the hub failed: {cause}"
        ) from error
    finally:
        if hide_bars:
            enable_progress_bars()
