"""Spread a transformer over several devices and keep them all busy, from one process.

>>> import blockspread as bs
>>> model = bs.spread_on_devices("google/flan-t5-small", ["cpu", "cpu"])
>>> out = model.forward([[1, 2, 3, 4, 5]], labels=[[1, 2, 3, 4, 5]])
>>> out.logits.shape
(1, 5, 32128)
"""

from ._api import forward, forward_backward, get_block_list, init, load, spread_on_devices
from ._devices import devices
from ._losses import cross_entropy, linear_cross_entropy
from ._model import Block, Model
from ._optimizers import AdamW
from ._output import Output
from ._plan import Plan
from ._tensor import Tensor, transfer
from ._tokenizer import TextStreamer, Tokenizer, load_tokenizer
from ._trace import Event, Trace, trace
from .errors import (
    CheckpointError,
    DeviceError,
    Error,
    HubUnreachableError,
    OutOfMemoryError,
    PlacementError,
    Warning,
)

__version__ = "0.1.0"

__all__ = [
    "AdamW",
    "Block",
    "CheckpointError",
    "DeviceError",
    "Error",
    "Event",
    "HubUnreachableError",
    "Model",
    "OutOfMemoryError",
    "Output",
    "PlacementError",
    "Plan",
    "Tensor",
    "TextStreamer",
    "Tokenizer",
    "Trace",
    "Warning",
    "cross_entropy",
    "devices",
    "forward",
    "forward_backward",
    "get_block_list",
    "init",
    "linear_cross_entropy",
    "load",
    "load_tokenizer",
    "spread_on_devices",
    "trace",
    "transfer",
]
