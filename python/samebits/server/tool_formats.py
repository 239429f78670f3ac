"""How each family of models writes a call of a tool."""

import itertools
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

Schemas = Mapping[str, dict[str, Any]]
"""Of each tool's arguments, by its name."""


class Call(NamedTuple):
    name: str
    arguments: str
    """A JSON object."""


@dataclass(frozen=True)
class ToolFormat:
    opening: str
    """If empty, a call has no mark, and must start the answer."""
    read: Callable[[str, int, Schemas], tuple[list[Call], int]]
    """The calls that follow an opening, and where they end. Raises ValueError if there are none."""
    other_marks: tuple[str, ...] = ()

    @property
    def marks(self) -> tuple[str, ...]:
        """What may be a special token."""
        return self.opening, *self.other_marks


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(strict=False, parse_constant=_not_json)  # Models leave newlines in strings.
_SPACE = re.compile(r"\s*")
_END_OF_TAG = re.compile(r"\s*(?:</tool_call>|\Z)")
_END_OF_LLAMA = re.compile(r"\s*;?\s*")
_MISTRAL_NAME = re.compile(r"\s*([^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]")
_XML_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
_XML_PARAMETER = re.compile(
    r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))", re.DOTALL
)
_XML_END = re.compile(r"\s*</function>\s*(?:</tool_call>|\Z)")
_PAIRS_NAME = re.compile(r"\s*([^\s<]+)(?=\s*<)")
_PAIR = re.compile(
    r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|</tool_call>))",
    re.DOTALL,
)
_END_OF_PAIRS = re.compile(r"\s*</tool_call>")  # Nothing else tells that no pair was cut off.
DSML_TOKEN = "\uff5cDSML\uff5c"
_INVOKE = re.compile(rf'\s*<{DSML_TOKEN}invoke name="([^"]+)">')
_DSML_PARAMETER = re.compile(
    rf'\s*<{DSML_TOKEN}parameter name="([^"]*)" string="(true|false)">(.*?)</{DSML_TOKEN}parameter>',
    re.DOTALL,
)
_END_OF_INVOKE = re.compile(rf"\s*</{DSML_TOKEN}invoke>")
_END_OF_DSML = re.compile(rf"\s*(?:</{DSML_TOKEN}\w+_calls>|\Z)")
_MOST_SCHEMAS = 64
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def _expect(pattern: re.Pattern[str], text: str, place: int) -> re.Match[str]:
    if match := pattern.match(text, place):
        return match
    raise ValueError("not a call")


def _json_at(text: str, place: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, _expect(_SPACE, text, place).end())
    except RecursionError as error:
        raise ValueError("nested too deeply") from error


def _call(name: object, arguments: object) -> Call:
    if isinstance(arguments, str):
        arguments, _ = _json_at(arguments, 0)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("not a call")
    call = Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    "".join(call).encode()  # Raises for half of a surrogate pair, which JSON can spell.
    return call


def _json_call(value: object) -> Call:
    if not isinstance(value, dict):
        raise ValueError("not a call")
    return _call(value.get("name"), value.get("arguments", value.get("parameters", {})))


def _read_tagged_json(text: str, place: int, _schemas: Schemas) -> tuple[list[Call], int]:
    """<tool_call>{"name": "f", "arguments": {}}</tool_call>"""
    value, place = _json_at(text, place)
    return [_json_call(value)], _expect(_END_OF_TAG, text, place).end()


def _read_llama(text: str, place: int, schemas: Schemas) -> tuple[list[Call], int]:
    """{"name": "f", "parameters": {}}; Only a known name tells this from an answer in JSON."""
    value, place = _json_at(text, place)
    if (call := _json_call(value)).name not in schemas:
        raise ValueError("not a call")
    return [call], _expect(_END_OF_LLAMA, text, place).end()


def _read_mistral(text: str, place: int, _schemas: Schemas) -> tuple[list[Call], int]:
    """[TOOL_CALLS]f[ARGS]{}"""
    named = _expect(_MISTRAL_NAME, text, place)
    arguments, place = _json_at(text, named.end())
    return [_call(named[1], arguments)], place


def _read_mistral_list(text: str, place: int, _schemas: Schemas) -> tuple[list[Call], int]:
    """[TOOL_CALLS][{"name": "f", "arguments": {}}]"""
    values, place = _json_at(text, place)
    if not isinstance(values, list) or not values:
        raise ValueError("not a call")
    return [_json_call(value) for value in values], place


def _member(schema: object, *path: str) -> Any:
    for key in path:
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema


def parameter_types(root: dict[str, Any], name: str) -> list[object]:
    """Those that a parameter's schema names, through its unions and references."""
    types: list[object] = []
    schemas = [_member(root, "properties", name)]
    for each in itertools.islice(schemas, _MOST_SCHEMAS):  # It grows meanwhile, perhaps for ever.
        named = _member(each, "type")
        types += named if isinstance(named, list) else [named]
        for key in ("anyOf", "oneOf", "allOf"):
            schemas += members if isinstance(members := _member(each, key), list) else []
        words = listed if isinstance(listed := _member(each, "enum"), list) else [_member(each, "const")]
        types += ["string" for word in words if isinstance(word, str)]
        if isinstance(reference := _member(each, "$ref"), str):
            schemas.append(_member(root, *reference.split("/")[1:]))
    return types


def _typed(value: str, types: list[object]) -> object:
    """The XML form has no quotes, so only the schema tells the text 12 from the number."""
    spelled = _PYTHON_WORDS.get(value.strip(), value.strip())
    if "string" in types and not (spelled == "null" and "null" in types):
        return value
    try:
        parsed, end = _json_at(spelled, 0)
    except ValueError:
        return value
    return parsed if end == len(spelled) else value


def _read_xml(text: str, place: int, schemas: Schemas) -> tuple[list[Call], int]:
    """<tool_call><function=f><parameter=city>Paris</parameter></function></tool_call>"""
    function = _expect(_XML_FUNCTION, text, place)
    schema, arguments, place = schemas.get(function[1], {}), {}, function.end()
    while parameter := _XML_PARAMETER.match(text, place):
        name, place = parameter[1], parameter.end()
        arguments[name] = _typed(parameter[2], parameter_types(schema, name))
    return [_call(function[1], arguments)], _expect(_XML_END, text, place).end()


def _read_pairs(text: str, place: int, schemas: Schemas) -> tuple[list[Call], int]:
    """<tool_call>f<arg_key>city</arg_key><arg_value>Paris</arg_value></tool_call>"""
    function = _expect(_PAIRS_NAME, text, place)
    schema, arguments, place = schemas.get(function[1], {}), {}, function.end()
    while pair := _PAIR.match(text, place):
        arguments[pair[1]], place = _typed(pair[2], parameter_types(schema, pair[1])), pair.end()
    return [_call(function[1], arguments)], _expect(_END_OF_PAIRS, text, place).end()


def _read_dsml(text: str, place: int, _schemas: Schemas) -> tuple[list[Call], int]:
    """One block of `invoke` tags. Each `parameter` says whether it is text or JSON."""
    calls: list[Call] = []
    while not calls or _INVOKE.match(text, place):
        function = _expect(_INVOKE, text, place)
        arguments, place = {}, function.end()
        while parameter := _DSML_PARAMETER.match(text, place):
            name, is_text, value = parameter.groups()
            arguments[name], place = value if is_text == "true" else _typed(value, []), parameter.end()
        calls.append(_call(function[1], arguments))
        place = _expect(_END_OF_INVOKE, text, place).end()
    return calls, _expect(_END_OF_DSML, text, place).end()


TAGGED_JSON = ToolFormat("<tool_call>", _read_tagged_json, ("</tool_call>",))
TAGGED_XML = ToolFormat("<tool_call>", _read_xml, ("</tool_call>",))
TAGGED_PAIRS = ToolFormat(
    "<tool_call>", _read_pairs, ("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
)
DSML = ToolFormat(f"<{DSML_TOKEN}tool_calls>", _read_dsml, (DSML_TOKEN,))
OLDER_DSML = ToolFormat(f"<{DSML_TOKEN}function_calls>", _read_dsml, (DSML_TOKEN,))
LLAMA = ToolFormat("", _read_llama)
MISTRAL = ToolFormat("[TOOL_CALLS]", _read_mistral, ("[ARGS]", "[CALL_ID]"))
MISTRAL_LIST = ToolFormat("[TOOL_CALLS]", _read_mistral_list)


def tool_format_of(template: str) -> ToolFormat | None:
    """A chat template spells out the format, to write the calls of earlier turns."""
    for tool_format, marks in (
        (TAGGED_PAIRS, ["<tool_call>", "<arg_key>"]),
        (OLDER_DSML, [DSML_TOKEN, "function_calls>"]),
        (DSML, [DSML_TOKEN, "invoke"]),
        (TAGGED_XML, ["<tool_call>", "<function=", "<parameter="]),
        (TAGGED_JSON, ["<tool_call>", '"name']),
        (MISTRAL, ["[TOOL_CALLS]", "[ARGS]"]),
        (MISTRAL_LIST, ["[TOOL_CALLS]"]),
        (LLAMA, ["<|start_header_id|>", '"parameters']),
    ):
        if all(mark in template for mark in marks):
            return tool_format
    return None
