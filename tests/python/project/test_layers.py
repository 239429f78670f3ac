"""scripts/check_layers.py, on small trees. scripts/lint runs it on this one."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "scripts/check_layers.py"
HEADERS = [
    *(f"src/{layer}/a.hpp" for layer in ("core", "numerics", "ops", "capi", "runtime", "layers", "engine")),
    *(f"src/ops/{family}/a.hpp" for family in ("gemm", "moe")),
    *(f"include/samebits/{name}.hpp" for name in ("tensor", "norm", "engine")),
    "contract/harness/a.hpp",
]


def check(root, file, include):
    for path, text in (dict.fromkeys(HEADERS, "") | {file: f"#pragma once\n#include {include}\n"}).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    return subprocess.run([sys.executable, SCRIPT, root], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("file", "include"),
    [
        ("src/engine/b.cpp", '"core/a.hpp"'),
        ("src/ops/rowwise/b.cu", '"samebits/norm.hpp"'),
        ("src/ops/moe/router/kernels/b.cu", '"ops/gemm/a.hpp"'),
        ("src/layers/b.cpp", '"runtime/a.hpp"'),
        ("include/samebits/rope.hpp", '"samebits/tensor.hpp"'),
    ],
)
def test_an_include_of_an_earlier_layer_passes(file, include, tmp_path):
    assert check(tmp_path, file, include).returncode == 0


@pytest.mark.parametrize(
    ("file", "include", "finding"),
    [
        ("src/core/b.cpp", '"numerics/a.hpp"', ":2: the layer src/core may not include src/numerics/a.hpp"),
        ("src/ops/rowwise/b.cuh", '"../../engine/a.hpp"', ":2: the layer src/ops may not"),
        ("src/models/b.cpp", '"capi/a.hpp"', ":2: the layer src/models may not"),
        ("src/engine/b.cpp", '"harness/a.hpp"', ":2: the layer src/engine may not"),
        ("src/models/b.cpp", "<samebits/engine.hpp>", ":2: the layer src/models may not"),
        ("include/samebits/op.hpp", '"samebits/norm.hpp"', ":2: the layer src/core may not"),
        ("include/samebits/rope.hpp", '"core/a.hpp"', ":2: include/samebits may include only public"),
        ("contract/reference/b.hpp", '"numerics/a.hpp"', ":2: contract/reference may include only public"),
        ("src/runtime/b.cpp", '"layers/a.hpp"', ":2: the layer src/runtime may not"),
        ("src/ops/gemm/fp8/b.cpp", '"ops/moe/a.hpp"', ":2: the family gemm may not include src/ops/moe"),
        ("src/ops/norm/b.cpp", "<vector>", ": is in no family"),
        ("src/server/b.cpp", "<vector>", ": is in no layer"),
    ],
)
def test_one_that_points_the_wrong_way_fails(file, include, finding, tmp_path):
    result = check(tmp_path, file, include)
    assert result.returncode == 1
    assert result.stdout.startswith(file + finding)
