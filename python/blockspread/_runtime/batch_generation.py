"""Checks a call of `generate_batch`, hands it to the core, and shows its progress."""

import functools
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._loading.family import Family
from .._util.arguments import flag, integer
from .._util.audience import progress_bar
from . import generation, generation_settings, global_batch, tracing
from .prompts import read_prompts
from .state import ModelState
from .token_rules import as_list

_LARGEST_BOUND = 2**30  # no call can have more rows or cache tokens at once
_BAR: dict[str, Any] = {"desc": "generating", "unit": " prompts", "smoothing": 0}


def _step_limits(
    family: Family, settings: Mapping[str, Any], lengths: list[int], skipped: set[int]
) -> NDArray[np.int32]:
    """The fewest and the most new tokens, as [2, prompts]. A skipped prompt has zeros."""
    given = as_list(settings["max_new_tokens"])
    is_listed = isinstance(given, Iterable) and not isinstance(given, str)
    each = list(given) if is_listed else [given] * len(lengths)
    if len(each) != len(lengths):
        raise ValueError(
            f"max_new_tokens has {len(each)} numbers, but there are {len(lengths)} prompts"
        )

    @functools.cache
    def limits(length: int, new: int | None) -> tuple[int, int]:
        own = {**settings, "max_new_tokens": new}
        return generation_settings.step_limits(own, length, length, family.positions)

    found = np.zeros((2, len(lengths)), np.int32)
    for index, (length, new) in enumerate(zip(lengths, each, strict=True)):
        if index in skipped:
            continue
        name = f"max_new_tokens[{index}]" if is_listed else "max_new_tokens"
        most = integer(name, new, 1) if is_listed or new is not None else None
        try:
            found[:, index] = limits(1 if family.task == "seq2seq" else length, most)
        except ValueError as error:
            raise ValueError(f"prompts[{index}] cannot be run: {error}") from None
    return found


def _refuse_generates_own(given: Mapping[str, Any]) -> None:
    """The model's own values of these settings are ignored, since they change no token."""
    for key in ("return_dict_in_generate", "output_scores", "output_logits", "streamer"):
        if given.get(key):
            raise ValueError(
                f"generate_batch returns only each prompt's tokens, so it does not take {key}; "
                "call generate for that"
            )
    if "decoder_input_ids" in given:
        raise ValueError("generate_batch takes no decoder_input_ids; call generate for that")
    if "batch_size" in given:
        raise ValueError(
            "generate_batch has no batch_size, since prompts start as others end; max_rows limits "
            "how many run at once"
        )


class BatchGeneration:
    """One call of `generate_batch`, with every argument checked."""

    def __init__(
        self,
        state: ModelState,
        prompts: Any,
        skip: Any,
        bounds: Mapping[str, Any],
        given_settings: Mapping[str, Any],
    ) -> None:
        _refuse_generates_own(given_settings)
        given_settings = dict(given_settings)
        mask = given_settings.pop("attention_mask", None)
        if prompts is None:
            prompts = given_settings.pop("input_ids", None)
        family, settings = state.definition.family, generation.read_settings(state, given_settings)
        self._state, self._options = state, generation.options_for_core(state, settings)
        rows, cache_tokens = (
            0 if bound is None else min(integer(name, bound, 1), _LARGEST_BOUND)
            for name, bound in bounds.items()
        )
        self._bounds = rows, cache_tokens
        self._decoder_start = 0
        if family.task == "seq2seq":
            self._decoder_start = generation.decoder_prompt(family, 1, None, settings).item()
        fillers = {generation_settings.pad_id(settings), *generation_settings.end_ids(settings)}
        vocabulary = family.source_vocabulary or family.vocabulary
        self._ids, self._starts, self._skipped = read_prompts(
            prompts, mask, skip, vocabulary, [id for id in fillers if id is not None]
        )
        self._lengths: list[int] = np.diff(self._starts).tolist()
        self._steps = _step_limits(family, settings, self._lengths, self._skipped)

    def _describe_work(self) -> dict[str, Any]:
        """Returns the largest prompt as a `Workload`'s fields."""
        slots = max(self._options["beams"], self._options["returned"])
        sizes = zip(self._lengths, self._steps[1].tolist(), strict=True)
        length, new = max(
            (size for size in sizes if size[1]),
            key=lambda size: size[0] + slots * size[1],
            default=(1, 1),
        )
        work = {"batch_size": 1, "seq_len": length, "max_new_tokens": new, "num_beams": slots}
        return work | {"optimizer": None}

    def run(self, on_result: Callable[[int, Any], object] | None, progress: bool) -> list[Any]:
        if on_result is not None and not callable(on_result):
            raise TypeError(f"on_result must be a function, not {reprlib.repr(on_result)}")
        state, prompts = self._state, (self._ids, self._starts)
        results: list[Any] = [None] * len(self._lengths)
        counts = {"total": len(results), "initial": len(self._skipped)}
        with (
            state.on_devices() as placed,
            state.advising(placed, self._describe_work()),
            placed.running(),
            progress_bar(flag("progress", progress), **_BAR, **counts) as bar,
        ):

            def report(index: int, answers: list[list[int]]) -> None:
                results[index] = answers if len(answers) > 1 else answers[0]
                if on_result is not None:
                    on_result(index, results[index])
                if bar is not None:
                    bar.update()

            others = np.array([*self._bounds, self._decoder_start])
            inputs = global_batch.Arrays(len(results), (*prompts, self._steps, others))
            options, _ = generation.join_ranks(
                state, placed, "generate_batch", self._options, inputs
            )
            steps = self._steps[0], self._steps[1]
            spans = placed.core.generate_batch(
                prompts,
                options,
                steps,
                self._decoder_start,
                self._bounds,
                report,
                tracing.detail(placed),
            )
            tracing.record_call(placed, spans)
        return results
