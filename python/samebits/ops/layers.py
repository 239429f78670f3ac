"""Linear layers in any format, and embeddings."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samebits.errors import InvalidArgument
from samebits.ops._op import declare
from samebits.ops._outputs import rows_like, shaped, size
from samebits.ops.weights import DenseWeight, Exl3Weight, Fp8Weight, Weight

__all__ = ["dense_gemm", "embedding", "exl3_linears", "linear"]

_WITH_BIAS = (Exl3Weight, Fp8Weight, DenseWeight)

_dense = declare("dense_gemm", writes=["out"])
_fp8 = declare("fp8_linear", writes=["out"], fp8=["weight"])
_exl3 = declare("exl3_linear", writes=["out"])
_exl3_together = declare("exl3_linears", writes=["out"])
_embedding = declare("embedding", writes=["out"])


def dense_gemm(
    a: Tensor,
    b: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    constant_weights: bool = False,
    variant: str | None = None,
) -> Tensor:
    """`a b^T + bias`, for `a` [..., K] and `b` [N, K], both bf16 or both f16. Options are `fp8_gemm`'s."""
    out = rows_like(a, size(b, 0), out_dtype, out)
    _dense(a, b, out, bias, constant_weights, variant)
    return out


def linear(
    x: Tensor,
    weight: Weight,
    out_dtype: torch.dtype | None = None,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """A linear layer's output [..., N] for `x` [..., K], by default in the dtype of `x`.

    A plain tensor is a bf16 or f16 matrix [N, K], and `x` has its dtype. An `Fp8Weight` quantizes `x` as
    `fp8_quantize` does. `bias` is for a weight without its own.
    """
    if isinstance(weight, _WITH_BIAS) and weight.bias is not None:
        if bias is not None:
            raise InvalidArgument("linear: bias is given, but the weight has its own")
        bias = weight.bias
    if isinstance(weight, Exl3Weight):
        out = rows_like(x, weight.out_features, out_dtype, out)
        _exl3(
            x,
            weight.trellis,
            weight.suh,
            weight.svh,
            weight.codebook,
            weight.input_exponent,
            out,
            bias,
            variant,
        )
    elif isinstance(weight, Fp8Weight):
        out = rows_like(x, weight.weight.shape[0], out_dtype, out)
        _fp8(x, weight.weight, weight.scale, out, bias, weight.ue8m0, weight.constant, variant)
    elif isinstance(weight, DenseWeight):
        out = rows_like(x, weight.weight.shape[0], out_dtype, out)
        _dense(x, weight.weight, out, bias, weight.constant, variant)
    elif isinstance(weight, Tensor):
        out = rows_like(x, size(weight, 0), out_dtype, out)
        _dense(x, weight, out, bias, False, variant)
    else:
        raise InvalidArgument(
            f"linear: weight must be a tensor or a samebits weight, not {type(weight).__name__}"
        )
    return out


def exl3_linears(
    x: Tensor | Sequence[Tensor],
    weights: Sequence[Exl3Weight],
    out_dtype: torch.dtype | None = None,
    *,
    out: Sequence[Tensor] | None = None,
    variant: str | None = None,
) -> list[Tensor]:
    """`linear` with one to three weights, such as query, key and value, in shared launches.

    `x` is one input for all, or an input of one shape for each.
    """
    inputs = [x] * len(weights) if isinstance(x, Tensor) else list(x)
    if len(inputs) != len(weights) or (out is not None and len(out) != len(weights)):
        raise InvalidArgument("exl3_linears: x and out must have a tensor for each weight")
    outputs, trellises, suhs, svhs, codebooks, exponents, biases = [], [], [], [], [], [], []
    for i, weight in enumerate(weights):
        if not isinstance(weight, Exl3Weight):
            raise InvalidArgument(
                f"exl3_linears: each weight must be an Exl3Weight, not {type(weight).__name__}"
            )
        outputs.append(rows_like(inputs[i], weight.out_features, out_dtype, None if out is None else out[i]))
        trellises.append(weight.trellis)
        suhs.append(weight.suh)
        svhs.append(weight.svh)
        codebooks.append(weight.codebook)
        exponents.append(weight.input_exponent)
        biases.append(weight.bias)
    _exl3_together(inputs, trellises, suhs, svhs, codebooks, exponents, outputs, biases, variant)
    return outputs


def embedding(
    ids: Tensor,
    table: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """The rows of `table` for int32 `ids`. A negative id gives zeros, and one past the table NaN."""
    out = shaped(table, [*ids.shape, size(table, -1)], out_dtype, out)
    _embedding(ids, table, out, variant)
    return out
