"""Attention over transformers' own cache: a function for any model, and a module with the engine's RoPE."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from samebits import ops
from samebits.errors import InvalidArgument
from samebits.transformers.module import Module
from samebits.transformers.numerics import numerics_of
from samebits.transformers.padding import Layout, OtherMask, make_layout
from samebits.transformers.versions import CACHE

NAME = "samebits"

_HEAD_SIZES = (64, 128, 256)
# What models hand to every attention function, though none has a use for it.
_WITHOUT_EFFECT = {
    "cache_position",
    "ignore_index",
    "labels",
    "logits_to_keep",
    "num_items_in_batch",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "shift_labels",
    "use_cache",
}
_UNSUPPORTED_OPTIONS = {
    "is_encoder_decoder": "an encoder",
    "add_cross_attention": "cross attention",
    "use_bidirectional_attention": "bidirectional attention",
    "attention_chunk_size": "chunked attention",
    "attn_logit_softcapping": "soft-capped scores",
    "kv_lora_rank": "latent attention",
    "sub_configs": "several models in one",
}


def register() -> None:
    AttentionInterface.register(NAME, attend)
    # Without this, transformers would drop the padding mask.
    AttentionMaskInterface.register(NAME, make_layout)


def is_attention(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Attention") and not any(map(is_attention, module.children()))


def why_unsupported(model: Any) -> str:
    """transformers has one attention function for a model, so either every layer's moves or none does."""
    config = model.config
    for option, feature in _UNSUPPORTED_OPTIONS.items():
        if getattr(config, option, None):
            return f"samebits attention does not support {feature}"
    if layer_types := getattr(config, "layer_types", None):
        others = set(layer_types) - {"full_attention", "linear_attention"}
    else:
        others = {"sliding_attention"} if getattr(config, "sliding_window", None) else set()
    if others:
        return f"the model has layers of {min(others)}, which samebits attention does not support"
    layers = [module for module in model.modules() if is_attention(module)]
    # Such a model hands its mask on without looking into it.
    passes_mask = model._supports_attention_backend or model._supports_flash_attn
    if not layers or not passes_mask or not model._can_set_attn_implementation():
        return "the model's attention function cannot be replaced"
    if not getattr(config, "is_causal", True) or not all(getattr(x, "is_causal", False) for x in layers):
        return "samebits attention is only causal"
    for layer in layers:
        size = getattr(layer, "head_dim", None) or getattr(layer, "head_size", None)
        if size not in _HEAD_SIZES or getattr(layer, "v_head_dim", size) != size:
            return f"its head size is {size}, not 64, 128 or 256"
        if getattr(layer, "sinks", None) is not None:
            return "samebits attention does not support sinks"
    return ""


def refuse_unsupported(module: nn.Module, mask: object, dropout: float, options: dict[str, Any]) -> None:
    if isinstance(mask, OtherMask):
        raise InvalidArgument(f"samebits attention is causal, with padding: it cannot honour {mask.kind}")
    if not isinstance(mask, Layout):
        raise InvalidArgument(
            f"samebits attention needs a 2-D attention_mask or none, and attn_implementation {NAME!r}: "
            "it cannot honour a prepared or 4-D mask"
        )
    if dropout:
        raise InvalidArgument("samebits attention has no dropout: call model.eval()")
    causal = options.get("is_causal")
    if not (getattr(module, "is_causal", True) if causal is None else causal):
        raise InvalidArgument("samebits attention is only causal")
    for name, value in options.items():
        if value is not None and value is not False and name not in _WITHOUT_EFFECT and name != "is_causal":
            raise InvalidArgument(f"samebits attention cannot honour {name}")


def _pages(cached: Tensor, layout: Layout) -> Tensor:
    """From [batch, heads, columns, size] to [pages, page size, heads, size], with the padding taken out."""
    return cached.transpose(1, 2)[layout.key_rows, layout.key_columns].contiguous()


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Layout,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The function for AttentionInterface. A padding token's output is zero."""
    refuse_unsupported(module, attention_mask, dropout, options)
    layout = attention_mask
    batch, heads, tokens, size = query.shape
    if key.shape[2] != layout.keys:
        raise InvalidArgument(f"attention_mask has {layout.keys} columns, but there are {key.shape[2]} keys")
    rows = query.transpose(1, 2).reshape(-1, heads, size).contiguous()
    out = ops.paged_attention(
        rows if layout.query_order is None else rows[layout.query_order],
        _pages(key, layout),
        _pages(value, layout),
        layout.query_starts,
        layout.page_starts,
        layout.pages,
        layout.last_page_lengths,
        layout.longest,
        scale=None if scaling == size**-0.5 else scaling,
        numerics=numerics_of(module),
    )
    if layout.query_places is not None:
        out = out[layout.query_places]
    return out.view(batch, tokens, heads, size), None


class Attention(Module):
    """Llama's and Qwen's attention layer. The numbers of heads follow from its projections' outputs."""

    is_causal = True

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer_idx = layer.layer_idx
        self.head_dim = layer.head_dim
        self.scaling = layer.scaling
        self.attention_dropout = layer.attention_dropout
        self.q_proj = layer.q_proj
        self.k_proj = layer.k_proj
        self.v_proj = layer.v_proj
        self.o_proj = layer.o_proj
        self.q_norm = getattr(layer, "q_norm", None)
        self.k_norm = getattr(layer, "k_norm", None)

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Layout,
        past_key_values: Any = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        cache = options.pop(CACHE, None) if past_key_values is None else past_key_values
        dropout = self.attention_dropout if self.training else 0.0
        refuse_unsupported(self, attention_mask, dropout, options)  # Before the cache changes.
        x = hidden_states.flatten(0, 1)
        q, k, v = (f(x).unflatten(1, (-1, self.head_dim)) for f in (self.q_proj, self.k_proj, self.v_proj))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = ops.rope(q, k, *position_embeddings)
        q, k, v = (heads.unflatten(0, hidden_states.shape[:2]).transpose(1, 2) for heads in (q, k, v))
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx)
        attended, _ = attend(self, q, k, v, attention_mask, scaling=self.scaling)
        return self.o_proj(attended.flatten(2)), None

    @property
    def description(self) -> str:
        return "attention"
