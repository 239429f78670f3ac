"""Fails on an include that points against the layers or the op families: check_layers.py [ROOT]"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Each layer may include itself, those that it stands on, and whatever they may.
STANDS_ON = {
    "src/core": [],
    "src/numerics": ["src/core"],
    "src/ptx": ["src/numerics"],
    "src/ops": ["src/ptx"],
    "src/capi": ["src/ops"],
    "src/checkpoint": ["src/ops"],
    "src/formats": ["src/checkpoint"],
    "src/runtime": ["src/formats"],
    "src/layers": ["src/runtime"],
    "src/models": ["src/layers"],
    "src/engine": ["src/models"],
    "contract": ["src/engine"],
    "bench": ["contract"],
    "python": ["src/engine", "src/capi"],
    "fuzz": ["src/models"],
    "tests": ["bench", "fuzz", "src/capi"],
    "examples": ["src/engine", "src/capi"],
}
# Each family of src/ops may include itself and those before it.
FAMILIES = ["rowwise", "select", "gemm", "attention", "moe", "deltanet", "hyper", "ngram"]
PUBLIC = "include/samebits"
# Any other public header is an op's.
PUBLIC_LAYERS = {
    **dict.fromkeys(
        ["device.hpp", "error.hpp", "hardware.hpp", "op.hpp", "tensor.hpp", "tuning.hpp"], "src/core"
    ),
    "samebits.h": "src/capi",
    "model.hpp": "src/models",
    "divergence.hpp": "src/engine",
    "engine.hpp": "src/engine",
}
# Users have no other headers, and a reference shares no code with what it checks.
SEE_ONLY_PUBLIC_HEADERS = [PUBLIC, "examples", "contract/reference"]
INCLUDE_PATH = [Path(folder) for folder in ("include", "src", "contract", "tests", ".")]
SUFFIXES = {".c", ".h", ".cpp", ".hpp", ".cu", ".cuh"}


def layer_of(file: Path) -> str | None:
    if file.is_relative_to(PUBLIC):
        return PUBLIC_LAYERS.get(file.name, "src/ops")
    return next((layer for layer in STANDS_ON if file.is_relative_to(layer)), None)


def may_use(layer: str, other: str | None) -> bool:
    return layer == other or any(may_use(base, other) for base in STANDS_ON[layer])


def family_of(file: Path) -> str | None:
    """The folder of src/ops that it is in, if any."""
    return file.parts[2] if file.parent.is_relative_to("src/ops") and len(file.parts) > 3 else None


def includes(root: Path, file: Path) -> Iterator[tuple[int, Path]]:
    """The project's own files that it includes, with their lines."""
    for number, line in enumerate((root / file).read_text().splitlines(), 1):
        if match := re.match(r'\s*#\s*include\s*["<](.+?)[">]', line):
            places = ((root / folder / match[1]).resolve() for folder in [file.parent, *INCLUDE_PATH])
            found = next((place for place in places if place.is_file()), None)
            if found and found.is_relative_to(root):
                yield number, found.relative_to(root)


def findings(root: Path, file: Path) -> Iterator[str]:
    layer = layer_of(file)
    if layer is None:
        yield f"{file}: is in no layer"
        return
    family = family_of(file)
    if family and family not in FAMILIES:
        yield f"{file}: is in no family"
        return
    later_families = FAMILIES[FAMILIES.index(family) + 1 :] if family else []
    enclosure = next((folder for folder in SEE_ONLY_PUBLIC_HEADERS if file.is_relative_to(folder)), None)
    for number, header in includes(root, file):
        if not may_use(layer, layer_of(header)):
            yield f"{file}:{number}: the layer {layer} may not include {header}"
        elif family_of(header) in later_families:
            yield f"{file}:{number}: the family {family} may not include {header}"
        elif enclosure and not (header.is_relative_to(PUBLIC) or header.is_relative_to(enclosure)):
            yield f"{file}:{number}: {enclosure} may include only public headers, not {header}"


def main(root: Path) -> int:
    folders = {Path(folder).parts[0] for folder in [PUBLIC, *STANDS_ON]}
    files = sorted(
        file for folder in folders for file in (root / folder).rglob("*") if file.suffix in SUFFIXES
    )
    found = [finding for file in files for finding in findings(root, file.relative_to(root))]
    print(*found, f"layers: {len(found)} findings in {len(files)} files", sep="\n")
    return int(bool(found) or not files)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else Path(__file__).parents[1]).resolve()))
