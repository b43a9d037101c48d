"""What only the AMX kernels do: rounding quantised weights to bfloat16, and asking the system for the tiles."""

import ctypes
import mmap
import subprocess
import sys

import pytest
import torch
from hypothesis import given

from specloom.kernels import ops
from specloom.kernels.cpu import instruction_sets
from support.kernels import CPU, Setting, eager_backend, run, settings, sizes
from support.packed import ODD, SCHEMES, random_rows

pytestmark = pytest.mark.skipif("amx" not in instruction_sets(), reason="this machine has no AMX")


@pytest.mark.parametrize("scheme", [*SCHEMES.values(), *ODD], ids=[*SCHEMES, *map(str, ODD)])
@given(setting=settings, more_tokens=sizes(60), rows=sizes(70), more_columns=sizes(600))
def test_quantised_weights_are_rounded_to_nearest_and_summed_exactly(scheme, setting, more_tokens, rows, more_columns):
    tokens, columns = 16 + more_tokens, 16 + more_columns
    generator = torch.Generator().manual_seed(setting.seed)
    backend = eager_backend("amx")
    weight = backend.allocate_packed(1, rows, columns, scheme, torch.bfloat16, CPU)
    weight.write(0, 0, random_rows(scheme, rows, columns, generator))

    def times(x):
        made = run(backend, setting, lambda make: ops.Linear(x[:, None], weight, None, make.blank(len(x), 1, rows)))
        return made[0][~made[0].isnan()].view(len(x), rows)

    exact = weight.matrix().T
    rounded = times(torch.eye(columns))
    assert torch.equal(rounded, rounded.bfloat16().float())
    assert ((rounded - exact).abs() <= (exact.bfloat16() - exact).abs() + 1e-5 * exact.abs().amax(0)).all()
    x = torch.randn(tokens, columns, generator=generator)
    torch.testing.assert_close(times(x), x.bfloat16().float() @ rounded, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("palette", [1, 0], ids=["configured", "released"])
def test_a_matmul_leaves_the_tiles_as_another_library_set_them(palette):
    backend = eager_backend("amx")
    weight = backend.allocate(1, 32, 64, torch.bfloat16, CPU)
    code = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    code.write(bytes.fromhex("c4e2784907c3 c4e2794907c3"))  # ldtilecfg (%rdi); ret; sttilecfg (%rdi); ret
    start = ctypes.addressof(ctypes.c_char.from_buffer(code))
    load, store = (ctypes.CFUNCTYPE(None, ctypes.c_char_p)(start + offset) for offset in (0, 6))
    theirs = bytearray(64)
    if palette:
        theirs[0] = palette
        theirs[16] = 32  # the bytes in a row of the first tile
        theirs[48] = 8  # its rows
    found = ctypes.create_string_buffer(64)

    load(bytes(theirs))
    run(backend, Setting(threads=1), lambda make: ops.Linear(make.randn(8, 1, 64), weight, None, make.blank(8, 1, 32)))
    store(found)
    load(bytes(64))
    assert found.raw == theirs


def test_when_the_system_refuses_the_tiles_the_next_best_kernels_run():
    """Linux refuses them to a process whose signal stack has no room for them."""
    script = """
import ctypes
stack = ctypes.create_string_buffer(4096)
assert ctypes.CDLL(None).sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack)), None) == 0
from specloom.kernels.cpu import instruction_sets
print(instruction_sets()[0])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "avx512_vnni"
