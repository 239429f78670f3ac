"""Mixture-of-experts layers."""

from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from samebits import _native
from samebits.errors import InvalidArgument
from samebits.ops._gradients import standing_for
from samebits.ops._op import declare
from samebits.ops._outputs import like, shaped, size
from samebits.ops.activation import Activation
from samebits.ops.exl3 import Codebook
from samebits.ops.weights import DenseWeight, Exl3Weight, Fp8Weight, TensorHolder, Weight

__all__ = ["Experts", "MoeCaptures", "moe", "moe_combine"]

Projection = Sequence[Weight] | Tensor | DenseWeight | Fp8Weight

_PROJECTIONS = ("gate", "up", "down")
_STACKS = {
    f"{name}.{part}": name if part == "weight" else f"{name}_{part}"
    for name in _PROJECTIONS
    for part in ("weight", "scale", "bias")
}

_declare_moe = partial(declare, writes=["out", "fc1", "activated", "fc2"], types={"capacity": "int"})
_dense = _declare_moe("dense_moe", names=_STACKS)
_fp8 = _declare_moe("fp8_moe", names=_STACKS, fp8=_PROJECTIONS, versioned=True)
_exl3 = _declare_moe("exl3_moe")
_combine = declare("moe_combine", writes=["out"])


def _stacked(name: str, projection: Projection) -> DenseWeight | Fp8Weight:
    if isinstance(projection, Tensor | DenseWeight | Fp8Weight):
        stack = DenseWeight(projection) if isinstance(projection, Tensor) else projection
        if stack.weight.ndim != 3:
            raise InvalidArgument(f"Experts: {name} must be a list of weights, or stacked as [E, N, K]")
        return stack
    layers = [DenseWeight(layer) if isinstance(layer, Tensor) else layer for layer in projection]
    first = layers[0]
    if not isinstance(first, DenseWeight | Fp8Weight):
        raise InvalidArgument(
            f"Experts: {name} holds {type(first).__name__}, among weights of another format"
        )

    def form(layer: DenseWeight | Fp8Weight | Exl3Weight) -> object:
        tensors = {key: (t.shape, t.dtype, t.device) for key, t in layer.tensors().items()}
        return tensors, getattr(layer, "ue8m0", False)

    for index, layer in enumerate(layers):
        if type(layer) is not type(first) or form(layer) != form(first):
            raise InvalidArgument(f"Experts: {name} of expert {index} differs in form from {first}")
    stacks = {}
    for key in first.tensors():
        parts = [getattr(layer, key) for layer in layers]
        stacks[key] = standing_for(torch.stack([part.detach() for part in parts]), parts)
    return _stacked(name, first.with_tensors(stacks))


class Experts(TensorHolder):
    """The experts of one layer, all in one format.

    Each projection is a list with a weight for each expert, which is copied into one block. FP8 and 16-bit
    experts may instead come stacked as [E, N, K], and are then shared: `gate` and `up` can be the halves of
    one tensor.

    EXL3 experts may differ in their widths. Where each is stored as `pieces` that were cut along its
    intermediate size, the lists hold each expert's pieces in order. They are packed on the host.
    """

    _TENSORS = (
        *(name + part for name in _PROJECTIONS for part in ("", "_scale", "_bias")),
        *("trellises", "table", "hidden_scales", "intermediate_scales", "bias"),
    )
    _OPTIONS = ("format", "count", "intermediate_size", "pieces", "ue8m0", "codebook", "max_half_bits")

    format: Literal["dense", "fp8", "exl3"]
    count: int
    intermediate_size: int
    """For EXL3, the largest of any piece, with its padding."""
    ue8m0: bool = False
    codebook: Codebook = "mcg"
    max_half_bits: int = 0
    gate: Tensor | None = None
    gate_scale: Tensor | None = None
    gate_bias: Tensor | None = None
    up: Tensor | None = None
    up_scale: Tensor | None = None
    up_bias: Tensor | None = None
    down: Tensor | None = None
    down_scale: Tensor | None = None
    down_bias: Tensor | None = None
    trellises: Tensor | None = None
    table: Tensor | None = None
    hidden_scales: Tensor | None = None
    intermediate_scales: Tensor | None = None
    bias: Tensor | None = None

    def __init__(self, gate: Projection, up: Projection, down: Projection, *, pieces: int = 1) -> None:
        self.pieces = pieces
        for name, projection in zip(_PROJECTIONS, (gate, up, down), strict=True):
            is_list = isinstance(projection, Sequence) and len(projection) > 0
            if not (is_list or isinstance(projection, Tensor | DenseWeight | Fp8Weight)):
                raise InvalidArgument(f"Experts: {name} must be a list of one or more weights, or a stack")
        if isinstance(gate, Sequence) and isinstance(gate[0], Exl3Weight):
            self._pack(gate, up, down)
        elif pieces != 1:
            raise InvalidArgument("Experts: only EXL3 experts have pieces")
        else:
            self._stack(_stacked("gate", gate), _stacked("up", up), _stacked("down", down))

    def _stack(self, *stacks: DenseWeight | Fp8Weight) -> None:
        self.count, self.intermediate_size, hidden = stacks[0].weight.shape
        self.format = "fp8" if isinstance(stacks[0], Fp8Weight) else "dense"
        self.ue8m0 = getattr(stacks[0], "ue8m0", False)
        for name, stack in zip(_PROJECTIONS, stacks, strict=True):
            if stack.weight.dtype != stacks[0].weight.dtype or getattr(stack, "ue8m0", False) != self.ue8m0:
                raise InvalidArgument(f"Experts: {name} differs in format from gate")
            sizes = [hidden, self.intermediate_size] if name == "down" else [self.intermediate_size, hidden]
            if list(stack.weight.shape) != [self.count, *sizes]:
                raise InvalidArgument(
                    f"Experts: {name} must have shape {[self.count, *sizes]}, not {list(stack.weight.shape)}"
                )
            for key, tensor in stack.tensors().items():
                setattr(self, name if key == "weight" else f"{name}_{key}", tensor)

    def _pack(self, gate: Sequence[Weight], up: Projection, down: Projection) -> None:
        if not (
            isinstance(up, Sequence) and isinstance(down, Sequence) and len(gate) == len(up) == len(down)
        ):
            raise InvalidArgument("Experts: gate, up and down must be lists of one length")
        given = [layer for expert in zip(gate, up, down, strict=True) for layer in expert]
        layers = [layer for layer in given if isinstance(layer, Exl3Weight)]
        if len(layers) != len(given):
            raise InvalidArgument("Experts: EXL3 weights cannot be mixed with another format")
        on_host = [layer.to("cpu") for layer in layers]
        fields: list[tuple[object, ...]] = [(w.trellis, w.suh, w.svh, w.codebook, w.bias) for w in on_host]
        *packed, self.max_half_bits = _native.gather_exl3_experts(fields, self.pieces)
        self.trellises, self.table, self.hidden_scales, self.intermediate_scales, self.bias = (
            None if tensor is None else tensor.to(layers[0].device) for tensor in packed
        )
        assert self.hidden_scales is not None
        standing_for(self.hidden_scales, (tensor for layer in layers for tensor in layer.tensors().values()))
        self.format = "exl3"
        self.codebook = layers[0].codebook
        self.count = len(gate) // self.pieces
        self.intermediate_size = max(layer.svh.shape[0] for layer in layers[::3])


class MoeCaptures(NamedTuple):
    """Tensors that `moe` fills with what it computes on its way: packed f32, with zeros for a skipped slot.

    A token has S slots, which is k times the pieces of an expert.
    """

    fc1: Tensor | None = None
    """[T, S, 2 I], gate first."""
    activated: Tensor | None = None
    """[T, S, I]."""
    fc2: Tensor | None = None
    """[T, S, H], before the route's weight."""

    @staticmethod
    def empty(x: Tensor, experts: Experts, ids: Tensor) -> "MoeCaptures":
        """All three, for a call with these arguments."""
        slots = [size(x, 0), size(ids, 1) * experts.pieces]
        widths = 2 * experts.intermediate_size, experts.intermediate_size, size(x, 1)
        return MoeCaptures(*[shaped(x, [*slots, width], torch.float32) for width in widths])


def moe(
    x: Tensor,
    experts: Experts,
    ids: Tensor,
    weights: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    activation: Activation = "swiglu",
    alpha: float = 1.702,
    limit: float = 7.0,
    shared: Tensor | None = None,
    shared_gate: Tensor | None = None,
    capacity: int = 3072,
    captures: MoeCaptures | None = None,
    out: Tensor | None = None,
    variant: str | None = None,
    numerics: int | None = None,
) -> Tensor:
    """For each row of `x` [T, H], the weighted sum of `down(activation(gate(x), up(x)))` over its experts.

    `ids` and `weights` [T, k] are as `route` gives them; an id outside the experts is skipped. `shared` [T,
    H] is added last, times the sigmoid of `shared_gate` [T, 1] if there is one. The workspace grows with the
    tokens up to `capacity`; more are taken in parts, with the same bits. The activations are `swiglu`'s.
    `numerics` is the numerics version, by default the newest. Only FP8 experts differ between versions.
    """
    if not isinstance(experts, Experts):
        raise InvalidArgument(f"moe: experts must be samebits.Experts, not {type(experts).__name__}")
    out = like(x, out_dtype, out)
    fc1, activated, fc2 = (None, None, None) if captures is None else captures
    tokens = (
        x,
        ids,
        weights,
        out,
        activation,
        alpha,
        limit,
        shared,
        shared_gate,
        capacity,
        fc1,
        activated,
        fc2,
    )
    e = experts
    if e.format == "exl3":
        packed = e.trellises, e.table, e.hidden_scales, e.intermediate_scales, e.bias
        _exl3(*tokens, *packed, e.codebook, e.pieces, e.max_half_bits, variant)
        return out
    stacks = e.gate, e.gate_scale, e.gate_bias, e.up, e.up_scale, e.up_bias, e.down, e.down_scale, e.down_bias
    if e.format == "fp8":
        _fp8(*tokens, *stacks, e.ue8m0, variant, numerics)
    else:
        _dense(*tokens, *stacks, variant)
    return out


def moe_combine(
    routes: Tensor,
    rows: Tensor,
    weights: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    shared: Tensor | None = None,
    shared_gate: Tensor | None = None,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """The last step of `moe` by itself: `out[t]` adds `weights[t, s] * routes[rows[t, s]]` by ascending s.

    `routes` [R, H] holds rows of `MoeCaptures.fc2` in any order, and H is a multiple of 8. A slot of the
    int32 `rows` [T, S] that names no row is skipped. `shared` and `shared_gate` are `moe`'s.
    """
    out = shaped(routes, [size(rows, 0), size(routes, 1)], out_dtype, out)
    _combine(routes, rows, weights, out, shared, shared_gate, variant)
    return out
