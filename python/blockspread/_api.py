"""The top-level functions: loading, checkpoints, and calls that also take a PyTorch module."""

import inspect
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from ._checkpoint import opening, training
from ._devices.opening import check_early
from ._io import bitsandbytes_tensors, stored
from ._io.repository import Repository
from ._io.tuned import find_tuned
from ._loading import definition, quantization
from ._loading.family import Family, read_config
from ._model import Model, state_of
from ._optim import Optimizer, optimizer_state_of
from ._placement.plans import check_device_map
from ._runtime.optimizer import OptimizerState
from ._runtime.outputs import Output
from ._runtime.state import ModelState
from ._util.arguments import float_type, integer, suggestion
from ._util.sizes import parse_size

_LOAD_OPTIONS = ("config", "task", "dtype", "revision", "num_labels")


def is_module(value: Any) -> bool:
    """Never imports PyTorch: a caller who holds a module has imported it already."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def check_before_loading(devices: Any, device_map: Any, max_memory: Any) -> None:
    """Refuses a mistyped placement before a download starts."""
    check_early(devices)
    if device_map is not None:
        check_device_map(device_map)
    if max_memory is not None and not isinstance(max_memory, Mapping):
        parse_size("max_memory", max_memory)


def _check_option_names(names: Iterable[str], *, is_loaded: bool) -> None:
    """Refuses an option that a native model does not take, before a download starts."""
    parameters = inspect.signature(Model.spread_on_devices).parameters.values()
    known = [each.name for each in parameters if each.kind == each.KEYWORD_ONLY]
    known += () if is_loaded else _LOAD_OPTIONS
    for name in names:
        if name in known:
            continue
        if name in _LOAD_OPTIONS:
            advice = " The model is loaded already; pass it to bs.load instead."
        elif name == "micro_batches":
            advice = " A native model takes it in forward and forward_backward."
        else:
            advice = suggestion(name, known) or f" Its options are {', '.join(known)}."
        raise TypeError(f"bs.spread_on_devices has no option {name!r} for this model.{advice}")


def _from_tensors(
    family: Family, tensors: Mapping[str, stored.Stored], origin: str, dtype: str
) -> definition.ModelDefinition:
    if dtype == "auto":
        quantized = bitsandbytes_tensors.types_in(tensors)
        dtype = definition.own_dtype(
            family, (tensors[name] for name in tensors if name not in quantized)
        )
    return quantization.as_stored(definition.from_tensors(family, tensors, origin, dtype), origin)


def load(
    source: Any,
    *,
    config: Any = None,
    task: str | None = None,
    dtype: Any = "float32",
    revision: str | None = None,
    num_labels: int | None = None,
    quantize: Any = None,
    quantization_config: Any = None,
) -> Model:
    """Opens a model from a hub name, a folder, a transformers model, or a mapping of its tensors.

    An adapter or a training checkpoint gives the model that was saved, with its base found by name.

    A mapping needs a `config`: a dict, or anything with ``to_dict()``. For the other sources,
    `config` replaces config.json. Names and shapes are checked now. The weights are read when the
    model is spread, each straight to its device, so do not change the given tensors until then.

    `task` defaults to the task that the config implies: "seq2seq", "causal-lm", "masked-lm",
    "encoder", "token-classification" or "sequence-classification". A classifier has `num_labels`
    classes, and starts from random weights if the checkpoint has none. `dtype` is "float32",
    "bfloat16", "float16", or "auto" for the checkpoint's dtype.

    `quantize` is "nf4", "fp4" or "int8" for the blocks' linear layers and experts, or globs over
    module names such as ``{"*": "nf4", "lm_head": "int8"}``. It or `quantization_config` may also
    be a `BitsAndBytesConfig`. A checkpoint that bitsandbytes quantized loads as it is.

    >>> model = bs.load("google/flan-t5-small")
    >>> model = bs.load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="bfloat16", quantize="nf4")
    >>> model = bs.load(module)
    """
    model = _open(source, config, task, float_type(dtype, "auto"), revision, num_labels)
    state = state_of(model)
    state.redefine(state.with_quantization(quantize, quantization_config))
    return model


def _open(
    source: Any,
    config: Any,
    task: str | None,
    dtype: str,
    revision: str | None,
    num_labels: int | None,
) -> Model:
    if is_module(source):
        from .torch import _native

        own_config, generation_config = _native.read_configs(source)
        config = own_config if config is None else config
        model = _open(source.state_dict(), config, task, dtype, None, num_labels)
        if generation_config is not None:
            model.generation_config = generation_config
        return model
    if isinstance(source, Mapping):
        if config is None:
            raise ValueError("a mapping of tensors needs config= as well")
        family = read_config(config, task, num_labels)
        tensors = {str(name): stored.in_memory(value, str(name)) for name, value in source.items()}
        return Model(
            ModelState(_from_tensors(family, tensors, "the mapping", dtype), "from tensors")
        )
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            "expected a hub name, a folder, a transformers model or a mapping of tensors, "
            f"not {type(source).__name__}"
        )
    repository, name = Repository(source, revision), os.fspath(source)
    tuned = find_tuned(repository)
    if config is None:
        config = opening.tuned_config(tuned) if tuned else repository.config()
    family = read_config(config, task, num_labels)
    if tuned:
        return Model(opening.open_model(tuned, family, dtype))
    state = ModelState(_from_tensors(family, repository.tensors(), name, dtype), name, repository)
    definition.note_base(state.definition, repository)
    repository.prefetch("generation_config.json")
    return Model(state)


def init(
    config: Any,
    *,
    seed: int = 0,
    task: str | None = None,
    dtype: Any = "float32",
    num_labels: int | None = None,
    quantize: Any = None,
    quantization_config: Any = None,
) -> Model:
    """Creates a model with random weights, which depend on the seed and not on the devices.

    The head is not tied to the embedding for mT5, or where the config says
    ``tie_word_embeddings: false`` or ``scale_decoder_outputs: false``. The options are `load`'s.

    >>> model = bs.init({"model_type": "t5", "num_layers": 2, "decoder_start_token_id": 0})
    """
    dtype = float_type(dtype, "auto")
    family = read_config(config, task, num_labels)
    dtype = definition.own_dtype(family) if dtype == "auto" else dtype
    model_definition = definition.fresh(family, integer("seed", seed, 0), dtype)
    model_definition = quantization.quantized(model_definition, quantize, quantization_config)
    return Model(ModelState(model_definition, "with fresh weights"))


def spread_on_devices(model: Any, devices: Any = None, **options: Any) -> Any:
    """Spreads a model over devices and returns it. See `Model.spread_on_devices` for the options.

    `model` is a `Model`, a PyTorch module, or any other source that `load` takes, in which case
    `load`'s options are accepted too.

    A PyTorch module is changed in place and returned. If it was loaded with a `device_map`, and no
    option here says where it should go, it stays where it lies. It takes these options too:

    - `micro_batches`: pipelines every ordinary call, forward and backward. The call returns the
      whole batch's outputs, so it is exact for any loss.
    - `split`: how a batch is split. It is a mapping from input names to their row axis, or to None
      for an input that all rows share; or a function from a batch's dict and a count to a list of
      dicts.
    - `blocks`: replaces the blocks that `get_block_list` finds.
    - `sample`: a batch whose measured time and activation memory are used to balance the devices.
    - `optimizer`: a PyTorch optimizer, or a list of them, whose state moves with the weights.

    >>> model = bs.spread_on_devices("google/flan-t5-base", ["cpu", "cpu"], device_map="balanced")
    >>> module = bs.spread_on_devices(AutoModelForCausalLM.from_pretrained("gpt2"), micro_batches=4)
    """
    if is_module(model):
        from .torch import _spreading

        return _spreading.spread(model, devices, **options)
    _check_option_names(options, is_loaded=isinstance(model, Model))
    if not isinstance(model, Model):
        if options.get("mesh") is None:  # a mesh checks later, so that all its ranks raise
            check_before_loading(devices, options.get("device_map"), options.get("max_memory"))
        model = load(model, **{key: options.pop(key) for key in _LOAD_OPTIONS if key in options})
    return model.spread_on_devices(devices, **options)


def gather(module: Any, device: Any = "cpu", *, optimizer: Any = None) -> Any:
    """Undoes `spread_on_devices` for a PyTorch module, and returns it on one device.

    The state of `optimizer`, which may be a list of optimizers, moves too.

    >>> bs.gather(module, "cpu")
    """
    if not is_module(module):
        raise TypeError(
            f"expected a torch.nn.Module, not {type(module).__name__}; a blockspread.Model moves "
            "with spread_on_devices([device])"
        )
    from .torch import _spreading

    return _spreading.gather(module, device, optimizer)


def _checked(model: Any) -> Model:
    if not isinstance(model, Model):
        raise TypeError(
            f"expected a blockspread.Model or a torch.nn.Module, not {type(model).__name__}"
        )
    return model


def forward(model: Any, /, *inputs: Any, **options: Any) -> Any:
    """Calls `Model.forward`, or a PyTorch module. A module is spread first if necessary.

    >>> out = bs.forward(model, input_ids, labels=labels)
    """
    if is_module(model):
        from .torch import _spreading

        _spreading.ensure_spread(model)
        return model(*inputs, **options)
    return _checked(model).forward(*inputs, **options)


def forward_backward(model: Any, /, *inputs: Any, **options: Any) -> Output:
    """Calls `Model.forward_backward`, or runs a PyTorch module's pipelined step.

    A module's gradients are added to each `.grad`, and equal the whole batch's for any loss. The
    leaner schedules, which keep few micro-batches' activations, are used only for a loss that is a
    known mean or sum, or with `loss_weight`. Any other loss sees the whole batch's outputs. Besides
    `schedule` and `num_items_in_batch`, a module takes these options:

    - `micro_batches`: a count, or a list of your own batches in place of the inputs.
    - `split`: how the batch is split, as in `spread_on_devices`.
    - `loss_fn(output, labels)`, for a module that returns no loss. Its other parameters get the
      batch's entries of the same names; a parameter named `batch` gets all the entries.
    - `loss_weight`: a weight for each row, or a function from a micro-batch's dict to its weight.
    - `grad_scaler`: a ``torch.amp.GradScaler``, for float16.

    >>> out = bs.forward_backward(model, input_ids, labels=labels)
    """
    if is_module(model):
        from .torch import _step

        return _step.forward_backward(model, *inputs, **options)
    return _checked(model).forward_backward(*inputs, **options)


def get_block_list(model: Any, *, blocks: Any = None) -> list[Any]:
    """Returns `Model.get_block_list`, or the blocks of a PyTorch module as submodules.

    A block that is kept in parallel lists is a tuple of modules. `blocks` overrides the search,
    with modules, their names, or tuples of either.

    >>> len(bs.get_block_list(model))
    16
    """
    if is_module(model):
        from .torch import _spreading

        return _spreading.block_list(model, blocks)
    if blocks is not None:
        raise ValueError("blocks= is for PyTorch modules; a blockspread.Model knows its own")
    return _checked(model).get_block_list()


def freeze_embeds(model: Any) -> Any:
    """Freezes the token and position embeddings of a `Model` or any PyTorch module, and returns it.

    >>> bs.freeze_embeds(model)
    """
    if is_module(model):
        from .torch import _embeddings

        return _embeddings.freeze(model)
    return _checked(model).freeze_embeds()


def _states(model: Any, optimizer: Any) -> tuple[ModelState, OptimizerState | None]:
    state = state_of(model)
    if optimizer is None:
        return state, None
    if (optimizer_state := optimizer_state_of(optimizer)) not in state.optimizers:
        raise ValueError("the optimizer belongs to another model")
    return state, optimizer_state


def save_checkpoint(
    directory: str | os.PathLike[str],
    model: Model,
    optimizer: Optimizer | None = None,
    *,
    extra: Mapping[str, Any] | None = None,
    self_contained: bool = False,
) -> None:
    """Saves what is needed to resume training on any devices.

    An older checkpoint in `directory` is replaced atomically.

    A checkpoint holds the weights, the adapters, the list of frozen weights, the optimizer's state
    and step, the loss scale and the dropout state. Gradients are not saved, so call this after
    `step`. `extra` is for your own state, such as a position in the data, and must be
    JSON-serializable. In a mesh, each rank writes its shard to rank 0's `directory`, and rank 0's
    `extra` is saved.

    If the model has an adapter or quantized weights, and was loaded from a folder or the hub, the
    weights that still equal that base's are left out. The checkpoint records the base's name and
    their digests, for which the first save reads the base once. `self_contained` saves them too.

    >>> bs.save_checkpoint("run", model, optimizer, extra={"epoch": 3})
    """
    training.save(directory, *_states(model, optimizer), extra, bool(self_contained))


def load_checkpoint(
    directory: str | os.PathLike[str], model: Model, optimizer: Optimizer | None = None
) -> dict[str, Any]:
    """Restores what `save_checkpoint` saved, clears the gradients, and returns its `extra`.

    The model must have the same shapes, but may be on any devices or mesh and in any dtype. On the
    same devices, training continues bit for bit. The optimizer must be of the same kind, and keeps
    its own settings. A checkpoint that does not match is refused before anything changes. If a load
    stops halfway, the model cannot be used until another load completes. Call ``model.train()``
    without a seed afterwards, since a seed restarts the dropout masks.

    Weights that the checkpoint leaves to its base are checked by digest. If the model has other
    values, they are read from the base under its recorded name, and the checkpoint is refused if
    that fails. The model must quantize the same weights in the same way as the saved model did.

    >>> epoch = bs.load_checkpoint("run", model, optimizer)["epoch"]
    """
    return training.load(directory, *_states(model, optimizer))
