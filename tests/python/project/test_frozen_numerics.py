"""Numerics version 1 is frozen: other tests hold the twins to the records, and these pin the records."""

import json
from pathlib import Path

import samebits

ROOT = Path(__file__).parents[3]
FROZEN = ROOT / "tests/python/numerics_1.txt"


def recorded_hashes():
    ops = json.loads((ROOT / "contract/records/h100-hashes.json").read_text())["numerics version 1"]
    models = json.loads((ROOT / "tests/data/h100_hashes.json").read_text())
    assert models["numerics_version"] == 1
    return ops | {
        f"{model}/{kind}": digest for model, each in models["sha256"].items() for kind, digest in each.items()
    }


def frozen_starts():
    lines = [line for line in FROZEN.read_text().splitlines() if not line.startswith("#")]
    return {name: start for start, name in (line.split(" ", 1) for line in lines)}


def test_no_frozen_hash_was_changed_or_dropped():
    recorded = recorded_hashes()
    changed = [
        name for name, start in frozen_starts().items() if not recorded.get(name, "").startswith(start)
    ]
    assert changed == []


def test_every_op_has_frozen_hashes():
    assert set(samebits._native.OP_NAMES) - {name.split("/")[0] for name in frozen_starts()} == set()
