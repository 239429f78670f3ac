"""A mixture-of-experts checkpoint that is damaged or unsupported is refused by name."""

import pytest

from support.checkpoints import zeros
from support.exl3_checkpoints import MARKERS, marker, random_module
from support.moe_checkpoints import (
    PROJECTIONS,
    as_exl3,
    exl3_per_rank,
    exl3_qwen2_moe,
    fused,
    qwen2_moe,
    qwen3_moe,
    ragged_moe,
)
from support.running import assert_load_refused

MLP = "model.layers.0.mlp."


def fp8_moe():
    return qwen3_moe().quantize()


def fused_moe():
    return fused(qwen3_moe())


def fused_fp8_moe():
    return fused(fp8_moe())


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("num_experts", None, '"num_experts" is missing'),
        ("num_experts", 1025, '"num_experts" must be at most 1024, not 1025'),
        ("num_experts", 7, f"{MLP}gate.weight has shape [6, 128], but config.json implies [7, 128]"),
        ("num_local_experts", 8, '"num_experts" = 6 contradicts "num_local_experts" = 8'),
        ("num_experts_per_tok", 7, '"num_experts_per_tok" must be at most 6, not 7'),
        ("num_experts_per_tok", 0, '"num_experts_per_tok" must be a whole number'),
        ("moe_intermediate_size", 2**24, f"{MLP}experts.0.gate_proj.weight has shape [384, 128], but"),
        ("decoder_sparse_step", 0, '"decoder_sparse_step" must be a whole number'),
        ("decoder_sparse_step", 2, f"no tensor {MLP}gate_proj.weight"),
        ("mlp_only_layers", [0], f"no tensor {MLP}gate_proj.weight"),
        ("mlp_only_layers", [-1], '"mlp_only_layers" must be a list of layer numbers, not [-1]'),
        ("mlp_only_layers", 1, '"mlp_only_layers" must be a list'),
        ("norm_topk_prob", 1, '"norm_topk_prob" must be true or false'),
        ("shared_expert_intermediate_size", 64, '"shared_expert_intermediate_size" = 64 is not supported'),
        ("routed_scaling_factor", 2.5, '"routed_scaling_factor" = 2.5 is not supported'),
        ("hybrid_tr3_tail", {"format": "other"}, '"hybrid_tr3_tail.format" = "other"'),
        ("hybrid_tr3_tail", {"format": "exl3-trellis", "codebook": "sqg_e4m3"}, '"sqg_e4m3" is not'),
        ("quantization_config", {"quant_method": "modelopt"}, '"modelopt" is not supported'),
    ],
)
def test_config_options(key, value, cause, tmp_path):
    checkpoint = qwen3_moe()
    checkpoint.config[key] = value
    assert_load_refused(checkpoint.save(tmp_path), cause)


UP = "experts.3.up_proj"
PIECE = "experts.3.gate_proj.rank1"


@pytest.mark.parametrize(
    ("make", "changes", "cause"),
    [
        (qwen3_moe, {"gate.weight": None}, "gate.weight"),
        (qwen3_moe, {f"{UP}.weight": None}, f"{UP}.weight"),
        (qwen3_moe, {f"{UP}.weight": zeros("BF16", 128, 384)}, f"{UP}.weight has shape [128, 384]"),
        (qwen3_moe, {f"{UP}.weight": zeros("I16", 384, 128)}, f"{UP}.weight is i16"),
        (qwen3_moe, {f"{UP}.bias": zeros("BF16", 384)}, f"{UP}.bias"),
        (qwen3_moe, {"experts.6.up_proj.weight": zeros("BF16", 384, 128)}, "experts.6.up_proj.weight"),
        (
            qwen3_moe,
            {"experts.0.up_proj.trellis": zeros("I16", 8, 24, 64)},
            "experts.0.up_proj.trellis is EXL3",
        ),
        (qwen2_moe, {"shared_expert_gate.weight": None}, "shared_expert_gate.weight"),
        (qwen2_moe, {"shared_expert.up_proj.weight": None}, "shared_expert.up_proj.weight"),
        (fp8_moe, {f"{UP}.weight_scale_inv": None}, f"{UP}.weight is e4m3, but has no"),
        (fp8_moe, {f"{UP}.weight": zeros("BF16", 384, 128)}, f"{UP}.weight_scale_inv is a scale, but"),
        (
            fp8_moe,
            {f"{UP}.weight": zeros("BF16", 384, 128), f"{UP}.weight_scale_inv": None},
            f"{UP} is bf16, but the experts before it are fp8",
        ),
        (fused_moe, {"experts.gate_up_proj": None}, "experts.gate_up_proj"),
        (
            fused_moe,
            {"experts.down_proj": zeros("BF16", 6, 384, 128)},
            "experts.down_proj has shape [6, 384,",
        ),
        (fused_moe, {f"{UP}.weight": zeros("BF16", 384, 128)}, f"{UP}.weight"),
        (
            fused_moe,
            {"experts.down_proj_scale_inv": zeros("F32", 6, 1, 3)},
            "experts.down_proj_scale_inv is a",
        ),
        (fused_fp8_moe, {"experts.down_proj_scale_inv": None}, "experts.down_proj is e4m3, but has no"),
        (
            fused_fp8_moe,
            {"experts.down_proj_scale_inv": zeros("F32", 6, 3, 1)},
            "experts.down_proj_scale_inv has shape [6, 3, 1]",
        ),
        (
            fused_fp8_moe,
            {"experts.down_proj": zeros("BF16", 6, 128, 384), "experts.down_proj_scale_inv": None},
            "experts.down_proj is bf16, but the experts before it are fp8",
        ),
        (
            exl3_qwen2_moe,
            {f"{UP}.trellis": None, f"{UP}.weight": zeros("F16", 128, 192)},
            f"{UP} is bf16, but the experts before it are exl3",
        ),
        (exl3_qwen2_moe, {f"{UP}.suh": zeros("F16", 192)}, f"{UP}.suh has shape [192]"),
        (exl3_per_rank, {f"{PIECE}.trellis": None}, f"{PIECE}.trellis"),
        (
            exl3_per_rank,
            {f"{PIECE}.trellis": zeros("I16", 8, 24, 64)},
            f"{PIECE}.trellis has shape [8, 24, 64]",
        ),
        (
            exl3_per_rank,
            {f"{PIECE}.trellis": zeros("I16", 8, 12, 64)},
            f"{PIECE}.trellis has shape [8, 12, 64]",
        ),
        (
            exl3_per_rank,
            {f"{PIECE}.trellis": zeros("I16", 8, 0, 64)},
            f"{PIECE}.trellis has shape [8, 0, 64]",
        ),
        (
            exl3_per_rank,
            {f"{UP}.rank1.trellis": zeros("I16", 8, 8, 64)},
            f"{UP}.rank1.trellis has shape [8, 8,",
        ),
        (exl3_per_rank, {f"{UP}.rank2.trellis": zeros("I16", 8, 8, 64)}, f"{UP}.rank2.trellis"),
        (
            exl3_per_rank,
            {f"{PIECE}.mcg": None, f"{PIECE}.mul1": marker(MARKERS["mul1"])},
            f"{PIECE} has another codebook than the experts before it",
        ),
    ],
)
def test_tensors(make, changes, cause, tmp_path):
    checkpoint = make()
    assert_load_refused(checkpoint.change(MLP, changes).save(tmp_path), MLP + cause)


def test_fused_fp8_scales_cannot_span_gate_and_up(tmp_path):
    checkpoint = fused(ragged_moe())
    changes = {"_proj": zeros("F8_E4M3", 11, 150, 203), "_proj_scale_inv": zeros("F32", 11, 2, 2)}
    checkpoint.change("model.layers.1.mlp.experts.gate_up", changes)
    assert_load_refused(
        checkpoint.save(tmp_path), "experts.gate_up_proj has a block of scales that spans gate and up"
    )


def test_experts_need_as_many_pieces(tmp_path):
    checkpoint = as_exl3(qwen3_moe(), shares=(128, 128, 128))
    for projection, sizes in zip(PROJECTIONS, [(128, 384), (128, 384), (384, 128)], strict=True):
        checkpoint.tensors |= random_module(f"{MLP}experts.2.{projection}.rank0", *sizes, 4, "mul1")
    assert_load_refused(
        checkpoint.save(tmp_path), f"{MLP}experts.2 and {MLP}experts.0 must be stored in as many"
    )
