"""Times `samebits serve` against `samebits.LLM`, on a random block-FP8 checkpoint of Qwen3-8B's shape.

It needs a GPU, unless given --tiny. The clients write HTTP themselves: a library's would be what is timed.
"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import random
import statistics
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

import samebits

TINY_MODEL = Path(__file__).parents[1] / "tests/data/models/llama"
REPEATS, SHORT = 3, 8

Lengths = list[tuple[int, int]]
"""Tokens in and out, for each request."""


@dataclass(frozen=True)
class Workload:
    device: str
    vocabulary: int
    mixed: Lengths
    lone: tuple[int, int]
    long_prompt: int
    bystanders: Lengths
    """The streams that run while the long prompt arrives. They are dropped once it has been answered."""


def workload_of(tiny: bool) -> Workload:
    generator, (least, most) = random.Random(0), (4, 24) if tiny else (100, 1024)
    mixed = [(generator.randint(least, most), generator.randint(least, most)) for _ in range(256)]
    if tiny:
        return Workload("cpu", 256, mixed, (64, 40), 1024, [(16, 4096)] * 4)
    return Workload("cuda", 151936, mixed, (888, 264), 32768, [(1024, 4096)] * 32)


def write_checkpoint(folder: Path, work: Workload) -> None:
    """With a tokenizer in which each token is a word, so that every token has text to stream."""
    if work.device == "cpu":
        config = json.loads((TINY_MODEL / "config.json").read_text()) | {"max_position_embeddings": 8192}
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "model.safetensors").symlink_to(TINY_MODEL / "model.safetensors")
    else:
        import time_engine  # It needs PyTorch.

        time_engine.write(folder, time_engine.DENSE)
    words = ("Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    vocabulary = dict(zip(words, range(work.vocabulary), strict=False))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "Ġaaaa"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


class Prompts:
    """Every prompt is new, so no prefix is reused. The library and the server get the same ones."""

    def __init__(self, work: Workload) -> None:
        self._generator, self._ids = random.Random(1), range(work.vocabulary)

    def of(self, lengths: Lengths) -> list[tuple[list[int], int]]:
        return [(self._generator.choices(self._ids, k=n), out) for n, out in lengths]


def warm_up_of(work: Workload) -> Lengths:
    """Its requests end one by one, which captures a graph for each size of batch."""
    return [(n, min(out, 2 + index // 2)) for index, (n, out) in enumerate(work.mixed)]


def time_library(folder: Path, work: Workload) -> tuple[float, float]:
    """Seconds for a lone request's token, and for the mixed workload. As in the server, nothing is hashed."""
    llm, prompts = samebits.LLM(folder, device=work.device), Prompts(work)

    def seconds(lengths: Lengths) -> float:
        requests = [samebits.Request(ids, max_tokens=out) for ids, out in prompts.of(lengths)]
        start = time.perf_counter()
        llm.generate(requests, stop_tokens=[], hash_logits=False)
        return time.perf_counter() - start

    length, out = work.lone
    seconds([work.lone])
    short, long = (statistics.median(seconds([(length, n)]) for _ in range(REPEATS)) for n in (SHORT, out))
    seconds(warm_up_of(work))
    return (long - short) / (out - SHORT), seconds(work.mixed)


class Stream(asyncio.Protocol):
    """One client. It notes when each event arrives, and parses them only afterwards."""

    def __init__(self, prompt: list[int] | str, max_tokens: int) -> None:
        fields = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        body = json.dumps(fields | {"stream": True, "stream_options": {"include_usage": True}})
        head = "POST /v1/completions HTTP/1.0\r\nHost: localhost\r\nContent-Type: application/json"
        self._request = f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        self._max_tokens = max_tokens
        self._pieces: list[tuple[float, bytes]] = []
        self._closed = asyncio.Event()

    async def run(self, port: int) -> None:
        self.start = time.perf_counter()
        transport, _ = await asyncio.get_running_loop().create_connection(lambda: self, "127.0.0.1", port)
        try:
            transport.write(self._request)
            await self._closed.wait()
        finally:
            transport.close()

    def data_received(self, data: bytes) -> None:
        self._pieces.append((time.perf_counter(), data))

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed.set()

    def times(self) -> list[float]:
        """Of its tokens."""
        return [when for when, data in self._pieces for _ in range(data.count(b'"finish_reason"'))]

    def check(self) -> None:
        text = b"".join(data for _, data in self._pieces)
        assert b'"completion_tokens":%d,' % self._max_tokens in text, text[-500:]
        assert len(self.times()) == self._max_tokens


async def run_all(port: int, requests: list[tuple[Any, int]]) -> list[Stream]:
    streams = [Stream(*request) for request in requests]
    await asyncio.gather(*(stream.run(port) for stream in streams))
    for stream in streams:
        stream.check()
    return streams


def gaps_of(streams: list[Stream]) -> list[tuple[float, float]]:
    return [pair for stream in streams for pair in itertools.pairwise(stream.times())]


async def time_stall(port: int, folder: Path, work: Workload, prompts: Prompts) -> tuple[float, float]:
    """The others' longest wait for a token while a long text arrives, and its own time to the first."""
    [(ids, _)] = prompts.of([(work.long_prompt, 1)])
    long = Stream(tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).decode(ids), 1)
    others = [Stream(*request) for request in prompts.of(work.bystanders)]
    tasks = [asyncio.create_task(stream.run(port)) for stream in others]

    async def until_each_has_a_token_after(moment: float) -> None:
        while not all(max(stream.times(), default=0) > moment for stream in others):
            assert not any(task.done() for task in tasks), "a stream ended too early"
            await asyncio.sleep(0.05)

    await until_each_has_a_token_after(0)
    await long.run(port)
    long.check()
    await until_each_has_a_token_after(time.perf_counter())
    for task in tasks:
        task.cancel()
    stall = max(end - start for start, end in gaps_of(others) if end > long.start)
    return stall, long.times()[0] - long.start


def percentiles(name: str, seconds: list[float]) -> dict[str, float]:
    cuts = statistics.quantiles(seconds, n=100)
    return {f"{name}_median_ms": cuts[49] * 1e3, f"{name}_p99_ms": cuts[98] * 1e3}


async def time_server(port: int, folder: Path, work: Workload) -> dict[str, float]:
    prompts = Prompts(work)
    _, *lone = [(await run_all(port, prompts.of([work.lone])))[0] for _ in range(1 + REPEATS)]
    per_token = [(each.times()[-1] - each.times()[SHORT - 1]) / (work.lone[1] - SHORT) for each in lone]
    prompts.of([(work.lone[0], SHORT)] * REPEATS)  # Keeps in step with the library's prompts.
    await run_all(port, prompts.of(warm_up_of(work)))
    mixed = await run_all(port, prompts.of(work.mixed))
    seconds = max(each.times()[-1] for each in mixed) - min(each.start for each in mixed)
    stall, long_first = await time_stall(port, folder, work, prompts)
    return {
        "lone_ms_per_token": statistics.median(per_token) * 1e3,
        "lone_first_token_ms": statistics.median(each.times()[0] - each.start for each in lone) * 1e3,
        **percentiles("lone_between_tokens", [end - start for start, end in gaps_of(lone)]),
        "mixed_tokens_per_s": sum(out for _, out in work.mixed) / seconds,
        **percentiles("mixed_first_token", [each.times()[0] - each.start for each in mixed]),
        **percentiles("mixed_between_tokens", [end - start for start, end in gaps_of(mixed)]),
        "long_prompt_stall_ms": stall * 1e3,
        "long_prompt_first_token_ms": long_first * 1e3,
    }


@contextmanager
def serving(folder: Path, device: str) -> Iterator[int]:
    command = [sys.executable, "-m", "samebits", "serve", str(folder), "--port=0", f"--device={device}"]
    with subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            yield int(json.loads(process.stdout.readline())["url"].rpartition(":")[2])
        finally:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a tiny model and short requests, on the CPU")
    work = workload_of(parser.parse_args().tiny)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # A process each, so that each has all of the GPU's memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as process:
            process.submit(write_checkpoint, folder, work).result()
            per_token, seconds = process.submit(time_library, folder, work).result()
        with serving(folder, work.device) as port:
            figures = asyncio.run(time_server(port, folder, work))
    throughput = sum(out for _, out in work.mixed) / seconds
    figures |= {
        "library_lone_ms_per_token": per_token * 1e3,
        "library_mixed_tokens_per_s": throughput,
        "lone_time_over_library": figures["lone_ms_per_token"] / (per_token * 1e3),
        "mixed_throughput_over_library": figures["mixed_tokens_per_s"] / throughput,
    }
    print("figure,value", *(f"{name},{value:.3f}" for name, value in figures.items()), sep="\n")


if __name__ == "__main__":
    main()
