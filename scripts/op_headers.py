"""Reads the declarations of ops from their C++ headers.

It knows only the plain style that they are written in. A field that it misread would not compile in
src/capi/, which holds each C struct to the names and types of its C++ struct.
"""

import re
from dataclasses import dataclass
from pathlib import Path

_COMMENT_ABOVE = r"(?P<above>(?:^ *//.*\n)*)"
_COMMENT_BESIDE = r" *(?://(?P<beside>.*))?$"
_STRUCT = re.compile(_COMMENT_ABOVE + r"^struct (?P<name>\w+) \{\n(?P<body>(?s:.*?))^\};", re.M)
_ENUM = re.compile(_COMMENT_ABOVE + r"^ *enum class (?P<name>\w+)[^{;]*\{(?P<body>[^}]*)\};", re.M)
_FIELD = re.compile(
    _COMMENT_ABOVE + r"^  (?P<type>[\w:<>]+)\s+(?P<name>\w+)(?: = (?P<default>[^;]+))?;" + _COMMENT_BESIDE,
    re.M,
)
_CONSTANT = r" constexpr \S+ (?P<name>k\w+) = (?P<value>[^;]+);" + _COMMENT_BESIDE


@dataclass
class Constant:
    name: str
    value: str
    remark: str


@dataclass
class Field:
    type: str
    name: str
    default: str
    above: list[str]
    beside: str


@dataclass
class Enum:
    name: str
    """With its struct, if it is inside one: Activation::Kind."""
    comment: list[str]
    remarks: dict[str, str]
    """By enumerator, in order."""


@dataclass
class Struct:
    name: str
    op: str
    """Its kName, or empty if it is only a part of an op."""
    comment: list[str]
    constants: list[Constant]
    enums: list[Enum]
    fields: list[Field]


@dataclass
class Header:
    name: str
    comment: list[str]
    includes: list[str]
    constants: list[Constant]
    enums: list[Enum]
    structs: list[Struct]


def _comment(text: str) -> list[str]:
    return re.findall(r"^ *// ?(.*)", text, re.M)


def _constants(text: str, start: str) -> list[Constant]:
    found = re.finditer(f"^{start}{_CONSTANT}", text, re.M)
    return [Constant(each["name"], each["value"], (each["beside"] or "").strip()) for each in found]


def _enum(found: re.Match[str], scope: str) -> Enum:
    remarks: dict[str, str] = {}
    for line in found["body"].splitlines():
        code, _, remark = line.partition("//")
        for name in filter(None, map(str.strip, code.split(","))):
            remarks[name] = remark.strip()
    return Enum(scope + found["name"], _comment(found["above"]), remarks)


def _struct(found: re.Match[str]) -> Struct:
    name, body = found["name"], found["body"]
    enums = [_enum(each, f"{name}::") for each in _ENUM.finditer(body)]
    scoped = {enum.name.removeprefix(f"{name}::"): enum.name for enum in enums}
    fields = [
        Field(
            scoped.get(each["type"], each["type"]),
            each["name"],
            each["default"] or "",
            _comment(each["above"]),
            (each["beside"] or "").strip(),
        )
        for each in _FIELD.finditer(body)
    ]
    constants = _constants(body, "  static")
    op = next((each.value.strip('"') for each in constants if each.name == "kName"), "")
    return Struct(name, op, _comment(found["above"]), constants, enums, fields)


def read_header(path: Path) -> Header:
    text = path.read_text()
    return Header(
        path.name,
        _comment(text.partition("#pragma once")[0]),
        re.findall(r'^#include "samebits/(.+)"', text, re.M),
        _constants(text, "inline"),
        [_enum(each, "") for each in _ENUM.finditer(_STRUCT.sub("", text))],
        [_struct(each) for each in _STRUCT.finditer(text)],
    )


def read_public_headers(folder: Path) -> list[Header]:
    """Each comes after those that it includes."""
    headers: dict[str, Header] = {}

    def add(name: str) -> None:
        if name not in headers:
            header = read_header(folder / name)
            for included in header.includes:
                add(included)
            headers[name] = header

    for path in sorted(folder.glob("*.hpp")):
        add(path.name)
    return list(headers.values())
