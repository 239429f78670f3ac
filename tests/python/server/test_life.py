"""Queues, disconnects, slow readers, failures and signals."""

import json
import signal
import socket
import sys
import threading
import time

import numpy as np
import openai
import pytest

from samebits.engine.streams import Streams
from samebits.server.plan import Plan
from support.chat_models import save_chat_model
from support.checkpoints import Stored
from support.servers import CHAT, COMPLETIONS, answer_of, served, started, user, wait_until
from support.small_checkpoints import small_dense

LONG = {"prompt": "Hi", "max_tokens": 2000, "ignore_eos": True, "seed": 1}
# Some megabytes, which is more than sockets hold.
HUGE = LONG | {"max_tokens": 400, "n": 32, "logprobs": 20, "stream": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"))


class Gate:
    """A step begins only when the test lets it."""

    def __init__(self, monkeypatch):
        self.steps = 0
        self._permits, step = threading.Semaphore(0), Streams.step

        def gated(streams):
            self.steps += 1
            self._permits.acquire(timeout=60)
            return step(streams)

        monkeypatch.setattr(Streams, "step", gated)

    def open(self):
        self._permits.release(10**5)


def wait_for(client, metric, value):
    wait_until(lambda: client.metrics().get(metric) == value)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_its_request_within_a_step(stream, folder, monkeypatch):
    gate = Gate(monkeypatch)
    with served(folder) as client:
        connection = client.send(COMPLETIONS, LONG | {"n": 2, "stream": stream})
        wait_until(lambda: gate.steps == 1)
        connection.close()
        wait_for(client, "requests_total 499", 1)
        gate.open()
        wait_for(client, "generated_tokens_total", 2)
        client.complete("Hi", max_tokens=1)
        metrics = client.metrics()
        assert (gate.steps, metrics["generated_tokens_total"]) == (2, 3)
        assert metrics["running_choices"] == metrics["cache_used_tokens"] == metrics["queued_choices"] == 0


def test_a_full_queue_answers_429_even_during_a_step(folder, monkeypatch):
    gate = Gate(monkeypatch)
    with served(folder, max_queue=4) as client:
        waiting = client.send(COMPLETIONS, {"prompt": ["a", "b", "c"], "max_tokens": 2})
        wait_until(lambda: gate.steps == 1)
        with pytest.raises(openai.RateLimitError) as refusal:
            client.complete("Hi", n=2)
        assert refusal.value.response.headers["Retry-After"] == "1"
        assert client.ask(COMPLETIONS, {"prompt": "Hi", "n": 5})[0] == 400  # Trying again would not help.
        assert client.ask("/tokenize", {"messages": user("Hi")})[0] == client.ask("/health")[0] == 200
        gate.open()
        assert answer_of(waiting)[0] == 200
        assert len(client.complete("Hi", n=4)["choices"]) == 4


def test_a_client_that_stops_reading_holds_up_nobody_and_loses_nothing(folder):
    with served(folder) as client, client.send_without_reading(COMPLETIONS, HUGE) as stalled:
        wait_for(client, "generated_tokens_total", 32 * 400)
        assert client.complete("Hi", max_tokens=1)["usage"]["completion_tokens"] == 1
        assert client.metrics()["queued_choices"] == 32, "the sockets took it all, so nothing was stalled"
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        text = stalled.makefile("rb").read()
        assert text.count(b'"finish_reason"') == 32 * 400
        assert text.endswith(b"data: [DONE]\n\n")


def test_a_client_that_never_reads_on_is_dropped(folder):
    with served(folder, client_timeout=0.5) as client, client.send_without_reading(COMPLETIONS, HUGE):
        wait_for(client, "requests_total 499", 1)
        assert client.metrics()["queued_choices"] == 0


def test_a_client_that_leaves_a_finished_answer_unread_counts_as_disconnected(folder):
    with served(folder) as client:
        with client.send_without_reading(COMPLETIONS, HUGE):
            wait_for(client, "generated_tokens_total", 32 * 400)
        wait_for(client, "queued_choices", 0)
        assert [name for name in client.metrics() if name.startswith("requests_total")] == [
            "requests_total 499"
        ]


def test_a_slow_step_or_a_slow_reader_is_not_taken_for_a_dead_client(folder, monkeypatch):
    gate, body = Gate(monkeypatch), HUGE | {"stream": False}
    with served(folder, client_timeout=1) as client, client.send_without_reading(COMPLETIONS, body) as slow:
        time.sleep(2.2)
        gate.open()
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 18)
        reader, text = slow.makefile("rb"), b""
        while piece := reader.read(1 << 19):
            text += piece
            time.sleep(0.15)
        assert len(text) > 15 << 19
        assert len(json.loads(text.partition(b"\r\n\r\n")[2])["choices"]) == 32


def test_logits_of_nan_end_only_their_own_request(tmp_path, monkeypatch):
    checkpoint = small_dense(layers=1)
    embeddings = checkpoint.tensors["model.embed_tokens.weight"].values
    embeddings[255] = np.nan
    checkpoint.tensors["model.embed_tokens.weight"] = Stored.of("BF16", embeddings)
    good = {"prompt": [1], "max_tokens": 50, "ignore_eos": True, "seed": 1, "logit_bias": {"255": -100}}
    gate = Gate(monkeypatch)
    with served(checkpoint.save(tmp_path)) as client:
        bodies = good, {"prompt": [255]}, {"prompt": [255], "stream": True}
        connections = [client.send(COMPLETIONS, body) for body in bodies]
        wait_for(client, "queued_choices", 3)
        gate.open()
        (_, answer), (status, failure), (_, events) = map(answer_of, connections)
        assert (status, failure["error"]["type"]) == (500, "server_error")
        assert events in (failure, [failure])  # It may fail before its stream begins, or after.
        assert "NaN" in failure["error"]["message"]
        assert answer["choices"] == client.ask(COMPLETIONS, good)[1]["choices"]


def test_a_fault_in_the_server_is_a_500_and_its_text_is_not_logged(folder, monkeypatch, capfd):
    monkeypatch.setattr(Plan, "whole", lambda plan: int(plan.body.prompt[0]))
    with served(folder) as client:
        assert client.ask(COMPLETIONS, {"prompt": "A secret"})[0] == 500
        assert client.complete("Hi", stream=True)
    log = capfd.readouterr().err
    assert "ValueError" in log
    assert "secret" not in log


def test_metrics_count_what_was_served(folder):
    with served(folder) as client:
        client.complete([1, 2, 3], {"ignore_eos": True}, n=2, max_tokens=5)
        client.ask(COMPLETIONS, {})
        expected = {"requests_total 200": 1, "requests_total 400": 1, "generated_tokens_total": 10}
        expected |= {"prompt_tokens_total": 6, "time_to_first_token_seconds_count": 2, "steps_total": 5}
        assert client.metrics().items() >= expected.items()


def with_steps(source):
    """The command, with lines that run before each step."""
    program = f"""
import os, sys, time
import samebits.cli
from samebits.engine.streams import Streams

def step(streams, step=Streams.step):
    {source}
    return step(streams)

Streams.step = step
sys.exit(samebits.cli.main())
"""
    return [sys.executable, "-c", program]


def refuses_connections(client):
    try:
        return client.ask("/health")[0] != 200
    except ConnectionError:
        return True


@pytest.mark.parametrize("signals", [1, 2])
def test_sigterm_drains_and_a_second_one_does_not_wait(signals, folder, tmp_path):
    go = tmp_path / "go"
    command = with_steps(f"time.sleep(0 if os.path.exists({str(go)!r}) else 0.1)")
    with started(folder, command=command) as client:
        body = {"messages": user("A secret"), "max_tokens": 1000, "ignore_eos": True}
        client.ask(f"{CHAT}?secret", body | {"secret": 1})
        connections = [client.send(CHAT, body | {"stream": stream}) for stream in (False, True)]
        wait_for(client, "running_choices", 2)
        unfinished = client.send(CHAT, b"{", {"Content-Length": "2"})
        client.process.send_signal(signal.SIGTERM)
        wait_until(lambda: refuses_connections(client))
        if signals == 2:
            client.process.send_signal(signal.SIGTERM)
        else:
            unfinished.close()
            go.touch()
        (status, answer), (_, events) = map(answer_of, connections)
        if signals == 2:
            assert (status, events[-1]) == (503, answer)
        else:
            assert (answer["usage"]["completion_tokens"], len(events), events[-1]) == (1000, 1001, "[DONE]")
        assert client.process.communicate(timeout=30) == ("", "")  # So no prompt was logged.
        assert client.process.returncode == 0


def test_after_a_failure_of_the_gpu_it_is_unhealthy_and_exits(folder):
    command = with_steps(
        "if len(streams) > 1: raise samebits.DeviceError('an illegal address')\n    time.sleep(0.1)"
    )
    with started(folder, command=command) as client:
        assert client.ask("/health")[0] == 200
        connections = [client.send(COMPLETIONS, LONG | {"stream": True})]
        wait_for(client, "running_choices", 1)
        connections.append(client.send(COMPLETIONS, LONG))
        (_, events), (status, failure) = map(answer_of, connections)
        assert (status, events[-1]) == (503, failure)
        assert client.ask("/health") == client.ask(COMPLETIONS, LONG) == (503, failure)
        assert client.process.communicate(timeout=30) == (
            "",
            "samebits: the engine has failed: an illegal address\n",
        )
        assert client.process.returncode == 2
