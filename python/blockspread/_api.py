"""Making a model, and the module-level forms of its methods."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ._arguments import choice, integer
from ._checkpoints import blueprint, stored
from ._checkpoints.repository import Repository
from ._families import read_config
from ._model import Block, Model
from ._output import Output

_LOAD_OPTIONS = ("config", "task", "dtype", "revision", "num_labels")


def _check_dtype(dtype: Any) -> None:
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    choice("dtype", name, ("float32",))


def load(
    source: str | os.PathLike[str] | Mapping[str, Any],
    *,
    config: Any = None,
    task: str | None = None,
    dtype: Any = "float32",
    revision: str | None = None,
    num_labels: int | None = None,
) -> Model:
    """Opens a model from a hub name, a folder, or a mapping of checkpoint names to tensors.

    A mapping needs a `config`: a dict, or anything with ``to_dict()``. For the others it replaces
    config.json. Names and shapes are checked now. The weights are read when the model is spread,
    each straight to its device; until then, leave a mapping's tensors unchanged.

    `task` is by default the config's. A T5 can also be an "encoder" alone, or do
    "token-classification" into `num_labels` classes.

    >>> model = bs.load("google/flan-t5-small")
    >>> model = bs.load(module.state_dict(), config=module.config)
    """
    _check_dtype(dtype)
    if isinstance(source, Mapping):
        if config is None:
            raise ValueError("a mapping of tensors needs config= as well")
        tensors = {str(name): stored.in_memory(value, str(name)) for name, value in source.items()}
        family = read_config(config, task, num_labels)
        return Model(blueprint.from_tensors(family, tensors, "the mapping"), "from tensors")
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            "expected a hub name, a folder or a mapping of tensors (such as a module's "
            f"state_dict()), not {type(source).__name__}"
        )
    repository, name = Repository(source, revision), os.fspath(source)
    family = read_config(repository.config() if config is None else config, task, num_labels)
    return Model(blueprint.from_tensors(family, repository.tensors(), name), name, repository)


def init(
    config: Any,
    *,
    seed: int = 0,
    task: str | None = None,
    dtype: Any = "float32",
    num_labels: int | None = None,
) -> Model:
    """A model with fresh weights, which depend on the seed and not on the devices.

    The head is separate for mT5, and where the config says ``tie_word_embeddings: false`` or
    ``scale_decoder_outputs: false``.

    >>> model = bs.init({"model_type": "t5", "num_layers": 2, "decoder_start_token_id": 0})
    """
    _check_dtype(dtype)
    return Model(
        blueprint.fresh(read_config(config, task, num_labels), integer("seed", seed, 0)),
        "with fresh weights",
    )


def spread_on_devices(model: Any, devices: Any = None, **options: Any) -> Model:
    """`Model.spread_on_devices`, for a model or for whatever `load` takes, with its options.

    >>> model = bs.spread_on_devices("google/flan-t5-base", ["cpu", "cpu"], device_map="balanced")
    """
    if not isinstance(model, Model):
        model = load(model, **{key: options.pop(key) for key in _LOAD_OPTIONS if key in options})
    return model.spread_on_devices(devices, **options)  # type: ignore[no-any-return]


def _checked(model: Any) -> Model:
    if not isinstance(model, Model):
        raise TypeError(f"expected a blockspread.Model, not {type(model).__name__}")
    return model


def forward(model: Model, *inputs: Any, **options: Any) -> Output:
    """`Model.forward`.

    >>> out = bs.forward(model, input_ids, labels=labels)
    """
    return _checked(model).forward(*inputs, **options)


def forward_backward(model: Model, *inputs: Any, **options: Any) -> Output:
    """`Model.forward_backward`.

    >>> out = bs.forward_backward(model, input_ids, labels=labels)
    """
    return _checked(model).forward_backward(*inputs, **options)


def get_block_list(model: Model) -> list[Block]:
    """`Model.get_block_list`.

    >>> [block.device for block in bs.get_block_list(model)]
    """
    return _checked(model).get_block_list()
