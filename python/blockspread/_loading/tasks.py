"""Finds a config's family and task, or says why blockspread cannot run it natively."""

from collections.abc import Mapping
from typing import Any

from .. import _core
from .._util.arguments import choice
from ..errors import CheckpointError

# For each model_type, the stem of transformers' class names, and their ending for each task. The
# first task is the default.
_FAMILIES = _core.families()
_STEMS = sorted({stem.lower() for stem, _ in _FAMILIES.values()}, key=len, reverse=True)
# These classes have no head, or the head of their family's default task.
_PLAIN_ENDINGS = ("model", "textmodel", "withlmheadmodel", "doubleheadsmodel")

GENERATIVE = ("seq2seq", "causal-lm")
CLASSIFYING = ("token-classification", "sequence-classification")


def class_name(model_type: str, task: str) -> str:
    stem, endings = _FAMILIES[model_type]
    return stem + endings[task]


def _architecture(config: Mapping[str, Any]) -> str | None:
    named = config.get("architectures")
    first = named[0] if isinstance(named, list | tuple) and named else named
    return first if isinstance(first, str) and first else None


def _pytorch_route(config: Mapping[str, Any]) -> str:
    name, options = _architecture(config) or "AutoModel", ""
    remote = config.get("auto_map")
    for auto_class, path in remote.items() if isinstance(remote, Mapping) else ():
        if str(path).endswith(f".{name}"):  # the class is in the model's own folder
            name, options = auto_class, ", trust_remote_code=True"
            break
    return (
        "With torch installed, any transformers model can be spread as a PyTorch module: "
        f"bs.spread_on_devices(transformers.{name}.from_pretrained(name{options}))"
    )


def _ending(architecture: str) -> str:
    """What follows the model's name in a class's name, in lower case."""
    name = architecture.lower()
    if stem := next((stem for stem in _STEMS if name.startswith(stem)), None):
        return name.removeprefix(stem)
    return name


def _implied_task(config: Mapping[str, Any]) -> str:
    endings, architecture = _FAMILIES[config["model_type"]][1], _architecture(config)
    own = _ending(architecture) if architecture else None
    for task, ending in endings.items():
        # A user's subclass keeps an ending such as "ForCausalLM" after a name of its own.
        is_distinct = ending != "Model"
        if own == ending.lower() or (own and is_distinct and own.endswith(ending.lower())):
            return task
    if own is None or own in _PLAIN_ENDINGS:
        return next(iter(endings))
    raise CheckpointError(
        f"native models have no head like {architecture}'s. To load its base model under another "
        f"head, pass a task: {', '.join(map(repr, endings))}. {_pytorch_route(config)}"
    )


def find_task(config: Mapping[str, Any], task: str | None) -> str:
    """Checks the config's model_type and `task`, which defaults to what `architectures` implies."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        found = "has no model_type" if model_type is None else f"has the model_type {model_type!r}"
        raise CheckpointError(
            f"the config {found}; blockspread runs {', '.join(_FAMILIES)} natively. "
            + _pytorch_route(config)
        )
    if task is None:
        return _implied_task(config)
    return choice(f"the task of a {model_type} model", task, list(_FAMILIES[model_type][1]))
