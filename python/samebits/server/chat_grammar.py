"""Enforces response_format, tool_choice and strict tools, in the model's own formats. It may reason first."""

import json
import re
from typing import Any, NamedTuple

from samebits.engine.settings import MAX_GRAMMAR_CHARACTERS
from samebits.server.bodies import ChatBody, Function
from samebits.server.refusal import Refusal
from samebits.server.served_model import ServedModel
from samebits.server.tool_formats import (
    DSML,
    DSML_TOKEN,
    LLAMA,
    MISTRAL,
    MISTRAL_LIST,
    OLDER_DSML,
    TAGGED_PAIRS,
    TAGGED_XML,
    ToolFormat,
    parameter_types,
)

# Given the choice, a model may write spaces for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_OF_ANY_TEXT = {"type", "title", "description", "default", "examples"}
_ANY = "/(?s:.*)/"


class _Tags(NamedTuple):
    """Of a format that has a tag for each parameter."""

    call: str
    parameter: str
    end_of_parameter: str
    end_of_call: str


_DSML_TAGS = _Tags(
    f'\n<{DSML_TOKEN}invoke name="{{name}}">\n',
    f'<{DSML_TOKEN}parameter name="{{name}}" string="{{is_text}}">',
    f"</{DSML_TOKEN}parameter>\n",
    f"</{DSML_TOKEN}invoke>",
)
_TAGS = {
    TAGGED_XML: _Tags(
        "\n<function={name}>\n", "<parameter={name}>\n", "\n</parameter>\n", "</function>\n</tool_call>"
    ),
    TAGGED_PAIRS: _Tags("{name}", "<arg_key>{name}</arg_key><arg_value>", "</arg_value>", "</tool_call>"),
    DSML: _DSML_TAGS,
    OLDER_DSML: _DSML_TAGS,
}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _either(options: list[str]) -> str:
    return f"({' | '.join(options)})"


class ChatGrammar:
    """In llguidance's Lark. The private methods return expressions."""

    def __init__(self, model: ServedModel, body: ChatBody, functions: list[Function]) -> None:
        self._model, self._body, self._functions = model, body, functions
        self._schema = body.response_format.wanted_schema()
        self._must_call = body.tool_choice.type in ("required", "function")
        self.is_needed = self._schema is not None or self._must_call or any(each.strict for each in functions)
        self._rules: list[str] = []
        self._size = 0

    def settings(self, prompt_end: str) -> dict[str, Any]:
        """For a Request."""
        reasoning = self._reasoning(prompt_end)
        if not reasoning and not self._functions:
            return {"json_schema": self._schema}
        return {"grammar": "\n".join([f"start: {reasoning} {self._answer()}", *self._rules])}

    def _reasoning(self, prompt_end: str) -> str:
        marks = self._model.reasoning_marks
        if not marks or prompt_end.endswith(marks.closing):
            return ""
        rest = self._text_through(marks.closing) + r' "\n\n"?'
        return rest if prompt_end.endswith(marks.opening) else f"({self._mark(marks.opening)} {rest})?"

    def _answer(self) -> str:
        tool_format = self._model.tool_format
        if not tool_format or not self._functions:
            return self._json(self._schema or {})
        opening, calls = tool_format.opening, self._calls(tool_format)
        only_calls = f"{self._markup(opening)} {calls}"
        if self._must_call:
            return only_calls
        if self._schema is not None:
            return _either([only_calls, self._json(self._schema)])
        if not opening:
            return _either([only_calls, r"/\s*[^\s{](?s:.*)/"])
        return _either([f"{self._text_through(opening)} {calls}", self._text_without(opening)])

    def _calls(self, tool_format: ToolFormat) -> str:
        """From after the first opening."""
        call = self._rule(_either([self._call(tool_format, each) for each in self._functions]))
        if tool_format is LLAMA:
            return f"({self._mark('<|python_tag|>')})? {call}"  # Its template refuses a turn with several.
        before, between, after = "", tool_format.opening, ""
        if tool_format is MISTRAL_LIST:
            before, between, after = "[", ", ", "]"
        elif tool_format in (DSML, OLDER_DSML):
            between, after = "", "\n</" + tool_format.opening[1:]
        elif tool_format not in (MISTRAL, TAGGED_PAIRS):
            between = "\n" + between
        are_several = self._body.parallel_tool_calls and not self._body.tool_choice.function
        calls = f"{call} ({self._markup(between)} {call})*" if are_several else call
        return f"{self._markup(before)} {calls} {self._markup(after)}"

    def _call(self, tool_format: ToolFormat, function: Function) -> str:
        name, closing = function.name, self._mark("</tool_call>")
        if tags := _TAGS.get(tool_format):
            start, end = self._markup(tags.call, name=name), self._markup(tags.end_of_call)
            return f"{start} {self._tagged_parameters(function, tags)} {end}"
        arguments = self._json((function.parameters or _NO_ARGUMENTS) | {"type": "object"})
        if tool_format is MISTRAL:
            return f"{_literal(name)} {self._mark('[ARGS]')} {arguments}"
        key = "parameters" if tool_format is LLAMA else "arguments"
        call = _literal(f'{{"name": "{name}", "{key}": ') + f' {arguments} "}}"'
        return call if tool_format in (LLAMA, MISTRAL_LIST) else rf'"\n" {call} "\n" {closing}'

    def _tagged_parameters(self, function: Function, tags: _Tags) -> str:
        schema = function.parameters or {}
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list)):
            raise Refusal(f"the parameters of {function.name} are no schema of an object", param="tools")
        beyond = schema.keys() - _OF_ANY_TEXT - {"properties", "required", "additionalProperties", "$defs"}
        if function.strict and beyond - {"$schema"}:
            raise _not_strict(function, min(beyond - {"$schema"}))
        parameters = []
        for name, wanted in properties.items():
            is_text = json.dumps("string" in parameter_types(schema, name))
            value = self._tagged_value(function, name, wanted, tags.end_of_parameter)
            parameter = f"{self._markup(tags.parameter, name=name, is_text=is_text)} {value}"
            parameters.append(parameter if name in required else f"({parameter})?")
        return " ".join(parameters)

    def _tagged_value(self, function: Function, name: str, wanted: Any, end: str) -> str:
        """With the tag that ends it. Text has no quotes there, so JSON's rules cannot describe it."""
        schema = function.parameters or {}
        if not isinstance(wanted, dict):
            raise Refusal(f"the parameter {name} of {function.name} has no schema", param="tools")
        if "string" not in parameter_types(schema, name):
            if '"$ref": "#"' in json.dumps(schema):  # Here it would mean the parameter.
                raise Refusal(f"the schema of {function.name} may not refer to its own root", param="tools")
            definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
            return f"{self._json(wanted | definitions)} {self._markup(end)}"
        words = wanted.get("enum")
        is_listed = isinstance(words, list) and all(isinstance(word, str) for word in words)
        if function.strict and (beyond := wanted.keys() - _OF_ANY_TEXT - ({"enum"} if is_listed else set())):
            raise _not_strict(function, f"{min(beyond)} for the text {name}")
        if is_listed and words:
            return _either([self._markup("{word}" + end, word=word) for word in words])
        return self._text_through(end)

    def _json(self, schema: dict[str, Any]) -> str:
        return self._rule("%json " + json.dumps(schema | {"x-guidance": _JSON_STYLE}, ensure_ascii=False))

    def _mark(self, spelling: str) -> str:
        token = self._model.llm.token_id(spelling)
        return "" if not spelling else _literal(spelling) if token is None else f"<[{token}]>"

    def _pieces(self, markup: str) -> list[str]:
        """Its text and its marks that are tokens, in turn."""
        marks = [
            *(self._model.reasoning_marks or ()),
            *(self._model.tool_format.marks if self._model.tool_format else ()),
        ]
        tokens = [re.escape(mark) for mark in marks if mark and self._model.llm.token_id(mark) is not None]
        return re.split(f"({'|'.join(tokens)})", markup) if tokens else [markup]

    def _markup(self, markup: str, **texts: str) -> str:
        """The texts that fill its fields stay text, whatever they spell."""
        return " ".join(
            self._mark(piece) if index % 2 else _literal(piece.format(**texts))
            for index, piece in enumerate(self._pieces(markup))
            if piece.format(**texts)
        )

    def _text_without(self, mark: str, ending: str = "") -> str:
        text = f"({_ANY} {_literal(ending)})" if ending else _ANY
        self._rules.append(f"TEXT{len(self._rules)}: {text} & ~({_ANY} {_literal(mark)} {_ANY})")
        return f"TEXT{len(self._rules) - 1}"

    def _text_through(self, markup: str) -> str:
        before, *rest = self._pieces(markup)
        if not rest:
            return self._rule(f"{_ANY} {_literal(markup)}", "[lazy]")
        return f"{self._text_without(rest[0], before)} {self._markup(''.join(rest))}"

    def _rule(self, expression: str, options: str = "") -> str:
        self._size += len(expression)
        if (
            self._size > MAX_GRAMMAR_CHARACTERS
        ):  # Before the copies of a schema's definitions fill the memory.
            raise Refusal(f"the schemas need a grammar of over {MAX_GRAMMAR_CHARACTERS} characters")
        self._rules.append(f"rule{len(self._rules)}{options}: {expression}")
        return f"rule{len(self._rules) - 1}"


def _not_strict(function: Function, what: str) -> Refusal:
    cause = f"strict is not supported for {function.name}: this model's calls cannot be held to {what}"
    return Refusal(cause, param="tools")
