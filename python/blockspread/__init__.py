"""Spread a transformer over several devices and keep them all busy, from one process.

>>> import blockspread as bs
>>> model = bs.spread_on_devices("google/flan-t5-small", ["cpu", "cpu"])
>>> out = model.forward([[1, 2, 3, 4, 5]], labels=[[1, 2, 3, 4, 5]])
>>> out.logits.shape
(1, 5, 32128)
"""

from ._api import (
    forward,
    forward_backward,
    freeze_embeds,
    gather,
    get_block_list,
    init,
    load,
    spread_on_devices,
)
from ._devices import devices
from ._fit import FitResult, fit
from ._losses import cross_entropy, linear_cross_entropy
from ._mesh import Mesh
from ._model import Model
from ._optimizers import SGD, Adafactor, AdamW, Optimizer
from ._output import Output
from ._placed import Block
from ._plan import Plan
from ._planning import plan
from ._rates import lr_schedule
from ._saving.checkpoint import load_checkpoint, save_checkpoint
from ._tensor import Tensor, transfer
from ._tokenizer import TextStreamer, Tokenizer, load_tokenizer
from ._trace import Event, Trace, trace
from ._workload import Workload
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

__version__ = "0.1.0"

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
    "HubUnreachableError",
    "Mesh",
    "MismatchError",
    "Model",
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
    """`bs.torch` works without an import of its own, and only then imports PyTorch."""
    if name != "torch":
        raise AttributeError(f"module 'blockspread' has no attribute {name!r}")
    import importlib

    return importlib.import_module(".torch", __name__)
