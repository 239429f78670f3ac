"""Records what transformers computes in fp32 for the checkpoints of hybrid_checkpoints.py.

Needs the `transformers` extra. It first checks that transformers saves the very tensors that we make, and
afterwards that every kind of weight matters.
"""

import contextlib
import random
import re
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from support.checkpoints import Stored, read_tensors, write_tensors
from support.hybrid_checkpoints import BOUND, EOS, HYBRIDS, KEPT_COLUMNS, expected_path, wrapped
from support.reference import relative_error

LENGTH = 80
EOS_POSITIONS = (20, 49)  # N-grams start afresh after them.
LEAST_MARGIN = 0.12  # Between the last expert or block that is chosen and the next.


def load(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def check_layout(network, checkpoint, folder):
    network.save_pretrained(folder)
    saved = read_tensors(folder / "model.safetensors")
    theirs = {name.replace("language_model.", ""): tensor for name, tensor in saved.items()}
    assert theirs.keys() == checkpoint.tensors.keys(), theirs.keys() ^ checkpoint.tensors.keys()
    for name, tensor in checkpoint.tensors.items():
        np.testing.assert_array_equal(theirs[name].values, tensor.values, name)
    unknown = checkpoint.config.keys() - type(network.config)().to_dict().keys()
    assert not unknown, unknown


@contextlib.contextmanager
def selections():
    """Collects each call of torch.topk: a router's has a row for each token, and an indexer's is one row."""
    calls, topk = [], torch.topk

    def spy(values, k, dim):
        calls.append((values, k))
        return topk(values, k, dim)

    torch.topk = torch.Tensor.topk = spy
    try:
        yield calls
    finally:
        torch.topk = topk
        del torch.Tensor.topk


def _choose(scores, k):
    """The best k, ascending, and their lead over the rest."""
    order = np.argsort(-scores)
    return sorted(order[:k]), scores[order[k - 1]] - scores[order[k]] if k < len(scores) else np.inf


def run(network, tokens):
    """The logits, experts and blocks, and each position's least margin."""
    with selections() as calls, torch.inference_mode():
        logits = network(torch.tensor([tokens]), use_cache=False).logits[0].double().numpy()
    result, margins = {"logits": logits}, np.full(len(tokens), np.inf)
    routers = [(values.log().numpy(), k) for values, k in calls if values.ndim == 2]
    if routers:
        choices = [[_choose(rows[t], k) for rows, k in routers] for t in range(len(tokens))]
        result["experts"] = np.array([[ids for ids, _ in row] for row in choices])
        margins = np.array([min(margin for _, margin in row) for row in choices])
    if rows := [(values.numpy(), k) for values, k in calls if values.ndim == 1]:
        ratio = network.config.indexer_compress_ratio
        choosing = len(tokens) - ratio + 1
        blocks = np.full((len(tokens), len(rows) // choosing, network.config.indexer_budget // ratio), -1)
        for index, (scores, k) in enumerate(rows):
            position = index % choosing + ratio - 1
            blocks[position, index // choosing, :k], margin = _choose(scores, k)
            margins[position] = min(margins[position], margin)
        result["blocks"] = blocks
    return result, margins


def clear_tokens(network):
    """Tokens for which rounding cannot change a choice."""
    generator, tokens, failures = random.Random(0), [], 0
    while len(tokens) < LENGTH:
        ahead = range(len(tokens), min(len(tokens) + 8, LENGTH))
        tried = tokens + [EOS if t in EOS_POSITIONS else 3 + int(generator.random() * 249) for t in ahead]
        close = np.flatnonzero(run(network, tried)[1][len(tokens) :] < LEAST_MARGIN)
        kept = len(tokens) + close[0] if close.size else len(tried)
        failures = failures + 1 if kept == len(tokens) else 0
        tokens = tried[: kept - 1 if failures > 20 or (failures and kept in EOS_POSITIONS) else kept]
    return tokens


def least_effect(network, tokens, logits):
    """The least error from making one kind of weight constant, and that kind."""
    kinds, errors = {}, {}
    for name, parameter in network.named_parameters():
        kinds.setdefault(re.sub(r"\d+\.", "", name), []).append(parameter.data)
    for kind, weights in kinds.items():
        originals = [weight.clone() for weight in weights]
        for weight in weights:
            weight.fill_(1 if kind.endswith("linear_attn.norm.weight") else 0)
        errors[kind] = relative_error(run(network, tokens)[0]["logits"][:, KEPT_COLUMNS], logits)
        for weight, original in zip(weights, originals, strict=True):
            weight.copy_(original)
    return min((error, kind) for kind, error in errors.items())


def record(make, scratch):
    network = load(make().save(scratch / "plain"))
    check_layout(network, make(), scratch / "saved")
    tokens = clear_tokens(network)
    result, _ = run(network, tokens)
    logits = result.pop("logits")[:, KEPT_COLUMNS]

    def error_of(other):
        with torch.inference_mode():
            return relative_error(
                other(torch.tensor([tokens])).logits[0, :, KEPT_COLUMNS].double().numpy(), logits
            )

    assert error_of(load(wrapped(make()).save(scratch / "wrapped"))) < 1e-5
    effect, kind = least_effect(network, tokens, logits)
    in_bf16 = error_of(load(scratch / "plain", torch.bfloat16))
    print(f"{make.__name__}: {in_bf16:.3f} in bf16; {effect:.3f} without {kind}", flush=True)
    assert effect > 1.5 * BOUND
    tensors = {"input_ids": Stored.of("I32", tokens), "logits": Stored.of("F32", logits)}
    write_tensors(
        expected_path(make), tensors | {name: Stored.of("I16", ids) for name, ids in result.items()}
    )


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    for make in HYBRIDS:
        with tempfile.TemporaryDirectory() as scratch:
            record(make, Path(scratch))
