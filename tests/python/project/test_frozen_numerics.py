"""Numerics versions are frozen: other tests hold the twins to the records, and these pin the records."""

import json
from pathlib import Path

import pytest

import samebits
from h100_hashes import RECORDS

ROOT = Path(__file__).parents[3]


def recorded_hashes(version):
    ops = json.loads((ROOT / "contract/records/h100-hashes.json").read_text())[f"numerics version {version}"]
    models = json.loads(RECORDS[version].read_text())
    assert models["numerics_version"] == version
    return ops | {
        f"{model}/{kind}": digest for model, each in models["sha256"].items() for kind, digest in each.items()
    }


def frozen_starts(version):
    lines = (ROOT / f"tests/python/numerics_{version}.txt").read_text().splitlines()
    return {name: start for start, name in (line.split(" ", 1) for line in lines if not line.startswith("#"))}


@pytest.mark.parametrize("version", RECORDS)
def test_no_frozen_hash_was_changed_or_dropped(version):
    recorded = recorded_hashes(version)
    frozen = frozen_starts(version)
    assert [name for name, start in frozen.items() if not recorded.get(name, "").startswith(start)] == []


def test_every_op_has_frozen_hashes():
    frozen = {name.split("/")[0] for version in RECORDS for name in frozen_starts(version)}
    assert set(samebits._native.OP_NAMES) - frozen == set()
