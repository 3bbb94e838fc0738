"""The parts of blockspread that need PyTorch. Importing this imports it.

``bs.spread_on_devices``, ``bs.forward_backward`` and the other calls that take a module need no
import of their own.
"""

from ._losses import cross_entropy, linear_cross_entropy
from ._spreading import get_plan
from ._trainer import PipelinedTrainerMixin

__all__ = ["PipelinedTrainerMixin", "cross_entropy", "get_plan", "linear_cross_entropy"]
