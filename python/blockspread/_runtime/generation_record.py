"""`GenerateOutput`, and the arrays in which the core records a call's scores for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._devices.tensor import Tensor
from .._util.arguments import flag
from .outputs import NamedResults


@dataclass(frozen=True)
class GenerateOutput(NamedResults):
    """What `generate` returns with `return_dict_in_generate`, under transformers' names.

    Anything that was not asked for is None.

    >>> inputs = tokenizer("translate English to German: Hello")
    >>> out = model.generate(**inputs, return_dict_in_generate=True, output_scores=True)
    >>> len(out.scores) == out.sequences.shape[1] - 1
    True
    """

    sequences: Tensor
    # One [prompts * beams or samples, vocabulary] tensor for each step. The scores have been
    # through every setting, and the logits through none. A row that has ended holds zeros.
    scores: tuple[Tensor, ...] | None = None
    logits: tuple[Tensor, ...] | None = None
    # With beams and `output_scores`: each sequence's log-probability, under the length penalty.
    sequences_scores: Tensor | None = None
    # With beams: for each new token, the row of `scores` that chose it; -1 after the end.
    beam_indices: Tensor | None = None


class Record:
    """The arrays of csrc/generate/record.h. Their pages take memory only once they are written."""

    def __init__(
        self,
        settings: Mapping[str, Any],
        rows: int,
        beams: int,
        returned: int,
        shape: tuple[int, int],
    ) -> None:
        """`shape` is the most steps, and the size of the vocabulary."""
        slots, (steps, vocabulary) = rows * max(beams, returned), shape

        def table(key: str) -> NDArray[np.float32] | None:
            if not flag(key, settings[key]):
                return None
            try:
                return np.zeros((steps, slots, vocabulary), np.float32)
            except MemoryError:
                raise MemoryError(
                    f"{key} may need {steps * slots * vocabulary / 2**28:,.1f} GiB of host memory, "
                    f"for {steps} steps of {slots} sequences; lower max_new_tokens, or pass fewer "
                    "prompts at once"
                ) from None

        self._has_beams = beams > 1
        self._scores, self._logits = table("output_scores"), table("output_logits")
        self._steps = np.zeros(slots, np.int32)
        self._beam_scores = np.zeros(rows * returned, np.float32)
        self._beam_indices = np.full((rows * returned, steps), -1, np.int32)

    def for_core(self) -> tuple[NDArray[Any] | None, ...]:
        return self._scores, self._logits, self._steps, self._beam_scores, self._beam_indices

    def output(self, sequences: Tensor, deliver: Callable[[Any], Tensor]) -> GenerateOutput:
        """`deliver` copies an array to the output device."""

        def each_step(table: NDArray[np.float32] | None) -> tuple[Tensor, ...] | None:
            return None if table is None else tuple(map(deliver, table[: self._steps.max()]))

        scores, logits = each_step(self._scores), each_step(self._logits)
        if not self._has_beams:
            return GenerateOutput(sequences, scores, logits)
        longest = (self._beam_indices >= 0).sum(1).max()
        beam_scores = None if scores is None else deliver(self._beam_scores)
        indices = deliver(self._beam_indices[:, :longest].copy())
        return GenerateOutput(sequences, scores, logits, beam_scores, indices)
