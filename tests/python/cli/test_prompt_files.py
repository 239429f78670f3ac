"""samebits run --prompts."""

import json
import signal
import subprocess

import pytest

import samebits
import samebits.cli
from samebits.cli.prompts import read_prompts
from support.checkpoints import Checkpoint
from support.running import COMMAND, assert_refused, command_json, start

TEXTS = ["[1] é\u2028天 ", '{x} "b"']
LINES = [json.dumps({"prompt": text}, ensure_ascii=False) for text in TEXTS]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    checkpoint = Checkpoint("llama")
    checkpoint.config |= {"eos_token_id": None, "max_position_embeddings": 30_000}
    return checkpoint.save(tmp_path_factory.mktemp("model"))


def saved(tmp_path, *lines):
    (path := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return path


@pytest.mark.parametrize("lines", [TEXTS, LINES], ids=["text", "json"])
@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r")]
)
def test_files_as_people_save_them(lines, encoding, end, tmp_path):
    (tmp_path / "prompts").write_bytes(end.join(["", lines[0], " ", lines[1], ""]).encode(encoding))
    entries = read_prompts(tmp_path / "prompts")
    assert [(entry.labels["line"], entry.request.prompt) for entry in entries] == [
        (2, TEXTS[0]),
        (4, TEXTS[1]),
    ]


@pytest.mark.parametrize("name", ["prompts.json", "prompts"])
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("value", "prompts"),
    [
        (TEXTS, TEXTS),
        ([{"prompt": text} for text in TEXTS], TEXTS),
        ([[1, 2], [3]], [[1, 2], [3]]),
        ([1, 2], [[1, 2]]),
    ],
)
def test_a_json_list(value, prompts, indent, name, tmp_path):
    (tmp_path / name).write_text("\n" + json.dumps(value, indent=indent))
    assert [entry.request.prompt for entry in read_prompts(tmp_path / name)] == prompts


@pytest.mark.parametrize(
    "content", ['[\n  "a",\n  "b",\n]', '["a",\n"b"', "[\n  'a'\n]", "[" * 100_000], ids=len
)
def test_a_broken_list_is_not_run_as_text(content, tmp_path):
    (tmp_path / "prompts").write_text(content)
    with pytest.raises(samebits.InvalidArgument, match="line 1: not valid JSON"):
        read_prompts(tmp_path / "prompts")


@pytest.mark.parametrize("line", ["[INST] Hi", '["b", "a"] Sort it.', "[1, 2] + [3]", '"Hi"', "{x}"])
def test_text_that_looks_like_json(line, tmp_path):
    lines = [line, "Why?"]
    (tmp_path / "prompts").write_text("\n".join(lines))
    assert [entry.request.prompt for entry in read_prompts(tmp_path / "prompts")] == lines


def test_bad_utf_16_is_refused_by_its_line(tmp_path):
    (tmp_path / "prompts").write_bytes("上\r\n不\r\n\udc00".encode("utf-16", "surrogatepass"))
    with pytest.raises(samebits.InvalidArgument, match="line 3: not UTF-16"):
        read_prompts(tmp_path / "prompts")


@pytest.mark.parametrize(
    ("key", "idle", "value"),
    [
        ("system", "", "Be brief."),
        ("stop_sequences", [], ["\n"]),
        ("best_of", 1, 4),
        ("conversation", None, [{"role": "user", "content": "a"}]),
        ("repeat_penalty", 1.0, 1.1),
        ("presencePenalty", 0, 1),
        ("top_a", 0.0, 0.05),
        ("tool_choice", None, "required"),
        ("response_format", None, {"type": "json_object"}),
        ("enable_thinking", None, False),
        ("ignore_eos", False, True),
        ("max_new_tokens", None, 5),
    ],
)
def test_a_key_that_would_change_the_answer(key, idle, value, tmp_path):
    lines = [{"prompt": "a", key: each, "model": "m", "answer": 1} for each in (idle, value)]
    assert len(read_prompts(saved(tmp_path, lines[0]))) == 1
    with pytest.raises(samebits.InvalidArgument, match=f'line 2: the key "{key}" .*is not supported'):
        read_prompts(saved(tmp_path, *lines))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "\xe9"}', "not UTF-8 text"),
        (b'{"text": "a"}', 'it must have one of prompt, prompt_tokens, input_ids, messages, but has "text"'),
        (b'{"prompt": 5}', "a prompt must be text"),
        (b'{"prompt": "a", "temprature": 1}', 'unknown key "temprature": did you mean "temperature"?'),
        (
            b'{"prompt": "a", "stop_token_ids": [1]}',
            'the key "stop_token_ids" is not supported: use "stop_tokens"',
        ),
        (b'{"prompt": "a", "top_p": "0.9"}', "top_p must be a number"),
        (b'{"prompt": "a", "seed": 1.5}', "seed must be a whole number"),
        (b'{"prompt": "a", "id": [1e999]}', "its id cannot be repeated as JSON"),
        (b'{"prompt": ""}', "the prompt has no tokens"),
        (b"[1, 256]", "the prompt: token 256 at position 1"),
        (
            b"[" + b"1," * 30_000 + b"1]",
            "the prompt has 30001 tokens, but the model's context limit is 30000",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_line(line, cause, folder, tmp_path, capsys):
    (tmp_path / "prompts").write_bytes(b'{"prompt": "a"}\r\n\r\n' + line + b'\r\n{"prompt": "b"}')
    assert_refused(capsys, ["run", folder, "--prompts", tmp_path / "prompts"], f"prompts, line 3: {cause}")


def test_lines_override_flags(folder, tmp_path, capsys):
    own = {"prompt_tokens": [5, 6], "temperature": 0, "max_tokens": 3.0, "id": "x", "answer": 42}
    flags = ["--max-tokens", 5, "--temperature", 0.8, "--top-k", 9, "--top-p", 0.9, "--seed", 4, "--logprobs"]
    report = command_json(
        "run", folder, "--prompts", saved(tmp_path, "Hi", own), *flags, "--draft", folder, "--draft-tokens", 4
    )
    llm = samebits.LLM(folder)
    wanted = llm.generate("Hi", 5, temperature=0.8, top_k=9, top_p=0.9, seed=4) + llm.generate([5, 6], 3)
    for got, result in zip(report["results"], wanted, strict=True):
        for key in ("tokens", "text", "logits_sha256", "logprobs", "sampled_logprobs"):
            assert got[key] == getattr(result, key)
    assert (report["results"][1]["id"], report["generated_tokens"], report["acceptance"]) == ("x", 8, 1)
    assert 'ignoring the keys "answer"' in capsys.readouterr().err


def test_stdout_is_in_order_whatever_the_engine_does(folder, tmp_path, capsys):
    prompts = saved(tmp_path, {"prompt": "ababab", "max_tokens": 9}, {"prompt": "b", "max_tokens": 2})
    assert samebits.cli.main(["run", str(folder), "--prompts", str(prompts), "--streams", "1"]) == 0
    line = [*COMMAND, "run", folder, "--prompts", "-", "--draft", "ngram"]
    piped = subprocess.run(line, input=prompts.read_bytes(), capture_output=True, check=True)
    assert piped.stdout.decode() == capsys.readouterr().out
    assert piped.stdout.startswith(b"== line 1: max_tokens, logits_sha256 ")
    assert b"drafted tokens accepted" in piped.stderr


def test_ctrl_c_keeps_finished_results_and_their_receipt(folder, tmp_path):
    prompts = saved(tmp_path, *({"prompt": "a", "max_tokens": count} for count in (3, 20_000, 2)))
    with start("run", folder, "--prompts", prompts, "--receipt", tmp_path / "receipt") as process:
        assert process.stdout.readline().startswith(b"== line 1")
        process.send_signal(signal.SIGINT)
        out, err = process.stdout.read(), process.stderr.read()
    assert (process.returncode, b"== line 2" in out, b"== line 3" in out) == (130, False, True)
    assert b"2 of 3 prompts" in err
    receipt = samebits.Receipt.load(tmp_path / "receipt")
    assert [len(record.tokens) for record in receipt.generations] == [3, 2]
    assert samebits.replay(receipt)
