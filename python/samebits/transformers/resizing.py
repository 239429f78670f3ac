"""`resize_token_embeddings` for a patched model. transformers resizes only a head of PyTorch's class."""

from typing import Any

from torch import nn

from samebits.errors import InvalidArgument
from samebits.transformers.linear import Linear
from samebits.transformers.training.layers import Linear as TrainableLinear


def resize_token_embeddings(
    model: Any,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    *args: Any,
    **options: Any,
) -> Any:
    def resize() -> Any:
        return type(model)._resize_token_embeddings(
            model, new_num_tokens, pad_to_multiple_of, *args, **options
        )

    head = model.get_output_embeddings()
    if not isinstance(head, Linear | TrainableLinear):
        return resize()
    embeddings = model.get_input_embeddings()
    if new_num_tokens in (None, len(embeddings.weight)) and not len(embeddings.weight) % (
        pad_to_multiple_of or 1
    ):
        return embeddings
    if type(head) not in (Linear, TrainableLinear) or head.format != "16-bit":
        raise InvalidArgument("the embeddings cannot be resized, since the head is quantized or sharded")
    plain = nn.Linear(head.in_features, head.out_features, head.bias is not None, "meta")
    plain._parameters.update(head._parameters)
    model.set_output_embeddings(plain)
    try:
        return resize()
    finally:
        resized = model.get_output_embeddings()
        head._parameters.update(resized._parameters)
        head.out_features = len(resized.weight)
        model.set_output_embeddings(head)
