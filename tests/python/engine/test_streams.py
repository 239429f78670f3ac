"""Jobs that come and go get what `generate` gives."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import samebits
from samebits.engine.streams import Streams
from support.conversations import ChatCheckpoint

KINDS = [
    {},
    {"top_logprobs": 2, "prompt_logprobs": True},
    {"stop": ["eet", "\n\n"], "logit_bias": dict.fromkeys([256, 257, 258], 5), "top_logprobs": 1},
    {"json_schema": {"type": "array", "items": {"type": "boolean"}}},
    {"grammar": "start: /[a-c]+/", "stop": "ab"},
]


def request(index):
    messages = [{"role": "user", "content": "Hi" * index}]
    return samebits.Request(messages, max_tokens=20, temperature=1, seed=index, **KINDS[index % len(KINDS)])


def test_updates_join_to_the_answer_that_generate_gives(device, saved):
    plain = samebits.LLM(saved(ChatCheckpoint), device=device)
    llm = samebits.LLM(plain.folder, device=device, streams=6, draft=plain, draft_tokens=4)
    streams, generator = Streams(llm), random.Random(0)
    updates, indices, cancelled = {}, {}, set()
    with ThreadPoolExecutor(2) as pool:
        waiting = [(index, pool.submit(llm.prepare, request(index))) for index in range(40)]
        while waiting or len(streams):
            if waiting and generator.random() < 0.7:
                index, jobs = waiting.pop(0)
                indices[id_ := streams.submit(jobs.result()[0], logprobs=True)] = index
                updates[id_] = []
            for update in streams.step():
                assert update.id not in cancelled
                updates[update.id].append(update)
                if indices[update.id] % 7 == 0:
                    streams.cancel(update.id)
                    cancelled.add(update.id)
    assert llm._batcher.use(lambda engine: engine.idle())
    assert not llm._batcher._mailboxes
    for id_ in indices.keys() - cancelled:
        [alone], result = plain.generate(request(indices[id_])), updates[id_][-1].result
        assert samebits.Receipt.of(llm, result) == samebits.Receipt.of(plain, alone)
        assert "".join(each.text for each in updates[id_]) == alone.text
        for key in ("tokens", "logprobs", "sampled_logprobs", "top_logprobs"):
            assert [item for each in updates[id_] for item in getattr(each, key)] == (
                getattr(alone, key) or []
            )


def test_a_failure_ends_only_its_own_job(saved):
    llm = samebits.LLM(saved(ChatCheckpoint), device="cpu", cache_tokens=256)
    streams, ended = Streams(llm), {}
    with pytest.raises(samebits.InvalidArgument, match="cache"):
        streams.submit(llm.prepare(samebits.Request("Hi", max_tokens=1000))[0])
    failing = samebits.Request("Hi", grammar='start: /[ab]/ "c"', stop_tokens=llm.encode("c", raw=True))
    bad, good = (streams.submit(llm.prepare(each)[0]) for each in (failing, request(0)))
    while len(streams):
        ended |= {update.id: update for update in streams.step()}
    assert "grammar cannot be enforced" in str(ended[bad].error)
    assert ended[good].result.tokens == llm.generate(request(0))[0].tokens


def test_preparing_never_waits_for_the_engine(saved):
    llm = samebits.LLM(saved(ChatCheckpoint), device="cpu")
    with ThreadPoolExecutor(1) as pool:
        jobs = llm._batcher.use(lambda _: pool.submit(llm.prepare, request(3)).result(timeout=60))
    assert jobs[0].prompt == llm.encode("HiHiHi")
