"""``blockspread generate``, which answers or continues one text."""

import argparse
import sys
from collections.abc import Callable
from typing import Any

from .._fit import flags
from .._streamer import TextStreamer
from . import speaker
from .answers import Answer


def add_flags(command: argparse.ArgumentParser) -> None:
    speaker.add_flags(command, "MODEL TEXT")
    command.add_argument("text", metavar="TEXT")
    command.add_argument(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="send the text through the chat template, and print only the answer; --system and "
        "--chat-template imply it",
    )
    for names in (("source_lang", "src_lang"), ("target_lang", "tgt_lang")):
        command.add_argument(*flags.spellings(names), metavar="CODE", help="for mBART or NLLB")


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
    if _is_chat(given):
        return _answer(given)
    with speaker.open_speaker(given, chats=False) as model:
        tokenizer = model.tokenizer
        if given.chat is None and tokenizer.chat_template and not model.family.has_source:
            speaker.note(
                "this model has a chat template, but the text is continued as it is; for an answer "
                "to it, pass --chat"
            )
        streamer = TextStreamer(tokenizer) if model.streams and not given.json else None
        ids = model.generate(model.text_prompt(given.text), streamer)
    if streamer is None:
        say(tokenizer.decode(ids))
    return {"text": tokenizer.decode(ids), "ids": ids}
