"""Choosing experts, scores and tokens."""

from typing import Literal

import torch
from torch import Tensor

from samebits.ops._op import declare
from samebits.ops._outputs import shaped, size, sized

__all__ = ["greedy_choice", "route", "sample", "topk"]

_route = declare(
    "route", writes=["weights", "ids", "token_expert_indices"], names={"hash.table": "hash_table"}
)
_top_k = declare("topk", struct="top_k", writes=["indices"])
_greedy = declare("greedy_choice", writes=["ids"])
_sample = declare("sample", writes=["ids", "logprobs"])


def route(
    logits: Tensor,
    k: int,
    scoring: Literal["softmax", "sigmoid", "sqrt_softplus"] = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int = 1,
    padding: Tensor | None = None,
    hash_table: Tensor | None = None,
    token_ids: Tensor | None = None,
    token_expert_indices: Tensor | None = None,
    out: tuple[Tensor, Tensor] | None = None,
    variant: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The f32 weights and int32 ids [T, k] of each row's best experts, best first, for `logits` [T, E].

    - `bias` [E] chooses by score + bias, and enters no weight. `scale` multiplies the weights last.
    - Only the best `top_groups` of `groups` equal runs of experts are open.
    - Where `padding` [T] (bool or uint8) is set, ids are -1 and weights 0.
    - `hash_table` [V, k] fixes the experts of each of `token_ids` [T].
    - `token_expert_indices` [T, k] is filled with j T + t.
    """
    weights, ids = (None, None) if out is None else out
    shape = [size(logits, 0), k]
    weights, ids = sized(logits, shape, torch.float32, weights), sized(logits, shape, torch.int32, ids)
    _route(
        logits, weights, ids, scoring, renormalize, scale, bias, groups, top_groups,
        hash_table, token_ids, padding, token_expert_indices, variant,
    )  # fmt: skip
    return weights, ids


def topk(
    scores: Tensor,
    k: int,
    lengths: Tensor | None = None,
    *,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """The int32 indices [rows, k] of each row's largest scores, ascending, then -1.

    Ties go to the lower index. Only the first `lengths[row]` scores count. k is at most 2,048, and a row at
    most 2^20 long.
    """
    out = sized(scores, [size(scores, 0), k], torch.int32, out)
    _top_k(scores, out, lengths, variant)
    return out


def greedy_choice(logits: Tensor, *, out: Tensor | None = None, variant: str | None = None) -> Tensor:
    """The int32 index of the largest of each row of f32 `logits`, and the lowest on a tie."""
    out = shaped(logits, [size(logits, 0)], torch.int32, out)
    _greedy(logits, out, variant)
    return out


def sample(
    logits: Tensor,
    temperatures: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    seeds: Tensor,
    positions: Tensor,
    scored: Tensor | None = None,
    *,
    out: tuple[Tensor, Tensor] | None = None,
    variant: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Draws a token from each row of f32 `logits`. Its noise depends only on the row's seed and position.

    The settings have a value for each row: f32 `temperatures` (0 is greedy) and `top_p` (1 keeps all), int32
    `top_k` (0 keeps all) and `positions`, and int64 `seeds`. Returns int32 ids [rows], and log-probabilities
    [rows, 2] before and after the settings: of the token in `scored`, or else of the drawn one.
    """
    rows = size(logits, 0)
    ids, logprobs = (None, None) if out is None else out
    ids, logprobs = (
        shaped(logits, [rows], torch.int32, ids),
        shaped(logits, [rows, 2], torch.float32, logprobs),
    )
    _sample(logits, temperatures, top_k, top_p, seeds, positions, scored, ids, logprobs, variant)
    return ids, logprobs
