"""`fit`: from a model's name and a data file to a saved model."""

from .api import FitResult, fit

__all__ = ["FitResult", "fit"]
