"""Tokenizes examples into rows that fit the model. Each task has its own `Encoder`."""

from .base import Encoder, Setting, generation_length, plain_prompt
from .causal import CausalEncoder, ReleasedCausalEncoder
from .classifiers import SequenceEncoder, TagEncoder, needs_spaces
from .masked import MaskedEncoder
from .seq2seq import Seq2SeqEncoder
from .tally import Tally
from .tokenized import TokenizedEncoder

__all__ = [
    "CausalEncoder",
    "Encoder",
    "MaskedEncoder",
    "ReleasedCausalEncoder",
    "Seq2SeqEncoder",
    "SequenceEncoder",
    "Setting",
    "TagEncoder",
    "Tally",
    "TokenizedEncoder",
    "generation_length",
    "needs_spaces",
    "plain_prompt",
]
