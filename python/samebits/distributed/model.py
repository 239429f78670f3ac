"""A whole model of transformers, with each rank holding its share."""

import os
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist
from transformers import PreTrainedModel

from samebits import _native
from samebits.distributed.loader import ShareLoader
from samebits.distributed.lockstep import from_each_rank, keep_in_lockstep, require_same
from samebits.distributed.ranks import Ranks
from samebits.errors import Error, InvalidArgument
from samebits.files.hub import locate
from samebits.transformers import attention, loading, rope
from samebits.transformers.patching import patch_own

_MODEL_TYPES = ("llama", "qwen2", "qwen3", "qwen3_moe")


def from_pretrained(
    model: str | os.PathLike[str],
    group: dist.ProcessGroup | Ranks | None = None,
    *,
    device: str | torch.device = "cpu",
    quant: str | None = None,
    revision: str | None = None,
) -> PreTrainedModel:
    """As `samebits.transformers.from_pretrained`, but it reads and keeps only this rank's share.

    Every rank of `group` calls it, and then calls the model with the same inputs. Each gets the whole result,
    with the bits that one rank gives. The model's `ranks` counts the bytes that it receives.
    """
    ranks = group if isinstance(group, Ranks) else Ranks(group)
    place = loading.usable_device(device)
    ranks.carrier(place)
    # A bad tensor is seen only by the rank that reads it, and the others must not be left waiting.
    try:
        loaded = _load_share(model, ranks, place, quant, revision)
    except Exception:
        from_each_rank(1, ranks, place)
        raise
    if 1 in (failed := from_each_rank(0, ranks, place)):
        raise Error(f"rank {failed.index(1)} could not load its share of {os.fspath(model)}")
    require_same("config and quant", [loaded.config.to_json_string(), quant], ranks, place)
    keep_in_lockstep(loaded, ranks)
    vars(loaded).update(save_pretrained=_refuse_to_save)
    return loaded


def _shardable_model(folder: Path) -> PreTrainedModel:
    model = loading.empty_model(folder)
    if (kind := model.config.model_type) not in _MODEL_TYPES:
        raise InvalidArgument(f"model_type {kind!r} cannot be sharded: only {', '.join(_MODEL_TYPES)} can")
    if reason := attention.why_unsupported(model) or rope.why_unsupported(model.config):
        raise InvalidArgument(f"the model cannot be sharded: {reason}")
    return model


def _load_share(
    name: str | os.PathLike[str], ranks: Ranks, device: torch.device, quant: str | None, revision: str | None
) -> PreTrainedModel:
    folder = locate(name, revision, check=_shardable_model, tokenizer=False).folder
    model = _shardable_model(folder)
    ShareLoader(model, _native.Checkpoint(folder), device, quant, ranks).load()
    if not (report := patch_own(model, quant)).exact:
        left = next((f"{path}: {why}" for path, why in report.left.items()), "it has modules from elsewhere")
        raise InvalidArgument(f"the model cannot be sharded, since a part would run in PyTorch: {left}")
    model.config.name_or_path = os.fspath(name)
    return model


def _refuse_to_save(*_args: object, **_options: object) -> NoReturn:
    raise InvalidArgument("a sharded model cannot be saved: each rank holds only its share")
