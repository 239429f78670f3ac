"""A patched model has the engine's bits, however transformers batches and caches it."""

import copy

import pytest
import torch
import transformers

import samebits.transformers
from support.checkpoints import Checkpoint, biased_llama, qwen2
from support.exl3_checkpoints import seeded_llama, seeded_qwen2, seeded_qwen3
from support.moe_checkpoints import (
    exl3_per_rank,
    exl3_qwen2_moe,
    fused,
    qwen2_moe,
    qwen3_moe,
    ragged_moe,
)
from support.patched_models import SEQUENCES, alone, exl3_moe, fp8, llama, load, load_unpatched, padded, qwen3
from support.running import assert_same_bits, logits_of

MODELS = {
    "llama": llama,
    "llama_fp8": fp8(biased_llama),
    "llama_exl3": seeded_llama,
    "qwen2": qwen2,
    "qwen2_fp8": fp8(qwen2),
    "qwen2_exl3": seeded_qwen2,
    "qwen3": qwen3,
    "qwen3_fp8": fp8(qwen3),
    "qwen3_exl3": seeded_qwen3,
    "qwen3_moe": qwen3_moe,
    "qwen3_moe_fp8": fp8(qwen3_moe),
    "qwen3_moe_exl3": exl3_moe,
    "qwen2_moe": qwen2_moe,
    "qwen2_moe_exl3": exl3_qwen2_moe,
}


def assert_batch(logits, mask, expected):
    for row, live, wanted in zip(logits, mask, expected, strict=True):
        assert_same_bits(row[live == 1].cpu().numpy(), wanted)


def assert_generates_as_the_engine(model, folder, **options):
    batch = padded(SEQUENCES, "left", model.device)
    options |= {
        "output_logits": True,
        "return_dict_in_generate": True,
        "pad_token_id": 7,
        "eos_token_id": None,
    }
    result = model.generate(**batch, max_new_tokens=3, do_sample=False, **options)
    steps = torch.stack(result.logits, 1).cpu().numpy()
    engine = []
    for prompt, new, logits in zip(SEQUENCES, result.sequences[:, -3:].tolist(), steps, strict=True):
        engine.append(logits_of(folder, prompt + new[:-1], device=model.device.type))
        assert_same_bits(logits, engine[-1][-3:])
    return [logits[:-2] for logits in engine]


@pytest.mark.parametrize("name", MODELS)
def test_alone_padded_generated_and_in_the_engine(name, saved, device):
    folder = saved(MODELS[name])
    model = load(folder, device)
    report = samebits.transformers.patch(model)
    assert (report.exact, report.left) == (True, {})
    expected = assert_generates_as_the_engine(model, folder)
    assert_same_bits(alone(model, SEQUENCES[0]), expected[0])
    for side in ("left", "right"):
        batch = padded(SEQUENCES, side, device)
        assert_batch(model(**batch).logits, batch["attention_mask"], expected)


@pytest.mark.parametrize("quant", [None, "fp8"])
@pytest.mark.parametrize("make", [llama, qwen2_moe, ragged_moe])
def test_patching_a_loaded_model_equals_loading_and_the_engine(make, quant, saved, device):
    folder = saved(make)
    model = load_unpatched(folder, dtype=torch.float16 if make is ragged_moe else "auto").to(device)
    assert samebits.transformers.patch(model, quant).exact
    expected = logits_of(folder, SEQUENCES[1], device=device, quant=quant)
    assert_same_bits(alone(model), expected)
    assert_same_bits(alone(load(folder, device, quant=quant)), expected)


@pytest.mark.parametrize("trainable", [False, True])
def test_an_older_numerics_version_has_the_engines_bits(trainable, saved, device):
    folder, tokens = saved(llama), [position * 7 % 200 for position in range(100)]
    model = load_unpatched(folder).to(device).requires_grad_(False)
    samebits.transformers.patch(model, trainable=trainable, numerics=1)
    samebits.transformers.patch(model, trainable=trainable)
    assert_same_bits(alone(model, tokens), logits_of(folder, tokens, numerics=1))
    assert (alone(model, tokens) != logits_of(folder, tokens)).any()
    with pytest.raises(samebits.InvalidArgument, match="numerics must be at most"):
        samebits.transformers.patch(model, trainable=trainable, numerics=99)


@pytest.mark.parametrize("make", [seeded_llama, exl3_moe])
def test_transformers_itself_loads_exl3(make, saved):
    model, info = load_unpatched(saved(make), output_loading_info=True)
    assert not any(info.values())
    assert_same_bits(alone(model), logits_of(saved(make), SEQUENCES[1]))


def test_positions_given_or_not_and_holes_in_the_mask(saved, device):
    model = load(saved(llama), device)
    batch = padded(SEQUENCES[:2], "left", device)
    ids, mask = batch.values()
    mask[0, 3:6] = 0
    expected = [alone(model, SEQUENCES[0][:3] + SEQUENCES[0][6:]), alone(model)]
    assert_batch(model(ids, mask, position_ids=mask.cumsum(1) - 1).logits, mask, expected)
    assert_batch(model.lm_head(model.model(ids, mask).last_hidden_state), mask, expected)
    embedded = model.get_input_embeddings()(ids)
    assert_batch(model(inputs_embeds=embedded, attention_mask=mask, use_cache=False).logits, mask, expected)
    assert (
        model(ids, mask, position_ids=mask.cumsum(1) + 4).logits[1, -1].cpu().numpy() != expected[1][-1]
    ).any()


@pytest.mark.parametrize("side", ["left", "right"])
def test_chunks_through_a_cache(side, saved, device):
    model = load(saved(llama), device)
    ids, mask = padded(SEQUENCES, side, device).values()
    cache, chunks = transformers.DynamicCache(), []
    for start, end in [(0, 5), (5, 6), (6, 66), (66, 70)]:
        chunks.append(model(ids[:, start:end], mask[:, :end], past_key_values=cache).logits)
    assert_batch(torch.cat(chunks, 1), mask, [alone(model, tokens) for tokens in SEQUENCES])


@pytest.mark.parametrize("make", [llama, qwen3])
def test_a_static_cache(make, saved, device):
    model = load(saved(make), device)
    assert_generates_as_the_engine(model, saved(make), cache_implementation="static", disable_compile=True)
    # generate() does this in releases between the two that CI runs.
    mask = transformers.AttentionMaskInterface()["samebits"](1, 2, 2)
    assert mask.contiguous() is mask


def test_beams_do_not_depend_on_the_batch(saved, device):
    model = load(saved(qwen3), device)
    options = {"num_beams": 2, "max_new_tokens": 3, "pad_token_id": 7, "eos_token_id": None}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    together, single = (
        model.generate(**padded(s, "left", device), **options) for s in (SEQUENCES[1:], SEQUENCES[2:])
    )
    assert torch.equal(together.logits[-1][2:], single.logits[-1])


@pytest.mark.parametrize("make", [llama, fp8(qwen3_moe), seeded_llama, exl3_per_rank])
def test_moving_casting_copying_and_saving_keep_the_bits(make, saved, device, tmp_path):
    model = load(saved(make))
    expected = logits_of(saved(make), SEQUENCES[1], device=device)
    moved = copy.deepcopy(model).to(device, torch.bfloat16)
    assert_same_bits(alone(moved), expected)

    for name, tensor in moved.state_dict().items():
        if not name.endswith(("mcg", "mul1")):
            tensor.zero_()
    moved.load_state_dict(moved.state_dict())
    assert not alone(moved).any()
    moved.load_state_dict(model.state_dict())
    assert_same_bits(alone(moved), expected)

    moved.save_pretrained(tmp_path)
    assert_same_bits(alone(load(tmp_path, device)), expected)
    qwen3().tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert_same_bits(logits_of(tmp_path, SEQUENCES[1], device=device), expected)


@pytest.mark.parametrize("make", [fp8(qwen2), exl3_moe, lambda: fused(qwen3_moe().quantize())])
def test_a_model_holds_what_is_stored_and_no_more(make, saved):
    model = load(saved(make))
    stored = Checkpoint(saved(make)).tensors
    assert {name: t.nbytes for name, t in model.state_dict().items()} == {
        n: t.array.nbytes for n, t in stored.items()
    }
    held = sum(t.untyped_storage().nbytes() for t in [*model.parameters(), *model.buffers()])
    assert held - model.model.rotary_emb.table.nbytes < 1.01 * sum(t.array.nbytes for t in stored.values())


def test_patching_twice_and_quantizing_later(saved, tmp_path):
    model = load_unpatched(saved(qwen3_moe))
    names = list(model.state_dict())
    report, modules = samebits.transformers.patch(model), list(model.modules())
    assert samebits.transformers.patch(model) == report
    assert (list(model.modules()), list(model.state_dict())) == (modules, names)
    assert len(model.model._forward_pre_hooks) == 1

    moved = samebits.transformers.patch(model, "fp8").moved
    kinds = [moved[name] for name in ("model.layers.0.mlp.experts", "model.layers.0.mlp.gate", "lm_head")]
    assert kinds == ["FP8 experts", "16-bit router", "16-bit linear"]
    expected = logits_of(saved(qwen3_moe), SEQUENCES[1], quant="fp8")
    assert_same_bits(alone(model), expected)
    model.save_pretrained(tmp_path)
    assert_same_bits(alone(load(tmp_path)), expected)


def test_a_cast_to_f16_equals_loading_in_f16(saved):
    cast, loaded = load(saved(llama)).half(), load_unpatched(saved(llama), dtype=torch.float16)
    samebits.transformers.patch(loaded)
    assert_same_bits(alone(cast), alone(loaded))
    assert cast.lm_head.weight is cast.model.embed_tokens.weight


@pytest.mark.parametrize("recorded_before", [False, True])
def test_recorded_outputs(recorded_before, saved):
    model, ids = load_unpatched(saved(qwen3_moe)), torch.tensor([SEQUENCES[1]])
    options = {"output_router_logits": True, "output_hidden_states": True, "labels": ids}
    before = (model if recorded_before else copy.deepcopy(model))(ids, **options)
    samebits.transformers.patch(model)
    after = model(ids, **options)
    assert (len(after.router_logits), len(after.hidden_states)) == (2, 3)
    torch.testing.assert_close(after.router_logits[0], before.router_logits[0].float(), atol=0.05, rtol=0)
    assert not after.loss.requires_grad


@pytest.mark.parametrize("quant", [None, "fp8"])
def test_odd_experts_keep_the_rows_that_a_gpu_needs(quant, saved, tmp_path):
    model = load(saved(ragged_moe), quant=quant)
    model.save_pretrained(tmp_path)
    assert_same_bits(alone(load(tmp_path)), alone(model))
    experts = model.model.layers[1].mlp.experts
    for moved in (experts, copy.deepcopy(experts).to("meta")):
        assert all(w.stride(1) * w.element_size() % 16 == 0 for w in (moved.gate_up_proj, moved.down_proj))


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_a_pass_waits_for_the_device_once(saved):
    model, batch = load(saved(exl3_moe)), padded(SEQUENCES[1:], "left")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(**batch)
    waits = [event for event in profile.events() if event.name in ("aten::item", "aten::nonzero")]
    assert len(waits) == 1
