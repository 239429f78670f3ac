"""What cannot be exact is refused by name."""

import importlib
import re
import sys
import tomllib

import pytest
import torch
import transformers

import samebits.trl
from samebits.trl import refusals, versions
from support.grpo import config, logged, make_trainer
from support.hybrid_checkpoints import wrapped
from support.manual import ROOT
from support.patched_models import load_unpatched
from support.small_checkpoints import small_dense, small_hybrid

OPTIONS = {
    "top_k": 50,
    "top_p": 0.9,
    "min_p": 0.1,
    "repetition_penalty": 1.1,
    "vllm_structured_outputs_regex": "a+",
    "generation_kwargs": {"num_beams": 2},
    "cache_implementation": "quantized",
    "use_vllm": True,
    "use_transformers_paged": True,
    "use_transformers_continuous_batching": True,
    "cast_lm_head_to_fp32": True,
    "use_liger_kernel": True,
    "neftune_noise_alpha": 5.0,
    "torch_compile": True,
    "fp16": True,
    "fp16_full_eval": True,
    "bf16_full_eval": True,
    "deepspeed": "zero.json",
    "fsdp": True,
    "parallelism_config": object(),
    "temperature": 0,
}


def refused(cause):
    return pytest.raises(samebits.InvalidArgument, match=re.escape(cause))


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_is_refused_before_the_model_is_loaded(name, tmp_path):
    args = config(tmp_path)
    assert hasattr(args, name)
    setattr(args, name, OPTIONS[name])  # The config itself would ask for other packages, or a GPU.
    with pytest.raises(samebits.InvalidArgument, match=f"^{name}[= ]"):
        samebits.trl.GRPOTrainer(str(tmp_path / "absent"), args=args)


@pytest.mark.parametrize("name", ["peft_config", "quantization_config", "rollout_func"])
def test_an_argument_is_refused(name, tmp_path):
    with refused(f"{name} is not supported"):
        samebits.trl.GRPOTrainer(str(tmp_path / "absent"), **{name: object()})


def test_the_guide_names_every_refused_option():
    guide = (ROOT / "docs/guides/train.md").read_text()
    assert [name for name in refusals.OPTIONS if f"`{name}`" not in guide or name not in OPTIONS] == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bf16": False}, "bf16=False is not supported for an f32 model"),
        ({"model_init_kwargs": {"dtype": "float16"}}, "the model is torch.float16"),
        ({"model_init_kwargs": {"attention_dropout": 0.1}}, "dropout"),
        ({"given": {"quant": "int4"}}, "quant must be 'fp8' or None"),
    ],
)
def test_a_model_that_would_compute_otherwise(options, cause, saved, tmp_path):
    with refused(cause):
        make_trainer(saved(small_dense), tmp_path, **options)


def test_another_architecture(tmp_path):
    sizes = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=1, vocab_size=256)
    with refused("the model cannot be trained with the engine's bits"):
        make_trainer(transformers.AutoModelForCausalLM.from_config(sizes), tmp_path)


def test_a_model_that_takes_images_trains_once_its_text_model_is_saved(tmp_path):
    folder = wrapped(small_hybrid()).save(tmp_path / "whole")
    with refused("Qwen3_5ForConditionalGeneration takes images"):
        make_trainer(folder, tmp_path)
    load_unpatched(folder).save_pretrained(tmp_path / "text")
    trainer = make_trainer(tmp_path / "text", tmp_path, beta=0.1, max_steps=1)
    trainer.train()
    assert logged(trainer, "logprob_gap") == logged(trainer, "kl") == [0]


def test_a_model_on_two_devices(saved):
    model = load_unpatched(saved(small_dense), dtype=torch.bfloat16)
    model.lm_head.to("meta")
    with refused("the model is on cpu and meta"):
        refusals.check_model(model, "bf16")


def test_a_setting_of_accelerate_launch(saved, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "eager")
    with refused("accelerate's dynamo_backend EAGER is not supported"):
        make_trainer(saved(small_dense), tmp_path)


def test_another_release_of_trl(monkeypatch):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert project["trl"] == [*project["transformers"], f"trl=={versions.TESTED}"]
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "1.20.0")
    monkeypatch.delitem(sys.modules, versions.__name__)
    with pytest.raises(ImportError, match=re.escape(f"needs trl=={versions.TESTED}, not 1.20.0")):
        importlib.import_module(versions.__name__)
