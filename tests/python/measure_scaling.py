"""Prints the table in docs/engine.md: measure_scaling.py [TEXT], for the rows whose names contain TEXT."""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from support.running import COMMAND
from support.small_checkpoints import small_dense, small_hybrid

REPEATS = 3
# A child's peak starts at its parent's size, so a small one stands in between.
MEASURE = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)
sys.exit(status != 0)
"""


def ids(count):
    return random.choices(range(3, 256), k=count)


def run_prompts(model, prompts, max_tokens, *options):
    Path("prompts.jsonl").write_text("".join(f"{json.dumps(prompt)}\n" for prompt in prompts))
    return ["run", model, "--prompts", "prompts.jsonl", "--max-tokens", max_tokens, "--ignore-eos", *options]


def queue(count):
    prompts = (ids(random.randint(1, 16)) for _ in range(count))
    return run_prompts("dense", prompts, 4, "--receipt", "receipt.json")


def receipt(count):
    measure(queue(count))
    return ["replay", "receipt.json"]


def batch(count):
    return run_prompts("hybrid", (ids(16) for _ in range(count)), 64, "--streams", count)


def tokens_file(count):
    Path("tokens.json").write_text(json.dumps(ids(count)))
    return ["logits", "dense", "--tokens", "tokens.json", "--out", "logits.safetensors"]


def answer(count):
    return ["run", "dense", "--prompt", "Hi", "--max-tokens", count, "--ignore-eos", "--draft", "ngram"]


def text_file(count):
    Path("text.txt").write_text("".join(random.choices("abcdefgh ", k=count)))
    return ["kld", "dense", "dense", "--text", "text.txt", "--positions", count, "--window", 128]


def shards(count):
    return [
        "run",
        small_dense(layers=count).save(Path(f"deep{count}"), count),
        "--prompt",
        "Hi",
        "--max-tokens",
        1,
    ]


CASES = {
    "prompts in a file, with a receipt": (queue, 2000),
    "generations in a receipt to replay": (receipt, 2000),
    "streams of a hybrid": (batch, 50),
    "characters of text for `kld`": (text_file, 10_000),
    "shards, and layers of nine tensors": (shards, 100),
    "tokens of context for `logits`": (tokens_file, 2000),
    "tokens of an answer, with n-gram drafts": (answer, 1000),
}


def measure(arguments):
    """CPU seconds and peak resident megabytes."""
    line = [sys.executable, "-c", MEASURE, *COMMAND, *map(str, arguments), "--device", "cpu"]
    result = subprocess.run(line, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert result.returncode == 0, result.stderr
    return [float(figure) for figure in result.stdout.split()]


def least(arguments):
    return map(min, zip(*(measure(arguments) for _ in range(REPEATS)), strict=True))


def main(wanted=""):
    random.seed(0)
    small_dense().save(Path("dense"))
    small_hybrid().save(Path("hybrid"))
    print("| what grows | sizes | CPU seconds | peak MB |\n|---|---|---|---|")
    for name, (arguments_for, size) in CASES.items():
        if wanted in name:
            sizes = [2, size, 10 * size]
            seconds, megabytes = zip(*(least(arguments_for(each)) for each in sizes), strict=True)
            columns = zip([sizes, seconds, megabytes], [",", ".2f", ".0f"], strict=True)
            cells = [" / ".join(format(figure, style) for figure in column) for column, style in columns]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(*sys.argv[1:])
