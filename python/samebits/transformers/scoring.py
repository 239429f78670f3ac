"""The log-probabilities of given tokens, with the bits of the engine's `sampled_logprobs`."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from samebits.errors import InvalidArgument
from samebits.transformers.linear import Linear
from samebits.transformers.packing import require_per_token, take_packing
from samebits.transformers.training import layers
from samebits.transformers.training.head import Scoring, score_rows
from samebits.transformers.training.recognition import refuse_adapters


class Scores(NamedTuple):
    logprobs: Tensor
    entropies: Tensor | None
    """Of the distribution after the temperature. Their bits are not promised."""
    aux_loss: Tensor | None
    """The routers' load-balancing loss, with `output_router_logits`."""


def logprobs(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    temperature: float = 1.0,
    *,
    position_ids: Tensor | None = None,
) -> Tensor:
    """f32 [B, T - 1], where column t scores token t + 1. It is 0 for padding and a sequence's first token.

    The model is exact, and may be wrapped, as by DDP. The result has gradients if the model is trainable.
    `position_ids` mark packed sequences. The logits are computed a part at a time, and not kept.
    """
    return score(model, input_ids, attention_mask, temperature, position_ids=position_ids).logprobs


def score(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    temperature: float = 1.0,
    *,
    last: int | None = None,
    entropies: bool = False,
    **options: Any,
) -> Scores:
    """The `last` columns of `logprobs`, and what else a trainer wants. `options` go to the model."""
    head = _head_of(model)
    refuse_adapters(model)  # One may have been added since the patch.
    if not (isinstance(temperature, int | float) and 0 < temperature < math.inf):
        raise InvalidArgument(f"temperature must be a positive number, not {temperature!r}")
    _check_tokens(input_ids, attention_mask, head.out_features)
    batch, width = input_ids.shape
    last = width - 1 if last is None else last
    if not 0 <= last < width:
        raise InvalidArgument(f"last must be from 0 to {width - 1}, not {last}")
    sources, targets, places = (
        indices.to(input_ids.device) for indices in _pairs(input_ids, attention_mask, last, options)
    )

    def scores_from(hidden_states: Tensor) -> Tensor:
        x, tokens = hidden_states.flatten(0, 1).index_select(0, sources), input_ids.flatten()[targets].long()
        if isinstance(head, layers.Linear):
            found = Scoring.apply(x, head.weight, tokens, temperature, entropies)  # type: ignore[no-untyped-call]
        else:
            found = score_rows(head.forward, head.out_features, x, tokens, temperature, entropies)[:2]
        scores: Tensor = found.new_zeros(2, batch * last).index_copy(1, places, found)
        return scores

    with _in_place_of_logits(head, scores_from):
        options |= {"use_cache": False, "return_dict": True}
        output = model(input_ids=input_ids, attention_mask=attention_mask, **options)
    if output.logits.dtype != torch.float32 or output.logits.shape != (2, batch * last):
        raise InvalidArgument(f"{type(model).__name__} casts or rearranges the output of the model's head")
    both = output.logits.view(2, batch, last)
    return Scores(both[0], both[1] if entropies else None, getattr(output, "aux_loss", None))


def _head_of(model: nn.Module) -> Linear | layers.Linear:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    inner: Any = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    head = inner and inner.get_output_embeddings()
    if not isinstance(head, Linear | layers.Linear) or head.out_dtype != torch.float32:
        raise InvalidArgument("logprobs needs a causal language model that patch has made exact")
    return head


def _check_tokens(input_ids: Tensor, mask: Tensor | None, vocabulary: int) -> None:
    is_matrix = isinstance(input_ids, Tensor) and input_ids.ndim == 2 and input_ids.numel()
    if not is_matrix or input_ids.dtype not in (torch.int32, torch.int64):
        raise InvalidArgument("input_ids must be a tensor of integers [batch, tokens], with at least one")
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == input_ids.shape):
        raise InvalidArgument(f"attention_mask must be a tensor of shape {list(input_ids.shape)}")
    if ((input_ids < 0) | (input_ids >= vocabulary)).any():
        raise InvalidArgument(f"input_ids must be from 0 to {vocabulary - 1}")


def _pairs(input_ids: Tensor, mask: Tensor | None, last: int, options: dict[str, Any]) -> list[Tensor]:
    """For each token to score: the live one before it, itself, and its place in the result. All are flat."""
    live = torch.ones_like(input_ids, dtype=torch.bool, device="cpu") if mask is None else (mask != 0).cpu()
    if (positions := options.get("position_ids")) is not None:
        require_per_token("position_ids", positions, live)
    starts = take_packing(dict(options), positions, live).starts.flatten()
    width, tokens = live.shape[1], live.flatten().nonzero()[:, 0]
    sources, targets = tokens[:-1], tokens[1:]
    columns = targets % width - (width - last)
    is_scored = ~starts[targets] & (columns >= 0)
    return [indices[is_scored] for indices in (sources, targets, targets // width * last + columns)]


@contextlib.contextmanager
def _in_place_of_logits(head: nn.Module, compute: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """The head gives `compute` of its input. That is inside the model's call, where DDP and FSDP need it."""
    thread, inputs = threading.get_ident(), []

    def before(_head: nn.Module, args: tuple[Tensor, ...]) -> Tensor | None:
        if threading.get_ident() != thread:
            return None
        inputs.append(args[0])
        return args[0][:1, :1].detach()  # The head itself runs on one token.

    def after(*_: object) -> Tensor | None:
        return compute(inputs.pop()) if threading.get_ident() == thread else None

    with head.register_forward_pre_hook(before), head.register_forward_hook(after, prepend=True):
        yield
