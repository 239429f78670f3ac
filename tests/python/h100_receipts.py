"""Makes receipts on a GPU with `samebits run`, and keeps them if the CPU confirms them all."""

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path

import samebits
from support.checkpoints import DATA, Checkpoint
from support.hybrid_checkpoints import exl3_hybrid, qwen3_5, qwen3_5_moe, qwen4_exp, wrapped
from support.moe_checkpoints import exl3_qwen2_moe, qwen3_moe
from support.running import command_json

RECEIPTS = DATA / "receipts"
MODELS = {
    "dense": lambda: Checkpoint("qwen3"),
    "moe-fp8": lambda: qwen3_moe().quantize(),
    "moe-exl3": exl3_qwen2_moe,
    "qwen3_5": qwen3_5,
    "qwen3_5_moe-fp8": lambda: wrapped(qwen3_5_moe().quantize()),
    "qwen4_exp-exl3": lambda: wrapped(exl3_hybrid(qwen4_exp())),
}
_SHARED = "A prefix that fills a whole page of the cache, so that it is reused. "
_PROMPTS = [
    {"prompt": _SHARED + "Why?"},
    {"prompt": _SHARED + "How?", "temperature": 1.0, "seed": 2**64 - 1},
    {"prompt": "one two one two one", "temperature": 0.7, "top_k": 20, "top_p": 0.9, "seed": 1},
    {"prompt_tokens": [7], "temperature": 1.3, "top_p": 0.6, "seed": 2, "max_tokens": 9},
]
_BATCH = ["--prompts", "prompts.jsonl", "--max-tokens", 20]
RUNS = {
    "dense-greedy": ["dense", "--prompt", "Why is the sky blue?", "--max-tokens", 70],
    "dense-quantized-drafted": [
        "dense",
        *_BATCH,
        "--quant",
        "fp8",
        "--draft",
        "dense",
        "--draft-tokens",
        "4",
    ],
    "moe-fp8-batched": ["moe-fp8", *_BATCH, "--streams", 3, "--chunk", 32],
    "moe-fp8-sampled": ["moe-fp8", "--prompt", "Hi", "--max-tokens", 32, "--temperature", 0.8, "--seed", 7],
    "moe-exl3-ngram": ["moe-exl3", *_BATCH, "--draft", "ngram", "--draft-tokens", "4"],
    "qwen3_5-drafted": ["qwen3_5", *_BATCH, "--quant", "fp8", "--draft", "qwen3_5", "--draft-tokens", "4"],
    "qwen3_5_moe-fp8-batched": ["qwen3_5_moe-fp8", *_BATCH, "--streams", 3, "--chunk", 32],
    "qwen4_exp-exl3-drafted": ["qwen4_exp-exl3", *_BATCH, "--draft", "qwen3_5", "--draft-tokens", "4"],
}


def record(out, device):
    receipts, confirmed = {}, True
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for name, make in MODELS.items():
            make().save(Path(name))
        Path("prompts.jsonl").write_text("\n".join(map(json.dumps, _PROMPTS)))
        for name, arguments in RUNS.items():
            run = command_json("run", *arguments, "--device", device, "--receipt", "receipt.json")
            receipts[name] = samebits.Receipt.load("receipt.json")
            replay = samebits.replay(receipts[name], device="cpu")
            confirmed &= replay.confirmed
            drafts = "{accepted_tokens} of {drafted_tokens} drafts accepted".format(**run)
            print(
                f"{'pass' if replay else 'FAIL'}: {name} on {run['gpu'] or 'the CPU'}, {drafts}", flush=True
            )
            for difference in replay.differences:
                print(f"  {difference.message}")
    if not confirmed:
        print("Nothing was recorded.")
        return 1
    out.mkdir(parents=True, exist_ok=True)
    for name, receipt in receipts.items():
        receipt.save(out / f"{name}.json")
    print(f"The CPU confirms them all. Wrote {out}")
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a folder")
    arguments = parser.parse_args()
    if reason := samebits._native.why_gpu_unusable(0):
        parser.error(reason)
    sys.exit(record(arguments.out, "cuda"))
