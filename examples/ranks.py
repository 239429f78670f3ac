"""Generates on several ranks. The text and the hash are the same for any number of them.

torchrun --standalone --nproc-per-node 2 examples/ranks.py HuggingFaceTB/SmolLM2-135M-Instruct [cuda]
"""

import hashlib
import os
import sys

import torch
import torch.distributed as dist
from transformers import AutoTokenizer

import samebits.distributed

name = sys.argv[1]
device = "cuda" if sys.argv[2:] == ["cuda"] else "cpu"
backend = "gloo"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    # NCCL needs a GPU for each rank.
    if int(os.environ["LOCAL_WORLD_SIZE"]) <= torch.cuda.device_count():
        backend = "nccl"
dist.init_process_group(backend)

model = samebits.distributed.from_pretrained(name, device=device)
tokenizer = AutoTokenizer.from_pretrained(name)
prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)
result = model.generate(
    **prompt, max_new_tokens=8, do_sample=False, output_logits=True, return_dict_in_generate=True
)
if dist.get_rank() == 0:
    print(tokenizer.decode(result.sequences[0]))
    print("logits_sha256", hashlib.sha256(torch.cat(result.logits).cpu().numpy().tobytes()).hexdigest())
dist.destroy_process_group()
