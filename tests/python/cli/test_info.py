"""`samebits info`."""

import pytest

import samebits
import samebits.cli
from support.running import command_json, skip_without_gpu

WITHIN_A_PROFILE = ["run", "batch", "variant", "chunk", "ranks"]


@pytest.fixture
def three_gpus(monkeypatch):
    """Stands in for the driver: a Turing, a Hopper and an Ampere card."""
    answers = {
        "gpu_name": ["T4", "H100", "RTX 3090"],
        "gpu_capability": [75, 90, 86],
        "gpu_sm_count": [40, 132, 82],
        "why_gpu_unusable": ["no kernels for sm_75", "", ""],
        "arithmetic_profile": [None, "hopper", "portable-sm_86"],
    }
    monkeypatch.setattr(samebits._native, "gpu_count", lambda: 3)
    for name, values in answers.items():
        monkeypatch.setattr(samebits._native, name, values.__getitem__)


def test_it_describes_this_build_and_machine():
    info = command_json("info")
    assert (info["version"], info["numerics_version"], info["abi_version"]) == (samebits.__version__, 2, 1)
    assert info["cpu_instruction_set"] in {"portable", "avx2", "avx512"}
    cpu, *gpus = info["devices"]
    assert (cpu["profile"], cpu["independent_of"]) == ("hopper", [*WITHIN_A_PROFILE, "processor"])
    assert bool(info["why_no_gpu"]) == (not gpus)
    assert ("sm_90a" in info["compiled_architectures"]) != ("no GPU kernels" in (info["why_no_gpu"] or ""))


@pytest.mark.usefixtures("three_gpus")
def test_each_gpu_gets_its_own_promise(capsys):
    info = command_json("info")
    assert info["default_device"] == "cpu"
    assert [(gpu["why_unusable"], gpu["independent_of"], gpu["tested"]) for gpu in info["devices"][1:]] == [
        ("no kernels for sm_75", None, False),
        (None, [*WITHIN_A_PROFILE, "processor"], True),
        (None, WITHIN_A_PROFILE, False),
    ]
    assert samebits.cli.main(["info"]) == 0
    *_, turing, hopper, ampere = capsys.readouterr().out.split("\n\n")
    assert turing == "cuda:0: T4, sm_75, 40 SMs\n  unusable: no kernels for sm_75"
    for warning in ("a CPU does not reproduce", "never been tested"):
        assert warning in ampere
        assert warning not in hopper


def test_forcing_the_portable_kernels_on_a_gpu_changes_its_promise():
    skip_without_gpu()
    samebits._native.force_portable_kernels(True)
    try:
        gpu = command_json("info")["devices"][1]
    finally:
        samebits._native.force_portable_kernels(False)
    assert (gpu["profile"], gpu["independent_of"]) == (f"portable-{gpu['architecture']}", WITHIN_A_PROFILE)
