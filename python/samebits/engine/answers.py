"""Follows one call of `generate`."""

from collections.abc import Callable, Sequence

from samebits import _native
from samebits.engine.request import Job
from samebits.engine.results import Generation, invalid_logits
from samebits.text.text_stream import TextStream


class Answers:
    """Turns the engine's progress into the caller's text and generations, by the index of their prompt."""

    def __init__(
        self,
        jobs: Sequence[Job],
        streams: Sequence[TextStream],
        generation: Callable[[Job, _native.Completion], Generation],
        on_text: Callable[[int, str], object] | None,
        on_result: Callable[[int, Generation], object] | None,
    ) -> None:
        self.completions: dict[int, _native.Completion] = {}
        """For the batcher to fill."""
        self._jobs = jobs
        self._streams = streams
        self._generation = generation
        self._on_text = on_text
        self._on_result = on_result
        self._results: dict[int, Generation] = {}

    def report(self, index: int, progress: _native.Progress) -> None:
        if self._on_text:
            stream, stops = self._streams[index], self._jobs[index].settings.stop_tokens
            text = "".join(stream.push(token) for token in progress.tokens if token not in stops)
            if text := text + (stream.finish() if progress.completion else ""):
                self._on_text(index, text)
        if (result := self._result(index)) and self._on_result:
            self._on_result(index, result)

    def so_far(self) -> list[Generation | None]:
        return [self._result(index) for index in range(len(self._jobs))]

    def all(self) -> list[Generation]:
        """Once every request has ended. Raises InvalidLogits for the first that has no answer."""
        results = self.so_far()
        for index, result in enumerate(results):
            if result is None:
                raise invalid_logits(self._jobs[index], len(self.completions[index].tokens), results)
        return [result for result in results if result]

    def _result(self, index: int) -> Generation | None:
        completion = self.completions.get(index)
        if index not in self._results and completion and completion.finish != _native.Finish.invalid_logits:
            self._results[index] = self._generation(self._jobs[index], completion)
        return self._results.get(index)
