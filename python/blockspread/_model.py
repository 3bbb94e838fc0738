"""`Model`, the object that users hold. Its methods document the calls and delegate the work."""

import copy
import functools
import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, TypeVar, cast, overload

import numpy as np
from numpy.typing import NDArray

from . import _display
from ._checkpoint import adapter, pretrained
from ._devices.tensor import Tensor
from ._distributed.mesh import Mesh
from ._placement import device_maps, plans
from ._placement.plans import Plan
from ._placement.workload import Workload
from ._runtime import generation, scoring, steps, tuning, updates
from ._runtime.batch_generation import BatchGeneration
from ._runtime.batches import LossOptions, read_batch
from ._runtime.generation_record import GenerateOutput
from ._runtime.outputs import Output
from ._runtime.state import DropoutState, ModelState
from ._util.arguments import choice, integer

_Path = str | os.PathLike[str]
_Method = TypeVar("_Method", bound=Callable[..., Any])


def _collective(method: _Method) -> _Method:
    """In a mesh, raises an error from one rank on all ranks, even an error about an argument."""

    @functools.wraps(method)
    def call(self: "Model", /, *args: Any, **kwargs: Any) -> Any:
        with self._state.group.propagating_errors(method.__name__):
            return method(self, *args, **kwargs)

    return cast(_Method, call)


@dataclass(frozen=True)
class Block:
    """A transformer block. Its `device` is None until the model has been spread."""

    name: str
    device: str | None


class Model:
    """A transformer whose blocks can be spread over devices. `load` and `init` create a model.

    >>> model = bs.load("google/flan-t5-small").spread_on_devices(["cpu", "cpu"])
    >>> float(model(input_ids, attention_mask=mask, labels=labels).loss)
    """

    def __init__(self, state: ModelState) -> None:
        self._state = state

    def __repr__(self) -> str:
        return repr(self._state)

    def _repr_html_(self) -> str:
        state, definition = self._state, self._state.definition
        plan = state.placed.plan if state.placed else None
        count = sum(map(math.prod, definition.shapes.values()))
        types = ", ".join(dict.fromkeys([self.dtype, *self.quantization.values()]))
        facts = {"model": self.config["model_type"], "task": self.task, "type": types}
        facts |= {"parameters": f"{count:,}"} | ({"state": "closed"} if state.is_closed else {})
        cut = plan.device_map if plan else {}
        units = device_maps.modules_only(definition.graph.units())
        units = [(name, kind) for name, kind in units if kind != "mlp" or name in cut]
        return _display.model_html(state.name, facts, units, plans.view_of(plan) if plan else None)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a model cannot be copied or pickled; "
            "use bs.load(model.state_dict(), config=model.config)"
        )

    @property
    def config(self) -> dict[str, Any]:
        """A copy of the config, with every default filled in."""
        return copy.deepcopy(dict(self._state.definition.family.config))

    @property
    def task(self) -> str:
        """What the model's head does, such as "causal-lm" or "sequence-classification"."""
        return self._state.definition.family.task

    @property
    def dtype(self) -> str:
        """The dtype of the embeddings and of the linear layers' weights, unless quantized."""
        return self._state.definition.build_options.dtype

    @property
    def quantization(self) -> dict[str, str]:
        """Maps the name of each quantized weight to "nf4", "fp4" or "int8"."""
        return dict(self._state.definition.build_options.quantized)

    # Placement

    def spread_on_devices(
        self,
        devices: Any = None,
        *,
        device_map: Any = "auto",
        max_memory: Any = None,
        workload: Workload | None = None,
        output_device: Any = None,
        transport: str = "auto",
        offload: Any = None,
        mesh: Mesh | None = None,
        zero: int = 0,
        quantize: Any = None,
        quantization_config: Any = None,
        tensor_parallel: int = 1,
        bfloat16_matmuls: bool | None = None,
    ) -> "Model":
        """Places the model on `devices` (by default every GPU, else the CPU), and returns it.

        Calling it again moves the model, with its gradients and optimizer state. If the move fails,
        the model stays where it was. Options return to their defaults, except `bfloat16_matmuls`.

        `device_map` is "auto" (the fastest split that fits), "measured" (which times the first
        training steps, and then moves the model if that is faster), "even", "balanced" (by memory),
        "balanced_low_0", "sequential", "v" (V-shaped: up the devices and back),
        ``{"encoder": 0, "decoder": 1}`` or ``{0: [0, 1, 2], 1: [3, 4, 5]}``. `max_memory` is a hard
        cap for each device, such as "20GiB", or a dict of caps by device. With a `workload`,
        placement counts all the memory that the workload needs, and raises `PlacementError` with
        advice if it cannot fit. `offload` is "optimizer", "weights", or a list of both.

        Results arrive on `output_device`, by default the first device; "last" leaves them where
        they were computed. `transport` is "auto", "peer" (require direct copies between GPUs),
        "host" (never use direct copies or NCCL) or "nccl" (use NCCL within this process too).

        With a `mesh`, `devices` are this process's own, and default to its share of the machine.
        `zero` is the ZeRO stage: 1 shards the optimizer state over the replicas, 2 also shards the
        gradients, and 3 also shards the weights.

        With `tensor_parallel`, each run of that many devices shares every block of its stage, so
        that all of them work on one prompt. Such a model runs `forward` and `generate`, and cannot
        be trained until it is spread without it.

        On CPUs, a bfloat16 model's large matmuls round their inputs to bfloat16 where that is
        faster. ``bfloat16_matmuls=False`` keeps them in float32, and True rounds in any model.

        The first call also takes `load`'s `quantize` and `quantization_config`.

        >>> model.spread_on_devices([0, 1], device_map="balanced")
        """
        self._state.place(
            devices,
            device_map=device_map,
            max_memory=max_memory,
            workload=workload,
            output_device=output_device,
            transport=transport,
            offload=offload,
            mesh=mesh,
            zero=zero,
            quantize=quantize,
            quantization_config=quantization_config,
            tensor_parallel=tensor_parallel,
            bfloat16_matmuls=bfloat16_matmuls,
        )
        return self

    def get_block_list(self) -> list[Block]:
        """The transformer blocks in running order, encoder first."""
        placed = self._state.placed.plan.device_map if self._state.placed else {}
        units = self._state.definition.graph.units()
        return [Block(name, placed.get(name)) for name, kind in units if kind == "block"]

    @property
    def mesh(self) -> Mesh | None:
        """The mesh that the model is spread over, if it was given one."""
        return self._state.placed.placement_options.mesh if self._state.placed else None

    @property
    def plan(self) -> Plan:
        """The current placement. It prints as a table."""
        with self._state.on_devices() as placed:
            return placed.plan

    @property
    def device_map(self) -> dict[str, str]:
        """Maps each module's name to its device, and each moved part of a shared head too."""
        return dict(self.plan.device_map)

    @property
    def hf_device_map(self) -> dict[str, str]:
        """`device_map` without the parts of a shared head, which transformers does not have."""
        kinds = dict(self._state.definition.graph.units())
        return {name: at for name, at in self.device_map.items() if kinds.get(name) != "head_part"}

    def peak_bytes(self) -> dict[str, int]:
        """The peak memory of each of this process's devices since the model was placed on it."""
        with self._state.on_devices() as placed:
            pairs = zip(placed.names, placed.devices, strict=True)
            return {str(name): device.peak_bytes for name, device in pairs}

    def close(self) -> None:
        """Frees the devices at once. Results stay valid; the model cannot be used again.

        If another thread is in a call on the model, this waits for that call to end.
        """
        self._state.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # Running

    @_collective
    def forward(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        labels: Any = None,
        decoder_input_ids: Any = None,
        decoder_attention_mask: Any = None,
        position_ids: Any = None,
        token_type_ids: Any = None,
        langs: Any = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        label_weights: Any = None,
        num_items_in_batch: Any = None,
        reduction: str = "mean",
        micro_batches: int | None = None,
        return_logits: bool = True,
        return_hidden_state: bool = True,
        output_hidden_states: bool = False,
        output_router_logits: bool | None = None,
    ) -> Output:
        """Computes the logits and the last hidden states, and the loss if there are labels.

        Inputs are NumPy arrays, DLPack tensors on any device, or nested lists, of the shape [rows,
        length]. Padding is not computed, and holds zeros in the results. `label_weights` scales
        each label's term, and ``reduction="none"`` gives each label's loss. With
        ``return_logits=False`` the logits are never built, and with ``return_hidden_state=False``
        the last hidden states are not kept. With both, only the loss is returned.

        A sequence classifier takes a label for each row, or floats for regression or for several
        labels at once. For a mixture of experts, `output_router_logits` adds the balancing loss;
        it defaults to the config's.

        >>> out = model.forward([[1, 2, 3]], labels=[[4, 5]])
        >>> float(out.loss), out.logits.shape
        """
        batch = read_batch(
            self._state.definition.family,
            input_ids=input_ids,
            attention_mask=attention_mask,
            labels=labels,
            decoder_input_ids=decoder_input_ids,
            decoder_attention_mask=decoder_attention_mask,
            position_ids=position_ids,
            token_type_ids=token_type_ids,
            langs=langs,
            label_weights=label_weights,
            ignore_index=ignore_index,
        )
        loss = LossOptions(label_smoothing, z_loss, reduction, num_items_in_batch)
        step = steps.Step(
            batch,
            loss,
            micro_batches,
            returns_logits=return_logits,
            returns_last_hidden=return_hidden_state,
            returns_hidden_states=output_hidden_states,
            balances=output_router_logits,
        )
        return steps.run(self._state, step)

    __call__ = forward

    @_collective
    def forward_backward(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        labels: Any = None,
        decoder_input_ids: Any = None,
        decoder_attention_mask: Any = None,
        position_ids: Any = None,
        token_type_ids: Any = None,
        langs: Any = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        label_weights: Any = None,
        num_items_in_batch: Any = None,
        reduction: str = "mean",
        micro_batches: int | None = None,
        schedule: str = "auto",
        output_router_logits: bool | None = None,
        router_aux_loss_coef: float | None = None,
    ) -> Output:
        """Computes the loss and adds its gradients, with all the devices working at once.

        It takes `forward`'s inputs, and builds no logits. To accumulate gradients over several
        calls, pass their total label count as `num_items_in_batch`. `schedule` is "zero-bubble",
        "1f1b", "gpipe", or "naive" for one device at a time. By default, the fastest schedule and
        number of micro-batches that fit in memory are used.

        As in transformers, each call adds a mixture's whole balancing loss. When accumulating, pass
        this call's share of the config's weight as `router_aux_loss_coef`.

        >>> model.forward_backward(input_ids, attention_mask=mask, labels=labels)
        >>> optimizer.step()
        """
        if labels is None:
            raise ValueError("forward_backward needs labels")
        choice("forward_backward's reduction", reduction, ("mean", "sum"))
        batch = read_batch(
            self._state.definition.family,
            input_ids=input_ids,
            attention_mask=attention_mask,
            labels=labels,
            decoder_input_ids=decoder_input_ids,
            decoder_attention_mask=decoder_attention_mask,
            position_ids=position_ids,
            token_type_ids=token_type_ids,
            langs=langs,
            label_weights=label_weights,
            ignore_index=ignore_index,
        )
        loss = LossOptions(label_smoothing, z_loss, reduction, num_items_in_batch)
        step = steps.Step(
            batch,
            loss,
            micro_batches,
            schedule,
            backward=True,
            balances=output_router_logits,
            balance_weight=router_aux_loss_coef,
        )
        return steps.run(self._state, step)

    @_collective
    def score(self, prompts: Iterable[Any], continuations: Iterable[Any]) -> NDArray[np.float64]:
        """Returns each continuation's log-likelihood, given its prompt.

        Both are lists of id lists, of any lengths and without padding. For an encoder-decoder, the
        prompt is the source. The pairs are batched to fit in memory, and dropout is always off. In
        a mesh, each replica passes its own pairs.

        >>> model.score([[1, 2, 3], [1, 7]], [[4, 5], [6]])
        """
        return scoring.score(self._state, prompts, continuations)

    @_collective
    def explain(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        labels: Any,
        micro_batches: int | None = None,
        schedule: str = "auto",
    ) -> str:
        """Returns the op list, schedule and memory plan of `forward_backward`, without running it.

        >>> print(model.explain(input_ids, labels=labels, schedule="gpipe"))
        """
        family, loss = self._state.definition.family, LossOptions(0.0, 0.0, "mean")
        batch = read_batch(
            family, input_ids=input_ids, attention_mask=attention_mask, labels=labels
        )
        step = steps.Step(batch, loss, micro_batches, schedule, backward=True)
        return steps.explain(self._state, step)

    @overload
    def generate(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        return_dict_in_generate: Literal[True],
        **settings: Any,
    ) -> GenerateOutput: ...

    @overload
    def generate(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        return_dict_in_generate: Literal[False] = False,
        **settings: Any,
    ) -> Tensor: ...

    @_collective
    def generate(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        decoder_input_ids: Any = None,
        streamer: Any = None,
        **settings: Any,
    ) -> Tensor | GenerateOutput:
        """Returns [sequences, length] ids, starting with the prompt or the decoder's start id.

        The settings are transformers', and may also come in a `generation_config`:

        - Length: max_new_tokens, max_length, min_new_tokens, min_length,
          exponential_decay_length_penalty; and stop_strings, which uses the model's own tokenizer
          unless `tokenizer` is given.
        - Sampling: do_sample, temperature, top_k, top_p, min_p, epsilon_cutoff. `seed` fixes the
          samples.
        - Beams and answers: num_beams, length_penalty, early_stopping, num_return_sequences.
        - Scores: repetition_penalty, no_repeat_ngram_size, bad_words_ids, suppress_tokens,
          begin_suppress_tokens, sequence_bias, renormalize_logits.
        - Tokens: bos_, eos_, pad_, decoder_start_, forced_bos_ and forced_eos_token_id.
        - Results: return_dict_in_generate returns a `GenerateOutput`, to which output_scores and
          output_logits add each step's values.

        Any other setting of transformers' is ignored if it cannot change the result, and otherwise
        raises an error. A `streamer` has ``put(ids)`` and ``end()``, as `TextStreamer` does.
        Dropout is always off.

        >>> ids = model.generate(**tokenizer(["translate English to German: Hello"]), num_beams=4)
        >>> tokenizer.batch_decode(ids)
        """
        return generation.generate(
            self._state, input_ids, attention_mask, decoder_input_ids, streamer, settings
        )

    @_collective
    def generate_batch(
        self,
        prompts: Iterable[Any] | None = None,
        *,
        on_result: Callable[[int, Any], object] | None = None,
        skip: Iterable[int] = (),
        progress: bool = True,
        max_rows: int | None = None,
        max_cache_tokens: int | None = None,
        **settings: Any,
    ) -> list[Any]:
        """Returns a list of new tokens for each prompt, as it would get them alone.

        `prompts` holds any number of id lists without padding. It may also be a tokenizer's batch,
        or be given as `input_ids`; an `attention_mask` then says what is padding. New prompts start
        as others end, within the devices' memory, and within `max_rows` prompts and
        `max_cache_tokens` at once. The settings are those of `generate`, but scores are not
        returned, and `max_new_tokens` may have a number for each prompt. With
        `num_return_sequences` above 1, a prompt's result is a list of such lists.

        ``on_result(index, result)`` is called as each prompt ends. To resume a call, pass the same
        prompts and `seed` again, with the finished indices in `skip`; their results are then None.

        >>> tokenizer.batch_decode(model.generate_batch(tokenizer(texts), max_new_tokens=64))
        """
        bounds = {"max_rows": max_rows, "max_cache_tokens": max_cache_tokens}
        call = BatchGeneration(self._state, prompts, skip, bounds, settings)
        return call.run(on_result, progress)

    @property
    def generation_config(self) -> dict[str, Any]:
        """The model's own settings for `generate`, from generation_config.json or its config."""
        return self._state.generation_config

    @generation_config.setter
    def generation_config(self, settings: dict[str, Any]) -> None:
        self._state.generation_config = settings

    # Training

    @property
    def training(self) -> bool:
        """Whether dropout is on."""
        return self._state.is_training

    def train(self, seed: int | None = None) -> "Model":
        """Turns dropout on. A `seed` restarts the dropout masks, which are the same on any devices.

        As in PyTorch, ``train(False)`` is `eval`.
        """
        if seed is not None and not isinstance(seed, bool):
            self._state.dropout = DropoutState(integer("seed", seed, 0))
        self._state.is_training = seed is not False
        return self

    def eval(self) -> "Model":
        """Turns dropout off, as it is after loading."""
        return self.train(False)

    @property
    def loss_scale(self) -> float:
        """The factor that scales the loss in a float16 backward pass. It is 1 for other dtypes."""
        return self._state.loss_scale.scale

    def grads(self) -> dict[str, NDArray[np.float32]]:
        """Returns host copies of the trainable weights' gradients, by transformers' names."""
        return updates.read_gradients(self._state)

    def zero_grad(self) -> None:
        """Clears the gradients."""
        updates.zero_gradients(self._state)

    def num_parameters(self, only_trainable: bool = False) -> int:
        """Returns the number of parameters. A tied weight counts once.

        >>> model.add_lora().num_parameters(only_trainable=True)
        """
        definition = self._state.definition
        names = definition.trained if only_trainable else definition.shapes
        buffers = definition.family.buffers
        return sum(math.prod(definition.shapes[name]) for name in names if name not in buffers)

    def norm_and_bias_names(self) -> list[str]:
        """Returns the names of the weights that transformers' Trainer does not decay.

        >>> optimizer = bs.AdamW(model, no_decay=model.norm_and_bias_names())
        """
        shapes = self._state.definition.shapes
        return [name for name, shape in shapes.items() if len(shape) == 1 or "bias" in name]

    # Choosing what is trained. Weights that stay trained keep their gradients and optimizer state.

    def freeze(self, pattern: str | Iterable[str] = "*") -> "Model":
        """Stops training the weights whose names, or whose modules' names, match a glob.

        Frozen weights need no gradient computation, gradient memory or optimizer state. A tied
        weight can be frozen under any of its names. A half-precision weight loses its float32
        master weight.

        >>> model.freeze("encoder.*")
        """
        tuning.freeze(self._state, pattern)
        return self

    def unfreeze(self, pattern: str | Iterable[str] = "*") -> "Model":
        """Makes the weights that match a glob trainable again. See `freeze`.

        >>> model.freeze().unfreeze("*.bias")
        """
        tuning.unfreeze(self._state, pattern)
        return self

    def freeze_embeds(self) -> "Model":
        """Freezes the token and position embeddings, and so also a head that is tied to them.

        >>> model.freeze_embeds()
        """
        tuning.freeze_embeddings(self._state)
        return self

    def gradient_checkpointing_enable(self) -> "Model":
        """Keeps only each block's input, and recomputes its activations in the backward pass.

        The gradients stay the same to the bit, also with dropout.

        >>> model.gradient_checkpointing_enable()
        """
        self._state.update_options(recomputes=True)
        return self

    def gradient_checkpointing_disable(self) -> "Model":
        """Keeps all the activations that the backward pass needs. This is the default."""
        self._state.update_options(recomputes=False)
        return self

    @property
    def is_gradient_checkpointing(self) -> bool:
        return self._state.definition.build_options.recomputes

    def resize_token_embeddings(
        self, new_num_tokens: int, pad_to_multiple_of: int | None = None
    ) -> "Model":
        """Shrinks or extends the vocabulary. Tied weights stay tied, and an untied head untied.

        A new row is the mean of the old rows, so the other tokens' probabilities hardly change. The
        resized weights lose their gradients and optimizer state. A LoRA adapter trains the new
        rows, whether it is added before this call or after it.

        >>> model.resize_token_embeddings(model.config["vocab_size"] + 2)
        """
        size = integer("new_num_tokens", new_num_tokens, 1)
        if pad_to_multiple_of is not None:
            size += -size % integer("pad_to_multiple_of", pad_to_multiple_of, 1)
        tuning.resize_vocabulary(self._state, size)
        return self

    # LoRA

    @property
    def has_adapter(self) -> bool:
        return bool(self._state.definition.build_options.adapters)

    def add_lora(
        self,
        r: int = 8,
        lora_alpha: float = 8,
        lora_dropout: float = 0.0,
        target_modules: str | Iterable[str] | None = None,
        *,
        use_rslora: bool = False,
        modules_to_save: Iterable[str] | None = None,
        target_parameters: Iterable[str] | None = None,
        trainable_token_indices: Collection[int] | Mapping[str, Collection[int]] | None = None,
        ensure_weight_tying: bool = False,
        seed: int = 0,
    ) -> "Model":
        """Freezes the model, and adds trainable LoRA adapters to some of its blocks' linear layers.

        The arguments mean what they do in PEFT. `target_modules` is a list of suffixes of module
        names, a regular expression for a whole name, or "all-linear"; it defaults to the query and
        value projections. `target_parameters` is a list of suffixes of weights' names, such as
        "experts.down_proj". `modules_to_save` and a classifier's head are trained in full; a tied
        module gets its own copy, unless `ensure_weight_tying` is set.

        The rows that `resize_token_embeddings` added are trained too. `trainable_token_indices`
        names other adjacent rows: a list for the embedding, or lists by module.

        >>> model.add_lora(r=16, lora_alpha=32, target_modules=["q", "k", "v"])
        """
        settings = r, lora_alpha, lora_dropout, target_modules, use_rslora, modules_to_save
        more = target_parameters, trainable_token_indices, ensure_weight_tying
        tuning.add_lora(self._state, seed, *settings, *more)
        return self

    def disable_adapter(self) -> AbstractContextManager[None]:
        """Inside this block, `forward`, `score` and `generate` run the base model, on any thread.

        Nothing is moved or copied, and gradients and optimizer state are kept. An adapter that
        includes whole weights, such as `modules_to_save`, is refused: the base's values are gone.

        >>> with model.disable_adapter():
        ...     reference = model.score(prompts, continuations)
        """
        return self._state.disabling_adapter()

    def save_adapter(self, directory: _Path, *, tokenizer: Any = None) -> None:
        """Atomically writes a folder that PEFT, `load_adapter` and `load` open.

        Beside PEFT's two files, it has the model's config, type, quantization and generation
        config, and the files of `tokenizer`.

        >>> model.save_adapter("adapter")
        """
        adapter.save(directory, self._state, tokenizer)

    def load_adapter(self, source: _Path, *, revision: str | None = None) -> "Model":
        """Loads a PEFT LoRA adapter from a folder or the hub, replacing the model's adapter if any.

        The rest of the model is frozen, and the adapter can be trained further. The vocabulary is
        resized if the adapter's was.

        >>> model.load_adapter("adapter")
        """
        adapter.load(source, revision, self._state)
        return self

    def merge_adapter(self) -> "Model":
        """Merges the adapter into the weights, and removes it. As in PEFT, the weights stay frozen.

        Half-precision and quantized weights are rounded again, which loses small changes.
        `save_pretrained` on the unmerged model keeps them.

        >>> model.load_adapter("adapter").merge_adapter()
        """
        tuning.merge_adapter(self._state)
        return self

    # Saving

    def state_dict(self) -> dict[str, NDArray[np.float32]]:
        """Returns host copies of the weights, by transformers' names. Tied names share one array.

        The arrays are float32. A trained half-precision weight is read from its master weight,
        and a quantized weight is decoded.
        """
        with self._state.on_devices() as placed:
            definition = self._state.definition
            weights = {name: placed.param_buffers.read(name) for name in definition.shapes}
            return weights | {alias: weights[name] for alias, name in definition.ties.items()}

    def save_pretrained(
        self,
        directory: _Path,
        *,
        dtype: Any = None,
        max_shard_size: int | str = "5GB",
        tokenizer: Any = None,
    ) -> None:
        """Atomically writes a folder that transformers and `load` open. An adapter is merged in.

        Without a `dtype` nothing is rounded, so half-precision weights that were trained or adapted
        are saved in float32. A quantized model is saved in bitsandbytes' format, or with a `dtype`
        or an adapter, in floats. The tokenizer's files are copied from `tokenizer`, or else from
        the model's source. Other files in the folder are left alone. In a mesh, all ranks call this
        and rank 0 writes.

        >>> model.save_pretrained("tuned", dtype="bfloat16")
        """
        pretrained.save(directory, self._state, dtype, max_shard_size, tokenizer)


def state_of(model: Any) -> ModelState:
    """Returns the state behind a user's `Model` argument."""
    if not isinstance(model, Model):
        raise TypeError(f"expected a blockspread.Model, not {type(model).__name__}")
    return model._state  # noqa: SLF001
