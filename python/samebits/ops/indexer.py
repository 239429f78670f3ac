"""The indexer of sparse attention, which scores blocks of 4 tokens against 4 index queries of 128.

The index cache is [pages, page_size / 4, 128], and the four index tensors are `paged_attention`'s.
include/samebits/indexer.hpp gives the limits, and the results of padding and of bad indices.
"""

import torch
from torch import Tensor

from samebits.ops._op import declare
from samebits.ops._outputs import like, shaped, size, sized

__all__ = ["index_prepare", "index_scores", "index_select"]

_BLOCK_TOKENS = 4

_prepare = declare("index_prepare", writes=["raw_keys", "index_cache", "out"], names={"q_out": "out"})
_scores = declare("index_scores", writes=["scores", "lengths"])
_select = declare("index_select", writes=["out"], names={"blocks": "out"})


def index_prepare(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    rope_table: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_len: Tensor,
    ring_ids: Tensor,
    raw_keys: Tensor,
    index_cache: Tensor,
    *,
    eps: float = 1e-6,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """Norms (with 1 + weight) and rotates `q` [rows, 4, 128], and caches the blocks that `k` completes.

    A block's key is the mean of its rows of `k` [rows, 128], normed and rotated. Request b keeps its latest
    keys in `raw_keys[ring_ids[b]]`, which is [rings, 3 to 256, 128] and needs no clearing.
    """
    out = like(q, out_dtype, out)
    pages = qo_indptr, kv_indptr, kv_indices, kv_last_page_len
    _prepare(q, k, q_weight, k_weight, rope_table, *pages, ring_ids, raw_keys, index_cache, out, eps, variant)
    return out


def index_scores(
    q: Tensor,
    index_cache: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_len: Tensor,
    max_kv_length: int,
    *,
    out: tuple[Tensor, Tensor] | None = None,
    variant: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The sum over heads of `relu(q . key) / sqrt(128)`, for each block that a row sees.

    Returns f32 scores [rows, max_kv_length / 4] and int32 lengths [rows]. Scores from a row's length on are
    zero, or are left alone in `out`.
    """
    if out is None:
        zeros = shaped(q, [size(q, 0), max_kv_length // _BLOCK_TOKENS], torch.float32).zero_()
        out = zeros, shaped(q, [size(q, 0)], torch.int32)
    scores, lengths = out
    pages = qo_indptr, kv_indptr, kv_indices, kv_last_page_len
    _scores(q, index_cache, *pages, scores, lengths, max_kv_length, variant)
    return scores, lengths


def index_select(
    q: Tensor,
    index_cache: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_len: Tensor,
    max_kv_length: int,
    k: int,
    *,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """`topk` of `index_scores`, without holding all scores: each row's k best blocks, ascending, then -1."""
    out = sized(q, [size(q, 0), k], torch.int32, out)
    _select(q, index_cache, qo_indptr, kv_indptr, kv_indices, kv_last_page_len, out, max_kv_length, variant)
    return out
