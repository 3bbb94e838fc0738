"""Fine-tuning from end to end: an epoch of LoRA on chats, and a large file's first step."""

import argparse
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from harness import Row, compare, race

import blockspread as bs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
RATE = 1e-4


def _texts(seed: int, median_words: float, count: int) -> Iterator[str]:
    """Passages of Python's help text, whose lengths are log-normal."""
    words, random = " ".join(topics.values()).split(), np.random.default_rng(seed)
    lengths = 1 + random.lognormal(np.log(median_words), 0.8, count).astype(int)
    for start, length in zip(random.integers(len(words) - 2000, size=count), lengths, strict=True):
        yield " ".join(words[start : start + length])


def write_chats(path: Path) -> None:
    """200 chats, of which every fourth has two exchanges."""
    questions, answers = _texts(0, 8, 250), _texts(1, 16, 250)
    with path.open("w") as file:
        for index in range(200):
            turns = [("user", questions), ("assistant", answers)] * (1 + (index % 4 == 0))
            messages = [{"role": role, "content": next(texts)} for role, texts in turns]
            print(json.dumps({"messages": messages}), file=file)


class Ours:
    """TRL scores every token of a chat by default, so we do too."""

    def __init__(self, data: Path) -> None:
        bs.load_tokenizer(MODEL)  # imports transformers
        self.data = data

    def run(self, **options: Any) -> float:
        result = bs.fit(
            MODEL,
            self.data,
            output_dir=self.data.parent / "ours",
            overwrite_output_dir=True,
            devices=["cpu", "cpu"],
            train_on_prompt=True,
            num_train_epochs=1,
            learning_rate=RATE,
            lora_r=LORA["r"],
            lora_alpha=LORA["lora_alpha"],
            lora_target_modules=LORA["target_modules"],
            quiet=True,
            **options,
        )
        result.model.close()
        return result.metrics["loss"]

    def prepare(self) -> float:
        return self.run(max_train_samples=8)

    step = run


class Trl:
    def __init__(self, data: Path) -> None:
        import datasets
        import peft
        import transformers
        import trl

        datasets.disable_caching()
        datasets.disable_progress_bars()
        self.datasets, self.peft, self.trl, self.data = datasets, peft, trl, data
        self.printer = transformers.PrinterCallback

    def run(self, count: int | None = None, **options: Any) -> float:
        chats = [json.loads(line) for line in self.data.read_text().splitlines()[:count]]
        options |= {"num_train_epochs": 1, "learning_rate": RATE, "disable_tqdm": True}
        trainer = self.trl.SFTTrainer(
            MODEL,
            self.trl.SFTConfig(str(self.data.parent / "trl"), use_cpu=True, **options),
            train_dataset=self.datasets.Dataset.from_list(chats),
            peft_config=self.peft.LoraConfig(task_type="CAUSAL_LM", **LORA),
        )
        trainer.remove_callback(self.printer)
        loss = trainer.train().training_loss
        trainer.save_model()
        return float(loss)

    def prepare(self) -> float:
        return self.run(8, bf16=False)

    step = run


def chats(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    """The one update whose loss the sides agree on also warms them up."""
    write_chats(data := folder / "chats.jsonl")
    pair = race([partial(Ours, data), partial(Trl, data)], options.rounds, warm_ups=0)
    yield Row("Fine-tune on 200 chats", "TRL's SFTTrainer", compare(*pair), target=2)


class FirstStep:
    """`fit` up to the end of its first update, of a model that is too small to matter."""

    def __init__(self, data: Path) -> None:
        self.data, self.tokenizer = data, bs.load_tokenizer(MODEL)
        self.config = {"model_type": "llama", "vocab_size": len(self.tokenizer), "hidden_size": 8}
        self.config |= {"intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}

    def prepare(self) -> int:
        return self.step()

    def step(self) -> int:
        options = {"tokenizer": self.tokenizer, "max_steps": 1, "devices": ["cpu"], "quiet": True}
        with bs.init(self.config) as model:
            return bs.fit(model, self.data, max_seq_length=2048, **options).data["train"]["tokens"]


class Tokenizing:
    """`AutoTokenizer` on texts that are in memory already. Its memory is that of the ids alone."""

    def __init__(self, data: Path) -> None:
        import transformers

        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        with data.open() as file:
            self.texts = ["".join(json.loads(line).values()) for line in file]

    def prepare(self) -> int:
        return self.step()

    def step(self) -> int:
        parts = (self.texts[at : at + 1000] for at in range(0, len(self.texts), 1000))
        rows = (ids for part in parts for ids in self.tokenizer(part)["input_ids"])
        tokens = sum(len(ids) + 1 for ids in rows)  # with an EOS
        self.counted_bytes = 4 * tokens
        return tokens


def large_file(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    with (data := folder / "pairs.jsonl").open("w") as file:
        for prompt, answer in zip(_texts(0, 8, 10**6), _texts(1, 8, 10**6), strict=True):
            print(json.dumps({"prompt": prompt, "completion": f" {answer}"}), file=file)
    pair = race([partial(FirstStep, data), partial(Tokenizing, data)], options.rounds, warm_ups=0)
    yield Row("First step of a million rows", "tokenizing alone", compare(*pair), memory_target=3)
