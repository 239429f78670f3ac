"""The prompts of one `samebits run`, and the answers that they have so far."""

import argparse
import dataclasses
from collections.abc import Callable

from samebits.audit.receipt import Receipt
from samebits.cli.answer import Answer
from samebits.cli.journal import Journal
from samebits.cli.prompts import Entry
from samebits.engine.jobs import prompt_of
from samebits.engine.llm import LLM
from samebits.engine.request import Request
from samebits.engine.results import Generation
from samebits.engine.settings import Settings, fresh_seed, sample_seed
from samebits.errors import InvalidArgument, naming


class Batch:
    def __init__(
        self,
        llm: LLM,
        entries: list[Entry],
        defaults: Settings,
        arguments: argparse.Namespace,
        journal: Journal | None,
    ) -> None:
        self.entries = entries
        self.answers: dict[int, Answer] = {}
        """By the index of their entry."""
        self._llm = llm
        self._defaults = defaults
        self._arguments = arguments
        self._journal = journal
        earlier = journal.earlier if journal else {}
        if journal and (stray := [index for index in earlier if not 0 <= index < len(entries)]):
            raise InvalidArgument(
                f"{journal.path} is of other prompts: it has an answer with index {stray[0]}"
            )
        # Unseeded prompts count up from one fresh seed, which any of their answers gives away. So a resumed
        # run draws what the broken one would have: new seeds would favour the answers that end soon.
        known = (each.generations[0].settings.seed - i for i, each in earlier.items() if self._draws_seed(i))
        self._first_seed = max(next(known, fresh_seed()), 0)
        for index, receipt in earlier.items():
            self._resume(index, receipt)
        self._waiting = [index for index in range(len(entries)) if index not in self.answers]

    def run(
        self,
        on_text: Callable[[int, str], object] | None = None,
        on_result: Callable[[int, Answer], object] = lambda *_: None,
    ) -> None:
        def report(place: int, generation: Generation) -> None:
            index = self._waiting[place]
            self._keep(index, generation)
            on_result(index, self.answers[index])

        for index, answer in sorted(self.answers.items()):
            on_result(index, answer)
        self._llm.generate(
            list(map(self._request, self._waiting)),
            **dataclasses.asdict(self._defaults),
            date=self._arguments.date,
            on_text=on_text,
            on_result=report,
        )

    def keep_the_rest(self, stopped_by: BaseException | None) -> None:
        """Some may have finished in the step that was stopped."""
        for place, generation in enumerate(getattr(stopped_by, "results", ())):
            if generation:
                self.answers.setdefault(self._waiting[place], Answer.of(self._llm, generation))
        if not self._journal:
            return
        for index in self.answers.keys() - self._journal.indices():
            self._write(self._journal, index)
        if len(self.answers) == len(self.entries):
            self._journal.sort()

    def _keep(self, index: int, generation: Generation) -> None:
        self.answers[index] = Answer.of(self._llm, generation)
        if self._journal:
            self._write(self._journal, index)

    def _write(self, journal: Journal, index: int) -> None:
        journal.add(
            index, self.entries[index].labels, Receipt.of_records(self._llm, [self.answers[index].record])
        )

    def _draws_seed(self, index: int) -> bool:
        request = self.entries[index].request
        is_seeded = request.seed is not None or self._arguments.seed is not None
        return not is_seeded and request.settings(self._defaults).temperature > 0

    def _request(self, index: int) -> Request:
        request = self.entries[index].request
        if self._draws_seed(index):
            return dataclasses.replace(request, seed=self._first_seed + index)
        seed = self._defaults.seed if request.seed is None else request.seed
        return dataclasses.replace(
            request, seed=sample_seed(seed, self.entries[index].labels.get("sample", 0))
        )

    def _resume(self, index: int, receipt: Receipt) -> None:
        from samebits.audit.receipt_file import is_same_model

        request, [record] = self._request(index), receipt.generations
        with naming(request.name):
            prompt = prompt_of(self._llm, request, self._arguments.date)
        checks = {
            "another model": is_same_model(receipt, Receipt.of_records(self._llm, [])),
            "another prompt": (record.prompt_tokens, record.conversation) == prompt,
            "other settings": record.settings == request.settings(self._defaults),
        }
        for cause, holds in checks.items():
            if not holds:
                answer = f"its answer to {request.name or 'the prompt'}"
                raise InvalidArgument(f"{self._arguments.out} cannot be resumed: {answer} has {cause}")
        self.answers[index] = Answer(record)
