"""Reads training examples from data files in common formats, or from any sequence.

Every mistake is a ValueError that names the file, the line and the cause.
"""

from .examples import Example, Labelled, Layout, Pair, Tagged, Text, Tokenized
from .sources import read_examples

__all__ = ["Example", "Labelled", "Layout", "Pair", "Tagged", "Text", "Tokenized", "read_examples"]
