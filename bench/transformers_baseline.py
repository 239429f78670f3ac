"""Times transformers in bf16 on the shapes of the model/* cases, with random weights.

python bench/transformers_baseline.py --out bench/results/h100_transformers.csv
"""

import argparse
import csv
import gc
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

COMMON = {
    "vocab_size": 151936,
    "num_attention_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
}
MODELS: dict[str, dict[str, Any]] = {
    "qwen3_8b": {
        "model_type": "qwen3",
        "num_hidden_layers": 36,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
    },
    "qwen3_30b_a3b": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
}
TINY = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "vocab_size": 256,
    "moe_intermediate_size": 16,
}
COLUMNS = ["case", "us", "tokens_per_s", "transformers", "torch", "card"]
DEVIATION = 0.02
WARM_STEPS, TIMED_STEPS, TIMED_PREFILLS = 2, 7, 3
SECONDS_A_CASE = 1.5  # Past this, it makes do with the steps that it has timed.


def random_model(options: dict[str, Any], device: torch.device) -> Any:
    """As in samebits-bench, layers add little to the embeddings, which keeps the routes spread."""
    config = transformers.AutoConfig.for_model(**options)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device=device).eval().requires_grad_(False)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.fill_(1)
        elif "o_proj" in name or "down_proj" in name:
            weight.normal_(0, 0.1 * DEVIATION / weight.shape[-1] ** 0.5)
        else:
            weight.normal_(0, DEVIATION)
    return model


def median_seconds(step: Callable[[], None], warm: int, timed: int) -> float:
    for _ in range(warm):
        step()
    times: list[float] = []
    while len(times) < timed and sum(times) < SECONDS_A_CASE:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def next_tokens(model: Any, ids: torch.Tensor, cache: Any) -> torch.Tensor:
    """Greedy. Like a step of generate(), it waits for the device."""
    logits = model(input_ids=ids, past_key_values=cache, use_cache=True, logits_to_keep=1).logits
    best, tokens = logits.max(-1)
    if not best.isfinite().all():
        raise ValueError("its logits are not finite")
    return tokens


def random_ids(model: Any, streams: int, length: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (streams, length), device=model.device)


def time_decode(model: Any, streams: int, context: int) -> float:
    """The cache is filled with random keys and values, which take as long to read as real ones."""
    config = model.config
    cache = transformers.DynamicCache(config=config)
    shape = (2, streams, config.num_key_value_heads, context, config.head_dim)
    for layer in range(config.num_hidden_layers):
        keys, values = torch.randn(shape, dtype=torch.bfloat16, device=model.device)
        cache.update(keys, values, layer)
    ids = random_ids(model, streams, 1)

    def step() -> None:
        ids.copy_(next_tokens(model, ids, cache))

    # cuDNN's attention would plan anew for each length.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        seconds = median_seconds(step, WARM_STEPS, TIMED_STEPS)
        if hasattr(config, "num_experts"):
            # generate() switches to this for decoding, though it is not always the faster.
            model.set_experts_implementation("batched_mm")
            try:
                seconds = min(seconds, median_seconds(step, WARM_STEPS, TIMED_STEPS))
            finally:
                model.set_experts_implementation("grouped_mm")
    return seconds


def time_prefill(model: Any, streams: int, context: int) -> float:
    ids = random_ids(model, streams, context)

    def step() -> None:
        next_tokens(model, ids, transformers.DynamicCache(config=model.config))

    return median_seconds(step, 1, TIMED_PREFILLS)


def write_rows(path: Path, rows: list[list[str]]) -> None:
    draft = path.with_suffix(".partial")
    with draft.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([COLUMNS, *rows])
    draft.replace(path)


@torch.inference_mode()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, help="write the results to this CSV file")
    parser.add_argument("--tiny", action="store_true", help="try the script on tiny models, on the CPU")
    arguments = parser.parse_args()
    if not arguments.tiny and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    device = torch.device("cpu" if arguments.tiny else "cuda")
    card = "CPU" if arguments.tiny else torch.cuda.get_device_name()
    context, prompt = (16, 64) if arguments.tiny else (1024, 4096)
    cases = [
        (f"decode_b1_ctx{context}", time_decode, 1, context, 1),
        (f"decode_b32_ctx{context}", time_decode, 32, context, 32),
        (f"prefill_{prompt}", time_prefill, 1, prompt, prompt),
    ]
    torch.manual_seed(0)
    rows: list[list[str]] = []
    for model_name, options in MODELS.items():
        model = None
        for case, measure, streams, length, tokens in cases:
            name = f"{model_name}_{case}"
            gc.collect()
            torch.cuda.empty_cache()
            try:
                if model is None:
                    model = random_model(COMMON | options | (TINY if arguments.tiny else {}), device)
                seconds = measure(model, streams, length)
            except Exception as error:  # Such as running out of memory. The other cases still count.
                print(f"{name:<36} FAILED: {error!r:.300}", flush=True)
                continue
            print(f"{name:<36} {seconds * 1e6:>10.0f} us {tokens / seconds:>9.1f} tokens/s", flush=True)
            versions = [transformers.__version__, torch.__version__]
            rows.append([name, f"{seconds * 1e6:.1f}", f"{tokens / seconds:.1f}", *versions, card])
            if arguments.out:
                write_rows(arguments.out, rows)
    return 0 if len(rows) == len(MODELS) * len(cases) else 1


if __name__ == "__main__":
    sys.exit(main())
