"""`fit`: from a model's name and a data file to a saved model."""

from .api import fit
from .result import FitResult

__all__ = ["FitResult", "fit"]
