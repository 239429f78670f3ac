"""Tiny models with latent attention, whose weights come from their names."""

import math

from support.checkpoints import Checkpoint, Stored, byte_tokenizer, uniform
from support.exl3_checkpoints import FORMATS, SCHEME, random_module

HIDDEN, HEADS, PLAIN, VALUE, RANK, WIDTH, EXPERTS, INDEX_HEADS = 128, 2, 40, 24, 48, 128, 4, 8
YARN = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 64, "mscale": 1, "mscale_all_dim": 1}
_STEMS = {"deepseek_v3": "DeepseekV3", "deepseek_v32": "DeepseekV32", "glm_moe_dsa": "GlmMoeDsa"}


class ListedCheckpoint(Checkpoint):
    """Its `shapes` has the outputs and inputs of each matrix, by its module."""

    def shape_of(self, module):
        return self.shapes[module]

    def in_exl3(self, only=""):
        """Other weights, of many widths, for the modules whose names hold that text."""
        modules = [name for name in self.linears if only in name and not name.endswith("kv_b_proj")]
        for index, module in enumerate(modules):
            outputs, inputs = self.tensors.pop(f"{module}.weight").array.shape
            form = (3 + index % 2, "mcg") if ".experts." in module else FORMATS[index % len(FORMATS)]
            self.tensors |= random_module(module, inputs, outputs, *form)
        self.config["quantization_config"] = dict(SCHEME)
        return self


class LatentCheckpoint(ListedCheckpoint):
    """A layer with an MLP, `layers` - 1 with experts, and a draft head."""

    def __init__(self, model_type, layers=2, sharing=(), **options):
        self.tokenizer, self.tensors, self.shapes = byte_tokenizer(), {}, {}
        self.config = {
            "model_type": model_type,
            "architectures": [f"{_STEMS[model_type]}ForCausalLM"],
            "vocab_size": 256,
            "hidden_size": HIDDEN,
            "num_hidden_layers": layers,
            "max_position_embeddings": 512,
            "num_attention_heads": HEADS,
            "num_key_value_heads": HEADS,
            "q_lora_rank": RANK,
            "qk_nope_head_dim": PLAIN,
            "v_head_dim": VALUE,
            "first_k_dense_replace": 1,
            "intermediate_size": WIDTH,
            "moe_intermediate_size": WIDTH,
            "n_routed_experts": EXPERTS,
            "num_experts_per_tok": 2,
            "n_group": 2,
            "topk_group": 1,
        } | options
        self._matrix("lm_head", 256, HIDDEN)
        self.tensors["model.embed_tokens.weight"] = Stored.of("BF16", uniform("embeddings", 256, HIDDEN))
        self._norm("model.norm", HIDDEN)
        for index in range(layers + 1):
            layer = f"model.layers.{index}"
            self._attention(f"{layer}.self_attn", "index_topk" in options and index not in sharing)
            self._experts(f"{layer}.mlp") if index else self._mlp(f"{layer}.mlp")
            for name in ("input_layernorm", "post_attention_layernorm"):
                self._norm(f"{layer}.{name}", HIDDEN)
        self._matrix(f"{layer}.eh_proj", HIDDEN, 2 * HIDDEN)
        for name in ("enorm", "hnorm", "shared_head.norm"):
            self._norm(f"{layer}.{name}", HIDDEN)

    @property
    def linears(self):
        """Those that the published FP8 checkpoints quantize."""
        plain = ("lm_head", ".gate", "weights_proj", "eh_proj")
        return [module for module in self.shapes if not module.endswith(plain)]

    def _matrix(self, module, outputs, inputs):
        self.shapes[module] = outputs, inputs
        self.tensors[f"{module}.weight"] = Stored.of(
            "BF16", uniform(module, outputs, inputs) * 2 / math.sqrt(inputs)
        )

    def _norm(self, module, size):
        self.tensors[f"{module}.weight"] = Stored.of("BF16", 1 + uniform(module, size) / 4)

    def _attention(self, module, has_indexer):
        heads, plain = self.config["num_attention_heads"], self.config["qk_nope_head_dim"]
        if self.config["q_lora_rank"]:
            self._matrix(f"{module}.q_a_proj", RANK, HIDDEN)
            self._norm(f"{module}.q_a_layernorm", RANK)
            self._matrix(f"{module}.q_b_proj", heads * (plain + 64), RANK)
        else:
            self._matrix(f"{module}.q_proj", heads * (plain + 64), HIDDEN)
        self._matrix(f"{module}.kv_a_proj_with_mqa", 576, HIDDEN)
        self._norm(f"{module}.kv_a_layernorm", 512)
        self._matrix(f"{module}.kv_b_proj", heads * (plain + VALUE), 512)
        self._matrix(f"{module}.o_proj", HIDDEN, heads * VALUE)
        if has_indexer:
            self._matrix(f"{module}.indexer.wq_b", INDEX_HEADS * 128, RANK)
            self._matrix(f"{module}.indexer.wk", 128, HIDDEN)
            self._matrix(f"{module}.indexer.weights_proj", INDEX_HEADS, HIDDEN)
            self._norm(f"{module}.indexer.k_norm", 128)
            self.tensors[f"{module}.indexer.k_norm.bias"] = Stored.of("BF16", uniform(module, 128) / 4)

    def _mlp(self, module):
        for name in ("gate", "up", "down"):
            self._matrix(f"{module}.{name}_proj", WIDTH, HIDDEN)

    def _experts(self, module):
        self._matrix(f"{module}.gate", EXPERTS, HIDDEN)
        self.tensors[f"{module}.gate.e_score_correction_bias"] = Stored.of(
            "F32", uniform(module, EXPERTS) / 7
        )
        for name in (*(f"experts.{expert}" for expert in range(EXPERTS)), "shared_experts"):
            self._mlp(f"{module}.{name}")


def deepseek_v3(**options):
    return LatentCheckpoint("deepseek_v3", **{"rope_scaling": YARN} | options)


def deepseek_v32(**options):
    indexer = {"index_topk": 12, "index_n_heads": INDEX_HEADS}
    return LatentCheckpoint("deepseek_v32", **{"rope_scaling": YARN} | indexer | options)


def glm_moe_dsa(**options):
    indexer = {"index_topk": 12, "index_n_heads": INDEX_HEADS, "index_topk_pattern": "FSF"}
    return LatentCheckpoint("glm_moe_dsa", 3, [1], **indexer | options)


LATENT_MODELS = [deepseek_v3, deepseek_v32, glm_moe_dsa]
