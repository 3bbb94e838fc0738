"""Making a model, and the module-level forms of its methods."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from ._arguments import float_type, integer
from ._checkpoints import blueprint, stored
from ._checkpoints.repository import Repository
from ._families import Family, read_config
from ._model import Model
from ._output import Output
from ._placed import Block

_LOAD_OPTIONS = ("config", "task", "dtype", "revision", "num_labels")


def _from_tensors(
    family: Family, tensors: Mapping[str, stored.Stored], origin: str, dtype: str
) -> blueprint.Blueprint:
    if dtype == "auto":
        dtype = _own_dtype(family, tensors.values())
    return blueprint.from_tensors(family, tensors, origin, dtype)


def _own_dtype(family: Family, tensors: Iterable[stored.Stored] = ()) -> str:
    """The config's type, else that of the first matrix."""
    matrices = (each.dtype for each in tensors if len(each.shape) == 2 and "float" in each.dtype)
    named = family.config.get("dtype") or family.config.get("torch_dtype") or next(matrices, "")
    name = str(named).removeprefix("torch.")
    return name if name in ("bfloat16", "float16") else "float32"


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
    "token-classification" into `num_labels` classes. `dtype` is "float32", "bfloat16", "float16",
    or "auto" for the checkpoint's own.

    >>> model = bs.load("google/flan-t5-small")
    >>> model = bs.load(module.state_dict(), config=module.config)
    """
    dtype = float_type(dtype, "auto")
    if isinstance(source, Mapping):
        if config is None:
            raise ValueError("a mapping of tensors needs config= as well")
        tensors = {str(name): stored.in_memory(value, str(name)) for name, value in source.items()}
        family = read_config(config, task, num_labels)
        return Model(_from_tensors(family, tensors, "the mapping", dtype), "from tensors")
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            "expected a hub name, a folder or a mapping of tensors (such as a module's "
            f"state_dict()), not {type(source).__name__}"
        )
    repository, name = Repository(source, revision), os.fspath(source)
    family = read_config(repository.config() if config is None else config, task, num_labels)
    return Model(_from_tensors(family, repository.tensors(), name, dtype), name, repository)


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
    dtype = float_type(dtype, "auto")
    family = read_config(config, task, num_labels)
    dtype = _own_dtype(family) if dtype == "auto" else dtype
    return Model(blueprint.fresh(family, integer("seed", seed, 0), dtype), "with fresh weights")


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


def freeze_embeds(model: Model) -> Model:
    """`Model.freeze_embeds`.

    >>> bs.freeze_embeds(model)
    """
    return _checked(model).freeze_embeds()
