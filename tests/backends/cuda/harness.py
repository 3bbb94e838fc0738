"""Drives the CUDA back end and the simulator directly, through ctypes.

Both keep state for as long as they are loaded, so each test loads its own copies.
"""

import ctypes
import os
import re
import shutil
from ctypes import POINTER, byref, c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p

import numpy as np

import simulated_cuda
from gpu_report import steps

OK, INVALID, PLACEMENT, DEVICE, OUT_OF_MEMORY = range(5)
COMPUTE, SEND, RECEIVE = range(3)
DEVICE_MEMORY, STAGING_MEMORY = range(2)
# The search is above the back end.
FAST_PATHS = [name for name in steps.FAST_PATHS if name != "BLOCKSPREAD_SEARCH"]


class CallError(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.code = code


def build_backend(library):
    """Builds the back end by itself, with every function exported."""
    csrc = simulated_cuda.ROOT / "csrc"
    sources = [*(csrc / "backends/cuda").rglob("*.c"), csrc / "graph/ops.c"]
    base = ("dtype", "heap", "interrupt", "status", "text", "thread")
    sources += [csrc / f"base/{name}.c" for name in base]
    flags = ["-std=c11", "-D_GNU_SOURCE", "-Icsrc", "-O1", "-fPIC", "-shared", "-Wl,-Bsymbolic"]
    compiler = os.environ.get("CC", "cc")
    simulated_cuda.run_tool(compiler, *flags, *sources, "-pthread", "-ldl", "-lm", "-o", library)


class Simulator(simulated_cuda.Controls):
    """A private simulator. NVIDIA's functions are its methods, and raise on failure."""

    def __init__(self, folder):
        self.path = folder / simulated_cuda.ALIASES[0]
        shutil.copy2(simulated_cuda.build() / simulated_cuda.LIBRARY, self.path)
        super().__init__(folder)

    def __getattr__(self, name):
        function = getattr(self._library, name)

        def call(*arguments):
            if result := function(*arguments):
                raise CallError(result, name)

        return call

    def make(self, name, *arguments):
        """Calls a function whose first argument receives a handle or an address."""
        made = c_void_p()
        getattr(self, name)(byref(made), *arguments)
        return made

    def context(self, ordinal):
        self.cuInit(0)
        device = c_int()
        self.cuDeviceGet(byref(device), ordinal)
        return self.make("cuDevicePrimaryCtxRetain", device)

    def stream(self):
        return self.make("cuStreamCreate", 1)

    def event(self, timed=False):
        return self.make("cuEventCreate", 0 if timed else 2)

    def allocate(self, size):
        return self.make("cuMemAlloc_v2", c_size_t(size))

    def pinned(self, size, portable=True):
        """Returns pinned memory's address, and its bytes as an array."""
        address = self.make("cuMemHostAlloc", c_size_t(size), int(portable))
        return address, np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address.value))

    def fill(self, address, value, size, stream):
        self.cuMemsetD8Async(address, value, c_size_t(size), stream)

    def read(self, address, size, stream):
        host, array = self.pinned(size)
        self.cuMemcpyDtoHAsync_v2(host, address, c_size_t(size), stream)
        self.cuStreamSynchronize(stream)
        return array

    def compile(self, source, architecture=80):
        program = self.make("nvrtcCreateProgram", source.encode(), b"test.cu", 0, None, None)
        options = (c_char_p * 1)(f"--gpu-architecture=sm_{architecture}".encode())
        self.nvrtcCompileProgram(program, 1, options)
        size = c_size_t()
        self.nvrtcGetCUBINSize(program, byref(size))
        cubin = ctypes.create_string_buffer(size.value)
        self.nvrtcGetCUBIN(program, cubin)
        return cubin

    def launch(self, function, blocks, threads, stream, argument):
        arguments = (c_void_p * 1)(ctypes.addressof(argument))
        self.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, None)


class Memory(ctypes.Structure):
    _fields_ = (("backend", c_void_p), ("ordinal", c_int))


class DeviceOptions(ctypes.Structure):
    _fields_ = (("memory", Memory), ("cores", c_void_p), ("core_count", c_int))


class Address(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("memory", POINTER(Memory)))


class Facts(ctypes.Structure):
    _fields_ = (
        ("model", ctypes.c_char * 128),
        ("total_bytes", c_int64),
        ("free_bytes", c_int64),
        ("flops", ctypes.c_double),
        ("bytes_per_second", ctypes.c_double),
    )


class Cubin(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_size_t))


_LISTED = (simulated_cuda.ROOT / "csrc/backends/cuda/jit/sources.h").read_text()
SOURCES = re.findall(r"^ +X\((\w+)\)", _LISTED, re.MULTILINE)
FLOAT16, BFLOAT16 = 2, 3


class Module(ctypes.Structure):
    """A kernel source file and the compile-time options of one of its variants."""

    _members = (
        "head_size",
        "tile",
        "type",
        "biased",
        "dropout",
        "windowed",
        "capped",
        "centered",
        "activation",
        "quantized",
        "grouped",
        "chunked",
    )
    _fields_ = tuple((name, c_int) for name in ("source", *_members))

    def __init__(self, name, **variant):
        super().__init__(SOURCES.index(name), **variant)

    def __repr__(self):
        settings = (f"{name}={value}" for name in self._members if (value := getattr(self, name)))
        return " ".join([SOURCES[self.source], *settings])


class CacheEntry(ctypes.Structure):
    _fields_ = (("folder", c_char_p), ("architecture", c_int), ("key", c_uint64))


class Text(ctypes.Structure):
    _fields_ = (
        ("data", c_char_p),
        ("length", c_size_t),
        ("capacity", c_size_t),
        ("incomplete", c_bool),
    )


class Backend:
    """A private back end, as in a new process."""

    def __init__(self, built, path):
        shutil.copy(built, path)
        self.library = ctypes.CDLL(str(path))
        self.library.bs_message.restype = c_char_p
        self.library.bs_cuda_take_notice.restype = c_bool
        self.library.bs_cuda_cache_entry.restype = CacheEntry

    def call(self, name, *arguments):
        if status := getattr(self.library, f"bs_cuda_{name}")(*arguments):
            raise CallError(status, self.library.bs_message().decode())

    def load_driver(self, path):
        count = c_int()
        self.call("load_driver", byref(count), os.fsencode(path))
        return count.value

    def load_libraries(self, cublas, nvrtc, cache=None):
        cache = cache and os.fsencode(cache)
        self.call("load_libraries", os.fsencode(cublas), os.fsencode(nvrtc), cache)

    def memory(self, ordinal):
        return Memory(ctypes.addressof(c_int.in_dll(self.library, "bs_cuda_backend")), ordinal)

    def open(self, ordinal):
        context = c_void_p()
        self.call("open", byref(context), byref(DeviceOptions(self.memory(ordinal))))
        return context

    def prepare(self, context, *modules):
        self.call("prepare", context)
        self.call("prepare_modules", context, (Module * len(modules))(*modules), len(modules))

    def close(self, context):
        self.library.bs_cuda_close(context)

    def describe(self, context):
        facts = Facts()
        self.call("describe", byref(facts), context)
        return facts

    def allocate(self, ordinal, size):
        data = c_void_p()
        self.call("allocate", byref(data), ordinal, DEVICE_MEMORY, c_int64(size))
        return Address(data, ctypes.pointer(self.memory(ordinal)))

    def release(self, address, size):
        data, ordinal = c_void_p(address.data), address.memory.contents.ordinal
        self.library.bs_cuda_release(data, ordinal, DEVICE_MEMORY, c_int64(size))

    def upload(self, context, address, array):
        host = Address(array.ctypes.data)
        self.call("copy_with_host", context, address, host, c_int64(array.nbytes))

    def download(self, context, address, size):
        array = np.empty(size, np.uint8)
        self.call("copy_with_host", context, Address(array.ctypes.data), address, c_int64(size))
        return array

    def connect(self, context, peer):
        """Returns whether copies are direct, and whether they were found broken."""
        direct, broken = c_bool(), c_bool()
        self.call("connect", byref(direct), byref(broken), context, peer)
        return direct.value, broken.value

    def take_notices(self):
        notices, text = [], ctypes.create_string_buffer(512)
        while self.library.bs_cuda_take_notice(text):
            notices.append(text.value.decode())
        return notices

    def compile(self, module, architecture):
        """Returns the cubin and the compiler's log."""
        cubin, log = Cubin(), Text()
        self.call("compile", byref(cubin), byref(log), module, architecture)
        return ctypes.string_at(cubin.data, cubin.bytes), (log.data or b"").decode()
