"""The requests that `verify` runs: few tokens, arranged to reach every part of the engine."""

import hashlib
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from samebits import _native

COUNT = 32
SMALL_PAGE = 16  # The engine's least, so that short prompts fill pages.

_LONGEST_FILLER = 32  # So that all of them start within two steps.
_MISQUOTING = 6  # The least length of a prompt that gives two right drafts and a wrong one.
_ALL_NOISE = 1e9  # A temperature at which a draw depends on the seed and the position, and not on the logits.
_SAMPLINGS = [(0.0, 0, 1.0), (1.0, 0, 1.0), (0.0, 0, 1.0), (0.7, 40, 0.9)]  # Temperature, top-k and top-p.


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    max_tokens: int
    sampling: _native.Sampling
    masks: Sequence[bytes] = ()
    """For each token of the answer, as a schema would give them."""
    options: dict[str, Any] = field(default_factory=dict)
    """Of the engine's request."""

    @property
    def length(self) -> int:
        """With its answer."""
        return len(self.tokens) + self.max_tokens


def seeded_prompts(
    info: _native.ModelInfo,
    longest: int,
    max_tokens: int,
    seed: int,
    answer_to: Callable[[Prompt], list[int]],
) -> list[Prompt]:
    """`answer_to` runs a prompt. It is called three times at most."""
    generator, vocabulary = random.Random(seed), info.vocabulary

    def between(least: int, most: int) -> int:
        # Of the generator's methods, Python keeps only random() the same in every version.
        return least + int(generator.random() * (max(least, most) - least + 1))

    def noise(length: int) -> list[int]:
        return [between(0, vocabulary - 1) for _ in range(length)]

    first = noise(longest)
    page = min(SMALL_PAGE, longest)
    shaped = [
        first,
        noise(1),
        (noise(2) * longest)[: max(longest // 2, 1)],  # Repeats give n-gram look-up something to find.
        noise(max(page - 1, 1)),  # Its answer needs a new page, which a full cache has to take from another.
        first[: longest - longest // 4] + noise(longest // 8),  # A prefix to reuse.
    ]
    requests = [(tokens, max_tokens) for tokens in shaped]
    # The rest are there to fill batches, and to end at different times.
    while len(requests) < COUNT - 1:
        answer = between(max(max_tokens // 4, 2), max_tokens // 2)
        requests.append((noise(between(1, min(longest // 8, _LONGEST_FILLER))), min(answer, max_tokens)))

    prompts = []
    for index, (tokens, answer) in enumerate(requests):
        temperature, top_k, top_p = _SAMPLINGS[index % len(_SAMPLINGS)]
        sampling = _native.Sampling(temperature=temperature, top_k=top_k, top_p=top_p, seed=between(0, 2**32))
        prompts.append(Prompt(tokens, answer, sampling))

    def foreseen(length: int, count: int) -> tuple[Prompt, list[int]]:
        """A prompt, and how its answer starts whatever its tokens are."""
        probe = Prompt(noise(length), count, _native.Sampling(temperature=_ALL_NOISE, seed=between(0, 2**32)))
        return replace(probe, max_tokens=max_tokens), answer_to(probe)

    # Not every model continues a pattern. Any model continues this one, and so is given n-gram drafts.
    probe, [token] = foreseen(min(longest, 2), 1)
    prompts.append(replace(probe, tokens=[token] * len(probe.tokens)))

    # A recurrent state must take in some of a step's drafts and forget the rest. These two prompts quote the
    # start of their own answers, and then misquote them.
    if info.recurrent and longest >= _MISQUOTING and max_tokens >= 4:
        for index, length, right_drafts in ((-2, _MISQUOTING, 2), (-3, longest, 1)):
            probe, (*right, following) = foreseen(length, right_drafts + 2)
            last = probe.tokens[-1]
            quote = [last, *right, (following + 1) % vocabulary, last]
            prompts[index] = replace(probe, tokens=probe.tokens[: -len(quote)] + quote)
    return prompts


def with_other_settings(prompts: list[Prompt], vocabulary: int, seed: int) -> list[Prompt]:
    """Some of those prompts again, with the settings that they leave out."""
    first, single, repetitive, _, prefixed, *_ = prompts
    penalties: dict[str, Any] = {
        "repetition_penalty": 1.3,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.25,
    }
    # It makes the answer repeat the prompt's token, so that drafts are accepted while the penalties grow.
    bias = {repetitive.tokens[-1]: 30.0}
    size = -(-vocabulary // 32) * 4
    masks = [hashlib.shake_128(f"{seed} {row}".encode()).digest(size) for row in range(single.max_tokens)]
    drawn = _native.Sampling(temperature=0.9, min_p=0.1, top_k=50, seed=seed, **penalties)
    return [
        replace(
            repetitive, sampling=_native.Sampling(temperature=1, seed=seed, logit_bias=bias, **penalties)
        ),
        replace(first, sampling=drawn, options={"top_logprobs": 5}),  # Another sample, on the same pages.
        replace(prefixed, options={"top_logprobs": 2, "score_prompt": True, "cache_salt": "another"}),
        replace(single, sampling=drawn, masks=masks),
    ]
