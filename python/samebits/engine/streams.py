"""Jobs that come and go while one thread steps the engine, as in a server."""

from dataclasses import dataclass
from functools import cache

from samebits import _native
from samebits.engine.answers import outcome_of
from samebits.engine.batcher import Caller
from samebits.engine.llm import LLM
from samebits.engine.request import Job
from samebits.engine.results import Generation
from samebits.errors import Error
from samebits.text.answer_text import AnswerText


@dataclass(slots=True)
class Update:
    """What is new of one job. Joined, its updates give what its result has."""

    id: int
    tokens: list[int]
    text: str
    logprobs: list[float]
    """These three are empty unless the job was submitted with `logprobs`."""
    sampled_logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    result: Generation | None = None
    error: Error | None = None
    """It has ended without an answer."""


@dataclass(slots=True)
class _Stream:
    job: Job
    text: AnswerText | None
    wants_logprobs: bool
    weights_version: int


class Streams:
    """For one thread at a time. Other calls of the LLM are batched with its jobs."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._caller = Caller(llm._batcher)
        self._streams: dict[int, _Stream] = {}

    def __len__(self) -> int:
        return len(self._streams)

    def submit(self, job: Job, logprobs: bool = False) -> int:
        """Takes a job from `LLM.prepare`, and gives the id that its updates have."""
        llm = self._llm
        text = llm._answer_text(job.prompt, job.settings) if llm.has_tokenizer else None
        id_, version = llm._batcher.use(
            lambda engine: (self._caller.submit(engine, job), llm.weights_version)
        )
        self._streams[id_] = _Stream(job, text, logprobs, version)
        return id_

    def cancel(self, id: int) -> None:
        """It gets no more updates. One that has ended is passed over."""
        if self._streams.pop(id, None):
            self._caller.drop(id)

    def step(self) -> list[Update]:
        """One job's failure is in its update. Only the engine's own is raised."""
        self._caller.step()
        mailbox, updates = self._caller.mailbox, []
        variants = cache(lambda: self._llm.stats().variants)
        for _ in range(len(mailbox)):
            progress = mailbox.popleft()
            if not (stream := self._streams.get(progress.id)):
                continue
            update = Update(progress.id, progress.tokens, "", [], [], [])
            try:
                if completion := self._read(stream, progress, update):
                    outcome = outcome_of(
                        self._llm, stream.job, completion, variants(), stream.weights_version
                    )
                    if isinstance(outcome, Error):
                        raise outcome
                    update.result = outcome
            except Error as error:
                update.error = error.with_traceback(None)
            if update.result or update.error:
                self.cancel(update.id)
            elif not update.tokens:
                continue
            updates.append(update)
        return updates

    def _read(self, stream: _Stream, progress: _native.Progress, update: Update) -> _native.Completion | None:
        """Fills in the update. Gives the job's completion once it has ended."""
        completion, text = progress.completion, stream.text
        if text:
            before = text.tokens
            update.text = text.push(update.tokens) + (text.finish() if completion else "")
            if text.stop_string:
                del update.tokens[text.tokens - before :]
                completion = completion or self._caller.stop(update.id)
        if stream.wants_logprobs:
            count = len(update.tokens)
            update.logprobs = progress.logprobs[:count]
            update.sampled_logprobs = progress.sampled_logprobs[:count]
            update.top_logprobs = list(map(dict, progress.top_logprobs[:count]))
        return completion
