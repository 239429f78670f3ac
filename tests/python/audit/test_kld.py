"""The divergence is NumPy's, and has the same digits however it is computed."""

import json
import os
import subprocess
import tracemalloc

import numpy as np
import pytest

import samebits
import samebits.cli
from support.checkpoints import MODELS, Checkpoint, Stored, vector_model, words, write_tensors
from support.moe_checkpoints import exl3_ragged_moe
from support.running import COMMAND, command_json, logits_of, skip_without_gpu

LLAMA = MODELS / "llama"
TOKENS = (words("kld", 61) % 256).tolist()
TEXT = "Größe zählt.\nSo does the order of a sum.\n"


@pytest.fixture(scope="module")
def plain():
    return samebits.LLM(LLAMA, device="cpu")


@pytest.fixture(scope="module")
def fp8():
    return samebits.LLM(LLAMA, device="cpu", quant="fp8")


@pytest.fixture(scope="module")
def plain_logits():
    return logits_of(LLAMA, TOKENS)


@pytest.fixture
def tokens_file(tmp_path):
    (path := tmp_path / "tokens.json").write_text(json.dumps(TOKENS))
    return path


def saved(folder, logits, dtype="F32", misalign=0, **more):
    write_tensors(path := folder / "saved.safetensors", {"logits": Stored.of(dtype, logits)} | more, misalign)
    return path


def log_softmax(logits):
    shifted = logits.astype(float) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def assert_matches_numpy(result, reference, logits, next_tokens):
    p, q = log_softmax(reference), log_softmax(logits)
    divergence = (np.exp(p) * (p - q)).sum(-1)
    percentiles = np.percentile(divergence, [50, 90, 99, 99.9, 100], method="inverted_cdf")
    perplexities = [np.exp(-side[np.arange(len(side)), next_tokens].mean()) for side in (p, q)]
    np.testing.assert_allclose(
        [result.mean, result.median, result.p90, result.p99, result.p999, result.max],
        [divergence.mean(), *percentiles],
        rtol=1e-10,
        atol=1e-14,
    )
    np.testing.assert_allclose([result.reference_perplexity, result.perplexity], perplexities, rtol=1e-12)
    assert result.top1_agreement == (reference.argmax(-1) == logits.argmax(-1)).mean()
    assert (result.positions, result.max_position) == (len(divergence), divergence.argmax())


@pytest.mark.parametrize("window", [60, 25])
def test_the_figures_are_numpys(plain, fp8, window):
    parts = [TOKENS[:-1][start : start + window] for start in range(0, 60, window)]
    reference, logits = (
        np.concatenate([logits_of(LLAMA, part, quant=q) for part in parts]) for q in (None, "fp8")
    )
    result = samebits.kld(plain, fp8, TOKENS, window=window)
    assert_matches_numpy(result, reference, logits, TOKENS[1:])
    assert result.mean > 1e-5
    assert result.notes == ["the text has only 61 tokens"]


def test_a_model_is_at_zero_from_itself(plain):
    result = samebits.kld(plain, plain, TOKENS, positions=20, chunk=7)
    assert (result.positions, result.max, result.top1_agreement, result.notes) == (20, 0, 1, [])
    assert result.perplexity == result.reference_perplexity
    assert result.logits_sha256 == plain.logits(TOKENS[:20]).logits_sha256


def seeded_moe(folder):
    return exl3_ragged_moe().save(folder), 127


def converted_moe(_folder):
    return vector_model("qwen3-moe-exl3"), 511


@pytest.mark.parametrize("make", [seeded_moe, converted_moe])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", id="gpu")])
def test_chunks_change_no_digit_but_a_reordered_sum_does(make, device, tmp_path):
    if device == "cuda":
        skip_without_gpu()
    folder, positions = make(tmp_path)
    model = samebits.LLM(folder, device=device)
    tokens = (words("long", positions + 1) % model.info.vocabulary).tolist()
    # Bf16 logits stand in for the unquantized model: a reference that is near, but not equal.
    reference = saved(tmp_path, logits_of(folder, tokens[:-1]), "BF16")

    def figures(llm, chunk):
        return vars(samebits.kld(reference, llm, tokens, chunk=chunk)) | {"variants": None}

    whole = figures(model, positions)
    assert whole["positions"] == positions
    assert whole["mean"] > 0
    assert figures(model, 1) == figures(model, 64) == whole
    # Rounding to 16 bits hides nearly every reordered sum, so this needs a text of some length.
    assert figures(samebits.LLM(folder, device=device, fault="route_order"), 64)["mean"] != whole["mean"]


def test_threads_and_a_saved_reference_change_no_digit(plain, fp8, tokens_file, tmp_path):
    out = tmp_path / "logits.safetensors"
    command_json("logits", LLAMA, "--tokens", tokens_file, "--out", out, "--device", "cpu")
    arguments = ["kld", out, LLAMA, "--tokens", tokens_file, "--quant", "fp8", "--device", "cpu", "--json"]
    result = json.loads(
        subprocess.check_output([*COMMAND, *arguments], env=os.environ | {"OMP_NUM_THREADS": "3"})
    )
    expected = samebits.kld(plain, fp8, TOKENS)
    assert (result["mean"], result["perplexity"]) == (expected.mean, expected.perplexity)
    assert "no input_ids" in result["notes"][-1]


@pytest.mark.parametrize(
    ("dtype", "ids", "misalign"), [("F32", "I64", 3), ("F16", "I32", 1), ("BF16", "I64", 0)]
)
def test_it_reads_other_programs_padded_logits(plain, plain_logits, dtype, ids, misalign, tmp_path):
    padded = np.pad(plain_logits[:40], [(0, 0), (0, 8)], constant_values=np.nan)
    path = saved(tmp_path, padded[None], dtype, misalign, input_ids=Stored.of(ids, [TOKENS[:40]]))
    result = samebits.kld(path, plain, TOKENS)
    assert result.vocabulary == 256
    assert result.notes[1:] == [
        "the saved logits have only 40 rows",
        "the reference has 264 logits a row and the model 256, so only the first 256 count",
    ]
    if dtype == "F32":
        assert result.max == 0
    else:
        assert_matches_numpy(
            result, Stored.of(dtype, plain_logits[:40]).values, plain_logits[:40], TOKENS[1:41]
        )


def test_a_short_context_is_cut_into_windows(plain, tmp_path):
    checkpoint = Checkpoint("qwen3")
    checkpoint.config["max_position_embeddings"] = 25
    short = samebits.LLM(checkpoint.save(tmp_path), device="cpu")
    result = samebits.kld(short, plain, TOKENS, positions=60)
    assert (result.window, result.notes) == (25, ["the context holds only 25 tokens"])
    assert (
        result.mean
        == samebits.kld(samebits.LLM(MODELS / "qwen3", device="cpu"), plain, TOKENS, window=25).mean
    )


def test_it_holds_few_rows_at_once(tmp_path):
    checkpoint = Checkpoint("llama")
    positions = checkpoint.config["max_position_embeddings"] = 1024
    llm = samebits.LLM(checkpoint.save(tmp_path), device="cpu")
    tracemalloc.start()
    try:
        samebits.kld(llm, llm, [7] * (positions + 1), chunk=16)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < positions * 4 * llm.info.vocabulary / 2


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_text_is_read_however_it_was_saved(plain, encoding, newline, tmp_path):
    folder = Checkpoint("llama").save(tmp_path)
    (path := tmp_path / "text.txt").write_text(TEXT, encoding, newline=newline)
    result = command_json("kld", LLAMA, folder, "--text", path, "--device", "cpu")
    tokens = Checkpoint("llama").tokenizer.encode(TEXT).ids
    assert result["logits_sha256"] == plain.logits(tokens[:-1]).logits_sha256


def test_the_gate_passes_up_to_its_limit(plain, fp8, tokens_file, capsys):
    mean = samebits.kld(plain, fp8, TOKENS).mean
    arguments = [
        *map(str, ["kld", LLAMA, LLAMA, "--tokens", tokens_file]),
        "--quant",
        "fp8",
        "--device",
        "cpu",
    ]
    assert samebits.cli.main([*arguments, "--max", repr(mean)]) == 0
    assert repr(mean) in capsys.readouterr().out.splitlines()[1]
    assert samebits.cli.main([*arguments, "--max", repr(mean * 0.999)]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_an_infinite_figure_is_still_json(plain_logits, tokens_file, tmp_path):
    logits = plain_logits.copy()
    logits[3, TOKENS[4]] = -np.inf
    result = command_json("kld", saved(tmp_path, logits), LLAMA, "--tokens", tokens_file, "--device", "cpu")
    assert (result["reference_perplexity"], result["max_position"]) == ("Infinity", 3)


@pytest.mark.parametrize(
    ("change", "more", "cause"),
    [
        (lambda x: x, {"input_ids": Stored.of("I32", [*TOKENS[:9], 999, *TOKENS[10:]])}, "token 9 is 999"),
        (lambda x: x[:5], {"input_ids": Stored.of("I32", TOKENS)}, "5 rows of logits for 61 input_ids"),
        (lambda x: x, {"input_ids": Stored.of("F32", TOKENS)}, "input_ids must be i32 or i64"),
        (lambda x: x[:, :200], {}, "differ by more than padding"),
        (lambda x: np.stack([x, x]), {}, r"not f32 \[2, 61, 256\]"),
        (
            lambda x: np.where(np.arange(61)[:, None] == 17, np.nan, x),
            {},
            "reference's logits at position 17",
        ),
    ],
)
def test_bad_saved_logits_are_refused(plain, plain_logits, change, more, cause, tmp_path):
    with pytest.raises(samebits.InvalidArgument, match=cause):
        samebits.kld(saved(tmp_path, change(plain_logits), **more), plain, TOKENS)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ([1], {}, "at least 2 tokens, not 1"),
        ([1, 2, 256], {}, "at position 2 is outside the vocabulary of 256"),
        ([1, 2], {"positions": 0}, "positions must be at least 1"),
        ("text", {}, "no tokenizer.json"),
    ],
)
def test_bad_input_is_refused(plain, text, options, cause):
    with pytest.raises(samebits.InvalidArgument, match=cause):
        samebits.kld(plain, plain, text, **options)


def test_tokenizers_that_disagree_are_refused(tmp_path):
    one, other = Checkpoint("llama"), Checkpoint("llama")
    other.tokenizer.add_tokens(["order"])
    models = [samebits.LLM(c.save(tmp_path / name), device="cpu") for name, c in (("a", one), ("b", other))]
    with pytest.raises(samebits.InvalidArgument, match="different tokens"):
        samebits.kld(*models, TEXT)
