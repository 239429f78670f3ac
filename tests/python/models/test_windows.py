"""Mistral's and Qwen2's sliding windows."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import samebits
from support.checkpoints import Checkpoint, qwen2
from support.native_requests import text
from support.reference import relative_error
from support.running import assert_load_refused, assert_same_bits, command_json, logits_of

TOKENS = text(200)


def mistral(**options):
    checkpoint = Checkpoint("llama")
    checkpoint.config |= {"model_type": "mistral", "architectures": ["MistralForCausalLM"]} | options
    return checkpoint


def sliding_qwen2(**options):
    checkpoint = qwen2()
    checkpoint.config |= {"use_sliding_window": True, "sliding_window": 70, "layer_types": None} | options
    return checkpoint


MODELS = {
    "mistral": lambda: mistral(sliding_window=70),
    "qwen2 from a layer on": lambda: sliding_qwen2(max_window_layers=1),
    "qwen2 in listed layers": lambda: sliding_qwen2(layer_types=["sliding_attention", "full_attention"]),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_logits_are_those_of_transformers_which_may_save_them_again(name, device, tmp_path):
    folder = MODELS[name]().save(tmp_path / "first")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    logits = logits_of(folder, TOKENS, device=device)
    assert relative_error(logits, model(torch.tensor([TOKENS])).logits[0].detach().numpy()) < 0.015
    model.save_pretrained(tmp_path / "again")
    assert samebits.LLM(tmp_path / "again").info.config == samebits.LLM(folder).info.config


@pytest.mark.parametrize("options", [{}, {"cache": "fp8"}, {"numerics": 1}])
def test_within_its_window_a_row_has_the_bits_of_full_attention_in_any_chunk(options, device, tmp_path):
    full = logits_of(mistral(sliding_window=None).save(tmp_path / "full"), TOKENS, **options)
    folder = mistral(sliding_window=150).save(tmp_path / "window")
    logits = logits_of(folder, TOKENS, device=device, **options)
    assert_same_bits(logits[:150], full[:150])
    assert (logits[150] != full[150]).any()
    assert_same_bits(logits_of(folder, TOKENS, 13, **options), logits)


def test_verify_passes(device, tmp_path):
    result = command_json("verify", mistral(sliding_window=20).save(tmp_path), "--device", device)
    assert {"prefix reuse", "small cache"} <= {
        mode["name"] for mode in result["modes"] if mode["status"] == "same"
    }


def test_without_the_option_mistral_has_a_window_of_4096(tmp_path):
    llm = samebits.LLM(mistral(max_position_embeddings=8192).save(tmp_path))
    assert json.loads(llm.info.config)["sliding_window"] == 4096


def test_heads_of_256_are_refused_by_name(tmp_path):
    assert_load_refused(
        mistral(sliding_window=8, head_dim=256).save(tmp_path), '"sliding_window" needs heads of 64 or 128'
    )
