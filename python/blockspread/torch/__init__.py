"""The parts of blockspread that need PyTorch. Importing this package imports PyTorch.

``bs.spread_on_devices``, ``bs.forward_backward`` and the other calls that take a module work
without importing this package.
"""

from ._loading import from_pretrained, infer_device_map
from ._losses import cross_entropy, linear_cross_entropy
from ._spreading import get_plan
from ._trainer import PipelinedTrainerMixin
from ._xla import XlaFsdpTrainerMixin, shard_output

__all__ = [
    "PipelinedTrainerMixin",
    "XlaFsdpTrainerMixin",
    "cross_entropy",
    "from_pretrained",
    "get_plan",
    "infer_device_map",
    "linear_cross_entropy",
    "shard_output",
]
