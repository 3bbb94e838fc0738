"""Resolves the `chat_template` option."""

import os
from pathlib import Path

from .._tokenizer import Tokenizer, chat_template_of, load_tokenizer, vocabulary_of, with_settings
from .._util.arguments import listing
from ..errors import CheckpointError

NO_TEMPLATE = (
    "the model has no chat template; pass --chat-template with a Jinja file, or with a model that "
    "has the same tokenizer and a template"
)


def _borrowed(tokenizer: Tokenizer, source: str) -> str | dict[str, str]:
    """Another model's template. Its end tokens must be tokens here too."""
    try:
        other = load_tokenizer(source)
    except CheckpointError as error:
        raise ValueError(f"chat_template is no file, template or model: {error}") from error
    if other.chat_template is None:
        raise ValueError(f"{source} has no chat template")
    if missing := sorted(
        chat_template_of(other).end_tokens.keys() - vocabulary_of(tokenizer).keys()
    ):
        raise ValueError(
            f"the chat template of {source} ends a turn with {listing(missing)}, which the model's "
            f"tokenizer lacks. If {source} has the same tokenizer apart from such tokens, pass "
            f"--tokenizer {source} --resize-token-embeddings"
        )
    return other.chat_template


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
    return with_settings(tokenizer, chat_template=_borrowed(tokenizer, text))
