"""Makes receipts on a GPU with `samebits run`, and keeps them if the CPU confirms them all."""

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path

import samebits
from support.checkpoints import DATA, Checkpoint
from support.flash_checkpoints import FlashCheckpoint
from support.hybrid_checkpoints import exl3_hybrid, qwen3_5, qwen3_5_moe, qwen4_exp, wrapped
from support.latent_checkpoints import deepseek_v3, deepseek_v32, glm_moe_dsa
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
    "deepseek_v3": deepseek_v3,
    "deepseek_v32": deepseek_v32,
    "glm_moe_dsa-exl3": lambda: glm_moe_dsa().in_exl3(".experts."),
    "mimo_v2": lambda: FlashCheckpoint("mimo_v2"),
    "mimo_v2_flash": lambda: FlashCheckpoint("mimo_v2_flash"),
    "glm5_next": lambda: FlashCheckpoint("glm5_next"),
    "deepseek_v4-exl3": lambda: FlashCheckpoint("deepseek_v4").slice_groups().in_exl3(),
    "deepseek_v4_fp4": lambda: FlashCheckpoint("deepseek_v4_fp4"),
}
_SHARED = "A prefix that fills a whole page of the cache, so that it is reused. "
_PROMPTS = [
    {"prompt": _SHARED + "Why?"},
    {"prompt": _SHARED + "How?", "temperature": 1.0, "seed": 2**64 - 1},
    {"prompt": "one two one two one", "temperature": 0.7, "top_k": 20, "top_p": 0.9, "seed": 1},
    {"prompt_tokens": [7], "temperature": 1.3, "top_p": 0.6, "seed": 2, "max_tokens": 9},
]
_BATCH = ["--prompts", "prompts.jsonl", "--max-tokens", 20]
FIRST_RUNS = {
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
# The first prompt crosses every window, block and compressor.
_IDS = [
    {"prompt_tokens": [position * 37 % 101 for position in range(140)]},
    {"prompt_tokens": [5, 6, 7, 5, 6], "temperature": 1.0, "seed": 3},
]
_OF_IDS = ["--prompts", "ids.jsonl", "--max-tokens", 12, "--chunk", 48]
_HEAD = ["--draft", "mtp", "--draft-tokens", "3"]
RUNS = FIRST_RUNS | {
    "deepseek_v3-fp8-drafted": ["deepseek_v3", *_OF_IDS, "--quant", "fp8", *_HEAD],
    "deepseek_v32-fp8-cache": ["deepseek_v32", *_OF_IDS, "--cache", "fp8"],
    "glm_moe_dsa-exl3-nvfp4-cache": ["glm_moe_dsa-exl3", *_OF_IDS, "--cache", "nvfp4", *_HEAD],
    "mimo_v2-drafted": ["mimo_v2", *_OF_IDS, *_HEAD],
    "mimo_v2_flash-fp8-cache": ["mimo_v2_flash", *_OF_IDS, "--cache", "fp8"],
    "glm5_next-drafted": ["glm5_next", *_OF_IDS, *_HEAD],
    "deepseek_v4-exl3": ["deepseek_v4-exl3", *_OF_IDS],
    "deepseek_v4_fp4-drafted": ["deepseek_v4_fp4", *_OF_IDS, *_HEAD],
}


def record(out, device):
    receipts, confirmed = {}, True
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for name, make in MODELS.items():
            make().save(Path(name))
        for name, prompts in (("prompts", _PROMPTS), ("ids", _IDS)):
            Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, prompts)))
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
