"""Counts what happened to the examples, and warns of what was lost."""

from array import array
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import warn
from ..flags import spellings
from ..options import SPECS
from ..rows import Rows


@dataclass
class Tally:
    """Counts of what happened to a set of examples."""

    examples: int = 0
    rows: int = 0
    tokens: int = 0
    truncated_sources: int = 0
    truncated_targets: int = 0
    truncated_tokens: int = 0
    # Examples with no label to count, which are left out.
    unlabelled: int = 0
    # Examples whose target has a character that the tokenizer cannot spell.
    unknown_targets: int = 0
    # Chats in which the template drops a part of a scored turn, such as its reasoning.
    dropped_text: int = 0

    def report(self, name: str, task: str, *, has_one_limit: bool) -> None:
        among = f"of the {self.examples} {name} examples"
        if self.truncated_tokens:
            limits = [
                "max_seq_length",
                *("max_source_length", "max_target_length") * (not has_one_limit),
            ]
            flags = [spellings([limit])[0] for limit in limits if task in SPECS[limit].tasks]
            cut = {"sources": self.truncated_sources, "targets": self.truncated_targets}
            counts = " and ".join(f"{count} {side}" for side, count in cut.items() if count)
            warn(
                f"{among}, {self.truncated_targets if has_one_limit else counts} were truncated, "
                f"by {self.truncated_tokens} tokens in all; see {', '.join(flags)}"
            )
        if self.unlabelled:
            warn(f"{among}, {self.unlabelled} have no label to count, and are left out")
        if self.unknown_targets:
            warn(
                f"{among}, {self.unknown_targets} have a target with characters that the tokenizer "
                "lacks, and that the model can therefore never write"
            )
        if self.dropped_text:
            warn(
                f"{among}, {self.dropped_text} have reasoning or other text of the assistant's "
                "that the chat template drops, and that is therefore not learnt. If the template "
                "keeps the last turn's reasoning, give each turn an example of its own, as a "
                "prompt and a completion"
            )


class Log:
    """The few examples to which something happened. They may be held out after tokenizing."""

    _EVENTS = ("source_excess", "target_excess", "unknown_target", "dropped_text")

    def __init__(self) -> None:
        self.examples = 0
        # For each kind of event, pairs of an example's index and an amount.
        self._events = {name: array("i") for name in self._EVENTS}

    def note(self, event: str, amount: int) -> None:
        """Adds to the current example, if `amount` is above 0."""
        if amount > 0:
            self._events[event].extend((self.examples, amount))

    def tally(self, rows: Rows, chosen: NDArray[Any] | None = None) -> Tally:
        """The counts for the `chosen` examples, or for all. `rows` are the rows that they made."""
        count, total = {}, {}
        for name, events in self._events.items():
            pairs = np.array(events, np.int64).reshape(-1, 2)
            pairs = pairs if chosen is None else pairs[np.isin(pairs[:, 0], chosen)]
            count[name], total[name] = len(np.unique(pairs[:, 0])), int(pairs[:, 1].sum())
        examples = self.examples if chosen is None else len(chosen)
        return Tally(
            examples=examples,
            rows=len(rows),
            tokens=int(rows.token_counts().sum()),
            truncated_sources=count["source_excess"],
            truncated_targets=count["target_excess"],
            truncated_tokens=total["source_excess"] + total["target_excess"],
            unlabelled=examples - int(np.count_nonzero(np.diff(rows.examples(), prepend=-1))),
            unknown_targets=count["unknown_target"],
            dropped_text=count["dropped_text"],
        )
