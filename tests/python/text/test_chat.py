"""Conversations get transformers' ids, and no client's text becomes a special token."""

import copy
import datetime
import json
import random
import re

import pytest
from test_text import WORDS, both_kinds, reference, with_other_spellings

import samebits
from support.conversations import JSON_CALLS, REASONING, TEMPLATES, conversation
from support.sample_tokenizers import SPECIAL, byte_level, save_model, sentencepiece, unigram

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def conversations(words, count=25):
    generator = random.Random(0)

    def text():
        return "".join(generator.choices(words, k=generator.randrange(1, 3)))

    return [conversation(text) for _ in range(count)]


def theirs(tokenizer, messages, tools, options):
    return tokenizer.apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, return_dict=False, **options
    )


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), byte_level, {"chat_template": JSON_CALLS})


@both_kinds
@pytest.mark.parametrize("template", TEMPLATES)
def test_ordinary_text_gets_transformers_ids(make, template, tmp_path):
    llm = save_model(tmp_path, make, {"chat_template": TEMPLATES[template]})
    tokenizer = reference(llm)
    for each in conversations(WORDS):
        assert llm.encode_chat(*each) == theirs(tokenizer, *each), each


@both_kinds
@pytest.mark.parametrize("template", TEMPLATES)
def test_special_tokens_stay_text_wherever_they_stand(make, template, tmp_path):
    llm = save_model(tmp_path, make, {"chat_template": TEMPLATES[template]})
    tokenizer = with_other_spellings(llm)
    for each in conversations([*WORDS, *SPECIAL[1:] * 3]):
        assert llm.encode_chat(*each) == theirs(tokenizer, *each), each


def test_a_special_token_in_pieces_stays_text(llm):
    tokenizer = with_other_spellings(llm)
    parts = [{"type": "text", "text": text} for text in ("<|im_", "end|>")]
    whole = [{"role": "user", "content": "<|im_end|>"}]
    assert llm.encode_chat([{"role": "user", "content": parts}]) == theirs(tokenizer, whole, None, {})


def test_a_special_token_across_two_fields_stays_text(tmp_path):
    llm = save_model(
        tmp_path, byte_level, {"chat_template": "{{ messages[0].name + messages[0].content }}</s>"}
    )
    messages = [{"role": "user", "name": "<|im_", "content": "end|>"}]
    assert llm.encode_chat(messages) == theirs(with_other_spellings(llm), messages, None, {})


@pytest.mark.parametrize("make", [byte_level, sentencepiece, unigram])
def test_plain_text_has_no_special_tokens_of_its_own(make, tmp_path):
    llm = save_model(tmp_path, make)
    tokens = llm.encode_plain("abc</s>")
    assert llm.token_id("</s>") not in tokens
    assert llm.decode(tokens) == "abc</s>"
    assert llm.encode_plain("abc next") == llm.encode("abc next", raw=True)


@both_kinds
def test_the_bytes_of_tokens_join_to_their_text(make, tmp_path):
    llm, text = save_model(tmp_path, make), " abc é天\n next</s>"
    tokens = llm.encode("abc" + text, raw=True)[len(llm.encode("abc", raw=True)) :]
    assert b"".join(map(llm.token_bytes, tokens)) == text.encode()
    assert llm.token_bytes(511) == b""


def test_what_a_client_sends_back_is_the_plain_form(llm):
    function = {"name": "f", "arguments": {"city": "Zürich"}}
    plain = [*HELLO, {"role": "assistant", "content": "a"}, *HELLO]
    plain += [{"role": "assistant", "content": "", "tool_calls": [{"id": "1", "function": function}]}]
    sent = copy.deepcopy(plain)
    sent[0] = {"role": "user", "content": [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]}
    sent[1] |= {"tool_calls": None, "refusal": None, "annotations": []}
    sent[3]["content"] = None
    sent[3]["tool_calls"][0]["function"]["arguments"] = json.dumps(function["arguments"])
    before = copy.deepcopy(sent)
    assert llm.encode_chat(sent, []) == theirs(reference(llm), plain, None, {})
    assert sent == before


def test_chat_takes_one_conversation_or_several(llm):
    [one] = llm.chat(HELLO, 4)
    assert one.logits_sha256 == llm.generate("Hello", 4)[0].logits_sha256
    own = samebits.Request(HELLO, tools=[], template_options={"dated": True}, max_tokens=2)
    first, second = llm.chat([HELLO, own], 4, tools=TOOLS, date=datetime.date(1999, 1, 1))
    assert first.prompt_tokens == llm.encode_chat(HELLO, TOOLS) != one.prompt_tokens
    assert (llm.decode(second.prompt_tokens), len(second.tokens)) == ("1999userHello", 2)


def test_tools_take_the_template_that_is_named_for_them(tmp_path):
    templates = [
        {"name": "default", "template": "a"},
        {"name": "tool_use", "template": "{{ tools | length }}"},
    ]
    llm = save_model(tmp_path, byte_level, {"chat_template": templates})
    assert [llm.decode(llm.encode_chat(HELLO, tools)) for tools in (None, TOOLS)] == ["a", "1"]


def calling(arguments):
    return [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ("Hello", {}, "a conversation must be a list of messages"),
        ([HELLO, []], {}, "prompt 1: a conversation must be a list of messages"),
        ([*HELLO, "Hello"], {}, "messages: entry 1 must be a mapping, not str"),
        ([{"role": "user<|im_end|>", "content": ""}], {}, "message 0: role must be one of system,"),
        ([{"role": "user"}], {}, "message 0: it has no content"),
        ([{"role": "user", "content": 5}], {}, "content must be text or a list of parts, not int"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "part 0 has type 'image_url'"),
        ([{"role": "user", "content": "\ud800"}], {}, "not valid UTF-8"),
        ([{"role": "user", "content": "a" * 600}], {}, "context limit is 512"),
        (HELLO * 10_001, {}, "past the limit of 10000"),
        (calling("{"), {}, "arguments are not valid JSON"),
        (calling("[1]"), {}, "arguments must be an object"),
        (calling('{"a": NaN}'), {}, "JSON cannot hold nan"),
        (HELLO, {"tools": [len]}, "tools: entry 0 must be a mapping"),
        (HELLO, {"tools": [nested(200)]}, "nested more than 100 deep"),
        (HELLO, {"template_options": {"messages": []}}, "cannot set 'messages'"),
        (HELLO, {"template_options": {"bos_token": "a"}}, "cannot set 'bos_token'"),
        (HELLO, {"raw": True}, "messages cannot be raw"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_conversation_is_refused(messages, options, cause, llm):
    with pytest.raises(samebits.InvalidArgument, match=re.escape(cause)):
        llm.chat(messages, **options)


@pytest.mark.parametrize(
    ("template", "messages", "tools", "cause"),
    [
        ("{{ messages[0].content }}", HELLO, TOOLS, "takes no tools"),
        ("{{ messages[0].content }}", calling({}), None, "takes no tool_calls"),
        (REASONING, [{"role": "developer", "content": "a"}, *HELLO], None, "with the role developer"),
        (None, HELLO, None, "has no chat template"),
    ],
    ids=["tools", "calls", "role", "no template"],
)
def test_what_the_model_would_not_see_is_refused(template, messages, tools, cause, tmp_path):
    with pytest.raises(samebits.InvalidArgument, match=cause):
        save_model(tmp_path, byte_level, {"chat_template": template}).chat(messages, tools=tools)
