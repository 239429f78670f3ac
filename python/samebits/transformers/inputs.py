"""Prepares the arguments of a decoder whose attention was moved."""

import inspect
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from samebits.errors import InvalidArgument
from samebits.transformers.packing import BOUNDARIES, Packing, require_per_token, restarts, take_packing
from samebits.transformers.padding import Layout, in_graph, require_covering
from samebits.transformers.versions import CACHE, cache_in

_HOLDS_PACKED = "_samebits_packed"
_NOT_CONTINUED = "packed sequences cannot be continued through a cache: give each a row of its own"


def as_keywords(decoder: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    if not args:
        return dict(keywords)
    return dict(**inspect.signature(decoder.forward).bind_partial(*args).arguments, **keywords)


def prepare_inputs(
    decoder: Any, args: tuple[Any, ...], keywords: dict[str, Any], packs_recurrent: bool = False
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A hook before the forward pass. Left to itself, a decoder counts padding as positions, and with a cache
    it runs packed sequences as one. `packs_recurrent` says that its recurrent layers keep those apart."""
    keywords = as_keywords(decoder, args, keywords)
    if keywords.get("output_attentions") or decoder.config.output_attentions:
        raise InvalidArgument("output_attentions is not supported: samebits never stores attention's weights")
    ids = keywords.get("input_ids")
    tokens = keywords.get("inputs_embeds") if ids is None else ids
    if tokens is None or tokens.ndim < 2:
        return (), keywords
    cache, mask = cache_in(keywords), keywords.get("attention_mask")
    past = 0 if cache is None else cache.get_seq_length()
    if getattr(cache, _HOLDS_PACKED, False):
        if past:
            raise InvalidArgument(_NOT_CONTINUED)
        delattr(cache, _HOLDS_PACKED)
    if _is_padding(mask):
        require_covering(mask, tokens.shape[0], past, tokens.shape[1])

    if packing := _packing(keywords, tokens, past):
        _pack(decoder, keywords, packing, past, tokens.device, packs_recurrent)
    elif keywords.get("position_ids") is None:
        if _is_padding(mask) and _counts_from_zero(decoder):
            counts = (mask != 0).to(tokens.device).cumsum(1)
            keywords["position_ids"] = (_of_new_tokens(counts, tokens, past) - 1).clamp(min=0)
        elif mask is None and cache is None and in_graph(tokens):
            # transformers cannot look at the positions there, and without a mask takes them for packed.
            keywords["attention_mask"] = tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
    return (), keywords


def _is_padding(mask: Any) -> TypeGuard[Tensor]:
    return isinstance(mask, Tensor) and mask.ndim == 2


def _counts_from_zero(decoder: nn.Module) -> bool:
    """Other kinds of positions need not."""
    return hasattr(decoder, "rotary_emb") or hasattr(decoder, "wpe")


def _of_new_tokens(columns: Tensor, tokens: Tensor, past: int | Tensor) -> Tensor:
    return columns[:, torch.arange(tokens.shape[1], device=tokens.device) + past]


def live_tokens(mask: Any, tokens: Tensor, past: int | Tensor) -> Tensor | None:
    """None for a mask that attention will refuse."""
    if isinstance(mask, dict):
        mask = mask.get("full_attention")
    if isinstance(mask, Layout):
        return mask.live_queries
    if mask is None:
        return tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
    return _of_new_tokens((mask != 0).to(tokens.device), tokens, past) if _is_padding(mask) else None


def _packing(keywords: dict[str, Any], tokens: Tensor, past: int | Tensor) -> Packing | None:
    """None if each row is one sequence."""
    positions = keywords.get("position_ids")
    if positions is not None and positions.ndim == 3:  # Only the first of four kinds counts tokens.
        positions = positions[0] if len(positions) == 4 else None
    is_stated = any(keywords.get(name) is not None for name in BOUNDARIES)
    if not is_stated and (positions is None or tokens.shape[1] < 2):
        return None
    live = live_tokens(keywords.get("attention_mask"), tokens, past)
    if live is None:
        return None
    if positions is not None:
        positions = positions[None] if positions.ndim == 1 else positions
        require_per_token("position_ids", positions, live)
        if not is_stated and in_graph(tokens):
            message = "samebits cannot run packed sequences in a compiled or captured pass"
            torch._assert_async(~restarts(positions, live).any(), message)
            return None
    packing = take_packing(keywords, positions, live)
    return packing if packing.several_in_a_row else None


def _pack(
    decoder: Any,
    keywords: dict[str, Any],
    packing: Packing,
    past: int | Tensor,
    device: torch.device,
    packs_recurrent: bool,
) -> None:
    if past or isinstance(keywords.get("attention_mask"), Layout | dict):
        raise InvalidArgument(_NOT_CONTINUED)
    kinds = getattr(decoder.config, "layer_types", None) or ()
    is_recurrent = "linear_attention" in kinds or any(isinstance(m, nn.Conv1d) for m in decoder.modules())
    if is_recurrent and not packs_recurrent:
        raise InvalidArgument("packed sequences would run as one in the model's recurrent layers")
    if keywords.get("position_ids") is None:
        if not _counts_from_zero(decoder):
            raise InvalidArgument("packed sequences need position_ids in this architecture")
        keywords["position_ids"] = packing.positions().to(device)
    keywords["attention_mask"] = packing

    cache, use_cache = cache_in(keywords), keywords.get("use_cache")
    if cache is None and (getattr(decoder.config, "use_cache", False) if use_cache is None else use_cache):
        keywords.pop("past_key_values", None)
        cache = keywords[CACHE] = DynamicCache(config=decoder.config)
    if cache is not None:
        setattr(cache, _HOLDS_PACKED, True)
