"""`Workload`: the batch size and training settings that a model's memory depends on."""

from collections.abc import Sequence
from dataclasses import dataclass

from .._core import Schedule
from .._util.arguments import choice, integer, strings
from .._util.limits import BEAMS, LORA_RANK, TOKENS

SCHEDULES = {
    "auto": Schedule.AUTO,
    "naive": Schedule.NAIVE,
    "gpipe": Schedule.GPIPE,
    "1f1b": Schedule.ONE_F_ONE_B,
    "zero-bubble": Schedule.ZERO_BUBBLE,
}
# Each optimizer's update op, and whether it keeps a running mean of the gradients.
OPTIMIZERS = {
    "adamw": ("adamw", True),
    "adafactor": ("adafactor", False),
    "adafactor-momentum": ("adafactor", True),
    "sgd": ("sgd", False),
    "sgd-momentum": ("sgd", True),
}
# The rank that is assumed or advised, which is `add_lora`'s default.
USUAL_LORA_RANK = 8

# The fields of bs_workload.
CoreWorkload = tuple[int, int, int, str | None, bool, int, int, int, int]


@dataclass(frozen=True)
class Workload:
    """The largest batch that a model will see, and how it will be trained or run.

    `seq_len` is the input length. `target_len` is an encoder-decoder's target length, and defaults
    to `seq_len`. `optimizer` is "adamw", "adafactor", "sgd", "adafactor-momentum" or
    "sgd-momentum". None means inference: `forward` with its logits, or `generate` if
    `max_new_tokens` is set. `lora_target_modules` is `add_lora`'s `target_modules`, such as
    "all-linear".

    A workload is only a description. To freeze the model, add LoRA or turn on gradient
    checkpointing, call the model's methods.

    >>> work = bs.Workload(batch_size=4, seq_len=512, target_len=128, optimizer="adafactor")
    """

    batch_size: int = 8
    seq_len: int = 128
    target_len: int | None = None
    optimizer: str | None = "adamw"
    micro_batches: int | None = None
    schedule: str = "auto"
    gradient_checkpointing: bool = False
    freeze_embeds: bool = False
    lora_rank: int | None = None
    max_new_tokens: int = 0
    num_beams: int = 1
    lora_target_modules: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        for name in ("batch_size", "seq_len"):
            integer(name, getattr(self, name), 1, TOKENS)
        for name, most in {
            "target_len": TOKENS,
            "micro_batches": TOKENS,
            "lora_rank": LORA_RANK,
        }.items():
            if getattr(self, name) is not None:
                integer(name, getattr(self, name), 1, most)
        integer("num_beams", self.num_beams, 1, BEAMS)
        integer("max_new_tokens", self.max_new_tokens, 0, TOKENS)
        for name in ("gradient_checkpointing", "freeze_embeds"):
            if (value := getattr(self, name)) not in (True, False):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        if (targets := self.lora_target_modules) is not None:
            if self.lora_rank is None:
                raise ValueError("lora_target_modules has no effect without lora_rank")
            if not isinstance(targets, str):
                names = tuple(strings("each of lora_target_modules", targets))
                object.__setattr__(self, "lora_target_modules", names)
        choice("schedule", self.schedule, list(SCHEDULES))
        if self.optimizer is not None:
            choice("optimizer", self.optimizer, list(OPTIMIZERS))
        longest = max(self.seq_len, self.target_len or 0) + self.max_new_tokens
        if int(self.batch_size) * int(self.num_beams) * int(longest) > TOKENS:
            raise ValueError(f"a workload's batch may have at most {TOKENS:,} tokens")


def for_core(work: Workload, has_source: bool) -> CoreWorkload:
    op, has_mean = OPTIMIZERS[work.optimizer] if work.optimizer else (None, False)
    lengths = (work.seq_len, work.target_len or work.seq_len) if has_source else (0, work.seq_len)
    parts = min(work.micro_batches or 0, work.batch_size)
    step = (op, has_mean, parts, SCHEDULES[work.schedule])
    return (work.batch_size, *lengths, *step, work.max_new_tokens, work.num_beams)


def describe(work: Workload, has_source: bool) -> str:
    name = (work.optimizer or "").capitalize().replace("Adamw", "AdamW").replace("Sgd", "SGD")
    target = f" source and {work.target_len or work.seq_len} target" * (
        has_source and bool(work.optimizer or not work.max_new_tokens)
    )
    parts = [
        f"Training with {name.replace('-', ' and ')}" if name else "Inference",
        f"{work.batch_size} × {work.seq_len}{target} tokens",
        work.max_new_tokens and f"generating {work.max_new_tokens} more",
        work.max_new_tokens and work.num_beams > 1 and f"{work.num_beams} beams",
        work.lora_rank and f"LoRA of rank {work.lora_rank}",
        work.freeze_embeds and "frozen embeddings",
        work.gradient_checkpointing and "recomputation",
    ]
    return ", ".join(part for part in parts if isinstance(part, str))
