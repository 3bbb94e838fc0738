"""A file of `fit`'s options, in YAML or JSON, under the arguments that were given outright."""

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from .options import (
    NAMES,
    SHORTHANDS,
    SOURCES,
    SPECS,
    Options,
    is_switch,
    meaning,
    read_options,
    resolve,
    scalar,
)

TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# Each pair sets one thing in two ways, so an argument for either replaces both in a file.
_ALTERNATIVES = ({"warmup_steps", "warmup_ratio"}, {"num_train_epochs", "max_steps"})
_PLAIN_TAG = re.compile(r"tag:yaml\.org,2002:\w+")


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key} is given twice")
        found[key] = value
    return found


def _from_node(node: Any, depth: int = 0) -> Any:
    """A YAML node's value. `depth` counts the mappings around it.

    An option's own scalars stay text, since the option knows their type, and YAML would only guess:
    it takes 1e-4 for text, the language "no" for False, and the revision 0123456 for a number.
    """
    line = node.start_mark.line + 1
    if not _PLAIN_TAG.fullmatch(node.tag):
        raise ValueError(f"line {line} has the tag {node.tag}, but only plain values are read")
    if node.id == "sequence":
        return [_from_node(each, depth) for each in node.value]
    if node.id == "mapping":
        if any(key.id != "scalar" for key, _ in node.value):
            raise ValueError(f"the mapping at line {line} has a key that is not a name")
        return _unique((key.value, _from_node(each, depth + 1)) for key, each in node.value)
    if node.tag.endswith(":null"):
        return None
    return scalar(node.value) if depth > 1 and not node.style else node.value


def _parse(path: Path) -> Any:
    import yaml

    is_json = path.suffix.lower() == ".json"
    try:
        with path.open("rb") as file:
            if is_json:
                return json.load(file, object_pairs_hook=_unique)
            root = yaml.compose(file, yaml.SafeLoader)
    except (json.JSONDecodeError, UnicodeDecodeError, OverflowError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"it is not valid {'JSON' if is_json else 'YAML'}: {cause}") from error
    if root is None:
        raise ValueError("it is empty")
    return _from_node(root)


def _typed(key: str, value: Any) -> Any:
    """Reads text as the option's flag would."""
    name = NAMES.get(key)
    if name in SOURCES and not isinstance(value, str | None):
        raise ValueError(f"{key} must be one name or path, not {value!r}")
    if not isinstance(value, str):
        return value
    if is_switch(key) or name == "resume":
        return TRUTHS.get(value.lower(), value)
    parse = SPECS[name].kind.parse if name in SPECS else None
    try:
        return value if parse is None else parse(value)
    except ValueError:
        return value  # the option's check will refuse it by name


def read_file(config: Any, replaced: Collection[str] = ()) -> dict[str, Any]:
    """The file's options but the `replaced`, each checked. One error lists all the faulty keys."""
    if not isinstance(config, str | os.PathLike):
        raise TypeError(
            f"config must be the path of a file of options, not {type(config).__name__}; the "
            "model's own config is changed with config_overrides"
        )
    options, faults = {}, []
    try:
        found = _parse(Path(config).expanduser())
        if not isinstance(found, dict):
            raise ValueError("it must map options to values, as in 'learning_rate: 1e-4'")
        if "model_type" in found:
            raise ValueError("it is a model's config, not a file of options")
        found = _unique((key.lstrip("-").replace("-", "_"), v) for key, v in found.items())
    except OSError as error:
        raise ValueError(f"the file of options {config} cannot be read: {error}") from error
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{config}: {error}") from error
    for key, value in found.items():
        if key in replaced:
            continue
        try:
            options[key] = _typed(key, value)
            meaning(key, options[key])
        except (TypeError, ValueError) as error:
            faults.append(f"{config}: {error}")
    if faults:
        raise ValueError("\n".join(faults))
    return options


def _names_set(key: str, value: Any) -> set[str]:
    """The options that an argument decides."""
    names = {NAMES[key]} if key in NAMES else set(meaning(key, value))
    if value is None:
        return names
    return names.union(*(pair for pair in _ALTERNATIVES if pair & names))


def _not_replaced(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The file's entries that no argument replaces, in any spelling."""
    decided = {name for key, value in given.items() for name in _names_set(key, value)}
    # bf16=False undoes "dtype: bfloat16", but not "dtype: float16".
    undone = [meaning(key, True) for key in SHORTHANDS if given.get(key) is False]
    drops_lora = "lora_r" in given and given["lora_r"] is None
    return {
        key: value
        for key, value in stored.items()
        if not (key == "use_peft" and drops_lora)
        and decided.isdisjoint(meaning(key, value))
        and meaning(key, value) not in undone
    }


def read_arguments(given: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """Checks `fit`'s arguments, and adds those of the file. The result has only our own names."""
    given = {key: v for key, v in given.items() if v is not None or key not in SOURCES}
    stored = {} if config is None else _not_replaced(read_file(config, given), given)
    try:
        arguments = resolve(stored | given)
        read_options(arguments)
    except ValueError as error:
        words = set(re.findall(r"\w+", str(error)))
        if keys := [key for key, v in stored.items() if words & {key, *meaning(key, v)}]:
            raise ValueError(f"{error} ({config} sets {' and '.join(keys)})") from error
        raise
    return arguments


def read_call(
    model: Any, train: Any, eval: Any, config: Any, options: Mapping[str, Any]
) -> tuple[Any, Any, Any, Options]:
    """`fit`'s model, its two sets of examples, and its options."""
    arguments = read_arguments({"model": model, "train": train, "eval": eval, **options}, config)
    if missing := [name for name in ("model", "train") if name not in arguments]:
        raise TypeError(f"fit needs {' and '.join(missing)}, in the call or in its config file")
    return arguments["model"], arguments["train"], arguments.get("eval"), read_options(arguments)
