"""The chart and the table of figures follow from the recorded results."""

import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).resolve().parents[3]
draw = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/draw_speed.py")))


def test_the_committed_figures_are_current():
    documents = draw.documents(ROOT)
    assert (ROOT / draw.CHART).exists() == (draw.CHART in documents)
    for path, content in documents.items():
        assert (ROOT / path).read_text() == content, "run scripts/draw_speed.py"


def documents_from(root, second_card):
    (root / draw.RESULTS).parent.mkdir(parents=True)
    (root / draw.PAGE).parent.mkdir()
    shutil.copy(ROOT / draw.PAGE, root / draw.PAGE)
    (root / draw.PEERS).write_text(
        "case,peer,version,peer_us,cublaslt_us\nop/x,A&B,1,8,10\nop/y,A&B,1,9,10\nop/unrun,C,1,9,\n"
    )
    (root / draw.RESULTS).write_text(
        "case,us,cublaslt_us,share_of_limit,family,card\n"
        f"op/x,1,10,0.8,ops,Card\nop/y,18,11,0.2,ops,{second_card}\n"
    )
    return draw.documents(root)


def test_the_figures_are_geometric_means_and_worst_cases(tmp_path):
    documents = documents_from(tmp_path, "Card")
    assert "| `ops` | 2 | A&B 1 | 2.00x | 0.50x at `y` | 2.47x | 40% |" in documents[draw.PAGE]
    assert "1 of 2 in `ops`" in documents[draw.PAGE]
    dots = ElementTree.fromstring(documents[draw.CHART]).findall("{*}circle")
    fast, slow = (float(dot.get("cx")) for dot in dots)
    assert draw.LEFT < slow < fast < draw.RIGHT


def test_results_of_two_cards_are_refused(tmp_path):
    with pytest.raises(SystemExit, match="mixes results"):
        documents_from(tmp_path, "Other")


def test_whole_models_stand_beside_transformers_on_the_same_card():
    common = {"family": "model_moe", "card": "Card", "us": "2000", "other_device_bytes": "1500000000"}
    results = [
        {"case": "model/m_exl3_b4_decode_b1", "tokens_per_s": "500", "share_of_limit": "0.8", **common},
        {"case": "model/m_fp8_prefill_8", "tokens_per_s": "4000", "share_of_limit": "0.2", **common},
    ]
    versions = {"transformers": "5", "torch": "2"}
    baseline = [
        {"case": "m_decode_b1", "tokens_per_s": "30", "card": "Card", **versions},
        {"case": "m_prefill_8", "tokens_per_s": "70", "card": "Other", **versions},
    ]
    table = draw.models(results, baseline)
    assert "| `m_exl3_b4_decode_b1` | 2.00 | 500 | 80% | 30 | 1.50 |" in table
    assert "| `m_fp8_prefill_8` | 2.00 | 4,000 | 20% |  | 1.50 |" in table
    assert "40% in `model_moe`" in table


def test_the_engine_stands_beside_both_modes_of_vllm():
    results = [{"case": f"engine/{name}", "us": "2000", "tokens_per_s": "16000"} for name in "ab"]
    table = draw.engine(results, [{"case": "engine/a", "default_us": "1000", "batch_invariant_us": "3000"}])
    assert "| `a` | 2.00 | 16,000 | 0.50x | 1.50x |" in table
    assert "| `b` | 2.00 | 16,000 |  |  |" in table
