"""EXL3 checkpoints for tests, and their dequantized equals."""

import copy

import numpy as np

from support.checkpoints import (
    DATA,
    Checkpoint,
    Stored,
    biased_llama,
    module_shape,
    qwen2,
    read_tensors,
    uniform,
    vector_model,
    words,
)

MARKERS = {"mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}
FORMATS = [(4, "mul1"), (3, "mcg"), (6, "3inst"), (2.5, "mul1"), (5, "mcg"), (8, "mul1"), (2, "3inst")]
FORMATS += [(3.5, "mul1"), (7, "mcg"), (1, "3inst"), (1.5, "mul1"), (4, "mcg"), (3, "mul1"), (4, "3inst")]
SCHEME = {"quant_method": "exl3", "version": "1.4.1", "bits": 4.0, "head_bits": 6, "out_scales": "always"}
_HADAMARD = np.array([[(-1) ** (i & j).bit_count() for j in range(128)] for i in range(128)]) / np.sqrt(128)


def padded(size):
    return size + -size % 128


def marker(value):
    return Stored("I32", np.array(value, "<u4").view("<i4"))


def random_module(module, inputs, outputs, bits, codebook):
    k, n = padded(inputs), padded(outputs)
    tensors = {
        "trellis": Stored("I16", words(module, k // 16, n // 16, int(16 * bits))),
        "suh": Stored.of("F16", uniform(f"{module}.suh", k) / np.sqrt(inputs)),
        "svh": Stored.of("F16", uniform(f"{module}.svh", n) * 2 * (np.arange(n) < outputs)),
    }
    if codebook in MARKERS:
        tensors[codebook] = marker(MARKERS[codebook])
    return {f"{module}.{name}": tensor for name, tensor in tensors.items()}


def _seeded(checkpoint, hidden, intermediate, vocabulary):
    """Keeps the architecture, and replaces every tensor. The head is quantized, tied or not."""
    config = checkpoint.config
    config |= {"hidden_size": hidden, "intermediate_size": intermediate, "vocab_size": vocabulary}
    config |= {"num_attention_heads": 3, "num_key_value_heads": 1, "quantization_config": dict(SCHEME)}
    head = config["head_dim"]

    embedding = "model.embed_tokens.weight"
    tensors = {embedding: Stored.of("BF16", uniform(embedding, vocabulary, hidden))}
    for name in checkpoint.tensors:
        if name.endswith("norm.weight"):
            size = head if name.endswith(("q_norm.weight", "k_norm.weight")) else hidden
            tensors[name] = Stored.of("BF16", 1 + uniform(name, size) / 4)
    for index, module in enumerate(checkpoint.linears):
        outputs, inputs = module_shape(config, module)
        tensors |= random_module(module, inputs, outputs, *FORMATS[index % len(FORMATS)])
        if (bias := f"{module}.bias") in checkpoint.tensors:
            tensors[bias] = Stored.of("F16", np.pad(uniform(bias, outputs) / 2, (0, -outputs % 128)))
    checkpoint.tensors = tensors | random_module("lm_head", hidden, vocabulary, 6, "mul1")
    return checkpoint


def seeded_llama():
    """Every width and codebook, biases everywhere, tied embeddings, and no size that is a multiple of 128."""
    return _seeded(biased_llama(), hidden=201, intermediate=601, vocabulary=300)


def seeded_qwen2():
    return _seeded(qwen2(), hidden=320, intermediate=200, vocabulary=257)


def seeded_qwen3():
    return _seeded(Checkpoint("qwen3"), hidden=256, intermediate=384, vocabulary=256)


def converted_qwen3():
    """What exllamav3's converter made of a tiny MoE model, with one expert as each layer's MLP."""
    checkpoint = Checkpoint(vector_model("qwen3-moe-exl3"))
    renamed = {name.replace(".experts.0.", "."): tensor for name, tensor in checkpoint.tensors.items()}
    checkpoint.tensors = {n: t for n, t in renamed.items() if ".experts." not in n and ".mlp.gate." not in n}
    config = checkpoint.config
    for key in (
        "decoder_sparse_step",
        "mlp_only_layers",
        "norm_topk_prob",
        "num_experts",
        "num_experts_per_tok",
    ):
        del config[key]
    config |= {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
    config["intermediate_size"] = config.pop("moe_intermediate_size")
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": config["rope_theta"]}
    return checkpoint


def decode(trellis, codebook):
    """The matrix Q."""
    stream = np.unpackbits(trellis.copy().view("<u4").astype(">u4").view("u1"), axis=-1)
    t = np.arange(256)
    ends = (t + 1) * stream.shape[-1] // 256
    states = sum(stream[..., ends - 1 - j].astype(int) << j for j in range(16))
    tiles = np.empty((*trellis.shape[:2], 16, 16))
    rows, columns = t // 8 % 4 * 2 + t % 2 + t // 2 % 2 * 8, t // 32 + t // 4 % 2 * 8
    tiles[..., rows, columns] = read_tensors(DATA / "exl3" / "codebooks.safetensors")[codebook].values[states]
    return tiles.transpose(0, 2, 1, 3).reshape(16 * len(trellis), -1)


def _transform_rows(matrix):
    return (matrix.reshape(-1, 128) @ _HADAMARD).reshape(matrix.shape)


def dequantize(checkpoint, module, dtype="F32", keep_padding=False):
    """Makes one module plain."""
    tensors = checkpoint.tensors
    codebook = next((name for name in MARKERS if tensors.pop(f"{module}.{name}", None)), "3inst")
    trellis, suh, svh = (tensors.pop(f"{module}.{name}") for name in ("trellis", "suh", "svh"))
    rotated = _transform_rows(_transform_rows(decode(trellis.array, codebook)).T)
    weight = rotated * np.outer(svh.values, suh.values)
    outputs, inputs = weight.shape if keep_padding else checkpoint.shape_of(module)
    tensors[f"{module}.weight"] = Stored.of(dtype, weight[:outputs, :inputs])
    if bias := tensors.get(f"{module}.bias"):
        tensors[f"{module}.bias"] = Stored(bias.dtype, bias.array[:outputs])


def _join_pieces(checkpoint, module):
    tensors, pieces = checkpoint.tensors, []
    while f"{module}.rank{len(pieces)}.trellis" in tensors:
        piece = f"{module}.rank{len(pieces)}"
        dequantize(checkpoint, piece, keep_padding=True)
        pieces.append(tensors.pop(f"{piece}.weight").array)
    outputs, inputs = module_shape(checkpoint.config, module)
    whole = np.concatenate(pieces, 1 if module.endswith("down_proj") else 0)
    tensors[f"{module}.weight"] = Stored("F32", whole[:outputs, :inputs])


def dequantized(checkpoint):
    """The same model with plain F32 matrices."""
    plain = copy.copy(checkpoint)
    plain.config = checkpoint.config | {"tie_word_embeddings": False}
    del plain.config["quantization_config"]
    plain.tensors = dict(checkpoint.tensors)
    for name in checkpoint.tensors:
        if name.endswith(".rank0.trellis"):
            _join_pieces(plain, name.removesuffix(".rank0.trellis"))
        elif name.endswith(".trellis") and ".rank" not in name:
            dequantize(plain, name.removesuffix(".trellis"))
    return plain
