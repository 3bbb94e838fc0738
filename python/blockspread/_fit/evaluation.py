"""Scores a model on held-out rows: by loss, by accuracy, and by what it generates."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._devices.inputs import IGNORED
from .._loading.family import Family
from .._model import Model, state_of
from .._runtime import generation_settings
from .._runtime.generation import Generation
from .._tokenizer import Tokenizer
from .collating import own_part
from .corpus import Corpus
from .encoding import generation_length
from .interrupts import Interrupts
from .labels import score_rows
from .languages import generation_settings_for
from .metrics import (
    ENTITIES,
    OF_TEXTS,
    ROUGE,
    OptionalMetrics,
    entity_tags,
    score_entities,
    score_rouge,
    score_texts,
)
from .objectives import REWARDS, Objective
from .options import Options
from .progress import Progress
from .rows import Row, in_parts

# In a mesh, a signal to stop waits for the end of a call of `generate_batch`. So a call gets only
# this many batches there, which is enough for ended rows to be replaced.
_BATCHES_BETWEEN_CHECKS = 4


def optional_metrics(family: Family, corpus: Corpus, options: Options) -> list[OptionalMetrics]:
    """The metrics that suit the run, but whose packages may be missing."""
    has_entities = family.task == "token-classification" and entity_tags(corpus.classes)
    suits = {ROUGE: options.predict_with_generate, ENTITIES: corpus.eval and has_entities}
    return [each for each in suits if suits[each]]


def metric_names(family: Family, corpus: Corpus, options: Options) -> list[str]:
    """The metrics that `Evaluator.run` will return, without their "eval_"."""
    if not corpus.eval:
        return []
    names = ["loss"]
    if corpus.has_preferences:
        return [*names, *REWARDS]
    if family.task == "token-classification":
        names += ["accuracy"]
    if corpus.problem_type:
        names += score_rows(corpus.problem_type, np.zeros((1, 1)), np.zeros((1, 1)))
    if family.task in ("causal-lm", "masked-lm"):
        names += ["perplexity"]
    if options.predict_with_generate:
        names += OF_TEXTS
    optional = optional_metrics(family, corpus, options)
    return names + [name for each in optional if each.is_installed() for name in each.names]


def identity(corpus: Corpus, options: Options) -> dict[str, Any]:
    """What the metrics depend on besides the weights."""
    generating = {name: getattr(options, name) for name in ("num_beams", "generation_max_length")}
    return {"sha256": corpus.eval_fingerprint, **generating}


class Evaluator:
    """Evaluates a model. The constructor checks the settings without running the model."""

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer | None,
        corpus: Corpus,
        options: Options,
        objective: Objective,
    ) -> None:
        self._corpus, self._objective, rows = corpus, objective, corpus.eval
        self._model, self._tokenizer, self._rows, self._options = model, tokenizer, rows, options
        self._family = state_of(model).definition.family
        self._size = options.eval_batch_size or options.batch_size
        self._names = metric_names(self._family, corpus, options)
        # What the last evaluation generated, in the order of the rows.
        self.predictions: list[str] | None = None
        if options.predict_with_generate:
            if rows[0].reference is None:
                raise ValueError("predict_with_generate needs texts of prompts and completions")
            longest = max(self._rows, key=lambda row: row.prompt_length)
            ids = longest.input_ids[None, : longest.prompt_length]
            settings = self._settings() | {"max_new_tokens": self._max_new_tokens(longest)}
            Generation(state_of(model), ids, np.ones_like(ids), None, None, settings)

    def run(self, progress: Progress, interrupts: Interrupts) -> dict[str, float]:
        """Returns the metrics, and leaves dropout off."""
        self._model.eval()
        metrics = self._objective.evaluate(self._size, progress, interrupts)
        metrics = metrics or self._score_labels(progress, interrupts)
        if self._options.predict_with_generate:
            metrics |= self._score_generation(progress, interrupts)
        return {f"eval_{name}": value for name, value in metrics.items()}

    def _score_labels(self, progress: Progress, interrupts: Interrupts) -> dict[str, float]:
        rows = sorted(self._rows, key=lambda row: -row.num_tokens)
        tagging = self._family.task == "token-classification"
        problem_type = self._corpus.problem_type
        total, group = 0.0, state_of(self._model).group
        # For each of this replica's rows: its words' guessed classes or its logits, and its labels.
        scored: list[tuple[Any, Any]] = []
        for part in progress.track(list(in_parts(rows, self._size)), "evaluating"):
            interrupts.check_pending()
            batch = self._corpus.collator.own_batch([[row] for row in part], group)
            out = self._model.forward(
                **batch,
                reduction="sum",
                return_logits=self._family.classifies,
                micro_batches=self._options.micro_batches,
                output_router_logits=False,  # the balancing loss says nothing about the labels
            )
            total += float(out["loss"])
            if tagging:
                guesses, labels = out["logits"].numpy().argmax(-1), batch["labels"]
                for guess, label in zip(guesses, labels, strict=True):
                    scored.append((guess[label != IGNORED], label[label != IGNORED]))
            elif problem_type and own_part(part, group):
                scored += zip(out["logits"].numpy().copy(), batch["labels"], strict=True)
        count = sum(row.num_labels for row in rows)
        metrics = {"loss": total / count}
        if tagging or problem_type:
            everyone = [row for theirs in group.gather_replicas(scored) for row in theirs]
            metrics |= self._score_classes(*zip(*everyone, strict=True))
        if self._family.task in ("causal-lm", "masked-lm"):
            metrics["perplexity"] = math.inf if metrics["loss"] > 700 else math.exp(metrics["loss"])
        return metrics

    def _score_classes(self, outputs: Sequence[Any], labels: Sequence[Any]) -> dict[str, float]:
        if self._corpus.problem_type:
            return score_rows(self._corpus.problem_type, np.array(outputs), np.array(labels))
        metrics = {"accuracy": float(np.mean(np.concatenate(outputs) == np.concatenate(labels)))}
        if "f1" in self._names and (tags := entity_tags(self._corpus.classes)):
            metrics |= score_entities(outputs, labels, tags)
        return metrics

    def _max_new_tokens(self, row: Row) -> int:
        used = 0 if self._family.has_source else row.prompt_length
        return int(min(generation_length(self._options), self._family.positions - used))

    def _ends(self) -> list[int]:
        """The model's own EOS ids, and the tokenizer's, which a seq2seq model's config may lack."""
        assert self._tokenizer is not None
        own = generation_settings.end_ids(self._model.generation_config)
        taught = self._tokenizer.eos_token_id
        return own if taught in (None, *own) else [*own, int(taught or 0)]

    def _settings(self) -> dict[str, Any]:
        beams = self._options.num_beams
        return {
            **({} if beams is None else {"num_beams": beams}),
            "eos_token_id": self._ends(),
            "do_sample": False,
            "num_return_sequences": 1,
            "return_dict_in_generate": False,
            "tokenizer": self._tokenizer,
        }

    def _generate(self, rows: Sequence[Row], on_result: Callable[..., object]) -> list[Any]:
        return self._model.generate_batch(
            [row.input_ids[: row.prompt_length] for row in rows],
            max_new_tokens=[self._max_new_tokens(row) for row in rows],
            max_rows=self._options.eval_batch_size,
            on_result=on_result,
            progress=False,
            **self._settings(),
        )

    def _score_generation(self, progress: Progress, interrupts: Interrupts) -> dict[str, float]:
        assert self._tokenizer is not None
        group, ends = state_of(self._model).group, self._ends()
        own: dict[int, tuple[str, int]] = {}
        # A forced language code is not part of the text.
        languages = generation_settings_for(self._family, self._tokenizer)
        start = int(self._family.has_source and languages.get("forced_bos_token_id") is not None)
        size = _BATCHES_BETWEEN_CHECKS * self._size if group.size > 1 else len(self._rows)
        with progress.counting(len(self._rows), "generating") as advance:
            for part in in_parts(range(len(self._rows)), size):
                interrupts.check_pending()
                indices = own_part(part, group)
                answers = self._generate([self._rows[at] for at in indices], lambda *_: advance(1))
                for index, ids in zip(indices, answers, strict=True):
                    written = list(itertools.takewhile(lambda id: id not in ends, ids[start:]))
                    own[index] = self._tokenizer.decode(written).strip(), len(written)
                advance(len(part) - len(indices))
        everyone = sorted(item for theirs in group.gather_replicas(own) for item in theirs.items())
        self.predictions = predictions = [text for _, (text, _) in everyone]
        length = sum(count for _, (_, count) in everyone)
        references = [(row.reference or "").strip() for row in self._rows]
        scores = score_texts(predictions, references, self._options.target_lang)
        if "rouge1" in self._names:
            scores |= score_rouge(predictions, references)
        return {**scores, "gen_len": length / len(predictions)}
