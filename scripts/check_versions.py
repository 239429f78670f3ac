"""Tests the ends of the version ranges in pyproject.toml: check_versions.py [PACKAGE_FOLDER]

scripts/test has the oldest torch, transformers and TRL. This runs, each in an environment of its own, the
oldest of the other dependencies, and then the newest of all, which is what pip installs. PACKAGE_FOLDER holds
the built package, by default that of build/default.
"""

import subprocess
import sys
import sysconfig
import tempfile
import time
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TESTS = ROOT / "tests/python"
# What uses the tokenizer, templates, the hub's client, JSON, HTTP and the terminal. None needs PyTorch.
CORE = [
    "audit/test_receipts.py",
    "cli/test_command_line.py",
    "cli/test_prompt_files.py",
    "files",
    "server/test_guards.py",
    "server/test_life.py::test_a_client_that_never_reads_on_is_dropped",
    "server/test_life.py::test_sigterm_drains_and_a_second_one_does_not_wait",
    "server/test_tools.py::test_a_call_is_parsed_and_can_be_answered",
    "text/test_generation.py",
]
# What stands on the interfaces of torch and transformers. The arithmetic does not depend on them.
OVER_TORCH = [
    "distributed",
    "models/test_saved_by_transformers.py",
    "ops/test_torch_gradients.py",
    "ops/test_torch_ops.py::test_values",
    "ops/test_torch_usage.py",
    "text/test_text.py",
    "text/test_tokenizer_hash.py",
    "transformers",
    "trl/test_grpo.py::test_two_steps_have_no_gap",
    "trl/test_grpo.py::test_a_resumed_run_goes_on_as_if_it_had_not_stopped",
    "trl/test_grpo_refusals.py",
]


def oldest(allowed: str) -> str:
    """Each range starts with its oldest version."""
    return allowed.partition(",")[0].replace(">=", "==")


def check(end: str, packages: list[str], tests: list[str], package_folder: Path) -> int:
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, symlinks=True)
        python = f"{folder}/bin/python"
        pip = [sys.executable, "-m", "pip", "--python", python]
        subprocess.run([*pip, "install", "--quiet", "--no-compile", *packages], check=True)
        site = sysconfig.get_path("purelib", "venv", {"base": folder})
        Path(site, "samebits.pth").write_text(f"{package_folder}\n")
        installed = subprocess.run(
            [*pip, "freeze"], check=True, capture_output=True, text=True
        ).stdout.split()
        print(f"The {end} versions, installed in {time.monotonic() - start:.0f} s:", *installed, flush=True)
        return subprocess.call(
            [python, "-m", "pytest", "--quiet", *(f"{TESTS}/{test}" for test in tests)], cwd=ROOT
        )


def main(package_folder: Path) -> int:
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras, tools = settings["project"]["optional-dependencies"], settings["dependency-groups"]["test"]
    core, extra = settings["project"]["dependencies"] + extras["server"], extras["trl"]
    return check("oldest", [*map(oldest, core), *tools], CORE, package_folder) or check(
        "newest", [*core, *extra, *tools], CORE + OVER_TORCH, package_folder
    )


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else ROOT / "build/default/python").resolve()))
