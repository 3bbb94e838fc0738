"""Reads one field's value as text, a list, tags or a label."""

import ast
import contextlib
import decimal
import json
import math
import numbers
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from ..._util.arguments import is_integer
from ..._util.limits import check_nesting

# The tokens of a value as Python or NumPy prints it. A string may lack its closing quote, so that
# a broken cell is scanned only once.
_TOKEN = re.compile(
    r"""'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?|,\s*dtype=[^)]*|[\w.+-]+\(?|\S""", re.DOTALL
)
_NUMPY_CALL = re.compile(r"(array|np\.\w+)\(")
_LIST_OF_WORDS = re.compile(
    r"""\s*\[((np\.str_\()?['"].*['"]\)?|-?\d+(, *-?\d+)*|)\]\s*""", re.DOTALL
)
_LIST = re.compile(r"\s*\[.*\]\s*", re.DOTALL)
_LIST_OF_NUMBERS = re.compile(r"\s*\[\s*(np\.\w+\()?-?\d.*\]\s*", re.DOTALL)
_TAG_NUMBER = re.compile(r"-100|[0-9]{1,9}")


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, list | tuple):
        return all(map(_is_blank, value))
    if isinstance(value, Mapping):
        return all(map(_is_blank, value.values()))
    if getattr(value, "size", None) == 0:
        return True
    return value is None or (isinstance(value, float) and math.isnan(value))  # as pandas has it


def is_empty(value: Any) -> bool:
    """Whether there is nothing in the value but spaces, nulls and empty containers."""
    if value is None or isinstance(value, str):
        return not value or value.isspace()
    try:
        return _is_blank(value)
    except RecursionError:
        check_nesting("the example", value)
        raise


def as_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        if isinstance(value, numbers.Real | decimal.Decimal) and not isinstance(value, bool):
            return str(value)
        raise ValueError(f"{name} must be text, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} holds {value[error.start]!r}, half of a character") from error
    return value


def filled_text(value: Any, name: str) -> str:
    """The value as text, or "" if it is empty."""
    if type(value) is str and value.isascii():
        return "" if value.isspace() else value
    return "" if is_empty(value) else as_text(value, name)


def _as_python(cell: str, name: str) -> str:
    """Rewrites NumPy's printing, which has calls such as array(...) and no commas, as a literal."""
    tokens = ["("]
    for token in _TOKEN.findall(cell):
        if token == "...":
            raise ValueError(
                f"NumPy left out the middle of {name} as '...' when it was saved. Save the data "
                "as JSON Lines or Parquet"
            )
        if token[0] == "," and len(token) > 1:  # the dtype
            continue
        if tokens[-1] not in "[{(,:" and token not in "]}),:":
            tokens.append(",")
        tokens.append("(" if _NUMPY_CALL.fullmatch(token) else "None" if token == "nan" else token)
    return "".join(tokens[1:])


def parse(cell: str, name: str) -> Any:
    """Reads a list or a dict that was written as text by JSON, Python or NumPy."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell)
    literal = _as_python(cell, name)
    try:
        return ast.literal_eval(literal)
    # Python's parser raises RecursionError or MemoryError if an expression is too deep.
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(
            f"{name} is not written as JSON or Python would write it: {cell.strip()[:40]!r}"
        ) from error


def as_list(value: Any, name: str) -> list[Any]:
    """Reads a list, an array, or a list that was written as text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parse(value, name)
    items = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(items, list | tuple):
        raise ValueError(f"{name} must be a list, not {type(value).__name__}")
    return list(items)


def as_words(value: Any) -> list[str]:
    """Text is split at spaces, unless it is a list. A sentence may start with a bracket too."""
    if isinstance(value, str):
        cell, value = value, value.split()
        if _LIST_OF_WORDS.fullmatch(cell):
            with contextlib.suppress(ValueError):
                value = as_list(cell, "the words")
    return [as_text(word, "each word") for word in as_list(value, "the words")]


def _tag(value: Any) -> str | int:
    if isinstance(value, str) and value.strip():
        return int(value) if _TAG_NUMBER.fullmatch(value) else value.strip()
    if not is_integer(value):
        raise ValueError(f"a tag must be a name or an integer, not {value!r}")
    return int(value)


def as_tags(value: Any) -> list[str | int]:
    if isinstance(value, str):
        is_list = _LIST_OF_NUMBERS.fullmatch(value) or _LIST_OF_WORDS.fullmatch(value)
        value = value if is_list else value.split()
    return [_tag(tag) for tag in as_list(value, "the tags")]


def _label_text(value: Any) -> str:
    if not isinstance(value, str | numbers.Real | decimal.Decimal) or is_empty(value):
        raise ValueError(f"a label must be a name, a number or a list of them, not {value!r}")
    return unicodedata.normalize("NFC", as_text(str(value), "the label").strip())


def as_label(value: Any) -> str | tuple[str, ...] | None:
    """Returns None for a missing label. An empty list says that no class applies."""
    if type(value) is int:
        return str(value)
    if isinstance(value, str):
        if "[" in value and _LIST.fullmatch(value):
            value = as_list(value, "the label, which looks like a list,")
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        items = (each.item() if hasattr(each, "item") else each for each in value)
        # Booleans in a list say which classes apply, and are not the classes' names.
        return tuple(_label_text(int(each) if isinstance(each, bool) else each) for each in items)
    return None if is_empty(value) else _label_text(value)
