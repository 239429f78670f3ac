"""Turns a model's modules into trainable ones."""

from typing import Any

import torch
from torch import nn

from samebits.transformers import attention
from samebits.transformers.formats import HALF_TYPES, Formats
from samebits.transformers.methods import OwnMethod
from samebits.transformers.module import Module
from samebits.transformers.ownership import make_own
from samebits.transformers.recording import record_routers
from samebits.transformers.report import Report
from samebits.transformers.resizing import resize_token_embeddings
from samebits.transformers.training.attention import RopeTable
from samebits.transformers.training.experts import Experts
from samebits.transformers.training.layers import Linear, RmsNorm
from samebits.transformers.training.module import Trainable
from samebits.transformers.training.recognition import new_classes
from samebits.transformers.training.sequences import prepare_trainable_inputs

# They give f32, as the head does: all but the last are added to the residual stream.
_WIDE = ("o_proj", "out_proj", "down_proj", "shared_expert_gate")


def patch_trainable(model: Any, quant: str | None) -> Report:
    classes = new_classes(model)
    formats = Formats.of(model.config, quant)
    _separate_modules(model)
    dtype = model.get_input_embeddings().weight.dtype
    for path, kind in classes.items():
        if kind is RopeTable:
            model.set_submodule(path, _rope_table(model))
        else:
            _change_class(model.get_submodule(path), kind, dtype)

    for path, module in model.named_modules():
        name = path.rpartition(".")[2]
        if isinstance(module, Linear | Experts):
            module.fp8 = formats.quantizes_module(path)
        if isinstance(module, Linear) and (name in _WIDE or name == path):
            module.out_dtype = torch.float32
        if isinstance(module, RmsNorm):
            module.reads_residual = name not in ("q_norm", "k_norm")
    _add_hooks(model)
    moved = {path: module.description for path, module in model.named_modules() if isinstance(module, Module)}
    return Report(moved, {}, exact=True)


def _separate_modules(model: nn.Module) -> None:
    """The parameters stay the same objects even if they are shared, since an optimizer may hold them."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    make_own(model)
    for path, parameter in parameters.items():
        owner, _, name = path.rpartition(".")
        model.get_submodule(owner)._parameters[name] = parameter


def _rope_table(model: Any) -> RopeTable:
    head_size = next(filter(attention.is_attention, model.modules())).head_dim
    share = model.config.rope_parameters.get("partial_rotary_factor", 1)
    return RopeTable(model.config, int(head_size * share)).to(model.device)


def _change_class(module: nn.Module, kind: type[Module], dtype: torch.dtype) -> None:
    module.__class__ = kind
    vars(module).pop("forward", None)  # That of a kernel from the hub.
    if isinstance(module, Trainable):
        module.model_dtype = dtype
        if dtype in HALF_TYPES:
            own = module.named_parameters(recurse=False)
            module.unrounded = frozenset(name for name, held in own if held.dtype != dtype)


def _add_hooks(model: Any) -> None:
    model.config._attn_implementation = attention.NAME
    decoder = model.base_model
    if prepare_trainable_inputs not in decoder._forward_pre_hooks.values():
        decoder.register_forward_pre_hook(prepare_trainable_inputs, with_kwargs=True)
    record_routers(model)
    vars(model)["_resize_token_embeddings"] = OwnMethod(resize_token_embeddings, model)
