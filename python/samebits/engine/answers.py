"""Turns the engine's progress into text and generations."""

from collections.abc import Callable, Sequence

from samebits import _native
from samebits.engine.loaded_model import LoadedModel
from samebits.engine.request import Job
from samebits.engine.results import Generation, failure_of, generation_of
from samebits.errors import Error


def outcome_of(
    model: LoadedModel,
    job: Job,
    completion: _native.Completion,
    variants: dict[str, list[str]],
    weights_version: int,
) -> Generation | Error:
    """The engine may have gone past a stop string, by drafts or by a step. That part is dropped."""
    is_whole = completion.finish != _native.Finish.invalid_logits
    answer = model._answer(job.prompt, completion.tokens, job.settings, is_whole)
    if answer.stop_string:
        completion = completion.cut(answer.tokens)
    elif not is_whole:
        return failure_of(job, len(completion.tokens))
    return generation_of(job, completion, model.info, answer, variants, weights_version)


class Answers:
    """Follows one call of `generate`, by the index of each job."""

    def __init__(
        self,
        model: LoadedModel,
        jobs: Sequence[Job],
        outcome: Callable[[Job, _native.Completion], Generation | Error],
        on_text: Callable[[int, str], object] | None,
        on_result: Callable[[int, Generation], object] | None,
    ) -> None:
        self.completions: dict[int, _native.Completion] = {}
        """For the batcher to fill."""
        self._jobs = jobs
        self._texts = {
            index: model._answer_text(job.prompt, job.settings)
            for index, job in enumerate(jobs)
            if on_text or job.settings.stop
        }
        self._outcome = outcome
        self._on_text = on_text
        self._on_result = on_result
        self._outcomes: dict[int, Generation | Error] = {}

    def read(self, index: int, progress: _native.Progress) -> bool:
        """True once the answer has reached a stop string."""
        if (answer := self._texts.get(index)) is None:
            return False
        text = answer.push(progress.tokens) + (answer.finish() if progress.completion else "")
        if text and self._on_text:
            self._on_text(index, text)
        return answer.stop_string is not None

    def end(self, index: int) -> None:
        if (result := self._result(index)) and self._on_result:
            self._on_result(index, result)

    def so_far(self) -> list[Generation | None]:
        return [self._result(index) for index in range(len(self._jobs))]

    def all(self) -> list[Generation]:
        """Once every request has ended. Raises the failure of the first that has no answer."""
        results = self.so_far()
        for _, outcome in sorted(self._outcomes.items()):
            if isinstance(outcome, Error):
                vars(outcome)["results"] = results
                raise outcome
        return [result for result in results if result]

    def _result(self, index: int) -> Generation | None:
        if index not in self._outcomes and (completion := self.completions.get(index)):
            self._outcomes[index] = self._outcome(self._jobs[index], completion)
        outcome = self._outcomes.get(index)
        return outcome if isinstance(outcome, Generation) else None
