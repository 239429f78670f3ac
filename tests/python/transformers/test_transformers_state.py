"""New weights give the bits of a model that was patched with them, or are refused before any is written."""

import copy
import re

import pytest
import torch
from safetensors.torch import load_file

from samebits import InvalidArgument
from samebits.transformers import patch
from support.checkpoints import biased_llama
from support.exl3_checkpoints import seeded_llama
from support.moe_checkpoints import qwen2_moe, qwen3_moe, ragged_moe
from support.other_architectures import tiny
from support.patched_models import SEQUENCES, alone, exl3_moe, fp8, llama, load, load_unpatched
from support.running import assert_same_bits

LAST = "model.layers.1.mlp."


def trained(model):
    """Its weights in f32, after a step."""
    torch.manual_seed(0)
    wide = copy.deepcopy(model).float().requires_grad_(False)
    for parameter in wide.parameters():
        parameter.mul_(1 + torch.randn_like(parameter) / 8)
    return wide


@pytest.mark.parametrize("quant", [None, "fp8"])
@pytest.mark.parametrize("make", [biased_llama, qwen2_moe, ragged_moe])
def test_unquantized_weights(make, quant, saved, device):
    folder, dtype = saved(make), torch.float16 if make is ragged_moe else torch.bfloat16
    model, source = load(folder, device, quant=quant), load_unpatched(folder, dtype=dtype)
    original, wide = alone(model), trained(source).state_dict()
    source.load_state_dict(wide)
    narrow = source.to(device).state_dict(keep_vars=True)
    patch(patched := copy.deepcopy(source), quant)
    expected = alone(patched)
    assert (expected != original).any()

    stored = load_file(folder / "model.safetensors")  # Its experts are separate.
    for state, assign in [(wide, False), (narrow, False), (narrow, True)]:
        result = model.load_state_dict(stored, strict=False)
        assert set(result.missing_keys + result.unexpected_keys) <= {"lm_head.weight"}
        assert_same_bits(alone(model), original)
        model.load_state_dict(state, assign=assign)
        assert_same_bits(alone(model), expected)
    assert all(parameter.requires_grad for parameter in source.parameters())


def test_one_layer_by_itself_and_what_is_missing(saved):
    model, source = load(saved(qwen3_moe), quant="fp8"), load_unpatched(saved(qwen3_moe))
    state = trained(source).model.layers[0].state_dict()
    del state["mlp.experts.down_proj"]
    missing = model.model.layers[0].load_state_dict(state, strict=False).missing_keys
    assert missing == ["mlp.experts.down_proj", "mlp.experts.down_proj_scale_inv"]
    source.model.layers[0].load_state_dict(state, strict=False)
    patch(source, "fp8")
    assert_same_bits(alone(model), alone(source))


def test_transposed_weights_after_a_cast():
    model = tiny("gpt2")
    source = trained(model)
    patch(model, "fp8")
    model.half().load_state_dict(source.state_dict())
    patch(source.half(), "fp8")
    ids = torch.tensor([SEQUENCES[1]])
    assert torch.equal(model(ids).logits, source(ids).logits)


def without(ending):
    return lambda state: {key: tensor for key, tensor in state.items() if not key.endswith(ending)}


def changed(ending, change):
    return lambda state: {key: change(t) if key.endswith(ending) else t for key, t in state.items()}


def with_matrix(name, *shape):
    return lambda state: {
        "model.embed_tokens.weight": state["model.embed_tokens.weight"],
        name: torch.ones(shape),
    }


FP8_MOE = fp8(qwen3_moe)
# The model, the model whose state is given, a change to that state, and the cause.
REFUSED = {
    "fp8_for_16_bits": (llama, fp8(llama), dict, "takes weight alone"),
    "fp8_without_scales_for_16_bits": (llama, fp8(llama), without("scale_inv"), "is torch.float8_e4m3fn"),
    "fp8_without_scales": (FP8_MOE, FP8_MOE, without("down_proj_scale_inv"), "with weight_scale_inv"),
    "scales_beside_16_bits": (FP8_MOE, FP8_MOE, changed("down_proj", torch.Tensor.bfloat16), "weight alone"),
    "16_bits_for_exl3": (exl3_moe, qwen3_moe, dict, "the EXL3 layer takes trellis"),
    "16_bits_for_exl3_experts": (
        exl3_moe,
        exl3_moe,
        with_matrix(f"{LAST}experts.down_proj", 6, 128, 384),
        "EXL3",
    ),
    "exl3_for_fp8": (FP8_MOE, exl3_moe, dict, "the FP8 layer takes"),
    "another_codebook": (exl3_moe, exl3_moe, without("mul1"), "with mul1"),
    "another_marker": (exl3_moe, exl3_moe, changed("mul1", torch.zeros_like), "must hold 0x83dcd12d"),
    "cast_exl3": (exl3_moe, exl3_moe, changed("suh", torch.Tensor.bfloat16), "holds it as torch.float16"),
    "another_shape": (llama, llama, changed("model.norm.weight", lambda t: t[1:]), "has shape [255]"),
    "unknown_expert": (
        FP8_MOE,
        FP8_MOE,
        with_matrix(f"{LAST}experts.6.up_proj.weight", 384, 128),
        "is none of",
    ),
    "no_values": (llama, llama, changed("model.norm.weight", lambda t: t.to("meta")), "meta device"),
    "assigned_in_another_dtype": (
        llama,
        llama,
        changed("model.norm.weight", torch.Tensor.half),
        "assign=True",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_writes_nothing(name, saved):
    make, other, change, cause = REFUSED[name]
    model, state = load(saved(make)), load(saved(other)).state_dict()
    state["model.embed_tokens.weight"].neg_()  # The first to be written.
    before = alone(model)
    with pytest.raises(InvalidArgument, match=re.escape(cause)):
        model.load_state_dict(change(state), strict=False, assign=name.startswith("assigned"))
    assert_same_bits(alone(model), before)


@pytest.mark.parametrize("make", [FP8_MOE, exl3_moe])
def test_casts_and_emptying_keep_the_meaning(make, saved, tmp_path):
    model = load(saved(make))
    expected = alone(model)
    assert_same_bits(alone(model.float().bfloat16()), expected)
    for assign in (False, True):
        emptied = copy.deepcopy(model).to("meta").to_empty(device="cpu")
        emptied.load_state_dict(model.state_dict(), assign=assign)
        assert_same_bits(alone(emptied), expected)
    model.half().save_pretrained(tmp_path)
    assert_same_bits(alone(load(tmp_path)), alone(model))


@pytest.mark.parametrize("make", [llama, qwen3_moe])
def test_resizing_the_embeddings(make, saved):
    original, source = load(saved(make)), load_unpatched(saved(make))
    model = copy.deepcopy(original)
    for each in (model, source):
        torch.manual_seed(0)
        each.resize_token_embeddings(260, mean_resizing=False)
    patch(source)
    assert_same_bits(alone(model, [5, 259]), alone(source, [5, 259]))
    assert alone(original).shape == (9, 256)


def test_a_quantized_head_is_not_resized(saved):
    model = load(saved(seeded_llama))
    size = len(model.resize_token_embeddings().weight)
    with pytest.raises(InvalidArgument, match="quantized"):
        model.resize_token_embeddings(size + 4)
    assert len(model.get_input_embeddings().weight) == size
