"""Checks a call's ids, masks and loss options, and brings them to the host in the core's types."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._devices.inputs import IGNORED, read_array, read_ids
from .._loading.family import Family
from .._util import arguments
from ..errors import warn


def read_rows(value: Any, name: str) -> NDArray[np.int64]:
    ids = read_ids(value, name)
    if ids.ndim != 2 or ids.size == 0:
        hint = "; wrap a single sequence in a list" if ids.ndim == 1 and ids.size else ""
        raise ValueError(
            f"{name} must have the shape [rows, length] and not be empty, but its shape is "
            f"{ids.shape}{hint}"
        )
    return ids


def check_shape(name: str, shape: tuple[int, ...], other: str, expected: tuple[int, ...]) -> None:
    if shape != expected:
        raise ValueError(f"{name} has the shape {shape}, but must match {other}: {expected}")


def _read_mask(value: Any, name: str, other: str, ids: NDArray[Any]) -> NDArray[np.bool_] | None:
    if value is None:
        return None
    mask = read_array(value, name)
    check_shape(name, mask.shape, other, ids.shape)
    wrong = mask[(mask != 0) & (mask != 1)]
    if wrong.size:
        raise ValueError(f"{name} must hold 1 for tokens and 0 for padding, but holds {wrong[0]}")
    return mask.astype(np.bool_)


@dataclass(frozen=True)
class Batch:
    """A batch's arrays. A model with one stack has only the target side."""

    source_ids: NDArray[np.int64] | None
    source_mask: NDArray[np.bool_] | None
    target_ids: NDArray[np.int64]
    target_mask: NDArray[np.bool_] | None
    positions: NDArray[np.int64] | None
    token_types: NDArray[np.int64] | None
    languages: NDArray[np.int64] | None
    labels: NDArray[np.int64] | None
    label_weights: NDArray[np.float32] | None
    # A float for each class. The labels are then zeros.
    targets: NDArray[np.float32] | None
    loss: _core.Loss

    def arrays(self) -> Any:
        """The arrays, in the core's order."""
        return tuple(vars(self).values())[:-1]

    def count_sequences(self) -> int:
        """The rows, and the further sequences that are packed into them."""
        if self.positions is None or self.target_mask is not None:
            return len(self.target_ids)
        return len(self.target_ids) + int((np.diff(self.positions) != 1).sum())

    def longest_sequence(self) -> int:
        """The length of a row, or of the longest sequence that is packed into the rows."""
        if self.positions is None or self.target_mask is not None:
            return int(self.target_ids.shape[1])
        starts = np.insert(np.diff(self.positions) != 1, 0, True, axis=1)
        return int(np.diff(np.flatnonzero(starts), append=starts.size).max())


def _shift_right(labels: NDArray[np.int64], family: Family) -> NDArray[np.int64]:
    config = family.text_config
    for key in ("decoder_start_token_id", "pad_token_id")[family.starts_with_last :]:
        if config.get(key) is None:
            raise ValueError(
                f"the config has no {key} (usually 0), which is needed to make the decoder's input "
                "from the labels; add it, or pass decoder_input_ids"
            )
    padded = np.where(labels == IGNORED, config["pad_token_id"], labels)
    ids = np.roll(padded, 1, axis=1)
    if family.starts_with_last:
        ids[:, 0] = padded[np.arange(len(ids)), (padded != config["pad_token_id"]).sum(1) - 1]
    else:
        ids[:, 0] = config["decoder_start_token_id"]
    return ids


def _decoder_ids(
    family: Family, source: Any, labels: Any, given: Any
) -> tuple[str, NDArray[np.int64]]:
    """The decoder's input, and the name of the argument that it comes from."""
    if given is not None:
        name, ids = "decoder_input_ids", read_rows(given, "decoder_input_ids")
    elif labels is not None:
        name, ids = "labels", _shift_right(labels, family)
    elif family.decodes_source:
        name, ids = "input_ids", _shift_right(source, family)
    else:
        raise ValueError(
            "this encoder-decoder needs labels or decoder_input_ids, as well as input_ids"
        )
    if len(ids) != len(source):
        raise ValueError(f"{name} has {len(ids)} rows, but input_ids has {len(source)}")
    return name, ids


def _check_is_taken(family: Family, **given: Any) -> None:
    takes = {
        "labels": family.classes > 0,
        "decoder_input_ids": family.has_source,
        "decoder_attention_mask": family.has_source,
        "position_ids": family.takes_positions,
        "token_type_ids": not family.refuses_token_types,
        "langs": family.languages > 0,
    }
    for name, value in given.items():
        if value is not None and not takes[name]:
            model_type = family.config["model_type"]
            raise ValueError(f"a {model_type} model whose task is {family.task!r} takes no {name}")


def _read_column(value: Any, name: str, ids: NDArray[np.int64]) -> NDArray[np.int64] | None:
    """An id for each token. A single row serves for all."""
    if value is None:
        return None
    column = read_rows(value, name)
    rows = len(ids) if len(column) == 1 else len(column)
    check_shape(name, (rows, column.shape[1]), "input_ids", ids.shape)
    return column if len(column) == rows else column.repeat(rows, axis=0)


def _read_token_types(family: Family, value: Any, ids: NDArray[np.int64]) -> NDArray[Any] | None:
    if (
        family.token_types_mark_images
        and value is not None
        and read_ids(value, "token_type_ids").any()
    ):
        raise ValueError(
            "token_type_ids marks an image's tokens, but a native model reads only text. "
            "For images, spread transformers' model as a PyTorch module"
        )
    # As in transformers, a model that has no token types ignores them.
    return _read_column(value, "token_type_ids", ids) if family.token_types else None


def _mask_by_length(family: Family, ids: NDArray[np.int64]) -> NDArray[np.bool_]:
    lengths = (ids != family.text_config["pad_token_id"]).sum(1, keepdims=True)
    return np.asarray(np.arange(ids.shape[1]) < lengths)


def _read_row_labels(
    family: Family, value: Any, rows: int
) -> tuple[NDArray[np.int64], NDArray[np.float32] | None, _core.Loss]:
    """A sequence classifier's labels as a column, its targets if it has any, and its loss."""
    given, classes = read_array(value, "labels"), family.classes
    implied = "single_label_classification"
    if classes == 1 or given.shape == (rows, classes):
        implied = "regression" if classes == 1 else "multi_label_classification"
    problem = family.config.get("problem_type") or implied
    width = 1 if problem == "single_label_classification" else classes
    if given.shape != (rows, width) and (width > 1 or given.shape != (rows,)):
        raise ValueError(
            f"labels has the shape {given.shape}, but {problem} of {rows} rows needs "
            f"{(rows,) if width == 1 else (rows, width)}"
        )
    if problem == "single_label_classification":
        return read_ids(given, "labels").reshape(rows, 1), None, _core.Loss.CROSS_ENTROPY
    targets = given.astype(np.float32, order="C").reshape(rows, width)
    if problem == "regression":
        loss, wanted, wrong = _core.Loss.SQUARED_ERROR, "finite", ~np.isfinite(targets)
    else:
        is_probability = (targets >= 0) & (targets <= 1)
        loss, wanted, wrong = _core.Loss.BINARY_CROSS_ENTROPY, "from 0 to 1", ~is_probability
    if wrong.any():
        raise ValueError(
            f"the labels of {problem} must be {wanted}, but one is {targets[wrong][0]}"
        )
    return np.zeros((rows, 1), np.int64), targets, loss


def _read_weights(value: Any, labels: Any, by_row: bool) -> NDArray[np.float32] | None:
    if value is None:
        return None
    if labels is None:
        raise ValueError("label_weights needs labels")
    weights = read_array(value, "label_weights").astype(np.float32, order="C")
    check_shape("label_weights", weights.shape, "labels", labels.shape[: 1 if by_row else 2])
    return weights.reshape(labels.shape)


def _leading_padding(mask: NDArray[np.bool_] | None) -> NDArray[np.bool_] | None:
    """The padding before each row's first token, or None if no row has any."""
    if mask is None:
        return None
    leading = np.arange(mask.shape[1]) < mask.argmax(1)[:, None]
    return leading if leading.any() else None


def warn_of_left_padding(family: Family, batch: Batch) -> None:
    """Warns if padding makes a row's loss differ from the loss that it has alone."""
    if batch.labels is None:
        return
    leading, problems, remedies = _leading_padding(batch.target_mask), [], []
    is_padded = leading is not None or _leading_padding(batch.source_mask) is not None
    if is_padded and family.counts_padding and batch.positions is None:
        problems.append("the padding moves its tokens to later positions")
        remedies.append("pass position_ids=np.maximum(np.cumsum(attention_mask, 1) - 1, 0)")
    is_causal = family.task == "causal-lm"
    if (
        is_causal
        and leading is not None
        and (batch.labels[:, 1:][leading[:, :-1]] != IGNORED).any()
    ):
        problems.append("its first token is scored from the padding before it")
        remedies.append("give the padding and each row's first token the label -100")
    if problems:
        other = f"; or {', and '.join(remedies)}" * family.takes_positions
        warn(
            f"a row that is padded on the left does not have the loss that it has alone, because "
            f"{', and '.join(problems)}. Pad on the right, with tokenizer.padding_side = 'right'"
            f"{other}"
        )


def read_batch(
    family: Family,
    *,
    input_ids: Any,
    attention_mask: Any,
    labels: Any,
    decoder_input_ids: Any = None,
    decoder_attention_mask: Any = None,
    position_ids: Any = None,
    token_type_ids: Any = None,
    langs: Any = None,
    label_weights: Any = None,
    ignore_index: int = IGNORED,
) -> Batch:
    """Checks and converts a call's inputs. The core checks the range of the ids itself."""
    ids = read_rows(input_ids, "input_ids")
    mask = _read_mask(attention_mask, "attention_mask", "input_ids", ids)
    if mask is None and family.masks_by_length:
        mask = _mask_by_length(family, ids)
    _check_is_taken(
        family,
        labels=labels,
        position_ids=position_ids,
        token_type_ids=token_type_ids,
        langs=langs,
        decoder_input_ids=decoder_input_ids,
        decoder_attention_mask=decoder_attention_mask,
    )
    ignore_index = read_ignore_index(ignore_index)
    by_row = family.task == "sequence-classification"
    targets, loss = None, _core.Loss.CROSS_ENTROPY
    if labels is not None and by_row:
        labels, targets, loss = _read_row_labels(family, labels, len(ids))
    elif labels is not None:
        labels = read_rows(labels, "labels")
        # An ignore_index outside the vocabulary must not reach the decoder's input.
        if not 0 <= ignore_index < family.vocabulary:
            labels[labels == ignore_index] = IGNORED

    source, source_mask, name = None, None, "input_ids"
    if family.has_source:
        source, source_mask = ids, mask
        name, ids = _decoder_ids(family, source, None if by_row else labels, decoder_input_ids)
        mask = _read_mask(decoder_attention_mask, "decoder_attention_mask", name, ids)
    if labels is not None and not by_row:
        check_shape("labels", labels.shape, name, ids.shape)
    if labels is not None and targets is None:
        labels[labels == ignore_index] = IGNORED
    return Batch(
        source,
        source_mask,
        ids,
        mask,
        positions=_read_column(position_ids, "position_ids", ids),
        token_types=_read_token_types(family, token_type_ids, ids),
        languages=_read_column(langs, "langs", ids),
        labels=labels,
        label_weights=_read_weights(label_weights, labels, by_row),
        targets=targets,
        loss=loss,
    )


def read_ignore_index(ignore_index: Any) -> int:
    return arguments.integer("ignore_index", ignore_index, -(2**63), 2**63 - 1)


class LossOptions:
    """How the labels' losses are reduced to one loss."""

    def __init__(
        self, label_smoothing: float, z_loss: float, reduction: str, num_items_in_batch: Any = None
    ) -> None:
        self.label_smoothing = arguments.number("label_smoothing", label_smoothing, most=1)
        self.z_loss = arguments.number("z_loss", z_loss)
        self.reduction = arguments.choice("reduction", reduction, ("mean", "sum", "none"))
        self._total: float | None = None
        if num_items_in_batch is not None:
            total = read_array(num_items_in_batch, "num_items_in_batch")
            if total.size != 1 or self.reduction != "mean":
                raise ValueError('num_items_in_batch must be one number, with reduction="mean"')
            self._total = arguments.number("num_items_in_batch", total.item())

    def settings(self) -> dict[str, Any]:
        return {name.replace("_total", "num_items_in_batch"): v for name, v in vars(self).items()}

    def scale(self, count: int, *, is_global: bool = False) -> float:
        """What each label's loss is multiplied by, in a batch with `count` counted labels.

        With `is_global`, the count covers all replicas. A smaller `num_items_in_batch` must then be
        one replica's own total, and is refused.
        """
        if is_global and self._total is not None and self._total < count:
            raise ValueError(
                f"num_items_in_batch is {self._total:g}, but the replicas' batches have {count} "
                "counted labels between them; mesh.sum() gives the total that it needs"
            )
        if count == 0:
            warn(
                "no label in this batch is counted, so the labels' loss and its gradients are zero"
            )
            return 0.0
        if self._total == 0:
            raise ValueError(f"num_items_in_batch is 0, but this batch has {count} counted labels")
        return 1 / (self._total or count) if self.reduction == "mean" else 1.0

    def reduce(self, losses: NDArray[Any], scale: float, plus: float = 0.0) -> NDArray[np.float32]:
        """`plus` is a term that belongs to no label."""
        if self.reduction == "none":
            return losses
        return np.asarray(losses.sum(dtype=np.float64) * scale + plus, np.float32)
