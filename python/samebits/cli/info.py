import argparse
import json
from dataclasses import asdict, dataclass

from samebits import _native
from samebits.engine.llm import CPU_PROFILE, choose_gpu

SUMMARY = "Print the versions, the devices, and what is promised on each."

_HOPPER = 90
_WITHIN_A_PROFILE = ["run", "batch", "variant", "chunk", "ranks"]


@dataclass
class DeviceFacts:
    device: str
    gpu: str | None = None
    architecture: str | None = None
    sm_count: int | None = None
    why_unusable: str | None = None
    profile: str | None = None
    independent_of: list[str] | None = None
    tested: bool = False


def _promises(profile: str) -> list[str]:
    return [*_WITHIN_A_PROFILE, "processor"] if profile == CPU_PROFILE else _WITHIN_A_PROFILE


def _gpu_facts(gpu: int) -> DeviceFacts:
    capability = _native.gpu_capability(gpu)
    facts = DeviceFacts(f"cuda:{gpu}", _native.gpu_name(gpu), f"sm_{capability}", _native.gpu_sm_count(gpu))
    facts.why_unusable = _native.why_gpu_unusable(gpu) or None
    if facts.why_unusable is None:
        facts.profile = _native.arithmetic_profile(gpu)
        facts.independent_of = _promises(facts.profile)
        facts.tested = capability == _HOPPER
    return facts


def _describe(facts: DeviceFacts, instruction_set: str) -> list[str]:
    if facts.gpu is None:
        heading = f"cpu: the twins, with {instruction_set} code"
    else:
        heading = f"{facts.device}: {facts.gpu}, {facts.architecture}, {facts.sm_count} SMs"
    if facts.why_unusable is not None:
        return [heading, f"  unusable: {facts.why_unusable}"]
    lines = [
        heading,
        f"  arithmetic profile: {facts.profile}",
        "  A row has the same bits in any run, batch, kernel variant, chunking and number of ranks.",
    ]
    if facts.profile == CPU_PROFILE:
        lines.append("  They are the bits of any CPU and any Hopper GPU.")
    else:
        lines.append("  That holds within this profile only: a CPU does not reproduce its bits.")
    if not facts.tested:
        lines.append("  samebits has never been tested on this kind of GPU. Run `samebits contract` first.")
    return lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def main(arguments: argparse.Namespace) -> int:
    cpu = DeviceFacts("cpu", profile=CPU_PROFILE, independent_of=_promises(CPU_PROFILE), tested=True)
    gpus = [_gpu_facts(gpu) for gpu in range(_native.gpu_count())]
    why_no_gpu = None if gpus else _native.why_gpu_unusable(0)
    architectures, instruction_set = _native.compiled_architectures(), _native.twin_instruction_set()
    default_device = cpu.device if (chosen := choose_gpu("auto")) < 0 else gpus[chosen].device
    if arguments.json:
        result = {
            "version": _native.VERSION,
            "numerics_version": _native.NUMERICS_VERSION,
            "abi_version": _native.ABI_VERSION,
            "compiled_architectures": architectures,
            "cpu_instruction_set": instruction_set,
            "default_device": default_device,
            "why_no_gpu": why_no_gpu,
            "devices": [asdict(facts) for facts in (cpu, *gpus)],
        }
        print(json.dumps(result))
        return 0
    versions = f"numerics version {_native.NUMERICS_VERSION}, C ABI {_native.ABI_VERSION}"
    print(f"samebits {_native.VERSION}, {versions}")
    print(f"GPU kernels for: {', '.join(architectures) or 'none'}")
    print(f"--device auto takes: {default_device}")
    for facts in (cpu, *gpus):
        print("", *_describe(facts, instruction_set), sep="\n")
    if why_no_gpu:
        print(f"\nno GPU: {why_no_gpu}")
    return 0
