"""Attention over a paged cache, with FlashInfer's conventions for pages and ragged batches.

The caches are two bf16 or f16 tensors [pages, page_size, kv_heads, head_size] with any first three strides.
An FP8 cache is uint8, with head_size + 8 on its last axis.
Index tensors are int32. include/samebits/attention.hpp gives the limits, and the results of bad indices.
"""

import torch
from torch import Tensor

from samebits.ops._op import declare
from samebits.ops._outputs import like

__all__ = ["cache_write", "paged_attention"]


_cache_write = declare("cache_write", writes=["k_cache", "v_cache"])
_attention = declare("paged_attention", writes=["out"], versioned=True)


def cache_write(
    k: Tensor, v: Tensor, slots: Tensor, k_cache: Tensor, v_cache: Tensor, *, variant: str | None = None
) -> None:
    """Copies row i of `k` and `v` [rows, kv_heads, head_size] to `slots[i] = page * page_size + offset`.

    A slot outside the cache, such as -1, writes nothing.
    """
    _cache_write(k, v, slots, k_cache, v_cache, variant)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_len: Tensor,
    max_kv_length: int,
    *,
    scale: float | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    variant: str | None = None,
    numerics: int | None = None,
) -> Tensor:
    """Causal attention for `q` [rows, heads, head_size]. `scale` is 1 / sqrt(head_size) if None.

    Request b owns the rows from `qo_indptr[b]`, which are its last tokens and are in the cache already, and
    the pages that `kv_indices` lists from `kv_indptr[b]`. Rows that no request owns get zeros.
    `max_kv_length` bounds every request's tokens: it sizes the launch and changes no bit, but a row past it
    gets NaN. `numerics` is the numerics version, by default the newest.
    """
    out = like(q, out_dtype, out)
    _attention(
        q,
        k_cache,
        v_cache,
        qo_indptr,
        kv_indptr,
        kv_indices,
        kv_last_page_len,
        out,
        max_kv_length,
        scale,
        variant,
        numerics,
    )
    return out
