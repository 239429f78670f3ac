import hashlib
import json
import os
import signal
import subprocess
import time

import numpy as np
import pytest
import safetensors.numpy

import samebits
from support.checkpoints import MODELS, Checkpoint, Stored, expected
from support.reference import relative_error
from support.running import COMMAND, assert_refused, command_json, start

LLAMA = MODELS / "llama"


def command(*arguments, **environment):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, env=os.environ | environment, timeout=120
    )


@pytest.fixture
def folder(tmp_path):
    checkpoint = Checkpoint("llama")
    checkpoint.config |= {"eos_token_id": None, "max_position_embeddings": 100_000}
    return checkpoint.save(tmp_path / "model")


def test_logits_writes_a_file_and_its_hash(tmp_path):
    out = tmp_path / "logits.safetensors"
    result = command("logits", LLAMA, "--tokens", LLAMA / "expected.safetensors", "--out", out, "--chunk", 7)
    logits = safetensors.numpy.load_file(out)["logits"]
    assert (result.returncode, logits.dtype) == (0, np.float32)
    assert relative_error(logits, expected("llama")[1]) < 0.03
    assert result.stdout.decode() == f"logits_sha256 {hashlib.sha256(logits.tobytes()).hexdigest()}\n"
    assert os.listdir(tmp_path) == [out.name]


@pytest.mark.parametrize(
    "content",
    [
        b"[5, 6, 7]",
        b'{"input_ids": [[5, 6, 7]], "attention_mask": [[1, 1, 1]]}',
        "[5,\r\n6,\r\n7]\r\n".encode("utf-8-sig"),
        "[5, 6, 7]".encode("utf-16"),
        safetensors.numpy.save({"input_ids": np.array([[5, 6, 7]], np.int64)}),
    ],
    ids=["list", "batch", "bom", "utf-16", "i64"],
)
def test_forms_of_a_tokens_file(content, tmp_path):
    (tmp_path / "tokens").write_bytes(content)
    result = command_json("logits", LLAMA, "--tokens", tmp_path / "tokens", "--out", tmp_path / "out")
    assert result["logits_sha256"] == samebits.LLM(LLAMA).logits([5, 6, 7]).logits_sha256
    assert result["shape"] == [3, 256]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        (b"[]", "no tokens"),
        (b"[1, 2.5]", "entry 1 is 2.5"),
        (b"[true]", "entry 0 is true"),
        (b"[[1], [2]]", "entry 0 is [1]"),
        (b'{"ids": [1]}', "input_ids"),
        (b"[1, 999]", "token 999 at position 1"),
        (safetensors.numpy.save({"input_ids": np.ones(2, np.float32)}), "not f32 [2]"),
        (safetensors.numpy.save({"ids": np.ones(2, np.int32)}), 'no tensor "input_ids"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tokens_file_leaves_the_output_alone(content, cause, tmp_path, capsys):
    tokens, out = tmp_path / "tokens", tmp_path / "out"
    tokens.write_bytes(content)
    out.write_text("earlier")
    assert_refused(capsys, ["logits", LLAMA, "--tokens", tokens, "--out", out], cause)
    assert (out.read_text(), sorted(tmp_path.iterdir())) == ("earlier", [out, tokens])


@pytest.mark.parametrize(
    ("out", "cause"), [(".", "not a regular"), ("no/out", "No such"), ("tokens", "overwrite")]
)
def test_a_bad_output_path(out, cause, tmp_path, capsys):
    (tmp_path / "tokens").write_text("[1]")
    assert_refused(capsys, ["logits", LLAMA, "--tokens", tmp_path / "tokens", "--out", tmp_path / out], cause)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "required: COMMAND"),
        (["run", LLAMA], "--prompt --prompts is required"),
        (["run", LLAMA, "--prompt", "a"], "no tokenizer.json"),
        (["run", LLAMA, "--prompt", "a", "--max-tokens", "0"], "at least 1"),
        (["run", LLAMA, "--prompt", "a", "--quant", "int4"], "int4"),
        (["run", LLAMA, "--prompt", "a", "--device", "tpu"], "tpu"),
        (["run", LLAMA, "--prompt", "a", "--device", "cuda:999"], "GPU"),
        (["run", LLAMA / "config.json", "--prompt", "a"], "is a file"),
        (["run", "./no\nsuch", "--prompt", "a"], "there is no folder"),
    ],
)
def test_bad_arguments(arguments, cause, capsys):
    assert_refused(capsys, arguments, cause)


@pytest.mark.parametrize(
    ("prompt", "cause"), [("", "no tokens"), ("a\udcff", "not valid UTF-8")], ids=["empty", "bytes"]
)
def test_bad_prompts(prompt, cause, folder, capsys):
    assert_refused(capsys, ["run", folder, "--prompt", prompt], cause)


def test_a_model_that_cannot_be_fetched(tmp_path):
    result = command("run", "no/model", "--prompt", "a", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path))
    assert (result.returncode, result.stdout, result.stderr.count(b"\n")) == (2, b"", 1)
    assert b"no/model is not a folder" in result.stderr


def test_run_prints_the_text_and_says_what_ran(folder):
    arguments = ["run", folder, "--prompt", "Hello", "--max-tokens", 12, "--quant", "fp8", "--device", "cpu"]
    report, result = json.loads(command(*arguments, "--json").stdout), command(*arguments, PYTHONUTF8="1")
    assert (len(report["tokens"]), report["device"], report["variants"]["fp8_gemm"]) == (12, "cpu", ["twin"])
    assert report["tokens_per_second"] > 0
    assert (result.returncode, result.stdout.decode()) == (0, report["text"].removesuffix("\n") + "\n")
    for fact in ("fp8 weights, on cpu", "tokens/s", report["logits_sha256"]):
        assert fact in result.stderr.decode()


def test_only_a_terminal_gets_control_characters_spelled_out(tmp_path):
    checkpoint = Checkpoint("qwen3")
    escape = checkpoint.tokenizer.encode("\x1b").ids[0]
    checkpoint.config["eos_token_id"] = None
    for name, row in (("model.norm", slice(None)), ("model.embed_tokens", slice(None)), ("lm_head", escape)):
        values = np.zeros(checkpoint.tensors[f"{name}.weight"].array.shape)
        values[row] = 100
        checkpoint.tensors[f"{name}.weight"] = Stored.of("BF16", values)
    line = [
        *COMMAND,
        "run",
        checkpoint.save(tmp_path),
        "--prompt",
        "a",
        "--max-tokens",
        "2",
        "--device",
        "cpu",
    ]
    assert subprocess.run(line, capture_output=True).stdout == b"\x1b\x1b\n"
    screen, terminal = os.openpty()
    subprocess.run(line, stdout=terminal, stderr=subprocess.DEVNULL, check=True)
    assert os.read(screen, 100) == b"\\x1b\\x1b\r\n"
    os.close(screen), os.close(terminal)


def assert_stops_cleanly(process):
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=30)[1] == b"samebits: interrupted\n"
    assert process.returncode == 130


def test_ctrl_c_stops_generation(folder):
    with start("run", folder, "--prompt", "Hello", "--max-tokens", 20_000) as process:
        process.stdout.read(1)
        assert_stops_cleanly(process)


def test_ctrl_c_leaves_no_file(folder, tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_text(json.dumps([1] * 20_000))
    with start("logits", folder, "--tokens", tokens, "--out", tmp_path / "out") as process:
        while process.poll() is None and not any(draft.stat().st_size for draft in tmp_path.glob(".out*")):
            time.sleep(0.02)
        assert_stops_cleanly(process)
    assert sorted(tmp_path.iterdir()) == [folder, tokens]


def test_a_killed_writer_blocks_nobody_but_a_live_one_does(folder, tmp_path, capsys):
    tokens, out = tmp_path / "tokens", tmp_path / "out"
    tokens.write_text(json.dumps([1] * 20_000))
    out.touch(0o600)
    with start("logits", folder, "--tokens", tokens, "--out", out) as process:
        while process.poll() is None and not any(draft.stat().st_size for draft in tmp_path.glob(".out*")):
            time.sleep(0.02)
        assert_refused(capsys, ["logits", folder, "--tokens", tokens, "--out", out], "another process")
        process.kill()
    tokens.write_text("[1]")
    command_json("logits", folder, "--tokens", tokens, "--out", out)
    assert sorted(tmp_path.iterdir()) == [folder, out, tokens]
    assert (safetensors.numpy.load_file(out)["logits"].shape, out.stat().st_mode & 0o777) == ((1, 256), 0o600)


def test_a_closed_pipe_ends_the_run_quietly(folder):
    with start("run", folder, "--prompt", "Hello", "--max-tokens", 20_000) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
