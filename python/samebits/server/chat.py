"""/v1/chat/completions"""

import hashlib
import re
from typing import Any

from samebits.engine.request import Job
from samebits.engine.results import Generation
from samebits.engine.streams import Update
from samebits.server.bodies import ChatBody, Conversation, Function
from samebits.server.chat_grammar import ChatGrammar
from samebits.server.logprobs import chat_logprobs, rows_of
from samebits.server.plan import Fields, Plan, finish_reason
from samebits.server.refusal import Refusal
from samebits.server.reply_parser import Reply, ReplyParser
from samebits.server.served_model import ServedModel

_PROMPT_END = 16  # Tokens enough to spell a mark of reasoning.


class _Choice:
    def __init__(self, model: ServedModel, body: ChatBody, job: Job, parser: ReplyParser) -> None:
        self.job = job
        self._model, self._body, self._parser = model, body, parser
        self._is_first = True

    def whole(self, generation: Generation) -> Fields:
        reply = self._parser.finish(generation.text or "")
        message: Fields = {"role": "assistant", "content": reply.content, "refusal": None}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            message |= {"content": reply.content or None, "tool_calls": self._calls(reply, generation)}
        return self._fields("message", message, reply, generation, generation)

    def piece(self, update: Update) -> Fields:
        result = update.result
        reply = self._parser.finish(update.text) if result else self._parser.push(update.text)
        delta: Fields = {"role": "assistant"} if self._is_first else {}
        self._is_first = False
        if reply.reasoning:
            delta["reasoning_content"] = reply.reasoning
        if reply.content or not (reply.reasoning or reply.calls):
            delta["content"] = reply.content
        if reply.calls and result:
            delta["tool_calls"] = [{"index": i} | call for i, call in enumerate(self._calls(reply, result))]
        return self._fields("delta", delta, reply, update, result)

    def _fields(
        self, key: str, message: Fields, reply: Reply, source: Generation | Update, result: Generation | None
    ) -> Fields:
        reason = finish_reason(result) if result else None
        return {
            key: message,
            "logprobs": chat_logprobs(self._model, rows_of(source)) if self._body.logprobs else None,
            "finish_reason": "tool_calls" if reply.calls and reason == "stop" else reason,
        }

    def _calls(self, reply: Reply, generation: Generation) -> list[Fields]:
        """Some templates put the ids in the next prompt, so they repeat. Mistral's need nine characters."""
        tokens = repr([generation.prompt_tokens, generation.tokens]).encode()
        return [
            {
                "id": hashlib.sha256(b"%d%b" % (index, tokens)).hexdigest()[:9],
                "type": "function",
                "function": call._asdict(),
            }
            for index, call in enumerate(reply.calls if self._body.parallel_tool_calls else reply.calls[:1])
        ]


def conversation_of(body: Conversation) -> dict[str, Any]:
    """As the library's keywords."""
    tools = [tool.model_dump(exclude_unset=True) for tool in body.tools]
    return {
        "messages": [message.for_template() for message in body.messages],
        "tools": tools or None,
        "template_options": dict(body.chat_template_kwargs),
    }


def _effort_options(model: ServedModel, body: ChatBody) -> dict[str, Any]:
    def is_read(option: str) -> bool:
        return bool(re.search(rf"\b{option}\b", model.template))

    if (effort := body.reasoning_effort) is None:
        return {}
    if effort == "none" and is_read("enable_thinking"):
        options: dict[str, Any] = {"enable_thinking": False}
    elif is_read("reasoning_effort"):
        options = {"reasoning_effort": effort}
    elif effort == "none" and not model.reasoning_marks:
        options = {}
    else:
        raise Refusal(
            f"this model's chat template has no way to ask for {effort!r}", param="reasoning_effort"
        )
    if any(body.chat_template_kwargs.get(name, value) != value for name, value in options.items()):
        raise Refusal("it contradicts chat_template_kwargs", param="reasoning_effort")
    return options


def _callable(model: ServedModel, body: ChatBody) -> list[Function]:
    """The functions that the answer may call."""
    choice, functions = body.tool_choice, [tool.function for tool in body.tools]
    if len({function.name for function in functions}) < len(functions):
        raise Refusal("two of them have the same name", param="tools")
    if choice.function:
        functions = [function for function in functions if function.name == choice.function.name]
    if choice.type in ("required", "function") and not functions:
        raise Refusal("it asks for a function that is not among the tools", param="tool_choice")
    if choice.type == "none":
        return []
    if functions and not model.tool_format:
        raise Refusal("this model's chat template has no known format for calls", param="tools")
    return functions


def _max_tokens(body: ChatBody) -> int | None:
    given = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(given) > 1:
        raise Refusal("it contradicts max_completion_tokens", param="max_tokens")
    return next(iter(given), None)


def _shown_tokens(model: ServedModel, functions: list[Function]) -> list[int]:
    """The marks that are special tokens, which the parser would not see otherwise."""
    tool_marks = model.tool_format.marks if model.tool_format and functions else ()
    tokens = map(model.llm.token_id, [*(model.reasoning_marks or ()), *tool_marks])
    return [token for token in tokens if token is not None and model.is_special(token)]


def plan_chat(model: ServedModel, body: ChatBody) -> Plan:
    if body.top_logprobs and not body.logprobs:
        raise Refusal("it needs logprobs to be true", param="top_logprobs")
    llm, marks, functions = model.llm, model.reasoning_marks, _callable(model, body)
    conversation = conversation_of(body)
    conversation["template_options"] |= _effort_options(model, body)
    if not functions:
        conversation["tools"] = None
    max_tokens = _max_tokens(body)

    def end_of(prompt: list[int]) -> str:
        return llm.decode(prompt[-_PROMPT_END:], show_special=True).rstrip()

    grammar = ChatGrammar(model, body, functions)
    own: dict[str, Any] = {}
    if max_tokens is None or grammar.is_needed:  # Both depend on the prompt.
        prompt = llm.encode_chat(**conversation)
        max_tokens = max_tokens or max(model.max_length() - len(prompt), 1)
        own = grammar.settings(end_of(prompt)) if grammar.is_needed else {}
    request = model.request(
        body,
        conversation.pop("messages"),
        **conversation,
        **own,
        max_tokens=max_tokens,
        top_logprobs=body.top_logprobs,
        shown_tokens=_shown_tokens(model, functions),
    )
    jobs = llm.prepare(request, hash_logits=body.receipt)

    is_reasoning = bool(marks and end_of(jobs[0].prompt).endswith(marks.opening))
    schemas = {function.name: function.parameters or {} for function in functions}
    parsing = marks, is_reasoning, model.tool_format if functions else None, schemas
    return Plan(model, body, [_Choice(model, body, job, ReplyParser(*parsing)) for job in jobs], is_chat=True)
