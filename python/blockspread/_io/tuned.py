"""Recognizes the folders of adapters and training checkpoints, and finds the models they name."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .._util.limits import MANIFEST_BYTES
from ..errors import CheckpointError
from .repository import TOKENIZER_FILES, Repository, read_object

ADAPTER_CONFIG, CHECKPOINT = "adapter_config.json", "checkpoint.json"
# What PEFT's files lack to make the model again. PEFT warns of any key that it does not know, and
# transformers takes a folder that has a config.json for a whole model.
ADAPTER_RECORD = "blockspread.json"
RECORD_VERSION = 1
# Where `fit` puts the adapter in its output folder.
SUBFOLDER = "adapter"


def _section(record: Mapping[str, Any], key: str, path: Path) -> dict[str, Any]:
    if not isinstance(section := record.get(key) or {}, dict):
        raise CheckpointError(f"{path} is damaged: its {key} is {section!r}")
    return section


class Tuned:
    """An adapter or a training checkpoint. It reads no tensor."""

    def __init__(self, repository: Repository, path: Path) -> None:
        """`path` is its adapter_config.json or its checkpoint.json."""
        self.repository, self.path = repository, path
        self.is_checkpoint = path.name == CHECKPOINT
        self.settings = read_object(path, MANIFEST_BYTES)
        own = path if self.is_checkpoint else repository.find_optional(ADAPTER_RECORD)
        # Empty for an adapter that PEFT or an earlier release saved.
        self.record = self.settings if self.is_checkpoint else read_object(own) if own else {}
        if own and not self.is_checkpoint and self.record.get("version") != RECORD_VERSION:
            raise CheckpointError(
                f"{own} has version {self.record.get('version')!r}, but this blockspread reads "
                f"version {RECORD_VERSION}; load it with the blockspread that saved it"
            )
        self.model = _section(self.record, "model", own or path)
        self.base = _section(self.record, "base", own or path)
        if not self.is_checkpoint and self.base.get("as_named") != self._named():
            self.base = {}  # the user has pointed the adapter at another base

    def _named(self) -> Any:
        if self.is_checkpoint:
            return self.model.get("name")
        return self.settings.get("base_model_name_or_path")

    def refusal(self, problem: str) -> CheckpointError:
        """An error about the base model, which says how to name that."""
        key = "base.name" if self.is_checkpoint else "base_model_name_or_path"
        return CheckpointError(
            f"{self.repository.name} needs its base model, but {problem}. Set {key} in "
            f"{self.path} to the folder or hub name of that model"
        )

    def open_base(self) -> Repository:
        """Looks where the base was when this was saved, and then under the name it was given."""
        places = [
            (self.base.get("name"), self.base.get("revision")),
            (self._named(), self.settings.get("revision")),
        ]
        problems: dict[str, str] = {}
        for name, revision in places:
            if not name or not isinstance(name, str) or name in problems:
                continue
            try:
                base = Repository(name, revision)
                if not (base.is_folder and base.find(CHECKPOINT)):
                    base.config()
                return base
            except CheckpointError as error:
                where = f" from {os.getcwd()}" * (not name.startswith(("/", "~")))
                problems[name] = f"{name} cannot be opened{where} ({error})"
        raise self.refusal(", and ".join(problems.values()) or "does not name it")


def find_tuned(repository: Repository) -> Tuned | None:
    """The adapter or checkpoint in a repository, unless that has a whole model."""
    if repository.is_folder:
        path = repository.find(CHECKPOINT) or repository.find(ADAPTER_CONFIG)
        inner = Path(repository.origin[0], SUBFOLDER)
        if path is None and os.path.isdir(inner) and not repository.has_weights():
            return find_tuned(Repository(inner))
    else:
        repository.find_optional("config.json")  # it pins the commit, so the cache can answer
        path = repository.find_optional(ADAPTER_CONFIG)
    return None if path is None or repository.has_weights() else Tuned(repository, path)


class _WithBaseConfig(Repository):
    """An adapter's tokenizer files, and its base's config.json, which gives the model's type."""

    def __init__(self, own: Repository, base: Repository) -> None:
        super().__init__(*own.origin)
        self._base = base

    def find(self, name: str) -> Path | None:
        return self._base.find(name) if name == "config.json" else super().find(name)

    @contextlib.contextmanager
    def for_other_libraries(self) -> Iterator[tuple[str, str | None]]:
        files = self.find_tokenizer_files(["config.json", *TOKENIZER_FILES])
        # A tokenizer's class may read more files, which lie beside the usual ones.
        folder = next(path.parent for name, path in files.items() if name != "config.json")
        with tempfile.TemporaryDirectory() as links:
            for name, path in ({each.name: each for each in folder.iterdir()} | files).items():
                Path(links, name).symlink_to(path)
            yield links, None


def tokenizer_of(repository: Repository) -> Repository:
    """Where a model's tokenizer is. An adapter or a checkpoint that has none uses its base's."""
    if (tuned := find_tuned(repository)) is None:
        return repository
    own = tuned.repository
    if not own.find_tokenizer_files():
        return tuned.open_base()
    if own.find_optional("config.json") is None:
        with contextlib.suppress(CheckpointError):  # most tokenizers can do without
            return _WithBaseConfig(own, tuned.open_base())
    return own
