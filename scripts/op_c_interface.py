"""The ops' part of samebits.h: their C++ declarations and comments, said in C."""

import re
import textwrap
from collections.abc import Iterator

from op_headers import Constant, Enum, Field, Header, Struct

WIDTH = 110
FIRST_KIND = 100
# The types that are not declared beside an op.
C_TYPES = {
    "TensorView": "samebits_tensor",
    "DType": "samebits_dtype",
    "Exl3ExpertViews": "const samebits_exl3_experts*",
    "bool": "samebits_bool",
    "int": "int32_t",
    "std::int32_t": "int32_t",
    "std::int64_t": "int64_t",
    "float": "float",
    "double": "double",
}
# Released names that do not follow the C++ ones.
PREFIXES = {"Exl3Codebook": "codebook", "Activation::Kind": "activation", "NormGate": "gate"}
SPELLINGS = {"three_inst": "3inst"}
# Comments name a few things that C has under another name, or lacks.
REWORDINGS = {
    "plan()": "samebits_plan_op()",
    "make_rope_table()": "samebits_make_rope_table()",
    "exl3_input_exponent(suh)": "samebits_exl3_input_exponent() of suh",
    "MoeCaptures::fc2": "a layer's captures.fc2",
    "conv_history_shape()": "[slots, 3 * dilation + max_drafts, channels]",
    "delta_matrices_shape()": "[slots, Hv, 128, 128]",
    "delta_history_shape()": (
        "[slots, 18 + max_drafts, (2 Hk + Hv) * 128 + 2 Hv rounded up to a multiple of 8]"
    ),
}


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|::", "_", name).lower()


def enumerators(enum: Enum) -> list[str]:
    """As C and Python spell them."""
    return [SPELLINGS.get(name, name) for name in enum.remarks]


def numbers_in(c_header: str) -> dict[str, int]:
    return {name: int(number) for name, number in re.findall(r"^  (SAMEBITS_\w+) = (\d+)", c_header, re.M)}


def _split_type(name: str) -> tuple[str, str]:
    """Such as ("optional", "TensorView") or ("", "int")."""
    found = re.fullmatch(r"std::(optional|vector)<(.+)>", name)
    return (found[1], found[2]) if found else ("", name)


def _number(text: str) -> str:
    return re.sub(r"^(std::\w+\{1\}|1) << ", "2^", text).removesuffix("F")


def _sentences(*parts: str) -> str:
    *firsts, last = [part for part in parts if part] or [""]
    return " ".join([*(part if part[-1] in ".:" else f"{part}." for part in firsts), last])


def _comment(lines: list[str], indent: str = "") -> list[str]:
    """Wraps anew the paragraphs that have grown too wide. Indented lines are formulas, and stay."""
    start = f"{indent}// "
    result = []
    for paragraph in re.findall(r"- .*(?:\n  \S.*)*|\S.*(?:\n(?!- )\S.*)*|^.*$", "\n".join(lines), re.M):
        parts = paragraph.split("\n")
        if len(start) + max(map(len, parts)) > WIDTH:
            hanging = "  " if paragraph.startswith(("- ", " ")) else ""
            text = " ".join([parts[0], *map(str.strip, parts[1:])])
            parts = textwrap.wrap(text, WIDTH - len(start), subsequent_indent=hanging, break_on_hyphens=False)
        result += [(start + part).rstrip() for part in parts]
    return result if lines else []


def _members(members: list[tuple[list[str], str, str]]) -> Iterator[str]:
    """Each is a comment above, code, and a comment that goes beside it if there is room."""
    column = max((len(code) for _, code, beside in members if beside), default=0)
    for above, code, beside in members:
        lines = (f"  {code:{width}}  // {beside}" for width in (column, 1) if beside)
        fitting = next((line for line in lines if len(line) <= WIDTH), None)
        yield from _comment([*above, beside] if beside and not fitting else above, "  ")
        yield fitting or f"  {code}"


class CInterface:
    """The public ops, and the structs and enumerations that their fields reach."""

    def __init__(self, headers: list[Header], old_numbers: dict[str, int]) -> None:
        structs = [struct for header in headers for struct in header.structs]
        self._headers = headers
        self._structs = {struct.name: struct for struct in structs}
        self._enums = {enum.name: enum for each in headers for enum in each.enums}
        self._enums |= {enum.name: enum for each in structs for enum in each.enums}
        self._lists: set[str] = set()
        self._used: set[str] = set()

        # An op keeps its kind, and a new one takes the next.
        ops = {f"SAMEBITS_KIND_{struct.op.upper()}": struct for struct in structs if struct.op}
        self._kinds = {name: number for name, number in old_numbers.items() if name in ops}
        for name in ops:
            self._kinds.setdefault(name, max([FIRST_KIND - 1, *self._kinds.values()]) + 1)
        self.ops = [ops[name] for name in self._kinds]
        for op in self.ops:
            self._use(op)
        self.enums = [enum for name, enum in self._enums.items() if name in self._used]

    def text(self) -> str:
        self._lists.clear()
        kinds = [f"  {name} = {number}," for name, number in self._kinds.items()]
        blocks = [["// SAMEBITS_KIND_X is the kind of samebits_x_args.", "enum {", *kinds, "};"]]
        for header in self._headers:
            blocks += self._section(header)
        return "\n\n".join("\n".join(block) for block in blocks)

    def _use(self, struct: Struct) -> None:
        self._used.add(struct.name)
        for field in struct.fields:
            _, name = _split_type(field.type)
            if name in C_TYPES:
                continue
            if name in self._structs:
                self._use(self._structs[name])
            elif name in self._enums:
                if not all(map(str.isidentifier, self._enums[name].remarks)):
                    raise ValueError(f"{name} must count from zero, without numbers of its own")
                self._used.add(name)
            else:
                raise ValueError(f"{struct.name}::{field.name}: C has no type for {field.type}")

    def _section(self, header: Header) -> Iterator[list[str]]:
        structs = [struct for struct in header.structs if struct.name in self._used]
        enums = header.enums + [enum for struct in header.structs for enum in struct.enums]
        enums = [enum for enum in enums if enum.name in self._used]
        if structs or enums:
            title = f"// ---- {header.name} ".ljust(WIDTH, "-")
            yield [title, *self._description(header.comment, header.constants, header.constants)]
        yield from map(self._enum, enums)
        for struct in structs:
            yield from self._new_lists(struct)
            yield self._struct(struct, header.constants + struct.constants)

    def _reworded(self, text: str, constants: list[Constant]) -> str:
        for phrase, in_c in REWORDINGS.items():
            text = re.sub(rf"\b{re.escape(phrase)}", in_c, text)
        words = {op.name: op.op for op in self.ops} | {each.name: _number(each.value) for each in constants}
        return re.sub(r"\w+", lambda word: words.get(word[0], word[0]), text)

    def _description(self, comment: list[str], own: list[Constant], known: list[Constant]) -> list[str]:
        lines = _comment([self._reworded(line, known) for line in comment])
        for limit in own:
            if limit.name.startswith("kMax"):
                what = snake_case(limit.name.removeprefix("kMax")).replace("_", " ")
                remark = f" ({limit.remark.removesuffix('.')})" if limit.remark else ""
                lines += _comment([f"Limit on {what}: {_number(limit.value)}{remark}."])
        return lines

    def _enum(self, enum: Enum) -> list[str]:
        prefix = PREFIXES.get(enum.name, snake_case(enum.name))
        members: list[tuple[list[str], str, str]] = [
            ([], f"SAMEBITS_{prefix}_{name} = {number},".upper(), remark)
            for number, (name, remark) in enumerate(
                zip(enumerators(enum), enum.remarks.values(), strict=True)
            )
        ]
        typedef = f"typedef uint32_t {self._c_type(enum.name)};"
        return [*_comment(enum.comment), typedef, "enum {", *_members(members), "};"]

    def _c_type(self, cpp_type: str) -> str:
        wrapper, name = _split_type(cpp_type)
        op = self._structs[name].op if name in self._structs else ""
        plain = C_TYPES.get(name, f"samebits_{op}_args" if op else f"samebits_{snake_case(name)}")
        if wrapper == "vector":
            return "samebits_" + re.sub(r"^samebits_|_args$|_t$", "", plain) + "_list"
        if wrapper == "optional" and name not in ("TensorView", "float"):
            return f"const {plain}*"
        return plain

    def _new_lists(self, struct: Struct) -> Iterator[list[str]]:
        for field in struct.fields:
            wrapper, item = _split_type(field.type)
            if wrapper == "vector" and (name := self._c_type(field.type)) not in self._lists:
                self._lists.add(name)
                item_type = self._c_type(item)
                remark = (
                    "An array, each of whose items is initialised." if "_args" in item_type else "On the CPU."
                )
                items = f"  const {item_type}* items;  // {remark}"
                yield [f"typedef struct {name} {{", items, "  size_t count;", f"}} {name};"]

    def _default(self, field: Field) -> str:
        """Empty if it is zero."""
        scope, _, value = field.default.rpartition("::")
        if field.type in self._enums and value == next(iter(self._enums[field.type].remarks)):
            return ""
        value = value if scope else {"false": "0", "true": "1"}.get(value, _number(value))
        return "" if value in ("", "0") else f"Default: {value}."

    def _field(self, field: Field, constants: list[Constant]) -> tuple[list[str], str, str]:
        beside = _sentences(self._reworded(field.beside, constants), self._default(field))
        if field.type.startswith("std::optional"):
            optional = "Optional (0 if absent)" if field.type == "std::optional<float>" else "Optional"
            beside = f"{optional}: {beside}" if beside else f"{optional}."
        above = [self._reworded(line, constants) for line in field.above]
        return above, f"{self._c_type(field.type)} {field.name};", beside

    def _struct(self, struct: Struct, constants: list[Constant]) -> list[str]:
        name = self._c_type(struct.name)
        lines = [
            *self._description(struct.comment, struct.constants, constants),
            f"typedef struct {name} {{",
            *(["  samebits_header header;"] if struct.op else []),
            *_members([self._field(field, constants) for field in struct.fields]),
            f"}} {name};",
        ]
        if struct.op:
            lines.append(f"samebits_status samebits_{struct.op}(")
            lines.append(f"    const {name}* op, const samebits_launch* launch, samebits_plan* ran);")
        return lines
