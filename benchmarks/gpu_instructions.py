"""Counts the instructions for each weight in the GPU's matmul of one row. It compiles them, and needs no GPU.

A GPU cannot read weights faster than it can issue the instructions that decode them. The last column is that
limit on an H100 SXM, as a share of its memory bandwidth. It is arithmetic, and not a measurement of speed.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import triton

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.gpu import unchecked_backend
from support.gpu_compile import linear, packed, variants
from support.packed import SCHEMES

PROCESSORS = 132
ISSUE_RATE = PROCESSORS * 128 * 1.755e9  # threads' instructions a second
BANDWIDTH = 3.35e12
WIDTH = 4096


def loop_length(cubin: bytes) -> int:
    """The instructions from the target of the longest backward branch to that branch."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)
    branches = re.findall(r"/\*([0-9a-f]{4,})\*/[^;]*BRA[^;]*0x([0-9a-f]+)", listing)
    return max(int(place, 16) - int(target, 16) for place, target in branches) // 16 + 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = ["q4_k", "awq", "nvfp4", "q6_k", "q8_0", "fp8_blocks"]
    parser.add_argument("--formats", nargs="+", choices=SCHEMES, default=usual)
    print("| Format | Instructions a weight | They allow this much of the bandwidth |\n| --- | --- | --- |")
    for name in parser.parse_args().formats:
        call = unchecked_backend(PROCESSORS).lower([linear(packed(name, 1, WIDTH, WIDTH), 1)]).calls[0]
        ((_, _, kernel),) = variants([call], 90)
        weights = call.constants["COLUMNS"] * call.constants["FORM"].step
        each = loop_length(kernel.asm["cubin"]) * 32 * call.constants["num_warps"] / weights
        rate = ISSUE_RATE / each * SCHEMES[name].row_bytes(WIDTH) / WIDTH
        print(f"| {name} | {each:.1f} | {rate / BANDWIDTH:.0%} |")


if __name__ == "__main__":
    main()
