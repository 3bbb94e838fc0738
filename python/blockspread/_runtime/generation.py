"""Checks a call of `generate`, and hands it to the core."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._devices.inputs import check_positions, shape_of
from .._devices.tensor import Tensor
from .._loading.family import Family
from .._util.arguments import flag
from .._util.limits import TOKENS
from . import generation_settings, global_batch, stop_strings, tracing
from .batches import Batch, read_batch, read_rows
from .generation_record import GenerateOutput, Record
from .placed_model import PlacedModel
from .state import ModelState


def _check_not_empty(mask: NDArray[np.bool_] | None) -> None:
    if mask is not None and not mask.any(1).all():
        raise ValueError(f"row {mask.any(1).argmin()} is an empty prompt: its mask is all zeros")


def decoder_prompt(
    family: Family, rows: int, given: Any, settings: Mapping[str, Any]
) -> NDArray[np.int64]:
    """The start token followed by any given ids.

    It is not added if the ids already begin with it.
    """
    key = "bos_token_id" if settings["decoder_start_token_id"] is None else "decoder_start_token_id"
    start = generation_settings.token_id(settings, key, family.vocabulary)
    if given is None and start < 0:
        raise ValueError("the model has no decoder_start_token_id; pass one to generate")
    if given is None:
        return np.full((rows, 1), start, np.int64)
    ids = read_rows(given, "decoder_input_ids")
    return ids if start < 0 or (ids[:, 0] == start).any() else np.insert(ids, 0, start, axis=1)


def _read_prompts(
    family: Family, input_ids: Any, mask: Any, decoder_input_ids: Any, settings: Mapping[str, Any]
) -> Batch:
    # An encoder-decoder generates from a start token for each row, whatever the source's length.
    axes = 1 if family.task == "seq2seq" else None
    check_positions("input_ids", math.prod(shape_of(input_ids)[:axes]), TOKENS)
    check_positions("decoder_input_ids", math.prod(shape_of(decoder_input_ids)), TOKENS)
    if family.task == "seq2seq":
        input_ids = read_rows(input_ids, "input_ids")
        decoder_input_ids = decoder_prompt(family, len(input_ids), decoder_input_ids, settings)
    batch = read_batch(
        family,
        input_ids=input_ids,
        attention_mask=mask,
        labels=None,
        decoder_input_ids=decoder_input_ids,
    )
    pad = generation_settings.pad_id(settings)
    if (
        family.task == "causal-lm"
        and mask is None
        and pad not in (None, *generation_settings.end_ids(settings))
    ):
        batch = dataclasses.replace(batch, target_mask=batch.target_ids != pad)

    _check_not_empty(batch.source_mask)
    _check_not_empty(batch.target_mask)
    if batch.target_mask is not None and not batch.target_mask[:, -1].all():
        raise ValueError(
            f"row {batch.target_mask[:, -1].argmin()} of the prompts ends in padding; this model "
            "continues its prompt, so pad on the left, with tokenizer.padding_side = 'left'"
        )
    return batch


def read_settings(state: ModelState, given: Mapping[str, Any]) -> dict[str, Any]:
    """Merges a call's settings with the model's own."""
    family = state.definition.family
    if not family.generates:
        raise ValueError(f"a model whose task is {family.task!r} cannot generate")
    return generation_settings.merge(state.generation_config, given)


def options_for_core(state: ModelState, settings: Mapping[str, Any]) -> dict[str, Any]:
    vocabulary = state.definition.family.vocabulary
    return generation_settings.for_core(settings, vocabulary) | stop_strings.for_core(
        settings["stop_strings"], settings["tokenizer"], state.repository, vocabulary
    )


def join_ranks(
    state: ModelState,
    placed: PlacedModel,
    call: str,
    options: Mapping[str, Any],
    inputs: global_batch.Arrays,
) -> tuple[dict[str, Any], int]:
    """Returns the options that this rank runs with, and the rows on earlier replicas.

    A pipeline's processes must have the same options and inputs.
    """
    own, runs_base = dict(options), state.runs_base()
    seed = own.pop("seed")
    same = {**placed.identity, "being inside disable_adapter()": runs_base}
    joined = global_batch.join(state.group, call, inputs, seed=seed, same=same, settings=own)
    return own | {"seed": joined.pipeline_seed, "without_adapters": runs_base}, joined.rows_before


class Generation:
    """One call of `generate`, with every argument checked."""

    def __init__(
        self,
        state: ModelState,
        input_ids: Any,
        attention_mask: Any,
        decoder_input_ids: Any,
        streamer: Any,
        given_settings: Mapping[str, Any],
    ) -> None:
        family, settings = state.definition.family, read_settings(state, given_settings)
        self._batch = _read_prompts(family, input_ids, attention_mask, decoder_input_ids, settings)
        width, mask = self._batch.target_ids.shape[1], self._batch.target_mask
        longest = width if mask is None else width - int(mask.argmax(1).min())
        self._steps = generation_settings.step_limits(settings, width, longest, family.positions)
        options = self._options = options_for_core(state, settings)
        self._length = width + self._steps[1]
        sequences = len(self._batch.target_ids) * max(options["beams"], options["returned"])
        if sequences * self._length > TOKENS:
            raise ValueError(
                f"{sequences} sequences of {self._length} tokens are too many to generate "
                f"at once: the most is {TOKENS:,} tokens. Lower max_new_tokens, num_beams, "
                "num_return_sequences or the number of prompts"
            )
        self._filler = generation_settings.filler(settings)
        self._streamer = streamer
        if streamer is not None and self._options["beams"] > 1:
            raise ValueError("a streamer needs num_beams=1: beam search can revise earlier tokens")
        self.record = None
        if flag("return_dict_in_generate", settings["return_dict_in_generate"]):
            rows, shape = len(self._batch.target_ids), (self._steps[1], family.vocabulary)
            self.record = Record(settings, rows, options["beams"], options["returned"], shape)

    def describe_work(self) -> dict[str, Any]:
        """Returns the call as a `Workload`'s fields."""
        batch, beams = self._batch, self._options["beams"]
        rows, width = batch.target_ids.shape
        return {
            "batch_size": rows,
            "seq_len": width if batch.source_ids is None else batch.source_ids.shape[1],
            "optimizer": None,
            "max_new_tokens": self._steps[1],
            "num_beams": max(beams, self._options["returned"]),
        }

    def run(self, state: ModelState, placed: PlacedModel) -> NDArray[np.int64]:
        prompts = self._batch.target_ids.repeat(self._options["returned"], axis=0)
        shape = len(prompts), self._length
        sequences, streamer = np.full(shape, self._filler, np.int64), self._streamer

        def on_token(length: int) -> None:
            streamer.put(sequences[:, length - 1].copy())

        inputs = global_batch.Arrays(
            len(self._batch.target_ids), (*self._batch.arrays(), np.array(self._steps))
        )
        options, first_row = join_ranks(state, placed, "generate", self._options, inputs)
        if streamer is not None:
            streamer.put(prompts)
        length, spans = placed.core.generate(
            sequences,
            self._batch.arrays(),
            options,
            self._steps,
            first_row,
            record=None if self.record is None else self.record.for_core(),
            on_token=None if streamer is None else on_token,
            trace=tracing.detail(placed),
        )
        tracing.record_call(placed, spans)
        return sequences[:, :length].copy()


def generate(
    state: ModelState,
    input_ids: Any,
    attention_mask: Any,
    decoder_input_ids: Any,
    streamer: Any,
    settings: dict[str, Any],
) -> Tensor | GenerateOutput:
    """See `Model.generate`."""
    try:
        call = Generation(state, input_ids, attention_mask, decoder_input_ids, streamer, settings)
        with (
            state.on_devices() as placed,
            state.advising(placed, call.describe_work()),
            placed.running(),
        ):
            ids = call.run(state, placed)
            sequences = placed.deliver_from_host(ids)
            if call.record is None:
                return sequences
            return call.record.output(sequences, placed.deliver_from_host)
    finally:
        if streamer is not None:
            streamer.end()  # otherwise a reader on another thread would wait for ever
