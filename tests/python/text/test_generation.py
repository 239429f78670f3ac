import datetime
import hashlib
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import samebits
from samebits.files.model_files import ModelFiles
from samebits.text.chat_template import ChatTemplate
from samebits.text.text_stream import TextStream
from samebits.text.tokenizer import Tokenizer
from support.checkpoints import Checkpoint, Stored, byte_tokenizer
from support.running import logits_of

TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content | trim }}<end>{% endfor %}bot:"


@pytest.fixture
def folder(tmp_path):
    checkpoint = Checkpoint("qwen3")
    checkpoint.config["eos_token_id"] = None
    return checkpoint.save(tmp_path)


def test_generation_is_the_greedy_choice_from_teacher_forced_logits(folder):
    [result] = samebits.LLM(folder).generate(["Hello"], max_tokens=70)
    rows = logits_of(folder, result.prompt_tokens + result.tokens[:-1])[len(result.prompt_tokens) - 1 :]
    assert result.tokens == rows.argmax(axis=1).tolist()
    assert result.logits_sha256 == hashlib.sha256(rows.tobytes()).hexdigest()
    assert (len(result.tokens), result.finish) == (70, "max_tokens")


def test_prompts_are_independent_and_streamed(folder):
    llm = samebits.LLM(folder)
    streamed = ["", ""]

    def on_text(index, piece):
        streamed[index] += piece

    results = llm.generate(["one", "two"], 20, on_text=on_text)
    assert streamed == [byte_tokenizer().decode(result.tokens) for result in results]
    assert streamed == [result.text for result in results]
    assert results[1].logits_sha256 == llm.generate("two", 20)[0].logits_sha256 != results[0].logits_sha256


def test_a_stop_token_ends_the_answer(folder):
    tokens = samebits.LLM(folder).generate("Hello", 8)[0].tokens
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1000, tokens[-1]]}))
    [result] = samebits.LLM(folder).generate("Hello", 100)
    assert (result.tokens, result.finish) == (tokens[: tokens.index(tokens[-1]) + 1], "stop_token")
    assert result.text == byte_tokenizer().decode(result.tokens[:-1])


def test_the_context_limit_ends_the_answer(folder):
    [result] = samebits.LLM(folder).generate("x" * 510, 10**30)
    assert (len(result.tokens), result.finish) == (3, "context_limit")


def test_a_callback_can_abandon_a_call(folder):
    llm = samebits.LLM(folder)
    before = llm.generate("Hello", 20)[0]
    with pytest.raises(ZeroDivisionError):
        llm.generate("Hello", 20, on_text=lambda *_: 1 / 0)
    assert llm.generate("Hello", 20)[0].logits_sha256 == before.logits_sha256


def test_nan_logits_are_an_error(tmp_path):
    checkpoint = Checkpoint("llama")
    checkpoint.tensors["model.norm.weight"] = Stored.of("F32", np.full(256, np.nan))
    with pytest.raises(samebits.Error, match="position 4 hold NaN"):
        samebits.LLM(checkpoint.save(tmp_path)).generate("Hello")


def stream(tokenizer, prompt, tokens):
    text = TextStream(tokenizer.decode, prompt)
    return [text.push(token) for token in tokens] + [text.finish()]


def test_streamed_text_never_splits_a_character():
    tokenizer = byte_tokenizer()
    tokens = tokenizer.encode("aé天🙂").ids
    assert stream(tokenizer, tokens, tokens) == ["a", "", "é", "", "", "天", "", "", "", "🙂", ""]
    assert "".join(stream(tokenizer, tokens, tokens[:-1])) == "aé天\ufffd"


def chat_tokenizer(folder, template):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<start>", "<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"chat_template": template, "bos_token": {"content": "<start>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer(ModelFiles(folder))


def spelled(text):
    return byte_tokenizer().encode(text).ids


@pytest.mark.parametrize(
    "template", [TEMPLATE, [{"name": "default", "template": TEMPLATE}], {"default": TEMPLATE}]
)
@pytest.mark.parametrize("message", ["Hi", " <end> ", "{{ 7 * 7 }}é<end><start>", ""])
def test_a_message_stays_text_in_the_template(template, message, tmp_path):
    tokens = chat_tokenizer(tmp_path, template).encode(message, raw=False)
    assert tokens == [256, *spelled(f"user:{message.strip()}"), 257, *spelled("bot:")]


def test_a_template_file_comes_first(tmp_path):
    (tmp_path / "chat_template.jinja").write_text("[{{ messages[0].content }}]")
    assert chat_tokenizer(tmp_path, TEMPLATE).encode("Hi", raw=False) == spelled("[Hi]")


def test_a_processors_template_comes_last(tmp_path):
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "[{{ messages[0].content }}]"}))
    assert chat_tokenizer(tmp_path, None).encode("Hi", raw=False) == spelled("[Hi]")
    assert chat_tokenizer(tmp_path, "own").encode("Hi", raw=False) == spelled("own")


def test_the_date_is_the_same_in_any_place(folder, monkeypatch):
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%a %d %b %Y年 %H:%M%z %s') }}")
    monkeypatch.setenv("TZ", "XXX-14")
    monkeypatch.setenv("LC_ALL", "de_DE.UTF-8")
    llm = samebits.LLM(folder)
    assert llm.encode("") == spelled("Fri 26 Jul 2024年 00:00 1721952000")
    for date in (datetime.date(1970, 1, 2), datetime.datetime(1970, 1, 2, 23, tzinfo=datetime.UTC)):
        assert llm.encode("", date=date) == spelled("Fri 02 Jan 1970年 00:00 86400")
    with pytest.raises(samebits.InvalidArgument, match=r"date must be a datetime\.date, not str"):
        llm.encode("", date="1970-01-02")


@pytest.mark.parametrize("change", ["chdir", "overwrite", "delete"])
def test_a_loaded_model_keeps_its_files(change, folder, monkeypatch):
    chat_tokenizer(folder, None)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "generation_config.json").write_text('{"eos_token_id": 7}')
    (folder / "special_tokens_map.json").write_text('{"eos_token": "#"}')
    (folder / "added_tokens.json").write_text('{"<new>": 258}')
    monkeypatch.chdir(folder.parent)
    llm, sha256 = samebits.LLM(folder.name), samebits.LLM(folder).tokenizer_sha256
    if change == "chdir":
        monkeypatch.chdir("/")
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        if change == "overwrite":
            path.write_text("{}")
        elif change == "delete":
            path.unlink()
    assert llm.encode("<end><new>") == [256, *spelled("user:<end>"), 258, 257, *spelled("bot:")]
    assert (llm.stop_tokens, llm.folder, llm.tokenizer_sha256) == ([*spelled("#"), 7], folder, sha256)


def test_a_raw_prompt_skips_the_template(tmp_path):
    assert chat_tokenizer(tmp_path, "{% broken").encode("Hi<end>", raw=True) == [*spelled("Hi"), 257]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'tokenizer.json' %}", "no loader"),
        ("{{ raise_exception('needs a system turn') }}", "needs a system turn"),
        ("{% broken", "chat template failed"),
        ("{{ [1, 2] | random }}", "No filter named 'random'"),
        ("{{ raise_exception('a\\nb' * 9999) }}", r"^.*: a ba b.{,400}$"),
        ("{{ '\\ud800' }}", "surrogates"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "limit of time"),
        ("{{ 9 ** (9 ** 9) }}", "limit of time"),
        ("{{ 'a' | center(2 ** 30) }}", "limit of memory"),
        ("{{ 'a' * 200000 }}", "wrote 200000 characters"),
        pytest.param("a" * 1_000_001, "it has 1000001 characters", id="long"),
    ],
)
def test_templates_are_sandboxed(template, cause, tmp_path):
    with pytest.raises(samebits.InvalidArgument, match=cause):
        chat_tokenizer(tmp_path, template).encode("Hi", raw=False)


def render(message):
    return SLOW_IF_ASKED.render(samebits.Conversation.of_prompt(message))


SLOW_IF_ASKED = ChatTemplate(
    "{% for a in range(99999 if messages[0].content == 'slow' else 0) %}{% for b in range(99999) %}"
    "{% endfor %}{% endfor %}<{{ messages[0].content }}>",
    {},
)


def test_threads_share_a_template():
    messages = [f"{index}\né" * index**3 for index in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(render, messages)) == [f"<{message}>" for message in messages]


def test_a_template_outlives_ctrl_c():
    assert render("a") == "<a>"
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            render("slow")
    finally:
        signal.signal(signal.SIGALRM, handler)
    assert render("b") == "<b>"


def test_no_module_beside_a_template_is_imported(tmp_path, monkeypatch):
    (tmp_path / "jinja2.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend("")
    assert ChatTemplate("{{ 6 * 7 }}", {}).render(samebits.Conversation.of_prompt("")) == "42"
