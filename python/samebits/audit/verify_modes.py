"""The ways in which `verify` runs its prompts, and the evidence that each one took effect."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from samebits import _native
from samebits.audit.verify_prompts import COUNT, SMALL_PAGE, Prompt
from samebits.engine.llm import LLM

_CHUNK = 5
_LATENT = "deepseek_v3", "deepseek_v32", "glm_moe_dsa", "glm5_next"
_DRAFT_TOKENS = 3


@dataclass(frozen=True)
class Run:
    prompts: list[Prompt]
    completions: list[_native.Completion]
    stats: _native.EngineStats

    def total(self, counter: str) -> int:
        return sum(getattr(completion, counter) for completion in self.completions)


Evidence = tuple[bool, str]
"""Whether a mode was exercised, and the counts that say so."""


@dataclass(frozen=True)
class Mode:
    name: str
    llm: LLM
    options: dict[str, Any]
    """Of the engine."""
    evidence: Callable[[Run], Evidence]
    teacher_forced: bool = False
    record_blocks: bool = False
    prompts: int | None = None
    """How many it runs, if not all."""


def _streams(wanted: int) -> Callable[[Run], Evidence]:
    return lambda run: (
        run.stats.most_streams == wanted,
        f"{run.stats.most_streams} at once, {run.stats.steps} steps",
    )


def _chunks(run: Run) -> Evidence:
    cut = sum(len(prompt.tokens) > _CHUNK for prompt in run.prompts)
    rows = sum(prompt.length - 1 for prompt in run.prompts)
    return cut > 0 and run.stats.steps * _CHUNK >= rows, f"{rows} rows in {run.stats.steps} steps"


def _reuse(run: Run) -> Evidence:
    reused = run.total("reused_tokens")
    return reused > 0, f"{reused} tokens reused"


def _replays(run: Run) -> Evidence:
    stats = run.stats
    return stats.graph_replays > 0, f"{stats.graph_captures} captured, {stats.graph_replays} replays"


def _padding(run: Run) -> Evidence:
    # The engine counts no padding. From the third step on, the batch is of no round size.
    return run.stats.steps > 2, "a CPU pads as for graphs, but replays none"


def _pages(run: Run) -> Evidence:
    spanning = sum(prompt.length - 1 > SMALL_PAGE for prompt in run.prompts)
    return spanning > 0, f"{spanning} requests span pages"


def _preemptions(run: Run) -> Evidence:
    return run.stats.preemptions > 0, f"{run.stats.preemptions} recomputed"


def _drafts(counter: str) -> Callable[[Run], Evidence]:
    return lambda run: (
        run.total(counter) > 0,
        f"{run.total('accepted_tokens')} of {run.total('drafted_tokens')} accepted",
    )


def _rejections(run: Run) -> Evidence:
    mixed = sum(0 < each.accepted_tokens < each.drafted_tokens for each in run.completions)
    return mixed > 0, f"{_drafts('drafted_tokens')(run)[1]}; {mixed} requests had right and wrong ones"


def sparse_budget(llm: LLM) -> int:
    """The most tokens in the blocks that sparse attention chooses. Zero without it."""
    return (
        int(llm._text_config.get("indexer_budget", llm.info.blocks_per_token))
        if llm.info.indexed_layers
        else 0
    )


def _sparsity(llm: LLM) -> Callable[[Run], Evidence]:
    def evidence(run: Run) -> Evidence:
        # A list is ascending, so it has left out a block if it ends beyond its own length.
        width, budget = llm.info.blocks_per_token, sparse_budget(llm)
        sparse = sum(last >= width for each in run.completions for last in each.blocks[width - 1 :: width])
        if sparse:
            return True, f"{sparse} choices of blocks past the budget of {budget} tokens"
        return False, f"no context went past the budget of {budget} tokens; longer prompts would"

    return evidence


def _forcing(run: Run) -> Evidence:
    forced = sum(len(completion.choices) for completion in run.completions)
    return forced > 0, f"{forced} tokens forced"


def _mixture(run: Run) -> Evidence:
    reused, drafted = run.total("reused_tokens"), run.total("drafted_tokens")
    return reused > 0 and drafted > 0, f"{reused} reused, {drafted} drafted"


def _lending(run: Run) -> Evidence:
    return "lend_rows" in run.stats.variants, "the ranks lent each other rows"


def _segments(run: Run) -> Evidence:
    return "latent_merge" in run.stats.variants, "the ranks merged the sums of their segments"


def _plain_options(prompts: list[Prompt]) -> dict[str, Any]:
    """No prompt is cut when it runs alone, and nothing is reused or padded."""
    lengths = [prompt.length for prompt in prompts]
    chunk = max(512, min(sum(lengths), 2048), *lengths)
    return {"max_streams": COUNT, "chunk": chunk, "reuse_prefixes": False, "graphs": False}


def _tight_cache(prompts: list[Prompt]) -> int:
    """Holds the first four prompts, but not their answers."""
    pages = sum(-(-len(prompt.tokens) // SMALL_PAGE) for prompt in prompts[:4])
    return max(pages * SMALL_PAGE, *(prompt.length for prompt in prompts))


def solo_mode(llm: LLM, prompts: list[Prompt]) -> Mode:
    return Mode("solo", llm, _plain_options(prompts) | {"max_streams": 1}, _streams(1))


def cpu_mode(llm: LLM, prompts: list[Prompt], count: int | None) -> Mode:
    def evidence(run: Run) -> Evidence:
        ops = len(run.stats.variants)
        return ops > 0, f"the twins of {ops} ops"

    return Mode("cpu", llm, _plain_options(prompts), evidence, prompts=count)


def other_modes(llm: LLM, draft: LLM, prompts: list[Prompt]) -> list[Mode]:
    plain = _plain_options(prompts)
    paged = plain | {"page_size": SMALL_PAGE}
    tight = {"cache_tokens": _tight_cache(prompts)}
    ngrams = {"draft_tokens": _DRAFT_TOKENS}
    head = ngrams | {"draft_head": True}
    everything = {"max_streams": 7, "chunk": 19, "reuse_prefixes": True, "graphs": True, "shuffle_pages": 2}
    graphs = ("padded steps", _padding) if llm.info.device == "cpu" else ("graphs", _replays)
    recurrent = llm.info.recurrent
    # A saved state is of use only while all of its pages stay.
    snug = {"cache_tokens": _tight_cache(prompts) * (2 if recurrent else 1)}
    sparse = [
        Mode(
            "QSA blocks" if "indexer_budget" in llm._text_config else "chosen tokens",
            llm,
            plain,
            _sparsity(llm),
            record_blocks=True,
        )
    ]
    with_head = [
        Mode("head drafts", llm, plain | head, _drafts("drafted_tokens")),
        Mode("combined with the head", llm, paged | snug | head | everything, _mixture),
    ]
    divided = Mode(
        "divided cache", llm, paged | snug | ngrams | everything | {"divide_cache": True}, _lending
    )
    dealt = Mode("dealt segments", llm, plain | {"divide_cache": True, "graphs": True}, _segments)
    can_divide = llm.ranks > 1 and llm.info.architecture in _LATENT
    return [
        Mode("4 streams", llm, plain | {"max_streams": 4}, _streams(4)),
        Mode(f"{COUNT} streams", llm, plain, _streams(COUNT)),
        Mode(f"chunks of {_CHUNK}", llm, plain | {"chunk": _CHUNK}, _chunks),
        Mode("prefix reuse", llm, paged | {"reuse_prefixes": True}, _reuse),
        Mode("shuffled pages", llm, paged | {"shuffle_pages": 1}, _pages),
        Mode("small cache", llm, paged | tight, _preemptions),
        Mode(graphs[0], llm, plain | {"graphs": True}, graphs[1]),
        Mode("n-gram drafts", llm, plain | ngrams, _rejections if recurrent else _drafts("drafted_tokens")),
        Mode("model drafts", llm, plain | ngrams | {"draft_model": draft._model}, _drafts("accepted_tokens")),
        Mode("teacher-forced", llm, plain, _forcing, teacher_forced=True),
        Mode("combined", llm, paged | snug | ngrams | everything, _mixture),
        *(with_head if llm._has_draft_head else []),
        *(sparse if llm.info.indexed_layers else []),
        *([divided] if can_divide else []),
        *([dealt] if can_divide and not llm.info.indexed_layers else []),
    ]
