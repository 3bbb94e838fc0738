"""Tokenized rows, stored compactly enough for millions."""

import dataclasses
import hashlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]


class Row(NamedTuple):
    input_ids: Ids
    # An id for each token; or for the whole row, one class or a float for each class.
    labels: NDArray[Any]
    # How many labels the loss counts, and how many tokens the model reads.
    num_labels: int
    num_tokens: int
    # For scoring generation: how many of the ids are the prompt, and the reference text.
    prompt_length: int = 0
    reference: str | None = None
    token_types: Ids | None = None
    # Whether the labels are only the candidates, of which a `Masker` will pick `num_labels`.
    needs_masking: bool = False

    @property
    def has_float_labels(self) -> bool:
        return self.labels.dtype == np.float32


def in_parts(items: Any, size: int) -> Iterator[Any]:
    return (items[start : start + size] for start in range(0, len(items), size))


class _Ragged:
    """Lists of 32-bit integers, one after another."""

    def __init__(self) -> None:
        self.values, self.borders = array("i"), array("q", [0])

    def append(self, values: Sequence[int]) -> None:
        self.values.extend(values)
        self.borders.append(len(self.values))

    def __getitem__(self, index: int) -> Ids:
        return np.array(self.values[self.borders[index] : self.borders[index + 1]], np.int32)

    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.borders)


class Store:
    """The columns of all the rows that one stream of examples made."""

    def __init__(self) -> None:
        # The labels are in whatever form the encoder finds compact.
        self.ids, self.labels, self.token_types = _Ragged(), _Ragged(), _Ragged()
        self.examples = array("i")
        self.references: dict[int, tuple[int, str]] = {}

    def __len__(self) -> int:
        return len(self.examples)

    def append(
        self,
        example: int,
        ids: Sequence[int],
        labels: Sequence[int],
        token_types: Sequence[int],
        reference: tuple[int, str] | None,
    ) -> None:
        if reference is not None:
            self.references[len(self)] = reference
        self.ids.append(ids)
        self.labels.append(labels)
        self.token_types.append(token_types)
        self.examples.append(example)


@dataclass(frozen=True, eq=False)
class Rows(Sequence[Row]):
    """Some of a store's rows. `make` builds a row from its ids and stored labels."""

    store: Store
    make: Callable[[Ids, Ids], Row]
    # Whether the labels are a second sequence that the model reads.
    has_targets: bool = False
    # The rows' places in the store; None for all.
    chosen: NDArray[np.intp] | None = None
    # Whatever `make` looks the stored labels up in.
    meanings: bytes = b""

    def __len__(self) -> int:
        return len(self.store if self.chosen is None else self.chosen)

    def __getitem__(self, index: Any) -> Any:
        at = range(len(self))[index]
        if isinstance(at, range):
            return [self[each] for each in at]
        store, at = self.store, at if self.chosen is None else int(self.chosen[at])
        prompt_length, reference = store.references.get(at, (0, None))
        types = store.token_types[at]
        return self.make(store.ids[at], store.labels[at])._replace(
            prompt_length=prompt_length,
            reference=reference,
            token_types=types if len(types) else None,
        )

    def _own(self, column: NDArray[Any]) -> NDArray[Any]:
        return column if self.chosen is None else column[self.chosen]

    def select(self, is_chosen: NDArray[np.bool_]) -> "Rows":
        return dataclasses.replace(self, chosen=self._own(np.arange(len(self.store)))[is_chosen])

    def examples(self) -> NDArray[np.int32]:
        """The index of each row's example."""
        return self._own(np.asarray(self.store.examples))

    def one_for_each_label(self) -> list[Row]:
        """For rows that each store one label."""
        stored = self._own(np.asarray(self.store.labels.values))
        return [self[at] for at in np.unique(stored, return_index=True)[1].tolist()]

    def input_lengths(self) -> NDArray[np.int64]:
        return self._own(self.store.ids.lengths())

    def target_lengths(self) -> NDArray[np.int64]:
        return self._own(self.store.labels.lengths() * self.has_targets)

    def token_counts(self) -> NDArray[np.int64]:
        """Each row's `num_tokens`."""
        return self.input_lengths() + self.target_lengths()

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.meanings)
        for column in (self.store.ids, self.store.labels, self.store.token_types):
            digest.update(column.borders)
            digest.update(column.values)
        digest.update(b"" if self.chosen is None else self.chosen.data)
        return digest.hexdigest()

    def released_fingerprint(self) -> str:
        """The fingerprint in a checkpoint of version 0.1.0."""
        digest = hashlib.sha256()
        for row in self:
            for ids in (row.input_ids, row.labels, row.token_types):
                if ids is not None:
                    words = ids.view(np.int32).astype("<i4")  # a float label counts by its bits
                    digest.update(len(ids).to_bytes(4, "little") + words.tobytes())
        return digest.hexdigest()
