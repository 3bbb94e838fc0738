"""A model's files, in a folder or on the hub."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._arguments import listing
from ..errors import CheckpointError, HubUnreachableError
from .folders import current
from .pytorch_file import open_pytorch
from .safetensors_file import open_safetensors
from .stored import Stored

_Opener = Callable[[Path], dict[str, Stored]]

# In the order of search. Only the first that exists is downloaded.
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


class Repository:
    """A folder if `source` names one, and otherwise a model on the hub."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        self._name = os.fspath(source)
        self._revision = revision
        path = Path(os.path.expanduser(self._name))
        self._folder = path if os.path.isdir(path) else None
        if os.path.isfile(path):
            raise CheckpointError(
                f"{path} is a file; pass the folder that holds it and config.json"
            )
        is_path = not isinstance(source, str) or source.startswith(("/", ".", "~"))
        if self._folder is None and is_path:
            raise CheckpointError(f"there is no folder {path}")

    def _download(self, name: str) -> Path | None:
        # Imported here, because it takes several times as long as the rest of blockspread.
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self._name, name, revision=self._revision))
        except errors.LocalEntryNotFoundError as error:
            raise HubUnreachableError(
                f"{self._name} is not a folder, its {name} is not in the local cache, and the hub "
                f"could not be reached ({error.__cause__ or error})"
            ) from error
        except errors.EntryNotFoundError:
            return None
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise CheckpointError(
                f"{self._name!r} is neither a folder nor a model that the hub lets us read: {error}"
            ) from error
        except Exception as error:
            # A full disk, or a broken transfer, whose type depends on the hub's HTTP library.
            raise CheckpointError(f"could not download {name} of {self._name}: {error}") from error

    def find(self, name: str) -> Path | None:
        """The file's path, after downloading it if need be; None if there is no such file."""
        if self._folder is None:
            return self._download(name)
        return current(self._folder, name)

    def find_optional(self, name: str) -> Path | None:
        """Offline, an absent file looks like an uncached one, and must not stop a cached model."""
        try:
            return self.find(name)
        except HubUnreachableError:
            return None

    def require(self, name: str) -> Path:
        path = self.find(name)
        if path is None:
            raise CheckpointError(f"{self._name} is incomplete: it has no {name}")
        return path

    def optional_object(self, name: str) -> dict[str, Any] | None:
        path = self.find_optional(name)
        return None if path is None else read_object(path)

    def config(self) -> dict[str, Any]:
        path = self.find("config.json")
        if path is None and (lora := self.optional_object("adapter_config.json")):
            raise CheckpointError(
                f"{self._name} holds only an adapter; load its base model "
                f"({lora.get('base_model_name_or_path')}), and then call load_adapter"
            )
        return read_object(path or self.require("config.json"))

    def tensors(self, *, of_adapter: bool = False) -> dict[str, Stored]:
        files, unreachable = _ADAPTER_FILES if of_adapter else _WEIGHT_FILES, None
        for name, open_file in files.items():
            try:
                path = self.find(name)
            except HubUnreachableError as error:
                # Offline, an absent file looks like an uncached one, and a later one may be cached.
                unreachable = unreachable or error
                continue
            if path is not None:
                return self._shards(path, open_file) if name.endswith(".json") else open_file(path)
        if unreachable is not None:
            raise HubUnreachableError(
                f"{unreachable}. No other weight file of it is in the cache either"
            ) from unreachable
        names = " nor ".join(name for name in files if not name.endswith(".json"))
        raise CheckpointError(f"{self._name} has neither {names}, whole or sharded")

    def tensor_names(self) -> list[str] | None:
        """Those of a safetensors checkpoint, if they can be had without downloading its weights.

        A PyTorch file's names say nothing, since it lists a tied weight under all of them.
        """
        try:
            index = self.optional_object("model.safetensors.index.json")
            if index is not None:
                return list(index.get("weight_map") or ()) or None
            path = self._at_hand("model.safetensors")
            return None if path is None else list(open_safetensors(path))
        except CheckpointError:
            return None

    def _at_hand(self, name: str) -> Path | None:
        if self._folder is not None:
            return self.find(name)
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(self._name, name, revision=self._revision)
        return Path(cached) if isinstance(cached, str) else None

    def _shards(self, index: Path, open_file: _Opener) -> dict[str, Stored]:
        shards = read_object(index).get("weight_map")
        if not isinstance(shards, dict):
            raise CheckpointError(f"{index} has no weight_map")
        for shard in shards.values():
            if not isinstance(shard, str) or os.path.basename(shard) != shard:
                raise CheckpointError(f"{index} names {shard!r}, which is not a file in its folder")
        files = {shard: open_file(self.require(shard)) for shard in sorted({*shards.values()})}
        if absent := [f"{name} ({at})" for name, at in shards.items() if name not in files[at]]:
            raise CheckpointError(f"{index} lists tensors that its shards lack: {listing(absent)}")
        return {name: files[shard][name] for name, shard in shards.items()}


def read_object(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} could not be read as JSON: {error}") from error
    if not isinstance(contents, dict):
        raise CheckpointError(f"{path} holds a JSON {type(contents).__name__}, not an object")
    return contents
