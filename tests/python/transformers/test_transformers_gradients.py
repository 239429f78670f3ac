"""A trainable model has the engine's bits in its forward pass, and the gradients of f32 autograd."""

import pytest
import torch

import samebits
import samebits.transformers
from samebits.transformers.scoring import score
from samebits.transformers.training import attention, experts, head, layers
from support.checkpoints import biased_llama, f16_qwen3, qwen2
from support.hybrid_checkpoints import qwen3_5, qwen3_5_moe
from support.moe_checkpoints import qwen2_moe, qwen3_moe
from support.patched_models import llama, load, padded, qwen3
from support.running import assert_same_bits
from support.small_checkpoints import small_dense
from support.trainable_models import (
    ROWS,
    SHORT_ROWS,
    TEMPERATURE,
    Reference,
    assert_close,
    engine_scores,
    errors,
    gradients,
    loss_of,
    scores_of,
    trainable,
)

BOUND = 0.05  # Of each gradient's relative error in L2.


def mistral():
    checkpoint = llama()
    checkpoint.config = {k: v for k, v in checkpoint.config.items() if not k.endswith(("_bias", "_tp"))}
    checkpoint.config |= {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    checkpoint.config["sliding_window"] = None
    return checkpoint


def narrow_experts():
    """They fill no block of 128."""
    checkpoint = qwen3_moe()
    checkpoint.config["moe_intermediate_size"] = 80
    for name, tensor in checkpoint.tensors.items():
        if ".experts." in name:
            tensor.array = tensor.array[:, :80] if "down_proj" in name else tensor.array[:80]
    return checkpoint


def engine_of(folder, model, device, quant=None):
    """transformers rounds a checkpoint's F32 vectors as it loads, so the engine gets the model's."""
    llm = samebits.LLM(folder, device=device, quant=quant)
    llm.update_weights(model.state_dict())
    return llm


def assert_same_scores(found, expected):
    assert_same_bits(found.detach().cpu().numpy(), expected.detach().cpu().numpy())


@pytest.mark.parametrize(
    ("make", "quant"),
    [
        *((make, None) for make in (llama, mistral, qwen2, qwen3, f16_qwen3, qwen2_moe, qwen3_moe)),
        *((make, None) for make in (qwen3_5, qwen3_5_moe)),
        *((make, "fp8") for make in (biased_llama, qwen3_moe, narrow_experts, qwen3_5_moe)),
    ],
)
def test_bits_and_gradients(make, quant, saved, device):
    model = trainable(
        saved(make), device, quant, dtype=torch.float16 if make is f16_qwen3 else torch.bfloat16
    )
    scores = scores_of(model, ROWS)
    assert_same_scores(scores, engine_scores(engine_of(saved(make), model, device, quant), ROWS))
    expected = Reference(saved(make), model).gradients(ROWS)
    assert_close(gradients(model, loss_of(scores)), expected, BOUND)


def _unrotated(context, of_q, of_k):
    return of_q, of_k, None, None


@pytest.mark.parametrize(
    ("owner", "name", "plant", "culprit"),
    [
        (attention._Rope, "backward", lambda _: staticmethod(_unrotated), "k_proj"),
        (attention, "_causal_attention", lambda right: lambda s, *qkv: right(s * 1.25, *qkv), "q_proj"),
        (experts, "swiglu_gradients", lambda right: lambda *args: right(*args)[::-1], "gate_up_proj"),
        (layers.RmsNorm, "_formula", lambda _: lambda self, x, scale: x * scale, "embed_tokens"),
    ],
)
def test_a_wrong_backward_pass_is_caught(owner, name, plant, culprit, saved, monkeypatch):
    model = trainable(saved(qwen3_moe))
    expected, right = Reference(saved(qwen3_moe), model).gradients(SHORT_ROWS), scores_of(model, SHORT_ROWS)
    assert_close(gradients(model, loss_of(right)), expected, BOUND)
    monkeypatch.setattr(owner, name, plant(getattr(owner, name)))
    scores = scores_of(model, SHORT_ROWS)
    assert_same_scores(scores, right)
    found = errors(gradients(model, loss_of(scores)), expected)
    assert min(error for key, error in found.items() if culprit in key) > BOUND


@pytest.mark.parametrize("make", [qwen3_moe, qwen3_5])
def test_any_batch_has_the_same_bits_and_gradients(make, saved, device):
    model, (first, second) = trainable(saved(make), device), SHORT_ROWS
    expected = torch.cat([scores_of(model, [row]) for row in SHORT_ROWS])
    wanted = gradients(model, loss_of(expected))

    def scored(ids, mask=None, **options):
        ids, mask = (x and torch.tensor(x, device=device) for x in (ids, mask))
        found = score(model, ids, mask, TEMPERATURE, **options).logprobs
        return found[found != 0]

    positions = torch.tensor([[*range(9), *range(5)]], device=device)
    for found in (
        scores_of(model, SHORT_ROWS, "right"),
        scored([first, [*second[:2], 7, 7, *second[2:], 7, 7]], [[1] * 9, [1, 1, 0, 0, 1, 1, 1, 0, 0]]),
        scored([first + second], position_ids=positions),
        scored(
            [[7, *first, *second], [7] * 15],
            [[0] + [1] * 14, [0] * 15],
            cu_seq_lens_q=torch.tensor([0, 9, 14]),
        ),
    ):
        assert_same_scores(found, expected)
        assert_close(gradients(model, loss_of(found)), wanted, 0.03)


@pytest.mark.parametrize("make", [qwen2_moe, qwen3_moe, qwen3_5_moe])
def test_labels_and_the_routers_loss(make, saved, device):
    model, tokens = trainable(saved(make), device), ROWS[0]
    reference, ids = Reference(saved(make), model), torch.tensor([tokens], device=device)
    model.router_aux_loss_coef = reference.model.router_aux_loss_coef = 1.0
    expected = reference(tokens, labels=ids.cpu(), output_router_logits=True)
    found = model(ids, labels=ids, output_router_logits=True)
    assert found.loss.item() == pytest.approx(expected.loss.item(), rel=0.01)
    assert_close(gradients(model, found.loss), gradients(reference.model, expected.loss), BOUND)
    assert torch.equal(score(model, ids, output_router_logits=True).aux_loss, found.aux_loss)
    assert torch.equal(model(ids, logits_to_keep=2).logits, found.logits[:, -2:])


def odd_vocabulary():
    return small_dense(layers=1, vocabulary=250)


def test_logits_come_in_parts(saved, device, monkeypatch):
    model, tokens, last = trainable(saved(odd_vocabulary), device), ROWS[0], 60
    ids = torch.tensor([tokens], device=device)
    whole = samebits.transformers.logprobs(model, ids, temperature=TEMPERATURE)
    monkeypatch.setattr(head, "TILE", 48)
    linear, sizes = samebits.ops.linear, []

    def noting_logits(x, weight, *args, **options):
        out = linear(x, weight, *args, **options)
        if weight.untyped_storage().data_ptr() == model.lm_head.weight.data_ptr():
            sizes.append(out.numel())
        return out

    monkeypatch.setattr(samebits.ops, "linear", noting_logits)
    found = score(model, ids, temperature=TEMPERATURE, last=last, entropies=True)
    assert_same_scores(found.logprobs, whole[:, -last:])
    own = gradients(model, loss_of(torch.cat([found.logprobs[0], found.entropies[0]])))
    assert sum(sizes) > 2 * last * 250
    assert max(sizes) <= 48 * 48

    reference = Reference(saved(odd_vocabulary), model)
    logs = reference.log_softmax(tokens)[-last:]
    entropies = -(logs.exp() * logs).sum(1)
    torch.testing.assert_close(found.entropies[0].cpu(), entropies, rtol=0, atol=0.03)
    loss = loss_of(torch.cat([logs[range(last), tokens[-last:]], entropies]))
    assert_close(own, gradients(reference.model, loss), BOUND)


def test_a_batch_with_nothing_to_score(saved, device):
    model, batch = trainable(saved(small_dense), device), padded([[5], []], "left", device)
    batch = {name: torch.nn.functional.pad(rows, (0, 2)) for name, rows in batch.items()}
    found = samebits.transformers.logprobs(model, **batch)
    assert found.tolist() == [[0, 0], [0, 0]]
    assert not any(gradient.any() for gradient in gradients(model, found.sum()).values())


def test_a_frozen_model_scores_too(saved, device):
    scores = scores_of(load(saved(llama), device, quant="fp8"), SHORT_ROWS)
    assert_same_scores(
        scores, engine_scores(samebits.LLM(saved(llama), device=device, quant="fp8"), SHORT_ROWS)
    )
    with pytest.raises(samebits.Error, match="frozen"):
        scores.sum().backward()
