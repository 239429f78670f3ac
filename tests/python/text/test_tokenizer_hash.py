import hashlib
import json
import shutil

import huggingface_hub
import pytest
import transformers

import samebits
from samebits.files.model_files import ModelFiles
from samebits.text.tokenizer import Tokenizer
from support.checkpoints import MODELS, REAL_MODEL
from support.sample_tokenizers import byte_level, save_model, sentencepiece


def sha256(folder):
    return Tokenizer(ModelFiles(folder)).sha256


def edited(folder, edit):
    description = json.loads((folder / "tokenizer.json").read_text())
    edit(description)
    (folder / "tokenizer.json").write_text(json.dumps(description, sort_keys=True, indent=3))
    return sha256(folder)


def test_the_definition(tmp_path):
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        {"type": "Metaspace", "replacement": "_", "add_prefix_space": True},
    ]
    model = {"type": "BPE", "vocab": {"🙂": 1, "</s>": 2, "▁a": 0}, "merges": []}
    description = {"model": model, "decoder": {"type": "Sequence", "decoders": steps}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    meaning = (
        rb'{"decoder":[["Replace",{"String":"\u2581"}," "],["Strip"," ",1,0],["Metaspace","_",true]],'
        rb'"tokens":[[0,"\u2581a",false],[1,"\ud83d\ude42",false],[2,"</s>",true]]}'
    )
    assert sha256(tmp_path) == hashlib.sha256(meaning).hexdigest()


def test_a_real_tokenizer_keeps_its_hash_when_saved_again(tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copyfile(huggingface_hub.hf_hub_download(REAL_MODEL, name), tmp_path / name)
    transformers.AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path / "again")
    pinned = "75d6b1747ba722ee8e0d39f98c0bdc44f3eb3b87f099dd08263c561bbeb1d17c"
    assert (sha256(tmp_path), sha256(tmp_path / "again")) == (pinned, pinned)


def swap(description):
    vocabulary = description["model"]["vocab"]
    vocabulary["Paris"], vocabulary["London"] = vocabulary["London"], vocabulary["Paris"]


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
@pytest.mark.parametrize(
    "edit",
    [
        swap,
        lambda description: description["added_tokens"][-1].update(special=False),
        lambda description: description["added_tokens"][-1].update(content="<other>"),
        lambda description: description.update(decoder={"type": "Fuse"}),
    ],
    ids=["swap", "special", "spelling", "decoder"],
)
def test_another_meaning_has_another_hash(make, edit, tmp_path):
    assert save_model(tmp_path, make).tokenizer_sha256 != edited(tmp_path, edit)


def test_what_does_not_bear_on_the_text_is_left_out(tmp_path):
    def edit(description):
        inner = description["decoder"] | {"add_prefix_space": False, "trim_offsets": False}
        description.update(decoder={"type": "Sequence", "decoders": [inner]}, pre_tokenizer=None)

    assert save_model(tmp_path, byte_level).tokenizer_sha256 == edited(tmp_path, edit)


def test_no_tokenizer_has_no_hash():
    llm = samebits.LLM(MODELS / "qwen3", device="cpu")
    assert (llm.tokenizer_sha256, llm._prompt_text([1])) == (None, None)
