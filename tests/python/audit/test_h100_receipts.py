"""The CPU confirms the receipts that an H100 wrote."""

import pytest

import samebits
from h100_receipts import MODELS, RECEIPTS, RUNS


@pytest.mark.parametrize("stored", [RECEIPTS, RECEIPTS / "format-2"], ids=["format 1", "format 2"])
@pytest.mark.parametrize("name", sorted({*RUNS, *(path.stem for path in RECEIPTS.rglob("*.json"))}))
def test_the_cpu_confirms_a_receipt(name, stored, tmp_path):
    receipt = samebits.Receipt.load(stored / f"{name}.json")
    folder = MODELS[receipt.model]().save(tmp_path)
    assert samebits.replay(receipt, folder, device="cpu").differences == []
