"""Cuts the real model down to its first layers and vocabulary rows, 26 MB: python cut_model.py FOLDER"""

import json
import shutil
import sys
from pathlib import Path

import tokenizers

from samebits.files.hub import locate
from support.checkpoints import REAL_MODEL, Checkpoint

LAYERS = 3
VOCABULARY = 4096


def _cut_tokenizer(source):
    description = json.loads((source / "tokenizer.json").read_text("utf-8"))
    model = description["model"]
    model["vocab"] = {token: id_ for token, id_ in model["vocab"].items() if id_ < VOCABULARY}
    pairs = (merge.split(" ") for merge in model["merges"])
    model["merges"] = [
        f"{a} {b}" for a, b in pairs if all(token in model["vocab"] for token in (a, b, a + b))
    ]
    return tokenizers.Tokenizer.from_str(json.dumps(description))


def cut_model(folder):
    source = locate(REAL_MODEL).folder
    checkpoint = Checkpoint(source)
    checkpoint.config |= {"num_hidden_layers": LAYERS, "vocab_size": VOCABULARY}
    checkpoint.tensors = {
        name: tensor
        for name, tensor in sorted(checkpoint.tensors.items())
        if not name.startswith("model.layers.") or int(name.split(".")[2]) < LAYERS
    }
    embedding = checkpoint.tensors["model.embed_tokens.weight"]
    embedding.array = embedding.array[:VOCABULARY]
    checkpoint.tokenizer = _cut_tokenizer(source)
    checkpoint.save(folder)
    shutil.copyfile(source / "tokenizer_config.json", folder / "tokenizer_config.json")
    return folder


if __name__ == "__main__":
    cut_model(Path(sys.argv[1]))
