"""Writes the C++ side of abi.py. Run it as `python -m specloom.kernels.cpu.generate_abi`."""

import zlib
from collections.abc import Iterator
from pathlib import Path

from specloom.kernels.cpu import abi

HEADER = Path(__file__).with_name("native") / "runtime" / "abi.h"

_PREAMBLE = """\
// Generated from kernels/cpu/abi.py, which explains the fields. Do not edit: change that file, and run
//     python -m specloom.kernels.cpu.generate_abi
// clang-format off
#pragma once

#include "view.h"
"""


def header() -> str:
    return f"""{_PREAMBLE}
{_declarations()}
// Tells a library that was built from other declarations than these.
EXPORT i64 specloom_abi_checksum() {{ return {checksum()}; }}
"""


def checksum() -> int:
    return zlib.crc32(_declarations().encode())


def _declarations() -> str:
    return "\n".join(_lines()) + "\n"


def _lines() -> Iterator[str]:
    for name, (value, meaning) in abi.CONSTANTS.items():
        yield f"constexpr int {_constant(name)} = {value};  // {meaning}"
    for name, members in abi.ENUMS.items():
        yield f"\nenum class {name} : i64 {{ {', '.join(map(_constant, members))} }};"
        yield f"constexpr int k{name}Count = {len(members)};"
    for name, fields in abi.OPERANDS.items():
        yield from _struct(name, fields)
    for kind, fields in abi.OPERATIONS.items():
        yield from _struct(f"{kind.__name__}Fields", fields)
    yield "\n// An operation's kind is its index in this list. ops/ derives each from its fields."
    listed = ",\n".join(f"    struct {kind.__name__}" for kind in abi.OPERATIONS)
    yield f"template <class... Op>\nstruct OperationList {{}};\nusing Operations = OperationList<\n{listed}>;"


def _struct(name: str, fields: abi.Fields) -> Iterator[str]:
    yield f"\nstruct {name} {{"
    for field, c_type in fields.items():
        yield f"  {c_type} {field};"
    yield "};"


def _constant(name: str) -> str:
    """For example, gelu_tanh becomes kGeluTanh."""
    return "k" + "".join(word.capitalize() for word in name.split("_"))


if __name__ == "__main__":
    HEADER.write_text(header())
