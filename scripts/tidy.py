"""Runs clang-tidy on a build's C++ and CUDA sources, in parallel: tidy.py BUILD [FILE ...]"""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def clang_flags(command: str, file: Path) -> list[str]:
    """Clang understands neither nvcc's options nor all of GCC's, so only paths and macros carry over."""
    compiler, *words = shlex.split(command.replace("-isystem ", "-isystem").replace("-isystem=", "-isystem"))
    flags = ["-std=c++20", *(word for word in words if word.startswith(("-D", "-I", "-isystem")))]
    if file.suffix != ".cu":
        # For omp.h, which comes with the compiler.
        headers = subprocess.check_output([compiler, "-print-file-name=include"], text=True).strip()
        return [*flags, f"-idirafter{headers}"]
    toolkit = Path(compiler).resolve().parents[1]
    # The device pass parses host code too.
    cuda = ["-xcuda", "--cuda-device-only", "--cuda-gpu-arch=sm_90a", f"--cuda-path={toolkit}"]
    return [*flags, *cuda, f"-isystem{toolkit}/include/cccl"]


def main(build: Path, wanted: list[Path]) -> int:
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in entries}
    ours = [file for file in commands if file.is_relative_to(ROOT) and not file.is_relative_to(build)]
    files = wanted or [file for file in ours if ".venv" not in file.relative_to(ROOT).parts]
    if unknown := [file for file in files if file not in commands]:
        sys.exit(f"{unknown[0]} is not compiled in {build}")

    def passes(file: Path) -> bool:
        line = ["clang-tidy", "--quiet", str(file), "--", *clang_flags(commands[file], file)]
        result = subprocess.run(line, capture_output=True, text=True)
        if result.returncode != 0:
            print(result.stdout + result.stderr, end="", flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(passes, files)).count(False)
    print(f"clang-tidy: {failures} of {len(files)} files have findings")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), [Path(name).resolve() for name in sys.argv[2:]]))
