"""Times a trainable patch's forward and backward pass against stock bf16 transformers, with random weights.

python bench/time_training.py --out bench/results/h100_training.csv
"""

import argparse
import csv
import gc
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers_baseline import COMMON, MODELS, TINY, median_seconds, random_ids, random_model

import samebits.transformers

# As many as leave stock transformers room on a card of 80 GB.
LAYERS = {"qwen3_8b": 36, "qwen3_30b_a3b": 24}
TINY_EXPERTS = {"num_attention_heads": 8, "num_experts": 16, "num_experts_per_tok": 2}
FIGURES = ["us", "time_ratio", "peak_bytes", "memory_ratio", "loss", "gradient_gap"]
COLUMNS = ["case", "layers", *FIGURES, "transformers", "torch", "card"]
WARM_STEPS, TIMED_STEPS = 2, 3
SAMPLED_VALUES = 2**20  # Of each gradient.

Loss = Callable[[Any, torch.Tensor], torch.Tensor]


def from_labels(model: Any, ids: torch.Tensor) -> torch.Tensor:
    return model(ids, labels=ids, use_cache=False).loss


def from_logprobs(model: Any, ids: torch.Tensor) -> torch.Tensor:
    return -samebits.transformers.logprobs(model, ids).mean()


# Each name's loss and patch. They run in this order on one model, so the stock one is first.
CASES: dict[str, tuple[Loss, dict[str, Any] | None]] = {
    "stock": (from_labels, None),
    "labels": (from_labels, {}),
    "logprobs": (from_logprobs, {}),
    "logprobs_fp8": (from_logprobs, {"quant": "fp8"}),
}


class Result(NamedTuple):
    seconds: float
    peak_bytes: float  # With the weights and their gradients. It is NaN on the CPU.
    loss: float
    gradients: list[torch.Tensor]  # Samples of the first layer's, which have passed through all the others.

    def beside(self, stock: "Result") -> list[str]:
        """FIGURES. The gap is the largest relative difference in L2, and has stock's roundings too."""
        pairs = zip(self.gradients, stock.gradients, strict=True)
        gap = torch.stack([(own - other).norm() / other.norm() for own, other in pairs]).max()
        return [
            f"{self.seconds * 1e6:.0f}",
            f"{self.seconds / stock.seconds:.3f}",
            f"{self.peak_bytes:.0f}",
            f"{self.peak_bytes / stock.peak_bytes:.3f}",
            f"{self.loss:.4f}",
            f"{gap:.4f}",
        ]


def measure(model: Any, ids: torch.Tensor, loss_of: Loss, profile: bool) -> Result:
    losses = []

    def step() -> None:
        model.zero_grad()
        loss = loss_of(model, ids)
        loss.backward()
        losses.append(loss.item())  # It waits for the backward pass too, which is on the same stream.

    model.zero_grad()
    gc.collect()
    if ids.is_cuda:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    seconds = median_seconds(step, WARM_STEPS, TIMED_STEPS)
    peak = torch.cuda.max_memory_allocated() if ids.is_cuda else math.nan
    if profile:
        with torch.profiler.profile() as profiler:
            step()
        order = "self_device_time_total" if ids.is_cuda else "self_cpu_time_total"
        print(profiler.key_averages().table(sort_by=order, row_limit=25, max_name_column_width=70))
    gradients = [weight.grad.flatten() for weight in model.model.layers[0].parameters()]
    samples = [values[:: len(values) // SAMPLED_VALUES | 1].float().cpu() for values in gradients]
    return Result(seconds, peak, losses[-1], samples)


def print_row(name: str, *cells: object) -> None:
    print(f"{name:<32}", *(f"{cell:>12}" for cell in cells), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, help="write the results to this CSV file")
    parser.add_argument("--layers", type=int, help="of each model; by default as many as fit in 80 GB")
    parser.add_argument("--profile", action="store_true", help="also list each case's slowest kernels")
    parser.add_argument("--tiny", action="store_true", help="try the script on tiny models, on the CPU")
    arguments = parser.parse_args()
    if not arguments.tiny and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    device = torch.device("cpu" if arguments.tiny else "cuda")
    setting = [
        transformers.__version__,
        torch.__version__,
        "CPU" if arguments.tiny else torch.cuda.get_device_name(),
    ]
    tokens = 32 if arguments.tiny else 4096
    torch.manual_seed(0)
    rows = []
    print_row("case", "layers", *FIGURES)
    for model_name, options in MODELS.items():
        options = COMMON | options | (TINY | TINY_EXPERTS if arguments.tiny else {})
        layers = options["num_hidden_layers"] = arguments.layers or (
            1 if arguments.tiny else LAYERS[model_name]
        )
        model = random_model(options, device).train().requires_grad_()
        ids, results = random_ids(model, 1, tokens), {}
        for case, (loss_of, patch) in CASES.items():
            if patch is not None:
                samebits.transformers.patch(model, trainable=True, **patch)
            results[case] = measure(model, ids, loss_of, arguments.profile)
            row = f"{model_name}_{case}_{tokens}", layers, *results[case].beside(results["stock"])
            print_row(*row)
            rows.append([*row, *setting])
        del model
        gc.collect()
    if arguments.out:
        with arguments.out.open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([COLUMNS, *rows])
    return 0


if __name__ == "__main__":
    sys.exit(main())
