"""Runs `samebits logits` and `samebits run` on a GPU and on the CPU, and records the hashes if all agree."""

import argparse
import hashlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import samebits
from checkpoints import DATA, MODELS, Checkpoint, expected, read_tensors
from cut_model import VOCABULARY, cut_model
from exl3_checkpoints import seeded_llama
from running import command_json

RECORDED = DATA / "h100_hashes.json"
CUT = "smollm2-cut"
EXL3 = "exl3-seeded"
CASES = [(model, quant) for model in ("llama", "qwen3", CUT) for quant in (None, "fp8")] + [(EXL3, None)]
CPU_CHUNKS = [1024, 7]
GPU_CHUNKS = [1024, 64, 7, 1]
# Long enough to span several cache pages and attention segments.
CUT_TOKENS = [position * 2654435761 % 2**32 % VOCABULARY for position in range(600)]
EXL3_TOKENS = [token % 256 for token in CUT_TOKENS[:300]]


class Case:
    def __init__(self, model, quant, cut_folder, scratch):
        self.name = f"{model} --quant {quant}" if quant else model
        if model == CUT:
            self._folder, tokens = cut_folder, CUT_TOKENS
        elif model == EXL3:
            self._folder, tokens = seeded_llama().save(scratch / model, misalign=1), EXL3_TOKENS
        else:
            self._folder, tokens = Checkpoint(MODELS / model).save(scratch / model), expected(model)[0]
        self._quant = ["--quant", quant] if quant else []
        self._tokens = scratch / f"{model}.json"
        self._tokens.write_text(json.dumps(tokens))
        self.out = scratch / "logits.safetensors"

    def weights_sha256(self):
        return hashlib.sha256((self._folder / "model.safetensors").read_bytes()).hexdigest()

    def logits(self, device, chunk):
        files = ["--tokens", self._tokens, "--out", self.out]
        return command_json(
            "logits", self._folder, *files, "--chunk", chunk, "--device", device, *self._quant
        )

    def run(self, device):
        prompt = ["--prompt", "Why is the sky blue?", "--max-tokens", 48]
        return command_json("run", self._folder, *prompt, "--device", device, *self._quant)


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


def record(out, cut_folder, gpu="cuda"):
    cases = {}
    with tempfile.TemporaryDirectory() as scratch:
        cut_folder = cut_folder or cut_model(Path(scratch) / CUT)
        for model, quant in CASES:
            case = Case(model, quant, cut_folder, Path(scratch))
            print(case.name)
            cases[case.name] = _compare(case, gpu)
    if differing := [name for name, hashes in cases.items() if hashes is None]:
        print(f"Nothing was recorded, because these differ: {', '.join(differing)}")
        return 1
    facts = {"gpu": samebits._native.gpu_name(0), "numerics_version": samebits.NUMERICS_VERSION}
    out.write_text(json.dumps(facts | {"sha256": cases}, indent=2) + "\n")
    print(f"All agree. Wrote {out}")
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RECORDED)
    parser.add_argument("--cut", type=Path, help="a folder from cut_model.py, for a machine that is offline")
    arguments = parser.parse_args()
    if reason := samebits._native.why_gpu_unusable(0):
        parser.error(reason)
    sys.exit(record(arguments.out, arguments.cut))
