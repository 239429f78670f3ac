import json

import numpy as np
import pytest

import samebits
import samebits.cli
from support.checkpoints import DATA, Checkpoint, Stored
from support.running import assert_refused, command_json

SAMPLED = ["--prompt", "Hello", "--max-tokens", 8, "--temperature", 1, "--seed", 3, "--ignore-eos"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Checkpoint("qwen3").save(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def made(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("receipt") / "receipt.json"
    return path, command_json("run", folder, *SAMPLED, "--quant", "fp8", "--receipt", path)


def edited(made, tmp_path, edit):
    fields = json.loads(made[0].read_text())
    edit(fields)
    (path := tmp_path / "edited.json").write_text(json.dumps(fields))
    return path


def put(*path, value):
    def edit(fields):
        owner = fields
        for key in path[:-1]:
            owner = owner[key]
        owner[path[-1]] = value(fields) if callable(value) else value

    return edit


def test_a_receipt_is_confirmed(made):
    path, run = made
    fields = json.loads(path.read_text())
    assert (fields["tokens"], fields["logits_sha256"]) == (run["tokens"], run["logits_sha256"])
    result = command_json("replay", path, "--device", "cpu")
    assert (result["confirmed"], result["token_count"], result["texts"]) == (True, 8, [run["text"]])


def test_the_weights_may_lie_anywhere_in_any_shards(made, tmp_path):
    checkpoint = Checkpoint("qwen3")
    checkpoint.config["transformers_version"] = "99"
    checkpoint.config["rope_theta"] = int(checkpoint.config.pop("rope_parameters")["rope_theta"])
    assert command_json("replay", made[0], "--model", checkpoint.save(tmp_path, shards=3))["confirmed"]


@pytest.mark.parametrize(
    ("edit", "position", "cause"),
    [
        (put("tokens", 3, value=lambda fields: fields["tokens"][3] ^ 1), 3, "but the model chooses"),
        (put("tokens", 7, value=999), 7, "the receipt has token 999"),
        (put("prompt_tokens", 1, value=0), 0, "the logits differ: the prompt"),
        (put("running_hashes", 5, value="0" * 16), 5, "the logits differ"),
        (put("logits_sha256", value="0" * 64), 7, "logits_sha256 is not the hash"),
        (put("logprobs", 2, value=-1.0), 2, "a log-probability differs"),
        (put("settings", "temperature", value=1.0001), 0, "a log-probability differs"),
        (put("settings", "seed", value=4), 0, "sampling settings"),
        (put("settings", "max_tokens", value=6), 6, "have ended it by max_tokens"),
        (put("settings", "max_tokens", value=9), 7, "these settings go on"),
        (put("settings", "stop_tokens", value=lambda fields: fields["tokens"][:1]), 1, "by stop_token"),
        (put("finish", value="stop_token"), 7, "end it by max_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_edit_fails_at_its_position(edit, position, cause, made, tmp_path, capsys):
    assert samebits.cli.main(["replay", str(edited(made, tmp_path, edit))]) == 1
    out = capsys.readouterr().out
    assert out.startswith(f"differs: position {position} of tokens")
    assert cause in out


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (put("format", value="other"), "is not a receipt"),
        (put("format_version", value=3), "format version 3"),
        (put("numerics_version", value=99), "numerics version 99"),
        (put("profile", value="blackwell"), "arithmetic profile 'blackwell'"),
        (put("model", value="./nowhere"), "--model names another"),
        (put("note", value="Anything"), "is damaged: it has the unknown key 'note'"),
        (put("format_version", value=1), "is damaged: it has the unknown key"),
        (put("tokenizer_sha256", value=None), "both texts and a tokenizer_sha256"),
        (put("tokenizer_sha256", value="0" * 64), "another tokenizer"),
        (put("tokens", 0, value="1"), "is damaged: tokens.0: Input should be a valid integer"),
        (put("settings", "top_p", value=2), "is damaged: top_p"),
        (lambda fields: fields["tokens"].pop(), "is damaged: it has 7 tokens, but 8 running_hashes"),
        (lambda fields: fields.pop("weights_sha256"), "is damaged: it has no weights_sha256"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_receipt_that_cannot_be_judged(edit, cause, made, tmp_path, capsys):
    assert_refused(capsys, ["replay", edited(made, tmp_path, edit)], cause)


@pytest.mark.parametrize("damage", [lambda text: text[:-40], lambda text: '{"tokens": [1],' + text[1:]])
def test_a_damaged_file(damage, made, tmp_path, capsys):
    (tmp_path / "damaged").write_text(damage(made[0].read_text()))
    assert_refused(capsys, ["replay", tmp_path / "damaged"], "is damaged: it is not valid JSON")


def test_another_model(made, tmp_path, capsys):
    checkpoint = Checkpoint("qwen3")
    checkpoint.config["rms_norm_eps"] = 1e-5
    assert_refused(capsys, ["replay", made[0], "--model", checkpoint.save(tmp_path / "a")], "another config")
    checkpoint.tensors["model.norm.weight"] = Stored.of("BF16", np.ones(256))
    assert_refused(capsys, ["replay", made[0], "--model", checkpoint.save(tmp_path / "b")], "other weights")


@pytest.mark.parametrize("key", ["text", "prompt_text"])
def test_an_edited_text_fails(key, made, tmp_path, capsys):
    path = edited(made, tmp_path, put(key, value=lambda fields: fields[key][:2] + "London"))
    assert samebits.cli.main(["replay", str(path)]) == 1
    out = capsys.readouterr().out
    assert out.startswith(f"differs: {key} is not what the tokens say, from character 2 on")
    assert "London" not in out


def test_swapped_tokens_are_not_confirmed(made, tmp_path, capsys):
    path = Checkpoint("qwen3").save(tmp_path) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["H"], vocabulary["J"] = vocabulary["J"], vocabulary["H"]
    path.write_text(json.dumps(tokenizer))
    assert_refused(capsys, ["replay", made[0], "--model", tmp_path], "another tokenizer")


def test_replay_prints_what_it_confirmed(made, folder, tmp_path, capsys):
    claim = put("model", value="famous/model")
    path = edited(made, tmp_path, lambda fields: (claim(fields), put("commit", value="1" * 40)(fields)))
    assert samebits.cli.main(["replay", str(path), "--model", str(folder)]) == 0
    confirmed, weights, unverified, prompt, answer = capsys.readouterr().out.splitlines()
    assert confirmed == "confirmed: 8 tokens"
    assert weights.startswith(f'weights: the folder "{folder}", weights_sha256 ')
    assert unverified.startswith('unverified: that these are the weights of "famous/model"')
    assert prompt == 'prompt: "Hello"'
    assert json.loads(answer.removeprefix("answer: ")) == made[1]["text"]


def test_format_1_replays_is_saved_whole_and_says_that_its_text_is_unverified(folder, tmp_path, capsys):
    stored = DATA / "receipts/dense-greedy.json"
    assert samebits.cli.main(["replay", str(stored), "--model", str(folder)]) == 0
    out = capsys.readouterr().out
    assert "\nunverified: the text" in out
    assert 'prompt: "Why is the sky blue?"' in out
    samebits.Receipt.load(stored).save(tmp_path / "again")
    assert (tmp_path / "again").read_text() == stored.read_text()


def test_a_relative_name_is_not_recorded_once_it_leads_elsewhere(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    llm = samebits.LLM(folder.name)
    results = llm.generate("Hi", 1)
    assert samebits.Receipt.of(llm, results).model == folder.name
    monkeypatch.chdir("/")
    assert samebits.replay(samebits.Receipt.of(llm, results))


def test_a_batch_with_every_finish(tmp_path):
    checkpoint = Checkpoint("qwen3")
    checkpoint.config["max_position_embeddings"] = 12
    llm = samebits.LLM(checkpoint.save(tmp_path / "model"))
    stopping = samebits.Request([5], stop_tokens=range(256))
    results = llm.generate([stopping, [6], [7] * 10], 5, stop_tokens=[])
    assert [result.finish for result in results] == ["stop_token", "max_tokens", "context_limit"]
    samebits.Receipt.of(llm, results).save(tmp_path / "receipt")
    receipt = samebits.Receipt.load(tmp_path / "receipt")
    assert samebits.replay(receipt).texts == [result.text for result in results]
    receipt.generations[1].tokens[2] ^= 1
    [difference] = samebits.replay(receipt, llm).differences
    assert (difference.generation, difference.position, difference.kind) == (1, 2, "token")


def test_other_arithmetic_is_caught(folder):
    faulty = samebits.LLM(folder, fault="batch_rounding")
    result = samebits.replay(samebits.Receipt.of(faulty, faulty.generate("Hello", 2)))
    assert (bool(result), result.differences[0].kind) == (False, "logits")


def test_a_bad_receipt_path_is_refused_before_the_run(folder, tmp_path, capsys):
    (prompts := tmp_path / "prompts").write_text("Hi")
    for path, cause in ((tmp_path / "no" / "receipt", "cannot write"), (prompts, "would overwrite")):
        assert_refused(capsys, ["run", folder, "--prompts", prompts, "--receipt", path], cause)
    assert list(tmp_path.iterdir()) == [prompts]
