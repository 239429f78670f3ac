"""Walks a model, and replaces each module that samebits can compute."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.models.llama.modeling_llama import LlamaAttention
from transformers.models.mistral.modeling_mistral import MistralAttention
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention
from transformers.models.qwen2_moe.modeling_qwen2_moe import Qwen2MoeAttention
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeAttention

from samebits._native import NUMERICS_VERSION
from samebits.engine.checks import whole_number
from samebits.errors import InvalidArgument
from samebits.transformers import attention, replacements, rope
from samebits.transformers.attention import Attention
from samebits.transformers.experts import Experts, SharedExpertBlock, StackedExperts
from samebits.transformers.formats import HALF_TYPES, Formats
from samebits.transformers.inputs import prepare_inputs
from samebits.transformers.layers import GatedMlp, RmsNorm
from samebits.transformers.linear import Linear
from samebits.transformers.methods import OwnMethod
from samebits.transformers.module import Module
from samebits.transformers.numerics import numerics_of, use_numerics
from samebits.transformers.outputs import mark_outputs
from samebits.transformers.ownership import make_own
from samebits.transformers.recognition import is_wrapped
from samebits.transformers.recording import record_routers
from samebits.transformers.report import Report
from samebits.transformers.resizing import resize_token_embeddings
from samebits.transformers.state import check_before_loading
from samebits.transformers.training.patching import patch_trainable
from samebits.transformers.training.recognition import is_trainable

# The decoders whose own code only adds each sublayer's output to the residual, with their attention.
_EXACT = {
    "llama": LlamaAttention,
    "mistral": MistralAttention,
    "qwen2": Qwen2Attention,
    "qwen2_moe": Qwen2MoeAttention,
    "qwen3": Qwen3Attention,
    "qwen3_moe": Qwen3MoeAttention,
}
_NO_ARITHMETIC = (nn.Embedding, nn.Dropout, nn.Identity, nn.ModuleList)
_HOOKS = [name for name in vars(nn.Module()) if name.startswith("_forward_")]


def patch(
    model: PreTrainedModel, quant: str | None = None, trainable: bool = False, numerics: int | None = None
) -> Report:
    """Moves a bf16 or f16 model onto samebits, in place, and says which modules were moved.

    `quant="fp8"` also quantizes the matrices of its layers. A second call moves only what is new, and
    reports on the whole model.

    With `trainable` the parameters stay as they are, may be f32, and get gradients. Each pass then rounds and
    quantizes them anew, and a model that cannot be exact is refused.

    `numerics` is the numerics version: at first the newest, and then the last one that was given.
    """
    if numerics is not None:
        numerics = whole_number("numerics", numerics, 1, NUMERICS_VERSION)
    if trainable:
        report = patch_trainable(model, quant)
    else:
        _check(model)
        Formats.of(model.config, quant)  # A refusal must leave the model as it is.
        make_own(model)
        report = patch_own(model, quant)
    if numerics := numerics or numerics_of(model):  # Also for the modules that are new.
        use_numerics(model, numerics)
    return report


def patch_own(model: PreTrainedModel, quant: str | None) -> Report:
    """For a model that shares nothing."""
    formats = Formats.of(model.config, quant)
    model.requires_grad_(False)
    left: dict[str, str] = {}
    _move_modules(model, left)
    _quantize(model, formats)
    _add_hooks(model)

    decoder = model.base_model
    why_no_attention = attention.why_unsupported(model)
    if not why_no_attention:
        model.config._attn_implementation = attention.NAME
        if prepare_inputs not in decoder._forward_pre_hooks.values():
            decoder.register_forward_pre_hook(prepare_inputs, with_kwargs=True)
    exact = not why_no_attention and _can_be_exact(model)
    if exact:
        _make_exact(model)
    return _report(model, left, why_no_attention, exact)


def _check(model: PreTrainedModel) -> None:
    if not isinstance(model, PreTrainedModel):
        raise InvalidArgument(f"model must be a transformers PreTrainedModel, not {type(model).__name__}")
    if is_trainable(model):
        raise InvalidArgument(
            "the model was patched with trainable=True: freeze it with requires_grad_(False)"
        )
    if model.dtype not in HALF_TYPES:
        raise InvalidArgument(f"the model is {model.dtype}: load it with dtype=torch.bfloat16 or float16")


def replace(owner: nn.Module, name: str, new: nn.Module) -> None:
    """Hooks stay in their place: transformers records outputs with them."""
    old = getattr(owner, name)
    for hooks in _HOOKS:
        setattr(new, hooks, getattr(old, hooks))
    new.training = old.training
    setattr(owner, name, new)


def children_first(owner: nn.Module, prefix: str = "") -> Iterator[tuple[nn.Module, str, str]]:
    """Each module's owner, name and path. It holds no module, so one that is replaced is freed at once."""
    for name in [name for name, child in owner._modules.items() if child is not None]:
        yield from children_first(getattr(owner, name), f"{prefix}{name}.")
        yield owner, name, prefix + name


def _move_modules(model: PreTrainedModel, left: dict[str, str]) -> None:
    for owner, name, path in children_first(model):
        outcome = replacements.replacement(owner, name)
        if isinstance(outcome, str):
            left[path] = outcome
        elif outcome is not None:
            replace(owner, name, outcome)
    dtype = model.dtype
    for module in model.modules():
        if isinstance(module, Module):
            module.model_dtype = dtype


def _add_hooks(model: PreTrainedModel) -> None:
    record_routers(model)
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and mark_outputs not in module._forward_hooks.values():
            module.register_forward_hook(mark_outputs)
            module.register_load_state_dict_pre_hook(check_before_loading)  # type: ignore[no-untyped-call]
    vars(model)["_resize_token_embeddings"] = OwnMethod(resize_token_embeddings, model)


def _quantize(model: Any, formats: Formats) -> None:
    for path, module in model.named_modules():
        if isinstance(module, Linear | StackedExperts) and formats.quantizes_module(path):
            module.quantize(formats.ue8m0)
    is_fp8 = {
        path: getattr(module, "format", None) == "FP8"
        for path, module in model.named_modules()
        if isinstance(module, Linear | Experts | nn.Linear)
        and not isinstance(model.get_submodule(path.rpartition(".")[0]), Experts)
    }
    if any(is_fp8.values()):
        formats.note_in(model.config, [path for path in is_fp8 if not is_fp8[path]])
        # Saving would otherwise split fused experts without their scales.
        model._weight_conversions = []


def _can_be_exact(model: Any) -> bool:
    decoder = model.base_model
    known = _EXACT.get(model.config.model_type)
    if known is None or rope.why_unsupported(model.config):
        return False
    # Anything from elsewhere, such as an adapter or a subclass, might round in its own way.
    for module in decoder.modules():
        kind = type(module)
        if isinstance(module, Module) or kind in _NO_ARITHMETIC:
            continue
        is_frame = kind.__name__.endswith(("Model", "Layer", "Attention", "MoeBlock", "RotaryEmbedding"))
        if kind.__module__ != known.__module__ or not is_frame or is_wrapped(module):
            return False
    head = model.get_output_embeddings()
    return head is None or isinstance(head, Linear)


def _make_exact(model: Any) -> None:
    """Sublayers give f32, which makes the residual f32 from the first sum on."""
    decoder = model.base_model
    if not isinstance(decoder.rotary_emb, rope.RopeTable):
        table = rope.RopeTable(model.config, decoder.layers[0].self_attn.head_dim)
        replace(decoder, "rotary_emb", table.to(model.device))
    for layer in decoder.layers:
        if not isinstance(layer.self_attn, Attention):
            replace(layer, "self_attn", Attention(layer.self_attn))
    wide: list[Any] = [module for module in model.children() if isinstance(module, Linear)]
    for module in decoder.modules():
        if isinstance(module, RmsNorm):
            module.out_dtype = model.dtype
        elif isinstance(module, Attention):
            wide.append(module.o_proj)
        elif isinstance(module, GatedMlp):
            wide.append(module.down_proj)
        elif isinstance(module, Experts):
            wide.append(module)
        elif isinstance(module, SharedExpertBlock):
            wide.append(module.shared_expert_gate)
    for module in wide:
        module.out_dtype = torch.float32


def _report(model: PreTrainedModel, reasons: dict[str, str], why_no_attention: str, exact: bool) -> Report:
    moved, left = {}, {}
    for path, module in model.named_modules():
        is_leaf = not any(True for _ in module.children())
        if isinstance(module, Module):
            moved[path] = module.description
        elif attention.is_attention(module) and not why_no_attention:
            moved[path] = "attention, but not its own steps around it"
        elif attention.is_attention(module):
            left[path] = why_no_attention
        elif path in reasons:
            left[path] = reasons[path]
        elif type(module).__name__.endswith("RotaryEmbedding"):
            left[path] = rope.why_unsupported(model.config) or "RoPE moves only with the whole model"
        elif (is_leaf or module._parameters) and type(module) not in _NO_ARITHMETIC:
            left[path] = f"samebits has no replacement for {type(module).__name__}"
    return Report(moved, left, exact and not left)
