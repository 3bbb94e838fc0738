"""Turns a row into an example, once its columns are known."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..._util.arguments import is_integer
from ..._util.limits import check_nesting
from .cells import as_label, as_tags, as_words, filled_text, is_empty
from .chats import (
    NO_PAIR,
    check_takes_chats,
    make_answered_chat,
    make_chat,
    make_instruction,
    make_preference,
)
from .columns import Columns, plain
from .examples import (
    READS_DOCUMENTS,
    Chat,
    Example,
    Instruction,
    Labelled,
    Layout,
    LeftOut,
    Pair,
    Preference,
    Tagged,
    Text,
)
from .messages import holds_messages
from .tokenized import make_tokenized

Row = Mapping[Any, Any]
Builder = Callable[[str, Row], Example | LeftOut]

_SHAPES = {
    "causal-lm": "a mapping, a pair, a list of messages or a string",
    "masked-lm": "a mapping or a string",
    "sequence-classification": "a mapping, or one or two texts and a label",
}
_LISTS = (list, tuple)
_NO_TEXT = LeftOut("whose text is empty")
_NO_LABEL = LeftOut("whose text or label is empty")


def _text(where: str, value: Any) -> Text | LeftOut:
    return Text(where, text) if (text := filled_text(value, "the text")) else _NO_TEXT


def _pair(where: str, source: Any, target: Any) -> Pair | LeftOut:
    source, target = filled_text(source, "the source"), filled_text(target, "the target")
    return Pair(where, source, target) if source and target else NO_PAIR


def _tagged(where: str, words: Any, tags: Any) -> Tagged | LeftOut:
    if is_empty(words) or is_empty(tags):
        return NO_PAIR
    words, tags = as_words(words), as_tags(tags)
    if len(words) != len(tags):
        raise ValueError(f"there are {len(words)} words, but {len(tags)} tags")
    return Tagged(where, words, tags) if words else NO_PAIR


def _labelled(where: str, texts: Sequence[Any], value: Any) -> Labelled | LeftOut:
    label = as_label(value)
    first = filled_text(texts[0], "the text")
    second = filled_text(texts[1], "the second text") if len(texts) > 1 else None
    if label is None or not first or second == "":
        return _NO_LABEL
    return Labelled(where, first, second, label)


def _is_answered_chat(source: Any, target: Any) -> bool:
    """Text that looks like messages may be what a model is to read or write, unless both do."""
    if isinstance(source, str) and isinstance(target, str):
        return source[:1] == "[" and holds_messages(source) and holds_messages(target)
    return any(holds_messages(each) for each in (source, target) if not isinstance(each, str))


def builder_for(columns: Columns, layout: Layout) -> Builder:
    """Returns the function that reads rows with these columns. It runs once for every row."""
    task, kind, roles = layout.task, columns.kind, columns.roles | columns.chat_roles
    names = list(columns.roles.values())

    def fields(row: Row) -> dict[str, Any]:
        return {role: row.get(name) for role, name in roles.items()}

    def chat(where: str, row: Row) -> Example | LeftOut:
        check_takes_chats(task)
        return make_chat(where, fields(row))

    is_text = task != "causal-lm" or plain(names[0]) == "text"

    def text(where: str, row: Row) -> Example | LeftOut:
        value = row.get(names[0])
        is_document = isinstance(value, str) and (is_text or not value.startswith("["))
        if not is_document and holds_messages(value):
            check_takes_chats(task)
            return make_chat(where, {**fields(row), "messages": value})
        return _text(where, value)

    # In a table, these columns hold messages as text even if the other column is plain text.
    expects_messages = kind is Pair and plain(names[1]) in ("chosen", "rejected", "messages")

    def pair(where: str, row: Row) -> Example | LeftOut:
        source, target = row.get(names[0]), row.get(names[1])
        if _is_answered_chat(source, target) or (expects_messages and holds_messages(target)):
            check_takes_chats(task)
            return make_answered_chat(where, fields(row))
        return _pair(where, source, target)

    def labelled(where: str, row: Row) -> Example | LeftOut:
        *texts, label = map(row.get, names)
        return _labelled(where, texts, label)

    builders: dict[type, Builder] = {
        Text: text,
        Pair: pair,
        Chat: chat,
        Labelled: labelled,
        Tagged: lambda where, row: _tagged(where, *map(row.get, names)),
        Instruction: lambda where, row: make_instruction(where, fields(row), task),
        Preference: lambda where, row: make_preference(where, fields(row), task),
    }
    return builders.get(kind, lambda where, row: make_tokenized(where, fields(row), task))


def from_unnamed(where: str, value: Any, task: str) -> Example | LeftOut:
    """Reads a string or a list, whose parts have their roles by position."""
    if isinstance(value, str) and task in READS_DOCUMENTS:
        return _text(where, value)
    if type(value) is LeftOut:
        return value
    size = len(value) if isinstance(value, _LISTS) else None
    if size and not isinstance(value[0], str) and holds_messages(value):
        check_takes_chats(task)
        return make_chat(where, {"messages": value})
    if task == "sequence-classification" and size in (2, 3):
        return _labelled(where, value[:-1], value[-1])
    if task == "token-classification" and size == 2:
        return _tagged(where, *value)
    if task != "masked-lm" and size == 2:
        source, target = value
        if _is_answered_chat(source, target):
            check_takes_chats(task)
            return make_answered_chat(where, {"source": source, "target": target})
        if not isinstance(source, str) and is_integer(source) and is_integer(target):
            raise ValueError('two integers are not a pair of texts; give ids as {"input_ids": ...}')
        return _pair(where, source, target)
    check_nesting("the example", value)
    raise ValueError(
        f"an example for {task} must be {_SHAPES.get(task, 'a mapping or a pair')}"
        f", not a {type(value).__name__}{'' if size is None else f' of {size}'}"
        + ". To learn labels, pass a --task"
        * (task == "masked-lm")
    )
