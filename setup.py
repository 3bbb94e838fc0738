"""Builds the C core into the extension ``blockspread._core``. Metadata is in pyproject.toml."""

from pathlib import Path

import numpy
from setuptools import Extension, setup


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path("csrc").rglob(pattern))


setup(
    ext_modules=[
        Extension(
            "blockspread._core",
            sources=files("*.c"),
            depends=files("*.h", "*.cu", "*.cuh"),
            include_dirs=["csrc", numpy.get_include()],
            define_macros=[("_GNU_SOURCE", None)],
            libraries=["m", "dl", "pthread"],
            # No -march: each instruction set's kernels name their own target.
            extra_compile_args=["-std=c11", "-O3", "-fno-math-errno", "-fvisibility=hidden"],
        )
    ]
)
