"""`Model`: the object that users hold."""

import contextlib
import functools
import os
import secrets
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from . import _arguments, _inputs, _trace
from ._checkpoints.blueprint import Blueprint
from ._checkpoints.repository import Repository
from ._generation import Generation
from ._generation_settings import from_model_config
from ._output import Output, make_output
from ._plan import Plan
from ._sizes import format_size
from ._spread import Spread
from ._tensor import Tensor
from .errors import OutOfMemoryError

# The numbers are those of bs_schedule_kind.
_SCHEDULES = {"auto": 2, "naive": 0, "gpipe": 1, "1f1b": 2}
_live_models: "weakref.WeakSet[Model]" = weakref.WeakSet()


@dataclass(frozen=True)
class Block:
    """A transformer block. Its `device` is None until the model has been spread."""

    name: str
    device: str | None


class Model:
    """A transformer whose blocks can be spread over devices. `load` and `init` make one.

    >>> model = bs.load("google/flan-t5-small").spread_on_devices(["cpu", "cpu"])
    >>> float(model(input_ids, attention_mask=mask, labels=labels).loss)
    """

    def __init__(
        self, blueprint: Blueprint, name: str, repository: Repository | None = None
    ) -> None:
        self._repository = repository
        self._blueprint = blueprint
        self._name = name
        self._spread: Spread | None = None
        self._closed = False
        self._lock = threading.RLock()
        self._training = False
        self._seed = secrets.randbits(64)
        self._dropout_steps = 0
        # The state of optimizers that are gone. A finalizer cannot take the lock, so it waits here.
        self._abandoned_planes: list[int] = []
        _live_models.add(self)

    def __repr__(self) -> str:
        state = "closed" if self._closed else "not spread yet"
        if self._spread:
            state = "on " + ", ".join(map(str, self._spread.names))
        return f"<blockspread.Model {self._name}, {state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a model cannot be copied or pickled; "
            "use bs.load(model.state_dict(), config=model.config)"
        )

    @property
    def config(self) -> dict[str, Any]:
        """A copy of the config, with every default filled in."""
        return dict(self._blueprint.family.config)

    # Placement

    def spread_on_devices(
        self,
        devices: Any = None,
        *,
        device_map: Any = "auto",
        max_memory: Any = None,
        output_device: Any = None,
        transport: str = "auto",
    ) -> "Model":
        """Places the model on `devices` (by default every GPU, else the CPU), and returns it.

        Calling it again moves the model, with its gradients and optimizer state. If that fails,
        the model stays where it was.

        `device_map` is "auto" (the fastest split that fits), "even", "balanced" (by weight bytes),
        ``{"encoder": 0, "decoder": 1}`` or ``{0: [0, 1, 2], 1: [3, 4, 5]}``. `max_memory` is a
        hard cap such as "20GiB", for all the devices or in a dict for each. Results arrive on the
        first device, on `output_device`, or with "last" where they were computed. `transport` is
        "auto", "peer" (insist on direct copies between GPUs) or "host" (never try them).

        >>> model.spread_on_devices([0, 1], device_map="balanced")
        """
        with self._locked():
            old = self._spread
            self._spread = Spread(
                self._blueprint, old, devices, device_map, max_memory, output_device, transport
            )
            self._blueprint.sources = {}
            if old:
                old.close()
        return self

    def get_block_list(self) -> list[Block]:
        """The transformer blocks in running order, encoder first."""
        placed = self._spread.plan.device_map if self._spread else {}
        units = self._blueprint.graph.units()
        return [Block(name, placed.get(name)) for name, kind in units if kind == "block"]

    @property
    def plan(self) -> Plan:
        """The placement in force. It prints as a table."""
        with self._on_devices() as spread:
            return spread.plan

    @property
    def device_map(self) -> dict[str, str]:
        """Module name to device, for the blocks and for everything else."""
        return dict(self.plan.device_map)

    hf_device_map = device_map

    def peak_bytes(self) -> dict[str, int]:
        """The most bytes that each device has held since the model was spread on it."""
        with self._on_devices() as spread:
            pairs = zip(spread.names, spread.devices, strict=True)
            return {str(name): device.peak_bytes for name, device in pairs}

    def close(self) -> None:
        """Frees the devices at once. Results stay valid; the model cannot be used again."""
        with self._lock:
            if self._spread:
                self._spread.close()
            self._spread, self._closed, self._blueprint.sources = None, True, {}

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # Running

    @property
    def training(self) -> bool:
        return self._training

    def train(self, seed: int | None = None) -> "Model":
        """Turns dropout on. A `seed` restarts its masks, which are the same on any devices.

        As in PyTorch, ``train(False)`` is `eval`.
        """
        if seed is not None and not isinstance(seed, bool):
            self._seed, self._dropout_steps = _arguments.integer("seed", seed, 0), 0
        self._training = seed is not False
        return self

    def eval(self) -> "Model":
        """Turns dropout off, as it is after loading."""
        return self.train(False)

    def forward(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        labels: Any = None,
        decoder_input_ids: Any = None,
        decoder_attention_mask: Any = None,
        position_ids: Any = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        label_weights: Any = None,
        num_items_in_batch: Any = None,
        reduction: str = "mean",
        micro_batches: int | None = None,
        return_logits: bool = True,
        output_hidden_states: bool = False,
    ) -> Output:
        """Computes the logits and the last hidden states, and the loss if there are labels.

        Inputs are NumPy arrays, DLPack tensors on any device, or nested lists, of the shape [rows,
        length]. Padding is not computed, and holds zeros in the results. `label_weights` scales
        each label's term, and ``reduction="none"`` gives each label's loss. With
        ``return_logits=False`` the logits are never built.

        >>> out = model.forward([[1, 2, 3]], labels=[[4, 5]])
        >>> float(out.loss), out.logits.shape
        """
        batch = _inputs.read_batch(
            self._blueprint.family,
            input_ids=input_ids,
            attention_mask=attention_mask,
            labels=labels,
            decoder_input_ids=decoder_input_ids,
            decoder_attention_mask=decoder_attention_mask,
            position_ids=position_ids,
            label_weights=label_weights,
            ignore_index=ignore_index,
        )
        loss = _inputs.LossOptions(label_smoothing, z_loss, reduction, num_items_in_batch)
        return self._step(
            batch,
            loss,
            micro_batches,
            "auto",
            backward=False,
            logits=return_logits,
            states=output_hidden_states,
        )

    __call__ = forward

    def forward_backward(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        labels: Any = None,
        decoder_input_ids: Any = None,
        decoder_attention_mask: Any = None,
        position_ids: Any = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        label_weights: Any = None,
        num_items_in_batch: Any = None,
        reduction: str = "mean",
        micro_batches: int | None = None,
        schedule: str = "auto",
    ) -> Output:
        """Computes the loss and adds its gradients, with all the devices working at once.

        It takes `forward`'s inputs, and builds no logits. To accumulate over several calls, pass
        their total label count as `num_items_in_batch`. `schedule` is "1f1b" (which "auto" is),
        "gpipe", or "naive" for one device at a time.

        >>> model.forward_backward(input_ids, attention_mask=mask, labels=labels)
        >>> optimizer.step()
        """
        if labels is None:
            raise ValueError("forward_backward needs labels")
        _arguments.choice("forward_backward's reduction", reduction, ("mean", "sum"))
        batch = _inputs.read_batch(
            self._blueprint.family,
            input_ids=input_ids,
            attention_mask=attention_mask,
            labels=labels,
            decoder_input_ids=decoder_input_ids,
            decoder_attention_mask=decoder_attention_mask,
            position_ids=position_ids,
            label_weights=label_weights,
            ignore_index=ignore_index,
        )
        loss = _inputs.LossOptions(label_smoothing, z_loss, reduction, num_items_in_batch)
        return self._step(batch, loss, micro_batches, schedule, backward=True, logits=False)

    @functools.cached_property
    def generation_config(self) -> dict[str, Any]:
        """The model's own settings for `generate`, from generation_config.json or its config."""
        own = (
            self._repository.optional_object("generation_config.json") if self._repository else None
        )
        return from_model_config(self.config) if own is None else own

    def generate(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        decoder_input_ids: Any = None,
        streamer: Any = None,
        **settings: Any,
    ) -> Tensor:
        """Returns [sequences, length] ids, starting with the prompt or the decoder's start id.

        The settings are transformers': max_new_tokens, max_length, min_new_tokens, min_length;
        do_sample, temperature, top_k, top_p; num_beams, length_penalty, early_stopping;
        num_return_sequences, repetition_penalty, no_repeat_ngram_size; and bos_, eos_, pad_,
        decoder_start_, forced_bos_ and forced_eos_token_id. `seed` fixes the samples. A `streamer`
        has ``put(ids)`` and ``end()``, as `TextStreamer` does. Dropout is always off.

        >>> ids = model.generate(**tokenizer(["translate English to German: Hello"]), num_beams=4)
        >>> tokenizer.batch_decode(ids)
        """
        try:
            call = Generation(
                self._blueprint.family,
                self.generation_config,
                input_ids,
                attention_mask,
                decoder_input_ids,
                streamer,
                settings,
            )
            with self._on_devices() as spread:
                return spread.deliver_from_host(call.run(spread.core))
        finally:
            if streamer is not None:
                streamer.end()  # or a reader on another thread would wait for ever

    def explain(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        labels: Any,
        micro_batches: int | None = None,
        schedule: str = "auto",
    ) -> str:
        """The op list, schedule and memory plan that `forward_backward` would use. Nothing runs.

        >>> print(model.explain(input_ids, labels=labels, schedule="gpipe"))
        """
        batch = _inputs.read_batch(
            self._blueprint.family,
            input_ids=input_ids,
            attention_mask=attention_mask,
            labels=labels,
        )
        loss = _inputs.LossOptions(0.0, 0.0, "mean")
        arguments = self._step_arguments(batch, loss, micro_batches, schedule)
        with self._on_devices() as spread:
            fixed: dict[str, Any] = {"gradient_scale": 1.0, "output_device": 0, "trace": False}
            return str(
                spread.core.step(
                    **arguments, **fixed, backward=True, logits=False, states=False, explain=True
                )
            )

    # Weights and gradients

    def state_dict(self) -> dict[str, NDArray[np.float32]]:
        """Host copies of the weights, by transformers' names. Tied names share one array."""
        weights = self._read_all(gradients=False)
        return {**weights, **{alias: weights[name] for alias, name in self._blueprint.ties.items()}}

    def grads(self) -> dict[str, NDArray[np.float32]]:
        """Host copies of the gradients, by the names of transformers' ``named_parameters()``."""
        return self._read_all(gradients=True)

    def zero_grad(self) -> None:
        """Clears the gradients."""
        with self._locked():
            if self._spread:
                self._spread.core.zero_grad()

    # The rest is private, though the optimizers use it too.

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock:
            if self._closed:
                raise ValueError("the model is closed")
            while self._spread and self._abandoned_planes:
                self._spread.core.free_plane(self._abandoned_planes.pop())
            try:
                yield
            except OutOfMemoryError as error:
                error.args = (f"{error}{self._other_models()}",)
                raise

    @contextlib.contextmanager
    def _on_devices(self) -> Iterator[Spread]:
        with self._lock:
            if self._spread is None:
                self.spread_on_devices()
            with self._locked():
                assert self._spread is not None
                yield self._spread

    def _other_models(self) -> str:
        others = [
            f"{model!r} holds {format_size(sum(spread.held_bytes().values()))}"
            for model in list(_live_models)
            if model is not self and (spread := model._spread)
        ]
        if not others:
            return ""
        return f". Other models are alive, and close() would free them: {'; '.join(others)}"

    def _read_all(self, *, gradients: bool) -> dict[str, NDArray[np.float32]]:
        with self._on_devices() as spread:
            return self._blueprint.read_weights(spread.core, gradients=gradients)

    def _step_arguments(
        self, batch: _inputs.Batch, loss: _inputs.LossOptions, micro_batches: Any, schedule: str
    ) -> dict[str, Any]:
        if micro_batches is not None:
            micro_batches = min(_arguments.integer("micro_batches", micro_batches, 1), 2**31)
        seeds = np.random.SeedSequence(self._seed, spawn_key=[self._dropout_steps])
        return {
            "batch": batch.arrays(),
            "schedule": _SCHEDULES[_arguments.choice("schedule", schedule, list(_SCHEDULES))],
            "micro_batches": micro_batches or 0,
            "dropout": self._training,
            "seed": int(seeds.generate_state(1, np.uint64)[0]),
            "label_smoothing": loss.label_smoothing,
            "z_loss": loss.z_loss,
            "jitter": int(os.environ.get("BLOCKSPREAD_TRANSFER_JITTER") or 0),
        }

    def _step(
        self,
        batch: _inputs.Batch,
        loss: _inputs.LossOptions,
        micro_batches: int | None,
        schedule: str,
        *,
        backward: bool,
        logits: bool,
        states: bool = False,
    ) -> Output:
        shift = int(
            self._blueprint.family.task == "causal-lm"
        )  # no position predicts the first label
        count = (
            None
            if batch.labels is None
            else int((batch.labels[:, shift:] != _inputs.IGNORED).sum())
        )
        scale = 0.0 if count is None else loss.scale(count)
        with self._lock:
            arguments = self._step_arguments(batch, loss, micro_batches, schedule)
            with self._on_devices() as spread:
                spans, losses, *results = spread.core.step(
                    **arguments,
                    backward=backward,
                    logits=logits,
                    states=states,
                    gradient_scale=scale,
                    output_device=spread.output_index,
                    trace=_trace.is_tracing(),
                    explain=False,
                )
                self._dropout_steps += self._training
                _trace.record([str(name) for name in spread.names], spans)
                total = None
                if count is not None:
                    total = spread.deliver_from_host(loss.reduce(np.roll(losses, shift, 1), scale))
                return make_output(
                    total, count, [(kind, spread.deliver(raw)) for kind, raw in results]
                )
