"""An n-gram table gives the bits of its decoded values, however it is stored."""

import numpy as np
import pytest

import samebits
from support.checkpoints import DATA, Stored, read_tensors, uniform, words, write_tensors
from support.hybrid_checkpoints import qwen4_exp
from support.running import assert_same_bits, logits_of

_MODULE = "model.layers.2.ple.ple_embedding"
_TABLE = f"{_MODULE}.ngram_embedding"
_TOKENS = list(range(3, 20))
_HEADS, _WIDTH = 16, 32


def without_table():
    """A checkpoint, and the number of rows that its table must have."""
    checkpoint = qwen4_exp(ple_embed_dim=_HEADS * _WIDTH)
    checkpoint.change("", {name: None for name in checkpoint.tensors if name.startswith(_TABLE)})
    return checkpoint, int(checkpoint.tensors[f"{_MODULE}.ngram_heads_vocab_sizes"].array.sum())


def logits_with(values, folder):
    checkpoint, _ = without_table()
    return logits_of(checkpoint.change(_TABLE, {".weight": Stored.of("F32", values)}).save(folder), _TOKENS)


def decode(rows, bits):
    stream = np.unpackbits(rows[:, 1:].copy().view("u1"), axis=-1, bitorder="little").astype(int)
    place = np.arange(_WIDTH)
    states = sum(stream[:, (place - m // bits) % _WIDTH * bits + m % bits] << m for m in range(16))
    codebook = read_tensors(DATA / "exl3" / "codebooks.safetensors")["mul1"].values
    return codebook[states] * rows[:, :1].copy().view("<f2")


@pytest.mark.parametrize("bits", [1, 3, 8])
def test_a_trellis_table_in_a_file_of_its_own(bits, tmp_path):
    checkpoint, count = without_table()
    scales = Stored.of("F16", uniform("scales", count, 1)).array.view("<i2")
    rows = np.hstack([scales, words("codes", count, _WIDTH * bits // 16)])
    table = {
        "shard_0.trellis": Stored("I16", rows[:500]),
        "shard_1.trellis": Stored("I16", rows[500:]),
        "head_bias": Stored.of("F16", uniform("bias", _HEADS, _WIDTH)),
        "layer_multipliers": checkpoint.tensors.pop(f"{_MODULE}.layer_multipliers"),
        "head_offsets": checkpoint.tensors.pop(f"{_MODULE}.ngram_heads_offsets"),
        "head_vocab_sizes": checkpoint.tensors.pop(f"{_MODULE}.ngram_heads_vocab_sizes"),
    }
    folder = checkpoint.save(tmp_path / "coded", shards=2)
    named = {f"{_TABLE}.{name}": tensor for name, tensor in table.items()}
    write_tensors(folder / "ngram_embedding.safetensors", named, misalign=bits % 2)

    values = decode(rows, bits) + table["head_bias"].values.repeat(table["head_vocab_sizes"].array, 0)
    assert_same_bits(logits_of(folder, _TOKENS), logits_with(values, tmp_path / "plain"))


def test_an_fp8_table(tmp_path):
    checkpoint, count = without_table()
    codes, scale = Stored.of("F8_E4M3", 400 * uniform("codes", count, _WIDTH)), Stored.of("BF16", [0.003])
    folder = checkpoint.change(_TABLE, {".shard_0.weight": codes, ".weight_scale": scale}).save(
        tmp_path / "fp8"
    )
    assert_same_bits(logits_of(folder, _TOKENS), logits_with(codes.values * scale.values, tmp_path / "plain"))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({".trellis": Stored("I16", words("", 4, 19))}, "codes of 1 to 8 bits"),
        ({f".shard_{i}.weight": Stored.of("F32", np.zeros((4, _WIDTH))) for i in (0, 2)}, "shard_1.weight"),
    ],
)
def test_damaged_tables(tensors, cause, tmp_path):
    folder = without_table()[0].change(_TABLE, tensors).save(tmp_path)
    with pytest.raises(samebits.InvalidArgument, match=cause):
        samebits.LLM(folder, device="cpu")
