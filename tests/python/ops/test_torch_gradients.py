"""No gradient through an op is silently left out."""

import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

import samebits as sb
from samebits.distributed import shard_weight
from support.torch_cases import case_names, exl3_layer, ints, make_case, normal


def assert_backward_is_refused(result, cause="no backward pass"):
    with pytest.raises(sb.Error, match=cause):
        result.float().sum().backward(retain_graph=True)


@pytest.mark.parametrize("name", case_names())
def test_every_result_keeps_its_bits_and_refuses_a_backward_pass(name, device):
    plain, case = make_case(name), make_case(name)
    expected = tree_leaves(plain.call(*plain.on(device)))
    arguments = [
        x.detach().requires_grad_().clone() if torch.is_tensor(x) and x.is_floating_point() else x
        for x in case.on(device)
    ]
    has_gradients = any(getattr(x, "requires_grad", False) for x in arguments)
    for result, wanted in zip(tree_leaves(case.call(*arguments)), expected, strict=True):
        assert torch.equal(*(x.detach().flatten().view(torch.uint8) for x in (result, wanted)))
        if result.is_floating_point() and has_gradients:
            assert_backward_is_refused(result)


def residual(x, weight):
    return x + sb.linear(x, weight)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("trained", [0, 1])
def test_a_path_around_an_op_does_not_hide_it(backend, trained, device):
    torch._dynamo.reset()
    call = torch.compile(residual, fullgraph=True, backend=backend) if backend else residual
    operands = [normal(2, 64).to(device), normal(64, 64).to(device)]
    expected = residual(*operands)
    operands[trained].requires_grad_()
    result = call(*operands)
    assert torch.equal(result, expected)
    assert_backward_is_refused(result, "no backward pass, .* its dense_gemm")
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not call(*operands).requires_grad


def test_gradients_that_pass_no_op_are_left_alone():
    head = torch.ones(8, requires_grad=True)
    features = sb.linear(normal(2, 64), normal(8, 64), torch.float32)
    (features @ head).sum().backward()
    assert torch.equal(head.grad, features.sum(0))


def test_views_from_split_are_written_in_place():
    qkv, cache = normal(2, 8, 64), normal(2, 2, 16, 2, 64)
    results = []
    for source in (qkv, qkv.clone().requires_grad_()):
        q, k, v = (whole := source.clone()).split([4, 2, 2], 1)
        sb.rope(q, k, ints([5, 6]), sb.make_rope_table(8, 64), out=(q, k))
        sb.cache_write(k, v, ints([17, 3]), (written := cache.clone())[:, 0], written[:, 1])
        results.append((whole, written))
    assert all(map(torch.equal, *results))
    for result in results[1]:
        assert_backward_is_refused(result)


def test_a_parameter_is_not_overwritten():
    x = torch.nn.Parameter(normal(2, 64))
    before = x.detach().clone()
    with pytest.raises(sb.InvalidArgument, match="no_grad"):
        sb.rms_norm(x, normal(64), out=x)
    assert torch.equal(x, before)


def through_experts(*projections):
    experts = sb.Experts(*[[weight] for weight in projections])
    return sb.moe(normal(1, 128), experts, ints([[0]]), torch.ones(1, 1))


def through_exl3_experts(weight):
    layer = exl3_layer(128, 128)[0]
    return through_experts(layer, layer, layer.with_tensors({"svh": weight[0].half()}))


@pytest.mark.parametrize(
    "use",
    [
        lambda weight: sb.linear(normal(1, 128), sb.Fp8Weight.quantize(weight)),
        lambda weight: shard_weight(weight, range(8))(normal(1, 128)),
        lambda weight: through_experts(weight, weight, weight),
        through_exl3_experts,
    ],
)
def test_a_copy_of_a_weight_stands_for_it_and_lets_it_go(use):
    weight = torch.nn.Parameter(normal(128, 128))
    result, reference = use(weight), weakref.ref(weight)
    del weight
    assert reference() is None
    assert_backward_is_refused(result)


def test_other_ways_to_differentiate_are_refused():
    x, weight = normal(2, 64), normal(64, 64)
    with pytest.raises(sb.Error, match="no backward pass"):
        torch.func.grad(lambda x: residual(x, weight).sum())(x)
    with forward_ad.dual_level(), pytest.raises(sb.Error, match="forward-mode"):
        residual(forward_ad.make_dual(x, x), weight)
