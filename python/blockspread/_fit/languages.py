"""Tells a multilingual model its languages: by the tokenizer's codes, or by an embedding."""

from typing import Any

from .._loading.family import Family
from .._tokenizer import Tokenizer, language_codes, language_of, special_ids
from .._tokenizer_loading import with_settings
from .._util.arguments import listing, suggestion
from ..errors import warn


def with_languages(
    tokenizer: Tokenizer,
    source: str | None,
    target: str | None,
    *,
    needs_target: bool,
    stored_too: bool = False,
) -> Tokenizer:
    """The tokenizer for these languages, if it marks languages at all.

    With `stored_too`, the languages in the tokenizer's files serve as defaults.
    """
    if not (codes := language_codes(tokenizer)):
        return tokenizer
    languages = {"source": source, "target": target} if needs_target else {"source": source}
    if missing := [
        f"--{side}-lang"
        for side, code in languages.items()
        if not (code or language_of(tokenizer, is_target=side == "target", stored_too=stored_too))
    ]:
        raise ValueError(
            f"the tokenizer marks each text with its language; pass {' and '.join(missing)}. Its "
            f"codes are {listing(codes, 6)}"
        )
    settings = {"src_lang": source, "tgt_lang": target if needs_target else None}
    return with_settings(tokenizer, **{name: code for name, code in settings.items() if code})


def generation_settings_for(family: Family, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """The settings that make the decoder start as it does in training, with the target language."""
    if family.task != "seq2seq" or tokenizer is None or not language_codes(tokenizer):
        return {}
    opening, closing = special_ids(tokenizer, is_target=True)
    start = {"decoder_start_token_id": closing[-1]} if family.starts_with_last else {}
    return {"forced_bos_token_id": opening[0] if opening else None, **start}


def language_id(family: Family, language: str | None) -> int | None:
    """The language's row in the model's embedding of languages, if the model has one."""
    if not family.languages:
        return None
    ids = family.text_config.get("lang2id") or {str(id): id for id in range(family.languages)}
    if language is None:
        warn(
            "the model embeds each token's language, but is trained without one; pass "
            f"--source-lang with one of {listing([*ids])}"
        )
        return None
    if language not in ids:
        raise ValueError(
            f"{language!r} is not one of the model's languages, which are {listing([*ids])}."
            f"{suggestion(language, ids)}"
        )
    return int(ids[language])
