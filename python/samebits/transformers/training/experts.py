"""Routers and routed experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, pad

from samebits import ops
from samebits.transformers.expert_names import FUSED
from samebits.transformers.formats import BLOCK
from samebits.transformers.numerics import numerics_of
from samebits.transformers.training.autograd import Gradients, with_backward, with_formula
from samebits.transformers.training.layers import Linear, swiglu_gradients
from samebits.transformers.training.module import Trainable

_CAPACITY = 8192  # Tokens at once, as in the engine. Each further part reads every expert again.


class Router(Linear):
    top_k: int
    norm_topk_prob = True  # Qwen3.5's has no such option.
    out_dtype = torch.float32

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        """The f32 logits, and the weights and ids of the chosen experts."""
        logits = super().forward(x.reshape(-1, x.shape[-1]))
        weights, ids = ops.route(logits.detach(), self.top_k, renormalize=self.norm_topk_prob)
        return logits, with_formula(lambda *_: weights, self._weights, logits, ids), ids

    def _weights(self, logits: Tensor, ids: Tensor) -> Tensor:
        if self.norm_topk_prob:
            return logits.gather(1, ids.long()).softmax(1)
        return logits.softmax(1).gather(1, ids.long())

    @property
    def description(self) -> str:
        return "16-bit router"


def _quantized(stack: Tensor) -> tuple[Tensor, Tensor]:
    """The values and scales of each matrix of [..., N, K], in one launch. Rows of zeros change no scale."""
    rows = stack.shape[-2]
    padded = pad(stack, (0, 0, 0, -rows % BLOCK)) if rows % BLOCK else stack
    values, scales = ops.fp8_quantize_weight(padded.flatten(0, -2))
    return values.view(padded.shape)[..., :rows, :], scales.view(*stack.shape[:-2], -1, scales.shape[1])


def _routed_gradients(gradient: Tensor, inputs: Sequence[Tensor], needed: Sequence[bool]) -> Gradients:
    """Grouped 16-bit products over the routes in the experts' order. The host reads nothing."""
    x, ids, weights, gate_up, down = inputs
    experts = torch.arange(len(down), dtype=ids.dtype, device=ids.device)
    # Each expert gets one more route, of weight 0, so that no product has an empty sum to write.
    in_order, order = torch.cat([ids.flatten(), experts]).sort(stable=True)
    ends = torch.searchsorted(in_order, experts, right=True, out_int32=True)
    places = order.argsort()[: ids.numel()]
    tokens = (order // ids.shape[1]).clamp(max=len(x) - 1)
    shares = pad(weights.flatten(), (0, len(experts)))[order, None].to(x.dtype)

    gate_up, down = gate_up.to(x.dtype), down.to(x.dtype)
    rows, of_out = x.index_select(0, tokens), gradient.to(x.dtype).index_select(0, tokens)
    gate, up = grouped_mm(rows, gate_up.mT, offs=ends).chunk(2, 1)
    activated = ops.swiglu(gate, up)
    of_weighted = grouped_mm(of_out, down, offs=ends)
    of_weights = (of_weighted * activated).sum(1, dtype=torch.float32)[places].view(weights.shape)
    of_down = grouped_mm(of_out.T, activated * shares, offs=ends) if needed[4] else None
    of_projected = torch.cat(swiglu_gradients(of_weighted * shares, [gate, up]), 1)
    del of_out, of_weighted, activated, gate, up
    of_gate_up = grouped_mm(of_projected.T, rows, offs=ends) if needed[3] else None
    of_rows = grouped_mm(of_projected, gate_up, offs=ends).index_select(0, places)
    return of_rows.view(*ids.shape, -1).sum(1), None, of_weights, of_gate_up, of_down


def experts_gradients(gradient: Tensor, inputs: Sequence[Tensor], needed: Sequence[bool]) -> Gradients:
    routed = _routed_gradients(gradient, inputs[:5], needed)
    if len(inputs) == len(routed):
        return routed
    shared, gate = inputs[5], inputs[6].sigmoid()
    return *routed, gradient * gate, (gradient * shared).sum(1, keepdim=True) * gate * (1 - gate)


class Experts(Trainable):
    gate_up_proj: Tensor  # [E, 2 I, H]
    down_proj: Tensor  # [E, H, I]

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, *shared: Tensor) -> Tensor:
        """`shared` is a shared expert's output and its gate, if there is one."""
        inputs = x.contiguous(), ids, weights, self.gate_up_proj, self.down_proj, *shared
        return with_backward(self._mix, experts_gradients, *inputs)

    def _mix(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up: Tensor,
        down: Tensor,
        shared: Tensor | None = None,
        shared_gate: Tensor | None = None,
    ) -> Tensor:
        gate_up, down = torch.unflatten(gate_up.to(self.dtype), 1, (2, -1)), down.to(self.dtype)
        if self.fp8:
            values, scales = _quantized(gate_up)
            gate, up = (ops.Fp8Weight(values[:, half], scales[:, half]) for half in range(2))
            experts = ops.Experts(gate, up, ops.Fp8Weight(*_quantized(down)))
        else:
            experts = ops.Experts(gate_up[:, 0], gate_up[:, 1], down)
        return ops.moe(
            x,
            experts,
            ids,
            weights,
            torch.float32,
            shared=shared,
            shared_gate=shared_gate,
            capacity=_CAPACITY,
            numerics=numerics_of(self),
        )

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        """save_pretrained writes separate experts. Trainer resumes from those, and would skip them."""
        state, count = dict(state_dict), len(self.down_proj)
        for fused, parts in FUSED.items():
            names = [f"{prefix}{index}.{part}.weight" for index in range(count) for part in parts]
            if prefix + fused not in state and all(name in state for name in names):
                rows = torch.cat([state.pop(name) for name in names])
                state[prefix + fused] = torch.unflatten(rows, 0, (count, -1))
        super()._load_from_state_dict(state, prefix, *arguments)

    @property
    def description(self) -> str:
        return f"{self.format} experts"

    def extra_repr(self) -> str:
        return f"{self.format}, num_experts={len(self.down_proj)}"
