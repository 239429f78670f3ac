"""The same model, stored in different ways, gives the same bits."""

import codecs
import copy

import pytest

import samebits
from support.checkpoints import (
    COMPRESSED_TENSORS,
    MODELS,
    Checkpoint,
    Stored,
    biased_llama,
    expected,
    qwen2,
    ragged_llama,
)
from support.running import assert_same_bits, logits_of

TOKENS = [token % 255 for token in expected("llama")[0][:24]]


def assert_same_model(folder, other):
    assert_same_bits(logits_of(folder, TOKENS), logits_of(other, TOKENS))


def test_shards(tmp_path):
    assert_same_model(Checkpoint("qwen3").save(tmp_path, shards=3), MODELS / "qwen3")


def test_links_as_in_the_hub_cache(tmp_path):
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for blob in Checkpoint("llama").save(tmp_path / "blobs", shards=2).iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    assert_same_model(snapshot, MODELS / "llama")


@pytest.mark.parametrize("name", ["llama", "qwen3"])
@pytest.mark.parametrize("type_key", ["rope_type", "type"])
def test_old_config_keys(name, type_key, tmp_path):
    checkpoint = Checkpoint(name)
    config = checkpoint.config
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": int(rope.pop("rope_theta")), "torch_dtype": config.pop("dtype")}
    rope[type_key] = rope.pop("rope_type")
    config["rope_scaling"] = rope if name == "llama" else None
    del config["head_dim"]
    assert_same_model(checkpoint.save(tmp_path), MODELS / name)


def test_a_config_saved_on_windows(tmp_path):
    config = Checkpoint("llama").save(tmp_path) / "config.json"
    config.write_bytes(codecs.BOM_UTF8 + config.read_bytes().replace(b", ", b",\r\n"))
    assert_same_model(tmp_path, MODELS / "llama")


def test_tensors_that_repeat_what_is_known(tmp_path):
    checkpoint = Checkpoint("llama")
    checkpoint.tensors["lm_head.weight"] = checkpoint.tensors["model.embed_tokens.weight"]
    checkpoint.tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = Stored.of("F32", [1] * 32)
    assert_same_model(checkpoint.save(tmp_path), MODELS / "llama")


@pytest.mark.parametrize("make", [qwen2, biased_llama, ragged_llama])
def test_quantizing_on_load_equals_a_stored_fp8_checkpoint(make, tmp_path):
    on_load = logits_of(make().save(tmp_path / "16"), TOKENS, quant="fp8")
    assert_same_bits(on_load, logits_of(make().quantize().save(tmp_path / "8"), TOKENS))
    assert (on_load != logits_of(tmp_path / "16", TOKENS)).any()


@pytest.mark.parametrize("suffix", ["weight_scale_inv", "scale", "weight_scale"])
@pytest.mark.parametrize("dtype", ["F32", "BF16", "F16", "F8_E8M0"])
def test_every_name_and_dtype_of_scales(suffix, dtype, tmp_path):
    plain = ragged_llama().quantize(powers_of_two=True)
    other = ragged_llama().quantize(suffix, dtype, powers_of_two=True)
    if suffix == "weight_scale":
        other.config["quantization_config"] = copy.deepcopy(COMPRESSED_TENSORS)
    assert_same_model(other.save(tmp_path / "other", shards=2), plain.save(tmp_path / "plain"))


def test_the_list_of_unquantized_modules_is_not_trusted(tmp_path):
    checkpoint = Checkpoint("qwen3").quantize()
    checkpoint.save(tmp_path / "plain")
    checkpoint.config["quantization_config"]["modules_to_not_convert"] = ["mlp.gate", *checkpoint.linears[:2]]
    assert_same_model(checkpoint.save(tmp_path / "listed"), tmp_path / "plain")


def test_ue8m0_reaches_activations_and_weights_quantized_on_load(tmp_path):
    stored = Checkpoint("qwen3").quantize(powers_of_two=True)
    without = logits_of(stored.save(tmp_path / "without"), TOKENS)
    stored.config["quantization_config"]["scale_fmt"] = "ue8m0"
    with_ue8m0 = logits_of(stored.save(tmp_path / "with"), TOKENS)
    assert (with_ue8m0 != without).any()

    unquantized = Checkpoint("qwen3")
    unquantized.config = stored.config
    assert_same_bits(logits_of(unquantized.save(tmp_path / "16"), TOKENS, quant="fp8"), with_ue8m0)


def test_loading_reports_its_progress():
    reports = []
    samebits.LLM(MODELS / "qwen3", device="cpu", on_progress=lambda *report: reports.append(report))
    total = sum(tensor.array.nbytes for tensor in Checkpoint("qwen3").tensors.values())
    assert reports == sorted(reports)
    assert reports[0] < reports[-1] == (total, total)
