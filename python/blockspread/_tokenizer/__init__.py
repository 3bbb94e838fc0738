"""Text to ids and back, from the files that a model is published with."""

from .streamer import TextStreamer
from .tokenizer import Tokenizer, load_tokenizer

__all__ = ["TextStreamer", "Tokenizer", "load_tokenizer"]
