"""The CPU and the GPU confirm the receipts that an H100 wrote."""

import pytest

import samebits
from h100_receipts import FIRST_RUNS, MODELS, RECEIPTS, RUNS

FOLDERS = {"": FIRST_RUNS, "format-2": FIRST_RUNS, "numerics-2": RUNS}
PROMISED = {RECEIPTS / folder / f"{name}.json" for folder, runs in FOLDERS.items() for name in runs}


@pytest.mark.parametrize(
    "path", sorted({*PROMISED, *RECEIPTS.rglob("*.json")}), ids=lambda path: str(path.relative_to(RECEIPTS))
)
def test_a_device_confirms_a_receipt(path, device, tmp_path):
    receipt = samebits.Receipt.load(path)
    folder = MODELS[receipt.model]().save(tmp_path)
    assert samebits.replay(receipt, folder, device=device).differences == []
