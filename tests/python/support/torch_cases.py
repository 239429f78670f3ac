"""A call of each custom op through its public function, with what it should give.

Expectations are recorded vectors or float64 formulas. Options mostly leave their defaults, so that a lost or
swapped argument shows. bench/eager_overhead.py times the same calls.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import bfloat16, float32, int32

import samebits as sb

E4M3 = torch.float8_e4m3fn
EPS = 0.25
PAGE, PAGES, HEAD, CONTEXT = 16, 5, 64, 40
PAGE_ORDER = [3, 0, 2]


@dataclass
class Case:
    call: Callable
    arguments: list
    expected: list
    tolerance: float = 1e-5  # Of each result's largest value.

    def on(self, device):
        return [argument.to(device) for argument in self.arguments]


_MAKERS = {}


def case(make):
    """The function has its custom op's name, and takes a row count of at most 6."""
    _MAKERS[make.__name__] = make
    return make


def case_names():
    return list(_MAKERS)


def make_case(name, rows=5):
    torch.manual_seed(0)
    return _MAKERS[name](rows)


def without_rows(name):
    """The case with every axis emptied that follows the row count."""
    case, other = make_case(name), make_case(name, 3)

    def emptied(tensor, smaller):
        if not torch.is_tensor(tensor):
            return tensor
        return tensor[
            tuple(slice(None if a == b else 0) for a, b in zip(tensor.shape, smaller.shape, strict=True))
        ]

    arguments, expected = (
        map(emptied, case.arguments, other.arguments),
        map(emptied, case.expected, other.expected),
    )
    return Case(case.call, list(arguments), list(expected))


@functools.cache
def vectors(name):
    stored = load_file(Path(__file__).parents[2] / f"data/{name}.safetensors")
    return {key: tensor.clone() for key, tensor in stored.items()}  # The file's are not aligned.


def normal(*shape, dtype=bfloat16, deviation=1.0):
    return (torch.randn(shape) * deviation).to(dtype)


def ints(values):
    return torch.as_tensor(values).to(int32)


def wide(*tensors):
    return [tensor.double() for tensor in tensors]


def normed(x, weight, eps=EPS):
    return F.rms_norm(x.double(), x.shape[-1:], eps=eps) * weight.double()


def rotated(x, positions, rotary_size, theta=100.0):
    half = rotary_size // 2
    angles = positions[:, None, None] * theta ** -(torch.arange(half).double() / half)
    low, high, rest = x.double().split([half, half, x.shape[-1] - rotary_size], -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)


def quantized(x):
    """With scales that are powers of two, for whole groups."""
    groups = x.double().unflatten(-1, (-1, 128))
    scale = (groups.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
    return [(groups / scale).to(E4M3).flatten(-2), scale[..., 0]]


def dequantized(q, scale):
    return q.double() * scale.double().repeat_interleave(128, -1)[..., : q.shape[-1]]


def fp8_matrices(*shape):
    """Values, scales, and what they stand for."""
    scale = torch.rand(*shape[:-2], shape[-2] // 128, shape[-1] // 128) / 16 + 0.03
    q = normal(*shape, dtype=E4M3)
    return q, scale, dequantized(q, scale.repeat_interleave(128, -2))


def exl3_layer(inputs, outputs):
    """A weight, and the matrix [N, K] that it stands for."""
    trellis = torch.randint(-(2**15), 2**15, (inputs // 16, outputs // 16, 48), dtype=torch.int16)
    suh, svh = normal(inputs, dtype=torch.float16, deviation=0.05), normal(outputs, dtype=torch.float16)
    block = functools.reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]]).double() / 2**0.5] * 7)
    left, right = (torch.block_diag(*[block] * (size // 128)) for size in (inputs, outputs))
    matrix = suh[:, None] * (left @ sb.exl3_decode(trellis, "mul1").double() @ right) * svh
    return sb.Exl3Weight(trellis, suh, svh, "mul1"), matrix.T


def recorded_exl3(layer, codebook):
    data = vectors("exl3/linear")
    tensors = (data[f"{layer}.{name}"] for name in ("trellis", "suh", "svh"))
    weight = sb.Exl3Weight(*tensors, codebook, data.get(f"{layer}.bias"))
    return data[f"{layer}.x"], weight, data[f"{layer}.y"]


# Linear layers


@case
def fp8_quantize(rows):
    x, q, scale = (
        vectors("fp8/quant_m32_k1024")[name][2 : 2 + rows] for name in ("x", "q_ue8m0", "scale_ue8m0")
    )
    return Case(lambda x: sb.fp8_quantize(x, ue8m0=True), [x.clone()], [q, scale], 0)


@case
def fp8_quantize_weight(rows):
    weight = normal(rows, 256)
    scale = quantized(weight)[1].amax(0, keepdim=True)
    q = (weight / scale.repeat_interleave(128, 1)).to(E4M3)
    return Case(lambda weight: sb.fp8_quantize_weight(weight, ue8m0=True), [weight], [q, scale], 0)


@case
def fp8_gemm(rows):
    data, bias = vectors("fp8/gemm_m32_n256_k1024"), normal(256)
    return Case(
        lambda *operands: sb.fp8_gemm(*operands[:4], out_dtype=float32, bias=operands[4]),
        [data["a"][:rows].clone(), data["a_scale"][:rows].clone(), data["b"], data["b_scale"], bias],
        [data["deepgemm_1d1d_f32"][:rows] + bias],
        0,
    )


@case
def fp8_linear(rows):
    x, bias, (q, scale, matrix) = normal(rows, 256), normal(128), fp8_matrices(128, 256)
    expected = F.linear(dequantized(*quantized(x)), matrix, bias.double())
    weight = sb.Fp8Weight(q, scale, bias, ue8m0=True)
    return Case(lambda x, weight: sb.linear(x, weight, out_dtype=float32), [x, weight], [expected], 1e-3)


@case
def fp8_grouped_gemm(rows):
    a, a_scale, ids = normal(rows, 256, dtype=E4M3), torch.rand(rows, 2), ints([1, -1, 0, 2, 2, 1][:rows])
    b, b_scale, matrices = fp8_matrices(3, 128, 256)
    expected = torch.einsum("mk,mnk->mn", dequantized(a, a_scale), matrices[ids]) * (ids >= 0)[:, None]
    return Case(sb.fp8_grouped_gemm, [a, a_scale, b, b_scale, ids], [expected], 1e-3)


@case
def fp8_masked_gemm(rows):
    a, a_scale, counts = normal(3, rows, 256, dtype=E4M3), torch.rand(3, rows, 2), ints([2, 0, 9])
    b, b_scale, matrices = fp8_matrices(3, 128, 256)
    expected = dequantized(a, a_scale) @ matrices.mT * (torch.arange(rows) < counts[:, None])[..., None]
    return Case(sb.fp8_masked_gemm, [a, a_scale, b, b_scale, counts], [expected], 1e-3)


@case
def dense_gemm(rows):
    x, weight, bias = normal(rows, 72), normal(24, 72), normal(24)
    expected = F.linear(*wide(x, weight, bias))
    return Case(
        lambda x, weight: sb.linear(x, weight, float32), [x, sb.DenseWeight(weight, bias)], [expected]
    )


@case
def exl3_decode(_rows):
    data = vectors("exl3/reconstruct")
    trellis, q = data["b3.trellis"][:2].repeat(8, 1, 1), data["b3.3inst.q"][:32].repeat(8, 1)
    return Case(lambda trellis: sb.exl3_decode(trellis, "3inst"), [trellis], [q], 0)


@case
def exl3_linear(rows):
    x, weight, y = recorded_exl3("c2", "3inst")
    return Case(lambda x, weight: sb.linear(x, weight, float32), [x[:rows].clone(), weight], [y[:rows]], 5e-3)


@case
def exl3_linears(rows):
    x, (first, first_matrix), (second, second_matrix) = (
        normal(rows, 256),
        exl3_layer(256, 128),
        exl3_layer(256, 256),
    )
    expected = [x.double() @ matrix.T for matrix in (first_matrix, second_matrix)]
    return Case(lambda x, *weights: sb.exl3_linears(x, weights, float32), [x, first, second], expected, 2e-3)


@case
def embedding(rows):
    ids, table = torch.randint(9, (rows,), dtype=int32), normal(9, 16)
    return Case(lambda ids, table: sb.embedding(ids, table, float32), [ids, table], [table[ids]], 0)


# Experts

HIDDEN, INTERMEDIATE, EXPERTS = 256, 128, 3
EXPERT_SHAPES = [(INTERMEDIATE, HIDDEN), (INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)]
CLAMPED = {"activation": "clamped_swiglu", "alpha": 1.25, "limit": 1.5}


def clamped(gate, up):
    gate, up = gate.double().clamp(max=1.5), up.double().clamp(-1.5, 1.5)
    return gate * torch.sigmoid(1.25 * gate) * (up + 1)


def moe_case(rows, experts, matrices, tolerance, biases=None):
    x, shared, shared_gate = normal(rows, HIDDEN), normal(rows, HIDDEN), normal(rows, 1)
    weights, ids = torch.rand(rows, EXPERTS).topk(2)

    def project(index, inputs):
        products = torch.einsum("tsk,tsnk->tsn", inputs.expand(-1, 2, -1), matrices[index].double()[ids])
        return products + (0 if biases is None else biases[index][ids])

    gate, up = project(0, x.double()[:, None]), project(1, x.double()[:, None])
    routes = project(2, clamped(gate, up))
    out = (routes * weights[..., None]).sum(1) + shared * shared_gate.double().sigmoid()
    expected = [out, torch.cat([gate, up], -1), clamped(gate, up), routes]

    def call(x, experts, ids, weights, shared, shared_gate, *buffers):
        captures = sb.MoeCaptures(*buffers)
        options = {"shared": shared, "shared_gate": shared_gate, "captures": captures, **CLAMPED}
        return sb.moe(x, experts, ids, weights, float32, **options), *buffers

    captures = [tensor.zero_() for tensor in sb.MoeCaptures.empty(x, experts, ids)]
    return Case(call, [x, experts, ints(ids), weights, shared, shared_gate, *captures], expected, tolerance)


@case
def dense_moe(rows):
    matrices = [normal(EXPERTS, *shape, deviation=0.06) for shape in EXPERT_SHAPES]
    biases = [normal(EXPERTS, shape[0]) for shape in EXPERT_SHAPES]
    return moe_case(rows, sb.Experts(*map(sb.DenseWeight, matrices, biases)), matrices, 1e-2, biases)


@case
def fp8_moe(rows):
    qs, scales, matrices = zip(*(fp8_matrices(EXPERTS, *shape) for shape in EXPERT_SHAPES), strict=True)
    lists = [list(map(sb.Fp8Weight, q, scale)) for q, scale in zip(qs, scales, strict=True)]
    return moe_case(rows, sb.Experts(*lists), matrices, 8e-2)


@case
def exl3_moe(rows):
    layers = [[exl3_layer(k, n) for _ in range(EXPERTS)] for n, k in EXPERT_SHAPES]
    experts = sb.Experts(*([weight for weight, _ in projection] for projection in layers))
    return moe_case(rows, experts, [torch.stack([m for _, m in projection]) for projection in layers], 5e-3)


@case
def moe_combine(rows):
    routes, slots = normal(7, 24, dtype=float32), torch.randint(-1, 7, (rows, 3), dtype=int32)
    weights, shared, gate = torch.rand(rows, 3), normal(rows, 24), normal(rows, 1)
    terms = routes.double()[slots] * (weights * (slots >= 0))[..., None]
    return Case(
        lambda routes, slots, weights, shared, gate: sb.moe_combine(
            routes, slots, weights, shared=shared, shared_gate=gate
        ),
        [routes, slots, weights, shared, gate],
        [terms.sum(1) + shared * gate.double().sigmoid()],
    )


# Selection


@case
def route(rows):
    logits, bias, padding = normal(rows, 16, dtype=float32), torch.rand(16), torch.arange(rows) == 1
    biased = (logits.double().sigmoid() + bias).view(rows, 4, 4)
    closed = biased.topk(2).values.sum(-1).topk(2, largest=False).indices
    ids = biased.scatter(1, closed[..., None].expand(-1, -1, 4), -1).flatten(1).topk(3).indices
    weights = logits.double().sigmoid().gather(1, ids) * 2.5
    return Case(
        lambda logits, bias, padding: sb.route(
            logits, 3, "sigmoid", False, bias, scale=2.5, groups=4, top_groups=2, padding=padding
        ),
        [logits, bias, padding],
        [weights.masked_fill(padding[:, None], 0), ids.masked_fill(padding[:, None], -1)],
    )


def best_ascending(scores, lengths, k):
    rows = [
        row[:n].topk(min(k, n)).indices.sort().values for row, n in zip(scores, lengths.tolist(), strict=True)
    ]
    return torch.stack([F.pad(row, (0, k - len(row)), value=-1) for row in rows])


@case
def topk(rows):
    scores, lengths = normal(rows, 50, dtype=float32), ints([50, 2, 30, 0, 9, 4][:rows])
    expected = best_ascending(scores, lengths, 4)
    return Case(lambda scores, lengths: sb.topk(scores, 4, lengths=lengths), [scores, lengths], [expected], 0)


@case
def greedy_choice(rows):
    logits = normal(rows, 100, dtype=float32)
    return Case(sb.greedy_choice, [logits], [logits.argmax(1)], 0)


@case
def sample(rows):
    # The best token is far ahead, so it is drawn; the second shows the temperature, top-k and top-p.
    logits = normal(rows, 100, dtype=float32)
    logits[:, 7], logits[:, 9] = 30, 10
    temperatures, top_k, top_p = torch.full((rows,), 2.0), ints([2] * rows), torch.ones(rows)
    seeds, positions, scored = torch.arange(rows), ints(range(50, 50 + rows)), ints([9] * rows)
    after = (logits.double()[:, [7, 9]] / 2).log_softmax(1)[:, 1]
    logprobs = torch.stack([logits.double().log_softmax(1)[:, 9], after], 1)
    arguments = [logits, temperatures, top_k, top_p, seeds, positions, scored]
    return Case(sb.sample, arguments, [ints([7] * rows), logprobs], 1e-6)


# Norms and activations


@case
def rms_norm(rows):
    x, weight = normal(rows, 256), normal(256)
    return Case(lambda x, weight: sb.rms_norm(x, weight, EPS, float32), [x, weight], [normed(x, weight)])


@case
def add_rms_norm(rows):
    x, weight, delta = normal(rows, 256, dtype=float32), normal(256), normal(rows, 256)
    expected = [normed(x + delta, weight), x + delta]
    return Case(lambda x, w, delta: (sb.rms_norm(x, w, EPS, delta=delta), x), [x, weight, delta], expected)


@case
def rms_norm_quantize(rows):
    x, weight = normal(rows, 256), normal(256)
    expected = quantized(normed(x, weight).half())
    return Case(
        lambda x, w: sb.rms_norm_quantize(x, w, EPS, normed_dtype=torch.float16, ue8m0=True),
        [x, weight],
        expected,
        0,
    )


@case
def add_rms_norm_quantize(rows):
    x, weight, delta = normal(rows, 256, dtype=float32), normal(256), normal(rows, 256)
    result = normed(x + delta, weight).bfloat16()

    def call(x, weight, delta, kept):
        return *sb.rms_norm_quantize(x, weight, EPS, delta=delta, normed=kept, ue8m0=True), kept, x

    return Case(call, [x, weight, delta, torch.zeros_like(delta)], [*quantized(result), result, x + delta], 0)


@case
def swiglu(rows):
    gate, up = normal(rows, 128), normal(rows, 128)
    return Case(lambda gate, up: sb.swiglu(gate, up, float32, **CLAMPED), [gate, up], [clamped(gate, up)])


@case
def swiglu_quantize(rows):
    gate, up = normal(rows, 128), normal(rows, 128)
    expected = quantized(clamped(gate, up).bfloat16())
    return Case(lambda gate, up: sb.swiglu_quantize(gate, up, ue8m0=True, **CLAMPED), [gate, up], expected, 0)


@case
def output_gate(rows):
    attended, gate = normal(rows, 4, HEAD), normal(rows, 4, HEAD)
    return Case(
        lambda *both: sb.output_gate(*both, float32), [attended, gate], [attended * gate.double().sigmoid()]
    )


@case
def output_gate_quantize(rows):
    attended, gate = normal(rows, 4, HEAD), normal(rows, 4, HEAD)
    expected = quantized((attended * gate.double().sigmoid()).bfloat16().flatten(1))
    return Case(lambda *both: sb.output_gate_quantize(*both, ue8m0=True), [attended, gate], expected, 0)


# Attention. There is one request, whose last tokens are the rows.


def page_table(rows):
    return [ints([0, rows]), ints([0, len(PAGE_ORDER)]), ints(PAGE_ORDER), ints([CONTEXT % PAGE])]


def last_positions(rows):
    return ints(range(CONTEXT - rows, CONTEXT))


def slots_of(tokens):
    return ints(PAGE_ORDER)[tokens // PAGE] * PAGE + ints(tokens % PAGE)


def caches():
    return normal(PAGES, PAGE, 2, HEAD), normal(PAGES, PAGE, 2, HEAD)


def written(cache, slots, values):
    return cache.double().flatten(0, 1).index_put((slots,), values.double()).view(cache.shape)


def attend(q, k_cache, v_cache, slots, counts, scale=0.2):
    k, v = (cache.double().flatten(0, 1)[slots].repeat_interleave(2, 2) for cache in (k_cache, v_cache))
    scores = torch.einsum("rhd,rshd->rhs", q.double(), k) * scale
    unseen = torch.arange(slots.shape[1]) >= counts[:, None, None]
    return torch.einsum("rhs,rshd->rhd", scores.masked_fill(unseen, -math.inf).softmax(-1), v)


@case
def rope(rows):
    q, k, positions = normal(rows, 4, HEAD), normal(rows, 2, HEAD), last_positions(rows)
    expected = [rotated(q, positions, 32), rotated(k, positions, 32)]
    return Case(
        lambda *a: sb.rope(*a, float32), [q, k, positions, sb.make_rope_table(CONTEXT, 32, 100)], expected
    )


@case
def cache_write(rows):
    k, v, slots, (k_cache, v_cache) = (
        normal(rows, 2, HEAD),
        normal(rows, 2, HEAD),
        slots_of(last_positions(rows)),
        caches(),
    )

    def call(k, v, slots, k_cache, v_cache):
        sb.cache_write(k, v, slots, k_cache, v_cache)
        return k_cache, v_cache

    return Case(
        call, [k, v, slots, k_cache, v_cache], [written(k_cache, slots, k), written(v_cache, slots, v)], 0
    )


@case
def rope_cache_write(rows):
    q, k, v = normal(rows, 4, HEAD), normal(rows, 2, HEAD), normal(rows, 2, HEAD)
    positions, q_norm, k_norm, (k_cache, v_cache) = last_positions(rows), normal(HEAD), normal(HEAD), caches()
    slots, table = slots_of(positions), sb.make_rope_table(CONTEXT, 32, 100)
    queries, keys = rotated(normed(q, q_norm), positions, 32), rotated(normed(k, k_norm), positions, 32)

    def call(q, k, v, positions, table, slots, k_cache, v_cache, q_norm, k_norm):
        sb.rope_cache_write(
            q, k, v, positions, table, slots, k_cache, v_cache, q_norm=q_norm, k_norm=k_norm, eps=EPS
        )
        return q, k_cache, v_cache

    arguments = [q, k, v, positions, table, slots, k_cache, v_cache, q_norm, k_norm]
    return Case(call, arguments, [queries, written(k_cache, slots, keys), written(v_cache, slots, v)], 1e-2)


@case
def paged_attention(rows):
    q, cache = normal(rows, 4, HEAD), caches()
    expected = attend(q, *cache, slots_of(torch.arange(CONTEXT)).expand(rows, -1), last_positions(rows) + 1)
    return Case(
        lambda *a: sb.paged_attention(*a, CONTEXT, scale=0.2, out_dtype=float32),
        [q, *cache, *page_table(rows)],
        [expected],
        1e-2,
    )


def listed_queries(rows):
    slots = torch.randint(PAGES * PAGE, (rows, 12), dtype=int32)
    return [normal(rows, 4, HEAD), *caches(), slots, torch.randint(1, 13, (rows,), dtype=int32)]


@case
def sparse_attention(rows):
    queries, gate = listed_queries(rows), normal(rows, 4, HEAD)
    return Case(
        lambda gate, *queries: sb.sparse_attention(*queries, scale=0.2, gate=gate, out_dtype=float32),
        [gate, *queries],
        [attend(*queries) * gate.double().sigmoid()],
        1e-2,
    )


@case
def sparse_partials(rows):
    # A query of zeros has level 0 and gives each key the weight 2^-9, within 1.1e-4.
    q, k_cache, v_cache, slots, counts = listed_queries(rows)
    queries = [q.zero_(), k_cache, v_cache, slots, counts]
    weights = torch.stack([0 * counts, counts / 512], 1)[:, None, None].expand(-1, 4, -1, -1)
    values = (attend(*queries) * counts[:, None, None] / 512)[:, :, None]
    return Case(lambda *queries: sb.sparse_partials(*queries, segments=1), queries, [weights, values], 1e-2)


@case
def merge_partials(rows):
    levels, sums = torch.randint(4, (rows, 4, 3, 1)).float(), torch.rand(rows, 4, 3, 1) + 1
    values, gate = normal(rows, 4, 3, HEAD, dtype=float32), normal(rows, 4, HEAD)
    merged = (values.double() * levels.exp2()).sum(2) / (sums.double() * levels.exp2()).sum(2)
    return Case(
        lambda weights, values, gate: sb.merge_partials(weights, values, gate=gate),
        [torch.cat([levels, sums], -1), values, gate],
        [merged * gate.double().sigmoid()],
    )


@case
def resolve_slots(rows):
    tokens = torch.randint(CONTEXT, (rows, 7), dtype=int32)
    return Case(
        lambda tokens, *table: sb.resolve_slots(tokens, sb.PageTable(*table, PAGE, PAGES)),
        [tokens, ints([0] * rows), *page_table(rows)[1:3]],
        [slots_of(tokens)],
        0,
    )


@case
def expand_blocks(rows):
    positions = last_positions(rows)
    lists = [[3, 4, 5, 18, 19, 20, *range((p + 1) // 3 * 3, p + 1)] for p in positions.tolist()]
    slots = torch.stack([F.pad(slots_of(ints(tokens)), (0, 8 - len(tokens)), value=-1) for tokens in lists])
    return Case(
        lambda blocks, positions, *t: sb.expand_blocks(
            blocks, positions, 3, table=sb.PageTable(*t, PAGE, PAGES)
        ),
        [ints([[1, 6]] * rows), positions, ints([0] * rows), *page_table(rows)[1:3]],
        [slots, ints([len(tokens) for tokens in lists])],
        0,
    )


@case
def index_prepare(rows):
    q, k, q_weight, k_weight = normal(rows, 4, 128), normal(rows, 128), normal(128), normal(128)
    cache, rings = torch.zeros(PAGES, PAGE // 4, 128), torch.zeros(2, 8, 128, dtype=bfloat16)
    expected_cache, expected_rings = cache.double(), rings.clone()
    expected_rings[1, :rows] = k
    if rows >= 4:
        expected_cache[3, 0] = normed(k[:4].double().mean(0), 1 + k_weight.double())
    queries = rotated(normed(q, 1 + q_weight.double()), torch.arange(rows), 32)
    pages = [ints([0, rows]), ints([0, 1]), ints([3]), ints([rows])]
    return Case(
        lambda *a: (sb.index_prepare(*a, eps=EPS, out_dtype=float32), a[-2], a[-1]),
        [q, k, q_weight, k_weight, sb.make_rope_table(CONTEXT, 32, 100), *pages, ints([1]), rings, cache],
        [queries, expected_rings, expected_cache],
        1e-2,
    )


def scored_blocks(rows):
    q, cache, lengths = normal(rows, 4, 128), normal(PAGES, PAGE // 4, 128), (last_positions(rows) + 1) // 4
    keys = cache[PAGE_ORDER].flatten(0, 1)[: CONTEXT // 4].double()
    scores = (q.double() @ keys.T).relu().sum(1) / 128**0.5 * (torch.arange(len(keys)) < lengths[:, None])
    return [q, cache, *page_table(rows)], scores, lengths


@case
def index_scores(rows):
    arguments, scores, lengths = scored_blocks(rows)
    return Case(lambda *a: sb.index_scores(*a, CONTEXT), arguments, [scores, lengths])


@case
def index_select(rows):
    arguments, scores, lengths = scored_blocks(rows)
    return Case(
        lambda *a: sb.index_select(*a, CONTEXT, 3), arguments, [best_ascending(scores, lengths, 3)], 0
    )


# Latent attention


def row_places(rows):
    return [last_positions(rows), ints([0] * rows), ints([0, len(PAGE_ORDER)]), ints(PAGE_ORDER)]


def rotated_pairs(x, positions):
    halves = rotated(torch.cat([x[..., 0::2], x[..., 1::2]], -1), positions, 64)
    return torch.stack(halves.chunk(2, -1), -1).flatten(-2)


@case
def head_gemm(rows):
    a, b = normal(rows, 3, 24), normal(3, 16, 24)
    return Case(lambda *a: sb.head_gemm(*a, float32), [a, b], [torch.einsum("mhk,hnk->mhn", *wide(a, b))])


@case
def latent_cache_write(rows):
    latent, weight, q, cache = normal(rows, 576), normal(512), normal(rows, 2, 64), normal(PAGES, PAGE, 576)
    positions, table = last_positions(rows), sb.make_rope_table(CONTEXT, 64, 100)
    stored = torch.cat(
        [normed(latent[:, :512], weight), rotated(latent[:, None, 512:], positions, 64)[:, 0]], 1
    )
    return Case(
        lambda *a: (sb.latent_cache_write(*a, eps=EPS, interleaved=False), a[-1]),
        [latent, weight, q, positions, table, slots_of(positions), cache],
        [rotated(q, positions, 64), written(cache, slots_of(positions), stored)],
        1e-2,
    )


@case
def latent_attention(rows):
    q, cache, tokens = (
        normal(rows, 2, 576),
        normal(PAGES, PAGE, 576),
        torch.randint(30, (rows, 7), dtype=int32),
    )
    keys = cache[PAGE_ORDER].flatten(0, 1)[tokens].double()
    return Case(
        lambda q, cache, tokens, *places: sb.latent_attention(
            q, cache, sb.RowPlaces(*places), CONTEXT, 0.05, tokens, out_dtype=float32
        ),
        [q, cache, tokens, *row_places(rows)],
        [(q.double() @ keys.mT * 0.05).softmax(-1) @ keys[..., :512]],
        1e-2,
    )


@case
def token_key_write(rows):
    q, k, weight, bias = normal(rows, 2, 128), normal(rows, 128), normal(128), normal(128)
    positions, cache = last_positions(rows), normal(PAGES, PAGE, 128)

    def turned(x):
        return torch.cat([rotated_pairs(x[..., :64], positions), x[..., 64:]], -1)

    keys = turned(F.layer_norm(k.double(), [128], *wide(weight, bias), EPS)[:, None])[:, 0]

    def call(*arguments):
        sb.token_key_write(*arguments, eps=EPS, interleaved=True)
        return arguments[0], arguments[-1]

    arguments = [
        q,
        k,
        weight,
        bias,
        positions,
        sb.make_rope_table(CONTEXT, 64, 100),
        slots_of(positions),
        cache,
    ]
    return Case(call, arguments, [turned(q), written(cache, slots_of(positions), keys)], 1e-2)


def scored_tokens(rows):
    q, weights, cache = normal(rows, 8, 128), normal(rows, 8), normal(PAGES, PAGE, 128)
    keys, lengths = cache[PAGE_ORDER].flatten(0, 1)[:CONTEXT].double(), last_positions(rows) + 1
    scores = ((q.double() @ keys.T).relu() * weights[..., None]).sum(1)
    return (
        [q, weights, cache, *row_places(rows)],
        scores * (torch.arange(CONTEXT) < lengths[:, None]),
        lengths,
    )


@case
def token_scores(rows):
    arguments, scores, lengths = scored_tokens(rows)
    return Case(
        lambda *a: sb.token_scores(*a[:3], sb.RowPlaces(*a[3:]), CONTEXT), arguments, [scores, lengths]
    )


@case
def token_select(rows):
    arguments, scores, lengths = scored_tokens(rows)
    expected = best_ascending(scores, lengths, 3)
    return Case(
        lambda *a: sb.token_select(*a[:3], sb.RowPlaces(*a[3:]), CONTEXT, 3), arguments, [expected], 0
    )


# Hybrid models


def first_tokens(rows):
    return [ints([0, rows]), ints(range(rows)), ints([1])]


@case
def causal_conv(rows):
    x, weight = normal(rows, 16), normal(16, 4)
    history = torch.zeros(sb.conv_history_shape(2, 16, dilation=2), dtype=bfloat16)
    padded = F.pad(x.double(), (0, 0, 6, 0))
    expected = F.silu(sum(weight[:, tap] * padded[2 * tap : 2 * tap + rows] for tap in range(4)))
    return Case(
        lambda *a: (sb.causal_conv(*a, dilation=2, out_dtype=float32), a[-1]),
        [x, weight, *first_tokens(rows), history],
        [expected, torch.stack([history[0], F.pad(x, (0, 0, 0, 6 - rows))])],
    )


@case
def gated_norm(rows):
    x, z, weight = normal(rows, 256), normal(rows, 256), normal(128)
    expected = normed(x.view(rows, 2, 128), weight).flatten(1) * z.double().sigmoid()

    def call(x, z, weight, q, scale):
        return (
            sb.gated_norm(x, z, weight, EPS, float32, gate="sigmoid", quantized=(q, scale), ue8m0=True),
            q,
            scale,
        )

    buffers = [torch.zeros(rows, 256).to(E4M3), torch.zeros(rows, 2)]
    return Case(call, [x, z, weight, *buffers], [expected, *quantized(expected.bfloat16())])


@case
def gated_delta_net(rows):
    data = vectors("deltanet/qwen3_5")
    tokens = [data[name][:rows].clone() for name in ("qkv", "z", "a", "b")]
    weights = [data[name] for name in ("conv_weight", "a_log", "dt_bias", "norm_weight")]
    state = [
        torch.zeros(sb.delta_matrices_shape(2, 4)),
        torch.zeros(sb.delta_history_shape(2, 2, 4), dtype=bfloat16),
    ]
    return Case(
        lambda *a: sb.gated_delta_net(*a, out_dtype=float32),
        [*tokens, *weights, *first_tokens(rows), ints([0]), ints([rows]), *state],
        [data["out"][:rows]],
        1e-3,
    )


def injected(rows):
    streams, y, injection = normal(rows, 4, 64, dtype=float32), normal(rows, 64), torch.rand(rows, 4)
    return [streams, y, injection], streams.double() + injection[..., None].double() * y[:, None]


def mixed(streams):
    weights = [normal(4, 64), normal(16, 256, deviation=0.3), normal(256, 16), normal(4, 256, deviation=0.3)]
    norm_weight, down, up, inject = wide(*weights)
    joined = normed(streams, norm_weight).flatten(1)
    gates = (F.silu(joined @ down.T / 4) @ up.T).sigmoid()
    return weights, [(gates * joined).unflatten(1, (4, 64)).mean(1), 2 * (joined @ inject.T / 4).sigmoid()]


@case
def hyper_inject(rows):
    def call(streams, y, injection):
        sb.hyper_inject(streams, y, injection)
        return streams

    arguments, expected = injected(rows)
    return Case(call, arguments, [expected])


@case
def hyper_mix(rows):
    streams = normal(rows, 4, 64, dtype=float32)
    weights, expected = mixed(streams)
    return Case(lambda *a: sb.hyper_mix(*a, eps=EPS, out_dtype=float32), [streams, *weights], expected, 2e-2)


@case
def hyper_inject_mix(rows):
    def call(streams, y, injection, *weights):
        return *sb.hyper_mix(streams, *weights, y=y, injection=injection, eps=EPS, out_dtype=float32), streams

    arguments, streams = injected(rows)
    weights, expected = mixed(streams)
    return Case(call, [*arguments, *weights], [*expected, streams], 2e-2)


@case
def hyper_gates(rows):
    down, inject = normal(rows, 16, dtype=float32), normal(rows, 4, dtype=float32)
    return Case(
        sb.hyper_gates, [down, inject], [F.silu(down.double() / 4), 2 * (inject.double() / 4).sigmoid()]
    )


@case
def hyper_mean(rows):
    logits, streams = normal(rows, 4, 64), normal(rows, 4, 64, dtype=float32)
    return Case(sb.hyper_mean, [logits, streams], [(logits.double().sigmoid() * streams).mean(1)])


@case
def ngram_hash(rows):
    contexts = torch.randint(1000, (rows, 2), dtype=int32)
    contexts[:1, 1] = -1
    tokens = contexts.long().where(contexts >= 0, 77)
    hashes = (tokens[:, :1] * 2**40 + tokens[:, :1]) ^ (tokens[:, 1:] * 31)
    expected = torch.tensor([3, 200]) + hashes % torch.tensor([101, 53])
    return Case(
        lambda c: sb.ngram_hash(c, [2**40 + 1, 31], [3, 200], [101, 53], 77), [contexts], [expected], 0
    )


@case
def ngram_gate(rows):
    key, value, streams = normal(rows, 4, 64), normal(rows, 64), normal(rows, 4, 64, dtype=float32)
    norms = [normal(4, 64) for _ in range(3)]
    match = (normed(key, norms[0]) * normed(streams, norms[1])).sum(-1, keepdim=True) / 8
    added = (match.sign() * match.abs().sqrt()).sigmoid() * value[:, None]
    return Case(
        lambda *a: (sb.ngram_gate(*a, EPS, float32), a[2]),
        [key, value, streams, *norms],
        [normed(added, norms[2]), streams + added],
    )
