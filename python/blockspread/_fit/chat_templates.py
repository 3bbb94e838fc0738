"""Resolves the `chat_template` option."""

import os
from pathlib import Path
from typing import Any

from .._tokenizer import Tokenizer, all_special_ids, chat_template_of, token_of, vocabulary_of
from .._tokenizer_loading import load_tokenizer, with_settings
from ..errors import CheckpointError

NO_TEMPLATE = (
    "the model has no chat template; pass --chat-template with a Jinja file, or with a model that "
    "has one"
)


def _borrowing(tokenizer: Tokenizer, source: str) -> Tokenizer:
    """Takes another model's template, and adds the special tokens that it writes around turns."""
    try:
        other = load_tokenizer(source)
    except CheckpointError as error:
        raise ValueError(
            f"--chat-template takes a Jinja file, a template's text or a model, but {source!r} is "
            f"no file and could not be opened as a model: {error}"
        ) from error
    if other.chat_template is None:
        raise ValueError(f"{source} has no chat template")
    settings: dict[str, Any] = {"chat_template": other.chat_template}
    known = vocabulary_of(tokenizer)
    # A token that the template writes as bos_token or eos_token will be the model's own.
    spelt = (t for t in chat_template_of(other).written_tokens() if t in str(other.chat_template))
    if new := [token for token in spelt if token not in known]:
        kept = [token_of(tokenizer, id) for id in all_special_ids(tokenizer)]
        settings["additional_special_tokens"] = kept + new
    return with_settings(tokenizer, **settings)


def with_template(tokenizer: Tokenizer, option: str | os.PathLike[str] | None) -> Tokenizer:
    """The tokenizer with the template that the option names. None and "auto" name its own."""
    if option is None or option == "auto":
        if tokenizer.chat_template is None:
            raise ValueError(NO_TEMPLATE)
        return tokenizer
    text = os.fspath(option)
    if "{{" in text:
        return with_settings(tokenizer, chat_template=text)
    path = Path(text).expanduser()
    if path.is_file() or path.suffix in (".jinja", ".j2", ".jinja2"):
        return with_settings(tokenizer, chat_template=path.read_text(encoding="utf-8-sig"))
    return _borrowing(tokenizer, text)
