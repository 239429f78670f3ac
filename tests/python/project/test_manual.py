"""The manual's links lead somewhere, and its examples run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import samebits
from support.checkpoints import REAL_MODEL
from support.conversations import ChatCheckpoint
from support.manual import PAGES, ROOT, Page, pages_with
from support.moe_checkpoints import qwen3_moe
from support.running import command_json

BUILD = Path(samebits._native.__file__).parents[2]
FRAMES = ROOT / "tests/manual"
# test_torch_usage.py, test_transformers_loading.py and test_sdk.py run their Python.
RUN_ELSEWHERE = ["pytorch", "transformers", "serve"]
QUOTED_FROM = {"adding-a-model": "src/models/mistral.cpp"}
# The starts of the shell commands that do not run here.
NOT_RUN = {
    "they need a GPU": (
        "samebits bench",
        "export SAMEBITS_TUNING_TABLE",
        "compute-sanitizer",
        "python bench/",
        "build/portable/",
    ),
    "it runs until it is stopped": ("samebits serve",),
    "it needs a server and a published task": ("lm_eval ",),
    "they record an H100's results": (".venv/bin/python tests/python/h100_",),
    "they build or install, as .ci/run does": (
        "cmake ",
        "pip install",
        "scripts/setup",
        "scripts/test",
        "build/examples/",
    ),
    "they need a build with a sanitizer": ("scripts/fuzz", "scripts/check-threads"),
    "test_grpo.py runs it, smaller": ("python examples/grpo.py",),
    "it needs matplotlib": ("python examples/plot_grpo.py",),
    "it runs a published model in fp32": ("python tests/python/compare_with_transformers.py",),
}
SHELL_PRELUDE = f"""
set -e
samebits() {{
  if [[ $1 == contract ]]; then set -- "$@" --small; fi
  "{sys.executable}" -m samebits "$@"
}}
scripts/samebits() {{ samebits "$@"; }}
torchrun() {{ "{sys.executable}" -m torch.distributed.run "$@"; }}
"""


def stand_in():
    return ChatCheckpoint(vocabulary=6400, eos_token="<|im_end|>")  # The examples have ids up to 6,376.


@pytest.fixture
def checkout(saved, tmp_path, monkeypatch):
    """The current folder, in which tiny models have the names of published ones. A folder wins over an id."""
    links = {name: ROOT / name for name in ("LICENSE", "examples", "tests")}
    links |= {
        "MODEL": saved(stand_in),
        REAL_MODEL: saved(stand_in),
        "Qwen/Qwen3-30B-A3B-FP8": saved(qwen3_moe),
    }
    for name, target in links.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(target)
    (tmp_path / "prompts.txt").write_text("Why?\nName a prime.\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return tmp_path


@pytest.mark.parametrize("page", PAGES, ids=repr)
def test_links_lead_somewhere(page):
    assert page.broken_links() == []


def test_a_broken_link_is_found(tmp_path):
    (tmp_path / "a.md").write_text(
        "# A `b_c`, d\n\n[1](#a-b_c-d) [2](a.md#e) ![3](f.svg) `[4](g.md)`\n\n    # e\n"
    )
    assert Page(tmp_path / "a.md").broken_links() == ["a.md#e", "f.svg"]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = [
        page.relative_to(ROOT) for folder in ("docs", "docs/guides") for page in (ROOT / folder).glob("*.md")
    ]
    assert [page for page in pages if f"({page})" not in readme] == []


def run_python(page, **given):
    names = {"samebits": samebits} | given
    for block in page.blocks("python"):
        exec(block, names)
    return names


@pytest.mark.parametrize(
    "page", [page for page in pages_with("python") if page.name not in [*RUN_ELSEWHERE, "ranks"]], ids=repr
)
def test_python(page, checkout):
    run_python(page, llm=samebits.LLM("MODEL"))


def test_python_for_ranks(checkout, monkeypatch):
    import torch
    import torch.distributed as dist

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name, value in {
        "RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
    }.items():
        monkeypatch.setenv(name, value)
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(*shape, generator=generator).bfloat16()

    x, gate, up, down = normal(2, 64), normal(128, 32, 64), normal(128, 32, 64), normal(128, 64, 32)
    weights, ids = samebits.route(normal(2, 128), 2)
    given = {"x": x, "gate": gate, "up": up, "down": down, "weights": weights, "ids": ids}
    given |= {"weight": normal(256, 64), "k_weight": normal(8 * 128, 64), "own_heads": normal(2, 32, 128)}
    try:
        y = run_python(Page(ROOT / "docs/ranks.md"), **given)["y"]
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    assert torch.equal(y, samebits.moe(x, samebits.Experts(gate, up, down), ids, weights, torch.float32))


def shell_commands(page):
    """Those that can run here."""
    not_run = tuple(start for starts in NOT_RUN.values() for start in starts)
    lines = [line for block in page.blocks("sh") for line in block.splitlines()]
    return [line for line in lines if line and not line.startswith(not_run)]


def run_shell(commands):
    line = ["bash", "-c", SHELL_PRELUDE + "\n".join(commands)]
    return subprocess.run(line, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.parametrize("page", [page for page in PAGES if shell_commands(page)], ids=repr)
def test_shell(page, checkout):
    commands = shell_commands(page)
    for command in commands:
        assert command.startswith(("samebits ", "scripts/samebits ", "torchrun ")), "list it in NOT_RUN"
    result = run_shell(commands)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", pages_with("sh"), ids=repr)
def test_commands_name_scripts_that_exist(page):
    named = re.findall(r"\bscripts/[\w.-]+|\b[\w/]+\.py\b", "".join(page.blocks("sh")))
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_transcript_of_a_planted_fault(checkout):
    [transcript] = [each for each in Page(ROOT / "docs/checking-models.md").blocks("") if "--plant" in each]
    command, *shown = transcript.removeprefix("$ ").splitlines()
    result = run_shell([command])
    assert result.returncode == 1
    assert set(shown) - {"..."} <= set(result.stdout.splitlines())


def test_the_file_of_prompts(checkout):
    [prompts] = [each for each in Page(ROOT / "docs/text.md").blocks("json") if '"prompt"' in each]
    (checkout / "prompts.jsonl").write_text(prompts)
    results = command_json("run", "MODEL", "--prompts", "prompts.jsonl")["results"]
    assert len({each["line"] for each in results}) == prompts.count("\n")


def test_the_conversation(checkout):
    [line] = [each for each in Page(ROOT / "docs/text.md").blocks("json") if '"tool_calls"' in each]
    (checkout / "prompts.jsonl").write_text(line)
    [result] = command_json("run", "MODEL", "--prompts", "prompts.jsonl", "--max-tokens", 1)["results"]
    assert '{"city": "Oslo"}' in samebits.LLM("MODEL").decode(result["prompt_tokens"])


def fragments():
    return {
        f"{page.name}.{number}.inc": block
        for page in PAGES
        if page.name not in QUOTED_FROM
        for number, block in enumerate(page.blocks("c", "cpp"), 1)
    }


def compile_frame(name, compiler, language, *options):
    for fragment, block in fragments().items():
        Path(fragment).write_text(block)
    flags = ["-I.", f"-I{ROOT}/include", "-Wall", "-Werror"]
    subprocess.run([compiler, *flags, "-x", language, FRAMES / name, *options], check=True)


def test_every_fragment_of_c_has_a_frame():
    frames = "".join(frame.read_text() for frame in FRAMES.iterdir())
    assert sorted(re.findall(r'#include "(.+\.inc)"', frames)) == sorted(fragments())


@pytest.mark.parametrize(
    "frame",
    [("fragments.c.in", "cc", "c", "-std=c99"), ("fragments.cpp.in", "c++", "c++", "-std=c++20")],
    ids=["c", "cpp"],
)
def test_c(frame, checkout):
    if not (library := next(BUILD.glob("**/libsamebits.so"), None)):
        pytest.skip("needs libsamebits.so in the build that has the package")
    compile_frame(
        *frame, f"-L{library.parent}", f"-Wl,-rpath,{library.parent}", "-lsamebits", "-o", "program"
    )
    subprocess.run(["./program"], check=True)


def test_the_registration_of_an_op_compiles(checkout):
    compile_frame(
        "registration.cpp.in",
        "c++",
        "c++",
        "-std=c++20",
        "-fsyntax-only",
        "-DSAMEBITS_HAS_CUDA=0",
        f"-I{ROOT}/src",
        f"-I{ROOT}/contract",
    )


@pytest.mark.parametrize(("page", "source"), QUOTED_FROM.items())
def test_quotations_are_in_the_source(page, source):
    lines = "".join(Page(ROOT / f"docs/{page}.md").blocks("cpp")).splitlines()
    assert lines
    assert [line for line in lines if line not in (ROOT / source).read_text()] == []
