"""Checks the promise on a whole model: one set of prompts must give the same bits however it is run."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from samebits import _native
from samebits.audit.first_difference import Answer, Mismatch, first_difference
from samebits.audit.verify_modes import Mode, Run, cpu_mode, other_modes, solo_mode, sparse_budget
from samebits.audit.verify_prompts import COUNT, Prompt, seeded_prompts, with_other_settings
from samebits.engine.checks import whole_number
from samebits.engine.llm import CPU_PROFILE, LLM
from samebits.errors import InvalidArgument

DEFAULT_PROMPT_TOKENS = 24
DEFAULT_MAX_TOKENS = 8
_SMALL_BUDGET = 256  # The largest QSA budget that the default prompts go past.


@dataclass(frozen=True)
class ModeResult:
    name: str
    status: Literal["baseline", "same", "differs", "not_exercised"]
    evidence: str
    """The counts that show what the mode did, or why it did not run."""
    prompts: int = 0
    tokens_sha256: str | None = None
    logits_sha256: str | None = None
    """Of the prompts' own logits_sha256, as hexadecimal text, one after another."""
    difference: Mismatch | None = None
    traced: bool = False
    """Whether the difference came back in a second run that hashed every layer."""
    settings_sha256: str | None = None
    """Of the tokens and log-probabilities of the 4 further prompts, which the other hashes leave out."""


@dataclass(frozen=True)
class Verification:
    passed: bool
    """No mode differs. Some may not have been exercised."""
    modes: list[ModeResult]
    """The first is the baseline."""
    variants: dict[str, list[str]]
    """For each op, the variants that ran in any mode."""

    def __bool__(self) -> bool:
        return self.passed


def verify(
    llm: LLM,
    *,
    prompt_tokens: int | None = None,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    seed: int = 0,
    draft_model: LLM | None = None,
    cpu_model: LLM | None = None,
    cpu_prompts: int = COUNT,
    on_progress: Callable[[int, int], object] | None = None,
) -> Verification:
    """Runs 32 seeded prompts, and 4 with all other settings, solo and in every way that the engine has.

    Args:
        prompt_tokens: The length of the longest prompt. By default 24, or past a small QSA budget.
        max_tokens: The length of the longest answer.
        draft_model: The model itself by default, so that drafts are accepted.
        cpu_model: The same weights on the CPU, to hold a GPU to.
        cpu_prompts: How many of the 32 prompts `cpu_model` runs. With all of them, it runs the 4 too.
        on_progress: Called with the tokens generated so far, and their total.
    """
    max_tokens = whole_number("max_tokens", max_tokens, 1)
    if prompt_tokens is None:
        prompt_tokens = _default_prompt_tokens(llm, max_tokens)
    prompt_tokens = whole_number("prompt_tokens", prompt_tokens, 1)
    seed = whole_number("seed", seed, 0, 2**64 - 1)
    cpu_prompts = whole_number("cpu_prompts", cpu_prompts, 0, COUNT)
    _check_models(llm, prompt_tokens + max_tokens, cpu_model)
    prompts = seeded_prompts(
        llm.info, prompt_tokens, max_tokens, seed, lambda prompt: _answer_to(llm, prompt)
    )
    prompts += with_other_settings(prompts, llm.info.vocabulary, seed)
    modes = [solo_mode(llm, prompts), *other_modes(llm, draft_model or llm, prompts)]
    if cpu_model and cpu_prompts:
        modes.append(cpu_mode(cpu_model, prompts, cpu_prompts if cpu_prompts < COUNT else None))

    comparison = _Comparison(prompts, modes, on_progress)
    results = [comparison.judge(mode) for mode in modes]
    results += _left_out(llm, compares_devices=bool(cpu_model and cpu_prompts))
    return Verification(all(result.status != "differs" for result in results), results, comparison.variants)


def _default_prompt_tokens(llm: LLM, max_tokens: int) -> int:
    budget = sparse_budget(llm)
    past = min(budget + 16, llm.info.context_limit - max_tokens) if budget <= _SMALL_BUDGET else 0
    return max(DEFAULT_PROMPT_TOKENS, past)


def _check_models(llm: LLM, longest: int, cpu_model: LLM | None) -> None:
    if longest > llm.info.context_limit:
        raise InvalidArgument(
            f"a prompt and its answer have {longest} tokens, "
            f"but the model's context limit is {llm.info.context_limit}"
        )
    if cpu_model and cpu_model.info.device != "cpu":
        raise InvalidArgument(f"cpu_model is on {cpu_model.info.device}")
    if cpu_model and llm.info.profile != CPU_PROFILE:
        raise InvalidArgument(f"a CPU does not reproduce the arithmetic profile {llm.info.profile}")


def _left_out(llm: LLM, compares_devices: bool) -> list[ModeResult]:
    if llm.info.profile != CPU_PROFILE:
        return [ModeResult("cpu", "not_exercised", f"it does not reproduce the profile {llm.info.profile}")]
    if llm.info.device != "cpu":
        return [] if compares_devices else [ModeResult("cpu", "not_exercised", "left out")]
    cause = "there is no usable GPU" if _native.why_gpu_unusable(0) else "the model is on the CPU"
    return [ModeResult(name, "not_exercised", cause) for name in ("graphs", "gpu")]


def _request(prompt: Prompt, forced: list[int], record_blocks: bool = False) -> _native.Request:
    masks = _native.TokenMasks()
    for mask in prompt.masks:
        masks.put(mask)
    return _native.Request(
        prompt.tokens,
        forced=forced,
        max_tokens=prompt.max_tokens,
        sampling=prompt.sampling,
        record_blocks=record_blocks,
        masks=masks if prompt.masks else None,
        **prompt.options,
    )


def _require_finite(completions: list[_native.Completion]) -> None:
    if any(completion.finish == _native.Finish.invalid_logits for completion in completions):
        raise InvalidArgument("the model's logits hold NaN or +infinity, so it gives no answers to compare")


def _answer_to(llm: LLM, prompt: Prompt) -> list[int]:
    engine = llm._engine(max_streams=1, chunk=len(prompt.tokens))
    completions = engine.complete([_request(prompt, [])])
    _require_finite(completions)
    return completions[0].tokens


def _answers(run: Run) -> list[Answer]:
    pairs = zip(run.completions, run.prompts, strict=True)
    return [Answer.of(completion, len(prompt.tokens)) for completion, prompt in pairs]


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _spelled(answer: Answer) -> str:
    return json.dumps(answer.tokens) + b"".join(answer.logprobs + answer.prompt_logprobs).hex()


class _Comparison:
    """Holds each mode to the first."""

    def __init__(
        self, prompts: list[Prompt], modes: list[Mode], on_progress: Callable[[int, int], object] | None
    ) -> None:
        self.variants: dict[str, list[str]] = {}
        self._prompts = prompts
        self._solo = modes[0]
        self._layers = self._solo.llm.info.layers
        self._expected: list[Answer] = []
        self._on_progress = on_progress
        self._tokens_done = 0
        self._tokens_total = sum(prompt.max_tokens for mode in modes for prompt in prompts[: mode.prompts])

    def judge(self, mode: Mode) -> ModeResult:
        run = self._run(mode, trace=False)
        answers = _answers(run)
        if mode is self._solo:
            _require_finite(run.completions)
            self._expected = answers
        for op, names in run.stats.variants.items():
            self.variants[op] = sorted({*self.variants.get(op, []), *names})

        difference = first_difference(self._expected, answers, self._layers)
        # Tracing adds work to every layer, so the run that decides is one without it.
        traced = difference and first_difference(
            self._traced_solo, _answers(self._run(mode, trace=True)), self._layers
        )
        exercised, evidence = mode.evidence(run)
        status: Literal["baseline", "same", "not_exercised"] = (
            "baseline" if mode is self._solo else "same" if exercised else "not_exercised"
        )
        basic, others = answers[:COUNT], answers[COUNT:]
        return ModeResult(
            name=mode.name,
            status="differs" if difference else status,
            evidence=evidence,
            prompts=len(basic),
            tokens_sha256=_sha256(json.dumps([answer.tokens for answer in basic])),
            logits_sha256=_sha256("".join(answer.logits_sha256 for answer in basic)),
            settings_sha256=_sha256("".join(map(_spelled, others))) if others else None,
            difference=traced or difference,
            traced=traced is not None,
        )

    @cached_property
    def _traced_solo(self) -> list[Answer]:
        return _answers(self._run(self._solo, trace=True))

    def _run(self, mode: Mode, trace: bool) -> Run:
        engine = mode.llm._engine(**mode.options, trace_layers=trace)
        prompts = self._prompts[: mode.prompts]
        ids = [
            engine.submit(
                _request(
                    prompt, self._expected[index].tokens if mode.teacher_forced else [], mode.record_blocks
                )
            )
            for index, prompt in enumerate(prompts)
        ]
        completions = {}
        while not engine.idle():
            for progress in engine.step():
                self._tokens_done += 0 if trace else len(progress.tokens)
                if completion := progress.completion:
                    completions[progress.id] = completion
            if self._on_progress:
                self._on_progress(self._tokens_done, self._tokens_total)
        return Run(prompts, [completions[id_] for id_ in ids], engine.stats())
