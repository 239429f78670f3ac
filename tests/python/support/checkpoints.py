"""Checkpoints in memory, to edit and save in other layouts."""

import hashlib
import json
import os
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import tokenizers

DATA = Path(__file__).parents[2] / "data"
MODELS = DATA / "models"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_STORAGE = {
    "F32": "<f4",
    "F16": "<f2",
    "BF16": "<u2",
    "F8_E4M3": "u1",
    "F8_E8M0": "u1",
    "U8": "u1",
    "I8": "i1",
    "I16": "<i2",
    "I32": "<i4",
    "I64": "<i8",
}
# The finite magnitudes of e4m3, in the order of their codes.
_E4M3 = np.array(
    [m * 2.0**-9 if e == 0 else (8 + m) * 2.0 ** (e - 10) for e in range(16) for m in range(8)][:127]
)
_FP8_VALUES = {"type": "float", "num_bits": 8, "symmetric": True, "observer_kwargs": {}, "actorder": None}
COMPRESSED_TENSORS = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "quantization_status": "compressed",
    "kv_cache_scheme": None,
    "sparsity_config": {},
    "ignore": ["lm_head", "re:.*mlp.gate$"],
    "config_groups": {
        "group_0": {
            "format": "float-quantized",
            "targets": ["Linear"],
            "weights": _FP8_VALUES | {"strategy": "block", "block_structure": [128, 128], "dynamic": False},
            "input_activations": _FP8_VALUES | {"strategy": "group", "group_size": 128, "dynamic": True},
            "output_activations": None,
        }
    },
}


@dataclass
class Stored:
    """A tensor as a file holds it. NumPy has no bf16 or FP8, so those are arrays of their bits."""

    dtype: str
    array: np.ndarray

    @classmethod
    def of(cls, dtype, values):
        """Rounds to nearest even."""
        values = np.asarray(values)
        if dtype == "BF16":
            bits = values.astype("<f4").view("<u4")
            values = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        elif dtype == "F8_E8M0":
            values = np.log2(values) + 127
        elif dtype == "F8_E4M3":
            midpoints = (_E4M3[:-1] + _E4M3[1:]) / 2
            down, up = (np.searchsorted(midpoints, abs(values), side) for side in ("left", "right"))
            values = np.where(down % 2 == 0, down, up) + 128 * np.signbit(values)
        return cls(dtype, values.astype(_STORAGE[dtype]))

    @property
    def values(self):
        if self.dtype == "BF16":
            return (self.array.astype("<u4") << 16).view("<f4").astype(float)
        if self.dtype == "F8_E4M3":
            return _E4M3[self.array & 127] * np.where(self.array < 128, 1, -1)
        return self.array.astype(float)


class Hole(Stored):
    """Zeros that take no room, in memory or on disk."""

    def __init__(self, dtype, *shape):
        super().__init__(dtype, np.broadcast_to(np.zeros((), _STORAGE[dtype]), shape))


def words(name, *shape):
    """Random 16-bit words that, unlike NumPy's, no upgrade can change."""
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(2 * int(np.prod(shape))), "<i2").reshape(
        shape
    )


def uniform(name, *shape):
    return words(name, *shape) / 2**15


def zeros(dtype, *shape):
    return Stored.of(dtype, np.zeros(shape))


def read_tensors(path):
    content = np.memmap(path, mode="r")
    start = 8 + struct.unpack("<Q", content[:8])[0]
    header = json.loads(bytes(content[8:start]))
    header.pop("__metadata__", None)
    return {
        name: Stored(
            entry["dtype"],
            content[start:][slice(*entry["data_offsets"])]
            .view(_STORAGE[entry["dtype"]])
            .reshape(entry["shape"]),
        )
        for name, entry in header.items()
    }


def write_tensors(path, tensors, misalign=0):
    entries, offset = {}, 0
    for name, tensor in tensors.items():
        end = offset + tensor.array.nbytes
        entries[name] = {"dtype": tensor.dtype, "shape": tensor.array.shape, "data_offsets": [offset, end]}
        offset = end
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8 + misalign)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for tensor in tensors.values():
            if isinstance(tensor, Hole):
                file.seek(tensor.array.nbytes, os.SEEK_CUR)
            else:
                file.write(tensor.array.tobytes())
        file.truncate()


def vector_model(name):
    """The folder of a tiny model that is not in the repository."""
    if not (vectors := os.environ.get("SAMEBITS_VECTORS")):
        pytest.skip(f"needs models/{name} under SAMEBITS_VECTORS")
    return Path(vectors).resolve() / "models" / name


def module_shape(config, module):
    """Its outputs and inputs."""
    *_, owner, name = ["", *module.split(".")]
    hidden = config["hidden_size"]
    q, kv = (config[key] * config["head_dim"] for key in ("num_attention_heads", "num_key_value_heads"))
    kind = "moe_" if owner.isdecimal() else "shared_expert_" if owner == "shared_expert" else ""
    width = config.get(f"{kind}intermediate_size")
    shapes = {"q": (q, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, q)}
    shapes |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    if name.endswith("_proj"):
        return shapes[name.removesuffix("_proj")]
    return {"lm_head": config["vocab_size"], "gate": config.get("num_experts"), "shared_expert_gate": 1}[
        name
    ], hidden


def expected(name):
    """The input ids of a tiny model, and the fp32 logits that transformers gives them."""
    tensors = read_tensors(MODELS / name / "expected.safetensors")
    return tensors["input_ids"].array.tolist(), tensors["logits"].values


def byte_tokenizer():
    """256 tokens, one for each byte, which suits the tiny models."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer


class Checkpoint:
    def __init__(self, source):
        """From a folder, or the name of a tiny model."""
        folder = MODELS / source
        self.config = json.loads((folder / "config.json").read_text())
        self.tensors = read_tensors(folder / "model.safetensors")
        self.tokenizer = byte_tokenizer()

    @property
    def linears(self):
        return [name.removesuffix(".weight") for name in self.tensors if name.endswith("_proj.weight")]

    def shape_of(self, module):
        return module_shape(self.config, module)

    def save(self, folder, shards=1, misalign=0):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        self.tokenizer.save(str(folder / "tokenizer.json"))
        if shards == 1:
            write_tensors(folder / "model.safetensors", self.tensors, misalign)
            return folder
        weight_map = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(self.tensors)}
        for shard in set(weight_map.values()):
            write_tensors(
                folder / shard, {n: t for n, t in self.tensors.items() if weight_map[n] == shard}, misalign
            )
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
        return folder

    def change(self, prefix, changes):
        """Sets the tensors that follow `prefix`. None removes one."""
        tensors = self.tensors | {prefix + name: tensor for name, tensor in changes.items()}
        self.tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        return self

    def add_biases(self, *endings):
        generator = np.random.default_rng(0)
        for module in self.linears:
            if module.endswith(endings):
                outputs = len(self.tensors[f"{module}.weight"].array)
                self.tensors[f"{module}.bias"] = Stored.of("BF16", generator.normal(0, 0.5, outputs))
        return self

    def quantize(self, suffix="weight_scale_inv", scale_dtype="F32", powers_of_two=False, modules=None):
        for module in modules or self.linears:
            weight = self.tensors[f"{module}.weight"].values.astype("f4")
            rows, columns = (np.arange(0, size, 128) for size in weight.shape)
            scales = np.maximum.reduceat(np.maximum.reduceat(abs(weight), rows, 0), columns, 1) / np.float32(
                448
            )
            if powers_of_two:
                scales = np.exp2(np.ceil(np.log2(scales)))
            self.tensors[f"{module}.weight"] = Stored.of("F8_E4M3", weight / spread(scales, weight.shape))
            self.tensors[f"{module}.{suffix}"] = Stored.of(scale_dtype, scales)
        self.config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
        return self


def spread(scales, shape):
    """A scale for each weight, from one for each block."""
    return scales.repeat(128, 0).repeat(128, 1)[: shape[0], : shape[1]]


def qwen2():
    checkpoint = Checkpoint("qwen3").add_biases("q_proj", "k_proj", "v_proj")
    checkpoint.tensors = {
        n: t for n, t in checkpoint.tensors.items() if "q_norm" not in n and "k_norm" not in n
    }
    checkpoint.config |= {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "sliding_window": 32}
    del checkpoint.config["attention_bias"]
    return checkpoint


def biased_llama():
    checkpoint = Checkpoint("llama").add_biases("_proj")
    checkpoint.config |= {"attention_bias": True, "mlp_bias": True}
    return checkpoint


def ragged_llama():
    """No size is a multiple of 128, and no row is a multiple of 16 bytes."""
    checkpoint = Checkpoint("llama")
    hidden, intermediate, vocabulary = 203, 301, 255
    checkpoint.config |= {"hidden_size": hidden, "intermediate_size": intermediate, "vocab_size": vocabulary}
    checkpoint.config |= {"num_attention_heads": 3, "num_key_value_heads": 1}
    shapes = {
        "q_proj": (192, hidden),
        "k_proj": (64, hidden),
        "v_proj": (64, hidden),
        "o_proj": (hidden, 192),
    }
    shapes |= {"gate_proj": (intermediate, hidden), "up_proj": (intermediate, hidden)}
    shapes |= {"down_proj": (hidden, intermediate), "embed_tokens": (vocabulary, hidden)}
    for name, tensor in checkpoint.tensors.items():
        tensor.array = tensor.array[tuple(map(slice, shapes.get(name.split(".")[-2], (hidden,))))]
    return checkpoint


def f16_qwen3():
    checkpoint = Checkpoint("qwen3")
    checkpoint.tensors = {
        name: Stored.of("F16", tensor.values) for name, tensor in checkpoint.tensors.items()
    }
    return checkpoint
