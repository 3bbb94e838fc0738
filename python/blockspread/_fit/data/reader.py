"""Streams the examples of a file or a sequence, and keeps account of what was used and left out."""

import collections
import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import warn
from .examples import (
    Chat,
    Example,
    Instruction,
    Layout,
    LeftOut,
    Pair,
    Preference,
    Source,
    Tokenized,
)
from .interpreter import Interpreter
from .sequences import read_sequence
from .sources import open_file

# An instruction is a pair or a chat, as the model requires. Other kinds cannot be mixed.
_MIXTURES = ({Pair, Instruction}, {Chat, Instruction})
_TARGET_ROLES = ("label", "tags", "labels", "target")


class Reader:
    """Yields the first `most` examples of a file or a sequence, once.

    They are all of one kind, except that instructions may be mixed with pairs or with chats.
    Messages refer to a sequence as `name`. Rows that lack a part are left out, and a warning at the
    end counts them. The properties describe the rows that have been yielded so far.
    """

    def __init__(self, data: Any, layout: Layout, name: str, most: int | None = None) -> None:
        self._is_file = isinstance(data, str | os.PathLike)
        self._name: str = os.fspath(data) if self._is_file else name
        self._data, self._layout, self._most = data, layout, most
        self._source = Source(iter(()), lambda: None)
        self._interpreter = Interpreter(layout)
        self._count, self._has_ended = 0, False
        # The first example of each kind.
        self._firsts: dict[type, Example] = {}

    def _used(self) -> list[tuple[str, str]]:
        has_chats = any(
            isinstance(each.chosen if isinstance(each, Preference) else each, Chat)
            for each in self._firsts.values()
        )
        return [
            ("messages" if has_chats and role == "text" else role, name)
            for columns in self._interpreter.chosen
            for role, name in (columns.roles | (columns.chat_roles if has_chats else {})).items()
            if role != "media"
        ]

    @property
    def used_columns(self) -> dict[str, str]:
        """Each role's column, such as {"source": "question"}. Empty if the rows have no names."""
        names = collections.defaultdict(list)
        for role, name in dict.fromkeys(self._used()):
            names[role].append(name)
        return {role: " or ".join(each) for role, each in names.items()}

    @property
    def unused_columns(self) -> list[str]:
        used = {name for _, name in self._used()}
        return [
            name
            for name in self._interpreter.fields
            if name and used.isdisjoint([name, name.partition(".")[0]])
        ]

    @property
    def class_names(self) -> list[str] | None:
        """The names behind the numbers in the target's column, if the data has them."""
        known, task = self._source.class_names, self._layout.task
        columns = [name for role, name in self._used() if role in _TARGET_ROLES]
        # Tokenizing a dataset makes a new column of labels, and leaves the names with the old one.
        if any(each.kind is Tokenized for each in self._interpreter.chosen):
            lists = [name for name, each in known.items() if each.is_list]
            if self._layout.target_column:
                columns.append(self._layout.target_column)
            elif task == "sequence-classification":
                columns.append("label")
            elif task == "token-classification" and len(lists) == 1:
                columns += lists
        return next((known[name].names for name in columns if name in known), None)

    def share_read(self) -> float | None:
        """How much has been read, from 0 to 1, if that is known."""
        if self._has_ended:
            return 1.0
        share = self._source.share_read()
        return max(share or 0.0, self._count / self._most) if self._most else share

    def __iter__(self) -> Iterator[Example]:
        left_out: collections.Counter[str] = collections.Counter()
        first_left_out: dict[str, str] = {}
        with self._open() as self._source:
            if self._source.columns:
                source, target = self._source.columns
                self._interpreter = Interpreter(
                    dataclasses.replace(self._layout, source_column=source, target_column=target)
                )
            interpret = self._interpreter.example
            for where, value in self._interpreter.survey(self._source.records, self._most):
                example = interpret(where, value)
                if type(example) not in self._firsts:
                    if example is None:
                        continue
                    if isinstance(example, LeftOut):
                        left_out[example.reason] += 1
                        first_left_out.setdefault(example.reason, where)
                        continue
                    self._check_kind(example)
                self._count += 1
                yield example  # type: ignore[misc]
                if self._count == self._most:
                    break
        self._has_ended = True
        reports = [
            f"left out {count} of {self._count + left_out.total()} examples, {reason}; the first "
            f"is {first_left_out[reason]}"
            for reason, count in left_out.items()
        ]
        if not self._count:
            raise ValueError(": ".join([f"{self._name} holds no examples", *reports[:1]]))
        for report in reports:
            warn(report)

    def _open(self) -> contextlib.AbstractContextManager[Source]:
        if self._is_file:
            return open_file(Path(os.path.expanduser(self._name)), self._layout, self._most)
        return contextlib.nullcontext(read_sequence(self._data, self._name))

    def _check_kind(self, example: Example) -> None:
        for kind, first in self._firsts.items():
            if {kind, type(example)} not in _MIXTURES:
                raise ValueError(
                    f"{example.where}: this is another kind of example ({type(example).__name__}) "
                    f"than {first.where} ({kind.__name__})"
                )
        self._firsts[type(example)] = example
