"""Keeps a model's ranks on the same inputs. Shares of different inputs would join into nonsense."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from samebits.distributed.ranks import Ranks
from samebits.errors import InvalidArgument
from samebits.transformers.inputs import as_keywords
from samebits.transformers.methods import OwnMethod
from samebits.transformers.packing import BOUNDARIES
from samebits.transformers.versions import cache_in

_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", *BOUNDARIES)


def from_each_rank(value: int, ranks: Ranks, device: torch.device) -> list[int]:
    return ranks.gather(torch.tensor([value], device=device), [1] * ranks.size).tolist()


def require_same(what: str, values: list[object], ranks: Ranks, device: torch.device) -> None:
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, Tensor):
            digest.update(repr(value.shape).encode())
            digest.update(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            digest.update(repr(value).encode())
    digests = from_each_rank(int.from_bytes(digest.digest()[:8], signed=True), ranks, device)
    if others := [rank for rank, theirs in enumerate(digests) if theirs != digests[0]]:
        raise InvalidArgument(f"every rank must have the same {what}, but ranks 0 and {others[0]} differ")


def _generate_with_one_seed(model: Any, *args: Any, **options: Any) -> Any:
    device = model.device
    seed = from_each_rank(int(torch.randint(2**62, (), device="cpu")), model.ranks, device)[0]
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(seed)
        return type(model).generate(model, *args, **options)


def keep_in_lockstep(model: Any, ranks: Ranks) -> None:
    def check_inputs(decoder: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        keywords = as_keywords(decoder, args, keywords)
        cache = cache_in(keywords)
        cached = 0 if cache is None else int(cache.get_seq_length())
        inputs = [value if isinstance(value, Tensor | list) else None for value in map(keywords.get, _INPUTS)]
        require_same("inputs", [cached, *inputs], ranks, decoder.device)

    # First, so that no rank refuses its inputs while the others wait for it.
    model.base_model.register_forward_pre_hook(check_inputs, with_kwargs=True, prepend=True)
    model.ranks = ranks
    model.generate = OwnMethod(_generate_with_one_seed, model)
    model.generation_config.disable_compile = True  # A pass reads its inputs on the host.
