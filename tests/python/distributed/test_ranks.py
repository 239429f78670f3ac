"""Real processes, in groups of one to four, against one rank and against the engine."""

import functools
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import samebits
from samebits.distributed import (
    Ranks,
    column_shares,
    expert_shares,
    from_pretrained,
    head_shares,
    shard_weight,
)
from support import rank_processes
from support.checkpoints import Checkpoint, biased_llama, qwen2, ragged_llama, zeros
from support.exl3_checkpoints import random_module, seeded_llama
from support.moe_checkpoints import _QWEN3, _seeded, as_exl3, exl3_per_rank, fused, qwen2_moe, qwen3_moe
from support.rank_processes import GROUPS, PREFILL, TOKENS
from support.running import assert_same_bits, logits_of, skip_without_gpu


def even():
    """A dense layer and a sparse one, whose every size four ranks divide."""
    sizes = {"hidden_size": 512, "intermediate_size": 512, "moe_intermediate_size": 128, "vocab_size": 512}
    counts = {"num_attention_heads": 8, "num_key_value_heads": 4, "num_experts": 4, "num_experts_per_tok": 3}
    return _seeded("BF16", {1}, **_QWEN3, **sizes, **counts, head_dim=128, mlp_only_layers=[0])


def even_exl3():
    checkpoint = as_exl3(even())
    del checkpoint.tensors["lm_head.weight"]
    checkpoint.tensors |= random_module("lm_head", 512, 512, 6, "mul1")
    return checkpoint


def three_f16_experts():
    sizes = {"hidden_size": 136, "moe_intermediate_size": 72, "num_experts": 3, "num_experts_per_tok": 3}
    return _seeded("F16", {0, 1}, **_QWEN3, **sizes)


def three_headed_llama():
    """No size is a multiple of 128, and a fourth rank has no head."""
    checkpoint = ragged_llama()
    checkpoint.config["hidden_size"] = 201  # transformers wants a multiple of the heads.
    for tensor in checkpoint.tensors.values():
        tensor.array = tensor.array[tuple(slice(201 if size == 203 else size) for size in tensor.array.shape)]
    return checkpoint


def last_expert_misshapen():
    return qwen3_moe().change("model.layers.1.mlp.experts.5.", {"up_proj.weight": zeros("BF16", 2, 2)})


MODELS = {
    "llama": (biased_llama, {}),
    "llama_ragged_quantized_on_load": (three_headed_llama, {"quant": "fp8"}),
    "llama_ragged_exl3": (seeded_llama, {}),
    "qwen2": (qwen2, {}),
    "qwen3_fp8": (lambda: Checkpoint("qwen3").quantize(), {}),
    "moe": (three_f16_experts, {}),
    "moe_fused_fp8": (lambda: fused(qwen3_moe().quantize()), {}),
    "moe_exl3_in_pieces": (exl3_per_rank, {}),
    "even": (even, {}),
    "even_fp8": (even, {"quant": "fp8"}),
    "even_exl3": (even_exl3, {}),
}
REFUSED = {"bad:architecture": (qwen2_moe, {}), "bad:tensor": (last_expert_misshapen, {})}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", id="gpu")])
def place(request):
    if request.param == "cuda":
        skip_without_gpu()
    return request.param


@pytest.fixture(scope="module")
def groups(place, saved, tmp_path_factory):
    models = {name: (saved(make), options) for name, (make, options) in (MODELS | REFUSED).items()}
    return rank_processes.run(tmp_path_factory.mktemp("ranks"), place, models)


def every_rank(groups):
    return itertools.chain(*groups.values())


@pytest.mark.parametrize("name", MODELS)
def test_every_rank_has_the_engines_logits_in_prefill_and_decoding(groups, place, saved, name):
    make, options = MODELS[name]
    expected = logits_of(saved(make), TOKENS, device=place, **options)
    assert np.isfinite(expected).all()
    for notes in every_rank(groups):
        assert_same_bits(notes[name]["logits"].numpy(), expected)


def test_a_padded_batch_generates_as_in_the_engine(groups, place, saved):
    engine = functools.cache(lambda tokens: logits_of(saved(three_f16_experts), list(tokens), device=place))
    for notes in every_rank(groups):
        generated = notes["generated"]
        for row, padding in enumerate([0, 2]):
            expected = engine(tuple(generated["greedy"][row][padding:-1]))[-3:]
            assert_same_bits(generated["logits"][row].numpy(), expected)
            assert generated["greedy"][row][-3:] == expected.argmax(1).tolist()


def test_packed_sequences_have_their_own_bits(groups, place, saved):
    expected = logits_of(saved(three_f16_experts), TOKENS[:5], device=place)
    for notes in every_rank(groups):
        assert_same_bits(notes["generated"]["packed"].numpy(), np.concatenate([expected, expected]))


def test_ranks_with_different_seeds_sample_what_the_first_would(groups):
    alone = groups[1][0]["generated"]
    assert alone["sampled"] != alone["greedy"]
    for notes in every_rank(groups):
        assert notes["generated"]["sampled"] == alone["sampled"]


def test_the_pieces_have_the_bits_of_the_plain_ops(groups):
    for notes in every_rank(groups):
        assert len(notes["pieces"]) == 24
        for name, (got, expected) in notes["pieces"].items():
            assert expected.isfinite().all(), name
            assert torch.equal(got.view(torch.int32), expected.view(torch.int32)), name


def test_rows_of_more_than_16_mib_are_gathered(groups):
    assert all(notes["long_rows"] for notes in every_rank(groups))


def test_only_bytes_move_and_nccl_takes_them_on_the_gpu(groups):
    for name, ranks in groups.items():
        carrier = "cuda" if name == "nccl" else "cpu"
        calls = [(call, "torch.uint8", carrier) for call in ("all_gather_into_tensor", "all_to_all_single")]
        assert all(notes["collectives"] == calls for notes in ranks)


@pytest.mark.parametrize("name", ["even", "even_fp8", "even_exl3"])
def test_a_rank_holds_only_its_share(groups, name):
    def is_replicated(tensor):
        in_an_expert = ".experts." in tensor
        whole = ("embed_tokens.weight", "norm.weight", "mlp.gate.weight", ".suh", ".mul1")
        return tensor.endswith(whole) and not in_an_expert

    tensors = MODELS[name][0]().tensors
    replicated = sum(stored.array.nbytes for tensor, stored in tensors.items() if is_replicated(tensor))
    divided = groups[1][0][name]["resident"] - replicated
    assert divided > 3 * replicated
    for size in (2, 4):
        shares = [notes[name]["resident"] - replicated for notes in groups[size]]
        assert sum(shares) == divided
        # The EXL3 experts differ in their widths.
        assert shares == pytest.approx([divided / size] * size, rel=0.1 if "exl3" in name else 0)


def test_a_rank_caches_only_its_kv_heads(groups):
    def cached(name):
        return [[notes[name]["cached_heads"] for notes in groups[size]] for size in (1, 2, 3, 4)]

    assert cached("even") == [[4], [2, 2], [2, 1, 1], [1, 1, 1, 1]]
    assert cached("llama") == [[2], [1, 1], [1, 1, 1], [1, 1, 1, 1]]


def bytes_per_token(ranks, hidden, attended, vocabulary, dense, intermediate, sparse=0, slots=0):
    """The formula of docs/ranks.md, summed over the ranks."""
    layers = (dense + sparse) * (2 * attended + 8 * hidden) + dense * 2 * intermediate
    return (ranks - 1) * (layers + sparse * 4 * hidden * slots + 4 * vocabulary)


@pytest.mark.parametrize(
    ("name", "sparse", "slots"), [("even", 1, 3), ("moe_exl3_in_pieces", 2, 4), ("llama_ragged_exl3", 0, 0)]
)
def test_the_bytes_that_move_follow_the_formula(groups, saved, name, sparse, slots):
    config = json.loads((saved(MODELS[name][0]) / "config.json").read_text())
    attended = config["num_attention_heads"] * config["head_dim"]
    sizes = config["hidden_size"], attended, config["vocab_size"], 2 - sparse, config["intermediate_size"]
    for size in GROUPS:
        counted = sum(notes[name]["received"] for notes in groups[size])
        formula = PREFILL * bytes_per_token(size, *sizes, sparse, slots) + 8 * size * (size - 1)
        # Uneven shares are padded to the widest.
        assert counted == formula if name == "even" and size != 3 else formula <= counted <= size * formula


def test_the_documented_figures_follow_the_formula():
    page = (Path(__file__).parents[3] / "docs/ranks.md").read_text()
    shapes = {
        "Qwen3-8B": (4096, 4096, 151936, 36, 12288),
        "Qwen3-30B-A3B": (2048, 4096, 151936, 0, 0, 48, 8),
    }
    for name, sizes in shapes.items():
        figures = [f"{bytes_per_token(ranks, *sizes) / ranks / 1e6:.2f} MB" for ranks in (2, 4, 8)]
        assert f"| {' | '.join(figures)} |" in next(
            line for line in page.splitlines() if f"| {name} |" in line
        )


def test_every_rank_refuses_together(groups):
    for rank, notes in enumerate(groups[3]):
        texts = notes["refusals"]
        assert "model_type 'qwen2_moe' cannot be sharded" in texts["architecture"]
        cause = (
            "experts.5.up_proj.weight has shape [2, 2]" if rank == 2 else "rank 2 could not load its share"
        )
        assert cause in texts["tensor"]
        assert "the same config and quant, but ranks 0 and 1 differ" in texts["quant"]
        assert "the same inputs, but ranks 0 and 1 differ" in texts["inputs"]
        assert "the same inputs, but ranks 0 and 1 differ" in texts["packing"]
        assert "but must have" in texts["whole state"]
        assert "no backward pass" in texts["gradient"]
        assert "cannot be saved" in texts["saving"]
        assert "of the 8 experts, not 0" in texts["share"]
        assert "cannot gather a part of shape [2]" in texts["widths"]


def test_shares_cover_everything_once_in_whole_blocks():
    for outputs, ranks in itertools.product([1, 127, 128, 129, 600, 1024], range(1, 10)):
        shares = column_shares(outputs, ranks)
        assert len(shares) == ranks
        assert [*itertools.chain(*shares)] == [*range(outputs)]
        held = [len({column // 128 for column in share}) for share in shares]
        assert max(held) == -(-outputs // (128 * ranks))
    assert expert_shares(5, 3) == [range(2), range(2, 4), range(4, 5)]
    assert [(share.queries, share.kv) for share in head_shares(8, 2, 3)] == [
        (range(2), range(1)),
        (range(2, 4), range(1)),
        (range(4, 8), range(1, 2)),
    ]


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (Ranks, "call torch.distributed.init_process_group first"),
        (lambda: head_shares(7, 2, 2), "heads must be a multiple of kv_heads"),
        (lambda: column_shares(128, 0), "ranks must be at least 1"),
        (lambda: shard_weight(torch.zeros(4, 8).half(), range(2, 5)), "no range of the weight's 4 outputs"),
        (lambda: shard_weight([1], range(1)), "not list"),
    ],
)
def test_bad_arguments_are_refused(attempt, cause):
    with pytest.raises(samebits.InvalidArgument, match=cause):
        attempt()


@pytest.fixture
def one_rank(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_weights_are_fetched_from_the_hub_only_if_they_can_be_sharded(one_rank, tmp_path, hub):
    checkpoint = qwen2()
    checkpoint.config["model_type"] = "mistral"
    hub.branches["main"] = checkpoint.save(tmp_path / "hub")
    with pytest.raises(samebits.InvalidArgument, match="cannot be sharded: only llama"):
        from_pretrained("some/model")
    assert hub.fetched == ["config.json"]
    hub.branches["fixed"] = folder = qwen2().save(tmp_path / "fixed")
    tokens = torch.tensor([[1, 2, 3]])
    assert torch.equal(
        from_pretrained("some/model", revision="fixed")(tokens).logits, from_pretrained(folder)(tokens).logits
    )
