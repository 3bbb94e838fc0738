"""Tiny tokenizers of each published kind, saved beside a tiny model of a family."""

import functools
import io
import json

import sentencepiece
import tokenizers
import transformers
from transformers.models.m2m_100 import tokenization_m2m_100

import blockspread as bs
from support.family_table import FAMILIES

WORDS = "the quick brown fox jumps over a lazy dog and cats sleep near warm rivers".split()  # noqa: SIM905
FOREIGN = [word[::-1] for word in WORDS]
_CORPUS = [" ".join(words[at:] + words[:at]) for words in (WORDS, FOREIGN) for at in range(15)]


def _write(path, contents):
    path.write_text(json.dumps(contents))


@functools.cache
def _pieces(first=0, last=30, **ids):
    """A SentencePiece model's bytes, and its pieces."""
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS[first:last]),
        model_writer=file,
        vocab_size=60,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **ids,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    return file.getvalue(), [model.id_to_piece(id) for id in range(3, model.get_piece_size())]


def _numbered(tokens):
    return {token: id for id, token in enumerate(dict.fromkeys(tokens))}


def _word_pieces(folder):
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words = [word for word in WORDS if not word.endswith("s")]
    (folder / "vocab.txt").write_text("\n".join([*special, *words, "jump", "cat", "river", "##s"]))


def _byte_pairs(folder, special):
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(_CORPUS[:15], 295, special_tokens=special, show_progress=False)
    trained.save_model(str(folder))


def _marian(folder, *, separate):
    (source, first), (target, second) = _pieces(0, 15), _pieces(15, 30)
    (folder / "source.spm").write_bytes(source)
    (folder / "target.spm").write_bytes(target)
    special = ["</s>", "<unk>", "<pad>"]
    _write(folder / "vocab.json", _numbered([*special, *first, *second * (not separate)]))
    if separate:  # the targets' ids are beyond the sources'
        _write(folder / "target_vocab.json", _numbered([*special, *map(str, range(70)), *second]))
    return {"separate_vocabs": separate}


def write_tokenizer(folder, kind):
    """`kind` is the stem of a class's name, or "Marian apart" for Marian with two vocabularies."""
    folder.mkdir(parents=True, exist_ok=True)
    stem, options = kind.split()[0], {}
    if stem in ("Bert", "DistilBert"):
        _word_pieces(folder)
    elif stem in ("Roberta", "Bart", "XLM"):
        _byte_pairs(folder, ["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    elif stem in ("GPT2", "Qwen2"):
        _byte_pairs(folder, ["<|endoftext|>"])
    elif stem == "Marian":
        options = _marian(folder, separate=kind != stem)
    elif stem in ("T5", "Pegasus"):
        (folder / "spiece.model").write_bytes(_pieces(pad_id=0, eos_id=1, unk_id=2, bos_id=-1)[0])
    elif stem == "Nllb":
        trained = tokenizers.SentencePieceBPETokenizer()
        special = ["<s>", "<pad>", "</s>", "<unk>", "eng_Latn", "fra_Latn", "ron_Latn"]
        trained.train_from_iterator(_CORPUS, 70, special_tokens=special, show_progress=False)
        trained.save(str(folder / "tokenizer.json"))
    else:
        (folder / "sentencepiece.bpe.model").write_bytes(_pieces()[0])
    if stem == "M2M100":
        codes = tokenization_m2m_100.FAIRSEQ_LANGUAGE_CODES["m2m100"]
        options = {"additional_special_tokens": [f"__{code}__" for code in codes]}
        _write(folder / "vocab.json", _numbered(["<s>", "<pad>", "</s>", "<unk>", *_pieces()[1]]))
    _write(folder / "tokenizer_config.json", {"tokenizer_class": f"{stem}Tokenizer", **options})
    return folder


def save_model(folder, name, kind, **changes):
    """Saves a model of the family table, which has no dropout, with a tokenizer of this kind."""
    task, config = FAMILIES[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_tokenizer(folder, kind))
    if kind in ("T5", "Bart"):  # for some model types, transformers reads no other file
        tokenizer.save_pretrained(folder)
    size = 1 + max([*tokenizer.get_vocab().values(), *getattr(tokenizer, "id_to_lang_token", ())])
    own = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("pad", "eos")}
    own |= {"vocab_size": size, "bos_token_id": tokenizer.bos_token_id}
    if config["model_type"] == "marian":
        own |= {"decoder_start_token_id": 2, "forced_eos_token_id": 0}
        own["decoder_vocab_size"] = len(tokenizer.target_encoder) if "apart" in kind else size
    if "text_config" in config:
        own = {"text_config": {**config["text_config"], **own}}
    config = bs.init({**config, **own}, task=task).config
    still = {key: 0.0 for key in config if "dropout" in key or key.endswith("pdrop")}
    with bs.init({**config, **still, **changes}, task=task) as model:
        model.save_pretrained(folder)
    return folder
