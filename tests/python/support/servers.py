"""Servers on loopback, and a client that holds every response to the types of OpenAI's SDK."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import threading
import time

import openai
import pydantic
from openai.types import Completion, ErrorObject
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from prometheus_client.parser import text_string_to_metric_families

import samebits
from samebits.server.service import Service
from samebits.server.serving import Server, listen
from support.running import COMMAND

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_OWN_FIELDS = {
    "max_model_len",
    "prompt_token_ids",
    "reasoning_content",
    "receipt",
    "sampled_logprobs",
    "token_ids",
}


def _unknown_fields(value):
    if isinstance(value, pydantic.BaseModel):
        yield from value.model_extra
        value = [getattr(value, name) for name in type(value).model_fields]
    for each in value if isinstance(value, list) else []:
        yield from _unknown_fields(each)


def validated(kind, fields):
    """Without any conversion, and with no field that is neither OpenAI's nor a documented one of ours."""
    checked = json.loads(json.dumps(fields, allow_nan=False))
    for choice in checked["choices"] if kind is Completion else []:
        # OpenAI's own server sends these nulls too, in a stream and for an echoed first token.
        choice["finish_reason"] = choice["finish_reason"] or "stop"
        if (logprobs := choice["logprobs"]) and logprobs["token_logprobs"][:1] == [None]:
            del logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]
    assert set(_unknown_fields(kind.model_validate(checked, strict=True))) <= _OWN_FIELDS
    return fields


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def user(text):
    return [{"role": "user", "content": text}]


def joined(chunks):
    """The choices that a stream adds up to, in the form of an answer that was not streamed."""

    def add(whole, piece):
        for key, value in piece.items():
            if isinstance(value, dict):
                whole[key] = add(whole.get(key) or {}, value)
            elif key not in whole or whole[key] is None:
                whole[key] = value
            elif key != "index" and value is not None:
                whole[key] = whole[key] + value
        return whole

    choices = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        assert not choices.setdefault(choice["index"], {}).get("finish_reason")
        add(choices[choice["index"]], choice)
    for choice in choices.values():
        if "delta" in choice:
            choice["message"] = message = {"content": "", "refusal": None} | choice.pop("delta")
            for index, call in enumerate(message.get("tool_calls", [])):
                assert call.pop("index") == index
                message["content"] = message["content"] or None
    return [choice for _, choice in sorted(choices.items())]


class Client:
    def __init__(self, port, name, api_key=None):
        self.port, self.name = port, name
        self.headers = {"Content-Type": "application/json"}
        self.headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.sdk = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key=api_key or "none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def chat(self, messages, extra=None, **fields):
        """The answer, or the list of its chunks. `extra` holds fields that the SDK lacks."""
        messages = user(messages) if isinstance(messages, str) else messages
        kind = ChatCompletionChunk if fields.get("stream") else ChatCompletion
        return self._create(self.sdk.chat.completions, kind, messages=messages, extra_body=extra, **fields)

    def complete(self, prompt, extra=None, **fields):
        return self._create(self.sdk.completions, Completion, prompt=prompt, extra_body=extra, **fields)

    def _create(self, resource, kind, **fields):
        response = resource.create(model=self.name, **fields)
        if fields.get("stream"):
            return [validated(kind, chunk.to_dict(warnings=False)) for chunk in response]
        return validated(kind, response.to_dict(warnings=False))

    def send(self, path, body=None, headers=None):
        """The connection, with its response still unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {name: value for name, value in (self.headers | (headers or {})).items() if value}
        connection.request("GET" if body is None else "POST", path, content, headers)
        return connection

    def send_without_reading(self, path, body):
        """A socket whose small window fills quickly."""
        connection, content = socket.socket(), json.dumps(body)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", self.port))
        head = f"POST {path} HTTP/1.0\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        connection.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n{content}".encode())
        return connection

    def ask(self, path, body=None, headers=None):
        """The status and the parsed answer."""
        return answer_of(self.send(path, body, headers))

    def metrics(self):
        with contextlib.closing(self.send("/metrics")) as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        return {
            " ".join([sample.name.removeprefix("samebits_"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }


def answer_of(connection):
    """A stream gives the list of its events. An error must be OpenAI's object, with one short line."""
    with contextlib.closing(connection):
        response = connection.getresponse()
        text = response.read().decode()
    if response.getheader("Content-Type").startswith("text/event-stream"):
        events = [event.removeprefix("data: ") for event in text.split("\n\n")[:-1]]
        return response.status, [event if event == "[DONE]" else json.loads(event) for event in events]
    fields = json.loads(text)
    if response.status != 200:
        assert fields["error"].keys() == {"message", "type", "param", "code"}
        message = validated(ErrorObject, fields["error"])["message"]
        assert len(message) < 600
        assert "\n" not in message
    return response.status, fields


@contextlib.contextmanager
def served(folder, api_key=None, max_queue=2048, client_timeout=60, device="cpu", **options):
    """On a thread, which starts far sooner than a process."""
    llm = samebits.LLM(folder, device=device, **options)
    server = Server(Service(llm, "model", max_queue, client_timeout), api_key)
    with listen("127.0.0.1", 0, api_key) as listener:
        client = Client(listener.getsockname()[1], "model", api_key)
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            # It imports as it starts, which must not meet a test's patches.
            wait_until(lambda: server.started or not thread.is_alive())
            assert server.started
            yield client
        finally:
            client.sdk.close()
            for _ in range(2):
                server.handle_exit(signal.SIGTERM, None)
            thread.join()


@contextlib.contextmanager
def started(model, *options, command=COMMAND, environment=None, device="cpu"):
    """`samebits serve`. The client has its `process`, and the `facts` that it printed."""
    line = [*command, "serve", str(model), "--port=0", f"--device={device}", "--json", *map(str, options)]
    environment = {k: v for k, v in os.environ.items() if k != "SAMEBITS_API_KEY"} | (environment or {})
    with subprocess.Popen(
        line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            facts = json.loads(process.stdout.readline() or process.stderr.read())
            port = int(facts["url"].rpartition(":")[2])
            client = Client(port, facts["model"], environment.get("SAMEBITS_API_KEY"))
            client.process, client.facts = process, facts
            yield client
        finally:
            process.kill()
