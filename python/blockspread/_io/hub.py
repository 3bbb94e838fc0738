"""Fetches a model's files through huggingface_hub, whose token, cache and offline switch apply.

That library is imported only when needed: it takes several times as long as all of blockspread.
"""

from pathlib import Path

from ..errors import CheckpointError, HubUnreachableError


def is_offline() -> bool:
    """Whether the user has set HF_HUB_OFFLINE."""
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


class Hub:
    """One model on the hub.

    The first download pins the commit, so a branch that moves cannot mix two versions.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self.revision = name, revision
        self._is_pinned = False

    def _look_in_cache(self, file: str) -> object:
        """Returns a path, None if the cache does not know, or a sentinel if the file is absent."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self._name, file, revision=self.revision)

    def cached(self, file: str) -> Path | None:
        found = self._look_in_cache(file)
        return Path(found) if isinstance(found, str) else None

    def fetch(self, file: str) -> Path | None:
        """Returns the file's path, or None if the model has no such file."""
        if self._is_pinned and self._look_in_cache(file) is not None:
            return self.cached(file)
        path = self._download(file)
        if path is not None and path.parent.parent.name == "snapshots":
            self.revision, self._is_pinned = path.parent.name, True
        return path

    def _download(self, file: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        name = self._name
        try:
            return Path(hf_hub_download(name, file, revision=self.revision))
        except errors.LocalEntryNotFoundError as error:
            cause = error.__cause__
            if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
                return None  # a mirror's answer, which lacks the hub's own error code
            raise HubUnreachableError(
                f"{name} is not a folder, its {file} is not in the local cache, and the hub "
                f"could not be reached or does not know that name ({_one_line(cause or error)})"
            ) from error
        except errors.EntryNotFoundError:
            return None
        except errors.GatedRepoError as error:
            raise CheckpointError(
                f"{name} is gated: ask for access on its page of the hub, and set HF_TOKEN to a "
                f"token of that account ({_one_line(error)})"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise CheckpointError(
                f"{name} has no revision {self.revision!r} ({_one_line(error)})"
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise CheckpointError(
                f"{name!r} is neither a folder nor a model that can be read from the hub; a "
                f"private model needs HF_TOKEN ({_one_line(error)})"
            ) from error
        except Exception as error:
            # A full disk, or a broken transfer, whose type depends on the hub's HTTP library.
            raise CheckpointError(
                f"could not download {file} of {name}: {_one_line(error)}"
            ) from error
