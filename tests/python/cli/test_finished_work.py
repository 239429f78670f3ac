"""Whatever stops `samebits run`, the answers that had finished are kept."""

import json
import re
import signal
import subprocess
import time

import pytest

import samebits
from support.running import COMMAND, assert_refused, command_json, start
from support.small_checkpoints import small_dense

QUICK = 5


@pytest.fixture
def folder(saved):
    return saved(small_dense)


def write_prompts(path, last_tokens):
    lines = [{"prompt": "Hi", "id": index, "max_tokens": 3} for index in range(QUICK)]
    path.write_text("\n".join(map(json.dumps, [*lines, {"prompt": "Hi", "max_tokens": last_tokens}])))
    return path


@pytest.fixture
def endless(folder, tmp_path):
    return ["run", folder, "--prompts", write_prompts(tmp_path / "prompts", 30_000), "--ignore-eos"]


@pytest.fixture
def short(folder, tmp_path):
    return ["run", folder, "--prompts", write_prompts(tmp_path / "prompts", 1), "--temperature", 1]


def wait_for_lines(process, path):
    while not path.exists() or path.read_bytes().count(b"\n") < QUICK:
        assert process.poll() is None
        time.sleep(0.02)


def assert_confirmed(path, count):
    result = samebits.replay(path)
    assert (result.confirmed, len(result.texts)) == (True, count)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda each: each.name)
def test_a_signal(number, endless, tmp_path):
    with start(*endless, "--json", "--receipt", tmp_path / "receipt", "--out", tmp_path / "out") as process:
        wait_for_lines(process, tmp_path / "out")
        process.send_signal(number)
        result = json.loads(process.communicate(timeout=30)[0])
    assert (process.returncode, len(result["results"]), result["unfinished"]) == (128 + number, QUICK, 1)
    assert_confirmed(tmp_path / "receipt", QUICK)


def test_a_storm_of_signals(endless, tmp_path):
    with start(*endless, "--receipt", tmp_path / "receipt", "--out", tmp_path / "out") as process:
        wait_for_lines(process, tmp_path / "out")
        while process.poll() is None:
            process.send_signal(signal.SIGHUP)
            time.sleep(0.0002)
    assert_confirmed(tmp_path / "receipt", QUICK)


def test_a_closed_pipe(endless, tmp_path):
    with start(*endless, "--receipt", tmp_path / "receipt") as process:
        process.stdout.close()
        assert process.wait(30) == 141
    assert_confirmed(tmp_path / "receipt", QUICK)


@pytest.mark.parametrize("options", [[], ["--json"], ["--receipt", "receipt"]], ids=str)
def test_a_full_stdout(options, short, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with open("/dev/full", "w") as full:
        line = [*COMMAND, *map(str, short), *options]
        done = subprocess.run(line, stdout=full, stderr=subprocess.PIPE, text=True, cwd=tmp_path)
    assert (done.returncode, "No space left" in done.stderr) == (2, True)
    rescued = re.search("kept in (.*)", done.stderr)
    assert bool(rescued) != ("--receipt" in options)
    assert_confirmed(rescued[1] if rescued else tmp_path / "receipt", QUICK + 1)


def test_a_killed_run_leaves_each_answer_with_its_receipt(endless, tmp_path, capsys):
    with start(*endless, "--out", tmp_path / "out") as process:
        wait_for_lines(process, tmp_path / "out")
        assert_refused(capsys, [*endless, "--out", tmp_path / "out"], "another process")
        process.kill()
    lines = [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()]
    assert [(line["index"], line["id"], len(line["tokens"])) for line in lines] == [
        (i, i, 3) for i in range(QUICK)
    ]
    assert_confirmed(tmp_path / "out", QUICK)


@pytest.mark.parametrize("kept", [[3], [5, 0, 2], range(QUICK + 1)], ids=str)
def test_a_resumed_run_ends_as_an_unbroken_one_even_without_a_seed(kept, short, tmp_path):
    def run(name):
        result = command_json(
            *short, "--logprobs", "--out", tmp_path / name, "--receipt", tmp_path / "receipt"
        )
        answers = [
            [each[key] for key in ("index", "text", "logprobs", "settings")] for each in result["results"]
        ]
        return result["generated_tokens"], (
            answers,
            (tmp_path / name).read_bytes(),
            (tmp_path / "receipt").read_bytes(),
        )

    generated, unbroken = run("unbroken")
    assert len({settings["seed"] for *_, settings in unbroken[0]}) == QUICK + 1
    lines = unbroken[1].splitlines(keepends=True)
    (tmp_path / "broken").write_bytes(b"".join(lines[index] for index in kept) + lines[1][:50])
    generated_again, resumed = run("broken")
    assert resumed == unbroken
    assert generated_again == generated - sum(len(json.loads(lines[index])["tokens"]) for index in kept)


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--quant", "fp8"], "another model"), (["--top-k", 3], "other settings"), ([], "another prompt")],
)
def test_the_answers_of_another_run_are_left_alone(options, cause, short, tmp_path, capsys):
    command_json(*short, "--out", out := tmp_path / "out")
    before = out.read_bytes()
    if not options:
        short[3].write_text(short[3].read_text().replace("Hi", "Ho"))
    assert_refused(capsys, [*short, *options, "--out", out], cause)
    assert out.read_bytes() == before


def test_another_file_is_left_alone(short, tmp_path, capsys):
    (notes := tmp_path / "notes").write_text("Mine")
    assert_refused(capsys, [*short, "--out", notes], "was not written by run --out")
    assert_refused(
        capsys, [*short, "--out", tmp_path / "new", "--receipt", tmp_path / "new"], "would overwrite"
    )
    assert notes.read_text() == "Mine"
