import re
import subprocess
import sys

import pytest
import tokenizers

import samebits
from support.sample_tokenizers import byte_level, save_model, sentencepiece

TEMPLATE = {"chat_template": "<s>{{ messages[0].content.split('###')[-1] | trim }}</s>"}
LONG = 200_000


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("unit", ["abc next ", "a", " ", "🙂", "</s>"])
def test_a_text_far_past_the_context_is_not_counted_to_its_end(make, raw, unit, tmp_path):
    llm = save_model(tmp_path, make, TEMPLATE)
    with pytest.raises(
        samebits.InvalidArgument, match="over 1024 tokens, but the model's context limit is 512"
    ):
        llm._encode_prompt(f"a{unit * LONG}a", raw)


def with_a_long_token():
    tokenizer = byte_level()
    tokenizer.add_tokens(["ab" * 250])
    return tokenizer


def without_dashes():
    tokenizer = byte_level()
    tokenizer.normalizer = tokenizers.normalizers.Replace("-", "")
    return tokenizer


@pytest.mark.parametrize(
    ("make", "flags", "raw", "text"),
    [
        (byte_level, {}, False, "a" + " " * LONG),
        (byte_level, {}, False, "a" * LONG + "###b"),
        (byte_level, {"lstrip": True}, True, "a" + " " * LONG + "</s>"),
        (sentencepiece, {"rstrip": True}, True, "</s>" + "\n" * LONG + "a"),
        (with_a_long_token, {}, True, "ab" * 250 * 512),
        (without_dashes, {}, True, "a" + "-" * LONG),
    ],
    ids=["trimmed", "cut", "lstrip", "rstrip", "long tokens", "normalized"],
)
def test_a_long_text_that_fits(make, flags, raw, text, tmp_path):
    llm = save_model(tmp_path, make, TEMPLATE, **flags)
    assert 0 < len(llm._encode_prompt(text, raw)) <= 512


def test_encode_takes_a_whole_document(tmp_path):
    assert len(save_model(tmp_path, byte_level).encode("x" * LONG, raw=True)) == LONG


@pytest.mark.parametrize("line", [("", "abc next! ", ""), ("[", "1,", "1]")], ids=["text", "ids"])
def test_a_line_of_20_mb_is_refused_in_little_memory(line, tmp_path):
    start, unit, end = line
    save_model(tmp_path, byte_level, TEMPLATE)
    (tmp_path / "prompts").write_text(start + unit * (20_000_000 // len(unit)) + end)
    # The process reports its own peak: the one from wait4 starts at its parent's size.
    program = "import sys, samebits.cli as c; c.main(sys.argv[1:]); print(open('/proc/self/status').read())"
    arguments = ["run", tmp_path, "--prompts", tmp_path / "prompts", "--device", "cpu"]
    result = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert re.search(r"line 1: the prompt has .* tokens, but the model's context limit is 512", result.stderr)
    assert int(re.search(r"VmHWM:\s*(\d+) kB", result.stdout)[1]) < 400_000
