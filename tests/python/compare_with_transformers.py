"""Measures a model's logits against transformers in fp32, beside transformers' own error in bf16.

Needs the `transformers` extra. Exits with 1 if our unquantized error is over 1.5 times theirs.
"""

import argparse
import sys

import torch
import transformers

import samebits
from samebits.files.hub import locate
from support.checkpoints import REAL_MODEL
from support.reference import relative_error
from support.running import logits_of

PROMPTS = ["Why is the sky blue?", "Write a Python function that reverses a string.", "What is 17 times 23?"]


def main(model):
    folder = locate(model).folder
    answers = samebits.LLM(folder).generate(PROMPTS, max_tokens=64)
    sequences = [answer.prompt_tokens + answer.tokens for answer in answers]

    def theirs(dtype):
        network = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        with torch.inference_mode():
            return torch.cat([network(torch.tensor([ids])).logits[0] for ids in sequences]).double().numpy()

    def ours(quant):
        return torch.cat([torch.tensor(logits_of(folder, ids, quant=quant)) for ids in sequences]).numpy()

    exact = theirs(torch.float32)
    runs = {"transformers bf16": theirs(torch.bfloat16), "samebits": ours(None), "samebits fp8": ours("fp8")}
    errors = {name: relative_error(logits, exact) for name, logits in runs.items()}
    print(f"{len(exact)} positions, against transformers {transformers.__version__} in fp32")
    for name, logits in runs.items():
        agreement = (logits.argmax(1) == exact.argmax(1)).mean()
        print(f"{name:18} relative L2 error {errors[name]:.4f}, same top token {agreement:.1%}")
    return int(errors["samebits"] > 1.5 * errors["transformers bf16"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=REAL_MODEL)
    sys.exit(main(parser.parse_args().model))
