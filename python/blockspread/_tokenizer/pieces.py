"""spiece.model or tokenizer.model, through `sentencepiece`."""

import re
from pathlib import Path

from .codec import Codec
from .settings import AddedToken, Settings

_SPACE = "▁"
# The protobuf for `normalizer_spec { add_dummy_prefix: false }`, which overrides a model's own when
# appended to it. Not every version of sentencepiece has a call for this.
_NO_PREFIX = b"\x1a\x02\x18\x00"


def _pattern(token: AddedToken) -> str:
    pattern = re.escape(token.content)
    if token.flags.get("single_word"):
        pattern = rf"(?<!\w){pattern}(?!\w)"
    before, after = (r"\s*" if token.flags.get(side) else "" for side in ("lstrip", "rstrip"))
    return before + pattern + after


class Pieces(Codec):
    """sentencepiece would spell out a special token in a text, so we cut those out ourselves."""

    def __init__(self, settings: Settings, path: Path) -> None:
        import sentencepiece

        self._model = model = sentencepiece.SentencePieceProcessor()
        model.LoadFromSerializedProto(path.read_bytes() + (b"" if settings.is_t5 else _NO_PREFIX))
        count = model.get_piece_size()
        self._pieces = dict(enumerate(model.id_to_piece(list(range(count)))))
        self._ids = {piece: id for id, piece in self._pieces.items()}

        # T5's sentinels follow the pieces, counting down.
        sentinels = [
            AddedToken(f"<extra_id_{n}>") for n in reversed(range(settings.sentinel_count))
        ]
        named = [token for token in settings.named.values() if token.content in self._ids]
        added: dict[str, AddedToken] = {}
        self.size = count
        for token in [*settings.numbered, *sentinels, *named, *settings.unnamed]:
            added.setdefault(token.content, token)
            if token.content not in self._ids:
                id = self.size if token.id is None else token.id
                if id in self._pieces:
                    raise ValueError(f"the added token {token.content!r} cannot have id {id}")
                self._ids[token.content], self._pieces[id] = id, token.content
                self.size = max(self.size, id + 1)
        self._special = {self._ids[text] for text in added if added[text].flags["special"]}
        self._added = sorted(added.values(), key=lambda token: -len(token.content))
        self._finder = re.compile("|".join(f"({_pattern(t)})" for t in self._added) or "(?!)")
        self.opening, self.closing = self.marker("bos", settings), self.marker("eos", settings)

        # T5 starts a word after every special token, which is what sentencepiece does unasked.
        # Llama's space depends on the place and the settings, so there we add it ourselves.
        self._is_t5 = settings.is_t5
        self._space_first = settings.options.get("add_prefix_space") is not False
        self._space_later = self._space_first and bool(settings.options.get("legacy"))
        # transformers doubles a space that is already there only for Mistral's legacy setting.
        self._doubles_space = self._space_later and settings.model_type == "mistral"

    def _encode_plain(self, text: str, is_first: bool) -> list[int]:
        wants_space = self._space_first if is_first else self._space_later
        has_space = text.startswith((" ", _SPACE)) and not self._doubles_space
        if text and wants_space and not has_space and not self._is_t5:
            text = " " + text
        return list(self._model.encode(text))

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = []
        start = 0
        for match in self._finder.finditer(text):
            assert match.lastindex is not None
            ids += self._encode_plain(text[start : match.start()], start == 0)
            ids.append(self._ids[self._added[match.lastindex - 1].content])
            start = match.end()
        return ids + self._encode_plain(text[start:], start == 0)

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [self._encode(text) for text in texts]

    def _bytes(self, id: int) -> bytes:
        piece: str = self._pieces.get(id, "")
        if id < self._model.get_piece_size() and self._model.is_byte(id):
            return bytes.fromhex(piece[3:5])  # spelled like <0x0A>
        return piece.replace(_SPACE, " ").encode()

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        kept = [id for id in ids if not (skip_special_tokens and id in self._special)]
        text = b"".join(map(self._bytes, kept)).decode(errors="replace")
        return text.removeprefix(" ") if self._is_t5 or self._space_first else text

    def find(self, token: str) -> int | None:
        return self._ids.get(token)
