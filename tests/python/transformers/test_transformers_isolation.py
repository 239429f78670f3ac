"""A patch changes only its own model, and loses no gradient silently."""

import copy
import io
import pickle
import weakref

import pytest
import torch
import transformers

import samebits
from samebits.transformers import patch
from support.moe_checkpoints import qwen3_moe
from support.patched_models import SEQUENCES, alone, llama, load, load_unpatched
from support.running import assert_same_bits, logits_of

IDS = torch.tensor([SEQUENCES[1]])


def behaviour(model):
    model.zero_grad()
    loss = model(IDS, labels=IDS).loss
    loss.backward()
    gradients = {name: parameter.grad.tolist() for name, parameter in model.named_parameters()}
    return loss.item(), gradients, model.config.to_dict(), [type(module) for module in model.modules()]


def share_parameters(model, other):
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owner, _, attribute = name.rpartition(".")
        setattr(other.get_submodule(owner), attribute, parameter)


SHARING = {
    "config": lambda model, other: None,
    "decoder": lambda model, other: setattr(other, "model", model.model),
    "layer": lambda model, other: other.model.layers.__setitem__(0, model.model.layers[0]),
    "parameters": share_parameters,
}


@pytest.mark.parametrize("name", SHARING)
def test_a_model_that_shares_something_stays_as_it_was(name, saved):
    model = load_unpatched(saved(llama))
    other = type(model)(model.config).bfloat16().eval()
    SHARING[name](model, other)
    before = behaviour(other)
    assert patch(model, "fp8").exact
    assert_same_bits(alone(model), logits_of(saved(llama), SEQUENCES[1], quant="fp8"))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.half()
    assert behaviour(other) == before


def test_what_is_not_shared_stays_the_same_object(saved):
    model = load_unpatched(saved(llama))
    decoder, layer, calls = model.model, model.model.layers[0], []
    handle = layer.register_forward_hook(lambda *_: calls.append(1))
    patch(model)
    assert (model.model, model.model.layers[0]) == (decoder, layer)
    model(IDS)
    handle.remove()
    model(IDS)
    assert calls == [1]


def test_a_shared_module_that_is_wrapped_is_refused(saved):
    model = load_unpatched(saved(llama))
    others = torch.nn.ModuleList(model.model.layers)
    others[0].forward = others[0].forward
    with pytest.raises(samebits.InvalidArgument, match=r"model\.layers\.0 is shared"):
        patch(model)
    assert type(model.lm_head) is torch.nn.Linear


def test_the_class_is_left_alone_and_the_model_is_freed(saved):
    model = load_unpatched(saved(qwen3_moe))
    patch(model)
    assert "samebits" not in repr(type(model.model)._can_record_outputs)
    restored = pickle.loads(pickle.dumps(model))
    assert len(restored(IDS, output_router_logits=True).router_logits) == 2
    reference = weakref.ref(restored)
    del restored
    assert reference() is None


@pytest.mark.parametrize("trained", ["nothing", "inputs", "parameters"])
def test_a_backward_pass_from_any_output_names_the_cause(trained, saved, device):
    model = load(saved(qwen3_moe), device).requires_grad_(trained == "parameters")
    ids = IDS.to(device)
    embedded = model.get_input_embeddings()(ids).detach().requires_grad_(trained == "inputs")
    out = model(inputs_embeds=embedded, labels=ids, output_hidden_states=True, output_router_logits=True)
    last = model.model(inputs_embeds=embedded, return_dict=False)[0]
    for result in (out.loss, out.logits[0, -1], *out.hidden_states[1:], out.router_logits[0], last):
        with pytest.raises(samebits.Error, match="no backward pass"):
            (2 * result.float()).sum().backward(retain_graph=True)


def test_frozen_outputs_serve_as_any_tensor(saved):
    logits = load(saved(llama))(IDS).logits[0]
    head = torch.ones(logits.shape[1], requires_grad=True)
    (logits @ head).sum().backward()
    torch.testing.assert_close(head.grad, logits.sum(0))
    torch.save(logits, file := io.BytesIO())
    for same in (torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(logits), torch.nn.Parameter(logits)):
        assert torch.equal(same, logits)
    assert repr(logits).startswith("tensor(")
    assert f"{logits[0, 0]:.2f}" == f"{logits[0, 0].item():.2f}"
    assert torch.equal(torch.compile(lambda x: 2 * x, backend="aot_eager")(logits), 2 * logits)
    assert type(logits.argmax()) is torch.Tensor


def test_attention_by_its_name_alone_refuses_a_backward_pass(saved):
    model = transformers.AutoModelForCausalLM.from_pretrained(saved(llama), attn_implementation="samebits")
    with pytest.raises(samebits.Error, match="paged_attention"):
        model(IDS, labels=IDS).loss.backward()
