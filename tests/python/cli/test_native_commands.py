"""`samebits contract` and `samebits bench`, which run native programs."""

import json
import subprocess
from pathlib import Path

import pytest

from support.running import COMMAND


def samebits_command(*arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)


def test_a_filtered_contract_counts_and_says_what_it_left_out():
    result = samebits_command("contract", "--device", "cpu", "rope/", "--json")
    report = json.loads(result.stdout)
    listed = samebits_command("contract", "rope/", "--list").stdout.splitlines()
    assert (result.returncode, report["passed"], report["filtered"]) == (0, True, True)
    assert list(report["ops"]) == ["rope"]
    assert report["shapes"] == len(listed) > 1
    assert (report["controls_missed"], report["controls_skipped"]) == (0, 1)
    assert any("need a GPU" in line for line in report["skipped"])
    summary = samebits_command("contract", "--device", "cpu", "rope/").stdout.splitlines()[-1]
    assert summary.startswith("PASSED on cpu, filtered by 'rope/'")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["no such\nop"], "no case matches 'no such op'"),
        (["--small", "far"], "no small case matches"),
        (["--device", "cuda:x"], "--device must be"),
        (["--device", "cuda:99"], "GPU"),
        (["--unknown"], "--unknown"),
    ],
)
def test_the_contract_refuses_in_one_line(arguments, cause):
    result = samebits_command(
        "contract", "--device=cpu" if "--device" not in arguments else "rope", *arguments
    )
    assert (result.returncode, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    assert cause in line


def test_hashes_are_recorded_only_from_a_gpu(tmp_path):
    result = samebits_command("contract", "--device", "cpu", "--record-hashes", tmp_path / "hashes.json")
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "needs a GPU" in result.stderr


def test_recording_resources_keeps_other_toolchains(tmp_path):
    result = samebits_command("contract", "--record-resources", tmp_path / "resources.json")
    if "needs a build with CUDA" in result.stderr:
        pytest.skip("this build has no kernels")
    committed = json.loads((Path(__file__).parents[3] / "contract/records/resources.json").read_text())
    assert committed
    assert committed.keys() <= json.loads((tmp_path / "resources.json").read_text()).keys()


def test_bench_refuses_more_ranks_than_gpus_in_one_line():
    result = samebits_command("bench", "--ranks", 17, "glm_5_8")
    assert (result.returncode, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    assert "GPU" in line or "CUDA" in line


def test_bench_gets_its_own_arguments():
    assert "--sweep" in samebits_command("bench", "--help").stdout
    assert "contract" in samebits_command("--help").stdout
