"""A model's files, in a folder or on the hub."""

import json
import os
from pathlib import Path
from typing import Any

from .._arguments import listing
from ..errors import CheckpointError, HubUnreachableError
from .safetensors_file import open_safetensors
from .stored import Stored

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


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

    def _download(self, name: str, may_be_missing: bool) -> Path | None:
        # Imported here, because it takes several times as long as the rest of blockspread.
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self._name, name, revision=self._revision))
        except errors.LocalEntryNotFoundError as error:
            if may_be_missing:
                return None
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

    def find(self, name: str, *, may_be_missing: bool = False) -> Path | None:
        """The file's path, after downloading it if need be; None if there is no such file."""
        if self._folder is None:
            return self._download(name, may_be_missing)
        return self._folder / name if os.path.isfile(self._folder / name) else None

    def require(self, name: str) -> Path:
        path = self.find(name)
        if path is None:
            raise CheckpointError(f"{self._name} is incomplete: it has no {name}")
        return path

    def config(self) -> dict[str, Any]:
        return _read_object(self.require("config.json"))

    def tensors(self) -> dict[str, Stored]:
        if whole := self.find(_WEIGHTS, may_be_missing=True):
            return open_safetensors(whole)
        index = self.find(_INDEX)
        if index is None:
            raise CheckpointError(
                f"{self._name} has neither {_WEIGHTS} nor {_INDEX}. If it has a pytorch_model.bin, "
                "load that with transformers and save it again with save_pretrained"
            )
        shards = _read_object(index).get("weight_map")
        if not isinstance(shards, dict):
            raise CheckpointError(f"{index} has no weight_map")
        for shard in shards.values():
            if not isinstance(shard, str) or os.path.basename(shard) != shard:
                raise CheckpointError(f"{index} names {shard!r}, which is not a file in its folder")
        files = {
            shard: open_safetensors(self.require(shard)) for shard in sorted({*shards.values()})
        }
        if absent := [f"{name} ({at})" for name, at in shards.items() if name not in files[at]]:
            raise CheckpointError(f"{index} lists tensors that its shards lack: {listing(absent)}")
        return {name: files[shard][name] for name, shard in shards.items()}


def _read_object(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} could not be read as JSON: {error}") from error
    if not isinstance(contents, dict):
        raise CheckpointError(f"{path} holds a JSON {type(contents).__name__}, not an object")
    return contents
