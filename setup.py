"""Builds the native CPU kernels. Without a working C++ compiler the package installs without them."""

import os
import shutil
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError

NATIVE = Path("src/specloom/kernels/cpu/native")
COMMON = ["-std=c++17", "-O2", "-g0", "-fno-wrapv", "-ffp-contract=fast", "-fno-math-errno", "-pthread"]
COMMON += ["-fvisibility=hidden", "-fvisibility-inlines-hidden"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
VNNI = [*AVX512, "-mavx512vnni"]
BF16 = [*VNNI, "-mavx512bf16"]
TARGETS: dict[str, list[str]] = {"portable": []}
if sysconfig.get_platform().endswith(("x86_64", "universal2")) and os.uname().machine == "x86_64":
    TARGETS |= {"avx2": AVX2, "avx512": AVX512, "avx512_vnni": VNNI, "avx512_bf16": BF16}
    TARGETS["amx"] = [*BF16, "-mavx512vbmi"]  # the tile instructions are inline assembly
elif sysconfig.get_platform().endswith(("aarch64", "arm64", "universal2")):
    TARGETS["neon"] = ["-march=armv8.2-a+dotprod"]
    if sysconfig.get_platform().startswith("linux"):
        TARGETS["neon_i8mm"] = ["-march=armv8.2-a+dotprod+i8mm"]

if chosen := os.environ.get("SPECLOOM_BUILD_ISAS"):  # fewer build sooner; the portable one is always needed
    TARGETS = {isa: flags for isa, flags in TARGETS.items() if isa in ("portable", *chosen.split(","))}

# On Linux, torch loads GCC's OpenMP runtime, and the kernels can use the same thread pool.
# Any other runtime would start a second pool that competes with torch's, so this compiles only with GCC on Linux.
OPENMP_PROBE = """
#if defined(__clang__) || !defined(__linux__)
int use_plain_threads[-1];
#endif
#include <omp.h>
"""


class BuildKernels(build_ext):
    def build_extensions(self) -> None:
        self.parallel = self.parallel or os.cpu_count()
        if self._shares_openmp():
            for extension in self.extensions:
                extension.extra_compile_args.append("-fopenmp")
                extension.extra_link_args.append("-fopenmp")
        super().build_extensions()

    def _shares_openmp(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "openmp_probe.cpp")
            probe.write_text(OPENMP_PROBE)
            try:
                self.compiler.compile([str(probe)], output_dir=folder, extra_postargs=["-fopenmp"])
            except (CCompilerError, ExecError):
                return False
        return True

    def copy_file(self, infile: Any, outfile: Any, *args: Any, **kwargs: Any) -> tuple[Any, bool]:
        """Copies and then renames, so that a process which loads the library never sees half of it."""
        shutil.copy(infile, f"{outfile}.partial")
        os.replace(f"{outfile}.partial", outfile)
        return outfile, True


setup(
    cmdclass={"build_ext": BuildKernels},
    # These are plain libraries for ctypes: they need no Python headers and suit every version.
    ext_modules=[
        Extension(
            f"specloom.kernels.cpu._native_{isa}",
            sources=[str(NATIVE / "isa" / f"{isa}.cpp")],
            depends=sorted(str(path) for path in NATIVE.rglob("*.*")),
            extra_compile_args=COMMON + flags,
            extra_link_args=["-pthread"],
            language="c++",
            optional=True,
            py_limited_api=True,
        )
        for isa, flags in TARGETS.items()
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
