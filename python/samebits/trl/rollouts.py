"""An engine beside a model in training, which samples from that model's current weights."""

import json
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from transformers import PreTrainedModel

from samebits.engine.blank import blank_llm
from samebits.engine.request import Request
from samebits.engine.results import Generation
from samebits.transformers.numerics import numerics_of


class Rollouts:
    def __init__(self, model: PreTrainedModel, quant: str | None) -> None:
        self._model = model
        # Its checkpoint may not exist, or the model may have been resized or configured otherwise since.
        self.llm = blank_llm(
            json.loads(model.config.to_json_string()),
            dict(model.named_parameters()),
            device=str(model.device),
            quant=quant,
            numerics=numerics_of(model),
        )

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Meanwhile the engine has the model's weights, and the memory that the trainer does not use."""
        torch.cuda.empty_cache()
        try:
            self.llm.update_weights(self._model.state_dict())
            yield
        finally:
            self.llm.release_cache()

    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        key: str,
        max_tokens: int | None,
        temperature: float,
        stop_tokens: Sequence[int],
    ) -> list[Generation]:
        """Each prompt gets a seed of its own, from `key` and its place."""
        seeds = random.Random(key)
        context = self.llm.info.context_limit
        requests = [
            Request(
                prompt,
                # The engine could draw one token more, since it never feeds the last. The trainer does.
                max_tokens=min(max_tokens or context, max(context - len(prompt), 1)),
                seed=seeds.getrandbits(64),
            )
            for prompt in prompts
        ]
        return self.llm.generate(
            requests, temperature=temperature, stop_tokens=stop_tokens, hash_logits=False
        )
