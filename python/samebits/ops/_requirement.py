"""Refuses to be imported without a PyTorch that the extension can reach."""

_REMEDY = "pip install 'samebits[torch]'"

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ImportError(f"the ops of samebits need PyTorch: {_REMEDY}") from None

if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"the ops of samebits need PyTorch 2.11 or later, not {torch.__version__}: {_REMEDY}")
