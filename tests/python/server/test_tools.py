"""Tools and reasoning through OpenAI's SDK: models that recite a call, and random ones held to one."""

import json
import re

import jsonschema
import openai
import pydantic
import pytest

import samebits
from support.chat_models import ADDED, DSML, END, TEMPLATES, TOKENS, save_chat_model
from support.servers import joined, served, user

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Paris", "Rome"]}, "days": {"$ref": "#/$defs/days"}},
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"days": {"type": "integer", "minimum": 1, "maximum": 9}},
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "A forecast.", "parameters": WEATHER},
    },
    {"type": "function", "function": {"name": "time"}},
]
STRICT_TOOLS = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
ARGUMENTS = '{"city": "Paris", "days": 2}'
RECITALS = {
    "qwen3": [
        *["<think>", "\nLook it ", "up.\n", "</think>", "\n\nOne moment.\n", "<tool_call>"],
        *['\n{"name": "weath', f'er", "arguments": {ARGUMENTS}}}\n', "</tool_call>"],
    ],
    "qwen3.5": [
        *[
            "Look it ",
            "up.\n",
            "</think>",
            "\n\nOne moment.\n\n",
            "<tool_call>",
            "\n<function=weather>\n<para",
        ],
        *[
            "meter=city>\nParis\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n",
            "</tool_call>",
        ],
    ],
    "glm": [
        *[
            "Look it ",
            "up.",
            "</think>",
            "One moment.",
            "<tool_call>",
            "weather",
            "<arg_key>",
            "city",
            "</arg_key>",
        ],
        *[
            "<arg_value>",
            "Paris",
            "</arg_value>",
            "\n<arg_key>days</arg_key>\n<arg_value>2</arg_value>",
            "</tool_call>",
        ],
    ],
    **{
        family: [
            *[
                "Look it ",
                "up.",
                "</think>",
                "One moment.\n\n<",
                DSML,
                f'{block}>\n<{DSML}invoke name="weather">\n',
            ],
            f'<{DSML}parameter name="city" string="true">Paris</{DSML}parameter>\n',
            f'<{DSML}parameter name="days" string="false">2</{DSML}parameter>\n',
            f"</{DSML}invoke>\n</{DSML}{block}>",
        ]
        for family, block in (("deepseek v4", "tool_calls"), ("deepseek v3.2", "function_calls"))
    },
    "llama3": ["<|python_tag|>", '{"name": "weath', f'er", "parameters": {ARGUMENTS}}}'],
    "mistral": ["[TOOL_CALLS]", "weather", "[ARGS]", ARGUMENTS],
    "older mistral": ["[TOOL_CALLS]", '[{"name": "weath', f'er", "arguments": {ARGUMENTS}}}]'],
}
FAMILIES = [family for family in TEMPLATES if family != "plain"]
# They make a random model end its reasoning and its turn soon.
BRIEF = {TOKENS["<think>"]: 2, TOKENS["</think>"]: 4, END: 2}


def both_ways(client, messages, **fields):
    choices = client.chat(messages, **fields)["choices"]
    assert joined(client.chat(messages, stream=True, **fields)) == choices
    return choices


def calls_of(choice):
    """Their names. The arguments must fit."""
    calls = [call["function"] for call in choice["message"].get("tool_calls", [])]
    for call in calls:
        jsonschema.validate(
            json.loads(call["arguments"]), {"weather": WEATHER, "time": {"const": {}}}[call["name"]]
        )
    return [call["name"] for call in calls]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_is_parsed_and_can_be_answered(family, tmp_path):
    with served(save_chat_model(tmp_path, family, RECITALS[family])) as client:
        [choice] = both_ways(client, "Rain?", tools=TOOLS)
        message, reasons = choice["message"], "<think>" in TEMPLATES[family]
        [call] = message["tool_calls"]
        assert choice["finish_reason"] == "tool_calls"
        assert call["function"] == {"name": "weather", "arguments": ARGUMENTS}
        assert re.fullmatch("[0-9a-z]{9}", call["id"])
        assert message["content"] == ("One moment." if reasons else None)
        assert message.get("reasoning_content") == ("Look it up." if reasons else None)

        # As the SDK's own helper gives it, with fields of its own.
        with client.sdk.chat.completions.stream(model="model", messages=user("Rain?"), tools=TOOLS) as s:
            said = s.get_final_completion().choices[0].message
        assert said.tool_calls[0].function.arguments == ARGUMENTS
        result = {"role": "tool", "tool_call_id": call["id"], "content": "Sunny."}
        answer = client.chat([*user("Rain?"), said, result], tools=TOOLS, extra={"receipt": True})
        assert re.search("A forecast.*Rain.*weather.*Paris.*Sunny", answer["receipt"]["prompt_text"], re.S)
        (tmp_path / "receipt.json").write_text(json.dumps(answer["receipt"]))
        assert samebits.replay(
            samebits.Receipt.load(tmp_path / "receipt.json"), samebits.LLM(tmp_path)
        ).confirmed

        [cut] = both_ways(client, "Rain?", tools=TOOLS, max_tokens=len(RECITALS[family]) - 2)
        assert (cut["finish_reason"], calls_of(cut)) == ("length", [])
        [declined] = both_ways(client, "Rain?", tools=TOOLS, tool_choice="none")
        assert (declined["finish_reason"], calls_of(declined)) == ("stop", [])


def test_parallel_calls_can_be_declined(tmp_path):
    says = ['{"name": "time", "parameters": {}}; ', f'{{"name": "weather", "parameters": {ARGUMENTS}}}']
    with served(save_chat_model(tmp_path, "llama3", says)) as client:
        [choice] = both_ways(client, "Hi", tools=TOOLS)
        assert calls_of(choice) == ["time", "weather"]
        assert len({call["id"] for call in choice["message"]["tool_calls"]}) == 2
        assert calls_of(both_ways(client, "Hi", tools=TOOLS, parallel_tool_calls=False)[0]) == ["time"]


@pytest.mark.parametrize("family", FAMILIES)
def test_tool_choice_and_strict_tools_hold_a_random_model(family, tmp_path):
    fields = {"n": 10, "seed": 2, "logit_bias": BRIEF, "max_tokens": 1000}
    with served(save_chat_model(tmp_path, family)) as client:
        choices = both_ways(client, "Hi", tools=TOOLS, tool_choice="required", **fields)
        assert {choice["finish_reason"] for choice in choices} == {"tool_calls"}
        assert {name for choice in choices for name in calls_of(choice)} == {"weather", "time"}
        assert not any(choice["message"]["content"] for choice in choices)
        assert any("reasoning_content" in each["message"] for each in choices) == (
            "<think>" in TEMPLATES[family]
        )

        named = {"type": "function", "function": {"name": "weather"}}
        choices = client.chat("Hi", tools=TOOLS, tool_choice=named, **fields)["choices"]
        assert [calls_of(choice) for choice in choices] == [["weather"]] * 10

        if family == "deepseek v3.2":  # No token opens its calls, so chance would never spell one.
            return
        opening = {
            "llama3": [ord("{") - ord("!")],
            "deepseek v4": [ord("<") - ord("!"), 256 + len(TOKENS)],
        }.get(family, [TOKENS["[TOOL_CALLS]" if "mistral" in family else "<tool_call>"]])
        fields["logit_bias"] = BRIEF | {END: 4.5} | dict.fromkeys(opening, 5)
        # Under that bias, a block of DSML would never end.
        choices = client.chat(
            "Hi", tools=STRICT_TOOLS, parallel_tool_calls=family != "deepseek v4", **fields | {"n": 20}
        )["choices"]
        assert {bool(calls_of(choice)) for choice in choices} == {True, False}


def test_marks_need_not_be_tokens(tmp_path):
    with served(save_chat_model(tmp_path, "qwen3", added=[])) as client:
        fields = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "seed": 1}
        [choice] = both_ways(client, "Hi", reasoning_effort="none", **fields)
        assert len(calls_of(choice)) == 1


class Answer(pydantic.BaseModel):
    is_wet: bool


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5"])
def test_a_model_may_reason_before_its_json(family, tmp_path):
    with served(save_chat_model(tmp_path, family, added=ADDED)) as client:
        fields = {"model": "model", "messages": user("Hi"), "n": 8, "seed": 1, "logit_bias": BRIEF}
        for effort, reasons in ((openai.omit, True), ("none", False)):
            answer = client.sdk.chat.completions.parse(
                response_format=Answer, reasoning_effort=effort, **fields
            )
            assert all(isinstance(choice.message.parsed, Answer) for choice in answer.choices)
            assert any(hasattr(choice.message, "reasoning_content") for choice in answer.choices) == reasons


def test_what_cannot_be_honoured_is_refused_by_name(tmp_path):
    def refusal(client, **fields):
        with pytest.raises(openai.BadRequestError) as error:
            client.chat("Hi", **fields)
        return error.value.param, error.value.message

    with served(save_chat_model(tmp_path / "plain", "plain")) as client:
        assert refusal(client, tools=TOOLS)[0] == "tools"
        assert refusal(client, tool_choice="required")[0] == "tool_choice"
    with served(save_chat_model(tmp_path / "xml", "qwen3.5")) as client:
        assert refusal(client, reasoning_effort="high")[0] == "reasoning_effort"
        assert refusal(client, tools=TOOLS * 2)[0] == "tools"
        assert (
            refusal(client, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "x"}})[0]
            == "tool_choice"
        )
        parameters = {"properties": {"code": {"type": "string", "pattern": "^a$"}}}
        tool = {"type": "function", "function": {"name": "f", "strict": True, "parameters": parameters}}
        assert "pattern for the text code" in refusal(client, tools=[tool])[1]
        parameters["properties"] = {"child": {"$ref": "#"}}
        assert "its own root" in refusal(client, tools=[tool])[1]
        parameters |= {
            "properties": {f"p{i}": {} for i in range(2000)},
            "$defs": {"a": {"title": "a" * 30000}},
        }
        assert "a grammar of over" in refusal(client, tools=[tool])[1]
