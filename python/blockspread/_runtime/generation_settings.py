"""Resolves `generate`'s settings: from the call, else the model, else transformers' defaults."""

import reprlib
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._core import BeamStopping
from .._util.arguments import flag, integer, number, suggestion
from .._util.limits import BEAMS, TOKENS

_DEFAULTS: dict[str, Any] = {
    "max_new_tokens": None,
    "max_length": None,
    "min_new_tokens": None,
    "min_length": 0,
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "seed": None,
    "num_beams": 1,
    "num_return_sequences": 1,
    "length_penalty": 1.0,
    "early_stopping": False,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": None,
    "renormalize_logits": False,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
    "decoder_start_token_id": None,
}
# Keys of generation_config.json that do not change which tokens come out.
_HARMLESS = {
    "transformers_version",
    # How transformers computes.
    "use_cache",
    "cache_implementation",
    "cache_config",
    "max_cache_len",
    "prefill_chunk_size",
    "compile_config",
    "disable_compile",
    "low_memory",
    # These act only with an assistant model.
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "assistant_confidence_threshold",
    "assistant_lookbehind",
    "target_lookbehind",
    # These act only with return_dict_in_generate.
    "output_scores",
    "output_logits",
    "output_attentions",
    "output_hidden_states",
}
# Unsupported settings that have no effect without do_sample.
_ONLY_FOR_SAMPLING = {"typical_p", "min_p", "top_h", "epsilon_cutoff", "eta_cutoff"}
# transformers' settings that are unsupported, and the value at which each has no effect.
_NOT_COMPUTED: dict[str, Any] = {
    **dict.fromkeys(
        ["typical_p", "num_beam_groups", "encoder_repetition_penalty", "guidance_scale"], 1
    ),
    **dict.fromkeys(
        [
            "suppress_tokens",
            "begin_suppress_tokens",
            "sequence_bias",
            "force_words_ids",
            "forced_decoder_ids",
            "stop_strings",
            "max_time",
            "min_p",
            "top_h",
            "epsilon_cutoff",
            "eta_cutoff",
            "penalty_alpha",
            "diversity_penalty",
            "encoder_no_repeat_ngram_size",
            "exponential_decay_length_penalty",
            "remove_invalid_values",
            "return_dict_in_generate",
        ],
        0,
    ),
}
# Keyed by the value of `early_stopping`.
_BEAM_STOPPING = {
    False: BeamStopping.WHEN_UNLIKELY,
    True: BeamStopping.WHEN_FULL,
    "never": BeamStopping.WHEN_IMPOSSIBLE,
}
_DEFAULT_NEW_TOKENS = 20
_LONGEST = 2**30


def from_model_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a model that has no generation_config.json."""
    settings = {key: value for key, value in config.items() if key in _DEFAULTS | _NOT_COMPUTED}
    if config.get("force_bos_token_to_be_generated"):
        settings["forced_bos_token_id"] = config.get("bos_token_id")
    return settings


def merge(own: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    chosen = {**own, **given}
    ignored = _HARMLESS if chosen.get("do_sample") else _HARMLESS | _ONLY_FOR_SAMPLING
    for key in sorted(chosen.keys() - _DEFAULTS.keys() - ignored):
        if key not in own and key not in _NOT_COMPUTED:
            raise ValueError(f"generate has no setting {key!r}.{suggestion(key, _DEFAULTS)}")
        who = "the call" if key in given else "the model"
        if chosen[key] and chosen[key] != _NOT_COMPUTED.get(key) and not key.startswith("_"):
            raise ValueError(
                f"{who} sets {key} to {chosen[key]!r}, which "
                f"blockspread does not compute; pass {key}=None to generate without it"
                + ", or remove it from generation_config.json"
                * (key not in given)
            )
    if given.get("top_k", 0) is None:
        chosen["top_k"] = 0
    return {
        key: default if chosen.get(key) is None else chosen[key]
        for key, default in _DEFAULTS.items()
    }


def token_id(settings: Mapping[str, Any], key: str, vocabulary: int) -> int:
    """The token id under `key`, or -1 if it is not set."""
    return -1 if settings[key] is None else integer(key, settings[key], 0, vocabulary - 1)


def _as_list(given: Any) -> Any:
    """Turns an array or a tuple into a list, and returns anything else as it is."""
    if isinstance(given, tuple):
        return list(given)
    return given.tolist() if hasattr(given, "tolist") else given


def end_ids(settings: Mapping[str, Any]) -> list[int]:
    given = _as_list(settings.get("eos_token_id"))
    listed = given if isinstance(given, list) else [] if given is None else [given]
    return [integer("eos_token_id", each, 0, _LONGEST) for each in listed]


def _bad_words(settings: Mapping[str, Any], vocabulary: int) -> list[int]:
    """The ids of all the bad words, with a -1 after each word.

    As in transformers, an end id by itself is not banned.
    """
    given, ends = _as_list(settings["bad_words_ids"]), end_ids(settings)
    words = [_as_list(word) for word in given] if isinstance(given, list) else given
    if words is None:
        return []
    if not isinstance(words, list) or not all(isinstance(word, list) and word for word in words):
        raise ValueError(
            "bad_words_ids must be a list of words, each a non-empty list of token ids, "
            f"such as [[7], [8, 9]], not {reprlib.repr(given)}"
        )
    ids: list[int] = []
    for word in words:
        checked = [integer("an id in bad_words_ids", each, 0, vocabulary - 1) for each in word]
        if len(checked) > 1 or checked[0] not in ends:
            ids += [*checked, -1]
    return ids


def pad_id(settings: Mapping[str, Any]) -> int | None:
    pad = settings["pad_token_id"]
    return None if pad is None else integer("pad_token_id", pad, -_LONGEST, _LONGEST)


def filler(settings: Mapping[str, Any]) -> int:
    """The id that pads a finished sequence.

    For beams, transformers takes a pad id of 0 as unset.
    """
    pad, ends = pad_id(settings), end_ids(settings)
    if ends and (pad is None or (pad == 0 and settings["num_beams"] > 1)):
        return ends[0]
    return pad or 0


def _max_length(settings: Mapping[str, Any], prompt: int, max_new: int) -> int:
    if settings["max_new_tokens"] is not None:
        new = integer("max_new_tokens", settings["max_new_tokens"], 1, _LONGEST)
    elif settings["max_length"] is not None:
        new = (
            integer(
                "max_length, which counts the prompt,", settings["max_length"], prompt + 1, _LONGEST
            )
            - prompt
        )
    else:
        new = min(_DEFAULT_NEW_TOKENS, max(max_new - 1, 1))
    if new > max_new:
        raise ValueError(
            f"the model's positions leave room for {max_new} new tokens after this prompt, not "
            f"{new}; shorten the prompt, or pass a lower max_new_tokens"
        )
    return prompt + new


def _positive(settings: Mapping[str, Any], key: str) -> float:
    if number(key, settings[key]) == 0:
        raise ValueError(
            f"{key} must be above 0" + "; do_sample=False is greedy" * (key == "temperature")
        )
    return float(settings[key])


def for_core(
    settings: Mapping[str, Any], vocabulary: int, prompt: int, max_new: int
) -> dict[str, Any]:
    """The core's options.

    `prompt` is the padded prompt length, and `max_new` the limit on new tokens.
    """
    beams = integer("num_beams", settings["num_beams"], 1, BEAMS)
    returned = integer("num_return_sequences", settings["num_return_sequences"], 1, TOKENS)
    sample, stopping = flag("do_sample", settings["do_sample"]), settings["early_stopping"]
    if sample and beams > 1:
        raise ValueError("do_sample=True with num_beams above 1 is not supported; pass num_beams=1")
    if not sample and returned > beams:
        raise ValueError(
            f"num_return_sequences={returned} needs that many beams, or do_sample=True"
        )
    if stopping not in (False, True, "never"):
        raise ValueError(f'early_stopping must be False, True or "never", not {stopping!r}')
    min_length = integer("min_length", settings["min_length"], 0, _LONGEST)
    if settings["min_new_tokens"] is not None:
        min_length = prompt + integer("min_new_tokens", settings["min_new_tokens"], 0, _LONGEST)
    penalty = settings["length_penalty"]
    number(
        "the size of length_penalty", abs(penalty) if isinstance(penalty, int | float) else penalty
    )
    seed = secrets.randbits(64) if settings["seed"] is None else settings["seed"]
    return {
        "beams": beams,
        "returned": returned,
        "max_length": _max_length(settings, prompt, max_new),
        "min_length": min_length,
        "end_ids": np.array(end_ids(settings), np.int64),
        "repetition_penalty": _positive(settings, "repetition_penalty"),
        "banned_ngram": integer(
            "no_repeat_ngram_size", settings["no_repeat_ngram_size"], 0, _LONGEST
        ),
        "bad_words": np.array(_bad_words(settings, vocabulary), np.int64),
        "renormalizes": flag("renormalize_logits", settings["renormalize_logits"]),
        "forced_first": token_id(settings, "forced_bos_token_id", vocabulary),
        "forced_last": token_id(settings, "forced_eos_token_id", vocabulary),
        "sample": sample,
        "temperature": _positive(settings, "temperature") if sample else 1.0,
        "top_p": number("top_p", settings["top_p"], most=1),
        "top_k": integer("top_k", settings["top_k"], 0, _LONGEST),
        "seed": integer("seed", seed, 0, 2**64 - 1),
        "length_penalty": float(penalty),
        "stopping": _BEAM_STOPPING[stopping],
    }
