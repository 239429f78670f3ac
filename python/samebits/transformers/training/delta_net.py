"""Qwen3.5's gated delta net."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, rms_norm, silu, softplus
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from samebits import ops
from samebits.errors import InvalidArgument
from samebits.transformers.numerics import numerics_of
from samebits.transformers.training.autograd import with_backward
from samebits.transformers.training.module import Trainable
from samebits.transformers.training.sequences import KEYWORD, Sequences

HEAD_SIZE = 128
CONV_TAPS = 4

_COUNT_COLUMNS = 4  # A state's rows must start on 16-byte boundaries.


class DeltaNetWeight(Trainable):
    """The convolution or the norm, which run inside the delta net's op."""

    variance_epsilon: float

    def forward(self) -> Tensor:
        return self.vector("weight")

    @property
    def description(self) -> str:
        return "part of a delta net"


class DeltaNet(Trainable):
    layer_idx: int
    num_k_heads: int
    num_v_heads: int
    in_proj_qkv: Any
    in_proj_z: Any
    in_proj_a: Any
    in_proj_b: Any
    out_proj: Any
    conv1d: DeltaNetWeight
    norm: DeltaNetWeight

    def forward(self, hidden_states: Tensor, cache_params: Any = None, **options: Any) -> Tensor:
        sequences = options[KEYWORD]
        cache = options.get("cache") if cache_params is None else cache_params  # Renamed in later releases.
        x = hidden_states.flatten(0, 1)
        rows = [f(x) for f in (self.in_proj_qkv, self.in_proj_z, self.in_proj_a, self.in_proj_b)]
        weights = self.conv1d().flatten(1), self.vector("A_log"), self.vector("dt_bias"), self.norm()
        mix = partial(self._mix, sequences, None if sequences.is_packed else cache)
        mixed = with_backward(
            mix, partial(sequences.differentiate, self._formula, len(rows)), *rows, *weights
        )
        out: Tensor = self.out_proj(mixed.view(*hidden_states.shape[:2], -1))
        return out

    def _mix(self, sequences: Sequences, cache: Any, *inputs: Tensor) -> Tensor:
        requests, count = sequences.requests, len(sequences.lengths)
        qkv, z, a, b = (rows.index_select(0, requests.order) for rows in inputs[:4])
        conv, a_log, dt_bias, norm = inputs[4:]
        state, matrices, history, seen = self._state(cache, count, qkv)
        before = seen.int()
        after = before + requests.starts.diff()
        positions = before[requests.owners] + requests.offsets
        slots = torch.arange(count, dtype=torch.int32, device=qkv.device)
        packed = history.contiguous()
        out = ops.gated_delta_net(
            qkv, z, a, b, conv, a_log, dt_bias, norm, requests.starts, positions, slots, before, after,
            matrices, packed, eps=self.norm.variance_epsilon, numerics=numerics_of(self),
        )  # fmt: skip
        if cache is not None:
            history.copy_(packed)
            seen.copy_(after)
            cache.update_recurrent_state(state, self.layer_idx)
            # Nothing reads this, but the cache counts its tokens by it.
            cache.update_conv_state(qkv.new_zeros(count, 1, sequences.width), self.layer_idx)
        return out.index_select(0, requests.places)

    def _state(self, cache: Any, count: int, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """One f32 row for each sequence, which beam search can move, and its parts: the op's matrices and
        history, and the number of tokens so far."""
        matrices = ops.delta_matrices_shape(count, self.num_v_heads)
        history = ops.delta_history_shape(count, self.num_k_heads, self.num_v_heads)
        sizes = [math.prod(matrices[1:]), math.prod(history[1:]) // 2, _COUNT_COLUMNS]
        held = None if cache is None else cache.layers[self.layer_idx]
        if held is not None and held.record_past:
            raise InvalidArgument("a delta net's cache cannot take tokens back, as assisted decoding needs")
        state = None if held is None else held.recurrent_states[0]
        if state is None:
            state = qkv.new_zeros(count, sum(sizes), dtype=torch.float32)
        parts = state.split(sizes, 1)
        return state, parts[0].view(matrices), parts[1].view(qkv.dtype).view(history), parts[2][:, 0]

    def _formula(self, *inputs: Tensor) -> Tensor:
        qkv, z, a, b, conv, a_log, dt_bias, norm = inputs
        convolved = conv1d(qkv.mT, conv[:, None].to(qkv.dtype), padding=CONV_TAPS - 1, groups=len(conv))
        heads = silu(convolved[..., : qkv.shape[1]]).mT.reshape(*qkv.shape[:2], -1, HEAD_SIZE)
        q, k, v = torch.split(heads, [self.num_k_heads, self.num_k_heads, self.num_v_heads], 2)
        q, k = (x.repeat_interleave(self.num_v_heads // self.num_k_heads, 2) for x in (q, k))
        decay = -a_log.float().exp() * softplus(a.float() + dt_bias)
        # transformers hands this to flash-linear-attention, where that is installed.
        mixed, _ = torch_chunk_gated_delta_rule(
            q, k, v, g=decay, beta=b.sigmoid(), use_qk_l2norm_in_kernel=True
        )
        normed = rms_norm(mixed.float(), [HEAD_SIZE], norm.float(), self.norm.variance_epsilon)
        return normed.flatten(2) * silu(z.float())

    @property
    def description(self) -> str:
        return "delta net"
