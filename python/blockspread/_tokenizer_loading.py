"""Makes a `Tokenizer` from a model's files and settings that replace theirs, and saves one."""

# ruff: noqa: SLF001  (a Tokenizer keeps its source and its settings from users)

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ._io.repository import TOKENIZER_FILES, Repository
from ._io.tuned import tokenizer_of
from ._tokenizer import LANGUAGES, Tokenizer, find_language_codes
from ._tokenizer_files import copy_files, files_of, import_transformers, read_tokenizer
from ._util.arguments import listing, suggestion

# A saved tokenizer removes these files of an earlier one. A vocab.txt may be the user's own, and a
# stale one is never read.
REPLACED_FILES = frozenset(TOKENIZER_FILES) - {"vocab.txt"}


def _set_languages(inner: Any, settings: Mapping[str, Any]) -> None:
    codes = find_language_codes(inner)
    for name in LANGUAGES.values():
        if (code := settings.get(name)) is None:
            continue
        if not codes:
            raise ValueError(f"a {type(inner).__name__} has no language codes, so no {name}")
        if code not in codes:
            longer = [each for each in codes if each.startswith(str(code))]
            nearest = f" Did you mean {listing([*map(repr, longer)], 4)}?"
            raise ValueError(
                f"{code!r} is not one of the tokenizer's language codes, which are "
                f"{listing(codes, 6)}.{nearest if longer else suggestion(str(code), codes)}"
            )
        setattr(inner, name, code)


def _load(repository: Repository, settings: Mapping[str, Any]) -> Tokenizer:
    """`settings` replace those of tokenizer_config.json."""
    # The languages are set afterwards, since not every class checks them.
    others = {key: value for key, value in settings.items() if key not in LANGUAGES.values()}
    inner, config, options = read_tokenizer(repository, others)
    inner.chat_template = settings.get("chat_template", inner.chat_template)
    _set_languages(inner, settings)
    tokenizer = Tokenizer(inner, config, repository)
    tokenizer._settings = dict(settings)
    if find_language_codes(inner):
        named = {**options, **settings}
        tokenizer._assumed_languages = tuple(
            side for side, name in LANGUAGES.items() if not named.get(name)
        )
    return tokenizer


def load_from(repository: Repository) -> Tokenizer:
    """The tokenizer beside a model's weights."""
    return _load(repository, {})


def load_tokenizer(
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    src_lang: str | None = None,
    tgt_lang: str | None = None,
) -> Tokenizer:
    """Loads the tokenizer of a model in a folder or on the hub, with transformers' `AutoTokenizer`.

    The vocabulary comes from tokenizer.json, a SentencePiece model, or plain vocabulary files.
    config.json gives the model type, and so the side that is padded. Padding and truncation stored
    in the files are ignored, and code that comes with the model is never run.

    `src_lang` and `tgt_lang` are the language codes of texts and of targets, for a tokenizer that
    marks them, as mBART's, M2M100's and NLLB's do.

    >>> tokenizer = bs.load_tokenizer("google/flan-t5-small")
    >>> ids = model.generate(**tokenizer("Translate to German: Good morning"))
    >>> texts = tokenizer.batch_decode(ids)
    """
    given = {"src_lang": src_lang, "tgt_lang": tgt_lang}
    languages = {name: code for name, code in given.items() if code is not None}
    return _load(tokenizer_of(Repository(source, revision)), languages)


def with_settings(tokenizer: Tokenizer, **settings: Any) -> Tokenizer:
    """The tokenizer as it would be with these entries in its tokenizer_config.json."""
    if settings.items() <= tokenizer._settings.items():
        return tokenizer
    if settings.keys() == {"chat_template"}:  # which changes no token, so no file is read again
        changed = copy.copy(tokenizer)
        vars(changed).pop("_changeable", None)
        changed._inner = copy.copy(tokenizer._inner)
        changed._inner.chat_template = settings["chat_template"]
        changed._settings = {**tokenizer._settings, **settings}
        return changed
    changed = _load(tokenizer._repository, {**tokenizer._settings, **settings})
    changed.padding_side = tokenizer.padding_side
    return changed


def was_given_tokens(tokenizer: Tokenizer) -> bool:
    """Whether `with_settings` has added tokens to those of the files."""
    return "additional_special_tokens" in tokenizer._settings


def from_pipeline(
    pipeline: Any, prefix: list[int], suffix: list[int], repository: Repository
) -> Tokenizer:
    """Wraps a `tokenizers.Tokenizer`, and makes it put these special ids around each text."""
    from tokenizers.processors import TemplateProcessing

    before, after = ([f"id{id}" for id in ids] for ids in (prefix, suffix))
    special = dict(zip(before + after, prefix + suffix, strict=True))
    pipeline.post_processor = TemplateProcessing(
        single=[*before, "$A", *after], special_tokens=list(special.items())
    )
    inner = import_transformers().PreTrainedTokenizerFast(tokenizer_object=pipeline)
    return Tokenizer(inner, {}, repository)


def save_files(source: Tokenizer | Repository, folder: Path) -> list[str]:
    """Copies a tokenizer's files into `folder`, and returns their names."""
    if isinstance(source, Repository):
        return copy_files(files_of(source), folder, {})
    return copy_files(files_of(source._repository, source._inner), folder, source._settings)
