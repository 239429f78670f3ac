"""Checks what a caller asks of a model, and makes the engine's requests. Any thread may call this."""

import dataclasses
import datetime

from samebits import _native
from samebits.engine.checks import token_ids
from samebits.engine.guides import Guide
from samebits.engine.loaded_model import LoadedModel, Recording
from samebits.engine.request import Job, Request, is_conversation
from samebits.engine.settings import Settings, fresh_seed, sample_seed
from samebits.errors import InvalidArgument, naming
from samebits.text.conversation import Conversation
from samebits.text.plain_json import checked_text


def jobs_of(
    model: LoadedModel, request: Request, defaults: Settings, date: datetime.date | None, recording: Recording
) -> list[Job]:
    """One for each sample."""
    with naming(request.name):
        settings, samples = request.settings(defaults), request.samples()
        if request.seed is None and settings.temperature > 0:
            settings = dataclasses.replace(settings, seed=fresh_seed())
        salt = "" if request.cache_salt is None else checked_text("cache_salt", request.cache_salt)
        _check_for(model, settings)
        stop_tokens = token_ids("stop_tokens", settings.stop_tokens, model.info.vocabulary)
        prompt, conversation = prompt_of(model, request, date)
        jobs = []
        for sample in range(samples):
            own = (
                dataclasses.replace(settings, seed=sample_seed(settings.seed, sample)) if sample else settings
            )
            guide = _guide(model, own, [])
            native = _native.Request(
                prompt,
                max_tokens=own.max_tokens,
                stop_tokens=stop_tokens,
                sampling=own.sampling(),
                top_logprobs=own.top_logprobs,
                score_prompt=own.prompt_logprobs,
                masks=guide.masks if guide else None,
                cache_salt=salt,
                **recording,
            )
            jobs.append(Job(request.name, prompt.copy(), own, native, guide, conversation))
        return jobs


def forcing_job(
    model: LoadedModel,
    name: str | None,
    prompt: list[int],
    forced: list[int],
    settings: Settings,
    recording: Recording,
) -> Job:
    """It scores given tokens, as if these settings had generated them."""
    _check_for(model, settings)
    guide = _guide(model, settings, forced)
    native = _native.Request(
        prompt,
        forced=forced,
        max_tokens=len(forced),
        sampling=settings.sampling(),
        top_logprobs=settings.top_logprobs,
        score_prompt=settings.prompt_logprobs,
        masks=guide.masks if guide else None,
        **recording,
    )
    return Job(name, prompt, settings, native, guide)


def prompt_of(
    model: LoadedModel, request: Request, date: datetime.date | None
) -> tuple[list[int], Conversation | None]:
    """Its tokens, and the conversation that a receipt records. Plain text is recorded by its tokens alone."""
    given, conversation = request.prompt, None
    has_extras = bool(request.tools or request.template_options)
    if isinstance(given, str) and has_extras and not request.raw:
        given = [{"role": "user", "content": given}]
    if is_conversation(given):
        if request.raw:
            raise InvalidArgument("messages cannot be raw: they need the chat template")
        conversation = Conversation.of(given, request.tools, request.template_options, date)
        given = model._encode_conversation(conversation)
    elif has_extras:
        raise InvalidArgument(
            "tools and template_options need the chat template, which raw text and ids skip"
        )
    elif isinstance(given, str):
        given = model._encode_prompt(given, bool(request.raw), date=date)
    return model._input(given, model.info.context_limit, "the prompt"), conversation


def _check_for(model: LoadedModel, settings: Settings) -> None:
    vocabulary = model.info.vocabulary
    if settings.shown_tokens:
        token_ids("shown_tokens", settings.shown_tokens, vocabulary)
    if (token := max(settings.logit_bias, default=0)) >= vocabulary:
        raise InvalidArgument(f"logit_bias: token {token} is outside the vocabulary of {vocabulary}")
    if (settings.stop or settings.is_constrained) and not model.has_tokenizer:
        name = "stop strings" if settings.stop else "schemas and grammars"
        raise InvalidArgument(f"{model.folder} has no tokenizer.json, which {name} need")


def _guide(model: LoadedModel, settings: Settings, forced: list[int]) -> Guide | None:
    if not settings.is_constrained:
        return None
    if not settings.stop_tokens:
        raise InvalidArgument("an answer with json_schema or grammar needs a stop token to end with")
    stop_tokens = token_ids("stop_tokens", settings.stop_tokens, model.info.vocabulary)
    return Guide(model._grammars.start(settings.json_schema, settings.grammar), stop_tokens, forced)
