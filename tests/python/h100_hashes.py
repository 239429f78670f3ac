"""Runs `samebits logits` and `samebits run` on a GPU and on the CPU, and records the hashes if all agree."""

import argparse
import hashlib
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

import samebits
from cut_model import VOCABULARY, cut_model
from support.checkpoints import DATA, MODELS, Checkpoint, expected, read_tensors, vector_model
from support.exl3_checkpoints import seeded_llama
from support.hybrid_checkpoints import exl3_hybrid, qwen3_5, qwen3_5_moe, qwen4_exp, wrapped
from support.moe_checkpoints import exl3_per_rank, exl3_qwen2_moe, fused, qwen2_moe, ragged_moe
from support.running import command_json

RECORDS = {
    version: DATA / f"h100_hashes_{version}.json" for version in range(1, samebits.NUMERICS_VERSION + 1)
}
RECORDED = RECORDS[samebits.NUMERICS_VERSION]
CUT = "smollm2-cut"
SEEDED = {
    "exl3-seeded": seeded_llama,
    "moe-ragged-fused": lambda: fused(ragged_moe()),
    "moe-shared": qwen2_moe,
    "moe-shared-exl3": exl3_qwen2_moe,
    "moe-per-rank-exl3": exl3_per_rank,
    "hybrid-qwen3_5": qwen3_5,
    "hybrid-qwen3_5_moe-exl3": lambda: wrapped(exl3_hybrid(qwen3_5_moe())),
    "hybrid-qwen4_exp": lambda: wrapped(fused(qwen4_exp())),
}
VECTOR_MODELS = ["qwen3_moe", "qwen3_moe_fp8", "qwen3-moe-exl3", "qwen4_exp"]
CASES = [
    (model, quant)
    for model in ("llama", "qwen3", CUT, *SEEDED, *VECTOR_MODELS)
    for quant in ([None] if "exl3" in model or "fp8" in model else [None, "fp8"])
]
CPU_CHUNKS = [1024, 7]
GPU_CHUNKS = [1024, 64, 7, 1]
# Long enough to span several cache pages and attention segments.
CUT_TOKENS = [position * 2654435761 % 2**32 % VOCABULARY for position in range(600)]
SEEDED_TOKENS = [token % 256 for token in CUT_TOKENS[:300]]


class Case:
    def __init__(self, model, quant, cut_folder, scratch, numerics=samebits.NUMERICS_VERSION):
        self.name = f"{model} --quant {quant}" if quant else model
        if model == CUT:
            self._folder, tokens = cut_folder, CUT_TOKENS
        elif model in SEEDED:
            self._folder, tokens = SEEDED[model]().save(scratch / model, misalign=1), SEEDED_TOKENS
        else:
            source = vector_model(model) if model in VECTOR_MODELS else MODELS / model
            self._folder, tokens = Checkpoint(source).save(scratch / model), expected(source)[0]
        self._options = ["--numerics", numerics, *(["--quant", quant] if quant else [])]
        self._tokens = scratch / f"{model}.json"
        self._tokens.write_text(json.dumps(tokens))
        self.out = scratch / "logits.safetensors"

    def weights_sha256(self):
        return hashlib.sha256((self._folder / "model.safetensors").read_bytes()).hexdigest()

    def logits(self, device, chunk):
        files = ["--tokens", self._tokens, "--out", self.out]
        return command_json(
            "logits", self._folder, *files, "--chunk", chunk, "--device", device, *self._options
        )

    def run(self, device):
        prompt = ["--prompt", "Why is the sky blue?", "--max-tokens", 48]
        return command_json("run", self._folder, *prompt, "--device", device, *self._options)


def _difference(got, wanted):
    rows = np.flatnonzero((got.view("<u4") != wanted.view("<u4")).any(axis=1))
    if not rows.size:
        return ""
    error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
    return f"DIFFERS in {rows.size} rows from row {rows[0]}, by {error:.2g}"


def _compare(case, gpu):
    """The GPU's results, or None if any run differs from the CPU's first."""
    wanted, agree, variants = None, True, set()
    for device, chunks in (("cpu", CPU_CHUNKS), (gpu, GPU_CHUNKS)):
        for chunk in chunks:
            result = case.logits(device, chunk)
            logits = np.array(read_tensors(case.out)["logits"].array)
            wanted = logits if wanted is None else wanted
            difference = _difference(logits, wanted)
            agree &= not difference
            variants |= {
                f"{op}:{v}" for op, names in result["variants"].items() for v in names if v != "twin"
            }
            print(f"  logits {device:4} chunk {chunk:<4} {result['logits_sha256'][:16]} {difference}")
    on_cpu, on_gpu = case.run("cpu"), case.run(gpu)
    for run in (on_cpu, on_gpu):
        same = (run["tokens"], run["logits_sha256"]) == (on_cpu["tokens"], on_cpu["logits_sha256"])
        agree &= same
        speed = f"{run['tokens_per_second'] or 0:.0f} tokens/s"
        print(f"  run {run['device']:18} {run['logits_sha256'][:16]} {speed} {'' if same else 'DIFFERS'}")
    print("  " + " ".join(sorted(variants)), flush=True)
    hashes = {
        "weights": case.weights_sha256(),
        "logits": result["logits_sha256"],
        "run": on_gpu["logits_sha256"],
    }
    return hashes if agree else None


def _still_recorded(facts):
    """The hashes in the repository, if they are of this GPU and numerics version."""
    recorded = json.loads(RECORDED.read_text()) if RECORDED.exists() else {}
    return recorded["sha256"] if facts.items() <= recorded.items() else {}


def record(out, chosen, cut_folder, gpu="cuda"):
    cases = {}
    with tempfile.TemporaryDirectory() as scratch:
        for model, quant in chosen:
            if model == CUT:
                cut_folder = cut_folder or cut_model(Path(scratch) / CUT)
            case = Case(model, quant, cut_folder, Path(scratch))
            print(case.name)
            try:
                cases[case.name] = _compare(case, gpu)
            except AssertionError as refusal:
                print(f"  {refusal}")
                cases[case.name] = None
            print(f"{'pass' if cases[case.name] else 'FAIL'}: {case.name}", flush=True)
    if failed := [name for name, hashes in cases.items() if hashes is None]:
        print(f"Nothing was recorded, because these failed: {', '.join(failed)}")
        return 1
    facts = {"gpu": samebits._native.gpu_name(0), "numerics_version": samebits.NUMERICS_VERSION}
    out.write_text(json.dumps(facts | {"sha256": _still_recorded(facts) | cases}, indent=2) + "\n")
    print(f"All agree. Wrote {out}")
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RECORDED)
    parser.add_argument("--cut", type=Path, help="a folder from cut_model.py, for a machine that is offline")
    parser.add_argument(
        "--only",
        nargs="+",
        default=[""],
        metavar="TEXT",
        help="run the models with a TEXT in their name; the others keep their hashes",
    )
    arguments = parser.parse_args()
    chosen = [case for case in CASES if any(text in case[0] for text in arguments.only)]
    if "SAMEBITS_VECTORS" not in os.environ:
        print(f"Leaving out {', '.join(VECTOR_MODELS)}, which need SAMEBITS_VECTORS")
        chosen = [case for case in chosen if case[0] not in VECTOR_MODELS]
    if not chosen:
        parser.error(f"--only leaves no model of {', '.join(dict(CASES))}")
    if reason := samebits._native.why_gpu_unusable(0):
        parser.error(reason)
    sys.exit(record(arguments.out, chosen, arguments.cut))
