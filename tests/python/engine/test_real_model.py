"""These download 270 MB, once."""

import json
import os
import subprocess

import pytest

from support.checkpoints import REAL_MODEL
from support.running import COMMAND


@pytest.mark.parametrize("quant", [[], ["--quant", "fp8"]], ids=["bf16", "fp8"])
def test_it_answers_sensibly_in_little_memory(quant):
    arguments = [
        "run",
        REAL_MODEL,
        "--prompt",
        "What is the capital of France?",
        "--max-tokens",
        "12",
        "--json",
    ]
    with subprocess.Popen(
        [*COMMAND, *arguments, "--device", "cpu", *quant], stdout=subprocess.PIPE
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    assert "Paris" in json.loads(output)["text"]
    assert usage.ru_maxrss * 1024 < 1.5e9
