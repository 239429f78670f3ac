"""Who may ask, and how much."""

import json
import socket
import sys

import openai
import pytest

from samebits.server import admission, bodies
from support.chat_models import save_chat_model
from support.running import assert_refused
from support.servers import CHAT, COMPLETIONS, Client, answer_of, served, user, wait_until

HELLO = {"prompt": "Hi", "max_tokens": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def client(folder):
    with served(folder, client_timeout=2) as client:
        yield client


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "localhost.example"])
def test_another_address_needs_a_key(host, capsys, monkeypatch):
    monkeypatch.delenv("SAMEBITS_API_KEY", raising=False)
    monkeypatch.delattr(socket, "create_server")  # The refusal comes before any socket.
    assert_refused(capsys, ["serve", "MODEL", "--host", host], "needs an API key")


def test_an_empty_key_is_no_key(capsys, monkeypatch):
    monkeypatch.setenv("SAMEBITS_API_KEY", "")
    assert_refused(capsys, ["serve", "MODEL", "--port", 0], "the API key must be")


def test_a_port_in_use_is_refused_before_the_model_loads(client, capsys):
    assert_refused(capsys, ["serve", "MODEL", "--port", client.port], "already in use")


def test_a_missing_extra_is_named(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert_refused(capsys, ["serve", "MODEL"], "pip install 'samebits[server]'")


def test_with_a_key_only_the_health_check_is_open(folder):
    with served(folder, api_key="secret") as client:
        assert client.ask(COMPLETIONS, HELLO, {"Host": "gpu.example"})[0] == 200
        for given in (None, "secret", "Basic secret", "Bearer", "Bearer secre", "Bearer secrets", "Bearer é"):
            for path, body in ((COMPLETIONS, HELLO), ("/v1/models", None), ("/metrics", None), ("/x", None)):
                assert client.ask(path, body, {"Authorization": given})[0] == 401
        assert client.ask("/health", None, {"Authorization": None}) == (200, {"status": "ok"})
        with pytest.raises(openai.AuthenticationError) as refusal:
            Client(client.port, "model", "wrong").complete("Hi")
        assert refusal.value.code == "invalid_api_key"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Host": "page.example:8000"}, 403),
        ({"Host": "127.0.0.1.page.example"}, 403),
        ({"Host": "localhost:80@page.example"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "text/plain; application/json"}, 415),
        ({"Content-Type": None}, 415),
        ({"Host": "LOCALHOST:1"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Content-Type": "Application/JSON; charset=utf-8"}, 200),
    ],
    ids=str,
)
def test_a_web_page_cannot_drive_it(headers, status, client):
    assert client.ask(COMPLETIONS, HELLO, headers)[0] == status


def test_other_routes_give_error_objects(client):
    assert [client.ask(path)[0] for path in ("/docs", "/openapi.json", "/v1/models/x", CHAT)] == [404] * 3 + [
        405
    ]


def test_a_large_body_is_refused_before_it_is_sent(client):
    assert client.ask(COMPLETIONS, b"", {"Content-Length": str(admission.MAX_BODY_BYTES + 1)})[0] == 413


def test_a_body_without_a_length_has_the_same_limit(client):
    padding = [b" " * (admission.MAX_BODY_BYTES - 100), json.dumps(HELLO).encode()]
    assert client.ask(COMPLETIONS, iter(padding))[0] == 200
    assert client.ask(COMPLETIONS, iter([*padding, b" " * 100]))[0] == 413


def test_bodies_that_never_end_are_bounded_in_bytes_and_time(client, monkeypatch):
    monkeypatch.setattr(admission, "MAX_HELD_BYTES", 1000)
    unfinished = client.send(COMPLETIONS, b" " * 990, {"Content-Length": "999"})
    wait_until(lambda: client.ask(COMPLETIONS, HELLO)[0] == 429)
    assert answer_of(unfinished)[0] == 408
    assert client.ask(COMPLETIONS, HELLO)[0] == 200


def test_headers_that_never_end_are_refused(client):
    with socket.create_connection(("127.0.0.1", client.port), timeout=30) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nLong: " + b"a" * 20_000)
        assert connection.recv(100).startswith(b"HTTP/1.1 4")


@pytest.mark.parametrize("start", [b"", b"GET /hea"])
def test_a_connection_without_a_request_is_dropped(start, folder):
    with (
        served(folder, client_timeout=0.1) as client,
        socket.create_connection(("127.0.0.1", client.port), 30) as connection,
    ):
        connection.sendall(start)
        assert connection.recv(1) == b""


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n": bodies.MAX_CHOICES + 1}, "n: "),
        ({"stop": ["a"] * (bodies.MAX_STOPS + 1)}, "stop: "),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs: "),
        ({"logit_bias": dict.fromkeys(range(bodies.MAX_BIASES + 1), 1)}, "logit_bias: "),
        ({"logit_bias": {"99999": 1}}, "99999"),
        ({"messages": user("a") * (bodies.MAX_MESSAGES + 1)}, "messages: "),
        ({"messages": [0] * 900_000}, "messages"),
        ({"metadata": [0] * bodies.MAX_VALUES}, "commas and brackets"),
        ({"messages": user("a" * 4_000_000)}, "limit"),
        (schema_format({"title": "a" * bodies.MAX_SCHEMA_BYTES}), "past the limit of 65536"),
        (schema_format({"$ref": "#/nowhere"}), "cannot be enforced"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_past_a_limit_is_a_400(fields, cause, client):
    status, answer = client.ask(CHAT, {"messages": user("Hi"), "max_tokens": 1} | fields)
    assert status == 400
    assert cause in answer["error"]["message"]
