"""What trainers do to a model works on a trainable one, and what cannot be exact is refused."""

import copy
import multiprocessing
import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file

import samebits
import samebits.transformers
from samebits import InvalidArgument
from samebits.transformers import logprobs, patch
from support.exl3_checkpoints import seeded_llama
from support.hybrid_checkpoints import qwen3_5, qwen3_5_moe, wrapped
from support.moe_checkpoints import qwen2_moe, qwen3_moe, ragged_moe
from support.other_architectures import CASES, HYBRID, tiny
from support.patched_models import fp8, llama, load, load_unpatched, padded
from support.running import assert_same_bits, logits_of
from support.small_checkpoints import small_dense, small_hybrid
from support.trainable_models import (
    SHORT_ROWS,
    assert_close,
    engine_scores,
    gradients,
    loss_of,
    scores_of,
    train_on_rank,
    trainable,
)


@pytest.mark.parametrize(
    ("make", "quant", "dtype"),
    [(llama, None, torch.bfloat16), (qwen2_moe, "fp8", torch.float32), (qwen3_5, None, torch.float32)],
)
def test_steps_of_an_optimizer(make, quant, dtype, saved, device, tmp_path):
    model = load_unpatched(saved(make), dtype=dtype).to(device).train()
    parameters = list(model.named_parameters())
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
    patch(model, quant, trainable=True)
    assert [(name, id(p)) for name, p in model.named_parameters()] == [
        (name, id(p)) for name, p in parameters
    ]
    model.save_pretrained(tmp_path / "before")
    llm, losses = samebits.LLM(tmp_path / "before", device=device, quant=quant), []
    for _ in range(2):
        losses.append(-scores_of(model, SHORT_ROWS).mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    with torch.no_grad():
        scores = scores_of(model, SHORT_ROWS).cpu()
    assert -scores.mean() < losses[1].item() < losses[0].item()

    llm.update_weights(model.state_dict())
    model.save_pretrained(tmp_path / "after")
    for engine in (llm, samebits.LLM(tmp_path / "after", device=device, quant=quant)):
        assert_same_bits(scores.numpy(), engine_scores(engine, SHORT_ROWS).numpy())
    stock = load_unpatched(tmp_path / "after").state_dict()
    assert all(torch.equal(stock[name], held.cpu()) for name, held in model.state_dict().items())


@pytest.mark.parametrize("make", [qwen3_moe, small_hybrid])
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}])
def test_generate_has_the_engines_logits(make, options, saved, device, tmp_path):
    model = trainable(saved(make), device).eval()
    for weight in model.parameters():
        weight.data.mul_(1.25)  # As some optimizers write, without a trace.
    model.save_pretrained(tmp_path)
    options = options | {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    result = model.generate(
        **padded(SHORT_ROWS, "left", device), max_new_tokens=5, pad_token_id=7, eos_token_id=None, **options
    )
    for row, prompt in enumerate(SHORT_ROWS):
        beams = result.beam_indices[row] if "num_beams" in options else [row] * 5
        found = torch.stack([step[beam] for step, beam in zip(result.logits, beams, strict=True)])
        expected = logits_of(tmp_path, prompt + result.sequences[row, -5:-1].tolist(), device=device)
        assert_same_bits(found.cpu().numpy(), expected[-5:])


@pytest.mark.parametrize("make", [qwen2_moe, small_hybrid])
def test_checkpointing_autocast_and_copies_change_nothing(make, saved, device):
    model = trainable(saved(make), device)
    expected = scores_of(model, SHORT_ROWS)
    wanted = gradients(model, loss_of(expected))

    def check(model):
        scores = scores_of(model, SHORT_ROWS)
        assert torch.equal(scores, expected)
        assert_close(gradients(model, loss_of(scores)), wanted, 0.01 if device == "cuda" else 0)

    with torch.autocast(device, torch.bfloat16):
        check(model)
    check(pickle.loads(pickle.dumps(model)))
    for reentrant in (False, True):
        twin = copy.deepcopy(model)
        twin.gradient_checkpointing_enable({"use_reentrant": reentrant})
        check(twin)


def test_a_compiled_model(saved):
    model, ids = trainable(saved(small_dense)), torch.tensor([SHORT_ROWS[0]])
    expected, found = (
        run(ids, labels=ids, use_cache=False) for run in (model, torch.compile(model, backend="eager"))
    )
    assert torch.equal(found.logits, expected.logits)
    assert_close(gradients(model, found.loss), gradients(model, expected.loss), 0)


def test_separate_experts_are_loaded(saved):
    model = trainable(saved(qwen3_moe))
    expected = scores_of(model, SHORT_ROWS)
    for weight in model.parameters():
        weight.data.zero_()
    model.load_state_dict(load_file(saved(qwen3_moe) / "model.safetensors"))
    assert torch.equal(scores_of(model, SHORT_ROWS), expected)


def test_f32_vectors_of_a_16_bit_model_are_not_rounded(saved, device):
    model = load_unpatched(saved(small_hybrid))
    model.load_state_dict(load_file(saved(small_hybrid) / "model.safetensors"), assign=True)
    assert model.model.layers[0].linear_attn.A_log.dtype == torch.float32
    patch(model.to(device), trainable=True)
    expected = engine_scores(samebits.LLM(saved(small_hybrid), device=device), SHORT_ROWS)
    assert torch.equal(scores_of(model, SHORT_ROWS).cpu(), expected)


def test_frozen_parameters_stay_frozen(saved):
    model = load_unpatched(saved(qwen3_5_moe)).requires_grad_(False)
    names = ["model.layers.0.linear_attn.dt_bias", "model.layers.1.mlp.experts.down_proj"]
    for name in names:
        model.get_parameter(name).requires_grad_()
    patch(model, trainable=True)
    loss_of(scores_of(model, SHORT_ROWS)).backward()
    found = {
        name: weight.grad.float() for name, weight in model.named_parameters() if weight.grad is not None
    }
    every = gradients(model.requires_grad_(), loss_of(scores_of(model, SHORT_ROWS)))
    assert_close(found, {name: every[name] for name in names}, 0)


def test_a_longer_vocabulary_stays_exact_and_tied(saved, tmp_path):
    model = trainable(saved(llama))
    model.resize_token_embeddings(264)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(tmp_path)
    rows = [[5, 263, 9]]
    assert torch.equal(scores_of(model, rows), engine_scores(samebits.LLM(tmp_path, device="cpu"), rows))


def test_two_processes(saved, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["support.trainable_models"])
    arguments = tmp_path, saved(qwen3_5_moe)
    processes = [
        context.Process(target=train_on_rank, args=(rank, *arguments), daemon=True) for rank in range(2)
    ]
    for process in processes:
        process.start()
    model = trainable(saved(qwen3_5_moe), dtype=torch.bfloat16)
    scores = [scores_of(model, [row]) for row in SHORT_ROWS]
    expected = gradients(model, sum(map(loss_of, scores)) / 2)
    for rank, process in enumerate(processes):
        process.join(300)
        assert process.exitcode == 0
        notes = torch.load(tmp_path / f"{rank}.pt")
        assert "cast_forward_inputs=False" in notes.pop("refusal")
        assert len(notes) == 3
        for own_scores, own_gradients in notes.values():
            assert torch.equal(own_scores, scores[rank])
            assert_close(own_gradients, expected, 0.02)


def with_adapter(model):
    """As PEFT wraps a layer."""
    adapter = torch.nn.Module()
    adapter.base_layer = model.model.layers[0].mlp.up_proj
    model.model.layers[0].mlp.up_proj = adapter
    return torch.nn.Sequential(model)


def with_own_norm():
    model = tiny("llama")
    model.model.norm = torch.nn.LayerNorm(128)
    return model


def with_wrapped_forward():
    model = tiny("llama")
    model.lm_head.forward = model.lm_head.forward
    return model


def case(name):
    return lambda _: tiny(CASES[name][0], **CASES[name][1])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda _: with_adapter(tiny("llama")), "up_proj has an unmerged adapter"),
        (lambda _: tiny("llama", attention_dropout=0.1), "attention_dropout is 0.1"),
        (lambda saved: load(saved(seeded_llama)), "holds EXL3 weights"),
        (lambda saved: load(saved(fp8(llama))), "holds FP8 weights"),
        (lambda saved: load(saved(small_dense)), "patched without trainable=True"),
        (lambda saved: load_unpatched(saved(ragged_moe)), "mlp.experts are no multiples of 16"),
        (lambda _: with_own_norm(), "model.norm is a LayerNorm"),
        (lambda _: with_wrapped_forward(), "forward of lm_head is wrapped"),
        (lambda _: torch.nn.Sequential(tiny("llama")), "patch before wrapping"),
        (lambda _: tiny("llama").double(), "float64"),
        (lambda _: tiny("qwen3_5_text", **HYBRID, linear_key_head_dim=64), "linear_key_head_dim is 64"),
        (case("gemma"), "architecture is gemma"),
        (case("mistral_window"), "sliding_attention"),
        (case("llama_yarn"), "yarn"),
        (case("llama_small_heads"), "head size is 32"),
        (case("llama_relu"), "hidden_act is relu"),
    ],
)
def test_refusals_leave_the_model_alone(make, cause, saved):
    model = make(saved)
    before = repr(model)
    with pytest.raises(InvalidArgument, match=cause):
        patch(model, trainable=True)
    assert repr(model) == before


def test_a_vision_tower_is_refused(tmp_path):
    config = transformers.AutoConfig.from_pretrained(wrapped(small_hybrid()).save(tmp_path))
    with pytest.raises(InvalidArgument, match="AutoModelForCausalLM"):
        patch(transformers.AutoModelForImageTextToText.from_config(config), trainable=True)
    assert trainable(tmp_path).config.model_type == "qwen3_5_text"


def test_calls_that_are_refused(saved):
    model, ids = trainable(saved(small_hybrid)), torch.tensor([SHORT_ROWS[0]])
    axes = torch.arange(9).expand(4, 1, 9).clone()
    axes[2] += 1
    for cause, call in [
        ("patched with trainable=True", lambda: patch(model)),
        ("has made exact", lambda: logprobs(load_unpatched(saved(small_dense)), ids)),
        ("unmerged adapter", lambda: logprobs(with_adapter(copy.deepcopy(model)), ids)),
        ("positive number", lambda: logprobs(model, ids, temperature=0)),
        ("from 0 to 255", lambda: logprobs(model, ids - 300)),
        (r"integers \[batch, tokens\]", lambda: logprobs(model, ids[0])),
        (r"shape \[1, 9\]", lambda: logprobs(model, ids, torch.ones(1, 8))),
        ("only text", lambda: model(ids, position_ids=axes)),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            call()

    cache = transformers.DynamicCache(config=model.config)
    model(ids[:, :5], past_key_values=cache).logits.sum().backward()
    rest = model(ids[:, 5:], past_key_values=cache).logits
    assert torch.equal(rest, model(ids).logits[:, 5:])
    with pytest.raises(samebits.Error, match="continues a cache"):
        rest.sum().backward()

    scores = logprobs(model, ids)
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        scores.sum().backward()
