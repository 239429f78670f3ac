"""Driving the native engine directly."""

import functools

from samebits import _native

PROMISED = [
    "tokens",
    "logprobs",
    "sampled_logprobs",
    "top_logprobs",
    "prompt_logprobs",
    "prompt_top_logprobs",
    "choices",
    "logits_sha256",
    "running_hashes",
    "experts",
    "blocks",
]


@functools.cache
def load(folder, device="cpu"):
    return _native.load(folder, -1 if device == "cpu" else 0, False, None, None)


def engine_for(model, **options):
    return _native.Engine(model, _native.EngineOptions(**{"page_size": 16} | options))


def alone(folder, requests):
    """On the CPU, with nothing shared."""
    return engine_for(load(folder), max_streams=1, reuse_prefixes=False).complete(requests)


def promised(completions):
    return [{name: getattr(completion, name) for name in PROMISED} for completion in completions]


def text(length, seed=0):
    return [(position * position * 7 + position * seed + seed) % 251 for position in range(length)]
