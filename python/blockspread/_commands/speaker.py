"""What ``blockspread generate`` and ``blockspread chat`` share: flags, a model, and its answers."""

import argparse
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._api import check_before_loading, load
from .._fit import flags, languages
from .._fit.chat_templates import with_template
from .._fit.options import SHORTHANDS, read_options, scalar
from .._io.repository import Repository
from .._io.tuned import ADAPTER_CONFIG, SUBFOLDER, find_tuned
from .._loading.family import Family
from .._model import Model, state_of
from .._runtime.generation_settings import end_ids
from .._tokenizer import Tokenizer, chat_template_of, language_codes, plain_ids
from .._tokenizer_loading import load_tokenizer
from .._util.arguments import integer
from .._util.signals import scope
from ..errors import CheckpointError

Message = dict[str, str]
# A chat template's other variables, such as "tools".
_Variables = Mapping[str, Any] | None

# The options that are shared with finetune and plan.
_MODEL_OPTIONS = (
    "task",
    "revision",
    "dtype",
    "quantize",
    "device_map",
    "max_memory",
    "offload",
    "bfloat16_matmuls",
)
_SETTINGS = {
    "max_new_tokens": (
        int,
        "the answer's most tokens; by default the model's, or 256, or in a chat 1024",
    ),
    "min_new_tokens": (int, "the answer's fewest tokens"),
    "max_length": (int, "as --max-new-tokens, but a causal model counts the prompt"),
    "min_length": (int, "as --min-new-tokens, but a causal model counts the prompt"),
    "length_penalty": (float, "for beams; above 0 it favours long answers"),
    "num_beams": (int, "search with this many beams; the answer is then not streamed"),
    "temperature": (float, "divides the logits, for sampling"),
    "top_k": (int, "sample among this many tokens"),
    "top_p": (float, "sample among the tokens that have this much probability"),
    "min_p": (float, "sample among the tokens with this share of the likeliest one's probability"),
    "repetition_penalty": (float, "above 1 it discourages tokens that have come already"),
    "no_repeat_ngram_size": (int, "ban repeats of this many tokens"),
    "seed": (int, "fixes the samples"),
}
_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_USUAL_NEW_TOKENS = {"text": 256, "chat": 1024}
# Where no length is asked for, a prompt that must be cut leaves this share of the positions free.
_ANSWERS_SHARE = 0.25


class TooLongError(ValueError):
    """A prompt has more tokens than the model has positions for."""


def add_flags(command: argparse.ArgumentParser, arguments: str = "MODEL") -> None:
    command.usage = f"%(prog)s {arguments} [options]"
    command.epilog = "Any other setting of generate may follow the arguments as NAME=VALUE."
    command.set_defaults(settings=[])
    command.add_argument("model", metavar="MODEL", help="a hub name or a folder")
    command.add_argument("--adapter", metavar="NAME", help="a LoRA adapter's folder or hub name")
    for name in (*_MODEL_OPTIONS, "tokenizer"):
        flags.add_option(command, name)
    meaning = "this many devices share each block, so that all work on one prompt"
    flags.add(command, ["tensor_parallel"], meaning, type=int, default=1, metavar="N")
    flags.add_option(
        command, "chat_template", help="a Jinja file or text, or a model to take it from"
    )
    command.add_argument("--system", metavar="TEXT", help="a chat's system message")
    command.add_argument(
        "--truncation", action="store_true", help="cut a text that leaves no room for the answer"
    )
    meaning = "where to cut; by default a source's end, and a causal model's prompt's start"
    flags.add(command, ["truncation_side"], meaning, choices=["left", "right"])
    meaning = "sample the tokens; by default the model's choice"
    flags.add(command, ["do_sample"], meaning, action=argparse.BooleanOptionalAction)
    meaning = "end an answer once it has this text; repeat the flag for several"
    flags.add(command, ["stop_strings", "stop"], meaning, action="append", metavar="TEXT")
    for name, (kind, meaning) in _SETTINGS.items():
        flags.add(command, [name], meaning, type=kind, metavar="N" if kind is int else "X")


def note(text: str) -> None:
    print(f"blockspread: {text}", file=sys.stderr, flush=True)


def opening_messages(given: argparse.Namespace) -> list[Message]:
    return [] if given.system is None else [{"role": "system", "content": given.system}]


@dataclass(frozen=True)
class Speaker:
    """A model with its tokenizer, and the settings that the command line adds to its own."""

    model: Model
    tokenizer: Tokenizer
    settings: dict[str, Any]
    # Where a text that is too long is cut. With None it is refused.
    truncation_side: str | None
    # Whether prompts go through the chat template.
    chats: bool

    @property
    def usual_new_tokens(self) -> int:
        return _USUAL_NEW_TOKENS["chat" if self.chats else "text"]

    @property
    def call_settings(self) -> dict[str, Any]:
        """The keywords of `Model.generate`, but for a default length."""
        return self.settings | {"tokenizer": self.tokenizer}

    @property
    def family(self) -> Family:
        return state_of(self.model).definition.family

    @property
    def streams(self) -> bool:
        return (self.model.generation_config | self.settings).get("num_beams") in (None, 1)

    @property
    def _has_length(self) -> bool:
        """A causal model's own max_length does not count, since a prompt may leave none of it."""
        own = self.model.generation_config if self.family.has_source else {}
        return any((own | self.settings).get(key) for key in ("max_new_tokens", "max_length"))

    def _capacity(self, *, roomy: bool) -> float:
        """The most tokens in a prompt. With `roomy`, an answer of a useful length still fits."""
        positions = self.family.positions
        if self.family.has_source:
            return positions
        if new := self.settings.get("max_new_tokens"):
            most = None if math.isinf(positions) else int(positions)
            return positions - integer("max_new_tokens", new, 1, most) + 1
        if (length := self.settings.get("max_length")) is not None:
            positions = min(positions, integer("max_length", length, 2) - 1)
        return positions - roomy * int(min(self.usual_new_tokens, positions * _ANSWERS_SHARE))

    def _check_fits(self, prompt: list[int]) -> list[int]:
        if len(prompt) > (most := self._capacity(roomy=False)):
            limit = "the model's positions" + " and the length" * (most < self.family.positions)
            advice = "shorten it" if self.truncation_side else "pass --truncation to cut it"
            raise TooLongError(
                f"the prompt has {len(prompt)} tokens, but {limit} allow only {most}; {advice}"
            )
        return prompt

    def text_prompt(self, text: str, on_cut: Callable[[str], None] = note) -> list[int]:
        prompt = self.tokenizer.encode(text)
        if self.truncation_side and len(prompt) > (most := self._capacity(roomy=True)):
            on_cut(
                f"the text is cut on the {self.truncation_side}, to {most} of {len(prompt)} tokens"
            )
            cut = self.tokenizer(text, max_length=int(most), truncation_side=self.truncation_side)
            prompt = cut["input_ids"][0].tolist()
        if not prompt:
            raise ValueError("the text is empty, and this model has no token to start from")
        return self._check_fits(prompt)

    def _rendered(self, messages: Sequence[Message], variables: _Variables) -> list[int]:
        return list(
            self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=False, **variables or {}
            )
        )

    def excess(self, messages: Sequence[Message], variables: _Variables = None) -> int:
        """The tokens that these messages must lose to leave room for an answer."""
        return int(max(len(self._rendered(messages, variables)) - self._capacity(roomy=True), 0))

    def chat_prompt(
        self,
        messages: Sequence[Message],
        variables: _Variables = None,
        on_cut: Callable[[str], None] = note,
    ) -> list[int]:
        """Truncation cuts only the last message's text, so the template's own tokens stay."""
        *earlier, last = messages
        if self.truncation_side and self.excess(messages, variables):
            ids = plain_ids(self.tokenizer, last["content"])
            kept = len(ids)
            while (excess := self.excess(messages, variables)) and excess < kept:
                kept -= excess
                part = ids[:kept] if self.truncation_side == "right" else ids[-kept:]
                messages = [*earlier, last | {"content": self.tokenizer.decode(part, False)}]
            if kept < len(ids):
                side = self.truncation_side
                on_cut(f"the message is cut on the {side}, to {kept} of {len(ids)} tokens")
        return self._check_fits(self._rendered(messages, variables))

    def _start(self, prompt: list[int]) -> int:
        """The tokens of a sequence that come before its new ones."""
        return 1 if self.family.has_source else len(prompt)

    def default_new_tokens(self, prompt: list[int]) -> int | None:
        """The answer's most tokens, or None if the settings have a length."""
        if self._has_length:
            return None
        own, start = self.model.generation_config, self._start(prompt)
        usual = max(self.usual_new_tokens, (own.get("max_length") or 0) - start)
        least = self.settings.get("min_new_tokens") or self.settings.get("min_length") or 0
        wanted = max(own.get("max_new_tokens") or usual, least)
        return int(min(wanted, self.family.positions - start + 1))

    def generate(self, prompt: list[int], streamer: Any = None) -> list[int]:
        """The ids that `Model.generate` gives. It says so if a default length cuts them short."""
        start, limit = self._start(prompt), self.default_new_tokens(prompt)
        room = self.family.positions - start + 1
        settings = self.call_settings | ({"max_new_tokens": limit} if limit else {})
        settings.pop("return_dict_in_generate", None)
        if (self.model.generation_config | settings).get("num_return_sequences") not in (None, 1):
            raise ValueError(
                "several answers for each prompt need blockspread generate --input FILE; use that, "
                "or pass num_return_sequences=1"
            )
        mask = [[1] * len(prompt)]  # without it, a pad id in the text would be taken for padding
        (ids,) = self.model.generate(
            [prompt], mask, streamer=streamer, return_dict_in_generate=False, **settings
        ).tolist()
        if (new := len(ids) - start) == limit and ids[-1] not in self.end_ids:
            if new < room:
                cause = f"pass --max-new-tokens {min(2 * new, room)} for a longer one"
            elif len(prompt) > self._capacity(roomy=True):
                cause = "pass --truncation to leave it more of the model's positions"
            else:
                cause = "the model has no more positions"
            note(f"the answer was cut at {new} tokens; {cause}")
        return list(ids)

    @property
    def end_ids(self) -> list[int]:
        return end_ids(self.model.generation_config | self.settings)


def _read_settings(given: argparse.Namespace) -> dict[str, Any]:
    settings = {name: getattr(given, name) for name in (*_SETTINGS, "do_sample", "stop_strings")}
    settings = {name: value for name, value in settings.items() if value is not None}
    pairs = (word.split("=", 1) for word in given.settings)
    return settings | {name: scalar(value) for name, value in pairs}


def _note_unused(settings: dict[str, Any], model: Model) -> None:
    unused = [name for name in _FOR_SAMPLING if settings.get(name) is not None]
    if unused and not (model.generation_config | settings).get("do_sample"):
        note(f"the search is not random, so {unused[0]} has no effect; pass --do-sample")


def _load_adapter(model: Model, source: str) -> None:
    """Also takes the settings that the adapter was saved with, such as an end token it learnt."""
    model.load_adapter(source)
    if os.path.isdir(inner := os.path.join(os.path.expanduser(source), SUBFOLDER)):
        source = source if Repository(source).find(ADAPTER_CONFIG) else inner  # a run's folder
    tuned = find_tuned(Repository(source))
    if tuned and isinstance(settings := tuned.model.get("generation_config"), dict):
        model.generation_config = settings
    if tuned and tuned.record.get("quantization") and not model.quantization:
        note(f"the adapter was trained over quantized weights; for those, pass {source} as MODEL")


def _find_tokenizer(given: argparse.Namespace) -> Tokenizer:
    """An adapter's own tokenizer comes before the model's, since training may have changed it."""
    if given.tokenizer:
        return load_tokenizer(given.tokenizer)
    if given.adapter and Repository(given.adapter).find_tokenizer_files():
        return load_tokenizer(given.adapter)
    try:
        return load_tokenizer(given.model, revision=given.revision)
    except CheckpointError as error:
        raise type(error)(f"{error}; pass --tokenizer with a model that has one") from error


def _for_languages(
    given: argparse.Namespace, family: Family, tokenizer: Tokenizer
) -> tuple[Tokenizer, dict[str, Any]]:
    """The tokenizer, and the settings that generate the target language."""
    source, target = given.source_lang, given.target_lang
    if (source or target) and not language_codes(tokenizer):
        raise ValueError("the model's tokenizer has no language codes, so it takes no languages")
    tokenizer = languages.with_languages(
        tokenizer, source, target, needs_target=True, stored_too=True
    )
    return tokenizer, languages.generation_settings_for(family, tokenizer)


def _for_chats(
    given: argparse.Namespace, model: Model, tokenizer: Tokenizer
) -> tuple[Tokenizer, dict[str, Any]]:
    """The tokenizer with its template, and the settings that stop at the end of a turn."""
    if model.task != "causal-lm":
        raise ValueError(
            f"{given.model} is a {model.task} model, which holds no chat; give it a plain text "
            "with blockspread generate"
        )
    size, tokenizer = len(tokenizer), with_template(tokenizer, given.chat_template)
    if len(tokenizer) > size:
        raise ValueError(
            f"the chat template of {given.chat_template} has tokens that the model has never seen. "
            "Name another template, or first train the model on this one with blockspread finetune"
        )
    ends = end_ids(model.generation_config)
    named = {*ends, *chat_template_of(tokenizer).end_ids, tokenizer.eos_token_id}
    return tokenizer, {"eos_token_id": sorted(id for id in named if id is not None)}


@scope
def open_speaker(given: argparse.Namespace, *, chats: bool | None) -> Iterator[Speaker]:
    """Loads and spreads the model that the flags describe.

    With `chats=None`, prompts go through the chat template if the model has one.
    """
    settings = _read_settings(given)
    shared = read_options(
        {n: v for n, v in vars(given).items() if n in (*_MODEL_OPTIONS, *SHORTHANDS)}
    )
    check_before_loading(given.devices, shared.device_map, shared.max_memory)
    model = load(
        given.model,
        task=shared.task,
        dtype=shared.dtype or "float32",
        revision=shared.revision,
        quantize=shared.quantize,
    )
    if given.adapter:
        _load_adapter(model, given.adapter)
    family = state_of(model).definition.family
    if not family.generates:
        raise ValueError(f"{given.model} is a model for {model.task}, which generates no text")
    _note_unused(settings, model)
    tokenizer = _find_tokenizer(given)
    has_template = bool(tokenizer.chat_template) and not family.has_source
    chats = has_template if chats is None else chats
    if has_template and not chats and given.chat is None:
        note(
            "this model has a chat template, but the text is continued as it is; for an answer "
            "to it, pass --chat"
        )
    tokenizer, implied = (
        _for_chats(given, model, tokenizer) if chats else _for_languages(given, family, tokenizer)
    )
    usual_side = "right" if family.has_source else "left"
    side = given.truncation_side or (usual_side if given.truncation else None)
    with model.spread_on_devices(
        given.devices,
        device_map=shared.device_map or "auto",
        max_memory=shared.max_memory,
        offload=shared.offload,
        bfloat16_matmuls=shared.bfloat16_matmuls,
        tensor_parallel=given.tensor_parallel,
    ):
        yield Speaker(model, tokenizer, implied | settings, side, chats)
