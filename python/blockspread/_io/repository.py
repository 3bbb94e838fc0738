"""A model's files, in a folder or on the hub."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from .._util.arguments import listing
from .._util.limits import JSON_BYTES, NESTING, check_nesting
from .._util.sizes import format_size
from ..errors import CheckpointError, HubUnreachableError, warn
from .folders import as_saved, current
from .hub import Hub, is_offline
from .pytorch_file import open_pytorch
from .safetensors_file import open_safetensors
from .stored import Stored

_Opener = Callable[[Path], dict[str, Stored]]

# In search order. Only the first file that exists is downloaded.
_WEIGHT_FILES: dict[str, _Opener] = {
    "model.safetensors": open_safetensors,
    "model.safetensors.index.json": open_safetensors,
    "pytorch_model.bin": open_pytorch,
    "pytorch_model.bin.index.json": open_pytorch,
}
_ADAPTER_FILES: dict[str, _Opener] = {
    "adapter_model.safetensors": open_safetensors,
    "adapter_model.bin": open_pytorch,
}
# The usual files of a tokenizer. Its class may name more.
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "spiece.model",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "sentencepiece.bpe.model",
    "source.spm",
    "target.spm",
    "chat_template.jinja",
)
# What to do about a model in a quantized format that we do not read.
LOAD_THE_ORIGINAL = (
    "blockspread reads floats and bitsandbytes' formats, so load the model that it was made from, "
    'with quantize="nf4" or "int8"'
)
_GGUF = "{} is in GGUF. " + LOAD_THE_ORIGINAL


class Repository:
    """A folder if `source` names one, and otherwise a model on the hub."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(source)
        self._hub = Hub(self.name, revision)
        path = Path(os.path.expanduser(self.name))
        # Some files are read much later, perhaps from another working directory.
        self._folder = path.absolute() if os.path.isdir(path) else None
        if self._folder is None and self.name.lower().endswith(".gguf"):
            raise CheckpointError(_GGUF.format(self.name))
        if os.path.isfile(path):
            raise CheckpointError(
                f"{path} is a file; pass the folder that holds it and config.json"
            )
        is_path = not isinstance(source, str) or source.startswith(("/", ".", "~"))
        if self._folder is None and is_path:
            raise CheckpointError(f"there is no folder {path}")
        self._first_sizes = self._tokenizer_sizes()
        # Where `tensors` found the weights, and the `stamp_of` each file that it opened.
        self.weights_folder = self._folder or Path()
        self.stamps: dict[str, tuple[int, int, int]] = {}

    @property
    def is_folder(self) -> bool:
        return self._folder is not None

    def find(self, name: str) -> Path | None:
        """The file's path, after downloading it if need be; None if there is no such file."""
        if self._folder is None:
            return self._hub.fetch(name)
        return current(self._folder, name)

    def find_optional(self, name: str) -> Path | None:
        """Like `find`, but offline an uncached file counts as absent, so a cached model loads."""
        try:
            return self.find(name)
        except HubUnreachableError:
            return None

    def find_tokenizer_files(self, names: Iterable[str] = TOKENIZER_FILES) -> dict[str, Path]:
        """If the hub cannot be reached, this warns once and takes the rest from the cache."""
        find: Callable[[str], Path | None] = self.find
        found = {}
        for name in names:
            try:
                found[name] = find(name)
            except HubUnreachableError as error:
                find = self._hub.cached
                if not is_offline():
                    warn(f"{error}. Only the tokenizer files that are in the cache are used")
        return {name: path for name, path in found.items() if path}

    def require(self, name: str) -> Path:
        path = self.find(name)
        if path is None:
            self._refuse_gguf()
            raise CheckpointError(f"{self.name} is incomplete: it has no {name}")
        return path

    def _refuse_gguf(self) -> None:
        """Explains a missing file, if this is a repository of GGUF files."""
        if any(self._folder.glob("*.gguf")) if self._folder else "gguf" in self.name.lower():
            raise CheckpointError(_GGUF.format(self.name))

    def prefetch(self, name: str) -> None:
        """Downloads a file that is read later, perhaps offline. Any failure is left until then."""
        with contextlib.suppress(CheckpointError):
            self.find(name)

    @property
    def origin(self) -> tuple[str, str | None]:
        """The source and the revision that give these same files again."""
        return (str(self._folder), None) if self._folder else (self.name, self._hub.revision)

    @contextlib.contextmanager
    def for_other_libraries(self) -> Iterator[tuple[str, str | None]]:
        """A source and a revision under which a `from_pretrained` finds the files found here."""
        if self._folder is None:
            yield self.origin
        else:
            with as_saved(self._folder) as folder:
                yield str(folder), None

    def generation_config(self) -> dict[str, Any] | None:
        try:
            path = self.find("generation_config.json")
        except HubUnreachableError as error:
            warn(f"{error}. If it has one, it is left out, and config.json's settings apply")
            return None
        return None if path is None else read_object(path)

    def _tokenizer_sizes(self) -> dict[str, int]:
        """File sizes, to detect changes.

        Dates change whenever the model is saved over its source.
        """
        sizes = {}
        for name in TOKENIZER_FILES:
            with contextlib.suppress(OSError):
                if self._folder and (path := current(self._folder, name)):
                    sizes[name] = path.stat().st_size
        return sizes

    def tokenizer_files(self, names: Iterable[str] = TOKENIZER_FILES) -> dict[str, Path]:
        """The files to save beside the weights. A failure only warns, so the weights are saved."""
        if changed := sorted(dict(self._first_sizes.items() - self._tokenizer_sizes().items())):
            warn(
                f"the tokenizer's {listing(changed)} in {self.name} changed or went away after "
                "loading; what is there now is saved with the model. Pass tokenizer= to choose"
            )
        try:
            return self.find_tokenizer_files(names)
        except CheckpointError as error:
            warn(f"the model is saved without its tokenizer: {error}")
            return {}

    def config(self) -> dict[str, Any]:
        path = self.find("config.json")
        if path is None and self._folder:
            found = self._folder.glob("*/checkpoint.json")
            if inner := sorted((str(each.parent) for each in found), key=lambda at: (len(at), at)):
                raise CheckpointError(
                    f"{self.name} holds checkpoints, but no finished model; load one of them, "
                    f"such as {inner[-1]}"
                )
        return read_object(path or self.require("config.json"))

    def has_weights(self) -> bool:
        return any(map(self.find_optional, _WEIGHT_FILES))

    def tensors(self, *, of_adapter: bool = False) -> dict[str, Stored]:
        files, unreachable = _ADAPTER_FILES if of_adapter else _WEIGHT_FILES, None
        for name, open_file in files.items():
            try:
                path = self.find(name)
            except HubUnreachableError as error:
                # Offline, an absent file looks uncached, and a later format may be in the cache.
                unreachable = unreachable or error
                continue
            if path is not None:
                self.weights_folder, self.stamps = self._folder or path.parent, {}
                self._stamp(path)
                return self._shards(path, open_file) if name.endswith(".json") else open_file(path)
        if unreachable is not None:
            raise HubUnreachableError(
                f"{unreachable}. No other weight file of it is in the cache either"
            ) from unreachable
        self._refuse_gguf()
        names = " nor ".join(name for name in files if not name.endswith(".json"))
        raise CheckpointError(f"{self.name} has neither {names}, whole or sharded")

    def tensor_names(self) -> list[str] | None:
        """The tensor names of a safetensors checkpoint, if they need no download of its weights.

        A PyTorch file's names say nothing about ties, since it lists a tied weight under every
        name.
        """
        try:
            if index := self.find_optional("model.safetensors.index.json"):
                return list(_weight_map(index)) or None
            path = (self.find if self._folder else self._hub.cached)("model.safetensors")
            return None if path is None else list(open_safetensors(path))
        except CheckpointError:
            return None

    def _stamp(self, path: Path) -> Path:
        """Call this before opening the file, so that a replacement in between shows as a change."""
        with contextlib.suppress(OSError):  # opening it reports the problem
            self.stamps[path.name] = stamp_of(path)
        return path

    def _shards(self, index: Path, open_file: _Opener) -> dict[str, Stored]:
        shards = _weight_map(index)
        files = {
            shard: open_file(self._stamp(self.require(shard)))
            for shard in sorted({*shards.values()})
        }
        if absent := [f"{name} ({at})" for name, at in shards.items() if name not in files[at]]:
            raise CheckpointError(f"{index} lists tensors that its shards lack: {listing(absent)}")
        return {name: files[shard][name] for name, shard in shards.items()}


def stamp_of(path: Path) -> tuple[int, int, int]:
    """The inode, size and date, which change when the file is replaced or rewritten."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _weight_map(index: Path) -> dict[str, str]:
    """Reads an index. Shards are checked by name only, since the hub's cache is made of links."""
    shards = read_object(index).get("weight_map")
    if not isinstance(shards, dict):
        raise CheckpointError(f"{index} has no weight_map")
    for shard in shards.values():
        if not isinstance(shard, str) or shard in ("", ".", "..") or {"/", "\\"} & set(shard):
            raise CheckpointError(f"{index} names {shard!r}, which is not a file in its folder")
    return shards


def read_object(path: Path, most_bytes: int = JSON_BYTES) -> dict[str, Any]:
    try:
        if (size := path.stat().st_size) > most_bytes:
            raise ValueError(f"it has {format_size(size)}; the most is {format_size(most_bytes)}")
        contents = json.loads(path.read_bytes())
        check_nesting("it", contents)
    except (OSError, ValueError, RecursionError) as error:
        deep = isinstance(error, RecursionError)
        cause = f"it is nested more than {NESTING} levels deep" if deep else error
        raise CheckpointError(f"{path} could not be read as JSON: {cause}") from error
    if not isinstance(contents, dict):
        raise CheckpointError(f"{path} holds a JSON {type(contents).__name__}, not an object")
    return contents
