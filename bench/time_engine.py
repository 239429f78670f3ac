"""Times `samebits.LLM` with every option at its default, on random block-FP8 checkpoints. It needs a GPU."""

import argparse
import csv
import json
import random
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

import samebits

VOCABULARY, SHORT, LONG = 151936, 8, 136
DENSE: dict[str, Any] = {
    "model_type": "qwen3",
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
MOE = DENSE | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "num_key_value_heads": 4,
}
MOE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
MODELS = {"qwen3_8b_fp8": DENSE, "qwen3_30b_a3b_fp8": MOE}
IDS = range(VOCABULARY)
PROMPTS = random.Random(1)

Tensors = dict[str, torch.Tensor]


def normal(deviation: float, *shape: int) -> torch.Tensor:
    return (torch.randn(shape, device="cuda") * deviation).bfloat16().cpu()


def ones(size: int) -> torch.Tensor:
    return torch.ones(size, dtype=torch.bfloat16)


def fp8(module: str, outputs: int, inputs: int) -> Tensors:
    weight = (torch.randn(outputs, inputs, device="cuda") * 140).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = torch.full((outputs // 128, inputs // 128), 2.0**-16)
    return {f"{module}.weight": weight.cpu(), f"{module}.weight_scale_inv": scales}


def mlp(module: str, hidden: int, inner: int) -> Tensors:
    gate, up = fp8(f"{module}.gate_proj", inner, hidden), fp8(f"{module}.up_proj", inner, hidden)
    return gate | up | fp8(f"{module}.down_proj", hidden, inner)


def layer_of(config: dict[str, Any]) -> Tensors:
    hidden, experts = config["hidden_size"], config.get("num_experts", 0)
    q, kv = 128 * config["num_attention_heads"], 128 * config["num_key_value_heads"]
    layer = {f"{name}_layernorm.weight": ones(hidden) for name in ("input", "post_attention")}
    layer |= {f"self_attn.{name}_norm.weight": ones(128) for name in "qk"}
    for name, outputs, inputs in (("q", q, hidden), ("k", kv, hidden), ("v", kv, hidden), ("o", hidden, q)):
        layer |= fp8(f"self_attn.{name}_proj", outputs, inputs)
    for expert in range(experts):
        layer |= mlp(f"mlp.experts.{expert}", hidden, config["moe_intermediate_size"])
    if not experts:
        layer |= mlp("mlp", hidden, config["intermediate_size"])
    return layer


def shards(config: dict[str, Any], layer: Tensors) -> Iterator[Tensors]:
    """The layers differ only in their routers."""
    hidden, experts = config["hidden_size"], config.get("num_experts", 0)
    yield {
        "model.embed_tokens.weight": normal(1, VOCABULARY, hidden),
        "model.norm.weight": ones(hidden),
        "lm_head.weight": normal(0.02, VOCABULARY, hidden),
    }
    for index in range(config["num_hidden_layers"]):
        if experts:
            layer["mlp.gate.weight"] = normal(0.02, experts, hidden)
        yield {f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()}


def write(folder: Path, config: dict[str, Any], files: Iterable[Tensors]) -> None:
    weight_map = {}
    for index, tensors in enumerate(files):
        save_file(tensors, folder / f"{index}.safetensors")
        weight_map |= dict.fromkeys(tensors, f"{index}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))


def seconds(llm: samebits.LLM, lengths: list[tuple[int, int]], repeats: int = 1, ids: range = IDS) -> float:
    """For requests of so many tokens in and out. Every prompt is new, so no prefix is reused."""
    times = []
    for _ in range(repeats):
        requests = [samebits.Request(PROMPTS.choices(ids, k=n), max_tokens=out) for n, out in lengths]
        start = time.perf_counter()
        results = llm.generate(requests, stop_tokens=[])
        times.append(time.perf_counter() - start)
        assert [len(each.tokens) for each in results] == [out for _, out in lengths]
    return statistics.median(times)


def cases(llm: samebits.LLM) -> Iterator[tuple[str, float, int]]:
    """Each one's name, seconds, and tokens generated or prefilled in those."""
    for batch in (1, 32):
        prompt = 1024 - (SHORT + LONG) // 2  # The timed steps have 1,024 tokens of context on average.
        seconds(llm, [(prompt, LONG)] * batch)
        short, long = (seconds(llm, [(prompt, out)] * batch, 3) for out in (SHORT, LONG))
        yield f"decode_b{batch}_ctx1024", (long - short) / (LONG - SHORT), batch
    for tokens, repeats in ((4096, 5), (32768, 3)):
        seconds(llm, [(tokens, 1)])
        yield f"prefill_{tokens}", seconds(llm, [(tokens, 1)], repeats), tokens
    lengths = random.Random(0)
    mixed = [(lengths.randint(100, 1024), lengths.randint(100, 1024)) for _ in range(256)]
    seconds(llm, [(n, 16) for n, _ in mixed])
    yield "throughput_256", seconds(llm, mixed), sum(out for _, out in mixed)


def update(path: Path, row: dict[str, object]) -> None:
    """Like `samebits bench --out`, it keeps the rows of other cases."""
    lines = path.read_text(encoding="utf-8-sig").splitlines() if path.exists() else []
    rows = {each["case"]: each for each in [*csv.DictReader(lines), row]}.values()
    columns = list(dict.fromkeys(column for each in rows for column in each))
    with (draft := path.with_suffix(".partial")).open("w") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    draft.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append", help="default: all")
    parser.add_argument("--out", type=Path, help="a CSV file, in which to update these cases' rows")
    parser.add_argument("--cache", choices=["fp8"], help="the one option to change")
    arguments = parser.parse_args()
    ending = f"_{arguments.cache}_cache" if arguments.cache else ""
    for name in arguments.model or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            torch.manual_seed(0)
            write(Path(folder), MODELS[name], shards(MODELS[name], layer_of(MODELS[name])))
            for case, taken, tokens in cases(samebits.LLM(folder, cache=arguments.cache)):
                print(f"{name}_{case}: {taken * 1e3:.2f} ms, {tokens / taken:.0f} tokens/s", flush=True)
                row: dict[str, object] = {
                    "case": f"engine/{name}_{case}{ending}",
                    "us": round(taken * 1e6),
                    "tokens_per_s": round(tokens / taken),
                    "family": f"engine_{case.partition('_')[0]}{ending}",
                    "card": torch.cuda.get_device_name(),
                }
                if arguments.out:
                    update(arguments.out, row)


if __name__ == "__main__":
    main()
