"""What a caller asks for, and what reaches the engine."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from samebits import _native
from samebits.engine.checks import as_list, is_one_sequence, whole_number
from samebits.engine.guides import Guide
from samebits.engine.settings import SETTING_NAMES, Settings
from samebits.errors import InvalidArgument
from samebits.text.conversation import Conversation

MAX_SAMPLES = 4096

Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Request:
    """A prompt with settings of its own. Where one is None, that of the call applies."""

    prompt: str | Sequence[int] | Messages
    _: KW_ONLY
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop_tokens: Sequence[int] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None = None
    stop: str | Sequence[str] | None = None
    json_schema: Mapping[str, Any] | str | None = None
    grammar: str | None = None
    shown_tokens: Sequence[int] | None = None
    top_logprobs: int | None = None
    prompt_logprobs: bool | None = None
    n: int | None = None
    raw: bool | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    template_options: Mapping[str, Any] | None = None
    cache_salt: str | None = dataclasses.field(default=None, repr=False)
    name: str | None = None
    """What an error calls it."""

    def settings(self, defaults: Settings) -> Settings:
        own = {name: value for name in SETTING_NAMES if (value := getattr(self, name)) is not None}
        return dataclasses.replace(defaults, **own) if own else defaults

    def samples(self) -> int:
        return 1 if self.n is None else whole_number("n", self.n, 1, MAX_SAMPLES)

    def or_else(self, **others: Any) -> "Request":
        """With these values where its own are None."""
        missing = {name: value for name, value in others.items() if value is not None}
        missing = {name: value for name, value in missing.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **missing) if missing else self


@dataclass(frozen=True)
class Job:
    """One sample of a request that has passed the checks. It can be submitted once."""

    name: str | None
    prompt: list[int]
    settings: Settings
    request: _native.Request
    guide: Guide | None = None
    conversation: Conversation | None = None


def is_conversation(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def as_requests(prompts: object, seed: Any) -> list[Request]:
    """One prompt or several, named, and with their seeds if `seed` lists them."""
    items = [prompts] if isinstance(prompts, str | Request) else as_list("prompts", prompts)
    if is_one_sequence(items) or is_conversation(items):
        items = [items]
    seed = seed.tolist() if hasattr(seed, "tolist") else seed
    seeds = as_list("seed", seed) if isinstance(seed, Iterable) else [seed] * len(items)
    if len(seeds) != len(items):
        raise InvalidArgument(f"there are {len(items)} prompts, but {len(seeds)} seeds")
    requests = []
    for index, (item, listed_seed) in enumerate(zip(items, seeds, strict=True)):
        request = item if isinstance(item, Request) else Request(item)
        name = f"prompt {index}" if len(items) > 1 else None
        requests.append(request.or_else(name=name, seed=listed_seed))
    return requests
