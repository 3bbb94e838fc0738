"""Every kernel compiles with NVIDIA's own compiler, for every generation of GPU."""

import itertools
import re
import struct

import pytest

from backends.cuda.cubin import read_kernels
from backends.cuda.harness import BFLOAT16, FLOAT16, SOURCES, CallError, Module
from simulated_cuda import ROOT
from support.effort import THOROUGH

ARCHITECTURES = (75, 80, 90, 120)
HEAD_SIZES = (64, 128, 256)
KERNELS = re.findall(
    r"^ +X\((\w+), \w+, (\w+)\)",
    (ROOT / "csrc/backends/cuda/kernels/arguments.h").read_text(),
    re.MULTILINE,
)


def tensor_core_variants(source, architecture):
    """Yields all options in a thorough run, and otherwise one per head size and architecture."""
    types = [FLOAT16, BFLOAT16] if architecture >= 80 else [FLOAT16]
    options = list(itertools.product(types, (0, 1), (0, 1)))
    for index, size in enumerate(HEAD_SIZES):
        choice = (len(HEAD_SIZES) * ARCHITECTURES.index(architecture) + index) % len(options)
        tile = 128 if (source, size) == ("tensor_attention", 64) else 64
        for dtype, biased, dropout in options if THOROUGH else [options[choice]]:
            yield {
                "head_size": size,
                "tile": tile,
                "type": dtype,
                "biased": biased,
                "dropout": dropout,
            }


def with_quantized(plain, architecture):
    """Adds the variants for quantized weights. Only a thorough run does so for every GPU."""
    wanted = THOROUGH or architecture == 90
    return plain + [each | {"quantized": 1} for each in plain if wanted]


def has_tensor_instructions(name, module, architecture):
    if module.quantized and name.endswith("backward_weight"):
        return False
    if name == "few_row_quantized_linear":
        return module.type == FLOAT16 or (module.type == BFLOAT16 and architecture >= 80)
    return name.startswith("tensor_")


def variants(source, architecture):
    if source.startswith("tensor_attention"):
        return list(tensor_core_variants(source, architecture))
    if source.startswith("attention"):
        return [{"head_size": size, "tile": 64} for size in HEAD_SIZES]
    if source == "tensor_grouped_gemm":
        types = [FLOAT16, BFLOAT16] if architecture >= 80 else [FLOAT16]
        chosen = types if THOROUGH else [types[ARCHITECTURES.index(architecture) % len(types)]]
        shapes = [{"head_size": 64, "tile": 256, "type": each} for each in chosen]
        return with_quantized(shapes, architecture)
    if source == "grouped_gemm":
        return with_quantized([{}], architecture)
    if source == "few_row_quantized":
        options = [(FLOAT16, 0), (BFLOAT16, 1), (BFLOAT16, 0), (0, 0), (FLOAT16, 1), (0, 1)]
        chosen = options if THOROUGH else [options[ARCHITECTURES.index(architecture)]]
        return [{"type": dtype, "quantized": 1, "grouped": grouped} for dtype, grouped in chosen]
    if source == "few_row_gemm":
        return [{"type": each} for each in (0, FLOAT16, BFLOAT16)]
    if source.startswith("norm"):
        return [{"centered": 0}, {"centered": 1}]
    return [{"activation": each} for each in range(5)] if source == "activate" else [{}]


def most_stack_bytes(name, module, architecture):
    """The limit on register spills, or None for no limit.

    Head sizes above 64 use nearly all 255 registers, and on sm_75 copies use some too, so a few
    values may be spilled. For sm_120, NVRTC 13.2 spills up to four even at head size 64. The plain
    grouped GEMMs use all the 128 registers that let two blocks share a multiprocessor. So does the
    few-row kernel of quantized weights, which without tensor cores spills outside its loops.
    """
    if name.startswith("tensor_attention"):
        return {80: 0, 90: 0, 120: 32}.get(architecture, 96) if module.head_size == 64 else 96
    if name.startswith("grouped_linear"):
        return 32
    if name == "few_row_quantized_linear":
        return 0 if has_tensor_instructions(name, module, architecture) else 64
    spill_free = ("split_attention", "many_", "search_", "norm", "qk_norm", "gather", "route")
    return 0 if name.startswith((*spill_free, "tensor_grouped", "few_row", "dequantize")) else None


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.unsanitized
def test_nvrtc_compiles_every_kernel_without_warnings(with_real_libraries, source, architecture):
    expected = {name for name, home in KERNELS if home == source}
    assert expected
    for variant in variants(source, architecture):
        module = Module(source, **variant)
        cubin, log = with_real_libraries.compile(module, architecture)
        assert log == "", module
        nvidia = 190
        assert struct.unpack_from("4s14xH", cubin) == (b"\x7fELF", nvidia)
        kernels = read_kernels(cubin)
        assert set(kernels) == expected

        for name, kernel in kernels.items():
            tensor = has_tensor_instructions(name, module, architecture)
            assert (kernel.tensor_instructions > 0) == tensor, name
            assert 0 < kernel.registers <= 255, name
            if (most := most_stack_bytes(name, module, architecture)) is not None:
                assert kernel.stack_bytes <= most, (name, module)


def test_a_gpu_newer_than_nvrtc_gets_the_code_of_its_generation(with_real_libraries):
    cubin, _ = with_real_libraries.compile(Module("embed"), 93)
    assert cubin == with_real_libraries.compile(Module("embed"), 90)[0]


def test_a_generation_that_nvrtc_does_not_know_is_named(with_real_libraries):
    with pytest.raises(CallError, match=r"NVRTC \d+\.\d+ does not support this GPU \(sm_21\)"):
        with_real_libraries.compile(Module("embed"), 21)


def test_a_gpu_that_cuda_13_dropped_is_sent_to_cuda_12(start_backend):
    with pytest.raises(CallError, match=r"NVRTC 13.0 .*sm_70.*blockspread\[cuda12\]"):
        start_backend().compile(Module("embed"), 70)
