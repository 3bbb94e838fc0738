"""Our DLPack declarations agree with the real header, which PyTorch ships."""

import importlib.util
import os
import subprocess
from pathlib import Path

import pytest

FIELDS = {
    ("bs_dl_tensor", "DLTensor"): {
        "data": "data",
        "device_type": "device.device_type",
        "device_id": "device.device_id",
        "rank": "ndim",
        "code": "dtype.code",
        "bits": "dtype.bits",
        "lanes": "dtype.lanes",
        "shape": "shape",
        "strides": "strides",
        "byte_offset": "byte_offset",
    },
    ("bs_dl_legacy", "DLManagedTensor"): {
        "tensor": "dl_tensor",
        "context": "manager_ctx",
        "deleter": "deleter",
    },
    ("bs_dl_versioned", "struct DLManagedTensorVersioned"): {
        "major": "version.major",
        "minor": "version.minor",
        "context": "manager_ctx",
        "deleter": "deleter",
        "flags": "flags",
        "tensor": "dl_tensor",
    },
}
CONSTANTS = {
    "MAJOR": "DLPACK_MAJOR_VERSION",
    "IS_COPIED": "DLPACK_FLAG_BITMASK_IS_COPIED",
    "CPU": "kDLCPU",
    "CUDA": "kDLCUDA",
    "CUDA_HOST": "kDLCUDAHost",
    "CUDA_MANAGED": "kDLCUDAManaged",
    "INT": "kDLInt",
    "UINT": "kDLUInt",
    "FLOAT": "kDLFloat",
    "BFLOAT": "kDLBfloat",
    "BOOL": "kDLBool",
    "FLOAT8_E4M3FN": "kDLFloat8_e4m3fn",
    "FLOAT8_E5M2": "kDLFloat8_e5m2",
}


@pytest.mark.unsanitized
def test_layouts_and_constants(request):
    pairs = [(f"(int)BS_DL_{ours}", f"(int){theirs}") for ours, theirs in CONSTANTS.items()]
    for types, fields in FIELDS.items():
        pairs.append([f"sizeof({name})" for name in types])
        for names in fields.items():
            members = list(zip(types, names, strict=True))
            pairs.append([f"offsetof({type_}, {name})" for type_, name in members])
            pairs.append([f"sizeof((({type_} *)0)->{name})" for type_, name in members])
    header = Path(importlib.util.find_spec("torch").origin).parent / "include/ATen/dlpack.h"
    source = f'#include "{header}"\n#include "binding/dlpack_abi.h"\n'
    source += "".join(f'_Static_assert({ours} == {theirs}, "{ours}");\n' for ours, theirs in pairs)
    command = [os.environ.get("CC", "cc"), "-std=c11", "-fsyntax-only", "-Icsrc", "-xc", "-"]
    result = subprocess.run(
        command, input=source, cwd=request.config.rootpath, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
