"""Times decoding with a draft head against plain decoding, on the shapes of time_engine.py. It needs a GPU."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from time_engine import DENSE, MOE, Tensors, fp8, layer_of, mlp, normal, ones, seconds, shards, write

import samebits

PROMPT, SHORT, LONG = 888, 8, 264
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


def join(hidden: int, is_right: bool) -> Tensors:
    """The layers add little, so a head that passes the embedding on guesses well."""
    norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    matrix = torch.eye(hidden, 2 * hidden).bfloat16() if is_right else normal(0.02, hidden, 2 * hidden)
    return {f"mtp.{name}.weight": ones(hidden) for name in norms} | {"mtp.fc.weight": matrix}


def decoding(llm: samebits.LLM, batch: int) -> tuple[float, float]:
    """Milliseconds for a token of each request, and for a step."""

    def run(tokens: int) -> tuple[float, int]:
        before = llm.stats().steps
        return 1e3 * seconds(llm, [(PROMPT, tokens)] * batch), llm.stats().steps - before

    run(8 * SHORT)
    (short, few), (long, many) = run(SHORT), run(LONG)
    return (long - short) / (LONG - SHORT), (long - short) / (many - few)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append", help="default: all")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 32])
    arguments = parser.parse_args()
    print("model,head,guesses,batch,ms_a_token,ms_a_step")
    for name in arguments.model or MODELS:
        config, hidden = MODELS[name], MODELS[name]["hidden_size"]
        with tempfile.TemporaryDirectory() as folder:
            torch.manual_seed(0)
            layer = gated_layer(config)
            head = {f"mtp.layers.0.{key}": tensor for key, tensor in layer.items()}
            write(Path(folder), config, [join(hidden, True), head, *shards(config, layer)])
            for kind, guesses in (("none", None), ("right", 3), ("right", None), ("wrong", None)):
                save_file(join(hidden, kind != "wrong"), Path(folder, "0.safetensors"))
                llm = samebits.LLM(folder, draft=None if kind == "none" else "mtp", draft_tokens=guesses)
                for batch in [1] if guesses else arguments.batch:
                    token, step = decoding(llm, batch)
                    print(f"{name},{kind},{guesses or 'default'},{batch},{token:.3f},{step:.3f}", flush=True)
                del llm


if __name__ == "__main__":
    main()
