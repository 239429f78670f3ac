"""Calls that run a model: generation, scoring, teacher-forced logits and new weights."""

import dataclasses
import datetime
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, overload

from samebits import _native
from samebits.engine.answers import Answers, outcome_of
from samebits.engine.batcher import Batcher
from samebits.engine.checks import as_list, is_one_sequence, whole_number
from samebits.engine.jobs import forcing_job, jobs_of
from samebits.engine.loaded_model import LoadedModel
from samebits.engine.ranks import ranks_for
from samebits.engine.request import Job, Messages, Request, as_requests, is_conversation
from samebits.engine.results import Generation, Interrupted, RunReport, Score, scores_of
from samebits.engine.settings import Settings
from samebits.engine.tensors import NamedTensors, updates_of
from samebits.errors import DeviceError, Error, InvalidArgument, naming
from samebits.files.hub import ModelName, locate

Prompt = str | Sequence[int] | Request

DEFAULT_DRAFT_TOKENS = 4
NGRAM, MTP = "ngram", "mtp"
CACHE_FORMATS = ("fp8", "nvfp4")
CPU_PROFILE = "hopper"
_CPU = -1
_FAULTS = {fault.name: fault for fault in _native.PlantedFault}


def choose_gpu(device: str) -> int:
    """The index of the GPU that `device` names, or -1 for the CPU."""
    if device == "auto":
        return _CPU if _native.why_gpu_unusable(0) else 0
    if device == "cpu":
        return _CPU
    match = re.fullmatch(r"cuda(?::([0-9]{1,4}))?", device)
    if not match:
        raise InvalidArgument(f"device must be auto, cpu, cuda or cuda:N, not {device!r}")
    gpu = int(match[1] or 0)
    if reason := _native.why_gpu_unusable(gpu):
        raise DeviceError(reason)
    return gpu


def _count_or_zero(name: str, value: int | None) -> int:
    """The engine takes zero for its own choice."""
    return 0 if value is None else whole_number(name, value, 1)


class LLM(LoadedModel):
    """A model from a folder or a Hugging Face id. Threads may share one, and are batched together.

    Of the options, only `quant`, `cache`, `numerics` and `fault` change any bit of given weights' logits.

    Args:
        revision: A branch, tag or commit of a model on the hub.
        tokenizer: Another model, whose tokenizer and chat template to use.
        device: "auto" (a supported GPU if there is one, else the CPU), "cpu", "cuda" or "cuda:N".
        ranks: Divides the model among this many processes, on as many GPUs from `device` on, or on the CPU.
        quant: "fp8" quantizes the 16-bit matrices of the layers on load.
        cache: "fp8" quantizes the keys and values in the cache, and "nvfp4" does for latent attention.
        numerics: The version of the orders of arithmetic. By default, the newest.
        streams: The most requests in a step, up to 512. By default, 64 on the CPU, and on a GPU
            512 unless memory is short.
        chunk: The most tokens in a step. By default, 512 on the CPU and up to 8,192 on a GPU.
        cache_tokens: Room in the cache. By default it grows as needed.
        reuse_prefixes: Keep the cache pages of earlier prompts for those that start alike.
        graphs: Replay CUDA graphs for decoding steps. By default, on a GPU.
        draft: Guess tokens ahead: "ngram" looks them up in the request itself, "mtp" uses the checkpoint's
            own draft head, and a model (its name, or an LLM on the same device) predicts them.
        draft_tokens: How many to guess in a step, up to 16. By default 4, or on a GPU as many of those as
            should pay.
        fault: Wrong arithmetic on purpose, to show that a check can fail: "batch_rounding" or "route_order".
        copy_weights: Whether the CPU keeps the layers in memory, rather than read each from its files for
            each step. By default it keeps them if they fit.
        on_progress: Called with the bytes loaded so far, and their total.
    """

    def __init__(
        self,
        model: ModelName,
        *,
        revision: str | None = None,
        tokenizer: ModelName | None = None,
        device: str = "auto",
        ranks: int = 1,
        quant: str | None = None,
        cache: str | None = None,
        numerics: int | None = None,
        streams: int | None = None,
        chunk: int | None = None,
        cache_tokens: int | None = None,
        reuse_prefixes: bool = True,
        graphs: bool | None = None,
        draft: "ModelName | LLM | None" = None,
        draft_tokens: int | None = None,
        fault: str | None = None,
        copy_weights: bool | None = None,
        on_progress: Callable[[int, int], object] | None = None,
    ) -> None:
        if quant not in (None, "fp8"):
            raise InvalidArgument(f"quant must be 'fp8' or None, not {quant!r}")
        if cache not in (None, *CACHE_FORMATS):
            raise InvalidArgument(f"cache must be 'fp8', 'nvfp4' or None, not {cache!r}")
        if fault is not None and fault not in _FAULTS:
            raise InvalidArgument(f"fault must be one of {', '.join(_FAULTS)}, not {fault!r}")
        if draft is None and draft_tokens is not None:
            raise InvalidArgument(f"draft_tokens needs a draft: {NGRAM}, {MTP} or a model")
        counts: dict[str, Any] = {
            "max_streams": _count_or_zero("streams", streams),
            "chunk": _count_or_zero("chunk", chunk),
            "cache_tokens": _count_or_zero("cache_tokens", cache_tokens),
            "numerics": whole_number(
                "numerics",
                _native.NUMERICS_VERSION if numerics is None else numerics,
                1,
                _native.NUMERICS_VERSION,
            ),
        }
        if draft is not None:
            counts["draft_tokens"] = _count_or_zero("draft_tokens", draft_tokens) or DEFAULT_DRAFT_TOKENS
        gpu = choose_gpu(device)
        group = ranks_for(ranks, gpu)

        self.ranks: int = int(ranks)
        self.quant: str | None = quant
        self.cache: str | None = cache
        self._fault, self._has_draft_head = fault, draft == MTP
        self.numerics: int = counts["numerics"]
        copies = None if copy_weights is None else bool(copy_weights)
        source = locate(model, revision)
        with naming("the tokenizer"):
            tokenizer_source = source if tokenizer is None else locate(tokenizer, weights=False)
        draft_model = draft._model if isinstance(draft, LLM) else None
        if draft is not None and not isinstance(draft, LLM) and draft not in (NGRAM, MTP):
            with naming("the draft model"):
                draft_model = _native.load(locate(draft).folder, gpu, False, copies, on_progress, ranks=group)
        planted, cache_format = _FAULTS[fault or "none"], _native.CacheFormat[cache or "sixteen_bit"]
        super().__init__(
            source,
            tokenizer_source,
            lambda: _native.load(
                source.folder,
                gpu,
                quant == "fp8",
                copies,
                on_progress,
                planted,
                cache_format,
                self._has_draft_head,
                group,
            ),
        )
        options = _native.EngineOptions(
            **counts,
            reuse_prefixes=bool(reuse_prefixes),
            graphs=None if graphs is None else bool(graphs),
            draft_model=draft_model,
            draft_head=self._has_draft_head,
            adapt_drafts=draft_tokens is None and gpu != _CPU,
        )
        self._batcher = Batcher(self._model, options)

    @property
    def weights_version(self) -> int:
        """It rises with each update of the weights."""
        return self._model.weights_version

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        max_tokens: int = 64,
        *,
        temperature: float = 0,
        top_k: int = 0,
        top_p: float = 1,
        seed: int | Iterable[int] | None = None,
        n: int | None = None,
        min_p: float = 0,
        repetition_penalty: float = 1,
        presence_penalty: float = 0,
        frequency_penalty: float = 0,
        logit_bias: Mapping[int, float] | None = None,
        stop: str | Sequence[str] | None = None,
        stop_tokens: Sequence[int] | None = None,
        json_schema: Mapping[str, Any] | str | None = None,
        grammar: str | None = None,
        shown_tokens: Sequence[int] = (),
        top_logprobs: int = 0,
        prompt_logprobs: bool = False,
        cache_salt: str | None = None,
        raw: bool = False,
        date: datetime.date | None = None,
        experts: bool = False,
        blocks: bool = False,
        hash_logits: bool = True,
        on_text: Callable[[int, str], object] | None = None,
        on_result: Callable[[int, Generation], object] | None = None,
    ) -> list[Generation]:
        """One answer for each prompt, from one continuous batch. If any prompt is refused, none is run.

        Args:
            prompts: Text, token ids or a Request, or several of these.
            temperature: Zero is greedy.
            top_k: Zero keeps all.
            seed: One for all prompts, or one for each: equal prompts with equal seeds get equal answers. By
                default each sampled prompt draws its own, which its generation's settings record.
            n: Samples of each prompt, which follow each other in the result and in the callbacks' indices.
                Sample i has the seed `sample_seed(seed, i)`.
            min_p: Keeps the tokens that are at least this share as likely as the first.
            repetition_penalty: Divides the positive logits of the tokens so far, and multiplies the others.
            presence_penalty, frequency_penalty: Subtracted from the logit of a token that is in the answer:
                once, and for each time.
            logit_bias: Added to the logits of these ids.
            stop: An answer ends before the first of these strings.
            stop_tokens: By default, the model's end-of-sequence tokens.
            json_schema, grammar: Only tokens that keep to it are drawn. A grammar is in llguidance's Lark.
            shown_tokens: Special tokens to keep in the text.
            top_logprobs: Report this many of the likeliest tokens at each position, up to 20.
            prompt_logprobs: Report the prompt's log-probabilities too.
            cache_salt: Only requests with equal salts share cached prefixes. It changes no bit.
            raw: Continue each text as it stands, without the chat template.
            date: The day that the template takes for today. By default, 26 July 2024.
            experts: Record the experts that each position chose.
            blocks: Record the blocks that each position's sparse attention chose.
            hash_logits: Receipts need the hashes, which cost a copy of every row of logits to the host.
            on_text: Called with a prompt's index and each new piece of its answer, in whole characters.
            on_result: Called with a prompt's index and its generation, as soon as that has finished.

        Raises:
            Interrupted: On Ctrl-C, with the generations that had finished.
            InvalidLogits: After the other prompts have finished, with their generations. Any other exception
                that ends a running batch has such `results` too.
        """
        defaults = Settings(
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            stop_tokens=self.stop_tokens if stop_tokens is None else stop_tokens,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            logit_bias={} if logit_bias is None else logit_bias,
            stop=() if stop is None else stop,
            json_schema=json_schema,
            grammar=grammar,
            shown_tokens=shown_tokens,
            top_logprobs=top_logprobs,
            prompt_logprobs=prompt_logprobs,
        )
        recording = self._recording(hash_logits=hash_logits, experts=experts, blocks=blocks)
        requests = (
            each.or_else(n=n, raw=raw or None, cache_salt=cache_salt) for each in as_requests(prompts, seed)
        )
        jobs = self._checked(
            [job for each in requests for job in jobs_of(self, each, defaults, date, recording)]
        )
        version = self.weights_version

        def on_start() -> None:
            nonlocal version
            version = self.weights_version

        def outcome(job: Job, completion: _native.Completion) -> Generation | Error:
            return outcome_of(self, job, completion, self.stats().variants, version)

        answers = Answers(self, jobs, outcome, on_text, on_result)
        try:
            self._batcher.run(jobs, answers.completions, on_start, answers.read, answers.end)
        except KeyboardInterrupt as cause:
            interrupted = Interrupted()
            interrupted.results = answers.so_far()
            raise interrupted.with_traceback(cause.__traceback__) from None
        except BaseException as error:
            vars(error)["results"] = answers.so_far()
            raise
        return answers.all()

    def chat(
        self,
        conversations: Messages | Request | Iterable[Messages | Request],
        max_tokens: int = 64,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_options: Mapping[str, Any] | None = None,
        seed: int | Iterable[int] | None = None,
        **options: Any,
    ) -> list[Generation]:
        """The assistant's next turn in each conversation. The other keywords are those of `generate`.

        Args:
            conversations: A list of messages in OpenAI's form, a Request that has one, or several of these.
            tools: The definitions of the functions that the model may call.
            template_options: Variables of the chat template, such as `enable_thinking`.
        """
        requests = as_requests(conversations, seed)
        for request in requests:
            if not is_conversation(request.prompt):
                with naming(request.name):
                    raise InvalidArgument(
                        "a conversation must be a list of messages, with a role and content"
                    )
        requests = [each.or_else(tools=tools, template_options=template_options) for each in requests]
        return self.generate(requests, max_tokens, **options)

    def prepare(
        self, request: Request, *, hash_logits: bool = True, date: datetime.date | None = None
    ) -> list[Job]:
        """A checked job for each sample, to submit to `Streams`. It never waits for a step of the engine."""
        defaults = Settings(stop_tokens=self.stop_tokens)
        return jobs_of(self, request, defaults, date, self._recording(hash_logits=hash_logits))

    @overload
    def score(self, tokens: Sequence[int] | Generation, **options: Any) -> Score: ...
    @overload
    def score(self, tokens: Iterable[Sequence[int] | Generation], **options: Any) -> list[Score]: ...
    def score(  # type: ignore[misc]
        self,
        tokens: object,
        *,
        start: int | Iterable[int] | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        experts: bool = False,
        blocks: bool = False,
        hash_logits: bool = False,
    ) -> Score | list[Score]:
        """The log-probabilities of given tokens, from one prefill, with the bits that generation gives.

        Args:
            tokens: A sequence of ids or a Generation, which gives one Score; or several, which give a list.
            start: The position of the first token to score, for all sequences or for each. By default 1, or
                the end of a Generation's prompt.
            temperature, top_k, top_p: For `sampled_logprobs`. By default `generate`'s, or a Generation's own.
        """
        recording = self._recording(hash_logits=hash_logits, experts=experts, blocks=blocks)
        items = [tokens] if isinstance(tokens, Generation) else as_list("tokens", tokens)
        single = isinstance(tokens, Generation) or is_one_sequence(items)
        items = [items] if is_one_sequence(items) else items
        starts = as_list("start", start) if isinstance(start, Iterable) else [start] * len(items)
        if len(starts) != len(items):
            raise InvalidArgument(f"there are {len(items)} sequences, but {len(starts)} starts")
        sampling = Request((), temperature=temperature, top_k=top_k, top_p=top_p)
        jobs = []
        for index, (item, first) in enumerate(zip(items, starts, strict=True)):
            name = None if single else f"sequence {index}"
            with naming(name):
                prompt, forced = self._split(item, first)
                settings = sampling.settings(item.settings if isinstance(item, Generation) else Settings())
                if settings.is_constrained and prompt != item.prompt_tokens:
                    raise InvalidArgument(
                        "an answer with json_schema or grammar is scored from its start only"
                    )
                settings = dataclasses.replace(settings, top_logprobs=0, prompt_logprobs=False)
                jobs.append(forcing_job(self, name, prompt, forced, settings, recording))

        scores = scores_of(jobs, self._batcher.complete(self._checked(jobs)), self.info)
        return scores[0] if single else scores

    def logits(
        self,
        tokens: Sequence[int],
        on_rows: Callable[[bytes], object] | None = None,
        *,
        chunk: int | None = None,
    ) -> RunReport:
        """Teacher-forced logits: row t follows tokens 0 to t.

        Args:
            on_rows: Gets the rows in order, a few at a time, as little-endian f32. It must not use this LLM.
            chunk: The most tokens in one pass, if not the LLM's own. It changes no bit.
        """
        ids = self._input(tokens, self.info.context_limit)
        # With a last token that is forced too, even a row of NaN is delivered.
        request = _native.Request(ids[:1], forced=[*ids[1:], 0], max_tokens=len(ids), on_logits=on_rows)

        def run(engine: _native.Engine) -> RunReport:
            if chunk is not None:
                engine = self._engine(max_streams=1, chunk=whole_number("chunk", chunk, 1))
            [completion] = engine.complete([request])
            return RunReport(completion.logits_sha256, engine.stats().variants)

        return self._batcher.use_alone(run)  # So that no other thread's step calls on_rows.

    def update_weights(self, weights: NamedTensors | ModelName, *, revision: str | None = None) -> None:
        """Overwrites weights in place, after finishing the requests in flight. CUDA graphs stay valid.

        Args:
            weights: A checkpoint, or tensors by their names in one, on the CPU or the model's GPU. A mapping
                or a list of pairs is written wholly or not at all. An iterator of pairs is written one by
                one: if it stops half-way, the LLM refuses to run until those tensors are written again.
            revision: Of a checkpoint on the hub.
        """
        if not isinstance(weights, str | os.PathLike):
            if revision is not None:
                raise InvalidArgument("revision needs a hub id, not tensors")
            self._batcher.use_alone(lambda _: self._model.update_tensors(updates_of(weights)))
            return
        source = locate(weights, revision, tokenizer=False)

        def write(_engine: _native.Engine) -> None:
            before = self.weights_version
            try:
                self._model.update_from_folder(source.folder)
            finally:  # Ctrl-C may come as the write returns.
                self.source = self.source if self.weights_version == before else source

        self._batcher.use_alone(write)

    def release_cache(self) -> None:
        """Gives back the memory of the cache, activations and graphs. The next call takes it anew."""
        self._batcher.release()

    def weights_sha256(self) -> str:
        """The hash of the checkpoint that the weights are. An update from tensors makes it unknown."""
        return self._batcher.use(lambda _: self._model.weights_sha256())

    def stats(self) -> _native.EngineStats:
        """Counts since the LLM was made, or since `release_cache`."""
        return self._batcher.use(_native.Engine.stats)

    def _engine(self, **options: Any) -> _native.Engine:
        """Another one on the same weights, with the same bits."""
        return _native.Engine(self._model, _native.EngineOptions(numerics=self.numerics, **options))

    def _checked(self, jobs: list[Job]) -> list[Job]:
        """Whether they fit the cache is known only to the engine."""

        def check(engine: _native.Engine) -> None:
            for job in jobs:
                with naming(job.name):
                    engine.check(job.request)

        self._batcher.use(check)
        return jobs

    def _split(self, sequence: object, start: int | None) -> tuple[list[int], list[int]]:
        """The tokens before those to score, and those."""
        default_start = 1
        if isinstance(sequence, Generation):
            default_start = len(sequence.prompt_tokens)
            sequence = sequence.prompt_tokens + sequence.tokens
        ids = self._input(sequence, self.info.context_limit + 1)  # The last token is never fed back.
        first = default_start if start is None else whole_number("start", start, 1)
        if first >= len(ids):
            raise InvalidArgument(f"there is nothing to score from position {first} of {len(ids)} tokens")
        return ids[:first], ids[first:]
