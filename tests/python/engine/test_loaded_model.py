"""A loaded model is what was loaded, whatever then happens to its files or its process."""

import ctypes
import json
import os
import platform
import resource
import shutil
import subprocess
import sys

import pytest

import samebits
from samebits import LLM
from support.checkpoints import Checkpoint, Hole, Stored
from support.exl3_checkpoints import seeded_qwen3
from support.hybrid_checkpoints import qwen4_exp
from support.moe_checkpoints import qwen3_moe
from support.running import COMMAND

PROMPT = list(range(10, 30))


def answer(llm, **options):
    [result] = llm.generate(PROMPT, 4, stop_tokens=[], **options)
    return result.logits_sha256, result.logprobs, result.sampled_logprobs


def overwrite(file):
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))


def empty(file):
    file.write_bytes(b"")


@pytest.mark.parametrize("damage", [overwrite, empty])
@pytest.mark.parametrize("make", [lambda: Checkpoint("qwen3"), qwen3_moe, seeded_qwen3])
def test_changing_the_files_changes_no_bit_and_makes_no_false_receipt(make, damage, device, tmp_path):
    folder = make().save(tmp_path / "model")
    intact = shutil.copytree(folder, tmp_path / "intact")
    hashed, unhashed = LLM(folder, device=device), LLM(folder, device=device)
    hashed.weights_sha256()
    damage(folder / "model.safetensors")
    assert answer(hashed) == answer(unhashed) == answer(LLM(intact, device="cpu"))
    assert samebits.replay(samebits.Receipt.of(hashed, hashed.generate(PROMPT, 2)), intact)
    with pytest.raises(samebits.InvalidArgument, match="was overwritten"):
        samebits.Receipt.of(unhashed, unhashed.generate(PROMPT, 2))


@pytest.mark.parametrize("damage", [overwrite, empty])
@pytest.mark.parametrize(("make", "copies"), [(qwen4_exp, None), (qwen3_moe, False)])
def test_what_is_still_read_from_a_changed_file_is_refused_with_finished_work_kept(
    make, copies, damage, tmp_path
):
    llm = LLM(make().save(tmp_path), device="cpu", copy_weights=copies)
    requests = [samebits.Request([5], max_tokens=1), PROMPT]
    with pytest.raises(samebits.InvalidArgument, match="was overwritten") as caught:
        llm.generate(requests, 9, stop_tokens=[], on_result=lambda *_: damage(tmp_path / "model.safetensors"))
    assert [each and len(each.tokens) for each in caught.value.results] == [1, None]


@pytest.mark.parametrize("damage", [overwrite, empty])
def test_a_file_that_changes_during_the_loading_is_refused(damage, tmp_path):
    file = Checkpoint("qwen3").save(tmp_path) / "model.safetensors"
    with pytest.raises(samebits.InvalidArgument, match="was overwritten"):
        LLM(tmp_path, on_progress=lambda *_: damage(file))


def test_the_files_may_be_deleted(tmp_path):
    llm = LLM(folder := qwen4_exp().save(tmp_path / "model"))
    expected = answer(llm), LLM(folder).weights_sha256()
    shutil.rmtree(folder)
    assert (answer(llm), llm.weights_sha256()) == expected


def test_small_files_are_those_of_the_loading(tmp_path, monkeypatch):
    folder = Checkpoint("qwen3").save(tmp_path / "m")
    (folder / "generation_config.json").write_text('{"eos_token_id": 9}')
    (folder / "chat_template.jinja").write_text("<{{ messages[0].content }}>")
    monkeypatch.chdir(tmp_path)
    llm = LLM("m")
    monkeypatch.chdir("/")
    shutil.rmtree(folder)
    assert (9 in llm.stop_tokens, llm._prompt_text(llm.encode("a"))) == (True, "<a>")


@pytest.mark.parametrize("limit", [resource.RLIMIT_AS, resource.RLIMIT_DATA], ids=["address space", "data"])
def test_replay_takes_a_checkpoint_four_times_larger_than_the_memory(limit, tmp_path, monkeypatch):
    checkpoint, layers, experts = qwen3_moe(), 24, 320
    checkpoint.config |= {"num_hidden_layers": layers, "num_experts": experts, "layer_types": None}
    first = {name: tensor for name, tensor in checkpoint.tensors.items() if ".layers.0." in name}
    first["model.layers.0.mlp.gate.weight"] = Stored.of("BF16", [[0] * 128] * experts)
    for expert in range(checkpoint.tensors["model.layers.0.mlp.gate.weight"].array.shape[0], experts):
        for projection, shape in {"gate": (384, 128), "up": (384, 128), "down": (128, 384)}.items():
            first[f"model.layers.0.mlp.experts.{expert}.{projection}_proj.weight"] = Hole("BF16", *shape)
    for layer in range(layers):
        checkpoint.tensors |= {
            name.replace(".layers.0.", f".layers.{layer}."): each for name, each in first.items()
        }
    cap = (checkpoint.save(tmp_path) / "model.safetensors").stat().st_size // 4
    assert 500e6 < cap < 600e6
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # Each thread's stack and heap count as address space.

    def capped(*arguments):
        line = [*COMMAND, *map(str, arguments), "--device", "cpu", "--json"]
        done = subprocess.run(
            line, capture_output=True, preexec_fn=lambda: resource.setrlimit(limit, (cap, cap))
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    capped("run", tmp_path, "--prompt", "Hi", "--max-tokens", 1, "--receipt", tmp_path / "receipt")
    assert capped("replay", tmp_path / "receipt")["confirmed"]


def test_a_forked_child_can_go_on_with_the_same_bits(saved):
    program = """
import os, signal, sys, samebits
llm = samebits.LLM(sys.argv[1], device="cpu", reuse_prefixes=False)
def answer(): return llm.generate("Hello" * 20, 2)[0].logits_sha256
expected = answer()
if os.fork() == 0:
    signal.alarm(30)
    os._exit(answer() != expected)
sys.exit(os.wait()[1] != 0 or answer() != expected)
"""
    subprocess.run(
        [sys.executable, "-c", program, saved(qwen3_moe)],
        check=True,
        env=os.environ | {"OMP_NUM_THREADS": "3"},
    )


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the modes have other numbers elsewhere")
@pytest.mark.parametrize("mode", [0x400, 0x800, 0xC00], ids=["down", "up", "to zero"])
def test_the_callers_rounding_mode_changes_no_bit(mode, saved, device):
    def results():
        llm = LLM(saved(qwen4_exp), device=device, quant="fp8")
        divergence = samebits.kld(LLM(saved(qwen4_exp), device=device), llm, PROMPT)
        return (
            answer(llm, temperature=0.7, top_p=0.9, seed=1),
            llm.info.config,
            divergence.mean,
            divergence.p90,
        )

    expected, libm = results(), ctypes.CDLL("libm.so.6")
    libm.fesetround(mode)
    try:
        assert results() == expected
        assert libm.fegetround() == mode
    finally:
        libm.fesetround(0)
