"""Finds the class that each module of a trainable model gets, or refuses the model."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.activations import SiLUActivation

from samebits.errors import InvalidArgument
from samebits.transformers import attention, rope
from samebits.transformers.experts import SharedExpertBlock
from samebits.transformers.formats import FLOAT_TYPES
from samebits.transformers.module import Module
from samebits.transformers.recognition import is_wrapped
from samebits.transformers.training.attention import Attention, GatedAttention, RopeTable
from samebits.transformers.training.delta_net import CONV_TAPS, HEAD_SIZE, DeltaNet, DeltaNetWeight
from samebits.transformers.training.experts import Experts, Router
from samebits.transformers.training.layers import Embedding, GatedMlp, Linear, RmsNorm, ZeroCenteredRmsNorm
from samebits.transformers.training.module import Trainable

HYBRIDS = ("qwen3_5_text", "qwen3_5_moe_text")

_ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", *HYBRIDS)
# By the ending of the name of the architecture's own class. With None, its code only joins its children.
_OWN: dict[str, type[Module] | None] = {
    "Model": None,
    "DecoderLayer": None,
    "SparseMoeBlock": None,
    "RotaryEmbedding": RopeTable,
    "RMSNorm": RmsNorm,
    "Attention": Attention,
    "MLP": GatedMlp,
    "Router": Router,
    "Experts": Experts,
}
_HYBRIDS_OWN = _OWN | {
    "RMSNorm": ZeroCenteredRmsNorm,
    "Attention": GatedAttention,
    "GatedDeltaNet": DeltaNet,
    "RMSNormGated": DeltaNetWeight,
}
_COMMON: dict[type, type[Module] | None] = {
    nn.Embedding: Embedding,
    nn.Linear: Linear,
    nn.Conv1d: DeltaNetWeight,
    **dict.fromkeys([nn.ModuleList, nn.Identity, nn.Dropout, nn.SiLU, SiLUActivation]),
}
_EXPERT_SIZE_UNIT = 16  # Grouped products need rows that start on 16-byte boundaries.


def _refusal(cause: str) -> InvalidArgument:
    return InvalidArgument(f"the model cannot be trained with the engine's bits: {cause}")


def new_classes(model: Any) -> dict[str, type[Module]]:
    """By the modules' names. It changes nothing."""
    if not isinstance(model, nn.Module):
        raise InvalidArgument(f"model must be a transformers PreTrainedModel, not {type(model).__name__}")
    refuse_adapters(model)
    for path, module in model.named_modules():
        if cause := _why_no_gradient(module):
            raise _refusal(f"{path} {cause}")
    if not isinstance(model, PreTrainedModel):
        raise InvalidArgument(
            f"model must be a transformers PreTrainedModel, not {type(model).__name__}: patch before wrapping"
        )
    if cause := _why_not_exact(model):
        raise _refusal(cause)
    modules = [(path, module) for path, module in model.named_modules() if module is not model]
    classes = {path: _new_class(model.config.model_type, path, module) for path, module in modules}
    return {path: kind for path, kind in classes.items() if kind is not None}


def refuse_adapters(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if "base_layer" in module._modules:  # As in each of PEFT's layers.
            raise InvalidArgument(f"{path} has an unmerged adapter, which the engine does not run")


def _why_no_gradient(module: nn.Module) -> str:
    if isinstance(module, Module) and not isinstance(module, Trainable):
        if getattr(module, "format", "16-bit") != "16-bit":
            return f"holds {module.format} weights, which have no gradient"
    elif isinstance(module, nn.Dropout) and module.p:
        return f"is a dropout of {module.p}"
    return ""


def _why_not_exact(model: Any) -> str:
    config = model.config
    if scheme := getattr(config, "quantization_config", None):
        return f"it is quantized with {dict(scheme).get('quant_method')}, and training needs float weights"
    if is_patched(model) and not is_trainable(model):
        return "it was patched without trainable=True, so load it again"
    if f"{config.model_type}_text" in HYBRIDS:
        return "it has a vision tower, so load only its text model, with AutoModelForCausalLM"
    if config.model_type not in _ARCHITECTURES:
        return f"its architecture is {config.model_type}, not one of {', '.join(_ARCHITECTURES)}"
    if config.attention_dropout:
        return f"its attention_dropout is {config.attention_dropout}"
    if config.hidden_act not in ("silu", "swish"):
        return f"its hidden_act is {config.hidden_act}, not silu"
    for name, parameter in model.named_parameters():
        if parameter.dtype not in FLOAT_TYPES:
            return f"{name} is {parameter.dtype}, not f32, bf16 or f16"
    is_hybrid = config.model_type in HYBRIDS
    return attention.why_unsupported(model) or (_why_not_hybrid if is_hybrid else rope.why_unsupported)(
        config
    )


def _why_not_hybrid(config: Any) -> str:
    sizes = {"key_head_dim": HEAD_SIZE, "value_head_dim": HEAD_SIZE, "conv_kernel_dim": CONV_TAPS}
    for name, size in sizes.items():
        if (given := getattr(config, f"linear_{name}")) != size:
            return f"its linear_{name} is {given}, not {size}"
    return rope.why_unsupported(config, may_be_partial=True)


def _new_class(architecture: str, path: str, module: Any) -> type[Module] | None:
    kind = type(module)
    if isinstance(module, Module):
        return None
    if is_wrapped(module):
        raise _refusal(f"the forward of {path} is wrapped, as for offloading")
    if kind in _COMMON:
        return _COMMON[kind]
    name = architecture.removesuffix("_text")
    own = _HYBRIDS_OWN if architecture in HYBRIDS else _OWN
    ending = next((ending for ending in own if kind.__name__.endswith(ending)), None)
    if ending is None or kind.__module__ != f"transformers.models.{name}.modeling_{name}":
        raise _refusal(f"{path} is a {kind.__name__}, which samebits has no replacement for")
    if own[ending] is Experts and any(size % _EXPERT_SIZE_UNIT for size in module.down_proj.shape[1:]):
        raise _refusal(f"the sizes of {path} are no multiples of {_EXPERT_SIZE_UNIT}")
    return SharedExpertBlock if hasattr(module, "shared_expert") else own[ending]


def is_patched(model: nn.Module) -> bool:
    return any(isinstance(module, Module) for module in model.modules())


def is_trainable(model: nn.Module) -> bool:
    return any(isinstance(module, Trainable) for module in model.modules())
