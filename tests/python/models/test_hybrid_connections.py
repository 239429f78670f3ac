"""Forms of qwen4_exp that its published config does not reach, against equivalent ones that it does."""

import numpy as np

from support.checkpoints import Stored
from support.hybrid_checkpoints import qwen4_exp
from support.running import assert_same_bits, logits_of

_TOKENS = list(range(3, 23))


def test_hyper_connections_in_steps_agree_with_the_fused_op(tmp_path):
    steps, fused = qwen4_exp(hc_lowrank=24), qwen4_exp(hc_lowrank=32)
    for name, tensor in steps.tensors.items():
        if "input_mix_weight" in name:
            room = np.subtract(fused.tensors[name].array.shape, tensor.array.shape)
            fused.tensors[name] = Stored("BF16", np.pad(tensor.array, [(0, extra) for extra in room]))
    folder = steps.save(tmp_path / "steps")
    got, expected = logits_of(folder, _TOKENS), logits_of(fused.save(tmp_path / "fused"), _TOKENS)
    assert np.linalg.norm(got - expected) < 0.03 * np.linalg.norm(expected)
    assert_same_bits(logits_of(folder, _TOKENS, chunk=3), got)


def test_each_layer_reads_its_own_ngrams(tmp_path):
    both = qwen4_exp(ple_layer_ids=[1, 3])
    silenced = both.tensors["model.layers.0.ple.value_proj.weight"]
    silenced.array = np.zeros_like(silenced.array)
    assert_same_bits(
        logits_of(both.save(tmp_path / "both"), _TOKENS),
        logits_of(qwen4_exp().save(tmp_path / "one"), _TOKENS),
    )
