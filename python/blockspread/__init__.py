"""Spread a transformer over several devices and keep them all busy, from one process.

>>> import blockspread as bs
>>> model = bs.spread_on_devices("google/flan-t5-small", ["cpu", "cpu"])
>>> out = model.forward([[1, 2, 3, 4, 5]], labels=[[1, 2, 3, 4, 5]])
>>> out.logits.shape
(1, 5, 32128)
"""

import importlib as _importlib
import typing as _typing

from . import _old_pickles
from ._api import (
    forward,
    forward_backward,
    freeze_embeds,
    gather,
    get_block_list,
    init,
    load,
    load_checkpoint,
    save_checkpoint,
    spread_on_devices,
)
from ._devices.opening import devices
from ._devices.tensor import Tensor, transfer
from ._distributed.mesh import Mesh
from ._losses import cross_entropy, linear_cross_entropy
from ._model import Block, Model
from ._optim import SGD, Adafactor, AdamW, Optimizer
from ._placement.plans import Plan
from ._placement.workload import Workload
from ._planning import plan
from ._runtime.generation_record import GenerateOutput
from ._runtime.lr_schedules import lr_schedule
from ._runtime.outputs import Output
from ._runtime.tracing import Event, OpEvent, Trace, trace
from ._streamer import TextStreamer
from ._tokenizer import Tokenizer
from ._tokenizer_loading import load_tokenizer
from .errors import (
    CheckpointError,
    DeviceError,
    Error,
    HubUnreachableError,
    MismatchError,
    OutOfMemoryError,
    PlacementError,
    SaveError,
    Warning,
)

if _typing.TYPE_CHECKING:
    from ._fit import FitResult, fit

# Imported at first use, which keeps `import blockspread` quick.
_LATER = {"FitResult": "._fit", "fit": "._fit"}

__version__ = "0.2.0"

_old_pickles.register()

__all__ = [
    "SGD",
    "Adafactor",
    "AdamW",
    "Block",
    "CheckpointError",
    "DeviceError",
    "Error",
    "Event",
    "FitResult",
    "GenerateOutput",
    "HubUnreachableError",
    "Mesh",
    "MismatchError",
    "Model",
    "OpEvent",
    "Optimizer",
    "OutOfMemoryError",
    "Output",
    "PlacementError",
    "Plan",
    "SaveError",
    "Tensor",
    "TextStreamer",
    "Tokenizer",
    "Trace",
    "Warning",
    "Workload",
    "cross_entropy",
    "devices",
    "fit",
    "forward",
    "forward_backward",
    "freeze_embeds",
    "gather",
    "get_block_list",
    "init",
    "linear_cross_entropy",
    "load",
    "load_checkpoint",
    "load_tokenizer",
    "lr_schedule",
    "plan",
    "save_checkpoint",
    "spread_on_devices",
    "trace",
    "transfer",
]


def __getattr__(name: str) -> object:
    """Imports `bs.torch` and `fit` at first use, so that PyTorch is imported only on demand."""
    if name == "torch":
        return _importlib.import_module(".torch", __name__)
    if name not in _LATER:
        raise AttributeError(f"module 'blockspread' has no attribute {name!r}")
    return getattr(_importlib.import_module(_LATER[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LATER})
