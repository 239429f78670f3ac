"""What is damaged or unsupported is refused by name."""

import copy
import json

import numpy as np
import pytest

from support.checkpoints import COMPRESSED_TENSORS, Checkpoint, Stored
from support.running import assert_load_refused

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 2}
UP = "model.layers.1.mlp.up_proj"


def compressed_tensors(part, **changes):
    scheme = copy.deepcopy(COMPRESSED_TENSORS)
    group = scheme["config_groups"]["group_0"]
    group[part] = group[part] | changes if changes else None
    return scheme


@pytest.mark.parametrize(
    ("name", "key", "value", "cause"),
    [
        ("llama", "model_type", "gpt2", '"gpt2" is not supported, only "deepseek_v3" or '),
        ("llama", "model_type", None, '"model_type" is missing'),
        ("llama", "architectures", ["LlamaForSequenceClassification"], "LlamaForSequenceClassification"),
        ("llama", "hidden_act", "gelu", '"hidden_act" = "gelu"'),
        ("llama", "head_dim", 96, '"head_dim" = 96'),
        ("llama", "sliding_window", 64, '"sliding_window" = 64'),
        ("llama", "final_logit_softcapping", 30, "final_logit_softcapping"),
        ("llama", "rope_interleaved", True, "rope_interleaved"),
        ("llama", "partial_rotary_factor", 0.5, "partial_rotary_factor"),
        ("llama", "rope_theta", 10000, 'contradicts "rope_theta" = 10000'),
        ("llama", "rope_parameters", {"rope_type": "dynamic"}, '"rope_parameters.rope_type" = "dynamic"'),
        ("llama", "rope_parameters", {"rope_type": "llama3"}, '"rope_parameters.factor" is missing'),
        ("llama", "num_key_value_heads", 3, "does not divide"),
        ("llama", "num_hidden_layers", "2", '"num_hidden_layers" must be a whole number'),
        ("llama", "num_hidden_layers", 1024, "no tensor model.layers.2.input_layernorm.weight"),
        ("llama", "num_hidden_layers", 2**24, '"num_hidden_layers" must be at most 1024'),
        ("llama", "hidden_size", 16385, '"hidden_size" must be at most 16384'),
        ("llama", "rms_norm_eps", 1e300, '"rms_norm_eps" must be from 1e-30 to 1e+30'),
        ("llama", "rms_norm_eps", 1e-300, '"rms_norm_eps" must be from'),
        ("llama", "rope_parameters", {"rope_theta": 0.5}, '"rope_parameters.rope_theta" must be from 1 to'),
        ("llama", "rope_parameters", LLAMA3 | {"factor": 0.5}, '"rope_parameters.factor" must be from 1 to'),
        ("llama", "rope_parameters", LLAMA3 | {"high_freq_factor": 1}, 'high_freq_factor" must be from 2 to'),
        ("llama", "num_hidden_layers", 1, 'does not use: "model.layers.1.input_layernorm.weight" and 8 more'),
        ("llama", "vocab_size", 2**63, '"vocab_size" must be a whole number'),
        ("llama", "hidden_size", 128, "has shape [256, 256], but config.json implies [256, 128]"),
        ("llama", "rms_norm_eps", -1, '"rms_norm_eps" must be a positive number'),
        ("llama", "tie_word_embeddings", False, "no tensor lm_head.weight"),
        ("llama", "attention_bias", True, "no tensor model.layers.0.self_attn.q_proj.bias"),
        ("qwen3", "use_sliding_window", True, "use_sliding_window"),
        ("qwen3", "layer_types", ["full_attention", "sliding_attention"], "sliding_attention"),
        ("qwen3", "rope_scaling", {"type": "linear", "factor": 2}, '"linear"'),
        ("qwen3", "rope_scaling", {"mrope_section": [16, 24, 24]}, "mrope_section"),
    ],
)
def test_config_options(name, key, value, cause, tmp_path):
    checkpoint = Checkpoint(name)
    checkpoint.config[key] = value
    assert_load_refused(checkpoint.save(tmp_path), cause)


@pytest.mark.parametrize(
    ("scheme", "cause"),
    [
        ({"quant_method": "awq"}, '"awq" is not supported'),
        ({"quant_method": "fp8"}, "per-tensor FP8"),
        (FP8 | {"weight_block_size": [32, 32]}, "[32,32]"),
        (FP8 | {"activation_scheme": "static"}, '"static"'),
        (FP8 | {"expert_dtype": "fp6"}, '"fp6"'),
        (FP8 | {"fmt": "e5m2"}, '"e5m2"'),
        (FP8 | {"scale_fmt": "e4m3"}, "scale_fmt"),
        (COMPRESSED_TENSORS | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        (compressed_tensors("weights", strategy="channel"), '"channel"'),
        (compressed_tensors("weights", num_bits=4), "num_bits"),
        (compressed_tensors("input_activations", dynamic=False), "dynamic"),
        (compressed_tensors("input_activations"), "input_activations"),
    ],
)
def test_quantization_schemes(scheme, cause, tmp_path):
    checkpoint = Checkpoint("llama")
    checkpoint.config["quantization_config"] = scheme
    assert_load_refused(checkpoint.save(tmp_path), cause)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("weight_scale_inv", None, f"{UP}.weight is e4m3, but has no weight_scale_inv"),
        (
            "weight_scale_inv",
            Stored.of("F32", np.ones((384, 1))),
            f"{UP}.weight_scale_inv has shape [384, 1]",
        ),
        ("weight_scale_inv", Stored.of("I32", np.ones((3, 2))), f"{UP}.weight_scale_inv is i32"),
        ("weight", Stored.of("BF16", np.ones((384, 256))), f"{UP}.weight_scale_inv is a scale, but"),
        ("weight", Stored.of("F32", np.ones((384, 256))), f"{UP}.weight_scale_inv is a scale, but"),
        ("weight", None, f"no tensor {UP}.weight"),
        ("scale", Stored.of("F32", np.ones((3, 2))), f'does not use: "{UP}.scale"'),
        ("input_scale", Stored.of("F32", [1]), f'does not use: "{UP}.input_scale"'),
        ("bias", Stored.of("BF16", np.ones(384)), f'does not use: "{UP}.bias"'),
    ],
)
def test_tensors(name, tensor, cause, tmp_path):
    checkpoint = Checkpoint("llama").quantize(modules=[UP])
    checkpoint.tensors[f"{UP}.{name}"] = tensor
    if tensor is None:
        del checkpoint.tensors[f"{UP}.{name}"]
    assert_load_refused(checkpoint.save(tmp_path), cause)


@pytest.mark.parametrize(
    ("shard", "cause"),
    [
        ("../outside/model.safetensors", "not a file inside the model's folder"),
        ("sub/../../outside/model.safetensors", "not a file inside the model's folder"),
        ("{root}/outside/model.safetensors", "not a file inside the model's folder"),
        ("model-0.safetensors\0x", "not a file inside the model's folder"),
        ("missing.safetensors", "missing.safetensors: No such file"),
        ("model-1.safetensors", "in model-1.safetensors, which lacks it"),
        ("./model-0.safetensors", "and in another shard"),
    ],
)
def test_an_index_that_misleads(shard, cause, tmp_path):
    Checkpoint("llama").save(tmp_path / "outside")
    index = Checkpoint("llama").save(tmp_path / "model", shards=2) / "model.safetensors.index.json"
    weight_map = json.loads(index.read_text())["weight_map"]
    weight_map[next(iter(weight_map))] = shard.format(root=tmp_path)
    index.write_text(json.dumps({"weight_map": weight_map}))
    assert_load_refused(index.parent, cause)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", None, "config.json: No such file"),
        ("config.json", b"{,}", "config.json is not valid JSON"),
        ("config.json", b"[]", "must hold a JSON object"),
        ("config.json", b"[" * 100_000, "nested too deeply"),
        ("model.safetensors", None, "has neither model.safetensors nor"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_files(file, content, cause, tmp_path):
    path = Checkpoint("llama").save(tmp_path) / file
    path.unlink()
    if content:
        path.write_bytes(content)
    assert_load_refused(tmp_path, cause)
