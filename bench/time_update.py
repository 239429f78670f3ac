"""Times `LLM.update_weights` from a transformers model of Qwen3-8B's shape on the same GPU."""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import torch
from time_engine import DENSE
from transformers import AutoConfig, AutoModelForCausalLM

from samebits.engine.blank import blank_llm


def milliseconds(action: Callable[[], object], repeats: int = 5) -> str:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()  # The engine's calls are complete on return.
        times.append((time.perf_counter() - start) * 1e3)
    return f"{statistics.median(times):.1f} ms (at most {max(times):.1f})"


def measure(model: torch.nn.Module, quant: str | None) -> None:
    config = json.loads(model.config.to_json_string())
    llm = blank_llm(config, dict(model.named_parameters()), device=str(model.device), quant=quant)
    size = sum(parameter.nbytes for parameter in model.parameters())
    print(f"{size / 1e9:.1f} GB of {model.dtype} to {quant or 'bf16'}")

    def roll_out() -> str | None:
        return llm.generate([[1, 2, 3]] * 8, 4, stop_tokens=[])[0].logits_sha256

    def release_and_roll_out() -> None:
        llm.release_cache()
        roll_out()

    blank = roll_out()
    print("  update_weights:", milliseconds(lambda: llm.update_weights(model.state_dict())))
    assert roll_out() != blank, "the update changed nothing"
    print("  a short rollout:", milliseconds(roll_out))
    print("  the same with release_cache:", milliseconds(release_and_roll_out), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=DENSE["num_hidden_layers"])
    parser.add_argument("--masters", choices=["bfloat16", "float32"], default="bfloat16", help="their dtype")
    arguments = parser.parse_args()
    sizes = {name: value for name, value in DENSE.items() if name != "quantization_config"}
    config = AutoConfig.for_model(**sizes | {"num_hidden_layers": arguments.layers})
    print(torch.cuda.get_device_name())
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, arguments.masters))
    torch.cuda.synchronize()
    for quant in (None, "fp8"):
        measure(model, quant)


if __name__ == "__main__":
    main()
