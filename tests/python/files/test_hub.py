"""Models from the hub, through the real client."""

import json
import time

import pytest

import samebits
from samebits.files import hub_snapshot
from support.checkpoints import Checkpoint
from support.fake_hub import commit_of
from support.running import command_json

MODEL = "some/model"


@pytest.fixture
def main(hub, tmp_path):
    hub.branches["main"] = folder = Checkpoint("llama").save(tmp_path / "main")
    (folder / "chat_template.jinja").write_text("<{{ messages[0].content }}>")
    return folder


def assert_is_whole(llm):
    assert llm._prompt_text(llm.encode("a")) == "<a>"


def test_a_receipt_replays_on_its_commit_after_the_branch_has_moved(hub, main, tmp_path):
    hub.branches["4.00bpw"] = Checkpoint("qwen3").save(tmp_path / "pack", shards=2)
    path = tmp_path / "receipt"
    run = command_json(
        "run", MODEL, "--revision", "4.00bpw", "--prompt", "a", "--max-tokens", 2, "--receipt", path
    )
    assert run["architecture"] == "qwen3"
    result = command_json("replay", path)
    assert (result["confirmed"], result["model"], result["commit"]) == (True, MODEL, commit_of("4.00bpw"))
    assert samebits.LLM(MODEL).info.architecture == "llama"


def test_an_unknown_revision_is_named(main):
    with pytest.raises(samebits.InvalidArgument, match=r"Revision Not Found.*typo"):
        samebits.LLM(MODEL, revision="typo")


@pytest.mark.parametrize("status", [None, 429, 503])
def test_a_cached_model_loads_whatever_the_hub_does(status, hub, main, monkeypatch):
    samebits.LLM(MODEL)
    monkeypatch.setattr(hub_snapshot, "_SECONDS_TO_ANSWER", 0.2)
    hub.statuses["*"], start = status, time.monotonic()
    assert_is_whole(samebits.LLM(MODEL))
    assert time.monotonic() - start < 5


@pytest.mark.parametrize("name", ["*", "chat_template.jinja", "tokenizer.json"])
def test_a_failure_is_never_taken_for_a_missing_file(name, hub, main, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # The client backs off before it gives up.
    for hub.statuses in ({name: 429}, {"*": 429}):
        with pytest.raises(samebits.InvalidArgument, match="429"):
            samebits.LLM(MODEL)
    hub.statuses = {}
    assert_is_whole(samebits.LLM(MODEL))


def test_a_stale_index_is_passed_over(hub, main):
    (main / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": "gone.safetensors"}}))
    assert_is_whole(samebits.LLM(MODEL))
