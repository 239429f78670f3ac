"""The parts of a mixture-of-experts layer."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from samebits import ops
from samebits.errors import InvalidArgument
from samebits.ops.activation import Activation
from samebits.transformers.expert_names import by_projection, fused_name
from samebits.transformers.formats import BLOCK, blocks
from samebits.transformers.linear import Linear
from samebits.transformers.module import Module, State, assigns, frozen
from samebits.transformers.numerics import numerics_of

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")

Projections = Sequence[Linear]
"""One expert's gate, up and down."""


class Router(Linear):
    def __init__(self, layer: Linear, k: int, renormalize: bool) -> None:
        """Takes over the layer's tensors."""
        vars(self).update(vars(layer))
        self.k = k
        self.renormalize = renormalize

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        """The f32 logits, and the weights and ids of the chosen experts."""
        logits = ops.linear(x.reshape(-1, self.in_features).contiguous(), self.operand(), torch.float32)
        weights, ids = ops.route(logits, self.k, renormalize=self.renormalize)
        return logits, weights, ids

    @property
    def description(self) -> str:
        return f"{self.format} router"


class Experts(Module):
    format: str

    def __init__(self, count: int, activation: Activation) -> None:
        super().__init__()
        self.num_experts = count
        self.activation = activation

    def operand(self) -> ops.Experts:
        raise NotImplementedError

    def forward(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        shared: Tensor | None = None,
        shared_gate: Tensor | None = None,
    ) -> Tensor:
        # A router that was left as it was gives other dtypes.
        return ops.moe(
            x.contiguous(),
            self.operand(),
            ids.int().contiguous(),
            weights.float().contiguous(),
            self.out_dtype,
            activation=self.activation,
            shared=shared,
            shared_gate=shared_gate,
            numerics=numerics_of(self),
        )

    @property
    def description(self) -> str:
        return f"{self.format} experts"

    def extra_repr(self) -> str:
        return f"{self.format}, num_experts={self.num_experts}"


class HeldExperts(Experts):
    """Experts whose tensors are in the module. They are loaded from fused or from separate ones."""

    def _layers(self) -> dict[str, Linear]:
        """Views of each expert's layers, by prefix."""
        raise NotImplementedError

    def _is_saved_fused(self) -> bool:
        return False

    def _is_as_held(self, state: State, prefix: str) -> bool:
        """Such tensors need no views, so they can also be assigned."""
        return self.format == "16-bit" and all(key.removeprefix(prefix) in self._parameters for key in state)

    def _after_loading(self, layers: Sequence[Linear]) -> None:
        raise NotImplementedError

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._is_saved_fused():
            super()._save_to_state_dict(destination, prefix, keep_vars)
            return
        for name, layer in self._layers().items():
            # save_pretrained cannot take views of one buffer whose rows are padded.
            for key, tensor in layer.state_dict(prefix=prefix + name).items():
                destination[key] = tensor.contiguous()

    def check_state(self, state: State, prefix: str, assign: bool) -> None:
        if self._is_as_held(state, prefix):
            super().check_state(state, prefix, assign)
            return
        layers = self._layers()
        for name, own in by_projection(state, prefix, self.num_experts).items():
            if name not in layers:
                raise InvalidArgument(f"tensor {min(own)} is none of the layer's {self.format} experts")
            layers[name].check_state(own, prefix + name, assign)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, *arguments: Any) -> None:
        self.check_state(state_dict, prefix, assigns(metadata))
        if self._is_as_held(state_dict, prefix):
            super()._load_from_state_dict(state_dict, prefix, metadata, *arguments)
            self._after_loading([])
            return
        strict, missing, *others = arguments
        layers, given = self._layers(), by_projection(state_dict, prefix, self.num_experts)
        absent: list[str] = []
        for name, layer in layers.items():  # Views can only be copied into.
            layer._load_from_state_dict(given.get(name, {}), prefix + name, {}, strict, absent, *others)
        missing.extend(dict.fromkeys(map(fused_name, absent)) if self._is_saved_fused() else absent)
        self._after_loading(list(layers.values()))


class StackedExperts(HeldExperts):
    """16-bit or FP8 experts, fused as transformers holds them. No block of scales spans gate and up."""

    gate_up_proj: Tensor  # [E, 2 I, H]
    down_proj: Tensor  # [E, H, I]
    gate_up_proj_scale_inv: Tensor
    down_proj_scale_inv: Tensor

    def __init__(self, gate_up: Tensor, down: Tensor, activation: Activation) -> None:
        super().__init__(len(down), activation)
        self.format = "16-bit"
        self.ue8m0 = False
        self.gate_up_proj = frozen(gate_up)
        self.down_proj = frozen(down)
        self._align_rows()

    def _align_rows(self) -> None:
        """The GPU's kernels need rows that start on 16-byte boundaries."""
        for weight in (self.gate_up_proj, self.down_proj):
            count, rows, columns = weight.shape
            unit = 16 // weight.element_size()
            if weight.stride(1) % unit:
                room = weight.new_empty(count, rows, columns + -columns % unit)
                weight.data = room[..., :columns].copy_(weight.detach())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._align_rows()
        return self

    @classmethod
    def gather(
        cls,
        name: str,
        experts: Iterable[Projections],
        count: int,
        device: torch.device,
        activation: Activation,
    ) -> Self:
        """Copies one expert at a time to the device. `name` is for errors."""
        for index, expert in enumerate(experts):
            if index == 0:
                hidden, width = expert[0].in_features, expert[0].out_features
                shapes = [(count, 2 * width, hidden), (count, hidden, width)]
                gate_up, down = (torch.empty(s, dtype=expert[0].weight.dtype, device=device) for s in shapes)
                stack = cls(gate_up, down, activation)
                if expert[0].format == "FP8":
                    stack._hold_fp8(gate_up, down, expert[0].ue8m0)
            if any(layer.format != stack.format for layer in expert):
                raise InvalidArgument(f"{name}: a layer's experts must share a format")
            stack._write(index, expert)
        return stack

    def quantize(self, ue8m0: bool = False) -> None:
        """From 16 bits to FP8, in place."""
        if self.format != "16-bit":
            return
        sources = self._stacks()
        gate_up, down = (torch.empty_like(w, dtype=torch.float8_e4m3fn) for w in self.parameters())
        self._hold_fp8(gate_up, down, ue8m0)
        for source, weights, scales in zip(sources, self._stacks(), self._scales(), strict=True):
            for index in range(self.num_experts):
                ops.fp8_quantize_weight(source[index], ue8m0, out=(weights[index], scales[index]))

    def _hold_fp8(self, gate_up: Tensor, down: Tensor, ue8m0: bool) -> None:
        count, hidden, width = len(down), blocks(down.shape[1]), blocks(down.shape[2])
        del self.gate_up_proj, self.down_proj
        self.format = "FP8"
        self.ue8m0 = ue8m0
        for name, weight, grid in [
            ("gate_up_proj", gate_up, (count, 2 * width, hidden)),
            ("down_proj", down, (count, hidden, width)),
        ]:
            self.register_buffer(name, weight)
            self.register_buffer(f"{name}_scale_inv", weight.new_empty(grid, dtype=torch.float32))
        self._align_rows()

    def _write(self, index: int, expert: Projections) -> None:
        for stack, layer in zip(self._stacks(), expert, strict=True):
            stack[index].copy_(layer.weight)
        if self.format == "FP8":
            for stack, layer in zip(self._scales(), expert, strict=True):
                stack[index].copy_(layer.weight_scale_inv)

    def _is_saved_fused(self) -> bool:
        return self.format != "FP8" or self.down_proj.shape[2] % BLOCK == 0

    def _layers(self) -> dict[str, Linear]:
        layers = {}
        scales = self._scales() if self.format == "FP8" else [None] * len(PROJECTIONS)
        for name, weights, scale in zip(PROJECTIONS, self._stacks(), scales, strict=True):
            for index, weight in enumerate(weights.detach()):
                layer = (
                    Linear.plain(weight)
                    if scale is None
                    else Linear.fp8(weight, scale[index], None, self.ue8m0)
                )
                layer.model_dtype = self.model_dtype
                layers[f"{index}.{name}."] = layer
        return layers

    def _after_loading(self, layers: Sequence[Linear]) -> None:
        self._align_rows()

    def _stacks(self) -> list[Tensor]:
        return [*self.gate_up_proj.chunk(2, 1), self.down_proj]

    def _scales(self) -> list[Tensor]:
        return [*self.gate_up_proj_scale_inv.chunk(2, 1), self.down_proj_scale_inv]

    def operand(self) -> ops.Experts:
        if self.format == "16-bit":
            return ops.Experts(*self._stacks())
        pairs = zip(self._stacks(), self._scales(), strict=True)
        return ops.Experts(*[ops.Fp8Weight(weight, scale, ue8m0=self.ue8m0) for weight, scale in pairs])


class Exl3Experts(HeldExperts):
    """Packed for one launch. Its state_dict shows them as a checkpoint stores them, expert by expert."""

    format = "EXL3"
    trellises: Tensor
    hidden_scales: Tensor
    intermediate_scales: Tensor

    def __init__(self, name: str, experts: Sequence[Sequence[Projections]], activation: Activation) -> None:
        """Each expert is a list of its pieces. `name` is for errors."""
        super().__init__(len(experts), activation)
        self.pieces = len(experts[0])
        if any(len(expert) != self.pieces for expert in experts):
            raise InvalidArgument(f"{name}: every expert must be stored in as many pieces")
        layers = [layer for expert in experts for piece in expert for layer in piece]
        try:
            self._pack(layers)
        except InvalidArgument as error:
            raise InvalidArgument(f"{name}: {error}") from None
        self._trellis_shapes = [layer.trellis.shape for layer in layers]

    def _pack(self, layers: Sequence[Linear]) -> None:
        weights = [layer.operand() for layer in layers]
        packed = ops.Experts(weights[0::3], weights[1::3], weights[2::3], pieces=self.pieces)
        for name, tensor in packed.tensors().items():
            if name in self._buffers:
                getattr(self, name).copy_(tensor)
            else:
                self.register_buffer(name, tensor)
        self._options = packed.to("meta")

    def operand(self) -> ops.Experts:
        return self._options.with_tensors(self._buffers)  # type: ignore[arg-type]

    def _layers(self) -> dict[str, Linear]:
        """include/samebits/exl3_experts.hpp describes the packed tensors."""
        layers = {}
        trellises = torch.split(self.trellises, [shape.numel() for shape in self._trellis_shapes])
        for index, shape in enumerate(self._trellis_shapes):
            piece, projection = divmod(index, 3)
            scales = self.hidden_scales[piece, projection], self.intermediate_scales[piece, projection]
            suh, svh = scales[::-1] if PROJECTIONS[projection] == "down_proj" else scales
            inputs, outputs = 16 * shape[0], 16 * shape[1]
            rank = f".rank{piece % self.pieces}" if self.pieces > 1 else ""
            layers[f"{piece // self.pieces}.{PROJECTIONS[projection]}{rank}."] = Linear.exl3(
                trellises[index].view(shape),
                suh[:inputs],
                svh[:outputs],
                self._options.codebook,
                None,
                inputs,
                outputs,
            )
        return layers

    def _after_loading(self, layers: Sequence[Linear]) -> None:
        self._pack(layers)  # The table depends on the scales.


class SharedExpertBlock(Module):
    """Routed experts, then a shared one with a sigmoid gate, in one sum."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.gate = block.gate
        self.experts = block.experts
        self.shared_expert = block.shared_expert
        self.shared_expert_gate = block.shared_expert_gate

    def forward(self, hidden_states: Tensor) -> Tensor:
        x = hidden_states.flatten(0, -2)
        _, weights, ids = self.gate(x)
        out: Tensor = self.experts(x, ids, weights, self.shared_expert(x), self.shared_expert_gate(x))
        return out.view(hidden_states.shape)

    @property
    def description(self) -> str:
        return "sum of routed and shared experts"
