"""Reads one rank's share of a checkpoint."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from samebits import _native
from samebits.distributed.linear import covering_blocks
from samebits.distributed.modules import DealtExperts, GatheredColumns, LocalColumns
from samebits.distributed.ranks import Ranks
from samebits.distributed.shares import BLOCK, column_shares, expert_shares, head_shares
from samebits.transformers.experts import Router, StackedExperts
from samebits.transformers.linear import Linear
from samebits.transformers.loading import Loader


class ShareLoader(Loader):
    def __init__(
        self,
        model: PreTrainedModel,
        checkpoint: _native.Checkpoint,
        device: torch.device,
        quant: str | None,
        ranks: Ranks,
    ) -> None:
        super().__init__(model, checkpoint, device, quant)
        self.ranks = ranks
        self.heads = head_shares(
            model.config.num_attention_heads, model.config.num_key_value_heads, ranks.size
        )
        attention: Any = model.base_model.get_submodule("layers.0.self_attn")
        self.head_size: int = attention.head_dim

    def load(self) -> None:
        super().load()
        head = self.model.lm_head
        if not isinstance(head, GatheredColumns):  # It is tied, and can use rows of the embeddings.
            whole = Linear.plain(head.weight)
            rows, inside = covering_blocks(
                self._own_columns("lm_head", whole.out_features), 1, whole.out_features
            )
            local = LocalColumns(Linear.plain(head.weight[rows.start : rows.stop]), inside)
            self.model.lm_head = self._gathering("lm_head", local, whole)

    def linear(self, path: str, empty: Linear) -> Linear:
        if isinstance(empty, Router):
            return super().linear(path, empty)
        name = path.rpartition(".")[2]
        stored = self.stored(path, empty)
        block = BLOCK if self.reader.formats.quantizes_module(path) else stored.block
        blocks, inside = covering_blocks(self._own_columns(name, stored.outputs), block, stored.outputs)
        local = LocalColumns(
            self.reader.linear(stored.shard(blocks.start, len(blocks)), path, self.device), inside
        )
        return self._gathering(name, local, empty) if name in ("o_proj", "down_proj", "lm_head") else local

    def experts(self, path: str, empty: StackedExperts) -> nn.Module:
        count, hidden, intermediate = empty.down_proj.shape
        name, own = self.stored_name(path), expert_shares(count, self.ranks.size)[self.ranks.rank]
        read = self.reader.experts(
            name, count, hidden, intermediate, self.device, empty.activation, own or range(1)
        )
        for expert in set(range(count)) - set(own):
            for tensor in self.checkpoint.untaken(f"{name}.{expert}."):
                self.checkpoint.skip(tensor)
        return DealtExperts(read, bool(own), count, self.ranks)

    def _own_columns(self, name: str, outputs: int) -> range:
        """Attention and MLPs cannot be empty, so a rank without a share takes the first head or column."""
        rank = self.ranks.rank
        if name in ("q_proj", "k_proj", "v_proj"):
            heads = (self.heads[rank].queries if name == "q_proj" else self.heads[rank].kv) or range(1)
            return range(heads.start * self.head_size, heads.stop * self.head_size)
        columns = column_shares(outputs, self.ranks.size)[rank]
        return (columns or range(1)) if name in ("gate_proj", "up_proj") else columns

    def _gathering(self, name: str, local: LocalColumns, whole: Linear) -> GatheredColumns:
        def widths(columns: int) -> list[int]:
            return [len(share) for share in column_shares(columns, self.ranks.size)]

        input_widths = {
            "o_proj": [len(share.queries) * self.head_size for share in self.heads],
            "down_proj": widths(whole.in_features),
        }
        return GatheredColumns(local, self.ranks, widths(whole.out_features), input_widths.get(name))
