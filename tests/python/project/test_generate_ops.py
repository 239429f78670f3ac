"""scripts/generate_ops.py, on this tree and on changed copies of its headers."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
C_HEADER = "include/samebits/samebits.h"
OP_LIST = "src/ops/all_ops.hpp"
NEW_OP = """#pragma once

enum class Rounding : std::uint8_t { nearest, down };

struct Range {
  float low = -1.5F;
};

// As RmsNorm.
struct AbsClip {
  static constexpr std::string_view kName = "abs_clip";

  TensorView x;
  std::optional<Range> range;
  std::vector<int> axes;
  Rounding rounding = Rounding::down;
};
"""


def generate(root, *options):
    script = ROOT / "scripts/generate_ops.py"
    return subprocess.run([sys.executable, script, root, *options], capture_output=True, text=True)


@pytest.fixture
def tree(tmp_path):
    shutil.copytree(ROOT / "include", tmp_path / "include")
    (tmp_path / "src/ops/rowwise").mkdir(parents=True)
    shutil.copy(ROOT / OP_LIST, tmp_path / OP_LIST)
    assert generate(tmp_path).returncode == 0  # The copy lacks the internal ops.
    return tmp_path


def change(tree, header, old, new):
    path = tree / "include/samebits" / header
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def kinds(tree):
    found = re.findall(r"SAMEBITS_KIND_(\w+) = (\d+)", (tree / C_HEADER).read_text())
    return {name: int(number) for name, number in found}


def test_the_generated_files_are_up_to_date():
    result = generate(ROOT, "--check")
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("float alpha", "float beta"),
        ("float alpha", "double alpha"),
        ("float alpha = 1.702F;\n  float limit = 7.0F;", "float limit = 7.0F;\n  float alpha = 1.702F;"),
        ("1.702F", "1.7F"),
        ("the dtype of gate", "f32"),
    ],
    ids=["renamed", "retyped", "reordered", "default", "comment"],
)
def test_a_changed_field_makes_the_c_header_stale(old, new, tree):
    change(tree, "activation.hpp", old, new)
    for _ in range(2):  # Checking writes nothing.
        result = generate(tree, "--check")
        assert (result.returncode, result.stdout.split()[:3]) == (1, [C_HEADER, "is", "stale:"])


def test_a_field_may_be_wrapped_after_its_type(tree):
    change(tree, "activation.hpp", "float alpha", "float\n      alpha")
    assert generate(tree, "--check").returncode == 0


def test_a_public_op_takes_the_next_kind_and_can_be_called_from_c(tree):
    before = kinds(tree)
    (tree / "include/samebits/abs_clip.hpp").write_text(NEW_OP)
    assert generate(tree).returncode == 0
    assert kinds(tree) == before | {"ABS_CLIP": max(before.values()) + 1}
    assert "X(AbsClip, abs_clip, ABS_CLIP)" in (tree / OP_LIST).read_text()
    for comment in ("// As rms_norm.", "// Default: -1.5.", "// Default: down."):
        assert comment in (tree / C_HEADER).read_text()
    caller = """
        #include <samebits/samebits.h>
        samebits_status call(samebits_abs_clip_args* op, const samebits_range* range, const int32_t* axes) {
          op->range = range;
          op->axes.items = axes;
          op->rounding = SAMEBITS_ROUNDING_NEAREST;
          return samebits_abs_clip(op, NULL, NULL);
        }
    """
    flags = ["-std=c99", "-pedantic", "-Wall", "-Werror", "-fsyntax-only", f"-I{tree}/include"]
    subprocess.run(["cc", *flags, "-x", "c", "-"], input=caller, text=True, check=True)


def test_an_internal_op_is_listed_and_nothing_more(tree):
    (tree / "src/ops/rowwise/op.hpp").write_text(NEW_OP)
    assert generate(tree).stdout == f"wrote {OP_LIST}\n"
    listed = (tree / OP_LIST).read_text()
    assert "SAMEBITS_FOR_EACH_INTERNAL_OP(X) \\\n  X(AbsClip, abs_clip)\n" in listed
    assert listed.count("AbsClip") == 1


@pytest.mark.parametrize(
    ("header", "old", "new", "cause"),
    [
        ("router.hpp", "softmax, sigmoid", "sigmoid, softmax", "SAMEBITS_SCORING_SOFTMAX must stay 0"),
        ("router.hpp", "sqrt_softplus }", "sqrt_softplus = 5 }", "Scoring must count from zero"),
        ("norm.hpp", "float epsilon", "Bf16 epsilon", "RmsNorm::epsilon: C has no type for Bf16"),
        ("norm.hpp", '"rms_norm"', '"rope"', "2 ops are named rope"),
    ],
)
def test_what_c_could_not_follow_is_refused(header, old, new, cause, tree):
    change(tree, header, old, new)
    result = generate(tree)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr
