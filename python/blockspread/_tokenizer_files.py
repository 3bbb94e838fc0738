"""Finds a tokenizer's files, reads them with transformers, and copies them beside a saved model."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ._io.folders import write_object
from ._io.repository import TOKENIZER_FILES, Repository, read_object
from ._util.arguments import integer
from ._util.limits import CLASSES
from .errors import CheckpointError, warn

# The files that hold a vocabulary, in order of preference, and a class that can read each set.
_FORMATS = {
    ("tokenizer.json",): "PreTrainedTokenizerFast",
    ("spiece.model",): "T5TokenizerFast",
    ("tokenizer.model",): "LlamaTokenizerFast",
    ("sentencepiece.bpe.model",): "XLMRobertaTokenizerFast",
    ("source.spm", "target.spm", "vocab.json"): "MarianTokenizer",
    ("vocab.json", "merges.txt"): "GPT2TokenizerFast",
    ("vocab.txt",): "BertTokenizerFast",
}
_SETTINGS = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATE_FILE = "chat_template.jinja"


def import_transformers() -> Any:
    """Imports transformers without its notice that PyTorch is missing. Tokenizers do not use it."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return "PyTorch" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(is_wanted)
    try:
        import transformers
    finally:
        logger.removeFilter(is_wanted)
    return transformers


def _from_pretrained(class_name: str, repository: Repository, settings: Mapping[str, Any]) -> Any:
    """Reads files that `repository` has fetched. It makes no request and runs no remote code."""
    reader = getattr(import_transformers(), class_name)
    with repository.for_other_libraries() as (source, revision):
        inner = reader.from_pretrained(
            source, revision=revision, local_files_only=True, trust_remote_code=False, **settings
        )
    # A class that finds none of its own files makes a placeholder vocabulary instead of failing.
    if len(inner.get_vocab().keys() - inner.get_added_vocab().keys()) <= 1:
        raise ValueError(f"{type(inner).__name__} finds no vocabulary there")
    return inner


def _read(repository: Repository, fallback: str | None, settings: Mapping[str, Any]) -> Any:
    """Uses the class that `AutoTokenizer` chooses, or `fallback` if that class cannot be used."""
    try:
        return _from_pretrained("AutoTokenizer", repository, settings)
    except MemoryError:
        raise
    except ImportError as error:  # another class would give other ids
        missing = error.name or getattr(error.__context__, "name", None)
        cause = f"pip install {missing}" if missing else " ".join(str(error).split())
        raise ImportError(
            f"the tokenizer of {repository.origin[0]} needs a package that is missing: {cause}"
        ) from error
    except Exception as error:  # `tokenizers` raises nothing narrower
        if fallback is None:
            raise
        cause = str(error)
        inner = _from_pretrained(fallback, repository, settings)
    warn(
        f"AutoTokenizer cannot read the tokenizer of {repository.origin[0]} ({cause}), so it is "
        f"read as a {fallback}, which suits its files"
    )
    return inner


def _warn_if_misread(inner: Any, path: Path) -> None:
    """Warns if the model type's tokenizer class splits text differently from tokenizer.json."""
    import tokenizers

    stored = tokenizers.Tokenizer.from_file(str(path))
    stored.no_padding()
    stored.no_truncation()
    # Only the last id is compared, because settings such as add_prefix_space change the first.
    text = "one two three"
    expected = stored.encode(text, add_special_tokens=False).ids
    if inner.encode(text, add_special_tokens=False, verbose=False)[-1:] != expected[-1:]:
        warn(
            f"AutoTokenizer reads {path} as a {type(inner).__name__}, which splits text "
            'differently from the file. To use the file as it is, set "tokenizer_class" to '
            '"PreTrainedTokenizerFast" in tokenizer_config.json'
        )


def _vocabulary_files(repository: Repository, files: dict[str, Path]) -> dict[str, Path]:
    """The first set of `_FORMATS` that is among `files`, or nothing if there is none."""
    names = next((names for names in _FORMATS if names[0] in files), ())
    paths = {name: files.get(name) or repository.require(name) for name in names}
    for path in paths.values():
        # With an empty merges.txt the tokenizer would load, and spell every text byte by byte.
        if not path.stat().st_size:
            raise CheckpointError(f"{path} could not be read as a tokenizer: it is empty")
    return paths


def _class_files(config: Mapping[str, Any], options: Mapping[str, Any]) -> list[str]:
    """The files that the tokenizer's class reads, beyond the usual ones."""
    name = options.get("tokenizer_class") or config.get("tokenizer_class")
    kind = getattr(import_transformers(), name, None) if isinstance(name, str) else None
    try:
        files = getattr(kind, "vocab_files_names", {}).values()
    except ImportError:  # a placeholder for a class whose package is missing
        return []
    return [file for file in files if file not in TOKENIZER_FILES]


def read_tokenizer(
    repository: Repository, settings: Mapping[str, Any]
) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """Returns transformers' tokenizer, and the contents of config.json and tokenizer_config.json.

    `settings` replace those of tokenizer_config.json.
    """
    config_path = repository.find("config.json")
    files = {"config.json": config_path} if config_path else {}
    files |= repository.find_tokenizer_files()
    stored = {name: read_object(files[name]) for name in _SETTINGS if name in files}
    config, options = stored.get("config.json", {}), stored.get("tokenizer_config.json", {})
    try:  # transformers would try to make any number of sentinel tokens
        integer("extra_ids", options.get("extra_ids") or 0, 0, CLASSES)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"{files['tokenizer_config.json']} is damaged: {error}") from error
    if "tokenizer.json" not in files:
        files |= repository.find_tokenizer_files(_class_files(config, options))

    vocabulary = _vocabulary_files(repository, files)
    names_class = "tokenizer_class" in options or config.get("tokenizer_class")
    cause = None
    if vocabulary or names_class:  # a few classes, such as ByT5's, need no vocabulary file
        try:
            inner = _read(repository, _FORMATS.get(tuple(vocabulary)) if config else None, settings)
            if "tokenizer.json" in files and not names_class:
                _warn_if_misread(inner, files["tokenizer.json"])
            inner.encode("a", verbose=False)  # some damage shows only when a text is encoded
            return inner, config, options
        except (ImportError, MemoryError, Warning):
            raise
        except Exception as error:
            cause = error
    if vocabulary:
        paths = " with ".join(map(str, vocabulary.values()))
        hint = "" if config or names_class else " (no config.json gives its model type)"
        raise CheckpointError(f"{paths} could not be read as a tokenizer{hint}: {cause}") from cause
    repository.config()  # raises if the source is not a model, or is only an adapter
    repository.find("tokenizer.json")  # raises if the hub could not be asked for the file
    expected = ", ".join(" with ".join(names) for names in _FORMATS)
    message = f"{repository.origin[0]} has no tokenizer: it needs one of {expected}"
    raise CheckpointError(message) from cause


def files_of(repository: Repository, inner: Any = None) -> dict[str, Path]:
    """The tokenizer's files by name. `inner` is transformers' tokenizer, if it has been read."""
    if inner is not None:
        names = dict.fromkeys([*TOKENIZER_FILES, *inner.vocab_files_names.values()])
        return repository.tokenizer_files(names)
    files = repository.tokenizer_files()
    # tokenizer.json is a whole tokenizer, so transformers need not be imported to ask for more.
    if "tokenizer.json" not in files and "tokenizer_config.json" in files:
        try:
            more = _class_files({}, read_object(files["tokenizer_config.json"]))
            files |= repository.find_tokenizer_files(more)
        except CheckpointError as error:
            warn(f"the saved model may lack files of its tokenizer: {error}")
    return files


def copy_files(files: Mapping[str, Path], folder: Path, settings: Mapping[str, Any]) -> list[str]:
    """Also writes `settings` into tokenizer_config.json. Returns the names of all that it wrote."""
    for name, path in files.items():
        shutil.copyfile(path, folder / name)
    if not (settings and files):
        return list(files)
    path, names = folder / "tokenizer_config.json", list(files)
    template = settings.get("chat_template")
    if isinstance(template, dict):
        listed = [{"name": name, "template": text} for name, text in template.items()]
        settings = {**settings, "chat_template": listed}
    if template and _TEMPLATE_FILE in names:  # transformers would prefer the file
        (folder / _TEMPLATE_FILE).unlink()
        names.remove(_TEMPLATE_FILE)
    write_object(path, {**(read_object(path) if path.name in files else {}), **settings})
    return list(dict.fromkeys([*names, path.name]))
