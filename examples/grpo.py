"""Teaches a small model to answer sums correctly and briefly, by GRPO on the rollouts' own bits.

It fails unless the trainer's log-probabilities equal the rollouts' for every token of every step.
"""

import argparse
import csv
import itertools
import re
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, PrinterCallback, TrainerCallback
from trl import GRPOConfig

import samebits.trl

SAMPLES = 8
COLUMNS = ["reward", "logprob_gap", "stock_gap", "stock_mean_gap"]


def sums() -> Dataset:
    rows = [
        {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)}
        for a, b in itertools.product(range(10), repeat=2)
    ]
    return Dataset.from_list(rows)


def reward(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
    """If the last number is the sum, the share of the text that it takes up. So the bare number gets 1."""
    texts = [message["content"].strip() for [message] in completions]
    return [
        len(right) / len(text) if re.findall(r"\d+", text)[-1:] == [right] else 0
        for text, right in zip(texts, answer, strict=True)
    ]


class BesideStock(samebits.trl.GRPOTrainer):
    """Also scores each step's rollouts with the same weights in an unpatched bf16 model."""

    def __init__(self, model: str, *arguments: Any, **keywords: Any) -> None:
        super().__init__(model, *arguments, **keywords)
        self.stock = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).to(self.model.device)
        self.stock_gaps: dict[str, float] = {}

    def compute_loss(self, model: torch.nn.Module, inputs: dict[str, Any], **keywords: Any) -> torch.Tensor:
        answers, is_drawn = inputs["completion_ids"], inputs["completion_mask"]
        mask = torch.cat([inputs["prompt_mask"], is_drawn], 1)
        self.stock.load_state_dict(self.model.state_dict())
        with torch.no_grad():
            logits = self.stock(
                torch.cat([inputs["prompt_ids"], answers], 1),
                attention_mask=mask,
                position_ids=(mask.cumsum(1) - 1).clamp(min=0),
                logits_to_keep=answers.shape[1] + 1,
            ).logits[:, :-1]
        logprobs = (logits.float() / self.temperature).log_softmax(-1).gather(-1, answers[..., None])[..., 0]
        gaps = (logprobs - inputs["sampling_per_token_logps"])[is_drawn.bool()].abs()
        self.stock_gaps = {"stock_gap": gaps.max().item(), "stock_mean_gap": gaps.mean().item()}
        return super().compute_loss(model, inputs, **keywords)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs | self.stock_gaps, start_time)


class Steps(TrainerCallback):
    """Prints and keeps each step's figures."""

    def __init__(self) -> None:
        self.rows: list[dict[str, float]] = []

    def on_log(self, _args: Any, state: Any, _control: Any, logs: dict[str, float], **_: Any) -> None:
        if "reward" in logs:
            row = {"step": state.global_step} | {name: logs[name] for name in COLUMNS if name in logs}
            print(*(f"{name} {value:<9.4g}" for name, value in row.items()), flush=True)
            self.rows.append(row)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder")
    parser.add_argument("--quant", choices=["fp8"], help="default: bf16")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--prompts", type=int, default=16, help=f"in a step, each with {SAMPLES} samples")
    parser.add_argument("--max-tokens", type=int, default=16)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stock", action="store_true", help="also measure stock transformers' gap")
    parser.add_argument("--out", type=Path, help="a CSV file for each step's figures")
    options = parser.parse_args()

    steps = Steps()
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.prompts * SAMPLES,
            num_generations=SAMPLES,
            max_completion_length=options.max_tokens,
            learning_rate=options.learning_rate,
            seed=options.seed,
            use_cpu=not torch.cuda.is_available(),
            gradient_checkpointing=False,
            logging_steps=1,
            disable_tqdm=True,
            save_strategy="no",
        )
        kind = BesideStock if options.stock else samebits.trl.GRPOTrainer
        trainer = kind(options.model, reward, config, sums(), callbacks=[steps], quant=options.quant)
        trainer.remove_callback(PrinterCallback)
        seconds = trainer.train().metrics["train_runtime"]

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    if options.out:
        rows = [{"format": options.quant or "bf16", **row, "device": device} for row in steps.rows]
        with options.out.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
    rewards, gap = [row["reward"] for row in steps.rows], max(row["logprob_gap"] for row in steps.rows)
    few = max(len(rewards) // 8, 1)
    first, last = statistics.mean(rewards[:few]), statistics.mean(rewards[-few:])
    print(f"{len(rewards)} steps in {seconds:.0f} s on {device}. The largest gap is {gap:g}.")
    print(f"The mean reward is {first:.3f} in the first {few} and {last:.3f} in the last {few}.")
    return int(gap != 0)


if __name__ == "__main__":
    sys.exit(main())
