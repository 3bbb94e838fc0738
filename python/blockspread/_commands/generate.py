"""``blockspread generate``, which answers or continues one text, or a file of them."""

import argparse
import re
import sys
from collections.abc import Callable
from typing import Any

from .._fit import flags
from .._streamer import TextStreamer
from . import generate_file, speaker
from .answers import Answer


def add_flags(command: argparse.ArgumentParser) -> None:
    speaker.add_flags(command, "MODEL (TEXT | --input FILE)")
    # With nargs="?", Python before 3.12 would not find a text that comes after a flag.
    text = command.add_argument("text", metavar="TEXT", help="the prompt; - reads standard input")
    text.required = False
    command.add_argument(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="send the text through the chat template, and print only the answer; --system and "
        "--chat-template imply it",
    )
    for names in (("source_lang", "src_lang"), ("target_lang", "tgt_lang")):
        flags.add(command, names, "for mBART, M2M100 or NLLB", metavar="CODE")
    flags.add_option(command, "source_prefix", help="goes before each text, as T5 needs")
    generate_file.add_flags(command)


def _check_one_source(given: argparse.Namespace) -> None:
    if given.input is None:
        if given.text is None:
            given.command.error("give a TEXT, or --input FILE")
        for name in generate_file.OWN_FLAGS:
            if getattr(given, name) is not None:
                raise ValueError(f"{flags.spellings([name])[0]} needs --input")
    elif given.text is not None:
        if not re.match(r"\w+=", given.text):
            raise ValueError("give a TEXT or --input, but not both")
        given.settings.insert(0, given.text)


def _is_chat(given: argparse.Namespace) -> bool:
    is_implied = given.system is not None or given.chat_template is not None
    if is_implied and given.chat is False:
        raise ValueError("--system and --chat-template are for a chat; pass --chat")
    if (is_implied or given.chat) and (given.source_lang or given.target_lang):
        raise ValueError("a chat takes no --source-lang or --target-lang")
    return bool(is_implied or given.chat)


def _answer(given: argparse.Namespace) -> dict[str, Any]:
    messages = [*speaker.opening_messages(given), {"role": "user", "content": given.text}]
    with speaker.open_speaker(given, chats=True) as model:
        answer = Answer(model, None if given.json else sys.stdout)
        answer.generate(model.chat_prompt(messages))
    return {"text": answer.text, "ids": answer.ids}


def run(given: argparse.Namespace, say: Callable[[str], None]) -> dict[str, Any]:
    _check_one_source(given)
    given.chat = _is_chat(given) or given.chat
    if given.input is not None:
        return generate_file.run(given, say)
    text = sys.stdin.read().removesuffix("\n") if given.text == "-" else given.text
    given.text = (given.source_prefix or "") + text
    if given.chat:
        return _answer(given)
    with speaker.open_speaker(given, chats=False) as model:
        tokenizer = model.tokenizer
        streamer = TextStreamer(tokenizer) if model.streams and not given.json else None
        ids = model.generate(model.text_prompt(given.text), streamer)
    if streamer is None:
        say(tokenizer.decode(ids))
    return {"text": tokenizer.decode(ids), "ids": ids}
