"""Python and the native kernels agree on the order and type of every field."""

import ctypes
import dataclasses
import os
import struct

import pytest

from specloom.kernels import ops
from specloom.kernels.cpu import abi, generate_abi, instruction_sets, library, records
from specloom.kernels.cpu.records import PAGE_SCALES
from support.kernels import native


def test_the_header_is_up_to_date():
    assert generate_abi.HEADER.read_text() == generate_abi.header(), "run python -m specloom.kernels.cpu.generate_abi"


@native
@pytest.mark.skipif("SPECLOOM_TEST_RUNNER" in os.environ, reason="the kernels under test are not these libraries")
def test_the_libraries_were_built_from_this_header():
    for isa in instruction_sets():
        built_from = ctypes.CDLL(str(library._path(isa))).specloom_abi_checksum
        built_from.restype = ctypes.c_int64
        assert built_from() == generate_abi.checksum(), "run python setup.py build_ext --inplace"


@pytest.mark.parametrize("kind", abi.OPERATIONS)
def test_every_field_of_an_operation_reaches_the_kernel(kind):
    within_pages = {PAGE_SCALES.get(name) for name, c_type in abi.OPERATIONS[kind].items() if c_type == "KvPages"}
    declared = {field.name for field in dataclasses.fields(kind)}
    assert abi.OPERATIONS[kind].keys() - {"more_up"} == declared - within_pages


def swapped(table, first, second):
    """A copy in which two entries have changed places."""
    other = {first: second, second: first}
    return {other.get(key, key): table[other.get(key, key)] for key in table}


@pytest.mark.parametrize(
    ("table", "key", "first", "second"),
    [(abi.OPERATIONS, ops.Add, "x_scale", "y_scale"), (abi.OPERANDS, "Batch", "source_slots", "target_slots")],
)
def test_swapping_two_fields_of_one_type_is_noticed(monkeypatch, table, key, first, second):
    checksum = generate_abi.checksum()
    monkeypatch.setitem(table, key, swapped(table[key], first, second))
    assert generate_abi.header() != generate_abi.HEADER.read_text()
    assert generate_abi.checksum() != checksum


def test_swapping_two_kinds_is_noticed(monkeypatch):
    """These two have fields of the same size, which is all that a launch checks."""
    monkeypatch.setattr(abi, "OPERATIONS", swapped(abi.OPERATIONS, ops.Gather, ops.Reorder))
    listed = generate_abi.header().partition("using Operations")[2]
    assert listed.index("Reorder") < listed.index("Gather")
    assert generate_abi.header() != generate_abi.HEADER.read_text()


def test_python_packs_in_the_order_of_the_table(monkeypatch):
    fields = {"function": "Function", "slope": "double", "limit": "double", "offset": "double"}
    values = {"function": 1, "slope": 2.0, "limit": 3.0, "offset": 4.0}
    monkeypatch.setitem(abi.OPERANDS, "Activation", fields)
    assert struct.unpack("q3d", records._Operand("Activation").pack(**values)) == (1, 2.0, 3.0, 4.0)
    monkeypatch.setitem(abi.OPERANDS, "Activation", swapped(fields, "slope", "offset"))
    assert struct.unpack("q3d", records._Operand("Activation").pack(**values)) == (1, 4.0, 3.0, 2.0)
