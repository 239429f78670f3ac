"""Finds a model's folder, on disk or on the Hugging Face hub."""

import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from samebits import _native
from samebits.errors import InvalidArgument
from samebits.files.json_files import read_settings
from samebits.files.model_files import BESIDE_TOKENIZER

ModelName = str | os.PathLike[str]

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Source(os.PathLike[str]):
    """Where a model's files came from."""

    name: str
    """As the caller gave it."""
    folder: Path
    """Absolute."""
    commit: str | None = None
    """None unless `name` is a hub id."""

    def __fspath__(self) -> str:
        return os.fspath(self.folder)

    def findable_name(self) -> str:
        """The name, unless it is a relative path that no longer leads to the folder."""
        leads_there = os.path.realpath(os.path.expanduser(self.name)) == os.fspath(self.folder)
        return self.name if self.commit or leads_there else os.fspath(self.folder)


def locate(
    model: ModelName,
    revision: str | None = None,
    *,
    check: Callable[[Path], object] = _native.check_config,
    tokenizer: bool = True,
    weights: bool = True,
) -> Source:
    """A folder that exists wins over a hub id of the same name. A path object is never a hub id.

    Args:
        check: Gets a hub model's folder before its weights are fetched, to refuse an unsupported config.
        tokenizer, weights: Whether to fetch those from the hub.
    """
    if isinstance(model, Source) and revision is None:
        return model
    name, path = os.fspath(model), Path(os.path.expanduser(model))
    if name and os.path.isdir(path):
        if revision is not None:
            raise InvalidArgument(f"revision {revision!r} needs a hub id, but {name} is a folder")
        return Source(name, path.resolve())
    if os.path.isfile(path):
        raise InvalidArgument(f"{path} is a file: give the folder that holds config.json and the weights")
    if not isinstance(model, str) or not _HUB_ID.fullmatch(model):
        raise InvalidArgument(f"there is no folder {name!r}")

    from samebits.files.hub_snapshot import HubSnapshot  # Slow to import, and a local model never needs it.

    snapshot, show_progress = HubSnapshot(model, revision), sys.stderr.isatty()
    if weights:
        check(snapshot.folder)
    # In this order, a cache that has tokenizer.json or the weights also has the files that modify them.
    snapshot.fetch_if_present(["generation_config.json", *(BESIDE_TOKENIZER if tokenizer else [])])
    if tokenizer:
        snapshot.fetch_if_present(["tokenizer.json"], must_know=True)
    if weights and not snapshot.fetch_if_present([_SINGLE_FILE], show_progress):
        snapshot.fetch([_INDEX])
        snapshot.fetch(_native.shard_names(snapshot.folder / _INDEX), show_progress)
    # exllamav3 keeps a quantized n-gram table in a file that the index does not list.
    if weights and _is_exl3_with_ngrams(read_settings(snapshot.folder / "config.json")):
        snapshot.fetch_if_present(["ngram_embedding.safetensors"], show_progress)
    return Source(model, snapshot.folder.resolve(), snapshot.commit)


def _is_exl3_with_ngrams(config: dict[str, object]) -> bool:
    scheme = config.get("quantization_config")
    is_exl3 = isinstance(scheme, dict) and scheme.get("quant_method") == "exl3"
    return is_exl3 and str(config.get("model_type")).startswith("qwen4_exp")
