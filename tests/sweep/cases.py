"""Chooses the classes to try for a model type, and builds each with a batch that it takes."""

import copy
from dataclasses import dataclass

import torch
import transformers
from transformers.models.auto import modeling_auto

from sweep import batches, configs
from sweep.config_overrides import ALWAYS_TRAINING, CONFIGS, MAIN_CLASSES
from sweep.input_overrides import INPUTS

_MOST_PARAMETERS = 20_000_000
# A type's main class is the first that it has of these tasks, or else of any other task.
_MAIN_TASKS = (
    "IMAGE_TEXT_TO_TEXT",
    "MULTIMODAL_LM",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MASKED_LM",
    "CAUSAL_LM",
    "CTC",
    "ZERO_SHOT_IMAGE_CLASSIFICATION",
    "IMAGE_CLASSIFICATION",
    "OBJECT_DETECTION",
    "UNIVERSAL_SEGMENTATION",
    "SEQUENCE_CLASSIFICATION",
)
# The heads with unusual losses, which are tried as well.
_UNUSUAL_HEADS = (
    "ForPreTraining",
    "ForQuestionAnswering",
    "ForMultipleChoice",
    "ForCTC",
    "ForXVector",
    "ForMaskedImageModeling",
    "ForSemanticSegmentation",
    "ForObjectDetection",
)


@dataclass(frozen=True)
class Case:
    model_type: str
    class_name: str
    has_router_loss: bool = False

    def __str__(self):
        return f"{self.model_type}:{self.class_name}{'+router' * self.has_router_loss}"

    def config(self):
        changes = CONFIGS.get(self.model_type, {})
        config = configs.shrunk(transformers.AutoConfig.for_model(self.model_type), changes)
        if self.has_router_loss:
            config.output_router_logits = config.get_text_config().output_router_logits = True
        return config

    def module(self, config):
        """The same random model each time, in evaluation mode."""
        torch.manual_seed(0)
        module = getattr(transformers, self.class_name)(copy.deepcopy(config)).float()
        for parameter in module.parameters():
            if parameter.is_floating_point():
                parameter.data += 0.05 * torch.randn_like(parameter)
        return module.train(self.model_type in ALWAYS_TRAINING)

    def build(self):
        """Returns a tiny config, and a batch that the unsplit model takes."""
        config = self.config()
        with torch.device("meta"):
            size = getattr(transformers, self.class_name)(copy.deepcopy(config)).num_parameters()
        if size > _MOST_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters")
        make = INPUTS.get(self.class_name) or INPUTS.get(self.model_type)
        module = self.module(config)
        return config, batches.find(module, make and make(module.config))


def _class_names(model_type):
    """Each class that an Auto class has for this type, with the main class first."""
    tasks = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in _MAIN_TASKS]
    tasks += [name for name in vars(modeling_auto) if name.startswith("MODEL_FOR_")]
    names = list(MAIN_CLASSES.get(model_type, ()))
    for task in [*(name for name in tasks if name.endswith("_NAMES")), "MODEL_MAPPING_NAMES"]:
        found = getattr(modeling_auto, task, {}).get(model_type, ())
        names += [found] if isinstance(found, str) else found
    return list(dict.fromkeys(names))


def _shares_its_head(name):
    """Many types inherit one generic head, which the other types' own heads already resemble."""
    return any(b.__name__.startswith("GenericFor") for b in getattr(transformers, name).__mro__)


def _has_router(config_class):
    text = config_class.sub_configs.get("text_config")
    return any(hasattr(each, "output_router_logits") for each in (config_class, text))


def of_type(model_type):
    """The cases of a model type. A type that is only a part of other types has none."""
    if not (names := _class_names(model_type)):
        return []
    heads = [n for n in names[1:] if n.endswith(_UNUSUAL_HEADS) and not _shares_its_head(n)]
    cases = [Case(model_type, name) for name in names[:1] + heads]
    if _has_router(transformers.CONFIG_MAPPING[model_type]):
        cases.append(Case(model_type, names[0], has_router_loss=True))
    return cases
