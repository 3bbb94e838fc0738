"""`FitResult`, which `fit` returns."""

from dataclasses import dataclass, field
from typing import Any

from .._model import Model
from .._tokenizer import Tokenizer
from .state import for_json
from .trainer import FINISHED


@dataclass(frozen=True)
class FitResult:
    """What `fit` returns. A resumed run's figures include the part before its checkpoint.

    >>> result = bs.fit("google/flan-t5-small", "train.csv", "test.csv")
    >>> result.metrics["eval_loss"], result.data["train"]["truncated_sources"]
    """

    model: Model = field(repr=False)
    tokenizer: Tokenizer | None = field(repr=False)
    # The number of updates, and how many of them were skipped because their gradients overflowed.
    steps: int
    skipped_steps: int
    # The last "loss" of training, and the last evaluation's "eval_loss", "eval_bleu" and so on.
    # With `load_best_model_at_end`, the model, these metrics and the predictions are the best's.
    metrics: dict[str, float]
    # Each entry has "step" and "epoch", and the figures of either training or an evaluation.
    history: list[dict[str, Any]] = field(repr=False)
    # For "train" and "eval": counts of examples, rows and tokens, and of what was truncated.
    data: dict[str, dict[str, int]]
    # The time that the updates took.
    seconds: float
    tokens_per_second: float
    # What the last evaluation generated.
    predictions: list[str] | None = field(repr=False)
    output_dir: str | None
    # "finished", "early_stopping" or "callback".
    stop_reason: str = FINISHED
    # If an option ranks the evaluations: the best one's step, metric and any checkpoint.
    best_step: int | None = None
    best_metric: float | None = None
    best_checkpoint: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Returns the figures, ready for JSON. This is what results.json holds.

        >>> json.dumps(result.to_dict())
        """
        left_out = ("model", "tokenizer", "predictions")
        return dict(for_json({name: v for name, v in vars(self).items() if name not in left_out}))
