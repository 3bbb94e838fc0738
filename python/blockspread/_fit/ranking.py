"""Says which of a run's evaluations is best, and when the run has stopped improving.

Both follow from the history alone, so a resumed run needs no other record of them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._util.arguments import listing, suggestion
from . import metrics
from .options import Options
from .state import State

_OPTIONS = (
    "metric_for_best_model",
    "greater_is_better",
    "early_stopping_patience",
    "load_best_model_at_end",
)
_LOWER_IS_BETTER = ("loss", "perplexity", "mse", "mae")


@dataclass(frozen=True)
class Ranking:
    # The metric's name in the history.
    metric: str
    greater_is_better: bool
    patience: int | None
    threshold: float

    def _evaluations(self, state: State) -> list[dict[str, Any]]:
        return [entry for entry in state.history[state.ranked_from :] if self.metric in entry]

    def _cost(self, entry: dict[str, Any]) -> float:
        value: float = entry[self.metric]
        return math.inf if not math.isfinite(value) else -value if self.greater_is_better else value

    def best_first(self, state: State) -> list[dict[str, Any]]:
        """The earlier of equal evaluations is better. As in transformers, step 0 is not ranked."""
        finite = (each for each in self._evaluations(state) if self._cost(each) < math.inf)
        return sorted((each for each in finite if each["step"]), key=self._cost)

    def has_stalled(self, state: State) -> bool:
        """As in transformers, a gain within the threshold is a miss, but still raises the bar."""
        least, misses = math.inf, 0
        for cost in (self._cost(each) for each in self._evaluations(state) if each["step"]):
            misses = 0 if least - cost > self.threshold else misses + 1
            least = min(least, cost)
        return self.patience is not None and misses >= self.patience


def choose_ranking(options: Options, names: Sequence[str]) -> Ranking | None:
    """`names` are the metrics that the run's evaluations will have, without "eval_"."""
    given = [name for name in _OPTIONS if getattr(options, name) is not None]
    if not options.load_best_model_at_end:
        given.remove("load_best_model_at_end")
    if not given:
        return None
    if not names:
        raise ValueError(f"{given[0]} needs --eval, or --validation-split-percentage")
    name = (options.metric_for_best_model or "loss").removeprefix("eval_")
    if name not in names:
        raise ValueError(
            f"metric_for_best_model is {options.metric_for_best_model!r}, but this run's metrics "
            f"are {listing(names)}.{_how_to_get(name, options) or suggestion(name, names)}"
        )
    rises = options.greater_is_better
    return Ranking(
        f"eval_{name}",
        not name.endswith(_LOWER_IS_BETTER) if rises is None else rises,
        options.early_stopping_patience,
        options.early_stopping_threshold,
    )


def _how_to_get(name: str, options: Options) -> str:
    if name in (*metrics.OF_TEXTS, *metrics.ROUGE.names) and not options.predict_with_generate:
        return f" For {name}, a model that generates needs --predict-with-generate"
    for each in (metrics.ROUGE, metrics.ENTITIES):
        if name in each.names and not each.is_installed():
            return f" {each.advice()}"
    return ""
