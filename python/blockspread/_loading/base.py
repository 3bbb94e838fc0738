"""`Base`: the files that a model was loaded from, which a checkpoint may name and not copy."""

import weakref
from collections.abc import Mapping

from .._io.repository import Repository
from .._io.stored import Stored
from .family import Family


def stored_type(source: Stored) -> str:
    return source.packed.dtype if source.packed else source.dtype


class Base:
    """It keeps no file open, and reads nothing until a checkpoint needs its digests."""

    def __init__(
        self, repository: Repository, family: Family, sources: Mapping[str, Stored]
    ) -> None:
        """`sources` are the weights that `repository` has just opened, under the graph's names."""
        self.name, self.revision = repository.origin
        self.stamps = repository.stamps
        # For a model on the hub, this is its snapshot in the cache.
        self.folder = repository.weights_folder.resolve()
        if repository.is_folder:
            self.name = str(self.folder)
        self.family = family
        self.shapes = {name: source.shape for name, source in sources.items()}
        self.dtypes = {name: stored_type(source) for name, source in sources.items()}
        self.digests: dict[str, str] = {}
        self._sources = weakref.WeakValueDictionary(sources)

    def gave(self, name: str, source: Stored) -> bool:
        """Whether `source` is the one that this weight was loaded with."""
        return self._sources.get(name) is source
