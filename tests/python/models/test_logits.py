"""Logits are right, and their bits do not depend on how or where they are computed."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import samebits
from support.checkpoints import MODELS, Checkpoint, biased_llama, expected, f16_qwen3, qwen2, ragged_llama
from support.reference import reference_logits, relative_error
from support.running import assert_same_bits, logits_of, skip_without_gpu

TOKENS = [token % 255 for token in expected("llama")[0][:80]]
DERIVED = [qwen2, biased_llama, ragged_llama, f16_qwen3]
tiny_models = pytest.mark.parametrize("name", ["llama", "qwen3"])
quants = pytest.mark.parametrize("quant", [None, "fp8"])


@tiny_models
def test_logits_are_close_to_transformers(name):
    tokens, logits = expected(name)
    assert relative_error(logits_of(MODELS / name, tokens), logits) < 0.03


@tiny_models
def test_the_reference_is_transformers(name):
    tokens, logits = expected(name)
    assert relative_error(reference_logits(Checkpoint(name), tokens), logits) < 1e-4


@pytest.mark.parametrize("make", DERIVED)
def test_derived_checkpoints_are_close_to_the_reference(make, tmp_path):
    checkpoint = make()
    assert (
        relative_error(logits_of(checkpoint.save(tmp_path), TOKENS), reference_logits(checkpoint, TOKENS))
        < 0.03
    )


@pytest.mark.parametrize("make", DERIVED)
def test_fp8_is_close_to_the_reference(make, tmp_path):
    checkpoint = make().quantize()
    # The reference has the quantized weights, but does not round activations to FP8.
    assert (
        relative_error(logits_of(checkpoint.save(tmp_path), TOKENS), reference_logits(checkpoint, TOKENS))
        < 0.12
    )


@tiny_models
@quants
def test_chunks_change_no_bit(name, quant):
    tokens = expected(name)[0] * 2  # More rows than one piece of logits.
    whole = logits_of(MODELS / name, tokens, quant=quant)
    for chunk in (1, 7):
        assert_same_bits(logits_of(MODELS / name, tokens, chunk, quant=quant), whole)


@pytest.mark.parametrize("make", DERIVED)
@pytest.mark.parametrize("quantized", [(), ("k_proj", "gate_proj"), ("_proj",)])
def test_stacking_weights_changes_no_bit(make, quantized, tmp_path):
    checkpoint = make()
    if quantized:
        checkpoint.quantize(modules=[module for module in checkpoint.linears if module.endswith(quantized)])
    checkpoint.save(tmp_path)
    assert_same_bits(logits_of(tmp_path, TOKENS, copy_weights=False), logits_of(tmp_path, TOKENS))


def test_threads_can_share_a_model():
    llm = samebits.LLM(MODELS / "qwen3", device="cpu")
    with ThreadPoolExecutor(3) as pool:
        hashes = set(pool.map(lambda chunk: llm.logits(TOKENS, chunk=chunk).logits_sha256, [3, 5, 80]))
    assert hashes == {llm.logits(TOKENS).logits_sha256}


@pytest.mark.parametrize(
    ("tokens", "cause"),
    [
        ([], "no tokens"),
        ([0, 256], "token 256 at position 1 is outside the vocabulary of 256"),
        ([-1], "token -1 at position 0"),
        ([2**40], "does not fit"),
        ([0] * 513, "513 tokens, but the model's context limit is 512"),
    ],
)
def test_bad_tokens_are_refused(tokens, cause):
    with pytest.raises(samebits.InvalidArgument, match=cause):
        logits_of(MODELS / "llama", tokens)


@pytest.mark.parametrize("make", DERIVED)
@pytest.mark.parametrize("weights", ["16-bit", "stored fp8", "fp8 on load"])
def test_the_gpu_gives_the_cpus_bits(make, weights, tmp_path):
    skip_without_gpu()
    (make().quantize() if weights == "stored fp8" else make()).save(tmp_path)
    quant = "fp8" if weights == "fp8 on load" else None
    on_cpu = logits_of(tmp_path, TOKENS, quant=quant)
    for chunk in (1, 7, len(TOKENS)):
        assert_same_bits(logits_of(tmp_path, TOKENS, chunk, device="cuda", quant=quant), on_cpu)
