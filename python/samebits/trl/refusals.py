"""What TRL's trainer takes, but ours could not honour exactly."""

from collections.abc import Mapping
from typing import Any

import torch

from samebits.errors import InvalidArgument

_WHOLE_SOFTMAX = "the trainer scores with the whole softmax, so rollouts must be drawn from it"
_OUR_ENGINE = "the rollouts come from samebits' engine"
_OUR_FORWARD = "the forward pass must have the engine's roundings"
_WHOLE_MODEL = "each process needs the whole model on one device, as with DDP"

# Each option of GRPOConfig, the values with which it has no effect, and why others are refused.
OPTIONS: dict[str, tuple[tuple[object, ...], str]] = {
    "top_k": ((0, None), _WHOLE_SOFTMAX),
    "top_p": ((1, None), _WHOLE_SOFTMAX),
    "min_p": ((0, None), _WHOLE_SOFTMAX),
    "repetition_penalty": ((1, None), _WHOLE_SOFTMAX),
    "vllm_structured_outputs_regex": ((None,), _WHOLE_SOFTMAX),
    "generation_kwargs": ((None, {}), _OUR_ENGINE),
    "cache_implementation": ((None,), _OUR_ENGINE),
    "use_vllm": ((False,), _OUR_ENGINE),
    "use_transformers_paged": ((False,), _OUR_ENGINE),
    "use_transformers_continuous_batching": ((False,), _OUR_ENGINE),
    "cast_lm_head_to_fp32": ((False,), f"{_OUR_FORWARD}, whose logits are f32 already"),
    "use_liger_kernel": ((False,), _OUR_FORWARD),
    "neftune_noise_alpha": ((None,), _OUR_FORWARD),
    "torch_compile": ((False,), _OUR_FORWARD),
    "fp16": ((False,), _OUR_FORWARD),
    "fp16_full_eval": ((False,), _OUR_FORWARD),
    "bf16_full_eval": ((False,), "it would round the master weights, and evaluation is in bf16 already"),
    "deepspeed": ((None,), _WHOLE_MODEL),
    "fsdp": ((None, False, "", []), _WHOLE_MODEL),
    "parallelism_config": ((None,), _WHOLE_MODEL),
}
_ARGUMENTS = {
    "peft_config": "an adapter rounds otherwise than the merged weights that the engine would hold",
    "quantization_config": "for FP8, give quant='fp8'",
    "rollout_func": _OUR_ENGINE,
}


def check_arguments(arguments: Mapping[str, Any]) -> None:
    """The trainer's, by name."""
    for name, reason in _ARGUMENTS.items():
        if arguments.get(name) is not None:
            raise InvalidArgument(f"{name} is not supported: {reason}")
    if (config := arguments.get("args")) is None:
        return
    for name, (neutral, reason) in OPTIONS.items():
        if (value := getattr(config, name)) not in neutral:
            raise InvalidArgument(f"{name}={value!r} is not supported: {reason}")
    if not config.temperature > 0:
        raise InvalidArgument(f"temperature must be above 0, not {config.temperature}")


def check_launch(accelerator: Any) -> None:
    """`accelerate launch` has settings of its own, which are not in the config."""
    for name, value, allowed, reason in (
        (
            "distributed_type",
            accelerator.distributed_type.value,
            ("NO", "MULTI_CPU", "MULTI_GPU"),
            _WHOLE_MODEL,
        ),
        ("dynamo_backend", accelerator.state.dynamo_plugin.backend.value, ("NO",), _OUR_FORWARD),
        ("mixed_precision", accelerator.mixed_precision, ("no", "bf16"), _OUR_FORWARD),
    ):
        if value not in allowed:
            raise InvalidArgument(f"accelerate's {name} {value} is not supported: {reason}")
    if accelerator.parallelism_config is not None:
        raise InvalidArgument(f"accelerate's parallelism_config is not supported: {_WHOLE_MODEL}")


def check_model(model: Any, mixed_precision: str) -> None:
    """`patch` and the engine check the rest."""
    if "vision_config" in model.config.sub_configs:
        raise InvalidArgument(
            f"{type(model).__name__} takes images: save the text model that AutoModelForCausalLM loads, "
            "and train that"
        )
    if len(devices := {str(parameter.device) for parameter in model.parameters()}) > 1:
        raise InvalidArgument(f"the model is on {' and '.join(sorted(devices))}: {_WHOLE_MODEL}")
    if model.dtype not in (torch.float32, torch.bfloat16):
        raise InvalidArgument(f"the model is {model.dtype}: load it with dtype=torch.float32 or bfloat16")
    if model.dtype == torch.float32 and mixed_precision != "bf16":
        raise InvalidArgument("bf16=False is not supported for an f32 model: its forward pass is in bf16")
