"""Thousands of requests and cancellations, through a cache that is too small for them."""

import ctypes
import gc
import itertools
import random
from collections import Counter
from dataclasses import dataclass

import pytest

import samebits
from samebits import _native
from support.small_checkpoints import small_dense, small_hybrid

WAVES, WAVE_SIZE = 20, 100
STREAMS, PAGE, CACHE_TOKENS = 8, 16, 128  # The longest request alone takes six of the eight pages.


def random_request(generator):
    """Most are short. Half start alike, and all have few different tokens, so prefixes and n-grams recur."""
    length = generator.randint(1, generator.choice([6, 16, 16, 64]))
    shared = generator.choice([0, generator.randrange(length)])
    prompt = [*range(shared), *generator.choices(range(8), k=length - shared)]
    sampling = _native.Sampling(temperature=generator.choice([0, 0.8]), seed=generator.getrandbits(64))
    max_tokens = generator.randint(1, generator.choice([4, 8, 8, 32]))
    return _native.Request(prompt, max_tokens=max_tokens, sampling=sampling, stop_tokens=[9, 10, 11])


def bits(completion):
    return completion.logits_sha256, completion.tokens, completion.logprobs, completion.finish


def run_wave(engine, requests, solo, generator, happened):
    """Requests arrive faster than they end, and some are cancelled while they wait or run."""
    arrivals = list(zip(requests, solo, strict=True))
    live = {}
    while arrivals or live:
        for _ in range(min(len(arrivals), generator.randint(0, 4))):
            request, expected = arrivals.pop()
            live[engine.submit(request)] = expected
        if live and generator.random() < 0.12:
            id_ = generator.choice(list(live)[: generator.choice([STREAMS // 2, None])])
            reached, expected = engine.cancel(id_), live.pop(id_)
            assert reached.finish == _native.Finish.cancelled
            assert reached.running_hashes == expected.running_hashes[: len(reached.tokens)]
            happened["cancelled after a token" if reached.tokens else "cancelled before a token"] += 1
        for progress in engine.step():
            assert progress.id in live
            if completion := progress.completion:
                assert bits(completion) == bits(live.pop(progress.id))
                happened["completed"] += 1
                happened["reused a prefix"] += completion.reused_tokens > 0
                happened["had a guess rejected"] += completion.accepted_tokens < completion.drafted_tokens
    assert engine.idle()


class Mallinfo2(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in _NAMES.split()]


mallinfo2 = ctypes.CFUNCTYPE(Mallinfo2)(("mallinfo2", ctypes.CDLL(None)))


@dataclass
class Memory:
    host_bytes: int
    """Handed out by malloc. Unlike the resident size, it shows a leak of a few bytes a request."""
    gpu_bytes: int
    set_up: tuple
    """What is made on first use and then kept, up to a bound."""

    @classmethod
    def of(cls, engine, device):
        gpu_bytes = 0
        if device == "cuda":
            # Of the whole card, so no other process may use it meanwhile.
            free, total = pytest.importorskip("torch").cuda.mem_get_info()
            gpu_bytes = total - free
        stats = engine.stats()
        set_up = stats.graph_captures, stats.working_bytes, stats.cache_bytes, hash(str(stats.variants))
        gc.collect(1)
        heap = mallinfo2()
        return cls(heap.uordblks + heap.hblkhd, gpu_bytes, set_up)


@pytest.mark.parametrize("make", [small_dense, small_hybrid])
def test_each_request_has_its_solo_bits_and_memory_is_flat(make, device, saved):
    generator = random.Random(0)
    model = samebits.LLM(saved(make), device=device)._model
    alone = _native.Engine(model, _native.EngineOptions(max_streams=1, reuse_prefixes=False, graphs=False))
    waves = [[random_request(generator) for _ in range(WAVE_SIZE)] for _ in range(WAVES)]
    solos = [alone.complete(wave) for wave in waves]

    options = _native.EngineOptions(
        max_streams=STREAMS, chunk=48, page_size=PAGE, cache_tokens=CACHE_TOKENS, draft_tokens=2, graphs=True
    )
    engine = _native.Engine(model, options)
    happened, memory = Counter(), []
    for wave, solo in zip(waves, solos, strict=True):
        run_wave(engine, wave, solo, generator, happened)
        memory.append(Memory.of(engine, device))

    stats = engine.stats()
    assert (stats.cache_tokens, stats.most_streams) == (CACHE_TOKENS, STREAMS)
    assert stats.preemptions > 50
    assert happened["completed"] > 1500
    assert min(happened["cancelled before a token"], happened["cancelled after a token"]) > 30
    assert happened["had a guess rejected"] > 20
    assert happened["reused a prefix"] > (30 if make is small_dense else 10)
    assert (stats.graph_replays > 0) == (device == "cuda")

    steady = [(old, new) for old, new in itertools.pairwise(memory[1:]) if old.set_up == new.set_up]
    assert len(steady) >= WAVES // 4, "buffers or graphs are still being made"
    host = sum(new.host_bytes - old.host_bytes for old, new in steady)
    gpu = sum(new.gpu_bytes - old.gpu_bytes for old, new in steady)
    print(f"{dict(happened)}, {stats.preemptions} preemptions")
    print(f"in {len(steady)} steady waves, the heap grew by {host} bytes and the GPU's memory by {gpu}")
    assert host < (2**15 if device == "cpu" else 2**20)  # CUDA's driver has a heap in ours.
    assert gpu <= 2**21  # One of the GPU's pages.
