"""The twins give the bits that an H100 gave."""

import json

import pytest

import samebits
from cut_model import cut_model
from h100_hashes import CASES, CUT, RECORDED, Case


@pytest.mark.parametrize(("model", "quant"), CASES)
def test_the_cpu_gives_the_recorded_hashes(model, quant, tmp_path):
    recorded = json.loads(RECORDED.read_text())
    assert recorded["numerics_version"] == samebits.NUMERICS_VERSION
    case = Case(model, quant, cut_model(tmp_path / CUT) if model == CUT else None, tmp_path)
    hashes = recorded["sha256"][case.name]
    assert case.weights_sha256() == hashes["weights"], "these are not the weights that the H100 ran"
    assert case.logits("cpu", 100)["logits_sha256"] == hashes["logits"]
    assert case.run("cpu")["logits_sha256"] == hashes["run"]
