"""Finds a batch that a model takes, with the labels that its class has a loss for."""

import copy
import inspect
import re

import torch

from sweep import inputs
from sweep.configs import TEXT_IDS
from sweep.inputs import LENGTHS, ROWS

# These take `labels` only to refuse them.
_UNTRAINABLE = re.compile("DepthEstimation|Keypoint|PoseEstimation|Matting|DocLayout|Videomt")


def _classes(count=ROWS):
    return torch.arange(count) % 3 % 2


def _objects():
    """The classes of the objects in each image."""
    return [_classes(1 + length % 3) for length in LENGTHS]


def _token_labels(name, ids):
    is_text = (ids >= TEXT_IDS.start) & (ids < TEXT_IDS.stop)
    is_binary = re.search("TokenClassification|ElectraForPreTraining", name)
    return (ids % 2 if is_binary else ids).where(is_text, -100)


def _labels(model, takes, batch):
    """The arguments that make the model return a loss."""
    name = type(model).__name__
    if _UNTRAINABLE.search(name):
        return {}
    if "start_positions" in takes:
        return {"start_positions": _classes(), "end_positions": _classes().flip(0)}
    if "return_loss" in takes and "target_values" not in takes:
        return {"return_loss": True}
    if "target_values" in takes:
        return {"target_values": torch.zeros(ROWS).long()}
    if "mask_labels" in takes:
        shape = batch["pixel_values"].shape[-2:]
        masks = [torch.rand(len(each), *shape).round() for each in _objects()]
        return {"mask_labels": masks, "class_labels": _objects()}
    if "MaskedImageModeling" in name:
        patches = (model.config.image_size // model.config.patch_size) ** 2
        return {"bool_masked_pos": torch.rand(ROWS, patches) < torch.rand(ROWS, 1)}
    if "labels" not in takes or (name.endswith("Model") and not re.search("LM|Decoder", name)):
        return {}
    if "ObjectDetection" in name:
        boxes = [(each, 0.2 + 0.3 * torch.rand(len(each), 4)) for each in _objects()]
        return {"labels": [{"class_labels": kinds, "boxes": each} for kinds, each in boxes]}
    if "SemanticSegmentation" in name:
        labels = torch.randint(2, (ROWS, *batch["pixel_values"].shape[-2:]))
        return {"labels": labels.where(torch.rand(labels.shape) < torch.rand(ROWS, 1, 1), 255)}
    if re.search("(?<!Token)Classification|MultipleChoice|XVector|Decision", name):
        return {"labels": _classes()}
    if "decoder_input_ids" in takes or "input_ids" not in batch:
        return {"labels": inputs.token_ids([1 + length // 2 for length in LENGTHS[::-1]], -100)}
    sentences = dict.fromkeys(takes & {"next_sentence_label", "sentence_order_label"}, _classes())
    return {"labels": _token_labels(name, batch["input_ids"])} | sentences


def _completed(model, takes, guess):
    """Adds labels to the inputs. An entry that is None is left out, and is not added again."""
    batch = {name: value for name, value in guess.items() if value is not None}
    labels = _labels(model, takes, batch)
    if "MultipleChoice" in type(model).__name__:
        batch = {name: torch.stack([x, x.roll(1, 0)], 1) for name, x in batch.items()}
    if "decoder_input_ids" in takes and "labels" not in labels | batch:
        labels["decoder_input_ids"] = inputs.token_ids(LENGTHS[::-1])
    return {name: value for name, value in labels.items() if name not in guess} | batch


def find(model, given=None):
    """Returns the first batch that the model takes. `given` has inputs that cannot be guessed."""
    takes = set(inspect.signature(model.forward).parameters)
    errors = []
    for guesses in inputs.guesses(model.config, takes, given):
        for guess in guesses:
            batch = _completed(model, takes, guess)
            try:
                with torch.no_grad():
                    model(**copy.deepcopy(batch))
                return batch
            except Exception as error:
                errors.append(error)
            if len(errors) > 1 and str(errors[-1]) == str(errors[-2]):
                break  # the number of placeholders is not the cause
    # A wrong number of placeholders is the least telling of the errors.
    raise min(errors, key=lambda error: "tokens" in str(error))
