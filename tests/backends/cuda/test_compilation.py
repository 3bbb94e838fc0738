"""The kernels compile with NVIDIA's own compiler, and the result is cached safely."""

import re
import struct
from ctypes import c_char_p, c_void_p, cast

import pytest

from backends.cuda.cubin import read_kernels
from backends.cuda.harness import DEVICE, CallError, Cubin
from blockspread import _cuda
from simulated_cuda import ROOT
from support.effort import THOROUGH


@pytest.fixture
def with_real_libraries(new_backend, monkeypatch):
    """Loading them also shows that they export every symbol in abi.h."""
    monkeypatch.delenv("BLOCKSPREAD_CUDA_LIBRARIES", raising=False)
    backend = new_backend()
    backend.load_libraries(*_cuda.library_paths(driver_version=99000))
    return backend


@pytest.mark.parametrize("architecture", [80, 90, *([75] if THOROUGH else [])])
@pytest.mark.unsanitized
def test_nvrtc_compiles_every_kernel_without_warnings_or_spills(with_real_libraries, architecture):
    cubin, log = with_real_libraries.compile(architecture)
    assert log == ""

    nvidia = 190
    assert struct.unpack_from("4s14xH", cubin) == (b"\x7fELF", nvidia)
    arguments = (ROOT / "csrc/backends/cuda/kernels/arguments.h").read_text()
    expected = set(re.findall(r"^ +X\((\w+),", arguments, re.MULTILINE))
    assert "embed" in expected
    kernels = read_kernels(cubin)
    assert set(kernels) == expected

    for name, kernel in kernels.items() if architecture >= 80 else []:
        assert (kernel.tensor_instructions > 0) == name.startswith("tensor_attention"), name
        assert 0 < kernel.registers <= 255, name
        if name.startswith(("tensor_attention", "split_attention", "many_", "search_")):
            assert kernel.stack_bytes == 0, name


def test_a_card_that_nvrtc_does_not_know_is_named(with_real_libraries):
    with pytest.raises(CallError, match=r"NVRTC \d+\.\d+ does not support this GPU \(sm_20\)"):
        with_real_libraries.compile(20)


def test_a_card_that_cuda_13_dropped_is_sent_to_cuda_12(start_backend):
    with pytest.raises(CallError, match=r"NVRTC 13.0 .*sm_70.*blockspread\[cuda12\]"):
        start_backend().compile(70)


@pytest.fixture
def cache(tmp_path):
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache"


@pytest.fixture
def compilations(start_backend, private_cuda):
    """Prepares some cards as a new process would, and counts the compilations that it takes."""

    def count(cache, ordinals=(0,)):
        before = private_cuda.call_count("nvrtcCompileProgram")
        backend = start_backend(cache)
        for ordinal in ordinals:
            backend.call("prepare", backend.open(ordinal))
        return private_cuda.call_count("nvrtcCompileProgram") - before

    return count


def test_a_later_process_does_not_compile(compilations, cache):
    assert [compilations(cache), compilations(cache)] == [1, 0]
    assert [entry.suffix for entry in cache.iterdir()] == [".cubin"]


def test_cards_of_one_kind_compile_once_even_with_no_cache(compilations, private_cuda):
    assert compilations(None, ordinals=(0, 1, 2, 0)) == 1
    assert private_cuda.call_count("cuModuleLoadData") == 3


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda entry: b"", id="empty"),
        pytest.param(lambda entry: entry[:-1], id="cut short"),
        pytest.param(lambda entry: entry[:30] + bytes([entry[30] ^ 1]) + entry[31:], id="one bit"),
    ],
)
def test_a_damaged_entry_is_replaced_unseen_by_the_driver(
    compilations, cache, private_cuda, damage
):
    compilations(cache)
    (entry,) = cache.iterdir()
    intact = entry.read_bytes()
    entry.write_bytes(damage(intact))
    assert compilations(cache) == 1
    assert private_cuda.call_count("cuModuleLoadData") == 2
    assert entry.read_bytes() == intact


def test_an_entry_that_the_driver_refuses_is_replaced(compilations, cache, start_backend):
    library = start_backend(cache).library
    text = b"intact, but no cubin\0"
    library.bs_cuda_cache_write(
        library.bs_cuda_cache_entry(80), Cubin(cast(c_char_p(text), c_void_p), len(text))
    )
    assert len(list(cache.iterdir())) == 1
    assert [compilations(cache), compilations(cache)] == [1, 0]


def test_a_cache_that_cannot_be_written_costs_only_time(compilations, cache):
    compilations(cache)
    (entry,) = cache.iterdir()
    entry.unlink()
    entry.mkdir()
    assert compilations(cache) == 1
    assert list(cache.iterdir()) == [entry]
    assert compilations(cache / "missing") == 1


def test_entries_differ_by_card_and_by_compiler(start_backend, with_real_libraries):
    entries = [
        backend.library.bs_cuda_cache_entry(architecture)
        for backend in (start_backend(), with_real_libraries)
        for architecture in (80, 90)
    ]
    assert len({entry.key for entry in entries}) == 4


def test_a_failed_compilation_is_reported_and_not_cached(start_backend, private_cuda, cache):
    backend = start_backend(cache)
    private_cuda.fail_call("nvrtcCompileProgram")
    with pytest.raises(
        CallError, match=r"did not compile for sm_80.*NVRTC_ERROR_INTERNAL"
    ) as error:
        backend.call("prepare", backend.open(0))
    assert error.value.code == DEVICE
    assert list(cache.iterdir()) == []
