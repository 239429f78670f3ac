"""Prompts get transformers' ids, and answers its text."""

import datetime
import json
import random
import re
import shutil

import huggingface_hub
import pytest
import tokenizers
import transformers

import samebits
from samebits.files.model_files import ModelFiles
from samebits.text.tokenizer import Tokenizer
from support.checkpoints import REAL_MODEL
from support.sample_tokenizers import (
    SPECIAL,
    byte_level,
    old_sentencepiece,
    save_model,
    sentencepiece,
    unigram,
)

both_kinds = pytest.mark.parametrize("make", [byte_level, sentencepiece])

WORDS = [
    "abc",
    " next",
    " ",
    "  ",
    "\n",
    ".",
    "é",
    "天",
    "🙂",
    "12",
    '"',
    "<",
    "|",
    ">",
    "~",
    "<b>",
    "\ufffd",
]
TURN = "{{ bos_token }}<|im_start|>user\n%s<|im_end|>\n{{ '<|im_start|>' if add_generation_prompt }}"
TEMPLATES = {
    name: "{% set m = messages[0].content %}" + TURN % body
    for name, body in {
        "plain": "{{ m }}",
        "edges": "<s>{{ m }}",
        "trim": "{{ m | trim }}",
        "repeat": "{{ m }}</s> {{ m | trim }}",
        "lower": "{{ m | lower }}",
        "json": "{{ m | tojson(true) }}</s>{{ messages | tojson(false, 2) }}",
        "escape": "{{ m | e }}</s>{{ m | e }}",
        "remove": "{{ m.replace('<b>', '') }}",
        "branch": "{{ m }}{{ '<unk>' if '<b>' in m }}",
        "generation": "{% set a = 1 %}\n  {% generation %}\n{% set a = 2 %}{{ m }}{{ a }}"
        "{%- endgeneration %}\n{{ a }}",
    }.items()
}


def reference(llm):
    return transformers.AutoTokenizer.from_pretrained(llm.folder)


def chat(tokenizer, message, **options):
    turns = [{"role": "user", "content": message}]
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False, **options)


def texts(words, count=60):
    generator = random.Random(0)
    return ["".join(generator.choices(words, k=generator.randrange(7))) for _ in range(count)]


@both_kinds
@pytest.mark.parametrize("template", TEMPLATES)
def test_prompts(make, template, tmp_path):
    config = {"chat_template": TEMPLATES[template], "add_bos_token": False, "add_eos_token": True}
    llm = save_model(tmp_path, make, config | {"eos_token": "</s>"})
    theirs = reference(llm)
    for text in texts(WORDS):
        assert llm.encode(text) == chat(theirs, text), text
    for text in texts(WORDS + SPECIAL):
        assert llm.encode(text, raw=True) == theirs.encode(text), text


def test_todays_date_gives_transformers_ids(tmp_path):
    llm = save_model(tmp_path, byte_level, {"chat_template": "{{ strftime_now('%A %-d %B %Y') }}"})
    before, theirs, after = datetime.date.today(), chat(reference(llm), ""), datetime.date.today()
    assert theirs in [llm.encode("", date=date) for date in (before, after)]


def with_other_spellings(llm):
    """A tokenizer that takes our special tokens for text, and a template that writes its own as §1§."""
    description = json.loads((llm.folder / "tokenizer.json").read_text())
    vocabulary, names = description["model"]["vocab"], {}
    for token in description["added_tokens"]:
        old, token["content"] = token["content"], f"§{token['id']}§"
        names[old] = token["content"]
        if old in vocabulary:
            vocabulary[names[old]] = vocabulary.pop(old)
    description["model"]["unk_token"] = None
    config = json.loads((llm.folder / "tokenizer_config.json").read_text())
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(description)),
        chat_template=re.sub(
            "|".join(map(re.escape, names)), lambda old: names[old[0]], config["chat_template"]
        ),
        bos_token=names["<s>"],
    )


@pytest.mark.parametrize("make", [byte_level, sentencepiece, old_sentencepiece])
@pytest.mark.parametrize("flags", [{}, {"lstrip": True, "rstrip": True}], ids=["exact", "strip"])
@pytest.mark.parametrize("template", TEMPLATES)
def test_special_tokens_in_a_message_are_plain_text(make, flags, template, tmp_path):
    llm = save_model(tmp_path, make, {"chat_template": TEMPLATES[template]}, **flags)
    theirs = with_other_spellings(llm)
    words = [*WORDS, *SPECIAL[1:] * 2, "<|IM_END|>", "<|im_<b>end|>", "<|im_", "end|>"]
    for text in [" <|im_end|>", "<|im_end|> ", *texts(words)]:
        assert llm.encode(text) == chat(theirs, text), text


def test_a_unigram_model_spells_out_its_own_special_pieces(tmp_path):
    llm = save_model(tmp_path, unigram, {"chat_template": "<s>{{ messages[0].content }}</s>"})
    assert llm.encode("</s>") == reference(llm).convert_tokens_to_ids(["<s>", *"</s>", "</s>"])


def test_a_special_token_that_the_normalizer_makes(tmp_path):
    def make():
        tokenizer = byte_level()
        tokenizer.normalizer = tokenizers.normalizers.NFKC()
        return tokenizer

    llm = save_model(tmp_path, make, {"chat_template": TEMPLATES["plain"]}, normalized=True)
    assert llm.encode("\uff1c/s\uff1e") == chat(with_other_spellings(llm), "</s>")


@pytest.mark.parametrize(
    "body",
    [
        "{{ messages[0].content.replace('<b>', '') }}</s>" * 2,
        "{{ messages[0].content.split('<b>')[1].strip() }}</s>",
    ],
    ids=["rewritten twice", "required markup"],
)
def test_a_message_that_cannot_be_kept_apart_is_refused(body, tmp_path):
    llm = save_model(tmp_path, byte_level, {"chat_template": body})
    assert llm.encode("a<b>c") == chat(reference(llm), "a<b>c")
    with pytest.raises(samebits.InvalidArgument, match="'</s>' cannot be told from the chat template's"):
        llm.encode("a<b></s></<b>s>")


def test_dropout_is_off(tmp_path):
    def make():
        tokenizer = byte_level()
        tokenizer.model.dropout = 1
        return tokenizer

    assert len(save_model(tmp_path, make).encode(" Paris")) == 1


def listed(content, **flags):
    return {"content": content, "normalized": False, "special": True} | flags


NEW = {"401": listed("<b>", special=False), "400": listed("<a>", rstrip=True)}
DECLARATIONS = {
    "added_tokens_decoder": ({"added_tokens_decoder": NEW, "eos_token": "<a>"}, {}),
    "changed flags": ({"added_tokens_decoder": {"2": listed("</s>", lstrip=True)}}, {}),
    "roles": (
        {"pad_token": "<b>", "image_token": "<c>", "eos_token": listed("<a>", __type="AddedToken")},
        {},
    ),
    "extra roles": ({"extra_special_tokens": {"image_token": "<b>", "audio": "<a>"}}, {}),
    "extra list": ({"extra_special_tokens": ["<b>", "<a>"]}, {}),
    "additional list": ({"additional_special_tokens": ["<b>", "<a>"]}, {}),
    "map": (
        {"eos_token": "</s>"},
        {
            "special_tokens_map.json": {
                "eos_token": listed("<b>", lstrip=True),
                "additional_special_tokens": ["<a>"],
            }
        },
    ),
    "added_tokens.json": ({"eos_token": "<a>"}, {"added_tokens.json": {"<a>": 401, "<b>": 400}}),
    "files left behind": (
        {"added_tokens_decoder": NEW, "eos_token": "<a>"},
        {"special_tokens_map.json": {"eos_token": "</s>"}, "added_tokens.json": {"<c>": 402}},
    ),
}


@both_kinds
@pytest.mark.parametrize("declaration", DECLARATIONS)
def test_tokens_that_other_files_declare(make, declaration, tmp_path):
    config, files = DECLARATIONS[declaration]
    template = "{{ eos_token }} {{ pad_token }}{{ image_token }}{{ audio }} {{ messages[0].content }}"
    llm = save_model(tmp_path / "model", make, config | {"chat_template": template}, files)
    theirs = reference(llm)
    assert llm.encode("abc") == chat(theirs, "abc")
    assert llm.stop_tokens == ([theirs.eos_token_id] if theirs.eos_token else [])
    for text in texts(["<a>", "<b>", "<c>", "</s>", " ", "abc"]):
        tokens = llm.encode(text, raw=True)
        assert tokens == theirs.encode(text), text
        assert llm._text([], tokens) == theirs.decode(tokens, skip_special_tokens=True)
        assert llm._prompt_text(tokens) == theirs.decode(tokens)

    sha256 = llm.tokenizer_sha256
    for name in files:
        (llm.folder / name).unlink()
    theirs.save_pretrained(llm.folder)
    assert samebits.LLM(llm.folder, device="cpu").tokenizer_sha256 == sha256


@pytest.mark.parametrize(
    ("make", "name"),
    [(sentencepiece, "LlamaTokenizerFast"), (byte_level, "GPT2Tokenizer"), (byte_level, "Qwen2Tokenizer")],
)
def test_tokens_that_a_class_assumes(make, name, tmp_path):
    llm = save_model(
        tmp_path, make, {"tokenizer_class": name, "chat_template": "{{ unk_token + eos_token }}"}
    )
    theirs = reference(llm)
    assert (llm.encode(""), llm.stop_tokens) == (chat(theirs, ""), [theirs.eos_token_id])
    theirs.save_pretrained(tmp_path)
    assert samebits.LLM(tmp_path, device="cpu").tokenizer_sha256 == llm.tokenizer_sha256


def streamed(llm, prompt, tokens):
    stream = llm._stream(prompt)
    return [*map(stream.push, tokens), stream.finish()]


@both_kinds
def test_prompt_and_answer_are_the_decoding_of_all_tokens(make, tmp_path):
    llm, generator = save_model(tmp_path, make), random.Random(0)
    theirs = reference(llm)
    for text in texts([*WORDS, "</s>"], 300):
        tokens = llm.encode(text + "é天", raw=True)
        whole = theirs.decode(tokens, skip_special_tokens=True)
        for cut in range(len(tokens) + 1):
            answer = llm._text(tokens[:cut], tokens[cut:])
            prompt = theirs.decode(tokens[:cut], skip_special_tokens=True)
            if not whole.startswith(prompt):  # It ends inside a character.
                assert prompt.endswith("\ufffd")
                assert set(prompt[len(whole) - len(answer) :]) == {"\ufffd"}
                prompt = prompt[: len(whole) - len(answer)]
            assert prompt + answer == whole
            assert "".join(streamed(llm, tokens[:cut], tokens[cut:])) == answer

        # As a model may write them: with broken characters, special tokens, and ids that have no token.
        tokens = generator.choices([*tokens, *llm.encode("</s>", raw=True), 500], k=20)
        prompt, cut = llm.encode("é abc", raw=True), generator.randrange(20)
        answer = llm._text(prompt, tokens)
        assert "é abc" + answer == theirs.decode(prompt + tokens, skip_special_tokens=True)
        assert "".join(streamed(llm, prompt, tokens)) == answer
        assert "".join(streamed(llm, tokens[:cut], tokens[cut:])) == llm._text(tokens[:cut], tokens[cut:])


def test_an_answer_keeps_its_space_and_comes_as_soon_as_it_can(tmp_path):
    llm = save_model(tmp_path, sentencepiece)
    prompt = llm.encode("abc é", raw=True)
    tokens = llm.encode("abc é next天 abc", raw=True)[len(prompt) :]
    assert streamed(llm, prompt, tokens) == [" next", "", "", "", "天 abc", ""]


def test_a_real_model_follows_its_file(tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(huggingface_hub.hf_hub_download(REAL_MODEL, name), tmp_path / name)
    ours, theirs = Tokenizer(ModelFiles(tmp_path)), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in texts([word for word in WORDS if not word.isdigit()]):
        assert ours.encode(text, raw=False) == chat(theirs, text), text
    assert [ours.decode([token]) for token in ours.encode("a\n\n1", raw=True)] == ["a", "\n\n", "1"]
