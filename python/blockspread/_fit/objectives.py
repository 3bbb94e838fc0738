"""What an update minimizes: the labels' cross-entropy, or DPO's loss over preferences."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._distributed.group import ProcessGroup
from .._model import Model, state_of
from ..errors import CheckpointError, warn
from .collating import own_part
from .corpus import Corpus
from .interrupts import Interrupts
from .options import Options
from .progress import Progress
from .rows import Row, in_parts
from .state import State

Group = Sequence[Row]
# The figures of DPO besides its loss, under TRL's names.
REWARDS = ("rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies")


class Objective:
    """The mean loss of all the labels in an update."""

    def __init__(self, model: Model, corpus: Corpus, options: Options) -> None:
        self._model, self._corpus, self._options = model, corpus, options
        self._balance_weight = state_of(model).definition.family.balance_weight

    @property
    def _ranks(self) -> ProcessGroup:
        return state_of(self._model).group

    def prepare(self, state: State, progress: Progress, interrupts: Interrupts) -> None:
        """Runs before the first update, also of a resumed run."""

    def describe(self) -> str:
        """What to say of the objective after the task's name."""
        return ""

    def evaluate(
        self, size: int, progress: Progress, interrupts: Interrupts
    ) -> dict[str, float] | None:
        """The figures of the held-out rows, or None if they are the usual ones of the labels."""
        return None

    def backward(self, indices: list[int], groups: Sequence[Group], seed: int) -> dict[str, float]:
        """Adds an update's gradients, and returns its figures. `indices` number the `groups`."""
        self._model.train(seed=seed)
        labels = sum(row.num_labels for group in groups for row in group)
        parts = in_parts(groups, self._options.batch_size)
        return {"loss": sum(self._add_part(part, labels) for part in parts)}

    def _add_part(self, part: list[Group], labels: int) -> float:
        options = self._options
        # A row of float labels is counted even where it only keeps a replica in the collectives.
        counted = max(labels, self._ranks.data) if part[0][0].has_float_labels else labels
        share = sum(row.num_labels for group in part for row in group) / labels
        out = self._model.forward_backward(
            **self._corpus.collator.own_batch(part, self._ranks, counted / labels),
            label_smoothing=options.label_smoothing,
            z_loss=options.z_loss,
            num_items_in_batch=counted,
            micro_batches=options.micro_batches,
            router_aux_loss_coef=self._balance_weight * share,
        )
        return float(out["loss"])


class DirectPreference(Objective):
    """DPO: the mean over the pairs of -log sigmoid(margin), with dropout off.

    An answer's reward is beta times the log of how much likelier it is under the model than under
    the reference, and the margin is the chosen answer's reward less the rejected answer's.

    The loss is no sum over labels, so a batch takes two pipelined calls. The first finds each
    answer's log-likelihood. The second is an ordinary backward pass, whose `label_weights` are the
    loss's derivatives by those log-likelihoods.

    The reference scores each pair once. It is the model without its adapter, or else the model as
    it is before the first update, so there is never a second model.
    """

    def __init__(self, model: Model, corpus: Corpus, options: Options) -> None:
        super().__init__(model, corpus, options)
        can_disable = state_of(model).can_disable_adapter
        self._uses_base = can_disable and options.dpo_reference != "start"
        if options.dpo_reference == "base" and not can_disable:
            raise ValueError(
                "--dpo-reference base needs a model that differs from its base only by LoRA "
                "adapters; leave it out"
            )
        if can_disable and not options.lora_r and options.dpo_reference is None:
            warn(
                "DPO's reference is the base model, without the adapter that the model came with. "
                "To hold to the model as it is now, as TRL does, pass --dpo-reference start; "
                "--dpo-reference base keeps the base"
            )
        self._held_out: list[Group] = list(in_parts(corpus.eval, 2))
        # For each pair to train on, and then each held-out pair; NaN until it is known.
        self._reference = np.full((len(corpus.groups) + len(self._held_out), 2), np.nan)

    def prepare(self, state: State, progress: Progress, interrupts: Interrupts) -> None:
        """The scores are kept in the state, since the weights that gave them may be gone."""
        if state.step:
            if state.reference_scores.size != self._reference.size:
                raise CheckpointError("the checkpoint is damaged: it lacks the reference's scores")
            self._reference[:] = state.reference_scores.reshape(-1, 2)
        elif not self._uses_base:
            self._model.eval()
            batches = list(in_parts(range(len(self._reference)), self._options.batch_size))
            for indices in progress.track(batches, "scoring the reference"):
                interrupts.check_pending()
                self._reference[indices] = self._likelihoods([*map(self._pair, indices)])
        state.reference_scores = self._reference

    def describe(self) -> str:
        reference = "without its adapter" if self._uses_base else "as it is at the start"
        return f", by DPO without dropout, against the model {reference}"

    def _pair(self, index: int) -> Group:
        held = index - len(self._corpus.groups)
        return self._held_out[held] if held >= 0 else self._corpus.training_rows(index, 0)

    def _likelihoods(self, pairs: list[Group]) -> NDArray[np.float64]:
        """[pairs, 2], from all the replicas."""
        out = self._model.forward(
            **self._corpus.collator.own_batch(pairs, self._ranks),
            reduction="none",
            return_logits=False,
            micro_batches=self._options.micro_batches,
            output_router_logits=False,
        )
        own = -out["loss"].numpy().sum(1, np.float64)[: 2 * len(own_part(pairs, self._ranks))]
        return np.concatenate(self._ranks.gather_replicas(own)).reshape(-1, 2)

    def _rewards(self, indices: Sequence[int], pairs: list[Group]) -> NDArray[np.float64]:
        if np.isnan(self._reference[indices]).any() and self._uses_base:
            with self._model.disable_adapter():
                self._reference[indices] = self._likelihoods(pairs)
        return np.asarray(
            self._options.beta * (self._likelihoods(pairs) - self._reference[indices])
        )

    def backward(self, indices: list[int], groups: Sequence[Group], seed: int) -> dict[str, float]:
        self._model.eval()
        size, rewards = self._options.batch_size, []
        for numbers, pairs in zip(in_parts(indices, size), in_parts(groups, size), strict=True):
            rewards.append(self._rewards(numbers, pairs))
            margins = rewards[-1] @ [1, -1]
            # A label's loss is minus its log-likelihood, so the chosen answer's weight is positive.
            slopes = self._options.beta * np.exp(-np.logaddexp(0, margins)) / len(groups)
            self._add_weighted(pairs, np.outer(slopes, [1, -1]), len(pairs) / len(groups))
        return _figures(np.concatenate(rewards))

    def _add_weighted(self, pairs: list[Group], weights: Any, share: float) -> None:
        batch = self._corpus.collator.own_batch(pairs, self._ranks)
        own = np.ravel(own_part(weights, self._ranks))
        self._model.forward_backward(
            **batch,
            label_weights=np.broadcast_to(own[:, None] if len(own) else 0, batch["labels"].shape),
            reduction="sum",
            micro_batches=self._options.micro_batches,
            router_aux_loss_coef=self._balance_weight * share,
        )

    def evaluate(self, size: int, progress: Progress, interrupts: Interrupts) -> dict[str, float]:
        rewards, held = [], range(len(self._corpus.groups), len(self._reference))
        for indices in progress.track(list(in_parts(held, size)), "evaluating"):
            interrupts.check_pending()
            rewards.append(self._rewards(indices, [*map(self._pair, indices)]))
        return _figures(np.concatenate(rewards))


def _figures(rewards: NDArray[np.float64]) -> dict[str, float]:
    chosen, rejected = rewards.T
    margins = chosen - rejected
    columns = np.logaddexp(0, -margins), chosen, rejected, margins, margins > 0
    return {
        name: float(each.mean()) for name, each in zip(("loss", *REWARDS), columns, strict=True)
    }


def make_objective(model: Model, corpus: Corpus, options: Options) -> Objective:
    return (DirectPreference if corpus.has_preferences else Objective)(model, corpus, options)
