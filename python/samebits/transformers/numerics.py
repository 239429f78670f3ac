"""The numerics version of a patched model, which each of its modules holds."""

from torch import nn

_KEY = "_samebits_numerics"


def use_numerics(model: nn.Module, version: int) -> None:
    for module in model.modules():
        vars(module)[_KEY] = version


def numerics_of(module: nn.Module) -> int | None:
    """None stands for the newest."""
    version: int | None = vars(module).get(_KEY)
    return version
