"""An LLM gives back its cache, and goes on with the same bits."""

import os

import pytest

import samebits
from samebits.engine.streams import Streams
from support.small_checkpoints import small_dense, small_hybrid

PROMPT = list(range(10, 150))


def answer(llm):
    return llm.generate(PROMPT, 4, stop_tokens=[])[0]


@pytest.mark.parametrize("make", [small_dense, small_hybrid])
def test_it_goes_on_with_its_options_and_the_same_bits(make, device, saved):
    llm = samebits.LLM(saved(make), device=device, chunk=50)
    before, stats = answer(llm), llm.stats()
    llm.release_cache()
    assert llm.stats().cache_bytes < stats.cache_bytes
    assert llm.stats().working_bytes < stats.working_bytes
    after = answer(llm)
    assert (after.logits_sha256, after.reused_tokens) == (before.logits_sha256, 0)
    assert llm.stats().steps == stats.steps


def test_the_memory_goes_back_to_the_system(device, saved):
    def used():
        if device == "cuda":
            import torch

            return -torch.cuda.mem_get_info()[0]
        with open("/proc/self/statm") as file:
            return int(file.read().split()[0]) * os.sysconf("SC_PAGESIZE")

    llm = samebits.LLM(saved(small_dense), device=device, cache_tokens=1 << 18)
    answer(llm)
    before, cache = used(), llm.stats().cache_bytes
    llm.release_cache()
    assert before - used() >= cache >= 1 << 27


def test_it_is_refused_while_a_call_is_running(saved):
    llm = samebits.LLM(saved(small_dense))
    with pytest.raises(samebits.Error, match="while a call of the LLM is running"):
        llm.generate(PROMPT, 2, on_result=lambda *_: llm.release_cache())
    streams = Streams(llm)
    id_ = streams.submit(*llm.prepare(samebits.Request(PROMPT)))
    with pytest.raises(samebits.Error, match="while a call of the LLM is running"):
        llm.release_cache()
    streams.cancel(id_)
    llm.release_cache()
