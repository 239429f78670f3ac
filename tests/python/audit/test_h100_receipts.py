"""The CPU and the GPU confirm the receipts that an H100 wrote."""

import pytest

import samebits
from h100_receipts import MODELS, RECEIPTS, RUNS


@pytest.mark.parametrize("stored", ["", "format-2", "numerics-2"])
@pytest.mark.parametrize("name", sorted({*RUNS, *(path.stem for path in RECEIPTS.rglob("*.json"))}))
def test_a_device_confirms_a_receipt(name, stored, device, tmp_path):
    receipt = samebits.Receipt.load(RECEIPTS / stored / f"{name}.json")
    folder = MODELS[receipt.model]().save(tmp_path)
    assert samebits.replay(receipt, folder, device=device).differences == []
