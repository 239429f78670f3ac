"""Log-probabilities from the last hidden states, a part of the logits at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samebits import ops
from samebits.transformers.training.autograd import Gradients, backward_pass

TILE = 8192  # No more than TILE x TILE logits are held, which is 256 MiB.

_ROW_UNIT = 128  # A GEMM's tile.


def score_rows(
    head: Callable[[Tensor], Tensor],
    vocabulary: int,
    x: Tensor,
    targets: Tensor,
    temperature: float,
    entropies: bool,
) -> Tensor:
    """[3, rows]: each target's log-probability, the entropy or else 0, and the log of the softmax's sum."""
    rows = max(TILE * TILE // vocabulary, 1)
    rows -= rows % _ROW_UNIT if rows > _ROW_UNIT else 0
    scores = x.new_zeros(3, len(x), dtype=torch.float32)
    for first in range(0, len(x), rows):
        own = slice(first, first + rows)
        logits, chosen = head(x[own]), targets[own]
        zeros, ones = torch.zeros_like(chosen, dtype=torch.int32), logits.new_ones(len(chosen))
        _, both = ops.sample(logits, ones * temperature, zeros, ones, zeros.long(), zeros, chosen.int())
        scores[0, own] = both[:, 1]
        scores[2, own] = logits.gather(1, chosen[:, None])[:, 0] / temperature - both[:, 1]
        if entropies:
            logs = _log_softmax_(logits, scores[2, own], temperature)
            scores[1, own] = -logs.exp().mul_(logs).sum(1)
            del logs
        del logits
    return scores


def _log_softmax_(logits: Tensor, log_sums: Tensor, temperature: float) -> Tensor:
    return torch.add(-log_sums[:, None], logits, alpha=1 / temperature, out=logits)


class Scoring(torch.autograd.Function):
    """The first two rows of `score_rows`, for a head with a master `weight`."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, targets: Tensor, temperature: float, entropies: bool
    ) -> Tensor:
        rounded = weight.to(x.dtype)
        scores = score_rows(
            lambda rows: ops.linear(rows, rounded, torch.float32),
            len(weight),
            x,
            targets,
            temperature,
            entropies,
        )
        context.save_for_backward(x, weight, targets, scores)
        context.settings = temperature, entropies
        return scores[:2].clone()

    @staticmethod
    @backward_pass
    def backward(context: Any, gradient: Tensor) -> Gradients:
        """The softmax's sums are known, so it can go by tiles, and add in f32 with little memory."""
        x, weight, targets, scores = context.saved_tensors
        of_x = torch.zeros_like(x, dtype=torch.float32)
        of_weight = torch.empty_like(weight) if context.needs_input_grad[1] else None
        for first in range(0, len(weight), TILE):
            part = weight[first : first + TILE].to(x.dtype)
            of_part = torch.zeros_like(part, dtype=torch.float32)
            for own in (slice(row, row + TILE) for row in range(0, len(x), TILE)):
                logits = ops.linear(x[own], part, torch.float32)
                of_logits = _logit_gradients_(
                    logits, targets[own] - first, scores[:, own], gradient[:, own], x.dtype, *context.settings
                )
                of_x[own].add_(of_logits @ part)
                if of_weight is not None:
                    of_part += of_logits.T @ x[own]
            if of_weight is not None:
                of_weight[first : first + TILE] = of_part
        return of_x, of_weight, None, None, None


def _logit_gradients_(
    logits: Tensor,
    targets: Tensor,
    scores: Tensor,
    gradient: Tensor,
    dtype: torch.dtype,
    temperature: float,
    entropies: bool,
) -> Tensor:
    """For some columns of the logits, which it overwrites. A target may lie outside them."""
    logprob, entropy = scores[:2, :, None]
    of_logprob, of_entropy = gradient[:, :, None] / temperature
    logs = _log_softmax_(logits, scores[2], temperature)
    # Each logit's is its probability times this, and the target's has of_logprob more.
    factors = -of_logprob - of_entropy * entropy
    if entropies:
        factors = torch.addcmul(factors, logs, of_entropy, value=-1)
    result = torch.mul(logs.exp_(), factors, out=torch.empty_like(logs, dtype=dtype))
    # Where the target is nearly certain, that sum would cancel.
    of_target = -of_logprob * logprob.expm1() - of_entropy * logprob.exp() * (logprob + entropy)
    columns = targets[:, None].clamp(0, logs.shape[1] - 1)
    values = torch.where(columns == targets[:, None], of_target.to(dtype), result.gather(1, columns))
    return result.scatter_(1, columns, values)
