"""`output_router_logits`, for which transformers looks for routers by a class that ours do not have."""

from torch import Tensor, nn
from transformers.utils import output_capturing

from samebits.transformers.experts import Router
from samebits.transformers.training.experts import Router as TrainableRouter


def _record_logits(_router: Router, _args: object, output: tuple[Tensor, ...]) -> None:
    collected = output_capturing._active_collector.get()  # type: ignore[no-untyped-call]
    if collected is not None and "router_logits" in collected:
        collected["router_logits"].append(output[0])


def record_routers(model: nn.Module) -> None:
    """A router has transformers' own hook if the model recorded something before it was patched."""
    recording = (__name__, output_capturing.__name__)
    for module in model.modules():
        is_recorded = any(getattr(h, "__module__", "") in recording for h in module._forward_hooks.values())
        if isinstance(module, Router | TrainableRouter) and not is_recorded:
            module.register_forward_hook(_record_logits)
