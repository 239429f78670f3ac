"""Running out of memory says what was needed, and leaves the process usable."""

import contextlib
import re

import pytest
import torch

import samebits as sb
from support.checkpoints import MODELS, Checkpoint, Hole
from support.op_calls import op_call, wrong_variants
from support.running import skip_without_gpu

MIB = 2**20
PROMPT = [5, 6, 7]
SHORTAGE = r"allocating (\d+) bytes on cuda:0 failed: out of memory, with (\d+) of \d+ bytes free"


@contextlib.contextmanager
def gpu_memory_down_to(free):
    torch.cuda.empty_cache()
    taken = []
    try:
        while (excess := torch.cuda.mem_get_info()[0] - free) > 0:
            size = excess // 2 if excess > 32 * MIB else MIB  # PyTorch rounds the sizes between these up.
            taken.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        yield
    finally:
        taken.clear()
        torch.cuda.empty_cache()


@contextlib.contextmanager
def reports_a_shortage():
    with pytest.raises(sb.DeviceError, match=SHORTAGE) as error:
        yield
    needed, free = map(int, re.search(SHORTAGE, str(error.value)).groups())
    assert needed + 4 * MIB > free  # The driver hands out whole pages.


def answer_of(llm):
    return llm.generate(PROMPT, 4, stop_tokens=[])[0].logits_sha256


def test_a_workspace_too_large_for_the_Gpu():
    skip_without_gpu()
    call = op_call("paged_attention", "cuda")
    expected = call.results()
    sums_of_a_copy = 4 * call.tensors["q"].numel() * sb.attention_segments(2**24, 64)
    copies = torch.cuda.mem_get_info()[1] // sums_of_a_copy + 1
    with pytest.raises(sb.DeviceError, match=r"a workspace of \d+ bytes on cuda:0: .*out of memory.* free"):
        call.repeated(copies).with_options(max_kv_length=2**24).run("split")
    assert wrong_variants(call, expected) == []


def test_a_model_too_large_for_the_Gpu(tmp_path):
    skip_without_gpu()
    checkpoint = Checkpoint("llama")
    checkpoint.config["vocab_size"] = 2**19
    checkpoint.tensors["model.embed_tokens.weight"] = Hole("BF16", 2**19, 256)
    folder = checkpoint.save(tmp_path)
    expected = answer_of(sb.LLM(MODELS / "llama", device="cuda"))
    refusal = (
        r"out of memory: the weights take \d+\.\d MB, but cuda:0 has \d+\.\d MB free\. More ranks would not"
    )
    with gpu_memory_down_to(128 * MIB), pytest.raises(sb.DeviceError, match=refusal):
        sb.LLM(folder, device="cuda")
    assert torch.ones(3, device="cuda").sum() == 3
    assert answer_of(sb.LLM(MODELS / "llama", device="cuda")) == expected


def test_a_cache_too_large_for_the_Gpu():
    skip_without_gpu()
    expected = answer_of(sb.LLM(MODELS / "llama", device="cuda"))
    with gpu_memory_down_to(512 * MIB):
        with reports_a_shortage():
            sb.LLM(MODELS / "llama", device="cuda", cache_tokens=2**22)
        # Only if the failed attempt has given its memory back.
        assert answer_of(sb.LLM(MODELS / "llama", device="cuda", cache_tokens=2**18)) == expected


def test_an_engine_goes_on_after_the_Gpu_was_full():
    skip_without_gpu()
    prompts = [[token] * 400 for token in range(32)]
    expected = [each.logits_sha256 for each in sb.LLM(MODELS / "llama", device="cuda").generate(prompts, 4)]
    llm = sb.LLM(MODELS / "llama", device="cuda")
    first = answer_of(llm)
    # The cache then has no room to grow, so requests take turns; or a workspace has none, and the call fails.
    with gpu_memory_down_to(8 * MIB), contextlib.suppress(sb.DeviceError):
        assert [each.logits_sha256 for each in llm.generate(prompts, 4)] == expected
    assert [each.logits_sha256 for each in llm.generate(prompts, 4)] == expected
    assert answer_of(llm) == first


def test_a_model_that_nearly_fills_the_Gpu_runs_with_smaller_steps(tmp_path):
    skip_without_gpu()
    checkpoint = Checkpoint("llama")
    checkpoint.config["vocab_size"] = 2**19  # 512 rows of logits would take 1 GiB.
    checkpoint.tensors["model.embed_tokens.weight"] = Hole("BF16", 2**19, 256)
    folder = checkpoint.save(tmp_path)
    expected = answer_of(sb.LLM(folder, device="cuda"))
    with gpu_memory_down_to(768 * MIB):
        llm = sb.LLM(folder, device="cuda")
        answers = llm.generate([PROMPT] * 300, 4, stop_tokens=[])
    assert {answer.logits_sha256 for answer in answers} == {expected}
    assert 1 < llm.stats().most_streams < 64
