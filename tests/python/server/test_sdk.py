"""Each feature through OpenAI's SDK, on a trained model. These download 270 MB, once."""

import json
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest
from openai.types import Model

import samebits
from support.checkpoints import REAL_MODEL
from support.manual import ROOT, Page
from support.running import command_json
from support.servers import joined, started, user, validated

CAPITAL = "What is the capital of France?"
MESSAGES = [{"role": "system", "content": "Be brief."}, *user(CAPITAL)]


@pytest.fixture(scope="module")
def client():
    with started(REAL_MODEL, environment={"SAMEBITS_API_KEY": "key"}) as client:
        yield client


def test_the_model_is_listed(client):
    [model] = client.sdk.models.list()
    assert validated(Model, model.to_dict())["id"] == REAL_MODEL
    assert client.sdk.models.retrieve(REAL_MODEL) == model
    with pytest.raises(openai.NotFoundError, match="not 'other'"):
        client.sdk.chat.completions.create(model="other", messages=MESSAGES)


def test_a_chat_streamed_or_not(client):
    fields = {"temperature": 0, "logprobs": True, "top_logprobs": 3}
    answer = client.chat(MESSAGES, **fields)
    [choice] = answer["choices"]
    entries = choice["logprobs"]["content"]
    assert "Paris" in choice["message"]["content"]
    assert choice["finish_reason"] == "stop"
    assert (
        b"".join(bytes(each["bytes"]) for each in entries).decode()
        == choice["message"]["content"] + "<|im_end|>"
    )
    for each in entries:
        assert len(each["top_logprobs"]) == 3
        assert each["top_logprobs"][0] | {"top_logprobs": each["top_logprobs"]} == each

    chunks = client.chat(MESSAGES, stream=True, stream_options={"include_usage": True}, **fields)
    assert joined(chunks) == [choice]
    assert len(chunks) == len(entries) + 1
    assert {chunk["system_fingerprint"] for chunk in chunks} == {client.facts["system_fingerprint"]}
    _, prompt = client.ask("/tokenize", {"messages": MESSAGES})
    counts = {"prompt_tokens": prompt["count"], "completion_tokens": len(entries)}
    usage = counts | {"total_tokens": sum(counts.values()), "prompt_tokens_details": {"cached_tokens": 0}}
    assert answer["usage"] == chunks[-1]["usage"] == usage


def test_a_later_turn_sees_the_earlier_ones(client):
    parts = [{"type": "text", "text": "My name is Zelda."}]
    messages = [
        {"role": "developer", "content": "Be brief."},
        *user(parts),
        {"role": "assistant", "content": "Hello."},
        *user("What is my name?"),
    ]
    assert "Zelda" in client.chat(messages, temperature=0, max_tokens=12)["choices"][0]["message"]["content"]


def test_a_stop_string_inside_a_token(client):
    fields = {"temperature": 0, "stop": "ari", "max_completion_tokens": 20}
    [choice] = client.chat(MESSAGES, **fields)["choices"]
    assert choice["message"]["content"].endswith(" P")
    assert choice["finish_reason"] == "stop"
    assert joined(client.chat(MESSAGES, stream=True, **fields)) == [choice]


def test_a_seeded_request_repeats_under_load(client):
    def ask(seed):
        return client.complete("My dog", seed=seed, n=2, max_tokens=6, logprobs=2)["choices"]

    alone = ask(7)
    with ThreadPoolExecutor(6) as pool:
        loaded = list(pool.map(ask, [1, 7, 2, 3, 7, -4]))
    assert loaded[1] == loaded[4] == alone != loaded[0]
    assert alone[0]["text"] != alone[1]["text"]


def test_json_follows_its_schema(client):
    class City(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=12)
        is_capital: bool

    answer = client.sdk.chat.completions.parse(
        model=REAL_MODEL, messages=MESSAGES, temperature=0, response_format=City
    )
    assert answer.choices[0].message.parsed.name == "Paris"
    [choice] = client.chat(MESSAGES, temperature=0, max_tokens=4, response_format={"type": "json_object"})[
        "choices"
    ]
    assert choice["message"]["content"].startswith("{")


def test_ids_in_and_out_with_an_echo(client):
    text = "Zoë saw the 🦓"
    _, tokenized = client.ask("/tokenize", {"prompt": text})
    ids = tokenized["tokens"]
    assert client.ask("/detokenize", {"tokens": ids}) == (200, {"prompt": text})
    fields = {
        "temperature": 0,
        "max_tokens": 3,
        "echo": True,
        "logprobs": 1,
        "extra": {"return_token_ids": True},
    }
    [choice] = client.complete(ids, **fields)["choices"]
    assert client.complete(text, **fields)["choices"] == [choice]
    assert choice["text"].startswith(text)
    assert choice["prompt_token_ids"] == ids

    logprobs = choice["logprobs"]
    score = samebits.LLM(REAL_MODEL, device="cpu").score(ids + choice["token_ids"])
    assert logprobs["token_logprobs"] == [None, *score.logprobs]
    assert any(token.startswith("bytes:\\x") for token in logprobs["tokens"])
    for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
        assert token.startswith("bytes:") or choice["text"].startswith(token, offset)


def test_a_receipt_is_confirmed_with_its_messages(client, tmp_path):
    fields = {
        "seed": 3,
        "max_tokens": 5,
        "n": 2,
        "stop": ["."],
        "presence_penalty": 0.5,
        "extra": {"receipt": True},
    }
    answer, path = client.chat(MESSAGES, **fields), tmp_path / "receipt.json"
    assert client.chat(MESSAGES, stream=True, **fields)[-1]["receipt"] == answer["receipt"]
    path.write_text(json.dumps(answer["receipt"]))
    replayed = command_json("replay", path, "--device", "cpu")
    assert replayed["confirmed"]
    assert replayed["texts"] == [choice["message"]["content"] for choice in answer["choices"]]
    assert [each.conversation.messages for each in samebits.Receipt.load(path).generations] == [MESSAGES] * 2


def test_the_guides_client(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    [program] = Page(ROOT / "docs/guides/serve.md").blocks("python")
    exec(program.replace(":8000/", f":{client.port}/").replace('"none"', '"key"'), {})
    assert command_json("replay", "receipt.json", "--device", "cpu")["confirmed"]


QUESTIONS = {
    "The capital of France is": ["Paris", "green"],
    "Snow is": ["white", "loud"],
    "Two plus two is": ["four", "a horse"],
    "Cows drink": ["water", "Tuesday"],
    "The sun rises in the": ["east", "fridge"],
    "A week has seven": ["days", "elbows"],
    "Bees make": ["honey", "tax law"],
    "Fish live in the": ["sea", "piano"],
}
EVALUATE = """
import json, sys
import lm_eval.tasks

url, model, data, tokenizer = sys.argv[1:]
task = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": data}}, "test_split": "test"}
task |= {"doc_to_text": "question"}
choose = {"task": "choose", "output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0}
choose["metric_list"] = [{"metric": "acc"}]
write = {"task": "write", "output_type": "generate_until", "doc_to_target": " {{choices[0]}}"}
write["generation_kwargs"] = {"until": ["."], "max_gen_toks": 2}
write["metric_list"] = [{"metric": "exact_match"}]
own = {"task_manager": lm_eval.tasks.TaskManager(include_defaults=False), "bootstrap_iters": 0}
for concurrency in (1, 16):
    options = {"base_url": url, "model": model, "tokenizer": tokenizer, "num_concurrent": concurrency}
    run = lm_eval.simple_evaluate("local-completions", options, [task | choose, task | write], **own)
    answers = {name: [each["resps"] for each in samples] for name, samples in run["samples"].items()}
    print("RESULT", json.dumps([run["results"], answers]))
"""


def test_lm_eval_scores_the_same_at_any_concurrency(client, tmp_path):
    pytest.importorskip("lm_eval", reason="needs the dependency group evals")
    data = tmp_path / "questions.jsonl"
    data.write_text("\n".join(json.dumps({"question": q, "choices": c}) for q, c in QUESTIONS.items()))
    folder = samebits.files.hub.locate(REAL_MODEL).folder
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path)}
    run = subprocess.run(
        [sys.executable, "-c", EVALUATE, f"{client.facts['url']}/v1/completions", REAL_MODEL, data, folder],
        env=os.environ | offline | {"OPENAI_API_KEY": "key", "no_proxy": "127.0.0.1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    alone, together = (json.loads(line[6:]) for line in run.stdout.splitlines() if line.startswith("RESULT"))
    assert alone == together
    scores, answers = alone
    assert scores["choose"]["acc,none"] >= 0.75
    assert all(-math.inf < logprob < 0 for each in answers["choose"] for [[logprob, _]] in each)
    assert len(answers["write"]) == len(QUESTIONS)
    assert all(text.strip() for [[text]] in answers["write"])
