"""The samebits module, if any, that has the meaning of one of transformers'."""

from typing import Any

from torch import Tensor, nn
from transformers.activations import GELUActivation, GELUTanh, NewGELUActivation, SiLUActivation
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.models.mixtral.modeling_mixtral import MixtralTopKRouter
from transformers.models.qwen2_moe.modeling_qwen2_moe import Qwen2MoeSparseMoeBlock
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeTopKRouter
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts, Qwen3MoeTopKRouter
from transformers.pytorch_utils import Conv1D

from samebits.ops.activation import Activation
from samebits.transformers.experts import Experts, Router, SharedExpertBlock, StackedExperts
from samebits.transformers.formats import HALF_TYPES
from samebits.transformers.layers import GatedMlp, RmsNorm
from samebits.transformers.linear import Linear, TransposedLinear
from samebits.transformers.module import Module
from samebits.transformers.recognition import attribute_read, computes_as, is_wrapped

_ACTIVATIONS: dict[type, Activation] = {
    nn.SiLU: "swiglu",
    SiLUActivation: "swiglu",
    GELUActivation: "gelu",
    GELUTanh: "gelu_tanh",
    NewGELUActivation: "gelu_tanh",
}
_MAX_NORM_SIZE = 16384
_MAX_EXPERTS = 1024
_MAX_EXPERTS_PER_TOKEN = 16


def replacement(owner: nn.Module, name: str) -> Module | str | None:
    """For the owner's child: a module, the reason why one of its kind stays, or None for any other kind.

    The child's own children must have had their turn. The result shares its tensors.
    """
    module = getattr(owner, name)
    outcome = None if isinstance(module, Module) else _translate(module)
    if not isinstance(outcome, Module):
        return outcome
    if is_wrapped(module):
        return "its forward is wrapped, as for offloading"
    if attribute := attribute_read(owner, name):
        return f"its owner reads its {attribute} directly"
    return outcome


def _translate(module: Any) -> Module | str | None:
    if type(module) is nn.Linear:
        return _why_not_half(module.weight) or Linear.plain(module.weight, module.bias)
    if type(module) is Conv1D:
        return _why_not_half(module.weight) or TransposedLinear.of(module.weight, module.bias)
    if isinstance(module, nn.Linear):
        return f"{type(module).__name__} is a linear layer with code of its own"
    if computes_as(module, LlamaRMSNorm):
        return _norm(module.weight, module.variance_epsilon, adds_one=False)
    if computes_as(module, GemmaRMSNorm):
        return _norm(module.weight, module.eps, adds_one=True)
    if computes_as(module, LlamaMLP):
        activation = _ACTIVATIONS.get(type(module.act_fn))
        return (
            GatedMlp(module.gate_proj, module.up_proj, module.down_proj, activation) if activation else None
        )
    if computes_as(module, Qwen3MoeExperts):
        return _experts(module)
    if computes_as(module, Qwen3MoeTopKRouter):
        return _router(module, module.norm_topk_prob)
    if computes_as(module, Qwen3_5MoeTopKRouter) or computes_as(module, MixtralTopKRouter):
        return _router(module, renormalize=True)
    if computes_as(module, Qwen2MoeSparseMoeBlock) and isinstance(module.experts, Experts):
        return SharedExpertBlock(module)
    return None


def _why_not_half(weight: Tensor) -> str:
    return "" if weight.dtype in HALF_TYPES else f"its weight is {weight.dtype}, not bf16 or f16"


def _norm(weight: nn.Parameter, epsilon: float, adds_one: bool) -> Module | str:
    if weight.ndim != 1 or len(weight) > _MAX_NORM_SIZE:
        return f"its weight is not one row of at most {_MAX_NORM_SIZE} values"
    return RmsNorm(weight, epsilon, adds_one)


def _experts(module: Any) -> Module | str:
    activation = _ACTIVATIONS.get(type(module.act_fn))
    if activation is None:
        return f"samebits has no activation {type(module.act_fn).__name__}"
    if module.num_experts > _MAX_EXPERTS:
        return f"it has more than {_MAX_EXPERTS} experts"
    return _why_not_half(module.down_proj) or StackedExperts(
        module.gate_up_proj, module.down_proj, activation
    )


def _router(module: Any, renormalize: bool) -> Module | str:
    if module.num_experts > _MAX_EXPERTS or module.top_k > _MAX_EXPERTS_PER_TOKEN:
        return f"it chooses more than {_MAX_EXPERTS_PER_TOKEN} experts, or from more than {_MAX_EXPERTS}"
    return _why_not_half(module.weight) or Router(Linear.plain(module.weight), module.top_k, renormalize)
