"""Files that are damaged, too large, or no files at all get a refusal in one line, at little cost."""

import importlib.util
import json
import os
import tracemalloc
from pathlib import Path

import pytest

import samebits
from samebits.files.model_files import BESIDE_TOKENIZER
from support.checkpoints import Checkpoint
from support.running import assert_refused

FUZZ = Path(__file__).parents[3] / "fuzz"
INDEX = "model.safetensors.index.json"
READ_IN_PYTHON = [
    name
    for name in ("config.json", "generation_config.json", "tokenizer.json", *BESIDE_TOKENIZER)
    if name != "config.json"
]


def make_sparse(path, start=b"{", size=2**31):
    path.write_bytes(start)
    os.truncate(path, size)


@pytest.fixture
def folder(tmp_path):
    return Checkpoint("llama").save(tmp_path / "model", shards=2)


def assert_run_is_refused(capsys, folder, cause):
    assert_refused(capsys, ["run", folder, "--prompt", "Hi", "--max-tokens", 1, "--device", "cpu"], cause)


@pytest.mark.parametrize("name", ["config.json", INDEX, "model-1.safetensors", *READ_IN_PYTHON])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (os.mkfifo, "it is not a regular file"),
        (os.mkdir, "it is not a regular file"),
        (lambda path: path.symlink_to("/dev/zero"), "it is not a regular file"),
        (lambda path: path.symlink_to("absent"), "No such file"),
        (lambda path: path.symlink_to(path.name), "Too many levels"),
    ],
    ids=["pipe", "folder", "device", "dangling", "loop"],
)
def test_what_is_no_file(name, make, cause, folder, capsys):
    (folder / name).unlink(missing_ok=True)
    make(folder / name)
    assert_run_is_refused(capsys, folder, f"{name}: {cause}")


@pytest.mark.parametrize("name", ["config.json", INDEX, *READ_IN_PYTHON])
def test_a_model_file_past_the_limit(name, folder, capsys):
    make_sparse(folder / name)
    assert_run_is_refused(capsys, folder, f"{name} is larger than 100000000 bytes")


CROWDED = b'{"a":[' + b"[]," * 2_000_000 + b"0]}"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", CROWDED, "holds more than 500000 values"),
        ("tokenizer_config.json", CROWDED, "holds more than 1000000 values"),
        ("tokenizer_config.json", b'{"a":' * 100_000, "is not valid JSON"),
        (
            "tokenizer_config.json",
            b'{"added_tokens_decoder": {"5": {}}}',
            "decoder.5.content: Field required",
        ),
        (
            "tokenizer_config.json",
            b'{"additional_special_tokens": "a"}',
            "tokens: Input should be a valid list",
        ),
        ("added_tokens.json", b'{"a": "b"}', "added_tokens.json: a: Input should be a valid integer"),
        ("chat_template.json", b'{"chat_template": 5}', "chat_template.json: chat_template must be text"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        ("tokenizer.json", b'{"model": {', "tokenizer.json: EOF while parsing"),
        ("chat_template.jinja", "Hi".encode("utf-16"), "is not UTF-8 text"),
        (INDEX, b'{"weight_map":{' + b'"name":"shard",' * 100_000, "as in a truncated file"),
        (INDEX, b'{"weight_map":{}}', "has no weight_map"),
        (INDEX, b'{"weight_map":{"x":"' + b"a" * 5000 + b'"}}', "not a file inside the model's folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_model_file(name, content, cause, folder, capsys):
    (folder / name).write_bytes(content)
    assert_run_is_refused(capsys, folder, cause)


@pytest.mark.parametrize("name", READ_IN_PYTHON)
def test_ids_need_no_file_of_text(name, folder):
    before = samebits.LLM(folder)
    (folder / name).write_bytes(b"\xff")
    llm = samebits.LLM(folder)
    assert llm.score([1, 2, 3]).logprobs == before.score([1, 2, 3]).logprobs
    if name.startswith(("added_tokens", "chat_template")):  # The others may name a stop token.
        assert llm.generate([1, 2], 3)[0].text == before.generate([1, 2], 3)[0].text


@pytest.mark.parametrize(
    "change",
    [
        {"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "absent"}},
        {
            "post_processor": {  # The library panics at this.
                "type": "TemplateProcessing",
                "single": [{"SpecialToken": {"id": "absent", "type_id": 0}}],
                "pair": [],
                "special_tokens": {},
            }
        },
    ],
    ids=["error", "panic"],
)
def test_a_tokenizer_that_fails_only_in_use(change, folder, capsys):
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert_run_is_refused(capsys, folder, "tokenizer.json cannot encode the prompt")


@pytest.mark.parametrize(
    ("command", "start", "size", "cause"),
    [
        (["replay"], b"{", 2**31, "is larger than 1000000000 bytes"),
        (["replay"], b"\x98\x08\0\0\0\0\0\0{", 900_000_000, "is not a receipt"),
        (["run", "model", "--prompts"], b"Hi", 2**31, "is larger than 100000000 bytes"),
        (["logits", "model", "--out", "out", "--tokens"], b"[1, 2, 3, 4", 2**31, "is larger than 100000000"),
    ],
    ids=["receipt", "weights as a receipt", "prompts", "tokens"],
)
def test_a_large_file_is_refused_unread(command, start, size, cause, folder, capsys, monkeypatch):
    monkeypatch.chdir(folder.parent)
    make_sparse(Path("large"), start, size)
    tracemalloc.start()
    try:
        assert_refused(capsys, [*command, "large"], cause)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("shard", "cause"),
    [("../x", "not a file inside the model's folder"), ("*", r"fetching its \* from the hub")],
)
def test_an_index_from_the_hub_that_misleads(shard, cause, folder, hub):
    (folder / INDEX).write_text(json.dumps({"weight_map": {"x": shard}}))
    (folder / "model.safetensors").unlink(missing_ok=True)
    hub.branches["main"] = folder
    with pytest.raises(samebits.InvalidArgument, match=cause):
        samebits.LLM("some/model", device="cpu")
    assert [name for name in hub.fetched if not name.endswith((".json", "*"))] == []


@pytest.mark.parametrize("target", ["receipt", "prompts", "tokens", "request"])
def test_fuzz_seeds_are_accepted_whole_and_refused_when_cut_short(target, tmp_path):
    spec = importlib.util.spec_from_file_location("python_targets", FUZZ / "python_targets.py")
    spec.loader.exec_module(targets := importlib.util.module_from_spec(spec))
    seeds = [path.read_bytes() for path in (FUZZ / "seeds" / target).iterdir()]
    assert all(targets.accepts(target, seed, tmp_path) for seed in seeds)
    cuts = [seed[:size] for seed in seeds for size in range(0, len(seed), 5)]
    assert [targets.accepts(target, cut, tmp_path) for cut in cuts].count(False) > 3
