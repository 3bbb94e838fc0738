"""Reads training examples from data files in common formats, or from any sequence.

Every mistake is a ValueError that names the file, the line and the cause.
"""

from .examples import (
    Chat,
    Example,
    Instruction,
    Labelled,
    Layout,
    Message,
    Pair,
    Preference,
    Tagged,
    Text,
    Tokenized,
)
from .reader import Reader

__all__ = [
    "Chat",
    "Example",
    "Instruction",
    "Labelled",
    "Layout",
    "Message",
    "Pair",
    "Preference",
    "Reader",
    "Tagged",
    "Text",
    "Tokenized",
]
