"""``blockspread generate --input``, which answers every prompt of a file."""

import argparse
import hashlib
import json
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._fit import flags
from .._fit.data import PROMPTS, Layout, Prompt, read_prompts
from .._fit.encoding import plain_prompt
from .._util.arguments import counted
from .._util.audience import is_watched
from ..errors import OutOfMemoryError
from .answer_file import AnswerFile, Record, as_line
from .speaker import Speaker, note, open_speaker, opening_messages

# The flags that mean nothing without --input.
OWN_FLAGS = (
    *("output", "resume", "overwrite", "source_column", "header", "encoding"),
    *("max_rows", "max_cache_tokens"),
)
# Without a terminal for the bar, a line of progress comes this often.
_SECONDS_BETWEEN_LINES = 30


def add_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--input",
        metavar="FILE",
        help="answer each prompt of a .txt, .jsonl, .csv or .parquet file",
    )
    command.add_argument(
        "--output", metavar="FILE", help="the answers, as JSON Lines; by default they are printed"
    )
    for name, meaning in [
        ("--resume", "continue a run that was stopped, if there is one"),
        ("--overwrite", "replace an earlier run's output"),
    ]:
        command.add_argument(name, action="store_true", default=None, help=meaning)
    flags.add_option(command, "source_column", help="the field of --input that has the prompt")
    for name in ("header", "encoding"):
        flags.add_option(command, name)
    for names, meaning in [
        (("max_rows", "batch_size"), "the most prompts that are answered at once"),
        (("max_cache_tokens",), "the most tokens in the key/value cache"),
    ]:
        flags.add(command, names, meaning, type=int, metavar="N")


def _read(given: argparse.Namespace) -> list[Prompt]:
    layout = Layout(
        PROMPTS,
        source_column=given.source_column,
        source_lang=given.source_lang,
        header=given.header is not False,
        line_by_line=True,
        encoding=given.encoding or Layout.encoding,
    )
    prompts = read_prompts(given.input, layout)
    if answered := [prompt.where for prompt in prompts if prompt.was_answered]:
        note(
            f"{len(answered)} of the chats end with the assistant's answer, which is left out and "
            f"generated again; the first is {answered[0]}"
        )
    return prompts


def _uses_template(given: argparse.Namespace, prompts: list[Prompt]) -> bool | None:
    """None leaves it to the model, since `finetune` learns instructions through any template."""
    if chat := next((prompt for prompt in prompts if not prompt.text), None):
        if given.chat is False:
            raise ValueError(f"{chat.where} is a chat, which needs the template; drop --no-chat")
        return True
    if given.chat is None and any(prompt.is_instruction for prompt in prompts):
        return None
    return bool(given.chat)


class _Job:
    """The prompts' ids and lengths, and their answers as records."""

    def __init__(self, given: argparse.Namespace, speaker: Speaker, prompts: list[Prompt]) -> None:
        self._given, self._speaker, self._prompts = given, speaker, prompts
        self._cuts: list[str] = []
        self._ids = [self._encode(prompt) for prompt in prompts]
        if self._cuts:
            note(
                f"{len(self._cuts)} of {len(prompts)} prompts are cut; the first is {self._cuts[0]}"
            )
        self._limits = [speaker.default_new_tokens(ids) for ids in self._ids]
        self.identity = self._identify()
        self.digest = _digest(dict(sorted(self.identity.items())))[:12]

    def _encode(self, prompt: Prompt) -> list[int]:
        speaker, prefix = self._speaker, self._given.source_prefix or ""

        def on_cut(how: str) -> None:
            self._cuts.append(f"{prompt.where}: {how}")

        try:
            if speaker.chats:
                messages = prompt.messages + [
                    {"role": "user", "content": prefix + prompt.text}
                ] * bool(prompt.text)
                opening = opening_messages(self._given) if messages[0]["role"] != "system" else []
                return speaker.chat_prompt([*opening, *messages], prompt.variables, on_cut)
            text = prompt.text
            if prompt.is_instruction:
                text = plain_prompt(speaker.family, *(m["content"] for m in prompt.messages), text)
            return speaker.text_prompt(prefix + text, on_cut)
        except ValueError as error:
            raise ValueError(f"{prompt.where}: {error}") from error

    def _identify(self) -> dict[str, Any]:
        """What the answers depend on. The devices change only their rounding."""
        given, model = self._given, self._speaker.model
        return {
            **model.generation_config | self._speaker.settings,
            "prompts": _digest({"ids": self._ids, "rows": [each.row for each in self._prompts]}),
            "weights": [
                *(_weights_of(name) for name in (given.model, given.adapter) if name),
                *(given.revision, model.dtype, model.quantization),
            ],
        }

    def _text(self, index: int, ids: list[int]) -> str:
        """A continuation is decoded after its prompt, since that decides its leading space."""
        speaker, decode = self._speaker, self._speaker.tokenizer.decode
        ends = speaker.end_ids
        ids = [id for id in ids if id not in ends]
        if speaker.chats or speaker.family.has_source:
            return decode(ids)
        prompt, whole = decode(self._ids[index]), decode(self._ids[index] + ids)
        return whole.removeprefix(prompt) if whole.startswith(prompt) else decode(ids)

    def _record(self, index: int, ids: list[Any]) -> Record:
        is_several = isinstance(ids[0], list)
        text = [self._text(index, each) for each in ids] if is_several else self._text(index, ids)
        row = self._prompts[index].row
        return {"index": index, "input": row, "text": text, "ids": ids, "run": self.digest}

    def is_sound(self, record: Record) -> bool:
        """Whether a record that was read from a file is what this job would write for its ids."""
        index, ids, size = record.get("index"), record.get("ids"), self._speaker.family.classes

        def is_answer(each: Any) -> bool:
            is_filled = isinstance(each, list) and len(each) > 0
            return is_filled and all(type(id) is int and 0 <= id < size for id in each)

        if type(index) is not int or not 0 <= index < len(self._ids) or not isinstance(ids, list):
            return False
        has_ids = is_answer(ids) or (len(ids) > 1 and all(map(is_answer, ids)))
        return has_ids and as_line(record) == as_line(self._record(index, ids))

    def run(self, answers: dict[int, Record], add: Callable[[Record], None]) -> None:
        """Generates what `answers` lacks. `add` puts each record there."""
        said_at = time.monotonic()

        def on_result(index: int, ids: list[Any]) -> None:
            nonlocal said_at
            add(self._record(index, ids))
            if not is_watched() and time.monotonic() - said_at > _SECONDS_BETWEEN_LINES:
                note(f"{len(answers)} of {len(self._ids)} prompts are answered")
                said_at = time.monotonic()

        bounds = {name: getattr(self._given, name) for name in ("max_rows", "max_cache_tokens")}
        lengths: dict[str, Any] = {"max_new_tokens": self._limits} if self._limits[0] else {}
        try:
            self._speaker.model.generate_batch(
                self._ids,
                on_result=on_result,
                skip=list(answers),
                **bounds | self._speaker.call_settings | lengths,
            )
        except (ValueError, OutOfMemoryError) as error:
            where = [prompt.where for prompt in self._prompts]
            text = re.sub(r"prompts\[(\d+)\]", lambda found: where[int(found[1])], str(error))
            raise type(error)(text) from error
        self._note_cut_answers(answers)

    def _note_cut_answers(self, answers: dict[int, Record]) -> None:
        def is_cut(index: int, ids: list[Any]) -> bool:
            if isinstance(ids[0], list):
                return any(is_cut(index, each) for each in ids)
            return len(ids) == self._limits[index] and ids[-1] not in self._speaker.end_ids

        if cut := [index for index in sorted(answers) if is_cut(index, answers[index]["ids"])]:
            note(
                f"{len(cut)} of the answers were cut at their default length; the first is for "
                f"{self._prompts[cut[0]].where}. Pass --max-new-tokens to set the length"
            )


def _digest(fields: dict[str, Any]) -> str:
    return hashlib.sha256(as_line(fields).encode()).hexdigest()


def _weights_of(name: str) -> Any:
    """A hub model's name, or the size and date of each of a folder's weight files."""
    if not (folder := Path(os.path.expanduser(name))).is_dir():
        return name
    files = sorted(each for each in folder.iterdir() if each.suffix in (".safetensors", ".bin"))
    return [(each.name, each.stat().st_size, int(each.stat().st_mtime)) for each in files]


def _print_answers(given: argparse.Namespace, say: Callable[[str], None]) -> dict[str, Any]:
    """Prints each answer once all the earlier ones have come."""
    prompts, answers, printed = _read(given), dict[int, Record](), 0

    def add(record: Record) -> None:
        nonlocal printed
        answers[record["index"]] = record
        while printed in answers:
            say(as_line(answers[printed]).removesuffix("\n"))
            printed += 1

    with open_speaker(given, chats=_uses_template(given, prompts)) as speaker:
        _Job(given, speaker, prompts).run(answers, add)
    return {"answers": [json.loads(as_line(answers[index])) for index in sorted(answers)]}


def _write_answers(given: argparse.Namespace, output: AnswerFile, prompts: list[Prompt]) -> None:
    with open_speaker(given, chats=_uses_template(given, prompts)) as speaker:
        job = _Job(given, speaker, prompts)
        if output.is_complete(job.digest, len(prompts)):
            note(f"{output.path} is complete already")
            return
        output.start(job.identity, job.is_sound)
        if output.answers:
            note(f"resuming after {len(output.answers)} of {len(prompts)} answers")
        try:
            job.run(output.answers, output.add)
            output.finish()
        except BaseException:
            if output.answers and output.partial.exists():
                note(
                    f"{len(output.answers)} of {len(prompts)} answers are kept in "
                    f"{output.partial}; pass --resume to continue"
                )
            raise
    note(f"wrote {counted(len(prompts), 'answer')} to {output.path}")


def run(given: argparse.Namespace, say: Callable[[str], None]) -> dict[str, Any]:
    if given.output is None:
        if given.resume or given.overwrite:
            raise ValueError("--resume and --overwrite need --output")
        return _print_answers(given, say)
    output = AnswerFile(given.output, resume=bool(given.resume), overwrite=bool(given.overwrite))
    prompts = _read(given)
    if output.path.exists() and output.path.samefile(os.path.expanduser(given.input)):
        raise ValueError("--output would replace --input; name another file")
    with output.held():
        _write_answers(given, output, prompts)
    return {"output": str(output.path), "prompts": len(prompts)}
