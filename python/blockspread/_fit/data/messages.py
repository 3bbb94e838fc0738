"""Rewrites OpenAI's, ShareGPT's and TRL's messages and tools as chat templates take them."""

import itertools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..._util.arguments import listing, suggestion
from ..._util.limits import check_nesting
from .cells import as_list, as_text, is_empty, parse
from .examples import Message

_SPEAKERS = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
}
# In ShareGPT, the content of these turns is the call.
_CALLS = ("function_call", "tool_call")
_ROLES = _SPEAKERS | dict.fromkeys(_CALLS, "assistant")
# The fields that can say that a turn is not to be learnt.
_WEIGHTS = ("weight", "loss", "loss_mask", "train", "training")
_TEXT_PARTS = ("text", "input_text", "output_text")
_KEYS = re.compile(r"""['"](role|content|tool_calls|from|value)\\?['"]\s*:""", re.IGNORECASE)
_OPENING = re.compile(r"""\s*(\[\s*['"]?)?\{""")
_ALIASES = {"role": ("role", "from"), "content": ("content", "value", "text")}


def _are_a_messages_keys(names: Iterable[Any]) -> bool:
    keys = {str(name).lower() for name in names}
    return any(
        keys >= each for each in ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
    )


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and _are_a_messages_keys(value)


def holds_messages(value: Any) -> bool:
    """Whether the value is a message or a list of messages, either perhaps written as text."""
    if isinstance(value, str):
        return bool(_OPENING.match(value)) and _are_a_messages_keys(_KEYS.findall(value))
    items = value.tolist() if hasattr(value, "tolist") else value
    first = items[0] if isinstance(items, list | tuple) and items else items
    return holds_messages(first) if isinstance(first, str) else is_message(first)


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column the fields of all the others, as nulls."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list | tuple) else value


def _structure(value: Any, name: str) -> Any:
    """Reads a value that may have been written as text. A null in JSON text is meant, and stays."""
    is_json = False
    if isinstance(value, str):
        try:
            value, is_json = json.loads(value), True
        except (ValueError, RecursionError):
            value = parse(value, name)
    check_nesting(name, value)
    return value if is_json else _without_nulls(value)


def as_object(value: Any, name: str) -> dict[str, Any]:
    found = _structure(value, name)
    if not isinstance(found, dict):
        raise ValueError(f"{name} must be an object, not {type(found).__name__}")
    return found


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    found = _structure(value, name)
    items = found if isinstance(found, list) else [found]
    return [each if isinstance(each, dict) else as_object(each, name) for each in items]


def _wrapped(function: dict[str, Any]) -> dict[str, Any]:
    """ShareGPT gives a function, or a call of one, without the object that templates expect."""
    if "function" in function:
        return function
    if "name" not in function or function.get("type", "function") != "function":
        return function
    outer: dict[str, Any] = {
        name: function.pop(name) for name in ("id", "type") if name in function
    }
    return {**outer, "type": "function", "function": function}


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    match tool := _wrapped(tool):
        case {"function": {"parameters": str(written)} as function}:
            function["parameters"] = as_object(written, "a tool's parameters")
    return tool


def as_tools(value: Any) -> list[dict[str, Any]]:
    return [*map(_tool, _objects(value, "each tool"))]


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    call = _wrapped(call)
    function = call.get("function")
    if not isinstance(function, dict) or "name" not in function:
        raise ValueError("a tool call must have its function's name")
    arguments = function.get("arguments")
    if not isinstance(arguments, dict):
        arguments = {} if is_empty(arguments) else as_object(arguments, "a call's arguments")
    return {**call, "function": {**function, "arguments": arguments}}


def _is_part(value: Any) -> bool:
    kind = value.get("type") if isinstance(value, dict) else None
    return isinstance(kind, str) and (
        kind in _TEXT_PARTS or any(each in kind for each in ("image", "audio", "video"))
    )


def _part_text(part: Any) -> str:
    if not isinstance(part, dict):
        return as_text(part, "a part of the content")
    if (kind := part.get("type", "text")) not in _TEXT_PARTS:
        raise ValueError(f"the content has a part of type {kind!r}; only text can be learnt")
    return as_text(part.get("text"), "a part's text")


def _content(value: Any, role: str) -> str:
    if not isinstance(value, str):
        if value is None:
            return ""
        is_parts = isinstance(value, list) and value and all(map(_is_part, value))
        if role == "tool" and not is_parts:
            value = json.dumps(value, ensure_ascii=False)
        elif isinstance(value, list):
            value = "".join(map(_part_text, value))
    return as_text(value, "the content")


def _is_learnt(fields: dict[str, Any]) -> bool:
    marks = {name: fields.pop(name) for name in _WEIGHTS if name in fields}
    for name, mark in marks.items():
        if mark not in (0, 1):
            raise ValueError(f"{name} must be 0 or 1, or false or true, not {mark!r}")
    return all(marks.values())


def _message(value: Any) -> Message:
    if type(value) is dict and len(value) == 2:  # most messages, which need few of the steps below
        role = value.get("role") or value.get("from")
        content = value.get("content") or value.get("value")
        if type(role) is str and type(content) is str and role in _SPEAKERS:
            return {"role": _SPEAKERS[role], "content": as_text(content, "the content")}
    fields = {name: each for name, each in as_object(value, "it").items() if each is not None}
    spellings = {str(name).lower(): name for name in fields}
    for name, aliases in _ALIASES.items():
        if found := [spellings[each] for each in aliases if each in spellings]:
            fields[name] = fields.pop(found[0])
    if "role" not in fields:
        raise ValueError(f"it has no 'role' or 'from', only {listing([*map(repr, fields)])}")
    given = as_text(fields.pop("role"), "the role").strip().lower()
    if given not in _ROLES:
        raise ValueError(
            f"the role {given!r} is not system, user, assistant or tool.{suggestion(given, _ROLES)}"
        )
    calls = [fields.pop(name, None) for name in ("tool_calls", "function_call")]
    if given in _CALLS:
        calls.append(fields.pop("content", None))
    role = _ROLES[given]
    message: Message = {"role": role, "content": _content(fields.pop("content", None), role)}
    for each in itertools.filterfalse(is_empty, calls):
        message.setdefault("tool_calls", []).extend(map(_tool_call, _objects(each, "a tool call")))
    if not _is_learnt(fields):
        message["weight"] = 0
    return message | fields


def as_messages(value: Any, name: str) -> list[Message]:
    """Reads a list of messages or a single message, either of which may be written as text."""
    if isinstance(value, str) and _OPENING.match(value):
        value = parse(value, name)
    if not isinstance(value, list):
        value = [value] if isinstance(value, Mapping) else as_list(value, name)
    messages = []
    for number, each in enumerate(value, 1):
        try:
            messages.append(_message(each))
        except ValueError as error:
            raise ValueError(f"message {number} of {name}: {error}") from error
    return messages
