"""Ranks start, agree, fail and end cleanly."""

import ctypes
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import samebits
from samebits import _native
from support import moe_checkpoints
from support.checkpoints import MODELS, Checkpoint, Stored
from support.conversations import ChatCheckpoint
from support.running import COMMAND, assert_refused, command_json, start
from support.servers import COMPLETIONS, started, wait_until

MODEL = MODELS / "qwen3"
LOGITS = ["logits", MODEL, "--tokens", MODEL / "expected.safetensors", "--device", "cpu"]


def followers(size, parent=None):
    """The process of each of its ranks."""
    found = {}
    for children in Path(f"/proc/{parent or os.getpid()}/task").glob("*/children"):
        with suppress(OSError):
            for pid in children.read_text().split():
                words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
                if words[3:4] == ["samebits.engine.ranks"] and words[5] == str(size):
                    found[int(words[4])] = int(pid)
    return found


def have_ended(pids):
    def runs(pid):
        with suppress(OSError):
            return ") Z " not in Path(f"/proc/{pid}/stat").read_text()

    return not any(map(runs, pids))


def answer(llm):
    return llm.generate([[1, 2, 3]], 5, stop_tokens=[])[0].logits_sha256


@pytest.fixture(scope="module")
def expected():
    return answer(samebits.LLM(MODEL, device="cpu"))


def stop_main_thread(pid):
    """Its other threads go on, and with them its pulse."""
    seize, interrupt = 0x4206, 0x4207
    libc = ctypes.CDLL(None)
    if libc.ptrace(seize, pid, None, None) != 0 or libc.ptrace(interrupt, pid, None, None) != 0:
        pytest.skip("ptrace is not allowed here")
    os.waitpid(pid, 0)


@pytest.mark.parametrize(
    ("lose", "cause"),
    [
        (lambda pid: os.kill(pid, signal.SIGKILL), "rank 3 has died"),
        (lambda pid: os.kill(pid, signal.SIGSTOP), "rank 3 has not answered for 20 s"),
        (stop_main_thread, "rank 3 hangs in a step"),
    ],
    ids=["killed", "stopped", "hung"],
)
def test_a_lost_rank_is_named_and_finished_answers_are_kept(lose, cause, expected, device, monkeypatch):
    monkeypatch.setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1")
    monkeypatch.setenv("NCCL_MAX_CTAS", "2")
    llm = samebits.LLM(MODEL, device=device, ranks=5)
    pids = followers(5)
    requests = [samebits.Request([1, 2, 3], max_tokens=count) for count in (5, 400)]
    began = []

    def on_result(*_):
        began.append(time.monotonic())
        lose(pids[3])

    with pytest.raises(samebits.DeviceError, match=cause) as failure:
        llm.generate(requests, stop_tokens=[], on_result=on_result)
    assert time.monotonic() - began[0] < 30
    assert [each and each.logits_sha256 for each in failure.value.results] == [expected, None]
    with pytest.raises(samebits.DeviceError, match=cause):
        answer(llm)
    wait_until(lambda: have_ended(pids.values()), 10)
    assert answer(samebits.LLM(MODEL, device="cpu", ranks=5)) == expected


def test_models_share_their_processes_which_end_with_the_last(expected):
    models = [samebits.LLM(MODEL, device="cpu", ranks=6) for _ in range(2)]
    pids = followers(6)
    assert sorted(pids) == [1, 2, 3, 4, 5]
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(answer, models * 4)) == {expected}
    models.pop().release_cache()
    models[0].release_cache()
    assert answer(models[0]) == expected
    assert followers(6) == pids
    models.clear()
    gc.collect()
    wait_until(lambda: have_ended(pids.values()), 10)


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT])
def test_no_process_outlives_a_command(sent, saved):
    folder = saved(moe_checkpoints.qwen3_moe)
    work = "--raw", "--prompt", "a", "--n", 128, "--temperature", 1, "--max-tokens", 500, "--streams", 2
    with start("run", folder, *work, "--ranks", 3) as run:
        wait_until(lambda: len(followers(3, run.pid)) == 2)
        pids = followers(3, run.pid)
        time.sleep(1)
        run.send_signal(sent)
        assert b"Traceback" not in run.communicate()[1]
    assert run.returncode in (-sent, 128 + sent)
    wait_until(lambda: have_ended(pids.values()), 10)


def test_the_ranks_go_on_after_a_callback_has_raised(expected):
    def interrupt(*_):
        raise KeyboardInterrupt

    llm = samebits.LLM(MODEL, device="cpu", ranks=2)
    with pytest.raises(samebits.Interrupted):
        llm.generate([[4, 5], [6]], 3, stop_tokens=[], on_result=interrupt)
    with pytest.raises(KeyboardInterrupt):
        llm.logits(list(range(40)), interrupt, chunk=8)
    assert answer(llm) == expected


def test_refusals_leave_the_ranks_running(expected, tmp_path):
    llm = samebits.LLM(MODEL, device="cpu", ranks=2)
    damaged = Checkpoint("qwen3").change("model.", {"norm.weight": None}).save(tmp_path / "damaged")
    for call, cause in [
        (
            lambda: samebits.LLM(damaged, device="cpu", ranks=2),
            "^the checkpoint has no tensor model.norm.weight",
        ),
        (
            lambda: samebits.LLM(MODEL, device="cpu", ranks=2, streams=513),
            "max_streams must be from 1 to 512",
        ),
        (
            lambda: samebits.LLM(MODEL, device="cpu", draft=llm),
            "draft model has 2 ranks, but the model has 1",
        ),
        (lambda: llm.update_weights(MODEL), "on several ranks cannot be updated in place"),
        (lambda: samebits.LLM(MODEL, ranks=65), "ranks must be"),
    ]:
        with pytest.raises(samebits.InvalidArgument, match=cause):
            call()
    assert answer(llm) == expected


def test_experts_are_checked_against_those_of_other_ranks(tmp_path):
    """Or ranks would write a receipt that one process refuses to replay."""
    checkpoint = moe_checkpoints.as_exl3(moe_checkpoints.qwen3_moe())
    markers = [name for name in checkpoint.tensors if name.endswith(".mul1") and ".experts.5." in name]
    checkpoint.change("", dict.fromkeys(markers))
    with pytest.raises(samebits.InvalidArgument, match=r"experts.5.gate_proj has another codebook"):
        samebits.LLM(checkpoint.save(tmp_path), device="cpu", ranks=7)


def test_a_forked_process_is_refused_and_does_no_harm(expected):
    script = f"""if True:
        import os, samebits
        llm = samebits.LLM({str(MODEL)!r}, device="cpu", ranks=2)
        if os.fork() == 0:
            llm.generate([[1]], 1)
        os.wait()
        print(llm.generate([[1, 2, 3]], 5, stop_tokens=[])[0].logits_sha256)"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60, check=True
    )
    assert done.stdout.split() == [expected]
    assert "a forked process cannot use its parent's ranks" in done.stderr


def test_ranks_of_different_builds_all_refuse():
    ends = zip(socket.socketpair(), socket.socketpair(), strict=True)
    links = [(data.detach(), pulse.detach()) for data, pulse in ends]
    with ThreadPoolExecutor(2) as threads:
        joins = [
            threads.submit(_native.Ranks, rank, 2, [links[rank]], -1, True, f"0.{rank}", "")
            for rank in (0, 1)
        ]
    for join in joins:
        with pytest.raises(
            samebits.InvalidArgument, match=r"rank 0 has samebits 0\.0 .* rank 1 has samebits 0\.1"
        ):
            join.result()


@pytest.fixture
def launch():
    """Starts a rank of two as torchrun would on a machine of its own. Those that are left are killed."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port - 1),
    }
    processes = []

    def launch(rank, arguments, key="secret", **options):
        env = os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": "0", "SAMEBITS_RANKS_KEY": key}
        line = [*COMMAND, *map(str, arguments), "--ranks", "2", "--json"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        processes.append(subprocess.Popen(line, env=env, text=True, **pipes, **options))
        return processes[-1]

    yield launch
    for process in processes:
        process.kill()
        process.communicate()


def test_launched_ranks_have_the_same_bits_and_admit_no_stranger(launch, tmp_path):
    arguments = [*LOGITS, "--out", tmp_path / "logits.safetensors"]
    first = launch(0, arguments)
    assert "rank 0 has another SAMEBITS_RANKS_KEY" in launch(1, arguments, key="guess").communicate()[1]
    second = launch(1, arguments)
    result = json.loads(first.communicate(timeout=60)[0])
    assert (second.communicate(timeout=60), second.returncode) == (("", ""), 0)
    assert result["logits_sha256"] == command_json(*arguments)["logits_sha256"]


@pytest.mark.parametrize(
    ("norm", "cause"),
    [
        (Stored.of("BF16", np.ones(256)), "the ranks' weights must be the same"),
        (None, "rank 1: the checkpoint has no tensor model.norm.weight"),
    ],
)
def test_launched_ranks_with_other_files_refuse(norm, cause, launch, tmp_path):
    """Each finds the weights of its own working folder under the same name."""
    folder = Checkpoint("qwen3").save(tmp_path / "model")
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors").symlink_to("/proc/self/cwd/model.safetensors")
    other = Checkpoint("qwen3").change("model.", {"norm.weight": norm}).save(tmp_path / "other")
    arguments = ["run", folder, "--raw", "--prompt", "a", "--device", "cpu"]
    first, _ = launch(0, arguments, cwd=MODEL), launch(1, arguments, cwd=other)
    assert cause in first.communicate(timeout=60)[1]


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"WORLD_SIZE": "3"}, "ranks is 2, but the launcher's WORLD_SIZE is 3"),
        ({"WORLD_SIZE": "2"}, "need SAMEBITS_RANKS_KEY"),
        ({"WORLD_SIZE": "2", "RANK": "2"}, "RANK must be a whole number below 2"),
    ],
)
def test_a_launcher_that_does_not_fit_is_refused(variables, cause, monkeypatch, capsys):
    for name, value in ({"RANK": "0"} | variables).items():
        monkeypatch.setenv(name, value)
    assert_refused(capsys, ["run", MODEL, "--prompt", "a", "--ranks", 2, "--device", "cpu"], cause)


def test_a_server_gives_one_ranks_answer_and_exits_with_a_lost_ranks_name(saved):
    folder, body = saved(ChatCheckpoint), {"prompt": [1, 2, 3], "max_tokens": 8, "temperature": 0}
    with started(folder, "--ranks", "3") as client:
        text = client.ask(COMPLETIONS, body)[1]["choices"][0]["text"]
        pids = followers(3, client.process.pid)
        os.kill(pids[2], signal.SIGKILL)
        status, failure = client.ask(COMPLETIONS, body)
        assert client.process.communicate(timeout=30)[1].endswith("rank 2 has died\n")
    assert (status, "rank 2 has died" in failure["error"]["message"]) == (503, True)
    assert text == samebits.LLM(folder).generate(body["prompt"], 8)[0].text
    wait_until(lambda: have_ended(pids.values()), 10)
