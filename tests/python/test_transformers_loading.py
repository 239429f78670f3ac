"""What the transformers integration loads and refuses."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import samebits.transformers
from checkpoints import MODELS, REAL_MODEL, Stored, vector_model, words, zeros
from exl3_checkpoints import dequantize, marker, seeded_qwen2, seeded_qwen3
from hybrid_checkpoints import exl3_hybrid, qwen3_5, wrapped
from moe_checkpoints import exl3_per_rank, fused, qwen3_moe, ragged_moe
from running import assert_same_bits, logits_of
from samebits import InvalidArgument
from test_layouts import COMPRESSED_TENSORS
from test_transformers import SEQUENCES, alone, exl3_moe, llama, load, load_unpatched, qwen3

UP = "model.layers.0.mlp.up_proj"
EXPERT = "model.layers.0.mlp.experts.1.up_proj"
IDS = torch.tensor([SEQUENCES[1]])


def configured(checkpoint, **options):
    checkpoint.config |= options
    return checkpoint


def with_scheme(checkpoint, **options):
    checkpoint.config["quantization_config"] |= options
    return checkpoint


def old_exl3():
    """Packed signs, an f32 bias, and a padded plain matrix."""
    checkpoint = seeded_qwen2()
    dequantize(checkpoint, "model.layers.0.mlp.down_proj", "F16", keep_padding=True)
    bias = {"model.layers.0.self_attn.k_proj.bias": Stored.of("F32", np.linspace(-1, 1, 128))}
    return checkpoint.change(UP, {".svh": None, ".sv": Stored("I16", words("sv", 16))}).change("", bias)


LAYOUTS = {
    "misleading_list": lambda: with_scheme(
        qwen3().quantize(modules=[UP]), modules_to_not_convert=["mlp.up", "model.language_model.layers.1"]
    ),
    "compressed_tensors": lambda: configured(
        llama().quantize("weight_scale", "BF16"), quantization_config=COMPRESSED_TENSORS
    ),
    "ue8m0": lambda: with_scheme(qwen3_moe().quantize("scale", "F8_E8M0", True), scale_fmt="ue8m0"),
    "fused_experts": lambda: fused(qwen3_moe()),
    "f32_norm_and_wrong_dtype": lambda: configured(llama(), dtype="float32").change(
        "model.norm", {".weight": Stored.of("F32", np.linspace(0.5, 1.5, 256))}
    ),
    "old_exl3": old_exl3,
    "exl3_pieces": exl3_per_rank,
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_in_misaligned_shards(name, tmp_path):
    folder = LAYOUTS[name]().save(tmp_path, shards=2, misalign=1)
    assert_same_bits(alone(load(folder)), logits_of(folder, SEQUENCES[1]))


@pytest.mark.parametrize("name", ["qwen3-moe-exl3", "qwen3_moe_fp8"])
def test_checkpoints_from_other_tools(name, device):
    folder = vector_model(name)
    assert_same_bits(alone(load(folder, device)), logits_of(folder, SEQUENCES[1], device=device))


def test_a_quantized_text_model_inside_a_multimodal_checkpoint(tmp_path):
    folder = wrapped(exl3_hybrid(qwen3_5())).save(tmp_path)
    expected = logits_of(folder, SEQUENCES[1])
    for model in (load(folder), load_unpatched(folder)):
        assert np.linalg.norm(model(IDS).logits[0].float().numpy() - expected) < 0.05 * np.linalg.norm(
            expected
        )


BAD_CHECKPOINTS = {
    f"{UP}.weight is e4m3, but has no": lambda: (
        llama().quantize(modules=[UP]).change(UP, {".weight_scale_inv": None})
    ),
    f"{UP}.scale is a scale": lambda: llama().change(UP, {".scale": zeros("F32", 3, 2)}),
    f"{UP}.weight has shape [3, 2]": lambda: llama().change(UP, {".weight": zeros("BF16", 3, 2)}),
    "no tensor model.norm.weight": lambda: llama().change("model.norm", {".weight": None}),
    f"does not use: {UP}.input_scale": lambda: llama().change(UP, {".input_scale": zeros("F32")}),
    "lm_head.weight to the embeddings": lambda: llama().change(
        "lm_head", {".weight": zeros("BF16", 256, 256)}
    ),
    "weight_block_size is None": lambda: configured(llama(), quantization_config={"quant_method": "fp8"}),
    "quant_method is 'awq'": lambda: configured(llama(), quantization_config={"quant_method": "awq"}),
    "auto_map": lambda: configured(llama(), auto_map={"AutoConfig": "code.Config"}),
    "model_type 'new'": lambda: configured(llama(), model_type="new"),
    "refused by transformers": lambda: configured(llama(), hidden_size="wide"),
    "quant_method is not exl3": lambda: configured(seeded_qwen3(), quantization_config=None),
    "lm_head.mul1 holds 0x5": lambda: seeded_qwen3().change("lm_head", {".mul1": marker(5)}),
    "codebook differs": lambda: exl3_per_rank().change(EXPERT, {".rank0.mcg": None}),
    "must share a format": lambda: qwen3_moe().quantize(modules=[EXPERT]),
    "spans gate and up": lambda: fused(ragged_moe().quantize()),
}


@pytest.mark.parametrize("cause", BAD_CHECKPOINTS)
def test_a_bad_checkpoint_is_refused(cause, tmp_path):
    with pytest.raises(InvalidArgument, match=re.escape(cause)) as refusal:
        load(BAD_CHECKPOINTS[cause]().save(tmp_path))
    assert "\n" not in str(refusal.value)


def test_bad_files_and_arguments_are_refused(saved, tmp_path):
    weights = llama().save(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    for cause, call in {
        "cannot read": lambda: load(tmp_path),
        "no folder": lambda: load(tmp_path / "absent"),
        "quant must be": lambda: load(MODELS / "llama", quant="int4"),
        "device must be": lambda: load(MODELS / "llama", "disk"),
        "already quantized": lambda: load(saved(exl3_moe), quant="fp8"),
        "PreTrainedModel": lambda: samebits.transformers.patch(torch.nn.Linear(2, 2)),
        "dtype=torch.bfloat16": lambda: samebits.transformers.patch(load_unpatched(MODELS / "llama").float()),
    }.items():
        with pytest.raises(InvalidArgument, match=cause):
            call()


def test_what_attention_cannot_honour_is_refused(tmp_path):
    model = load(configured(llama(), attention_dropout=0.1).save(tmp_path))
    restarting = torch.arange(9)[None] % 5
    for cause, options in {
        "4-D": {"attention_mask": torch.ones(1, 1, 9, 9, dtype=torch.bool)},
        "packed sequences": {"position_ids": restarting, "use_cache": False},
        "cu_seq_lens_q": {"position_ids": restarting, "cu_seq_lens_q": torch.tensor([0, 5, 9])},
        "other masks": {"is_causal": False},
        "output_attentions": {"output_attentions": True},
        "a column for each": {"attention_mask": torch.ones(1, 8)},
        "past the model's context of 512": {"position_ids": torch.arange(504, 513)[None]},
    }.items():
        with pytest.raises(InvalidArgument, match=cause):
            model(IDS, **options)
    with pytest.raises(InvalidArgument, match="dropout"):
        model.train()(IDS)
    model.eval().set_attn_implementation("sdpa")
    with pytest.raises(InvalidArgument, match="attn_implementation"):
        model(IDS)


def test_the_examples_in_the_docs(saved, tmp_path, monkeypatch, capsys):
    """They run SmolLM2, and assert that it has the engine's bits."""
    page = (Path(__file__).parents[2] / "docs" / "transformers.md").read_text()
    assert REAL_MODEL in page
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my-exl3-model").symlink_to(saved(exl3_moe))
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    printed = capsys.readouterr().out
    for output in re.findall(r"```text\n(.*?)```", page, re.DOTALL):
        assert output in printed
