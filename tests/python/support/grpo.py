"""GRPO on tiny models. As a program, it is one of several processes: grpo.py MODEL OUT"""

import json
import os
import sys
from pathlib import Path

import datasets
import torch
import transformers
import trl

import samebits.trl
from support.checkpoints import byte_tokenizer

END = 255
PROMPTS = ["Why?", "Name a prime.", "Hello there, how are you?", "1 + 1 ="]


def tokenizer():

    backend = byte_tokenizer()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=backend.id_to_token(END))


class Recorder:
    """A reward for low token ids, which keeps each batch of answers."""

    def __init__(self):
        self.batches = []

    def __call__(self, completion_ids, **_):
        self.batches.append([tuple(ids) for ids in completion_ids])
        return [-sum(ids) / len(ids) / 256 for ids in completion_ids]


def config(out, device="cpu", **options):
    usual = {"max_steps": 2, "per_device_train_batch_size": 4, "num_generations": 2, "learning_rate": 1e-3}
    usual |= {"max_completion_length": 6, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    return trl.GRPOConfig(str(out), use_cpu=device == "cpu", **usual | options)


def make_trainer(model, out, device="cpu", *, prompts=PROMPTS, given=None, **options):
    """`options` are the config's, and `given` the trainer's own."""
    data = datasets.Dataset.from_dict({"prompt": prompts})
    keywords = {"processing_class": tokenizer(), "eval_dataset": data} | (given or {})
    model = str(model) if isinstance(model, Path) else model
    trainer = samebits.trl.GRPOTrainer(model, Recorder(), config(out, device, **options), data, **keywords)
    trainer.eos_token_ids = [*trainer.eos_token_ids, *range(0, 256, 8)]  # So that lengths differ.
    return trainer


def batches(trainer):
    return trainer.reward_funcs[0].batches


def logged(trainer, name):
    return [logs[name] for logs in trainer.state.log_history if name in logs]


if __name__ == "__main__":
    folder, out = map(Path, sys.argv[1:])
    trainer = make_trainer(folder, out, prompts=["Why?"] * 8, ddp_backend="gloo")
    trainer.train()
    result = {"gaps": logged(trainer, "logprob_gap"), "batches": batches(trainer)}
    result["weights"] = torch.cat([each.flatten()[:8] for each in trainer.model.parameters()]).tolist()
    (out / f"{trainer.accelerator.process_index}.json").write_text(json.dumps(result))
    trainer.accelerator.end_training()
    os._exit(0)  # One of Gloo's threads may wake as Python shuts down, which aborts the process.
