"""Prints the host time of an eager PyTorch call of each op, with its allocations, checks and launches.

The calls are those of the tests, which are small, so that a GPU keeps up. On a CPU they are given no rows,
since the twin's own work would count otherwise.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

import samebits

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/python"))
from support.torch_cases import case_names, make_case, without_rows

CALLS = 100  # Few enough that the queue of launches never fills.
ROUNDS = 31


def microseconds(call: Callable[..., object], arguments: Sequence[object], device: str) -> float:
    times = []
    for _ in range(ROUNDS):
        if device == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call(*arguments)
        times.append((time.perf_counter() - start) / CALLS * 1e6)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("ops", nargs="*", help="all by default")
    options = parser.parse_args()
    device = options.device
    x = torch.zeros(5 if device == "cuda" else 0, 256, device=device)
    print(f"{'op':24}{'us':>6}  variant")
    print(f"{'torch.add':24}{microseconds(torch.add, [x, x], device):6.1f}")
    for name in options.ops or case_names():
        case = make_case(name)
        arguments = (case if device == "cuda" else without_rows(name)).on(device)
        took = microseconds(case.call, arguments, device)
        print(f"{name:24}{took:6.1f}  {samebits.last_call().variant}")


if __name__ == "__main__":
    main()
