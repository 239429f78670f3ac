"""/v1/completions"""

import itertools

from samebits.engine.checks import token_ids
from samebits.engine.request import Job
from samebits.engine.results import Generation
from samebits.engine.streams import Update
from samebits.errors import naming
from samebits.server.bodies import CompletionBody
from samebits.server.logprobs import completion_logprobs, prompt_rows_of, rows_of, width_of
from samebits.server.plan import Fields, Plan, finish_reason
from samebits.server.refusal import Refusal
from samebits.server.served_model import ServedModel

MAX_ECHOED_LOGPROBS = 1_000_000  # They come far quicker than generated ones, and take 100 bytes each.


class _Choice:
    def __init__(self, model: ServedModel, body: CompletionBody, job: Job, prompt_text: str) -> None:
        self.job = job
        self._model, self._body = model, body
        self._echo = prompt_text if body.echo else ""
        self._offset = len(prompt_text)  # Offsets count the prompt, echoed or not.

    def whole(self, generation: Generation) -> Fields:
        return self._fields(generation, generation)

    def piece(self, update: Update) -> Fields:
        return self._fields(update, update.result)

    def _fields(self, source: Generation | Update, result: Generation | None) -> Fields:
        text, self._echo = self._echo, ""
        logprobs = self._logprobs(source, result) if self._body.wants_logprobs else None
        if not self._body.max_tokens:
            return {"text": text, "logprobs": logprobs, "finish_reason": "length"}
        reason = finish_reason(result) if result else None
        return {"text": text + (source.text or ""), "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, source: Generation | Update, result: Generation | None) -> Fields:
        rows = list(prompt_rows_of(result)) if self._body.echo and result else []
        echoed = len(rows)
        rows += rows_of(source) if self._body.max_tokens else []
        widths = [width_of(self._model, token) for token, _, _ in rows]
        # Counted back from the prompt's end, since some tokenizers add a space at its start.
        *offsets, self._offset = itertools.accumulate(widths, initial=self._offset - sum(widths[:echoed]))
        return completion_logprobs(self._model, rows, [max(offset, 0) for offset in offsets])


def _check(body: CompletionBody) -> None:
    if body.best_of not in (None, body.n):
        raise Refusal("it is supported only if it equals n", param="best_of")
    if body.echo and body.wants_logprobs and body.stream:
        raise Refusal("the prompt's log-probabilities cannot be streamed", param="echo")
    if body.receipt and not body.max_tokens:
        raise Refusal("it needs max_tokens of at least 1", param="receipt")


def plan_completion(model: ServedModel, body: CompletionBody) -> Plan:
    _check(body)
    llm, choices, echoed = model.llm, [], 0
    for index, prompt in enumerate(body.prompt):
        with naming(f"prompt {index}" if len(body.prompt) > 1 else None):
            ids = llm.encode_plain(prompt) if isinstance(prompt, str) else token_ids("the prompt", prompt)
            if body.echo and body.logprobs is not None:
                echoed += len(ids) * body.n * (1 + body.logprobs)
            if echoed > MAX_ECHOED_LOGPROBS:
                raise Refusal(f"it asks for more than {MAX_ECHOED_LOGPROBS} log-probabilities", param="echo")
            request = model.request(
                body,
                ids,
                max_tokens=body.max_tokens or 1,  # The engine always draws one, which is then left out.
                top_logprobs=body.logprobs,
                prompt_logprobs=body.echo and body.wants_logprobs,
                json_schema=body.response_format.wanted_schema(),
            )
            jobs = llm.prepare(request, hash_logits=body.receipt)
        if not isinstance(prompt, str):
            prompt = llm.decode(ids) if llm.has_tokenizer and (body.echo or body.wants_logprobs) else ""
        choices += [_Choice(model, body, job, prompt) for job in jobs]
    return Plan(model, body, choices, is_chat=False)
