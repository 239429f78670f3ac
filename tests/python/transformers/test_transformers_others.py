"""Other architectures: what is moved keeps its meaning, and the rest is listed."""

import copy
import types

import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import samebits.transformers
from samebits.transformers import versions
from support.other_architectures import CASES, error, tiny
from support.patched_models import SEQUENCES, alone, load, padded
from support.running import assert_same_bits


@pytest.mark.parametrize("name", CASES)
def test_the_meaning_is_kept_and_the_rest_is_listed(name, device):
    model_type, options, reasons = CASES[name]
    model, sequences = tiny(model_type, **options), [SEQUENCES[0][:20], SEQUENCES[1]]
    reference = copy.deepcopy(model).float()
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    report = samebits.transformers.patch(model.to(device))

    left = {path.rpartition(".")[2]: reason for path, reason in report.left.items()}
    assert left.keys() == reasons.keys()
    assert all(reasons[module] in reason and reason in str(report) for module, reason in left.items())
    assert report.exact == (not reasons)
    assert {key: tensor.shape for key, tensor in model.state_dict().items()} == shapes

    batch = padded(sequences, "left", device)
    result = model.generate(
        **batch, max_new_tokens=2, pad_token_id=7, output_logits=True, return_dict_in_generate=True
    )
    prompts = model(**batch).logits
    for row, tokens in enumerate(sequences):
        expected = reference(torch.tensor([[*tokens, result.sequences[row, -2]]])).logits[0]
        assert error(prompts[row, -len(tokens) :], expected[:-1]) < 0.03
        assert error(result.logits[1][row], expected[-1]) < 0.03


@pytest.mark.parametrize("name", ["gpt2", "llama_yarn"])
def test_a_cached_step_counts_its_position(name, device):
    model = tiny(CASES[name][0], **CASES[name][1]).to(device)
    samebits.transformers.patch(model)
    ids, mask = padded([SEQUENCES[0][:20], SEQUENCES[1]], "left", device).values()
    expected = model(ids, attention_mask=mask).logits[:, -1].float().cpu()
    for keyword in {versions.CACHE, "past_key_values"}:
        cache = {keyword: transformers.DynamicCache()}
        model(ids[:, :-1], attention_mask=mask[:, :-1], **cache)
        assert error(model(ids[:, -1:], attention_mask=mask, **cache).logits[:, 0], expected) < 0.01


@pytest.mark.parametrize("name", ["mistral", "qwen3_5", "qwen3_5_moe"])
def test_what_transformers_saves_in_f32_loads(name, tmp_path):
    model = tiny(CASES[name][0], **CASES[name][1])
    copy.deepcopy(model).float().save_pretrained(tmp_path)
    samebits.transformers.patch(model)
    ids = torch.tensor([SEQUENCES[1]])
    assert torch.equal(load(tmp_path)(ids).logits, model(ids).logits)


def test_a_kernel_from_the_hub_is_replaced():
    model = tiny("llama")
    norm = model.model.norm
    # As the package `kernels` puts one in.
    vars(norm).update(forward=types.MethodType(LlamaRMSNorm.forward, norm), _kernel_repo=object())
    assert samebits.transformers.patch(model).exact


@pytest.mark.parametrize("name", ["gemma", "gpt2", "qwen3_5_moe"])
def test_an_fp8_checkpoint_of_another_architecture(name, tmp_path):
    model = tiny(CASES[name][0], **CASES[name][1])
    report = samebits.transformers.patch(model, "fp8")
    assert "FP8 linear" in report.moved.values()
    model.save_pretrained(tmp_path)
    ids = torch.tensor([SEQUENCES[1]])
    assert torch.equal(load(tmp_path)(ids).logits, model(ids).logits)


def test_code_that_only_looks_familiar_is_left():
    class Doubling(LlamaRMSNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    class Peeking(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return x @ self.inner.weight.T

    model = tiny("llama")
    model.model.norm.__class__ = Doubling
    attention = model.model.layers[0].self_attn
    attention.q_proj = Peeking(attention.q_proj)
    attention.k_proj.forward = attention.k_proj.forward
    report = samebits.transformers.patch(model, "fp8")
    assert not report.exact
    assert "Doubling" in report.left["model.norm"]
    assert "reads its weight" in report.left["model.layers.0.self_attn.q_proj.inner"]
    assert "wrapped" in report.left["model.layers.0.self_attn.k_proj"]
    assert model(torch.tensor([SEQUENCES[1]])).logits.isfinite().all()


def test_a_bare_decoder_and_a_classifier():
    model = tiny("llama")
    decoder = copy.deepcopy(model.model)
    classifier = transformers.LlamaForTokenClassification(copy.deepcopy(model.config)).bfloat16().eval()
    assert all(samebits.transformers.patch(each).exact for each in (model, decoder, classifier))
    batch = padded([SEQUENCES[0][:20], SEQUENCES[1]], "left")
    assert_same_bits(model.lm_head(decoder(**batch).last_hidden_state)[1, -9:].numpy(), alone(model))
    assert_same_bits(classifier(**batch).logits[1, -9:].numpy(), alone(classifier))
