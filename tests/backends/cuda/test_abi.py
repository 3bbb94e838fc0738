"""abi.h agrees with NVIDIA's headers."""

import os
import re

import pytest
from cuda import pathfinder

from simulated_cuda import ROOT, run_tool

ABI = (ROOT / "csrc/backends/cuda/abi.h").read_text()

# Since CUDA 12.8 the header renames this one. Drivers keep the old symbol, which older ones need.
SUPERSEDED = {"cuEventElapsedTime"}

# cuBLAS's header wants the compiler's crt/host_defines.h, which is in none of the library wheels.
# In host code its marks mean nothing.
HOST_DEFINES = """
#define __host__
#define __device__
#define __device_builtin__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)
"""

PROLOGUE = """
#include <cuda.h>
#include <cublas_v2.h>
#include <nvrtc.h>
#include "abi.h"
#define TEXT(name) #name
#define EXPANDED(name) TEXT(name)
#define CHECK_PROTOTYPE(result, symbol, parameters) \\
    _Static_assert(__builtin_types_compatible_p(__typeof__(symbol), result parameters), #symbol);
BS_DRIVER_FUNCTIONS(CHECK_PROTOTYPE)
BS_CUBLAS_FUNCTIONS(CHECK_PROTOTYPE)
BS_NVRTC_FUNCTIONS(CHECK_PROTOTYPE)
"""


def symbols(abi):
    return re.findall(r"^ +X\([^,]+, (\w+),", abi, re.MULTILINE)


def check_against_vendor(abi, folder):
    lines = [PROLOGUE]
    for name in re.findall(r"^ +BS_(\w+) = ", abi, re.MULTILINE):
        lines.append(f'_Static_assert((long)BS_{name} == (long){name}, "{name}");')
    # What a program compiled with the real header would call is what we ask dlsym for.
    for symbol in set(symbols(abi)) - SUPERSEDED:
        called = f"EXPANDED({symbol.removesuffix('_v2')})"
        lines.append(f'_Static_assert(!__builtin_strcmp({called}, "{symbol}"), "{symbol}");')

    (folder / "abi.h").write_text(abi)
    (folder / "check.c").write_text("\n".join(lines))
    (folder / "crt").mkdir()
    (folder / "crt/host_defines.h").write_text(HOST_DEFINES)
    includes = []
    for library in ("cudart", "cublas", "nvrtc"):
        headers = pathfinder.find_nvidia_header_directory(library)
        assert headers, f"{library}'s headers are missing: install the test extra, or set CUDA_HOME"
        includes += ["-isystem", headers]
    compiler = [os.environ.get("CC", "cc"), "-std=c11", "-fsyntax-only"]
    run_tool(*compiler, *includes, "-idirafter", folder, folder / "check.c")


def test_prototypes_constants_and_symbols_are_the_vendors(tmp_path):
    check_against_vendor(ABI, tmp_path)


@pytest.mark.parametrize(
    ("right", "wrong", "blamed"),
    [
        ("(bs_cu_pointer *, size_t)", "(bs_cu_pointer *, unsigned)", "cuMemAlloc_v2"),
        ("cuMemFree_v2,", "cuMemFree,", "cuMemFree"),
        ("BS_CUBLAS_OP_T = 1", "BS_CUBLAS_OP_T = 2", "CUBLAS_OP_T"),
    ],
)
def test_a_mistake_would_be_noticed(tmp_path, right, wrong, blamed):
    assert right in ABI
    with pytest.raises(RuntimeError, match=f'error: static.assert.*"?{blamed}'):
        check_against_vendor(ABI.replace(right, wrong), tmp_path)
