"""What the tokenizer needs of the library that holds the vocabulary."""

from abc import ABC, abstractmethod

from ..errors import CheckpointError
from .settings import Settings


class Codec(ABC):
    """Turns text into ids and back. It neither pads, truncates nor adds special tokens."""

    size: int  # one more than the highest id
    opening: list[int]  # the special ids that go before a text
    closing: list[int]  # and after it

    @abstractmethod
    def encode(self, texts: list[str]) -> list[list[int]]: ...

    @abstractmethod
    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        """Each id is at least 0 and below `size`."""

    @abstractmethod
    def find(self, token: str) -> int | None: ...

    def id_of(self, role: str, settings: Settings) -> int | None:
        token = settings.named.get(role)
        return None if token is None else self.find(token.content)

    def marker(self, role: str, settings: Settings) -> list[int]:
        """The id of "bos" or "eos", if the settings add it to every text."""
        if not settings.options.get(f"add_{role}_token") or role not in settings.named:
            return []
        id = self.id_of(role, settings)
        if id is None:
            raise CheckpointError(f"it lacks the {role}_token {settings.named[role].content!r}")
        return [id]
