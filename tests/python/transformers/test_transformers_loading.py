"""What the transformers integration loads and refuses."""

import json
import re
import runpy
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import samebits.transformers
from samebits import InvalidArgument
from samebits.transformers import versions
from samebits.transformers.loading import Loader
from support.checkpoints import (
    COMPRESSED_TENSORS,
    MODELS,
    REAL_MODEL,
    Stored,
    biased_llama,
    vector_model,
    words,
    zeros,
)
from support.exl3_checkpoints import dequantize, marker, seeded_qwen2, seeded_qwen3
from support.hybrid_checkpoints import exl3_hybrid, qwen3_5, wrapped
from support.moe_checkpoints import exl3_per_rank, exl3_qwen2_moe, fused, qwen2_moe, qwen3_moe, ragged_moe
from support.patched_models import SEQUENCES, alone, exl3_moe, fp8, llama, load, load_unpatched, qwen3
from support.running import assert_same_bits, logits_of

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
    "auto_map": lambda: configured(llama(), auto_map={"AutoConfig": "code.Config"}),
    "tied_with_a_head_of_its_own": lambda: configured(qwen3(), tie_word_embeddings=True),
    "tied_with_only_the_head": lambda: configured(qwen3(), tie_word_embeddings=True).change(
        "model.embed_tokens", {".weight": None}
    ),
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
    f'does not use: "{UP}.input_scale"': lambda: llama().change(UP, {".input_scale": zeros("F32")}),
    "per-tensor FP8": lambda: configured(llama(), quantization_config={"quant_method": "fp8"}),
    '"awq" is not supported': lambda: configured(llama(), quantization_config={"quant_method": "awq"}),
    "model_type 'new'": lambda: configured(llama(), model_type="new"),
    "refused by transformers": lambda: configured(llama(), hidden_size="wide"),
    "quant_method is not exl3": lambda: configured(seeded_qwen3(), quantization_config=None),
    "lm_head.mul1 holds 0x5": lambda: seeded_qwen3().change("lm_head", {".mul1": marker(5)}),
    "rank0 has another codebook": lambda: exl3_per_rank().change(EXPERT, {".rank0.mcg": None}),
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
        "truncated": lambda: load(tmp_path),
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
    for cause, options in {
        "4-D": {"attention_mask": torch.ones(1, 1, 9, 9, dtype=torch.bool)},
        "gaps in position_ids": {"position_ids": 2 * torch.arange(9)[None], "use_cache": False},
        "cannot honour new_option": {"new_option": 1},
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


def test_an_unknown_option_of_a_mask_is_refused(saved):
    model = load(saved(llama))
    mask = transformers.AttentionMaskInterface()["samebits"](1, 9, 9, new_option=4)
    with pytest.raises(InvalidArgument, match="the mask's new_option"):
        model(IDS, mask, past_key_values=transformers.DynamicCache())


def test_an_untested_transformers_is_refused(monkeypatch):
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert f"transformers{versions.TESTED}" in project["optional-dependencies"]["transformers"]
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.99.0")
    with pytest.raises(ImportError, match=r"not 5\.99\.0"):
        runpy.run_path(versions.__file__)


@pytest.mark.parametrize("make", [biased_llama, fp8(qwen3_moe), exl3_qwen2_moe, lambda: fused(qwen3_moe())])
def test_a_model_does_not_keep_reading_its_files(make, tmp_path):
    file = make().save(tmp_path) / "model.safetensors"
    models = [load(tmp_path)]
    if make is not fp8(qwen3_moe):  # transformers' own FP8 loader needs accelerate.
        models.append(load_unpatched(tmp_path))
        samebits.transformers.patch(models[-1])
    expected = alone(models[0])
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    for model in models:
        assert_same_bits(alone(model), expected)


def test_a_file_that_changes_while_it_is_loaded_is_refused(tmp_path, monkeypatch):
    file, tie = llama().save(tmp_path) / "model.safetensors", Loader._tie

    def overwrite_then_tie(*arguments):
        with file.open("r+b") as opened:
            opened.seek(-2, 2)
            opened.write(b"\0\0")
        tie(*arguments)

    monkeypatch.setattr(Loader, "_tie", overwrite_then_tie)
    with pytest.raises(InvalidArgument, match="was overwritten"):
        load(tmp_path)


@pytest.mark.parametrize("quant", [None, "fp8"])
@pytest.mark.parametrize("make", [llama, qwen2_moe, lambda: fused(qwen3_moe())])
def test_an_f32_checkpoint_is_rounded_to_nearest_even(make, quant, tmp_path):
    wide, rounded = make(), make()
    for name, tensor in wide.tensors.items():
        # A quarter, a half or three quarters of the way to the next bf16.
        bits = tensor.array.astype("<u4") << 16 | words(name, *tensor.array.shape).view("<u2") & 0xC000
        wide.tensors[name] = Stored("F32", bits.view("<f4"))
        rounded.tensors[name] = Stored.of("BF16", bits.view("<f4"))
    if "lm_head.weight" not in wide.tensors:
        wide.tensors["lm_head.weight"] = wide.tensors["model.embed_tokens.weight"]
    expected = logits_of(rounded.save(tmp_path / "rounded"), SEQUENCES[1], quant=quant)
    assert_same_bits(alone(load(wide.save(tmp_path / "wide"), quant=quant)), expected)
    assert_same_bits(logits_of(tmp_path / "wide", SEQUENCES[1], quant=quant), expected)


def test_generation_options_in_the_config_are_kept(tmp_path):
    folder = configured(llama(), repetition_penalty=1.5).save(tmp_path)
    for model in (load_unpatched(folder), load(folder)):
        assert model.generation_config.repetition_penalty == 1.5


def test_a_table_of_ngrams_in_shards():
    folder = vector_model("qwen4_exp")
    expected = load_unpatched(folder, dtype=torch.bfloat16)
    samebits.transformers.patch(expected)
    assert torch.equal(load(folder)(IDS).logits, expected(IDS).logits)


@pytest.mark.parametrize("name", ["compressed_tensors", "misleading_list", "ue8m0"])
def test_a_saved_config_describes_the_saved_tensors(name, tmp_path):
    model = load(LAYOUTS[name]().save(tmp_path / "given"), quant="fp8")
    model.save_pretrained(tmp_path)
    scheme = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert scheme["quant_method"] == "fp8"
    assert all(module.endswith(("lm_head", "mlp.gate")) for module in scheme["modules_to_not_convert"])
    assert_same_bits(alone(load(tmp_path)), alone(model))


def test_the_examples_in_the_docs(saved, tmp_path, monkeypatch, capsys):
    """They run SmolLM2, and assert that it has the engine's bits."""
    page = (Path(__file__).parents[3] / "docs" / "transformers.md").read_text()
    assert REAL_MODEL in page
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my-exl3-model").symlink_to(saved(exl3_moe))
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    printed = capsys.readouterr().out
    for output in re.findall(r"```text\n(.*?)```", page, re.DOTALL):
        assert output in printed
