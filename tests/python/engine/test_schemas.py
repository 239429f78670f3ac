"""Even random weights keep to a JSON schema, with the same bits in any batch."""

import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

import samebits
from support.checkpoints import REAL_MODEL
from support.conversations import ChatCheckpoint

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 1, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["é", "one two", None]}, "maxItems": 3},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}


@pytest.fixture
def llm(device, saved):
    return samebits.LLM(saved(ChatCheckpoint), device=device)


def test_every_sample_keeps_to_the_schema_and_is_the_same_alone(llm, device):
    busy = samebits.LLM(llm.folder, device=device, streams=5, chunk=16, draft="ngram", draft_tokens=4)
    requests = [samebits.Request("Who?", json_schema=SCHEMA, n=8, presence_penalty=1), "Who?"]
    *samples, free = busy.generate(requests, 150, temperature=1, seed=0)
    assert free.tokens == llm.generate("Who?", 150, temperature=1, seed=0)[0].tokens
    for each in samples:
        assert each.finish == "stop_token"
        jsonschema.validate(json.loads(each.text), SCHEMA)
        assert list(json.loads(each.text)) == ["name", "age", "tags"]
        options = {"json_schema": json.dumps(SCHEMA), "presence_penalty": 1, "seed": each.settings.seed}
        [alone] = llm.generate("Who?", 150, temperature=1, **options)
        assert samebits.Receipt.of(llm, alone) == samebits.Receipt.of(busy, each)
    assert llm.score(samples[0]).sampled_logprobs == samples[0].sampled_logprobs
    assert samebits.replay(samebits.Receipt.of(busy, samples), llm)


def test_an_answer_longer_than_a_step_replays(llm):
    [answer] = llm.generate("Hi", 700, grammar="start: /[a-z]{600}/", temperature=1, seed=0)
    assert re.fullmatch("[a-z]{600}", answer.text)
    assert samebits.replay(samebits.Receipt.of(llm, answer), llm)


def test_a_stop_token_comes_only_when_the_value_is_complete(llm):
    [letter] = llm.encode("x", raw=True)
    options = {"stop_tokens": [letter], "logit_bias": {letter: 100, ChatCheckpoint.END: 100}}
    [answer] = llm.generate("Hi", json_schema={"type": "string", "maxLength": 3}, **options)
    assert (type(json.loads(answer.text)), answer.tokens[-1]) == (str, letter)


def test_a_grammar_that_fails_on_the_way_ends_only_its_own_request(llm):
    [letter] = llm.encode("c", raw=True)
    failing = samebits.Request("Hi", grammar='start: /[ab]/ "c"', stop_tokens=[letter])
    with pytest.raises(
        samebits.InvalidArgument, match="prompt 0: grammar cannot be enforced after 1 tok"
    ) as error:
        llm.generate([failing, "Hi"], 5)
    assert error.value.results[0] is None
    assert error.value.results[1].tokens == llm.generate("Hi", 5)[0].tokens


def test_threads_and_an_abandoned_call_leave_each_other_alone(llm):
    def sample(seed):
        return llm.generate("Hi", 40, json_schema=SCHEMA, stop="tags", temperature=1, seed=seed)[
            0
        ].logits_sha256

    def interrupt(*_):
        raise KeyboardInterrupt

    with ThreadPoolExecutor(3) as pool:
        together = pool.map(sample, range(9))
        with pytest.raises(samebits.Interrupted) as stopped:
            llm.generate(
                [samebits.Request("Hi", max_tokens=2), "Hi"], json_schema=SCHEMA, on_result=interrupt
            )
        assert list(together) == list(map(sample, range(9)))
    assert [each is None for each in stopped.value.results] == [False, True]
    assert llm._batcher.use(lambda engine: engine.idle())


def test_a_call_that_waits_for_all_others_lets_their_masks_through(llm):
    rows, threads = [], threading.active_count()

    def on_text(*_):
        if not rows:
            llm.logits([1, 2], rows.append)

    [answer] = llm.generate("Hi", 150, json_schema=SCHEMA, on_text=on_text)
    assert rows
    jsonschema.validate(json.loads(answer.text), SCHEMA)
    assert threading.active_count() <= threads


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "cannot be enforced: Unimplemented keys"),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, "Unimplemented keys"),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"json_schema": {"type": "string", "format": "colour"}}, "Unknown format: colour"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "#"}}, "json_schema cannot be enforced"),
        ({"json_schema": {"$ref": "urn:other"}}, "json_schema cannot be enforced"),
        ({"json_schema": "{"}, "json_schema is not valid JSON"),
        ({"json_schema": [1]}, "json_schema must be an object"),
        ({"json_schema": {"const": "a" * 100_000}}, "past the limit of 100000"),
        ({"json_schema": {"properties": dict.fromkeys(map(str, range(5000)), True)}}, "limit of 5000"),
        ({"grammar": "\n" * 1001}, "1001 lines"),
        ({"grammar": "start: missing"}, "grammar cannot be enforced"),
        ({"grammar": 'start: "a"', "json_schema": {}}, "not both"),
        ({"json_schema": {}, "stop_tokens": []}, "needs a stop token"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused(options, cause, saved):
    with pytest.raises(samebits.InvalidArgument, match=re.escape(cause)) as refusal:
        samebits.LLM(saved(ChatCheckpoint), device="cpu").generate("Hi", **options)
    assert "\n" not in str(refusal.value)


def test_the_longest_chains_of_references_do_not_end_the_process(saved):
    links = {str(i): {"items": {"$ref": f"#/d/{i + 1}"}} for i in range(1600)}
    schema = {"type": "array", "$ref": "#/d/0", "d": links | {"1600": {}}}
    rules = "".join(f"A{i}: {'(' * 28}A{i + 1}{')' * 28}\n" for i in range(998))
    requests = [
        samebits.Request("Hi", json_schema=schema),
        samebits.Request("Hi", grammar=f'start: A0\n{rules}A998: "["'),
    ]
    answers = samebits.LLM(saved(ChatCheckpoint), device="cpu").generate(requests, 3)
    assert [each.text[0] for each in answers] == ["[", "["]


def test_without_llguidance_only_a_schema_is_refused(saved):
    program = (
        "import sys; sys.modules['llguidance'] = None; import samebits;"
        "llm = samebits.LLM(sys.argv[1], device='cpu'); print(len(llm.generate('Hi', 2, stop='zz')));"
        "llm.generate('Hi', json_schema={})"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, saved(ChatCheckpoint)], capture_output=True, text=True
    )
    assert done.stdout == "1\n"
    assert done.stderr.endswith("need llguidance: pip install 'samebits[json]'\n")


def test_a_real_model_fills_in_a_schema():
    schema = {"properties": {"capital": {"type": "string"}}, "required": ["capital"], "type": "object"}
    messages = [
        {"role": "system", "content": "Answer in JSON."},
        {"role": "user", "content": "What is the capital of France?"},
    ]
    [answer] = samebits.LLM(REAL_MODEL).chat(
        messages, 20, json_schema=schema | {"additionalProperties": False}
    )
    assert json.loads(answer.text) == {"capital": "Paris"}
