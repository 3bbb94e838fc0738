"""tokenizer.json, or vocab.json with merges.txt, through `tokenizers`."""

from pathlib import Path
from typing import Any

from .codec import Codec
from .settings import Settings

# Unlike GPT-2, Qwen2 takes digits one at a time, and keeps line ends apart from other spaces.
_QWEN2_WORDS = "|".join(
    [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        r"[^\r\n\p{L}\p{N}]?\p{L}+",
        r"\p{N}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


class Pipeline(Codec):
    """Wraps a `tokenizers.Tokenizer`, and gives it the settings' tokens that it lacks."""

    def __init__(self, pipeline: Any, settings: Settings) -> None:
        from tokenizers import AddedToken

        self._pipeline = pipeline
        present = {token.content for token in pipeline.get_added_tokens_decoder().values()}
        # A family's default names may belong to another vocabulary, so they never make new ids.
        named = [token for token in settings.named.values() if self.find(token.content) is not None]
        for token in [*settings.numbered, *named, *settings.unnamed]:
            if token.content not in present:
                present.add(token.content)
                pipeline.add_tokens([AddedToken(token.content, **token.flags)])
                if token.id not in (None, self.find(token.content)):
                    raise ValueError(f"the added token {token.content!r} cannot have id {token.id}")
        self.size = max(pipeline.get_vocab().values()) + 1

    def encode(self, texts: list[str]) -> list[list[int]]:
        # Not encode_batch, whose thread pool prints a warning in every process forked later.
        return [self._pipeline.encode(text, add_special_tokens=False).ids for text in texts]

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        return str(self._pipeline.decode(ids, skip_special_tokens=skip_special_tokens))

    def find(self, token: str) -> int | None:
        id: int | None = self._pipeline.token_to_id(token)
        return id


def _split_as_transformers_does(pipeline: Any, settings: Settings) -> None:
    """transformers splits words by the tokenizer's class, whatever the file says."""
    from tokenizers import pre_tokenizers

    if settings.model_type == "mistral":  # the one family whose file it takes as it is
        return
    prefix_space = settings.options.get("add_prefix_space")
    class_name = str(settings.options.get("tokenizer_class")).removesuffix("Fast")
    if settings.is_t5 and type(pipeline.model).__name__ == "Unigram":
        pipeline.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        )
    elif class_name == "LlamaTokenizer" and getattr(pipeline.model, "byte_fallback", False):
        scheme = "always" if settings.options.get("legacy") else "first"
        pipeline.normalizer = None
        pipeline.pre_tokenizer = pre_tokenizers.Metaspace(
            prepend_scheme="never" if prefix_space is False else scheme, split=False
        )
    elif class_name == "GPT2Tokenizer":  # SmolLM2's file also splits at digits
        pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
    elif prefix_space is not None and isinstance(pipeline.pre_tokenizer, pre_tokenizers.ByteLevel):
        pipeline.pre_tokenizer.add_prefix_space = bool(prefix_space)


def read_pipeline(settings: Settings, path: Path) -> Codec:
    import tokenizers

    pipeline = tokenizers.Tokenizer.from_file(str(path))
    # A file saved after training keeps the padding and the truncation of its last batch.
    pipeline.no_padding()
    pipeline.no_truncation()
    _split_as_transformers_does(pipeline, settings)
    codec = Pipeline(pipeline, settings)

    # Post-processors come in several kinds, and nest, so we watch what this one adds to a text.
    sample = pipeline.encode(f"a {pipeline.id_to_token(codec.size - 1)}")
    text = [at for at, added in enumerate(sample.special_tokens_mask) if not added]
    codec.opening, codec.closing = sample.ids[: text[0]], sample.ids[text[-1] + 1 :]
    return codec


def read_merges(settings: Settings, vocabulary: Path, merges: Path) -> Codec:
    import tokenizers
    from tokenizers import pre_tokenizers

    ids, pairs = tokenizers.models.BPE.read_file(str(vocabulary), str(merges))
    if not pairs:  # it would load, and then spell out every text byte by byte
        raise ValueError("there are no merges")
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE(ids, pairs))
    is_qwen2 = settings.model_type == "qwen2"
    to_bytes = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(settings.options.get("add_prefix_space")), use_regex=not is_qwen2
    )
    if is_qwen2:
        words = pre_tokenizers.Split(tokenizers.Regex(_QWEN2_WORDS), "isolated")
        pipeline.normalizer = tokenizers.normalizers.NFC()
        pipeline.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    else:
        pipeline.pre_tokenizer = to_bytes
    pipeline.decoder = tokenizers.decoders.ByteLevel()
    codec = Pipeline(pipeline, settings)
    # A Llama that borrows GPT-2's tokenizer has none of its own family's opening token.
    is_plain = settings.is_decoder_only and "add_bos_token" not in settings.stated
    codec.opening = [] if is_plain else codec.marker("bos", settings)
    codec.closing = codec.marker("eos", settings)
    return codec
