"""The twins and the kernels give the bits that an H100 gave, in each numerics version."""

import json

import pytest

from cut_model import cut_model
from h100_hashes import CASES, CUT, RECORDS, Case


@pytest.mark.parametrize("numerics", RECORDS)
@pytest.mark.parametrize(("model", "quant"), CASES)
def test_a_device_gives_the_recorded_hashes(model, quant, numerics, device, tmp_path):
    recorded = json.loads(RECORDS[numerics].read_text())
    assert recorded["numerics_version"] == numerics
    case = Case(model, quant, cut_model(tmp_path / CUT) if model == CUT else None, tmp_path, numerics)
    hashes = recorded["sha256"][case.name]
    assert case.weights_sha256() == hashes["weights"], "these are not the weights that the H100 ran"
    assert case.logits(device, 100)["logits_sha256"] == hashes["logits"]
    assert case.run(device)["logits_sha256"] == hashes["run"]
