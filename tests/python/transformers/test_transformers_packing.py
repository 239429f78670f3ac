"""Sequences that share a row have the bits that they have alone."""

import pytest
import torch
import transformers

import samebits.transformers
from samebits import InvalidArgument
from support.moe_checkpoints import qwen3_moe
from support.other_architectures import CASES, error, tiny
from support.patched_models import SEQUENCES, alone, llama, load
from support.running import assert_same_bits

# One fills a page exactly, and two in a row have the same position.
PACKED = [SEQUENCES[1], SEQUENCES[0], SEQUENCES[2], SEQUENCES[2], SEQUENCES[0][6:]]
FLASH = ["cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"]


def flattened(sequences, names=("position_ids",), device="cpu"):
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = transformers.BatchEncoding(collate([{"input_ids": tokens} for tokens in sequences]))
    given = {name: batch[name] for name in ("input_ids", *names)}
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in given.items()}


def each_alone(model, sequences):
    return torch.cat([torch.from_numpy(alone(model, tokens)) for tokens in sequences]).numpy()


@pytest.mark.parametrize("make", [llama, qwen3_moe])
def test_each_way_to_describe_them(make, saved, device):
    model = load(saved(make), device)
    expected = each_alone(model, PACKED)
    static = transformers.StaticCache(config=model.config, max_cache_len=200)
    for names, options in [
        (["position_ids"], {}),
        (["position_ids"], {"use_cache": False}),
        (["position_ids"], {"past_key_values": static}),
        (FLASH, {}),
        (["seq_idx"], {}),
        (["position_ids", "seq_idx", "labels", *FLASH], {"use_cache": True}),
    ]:
        logits = model(**flattened(PACKED, names, device), **options).logits
        assert_same_bits(logits[0].cpu().numpy(), expected)


def test_packed_rows_with_padding(saved, device):
    model, (long, short, one) = load(saved(llama), device), SEQUENCES
    ids = torch.tensor([[7, 7, *short, 7, *long[:5]], [*one, *long[:13], 7, 7, 7], [7] * 17], device=device)
    mask = torch.tensor([[0, 0, *[1] * 9, 0, *[1] * 5], [1] * 14 + [0] * 3, [0] * 17], device=device)
    positions = torch.tensor([[1, 1, *range(9), 0, *range(5)], [0, *range(13), 0, 0, 0], [0] * 17])
    expected = each_alone(model, [short, long[:5], one, long[:13]])
    for options in (
        {"position_ids": positions.to(device)},
        {"cu_seq_lens_q": torch.tensor([0, 9, 14, 15, 28])},
    ):
        assert_same_bits(model(ids, mask, **options).logits[mask == 1].cpu().numpy(), expected)


@pytest.mark.parametrize("name", ["gpt2", "llama_yarn"])
def test_a_model_that_is_not_exact(name):
    model = tiny(CASES[name][0], **CASES[name][1])
    samebits.transformers.patch(model)
    expected = torch.cat([model(torch.tensor([tokens])).logits[0] for tokens in PACKED]).float()
    for names in (["position_ids"], FLASH):
        assert error(model(**flattened(PACKED, names)).logits[0], expected) < 0.01


def test_what_would_join_them_is_refused(saved):
    model, batch = load(saved(llama)), flattened(SEQUENCES[1:])
    ids, (packed, plain) = batch["input_ids"], (transformers.DynamicCache() for _ in range(2))
    model(**batch, past_key_values=packed)
    model(ids, past_key_values=plain)
    hybrid = tiny(CASES["qwen3_5"][0], **CASES["qwen3_5"][1])
    samebits.transformers.patch(hybrid)

    def edges(*values):
        return torch.tensor(values)

    for cause, call in [
        ("through a cache", lambda: model(ids[:, :1], past_key_values=packed)),
        ("through a cache", lambda: model(**batch, past_key_values=plain)),
        ("through a cache", lambda: model.generate(**batch, max_new_tokens=2, eos_token_id=None)),
        ("recurrent layers", lambda: hybrid(**batch)),
        ("rise from 0 to the number of tokens, 10", lambda: model(ids, cu_seq_lens_q=edges(0, 9))),
        ("start again inside", lambda: model(**batch, cu_seq_lens_q=edges(0, 4, 10))),
        ("the same sequences", lambda: model(ids, cu_seq_lens_q=edges(0, 9, 10), cu_seq_lens_k=edges(0, 10))),
        ("into the next", lambda: model(ids.view(2, 5), cu_seq_lens_q=edges(0, 9, 10))),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            call()


def test_a_compiled_pass_never_joins_them(saved):
    model, batch = load(saved(llama)), flattened(SEQUENCES[1:])
    ids = batch["input_ids"]
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert torch.equal(compiled(ids, use_cache=False).logits, model(ids).logits)
    with pytest.raises(RuntimeError, match="packed sequences"):
        compiled(**batch, attention_mask=torch.ones_like(ids), use_cache=False)
