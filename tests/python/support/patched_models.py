"""Tiny models for the tests of samebits.transformers, and ways to run them."""

import functools

import torch
import transformers

import samebits.transformers
from support.checkpoints import Checkpoint, words
from support.moe_checkpoints import as_exl3, qwen3_moe

# The longest passes attention's first tile.
SEQUENCES = [(words(f"sequence {n}", n) % 250).tolist() for n in (70, 9, 1)]


def llama():
    return Checkpoint("llama")


def qwen3():
    return Checkpoint("qwen3")


@functools.cache
def fp8(make):
    return lambda: make().quantize()


def exl3_moe():
    return as_exl3(qwen3_moe())


def load(folder, device="cpu", **options):
    return samebits.transformers.from_pretrained(folder, device=device, **options)


def load_unpatched(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def padded(sequences, side, device="cpu"):
    width = max(map(len, sequences))

    def pad(row, filler):
        gap = [filler] * (width - len(row))
        return gap + row if side == "left" else row + gap

    rows = {
        "input_ids": [pad(s, 7) for s in sequences],
        "attention_mask": [pad([1] * len(s), 0) for s in sequences],
    }
    return {name: torch.tensor(values, device=device) for name, values in rows.items()}


def alone(model, tokens=SEQUENCES[1]):
    return model(torch.tensor([tokens], device=model.device)).logits[0].cpu().numpy()
