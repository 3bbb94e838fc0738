"""Sets up the CPU back end: its BLAS and its instruction set."""

import functools
import importlib.util
import os
from pathlib import Path

from .. import _core
from ..errors import DeviceError


def _openblas() -> Path | None:
    # Found without importing the package, which would load the library into the global namespace.
    spec = importlib.util.find_spec("scipy_openblas32")
    if spec is None or spec.origin is None:
        return None
    return min(Path(spec.origin).parent.glob("lib/libscipy_openblas*.so*"), default=None)


def _mkl() -> Path | None:
    import importlib.metadata  # slow to import

    try:
        files = importlib.metadata.files("mkl") or []
    except importlib.metadata.PackageNotFoundError:
        return None
    paths = [Path(str(file.locate())) for file in files if file.name.startswith("libmkl_rt.so")]
    return min((path.resolve() for path in paths if path.exists()), default=None)


BLAS_FINDERS = {"mkl": _mkl, "openblas": _openblas}
BLAS_PACKAGES = {"mkl": "mkl", "openblas": "scipy-openblas32"}


def lacks_blas() -> bool:
    """Whether no BLAS is installed, and none has been asked for."""
    return not (os.environ.get("BLOCKSPREAD_BLAS") or any(find() for find in BLAS_FINDERS.values()))


@functools.cache
def load_blas() -> str:
    """Loads the BLAS that BLOCKSPREAD_BLAS names, else MKL, else OpenBLAS. Returns its name."""
    wanted = os.environ.get("BLOCKSPREAD_BLAS", "").lower()
    if wanted and wanted not in BLAS_FINDERS:
        raise DeviceError(f'BLOCKSPREAD_BLAS must be "mkl" or "openblas", not {wanted!r}')
    for name in [wanted] if wanted else BLAS_FINDERS:
        if path := BLAS_FINDERS[name]():
            _load_without_thread_pool(path, all_gemms=bool(wanted) or name == "mkl")
            return name
    package = BLAS_PACKAGES[wanted or "openblas"]
    raise DeviceError(f"the CPU back end found no BLAS library; run: pip install {package}")


def _load_without_thread_pool(path: Path, *, all_gemms: bool) -> None:
    """OpenBLAS starts a thread for each core as it loads, unless this variable says otherwise."""
    before = os.environ.get("OPENBLAS_NUM_THREADS")
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    try:
        _core.load_blas(os.fsencode(path), all_gemms)
    finally:
        if before is None:
            del os.environ["OPENBLAS_NUM_THREADS"]
        else:
            os.environ["OPENBLAS_NUM_THREADS"] = before


def rounds_to_bfloat16(asked: bool | None = None, dtype: str = "float32") -> bool:
    """Whether a model's large matmuls are to use the processor's bfloat16 instructions, if any.

    The caller's word comes first, and then BLOCKSPREAD_BFLOAT16.
    """
    setting = os.environ.get("BLOCKSPREAD_BFLOAT16", "")
    if setting not in ("", "0", "1"):
        raise DeviceError(f"BLOCKSPREAD_BFLOAT16 must be 0 or 1, not {setting!r}")
    if asked is not None:
        return asked
    return setting == "1" if setting else dtype == "bfloat16" and _core.bfloat16_is_faster()


def choose_instruction_set(bfloat16: bool) -> None:
    """Chooses the instruction set that BLOCKSPREAD_ISA names, or else the processor's best."""
    available = _core.instruction_sets()
    name = os.environ.get("BLOCKSPREAD_ISA", "").lower() or available[0]
    if name not in available:
        raise DeviceError(f"BLOCKSPREAD_ISA is {name!r}, but this processor has only {available}")
    _core.choose_instruction_set(name, bfloat16)
