"""Attention, with its RoPE and Qwen3.5's output gate."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from samebits import ops
from samebits.errors import InvalidArgument
from samebits.transformers import rope
from samebits.transformers.attention import attend, refuse_unsupported
from samebits.transformers.padding import Layout
from samebits.transformers.training.autograd import Gradients, backward_pass, with_backward, with_formula
from samebits.transformers.training.module import Trainable
from samebits.transformers.training.sequences import KEYWORD
from samebits.transformers.versions import CACHE


class RopeTable(rope.RopeTable):
    """Qwen3.5 has positions on three axes, which differ only for images."""

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        if position_ids.ndim == 3:
            if position_ids.stride(0) and not (position_ids == position_ids[0]).all():
                raise InvalidArgument("position_ids differ between their axes, but samebits runs only text")
            position_ids = position_ids[0]
        return super().forward(x, position_ids)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, q: Tensor, k: Tensor, positions: Tensor, table: Tensor
    ) -> tuple[Tensor, Tensor]:
        context.angles = positions, table  # Not saved: DDP writes buffers before each pass.
        return ops.rope(q, k, positions, table)

    @staticmethod
    @backward_pass
    def backward(context: Any, of_q: Tensor, of_k: Tensor) -> Gradients:
        """The rotation back, with a row of the table for each token."""
        positions, table = context.angles
        inverse = table.index_select(0, positions.clamp(min=0))
        inverse[:, table.shape[1] // 2 :].neg_()
        rows = torch.arange(len(positions), dtype=torch.int32, device=positions.device)
        return (
            *ops.rope(of_q.contiguous(), of_k.contiguous(), rows.where(positions >= 0, -1), inverse),
            None,
            None,
        )


def _causal_attention(scale: float, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """It takes no mask, so PyTorch's fused kernels run it."""
    q, k, v = (heads.transpose(1, 2) for heads in (q, k, v))
    return scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True).transpose(1, 2)


class Attention(Trainable):
    """Llama's and Qwen's."""

    layer_idx: int
    head_dim: int
    scaling: float
    attention_dropout: float
    q_proj: Any
    k_proj: Any
    v_proj: Any
    o_proj: Any
    q_norm: Any
    k_norm: Any
    is_gated = False  # Each head of the queries is then followed by its gate.

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Layout,
        past_key_values: Any = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        cache = options.pop(CACHE, None) if past_key_values is None else past_key_values
        sequences = options.pop(KEYWORD, None)
        refuse_unsupported(self, attention_mask, self.attention_dropout if self.training else 0.0, options)
        x, shape = hidden_states.flatten(0, 1), hidden_states.shape[:2]
        q, k, v = (f(x).unflatten(1, (-1, self.head_dim)) for f in (self.q_proj, self.k_proj, self.v_proj))
        if self.is_gated:
            q, gate = (half.contiguous() for half in q.unflatten(1, (-1, 2)).unbind(2))
        if "q_norm" in self._modules:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = _Rope.apply(q, k, *position_embeddings)  # type: ignore[no-untyped-call]

        def attend_exactly(*rows: Tensor) -> Tensor:
            q, k, v = (torch.unflatten(heads.detach(), 0, shape).transpose(1, 2) for heads in rows)
            if cache is not None:
                k, v = cache.update(k, v, self.layer_idx)
            return attend(self, q, k, v, attention_mask, scaling=self.scaling)[0].flatten(0, 1)

        backward = partial(sequences.differentiate, partial(_causal_attention, self.scaling), 3)
        attended = with_backward(attend_exactly, backward, q, k, v)
        if self.is_gated:
            attended = with_formula(ops.output_gate, lambda x, gate: x * gate.sigmoid(), attended, gate)
        return self.o_proj(attended.view(*shape, -1)), None

    @property
    def description(self) -> str:
        return "attention"


class GatedAttention(Attention):
    """Qwen3.5's."""

    is_gated = True
