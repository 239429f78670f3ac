"""Times decoding with and without a draft head, on the shapes of time_engine.py. It needs a GPU."""

import argparse
import tempfile
from pathlib import Path
from statistics import median_low
from typing import Any

import torch
from safetensors.torch import save_file
from time_engine import (
    DENSE,
    MOE,
    VOCABULARY,
    Tensors,
    fp8,
    layer_of,
    mlp,
    normal,
    ones,
    seconds,
    shards,
    write,
)

import samebits

PROMPT, SHORT, LONG = 760, 8, 264
IDS = {"low": range(VOCABULARY // 4 - LONG), "high": range(VOCABULARY * 7 // 8, VOCABULARY - LONG)}
# A head's noise over the root of the width, its guesses unless they adapt, and the ids of the text.
RUNS = {
    "none": (0, None, "high"),
    "right_three_guesses_low_ids": (0, 3, "low"),
    "right_three_guesses": (0, 3, "high"),
    "right": (0, None, "high"),
    "often_wrong": (0.25, None, "high"),
    "wrong": (100, None, "high"),
}
# Only Qwen3.5 has a draft head, so these are its architectures with attention in every layer.
AS_QWEN3_5 = {"full_attention_interval": 1, "partial_rotary_factor": 1.0}
MODELS = {
    "qwen3_8b_fp8": DENSE | AS_QWEN3_5 | {"model_type": "qwen3_5_text"},
    "qwen3_30b_a3b_fp8": MOE
    | AS_QWEN3_5
    | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 768},
}


def gated_layer(config: dict[str, Any]) -> Tensors:
    hidden = config["hidden_size"]
    layer = layer_of(config) | fp8("self_attn.q_proj", 256 * config["num_attention_heads"], hidden)
    if "num_experts" in config:
        layer |= mlp("mlp.shared_expert", hidden, config["shared_expert_intermediate_size"])
        layer["mlp.shared_expert_gate.weight"] = normal(0.02, 1, hidden)
        layer["mlp.gate.weight"] = normal(0.02, config["num_experts"], hidden)
    return layer


def counting(tensors: Tensors) -> Tensors:
    """The layers add little, so with this output matrix each token is followed by the next id."""
    if "lm_head.weight" in tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].roll(1, 0) * 0.02
    return tensors


def join(hidden: int, noise: float) -> Tensors:
    """A head that passes the embedding on is right. Noise, in units of the embedding, makes it err."""
    norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    matrix = torch.eye(hidden, 2 * hidden).bfloat16() + normal(
        noise / (2 * hidden) ** 0.5, hidden, 2 * hidden
    )
    return {f"mtp.{name}.weight": ones(hidden) for name in norms} | {"mtp.fc.weight": matrix}


def decoding(llm: samebits.LLM, batch: int, ids: range) -> tuple[float, float]:
    """Milliseconds for a token of each request, and for a step."""

    def run(tokens: int) -> tuple[float, int]:
        before = llm.stats().steps
        return 1e3 * seconds(llm, [(PROMPT, tokens)] * batch, ids=ids), llm.stats().steps - before

    run(LONG)
    (short, few), (long, many) = (median_low(run(tokens) for _ in range(3)) for tokens in (SHORT, LONG))
    return (long - short) / (LONG - SHORT), (long - short) / (many - few)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append", help="default: all")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--head", choices=RUNS, nargs="+", default=list(RUNS))
    arguments = parser.parse_args()
    print("model,head,batch,ms_a_token,ms_a_step")
    for name in arguments.model or MODELS:
        config, hidden = MODELS[name], MODELS[name]["hidden_size"]
        with tempfile.TemporaryDirectory() as folder:
            torch.manual_seed(0)
            layer = gated_layer(config)
            head = {f"mtp.layers.0.{key}": tensor for key, tensor in layer.items()}
            write(Path(folder), config, [join(hidden, 0), head, *map(counting, shards(config, layer))])
            for kind in arguments.head:
                noise, guesses, ids = RUNS[kind]
                save_file(join(hidden, noise * hidden**0.5), Path(folder, "0.safetensors"))
                llm = samebits.LLM(folder, draft=None if kind == "none" else "mtp", draft_tokens=guesses)
                for batch in [1] if guesses else arguments.batch:
                    token, step = decoding(llm, batch, IDS[ids])
                    print(f"{name},{kind},{batch},{token:.3f},{step:.3f}", flush=True)
                del llm


if __name__ == "__main__":
    main()
