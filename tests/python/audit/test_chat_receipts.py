"""A receipt binds the messages and every setting."""

import json

import pytest
from test_receipts import put

import samebits
from support.conversations import ChatCheckpoint, conversation

SETTINGS = {"temperature": 1, "seed": 2, "min_p": 0.05, "repetition_penalty": 1.2, "presence_penalty": 0.5}
SETTINGS |= {"frequency_penalty": 0.1, "logit_bias": {64: 1}, "top_logprobs": 2, "prompt_logprobs": True}
SETTINGS |= {
    "json_schema": {"type": "string", "pattern": "^[a-c]{10}dc[a-d]{9}$"},
    "stop": ["dc"],
    "cache_salt": "secret",
}


@pytest.fixture(scope="module")
def llm(saved):
    return samebits.LLM(saved(ChatCheckpoint), device="cpu")


@pytest.fixture(scope="module")
def receipt(llm):
    messages, tools, options = conversation(lambda: "é")
    [answer] = llm.chat(messages, tools=tools, template_options=options | {"dated": True}, **SETTINGS)
    assert (answer.finish, len(answer.tokens) > 6) == ("stop_string", True)
    return samebits.Receipt.of(llm, answer)


def replayed(llm, receipt, edit, tmp_path):
    fields = json.loads(receipt.to_json())
    edit(fields)
    (tmp_path / "edited.json").write_text(json.dumps(fields))
    return samebits.replay(tmp_path / "edited.json", llm)


def test_it_is_confirmed_and_keeps_the_salt_to_itself(receipt, device, tmp_path):
    receipt.save(tmp_path / "receipt.json")
    assert samebits.Receipt.load(tmp_path / "receipt.json") == receipt
    assert samebits.replay(tmp_path / "receipt.json", device=device)
    assert receipt.fields() == json.loads(receipt.to_json())
    assert "secret" not in receipt.to_json()


def test_what_was_not_asked_for_is_left_out(llm):
    fields = samebits.Receipt.of(llm, llm.generate("Hi", 1)).fields()
    assert list(fields["settings"]) == ["max_tokens", "temperature", "top_k", "top_p", "seed", "stop_tokens"]
    assert list(fields)[-1] == "text"


@pytest.mark.parametrize(
    ("path", "value", "kind"),
    [
        (("messages", 0, "content"), "Lie.", "messages"),
        (("messages", 1, "role"), "system", "messages"),
        (("messages", 4, "tool_calls", 0, "function", "arguments"), {}, "messages"),
        (("tools", 0, "function", "name"), "other", "messages"),
        (("tools",), None, "messages"),
        (("template_options", "note"), "", "messages"),
        (("date",), "2001-01-01", "messages"),
        (("settings", "min_p"), 0.9, "logprob token"),
        (("settings", "repetition_penalty"), 1.21, "logprob"),
        (("settings", "presence_penalty"), 0.51, "logprob"),
        (("settings", "frequency_penalty"), 0.11, "logprob"),
        (("settings", "logit_bias", "64"), 1.01, "logprob"),
        (("settings", "json_schema"), None, "logprob token"),
        (("settings", "json_schema"), '{"type": "integer"}', "token"),
        (("settings", "json_schema"), '{"const": "a"}', "logprob token"),
        (("settings", "stop"), [], "finish"),
        (("settings", "stop"), ["dc", '"'], "finish"),
        (("settings", "top_logprobs"), 3, "logprob"),
        (("settings", "prompt_logprobs"), False, "logprob"),
        (("stop_string",), "c", "finish"),
        (("finish",), "max_tokens", "finish"),
        (("text",), lambda fields: fields["text"] + "dc", "text"),
        (("tokens", 2), 999, "token"),
        (("top_logprobs", 1, 1, 0), 269, "logprob"),
        (("top_logprobs", 1, 1, 1), -1.0, "logprob"),
        (("prompt_logprobs", 3), -1.0, "logprob"),
        (("prompt_logprobs",), None, "logprob"),
        (("prompt_top_logprobs", 3, 0, 1), -1.0, "logprob"),
    ],
    ids=lambda value: ".".join(map(str, value)) if isinstance(value, tuple) else "",
)
def test_an_edit_is_found(path, value, kind, llm, receipt, tmp_path):
    [difference] = replayed(llm, receipt, put(*path, value=value), tmp_path).differences
    assert difference.kind in kind.split()


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        (("messages",), None, "is damaged: messages must be a list"),
        (("date",), "today", "is damaged: date"),
        (("settings", "min_p"), "0.05", "is damaged: min_p must be a number"),
        (("settings", "n"), 2, "is damaged: it has the unknown key 'settings.n'"),
        (("top_logprobs", 0), [[1, -1.0], [1, -2.0]], "a token is repeated"),
        (("top_logprobs",), [], "but 0 top_logprobs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(path, value, cause, llm, receipt, tmp_path):
    with pytest.raises(samebits.InvalidArgument, match=cause):
        replayed(llm, receipt, put(*path, value=value), tmp_path)


def test_another_llguidance_can_confirm_but_not_refute(llm, receipt, tmp_path):
    def older(fields):
        fields["llguidance_version"] = "0.1"

    def with_other_masks(fields):
        older(fields)
        fields["sampled_logprobs"][1] -= 1

    assert replayed(llm, receipt, older, tmp_path)
    with pytest.raises(samebits.InvalidArgument, match=r"was made with '0\.1'"):
        replayed(llm, receipt, with_other_masks, tmp_path)
