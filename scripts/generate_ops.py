"""Writes what follows from the ops' declarations: src/ops/all_ops.hpp, and their part of samebits.h.

An op is a struct with a kName. It is public if its header is in include/samebits/, and internal if that is
under src/ops/.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

from op_c_interface import CInterface, enumerators, numbers_in
from op_headers import Header, Struct, read_header, read_public_headers

C_HEADER = Path("include/samebits/samebits.h")
OP_LIST = Path("src/ops/all_ops.hpp")
C_START = "// clang-format off\n"
C_END = "// clang-format on\n"

OP_LIST_TEXT = """\
// The list of the ops. scripts/generate_ops.py writes it from their headers: do not edit it.
// clang-format off
#pragma once

#include <array>
#include <string_view>

{includes}

// X(the struct, its kName, its C kind), for each op of include/samebits/.
#define SAMEBITS_FOR_EACH_PUBLIC_OP(X){public}

// X(the struct, its kName), for each op that is declared in its own folder. Only the contract needs them all.
#define SAMEBITS_FOR_EACH_INTERNAL_OP(X){internal}

namespace samebits {{

// The values of each enumeration that a public op takes, in order, as C and Python spell them.
template <class Enum>
inline constexpr std::array<std::string_view, 0> kEnumerators{{}};
{enums}

}}  // namespace samebits
"""


def op_list(headers: list[Header], interface: CInterface, internal: list[Struct]) -> str:
    names = sorted(header.name for header in headers if any(struct.op for struct in header.structs))
    return OP_LIST_TEXT.format(
        includes="\n".join(f'#include "samebits/{name}"' for name in names),
        public="".join(f" \\\n  X({op.name}, {op.op}, {op.op.upper()})" for op in interface.ops),
        internal="".join(f" \\\n  X({op.name}, {op.op})" for op in internal),
        enums="\n".join(
            f"template <>\ninline constexpr std::array<std::string_view, {len(enum.remarks)}> "
            f'kEnumerators<{enum.name}>{{\n    "' + '", "'.join(enumerators(enum)) + '"};'
            for enum in interface.enums
        ),
    )


def c_header(old: str, interface: CInterface) -> str:
    new = f"{old[: old.index(C_START)]}{C_START}\n{interface.text()}\n\n{old[old.index(C_END) :]}"
    numbers = numbers_in(new)
    for name, number in numbers_in(old).items():
        if numbers.get(name, number) != number:
            raise ValueError(f"{name} must stay {number}: new enumerators go at the end")
    return new


def generated(root: Path) -> dict[Path, str]:
    headers = read_public_headers(root / C_HEADER.parent)
    old = (root / C_HEADER).read_text()
    own_headers = map(read_header, sorted((root / OP_LIST.parent).rglob("*.hpp")))
    internal = [struct for header in own_headers for struct in header.structs if struct.op]
    public = [struct for header in headers for struct in header.structs if struct.op]
    for name, count in Counter(op.op for op in public + internal).items():
        if count > 1:
            raise ValueError(f"{count} ops are named {name}")
    interface = CInterface(headers, numbers_in(old))
    return {C_HEADER: c_header(old, interface), OP_LIST: op_list(headers, interface, internal)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", type=Path, default=Path(__file__).parents[1])
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file is stale")
    arguments = parser.parse_args()
    try:
        files = generated(arguments.root)
    except ValueError as error:
        print(error, file=sys.stderr)
        return 2
    stale = {path: text for path, text in files.items() if (arguments.root / path).read_text() != text}
    for path, text in stale.items():
        if arguments.check:
            print(f"{path} is stale: run python scripts/generate_ops.py")
        else:
            (arguments.root / path).write_text(text)
            print(f"wrote {path}")
    return int(arguments.check and bool(stale))


if __name__ == "__main__":
    sys.exit(main())
