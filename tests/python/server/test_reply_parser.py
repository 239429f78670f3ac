import json
import random

import pytest

from samebits.server import tool_formats as formats
from samebits.server.reply_parser import ReplyParser, reasoning_marks_of
from support.chat_models import TEMPLATES

THINK = reasoning_marks_of("</think>")
SCHEMAS = {
    "f": {
        "properties": {
            "text": {"type": "string"},
            "count": {"type": "integer"},
            "flag": {"type": "boolean"},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "size": {"$ref": "#/$defs/size"},
            "loop": {"$ref": "#/properties/loop"},
        },
        "$defs": {"size": {"enum": ["1", "2"]}},
    }
}


def parse(pieces, tool_format=None, is_reasoning=False, marks=THINK):
    parser = ReplyParser(marks, is_reasoning, tool_format, SCHEMAS)
    replies = [*map(parser.push, pieces), parser.finish()]
    calls = [(call.name, json.loads(call.arguments)) for reply in replies for call in reply.calls]
    return "".join(each.reasoning for each in replies), "".join(each.content for each in replies), calls


def xml(**arguments):
    inner = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in arguments.items())
    return f"<tool_call>\n<function=f>\n{inner}</function>\n</tool_call>"


def tagged(name="f", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def pairs(**arguments):
    inner = "".join(
        f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in arguments.items()
    )
    return f"<tool_call>f{inner}</tool_call>"


def dsml(*calls):
    """Each is a list of a parameter's name, whether it is text, and its value."""
    parameter = '<@parameter name="{}" string="{}">{}</@parameter>\n'
    inner = "".join(
        '<@invoke name="f">\n' + "".join(parameter.format(*each) for each in call) + "</@invoke>\n"
        for call in calls
    )
    return f"<@tool_calls>\n{inner}</@tool_calls>".replace("@", formats.DSML_TOKEN)


CASES = [
    (None, "<think>\nSo.\n\nYes.\n</think>\n\nHello \n", ("So.\n\nYes.", "Hello \n", [])),
    (None, "<think>\nCut short </thi", ("Cut short </thi", "", [])),
    (None, " A <think>tag</think> later", ("", " A <think>tag</think> later", [])),
    (None, "<thin", ("", "<thin", [])),
    (None, tagged(), ("", tagged(), [])),
    (
        formats.TAGGED_JSON,
        f"<think>{tagged('no')}</think>I will.\n{tagged(a=1)}\n{tagged('g')}\n",
        (tagged("no"), "I will.", [("f", {"a": 1}), ("g", {})]),
    ),
    (formats.TAGGED_JSON, tagged(text="</tool_call>é"), ("", "", [("f", {"text": "</tool_call>é"})])),
    (formats.TAGGED_JSON, 'A <tool_call>{"name": "f", "argu', ("", 'A <tool_call>{"name": "f", "argu', [])),
    (
        formats.TAGGED_JSON,
        f"<tool_call>?</tool_call>{tagged()} B",
        ("", "<tool_call>?</tool_call> B", [("f", {})]),
    ),
    (formats.TAGGED_JSON, tagged(text="\ud800"), ("", tagged(text="\ud800"), [])),
    (formats.TAGGED_JSON, tagged(x=float("nan")), ("", tagged(x=float("nan")), [])),
    (formats.TAGGED_JSON, "<tool_call>" + "[" * 5000, ("", "<tool_call>" + "[" * 5000, [])),
    (formats.TAGGED_JSON, "1 < 2 <tool \n", ("", "1 < 2 <tool \n", [])),
    (
        formats.TAGGED_XML,
        "Sure.\n\n" + xml(text="12", count="12", flag="True", note="None", size="1", loop="[1]"),
        (
            "",
            "Sure.",
            [("f", {"text": "12", "count": 12, "flag": True, "note": None, "size": "1", "loop": [1]})],
        ),
    ),
    (
        formats.TAGGED_XML,
        xml(text="\n a </parameter> b\n", count="many") + "\n" + xml(),
        ("", "", [("f", {"text": "\n a </parameter> b\n", "count": "many"}), ("f", {})]),
    ),
    (formats.TAGGED_XML, xml(text="a")[:-30], ("", xml(text="a")[:-30], [])),
    (
        formats.LLAMA,
        ' {"name": "f", "parameters": {"a": 1}}; {"name": "f", "parameters": {}}',
        ("", "", [("f", {"a": 1}), ("f", {})]),
    ),
    (
        formats.TAGGED_PAIRS,
        "Sure." + pairs(text=" 12</arg_value> b", count="12", loop="[1]") + pairs(),
        ("", "Sure.", [("f", {"text": " 12</arg_value> b", "count": 12, "loop": [1]}), ("f", {})]),
    ),
    (formats.TAGGED_PAIRS, pairs(text="a")[:-15], ("", pairs(text="a")[:-15], [])),
    (formats.TAGGED_PAIRS, "<tool_call>wea", ("", "<tool_call>wea", [])),
    (
        formats.DSML,
        "Sure.\n\n" + dsml([("count", "true", "12"), ("text", "false", '{"a": [1]}')], []),
        ("", "Sure.", [("f", {"count": "12", "text": {"a": [1]}}), ("f", {})]),
    ),
    (formats.DSML, dsml(), ("", dsml(), [])),
    (formats.DSML, dsml([("a", "true", "b")])[:-40], ("", dsml([("a", "true", "b")])[:-40], [])),
    (formats.LLAMA, '{"name": "Ada"}', ("", '{"name": "Ada"}', [])),
    (formats.LLAMA, 'Say {"name": "f"}', ("", 'Say {"name": "f"}', [])),
    (
        formats.MISTRAL,
        'So[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]g[CALL_ID]abc123def[ARGS]{}',
        ("", "So", [("f", {"a": 1}), ("g", {})]),
    ),
    (
        formats.MISTRAL_LIST,
        '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "x"}, {"name": "g", "arguments": "{}"}]',
        ("", "", [("f", {"a": 1}), ("g", {})]),
    ),
]


@pytest.mark.parametrize(("tool_format", "text", "expected"), CASES, ids=range(len(CASES)))
def test_whole_or_letter_by_letter(tool_format, text, expected):
    assert parse([text], tool_format) == expected
    assert parse(text, tool_format) == expected


def test_reasoning_that_the_prompt_opened():
    assert parse("\nSo.\n</think>\n\nHi", is_reasoning=True) == ("So.", "Hi", [])
    assert parse("[THINK]So.[/THINK]Hi", marks=reasoning_marks_of("[THINK]")) == ("So.", "Hi", [])


def test_text_is_given_as_soon_as_it_is_certain():
    parser = ReplyParser(THINK, False, formats.TAGGED_JSON, SCHEMAS)
    replies = [parser.push(piece) for piece in ["<think>", "a <", "b</think>", "c <tool", "s>"]]
    assert [each.reasoning + each.content for each in replies] == ["", "a", " <b", "c", " <tools>"]


@pytest.mark.parametrize("tool_format", dict.fromkeys(case[0] for case in CASES))
def test_no_cut_changes_the_result_of_any_text(tool_format):
    generator = random.Random(0)
    texts = [text[:200] for own, text, _ in CASES if own in (None, tool_format)]
    for _ in range(500):
        parts = generator.choices(texts, k=3)
        text = "".join(part[: generator.choice([None, generator.randrange(len(part))])] for part in parts)
        cuts = sorted(generator.choices(range(len(text) + 1), k=generator.choice([1, 40])))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        is_reasoning = generator.random() < 0.2
        assert parse(pieces, tool_format, is_reasoning) == parse([text], tool_format, is_reasoning)


def test_formats_are_known_by_their_templates():
    assert {family: formats.tool_format_of(template) for family, template in TEMPLATES.items()} == {
        "plain": None,
        "qwen3": formats.TAGGED_JSON,
        "qwen3.5": formats.TAGGED_XML,
        "glm": formats.TAGGED_PAIRS,
        "deepseek v4": formats.DSML,
        "deepseek v3.2": formats.OLDER_DSML,
        "llama3": formats.LLAMA,
        "mistral": formats.MISTRAL,
        "older mistral": formats.MISTRAL_LIST,
    }
