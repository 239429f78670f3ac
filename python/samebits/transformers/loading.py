"""Fills a model that has no memory yet from a checkpoint, one module at a time."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from samebits import _native
from samebits.errors import DeviceError, InvalidArgument
from samebits.files.hub import locate
from samebits.files.json_files import read_settings
from samebits.one_line import one_line
from samebits.transformers import replacements
from samebits.transformers.config_sizes import refuse_large_sizes
from samebits.transformers.experts import Router, StackedExperts
from samebits.transformers.formats import HALF_TYPES, require_loadable
from samebits.transformers.layers import RmsNorm
from samebits.transformers.linear import Linear, TransposedLinear
from samebits.transformers.module import frozen
from samebits.transformers.patching import children_first, patch_own, replace
from samebits.transformers.weight_reader import WeightReader


def from_pretrained(
    model: str | os.PathLike[str],
    *,
    device: str | torch.device = "cpu",
    quant: str | None = None,
    revision: str | None = None,
) -> PreTrainedModel:
    """A patched causal language model, from an f32, 16-bit, block-FP8 or EXL3 checkpoint.

    `model` is a folder or a Hugging Face id. Quantized weights stay as they are stored, and no code from the
    checkpoint runs. `quant="fp8"` quantizes 16-bit matrices as they are read.
    """
    place = usable_device(device)
    folder = locate(model, revision, check=_config, tokenizer=False).folder
    empty = empty_model(folder)
    empty.config.name_or_path = os.fspath(model)
    return load(empty, _native.Checkpoint(folder), place, quant)


def usable_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InvalidArgument(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise DeviceError(f"PyTorch finds no GPU {device}")
    return device


@contextlib.contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each architecture validates in its own way.
        raise InvalidArgument(f"{path} is refused by transformers: {one_line(error)}") from error


def _config(folder: Path) -> PreTrainedConfig:
    path = folder / "config.json"
    if not os.path.lexists(path):
        raise InvalidArgument(f"{folder} has no config.json")
    settings = read_settings(path)
    if str(kind := settings.get("model_type")) not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise InvalidArgument(f"{path} has model_type {kind!r}, which is no causal model of transformers")
    refuse_large_sizes(settings, path)
    with _refusing(path):
        config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    require_loadable(config)
    return config


def empty_model(folder: Path) -> PreTrainedModel:
    """The checkpoint's architecture on the meta device."""
    config = _config(folder)
    with _refusing(folder / "config.json"), torch.device("meta"):
        # A config could otherwise name implementations, which transformers would fetch from the hub.
        model: PreTrainedModel = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            config,
            dtype=torch.bfloat16,
            trust_remote_code=False,
            attn_implementation=None,
            experts_implementation=None,
        )
    if scheme := getattr(config, "quantization_config", None):
        model.config.quantization_config = scheme  # The text model of a multimodal config lacks it.
    if read_settings(path := folder / "generation_config.json"):
        with _refusing(path):
            model.generation_config = GenerationConfig.from_pretrained(folder)
    else:  # The parsed config has lost such options as repetition_penalty.
        with _refusing(path := folder / "config.json"):
            model.generation_config = GenerationConfig.from_model_config(read_settings(path))
    return model


def load(
    model: PreTrainedModel, checkpoint: _native.Checkpoint, device: torch.device, quant: str | None
) -> PreTrainedModel:
    """Fills a model on the meta device, and patches it."""
    Loader(model, checkpoint, device, quant).load()
    patch_own(model, quant)
    return model


class Loader:
    def __init__(
        self,
        model: PreTrainedModel,
        checkpoint: _native.Checkpoint,
        device: torch.device,
        quant: str | None = None,
    ) -> None:
        self.model: Any = model
        self.checkpoint = checkpoint
        self.device = device
        embedding = model.get_input_embeddings()
        path = next(path for path, module in model.named_modules() if module is embedding)
        self._root = next(
            (root for root in self._roots() if checkpoint.untaken(self._under(root, path))), None
        )
        self._renamed: dict[str, str] = {}
        # Of two tied tensors, a checkpoint may have kept either.
        for head, source in model.all_tied_weights_keys.items():
            if self._root is None and source == f"{path}.weight" and head in checkpoint:
                self._renamed[source] = head
        embeddings = self.stored_name(f"{path}.weight").removesuffix(".weight")
        self.reader = WeightReader(checkpoint, model.config, quant, embeddings)

    def _roots(self) -> list[str]:
        base = self.model.base_model_prefix
        return [f"{base}.", f"{base}.language_model.", ""]

    def _under(self, root: str, path: str) -> str:
        return f"{root}{path.removeprefix(f'{self.model.base_model_prefix}.')}."

    def stored_name(self, path: str) -> str:
        """Checkpoints differ in what they put before the decoder's names."""
        base = f"{self.model.base_model_prefix}."
        if self._root is None or not (path.startswith(base) or self.model.base_model is self.model):
            return self._renamed.get(path, path)
        return self._root + path.removeprefix(base)

    def load(self) -> None:
        model = self.model
        model.config.dtype = self.reader.dtype
        model._weight_conversions = []  # Tensors are saved as they are held.
        self._compute_buffers()
        tied = self._tied_modules()
        for owner, name, path in children_first(model):
            if path not in tied:
                self._load_module(owner, name, path)
        self._load_tensors(model, "")
        for path, source in tied.items():
            self._tie(path, source)
        for name in self.checkpoint.untaken(""):
            if name.endswith("rotary_emb.inv_freq") or name.startswith("mtp.") or ".visual." in name:
                self.checkpoint.skip(name)
        self.checkpoint.finish()
        model.eval()

    def _dtype_for(self, empty: torch.Tensor) -> torch.dtype:
        return self.reader.dtype if empty.dtype in HALF_TYPES else empty.dtype

    def _compute_buffers(self) -> None:
        """Those that are never stored, such as RoPE's frequencies."""
        for path, buffer in list(self.model.named_non_persistent_buffers()):
            owner, _, name = path.rpartition(".")
            room = torch.empty_like(buffer, dtype=self._dtype_for(buffer), device=self.device)
            setattr(self.model.get_submodule(owner), name, room)
        self.model.initialize_weights()

    def _tied_modules(self) -> dict[str, str]:
        """As in transformers and exllamav3, a stored head that differs counts though it is tied."""
        keys = self.model.all_tied_weights_keys
        if any(self._is_its_own(name, source) for name, source in keys.items()):
            self.model.config.tie_word_embeddings = False
            self.model.all_tied_weights_keys = {}
            return {}
        return {name.removesuffix(".weight"): source for name, source in keys.items()}

    def _is_its_own(self, name: str, source: str) -> bool:
        matrices, peek = self.reader.matrices, self.checkpoint.peek
        is_copy = name in self.checkpoint and matrices.same_values(peek(name), peek(self.stored_name(source)))
        return matrices.holds(name.removesuffix(".weight")) and not is_copy

    def _tie(self, path: str, source: str) -> None:
        module, weight = self.model.get_submodule(path), self.model.get_parameter(source)
        self.checkpoint.skip(f"{path}.weight")
        module.weight = weight
        self._load_tensors(module, f"{path}.")

    def _load_module(self, owner: nn.Module, name: str, path: str) -> None:
        empty: Any = replacements.replacement(owner, name)
        if type(empty) in (Linear, Router):
            layer = self.linear(path, empty)
            replace(
                owner, name, layer if type(empty) is Linear else Router(layer, empty.k, empty.renormalize)
            )
        elif type(empty) is TransposedLinear and self._is_fp8(path):
            layer = self.linear(path, empty)
            replace(
                owner,
                name,
                TransposedLinear.fp8(layer.weight, layer.weight_scale_inv, layer.bias, layer.ue8m0),
            )
        elif isinstance(empty, StackedExperts):
            replace(owner, name, self.experts(path, empty))
        else:
            self._load_tensors(getattr(owner, name), f"{path}.", as_stored=isinstance(empty, RmsNorm))

    def _is_fp8(self, path: str) -> bool:
        return self.checkpoint.peek(self.stored_name(f"{path}.weight")).dtype == "e4m3"

    def stored(self, path: str, empty: Linear) -> _native.StoredMatrix:
        name = self.stored_name(path)
        return self.reader.matrices.matrix(
            name, empty.out_features, empty.in_features, empty.bias is not None
        )

    def linear(self, path: str, empty: Linear) -> Linear:
        return self.reader.linear(self.stored(path, empty), path, self.device)

    def experts(self, path: str, empty: StackedExperts) -> nn.Module:
        count, hidden, intermediate = empty.down_proj.shape
        name = self.stored_name(path)
        return self.reader.experts(name, count, hidden, intermediate, self.device, empty.activation)

    def _joined(self, prefix: str, name: str, empty: torch.Tensor) -> torch.Tensor:
        """A table that is stored in shards of rows, as one of n-grams is."""
        table = torch.empty_like(empty, dtype=self._dtype_for(empty), device=self.device)
        index, rest = 0, table
        while len(rest):
            shard = f"{prefix}shard_{index}.{name}"
            rows = min([len(rest), *self.checkpoint.peek(shard).shape[:1]])
            rest[:rows] = self.reader.tensor(shard, rest[:rows])
            index, rest = index + 1, rest[rows:]
        return table

    def _load_tensors(self, module: nn.Module, prefix: str, as_stored: bool = False) -> None:
        """Its own tensors that are still empty. PyTorch's code needs its parameters in one dtype."""
        for name, empty in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if not empty.is_meta:
                continue
            if self.stored_name(f"{prefix}shard_0.{name}") in self.checkpoint:
                tensor = self._joined(self.stored_name(prefix), name, empty)
            else:
                stored = self.reader.tensor(self.stored_name(prefix + name), empty)
                tensor = stored.to(self.device, stored.dtype if as_stored else self._dtype_for(empty))
            setattr(module, name, frozen(tensor) if isinstance(empty, nn.Parameter) else tensor)
