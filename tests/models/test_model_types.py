"""Whatever transformers can build is computed as it computes it, or is refused by name."""

import contextlib
import copy
import warnings

import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto

import blockspread as bs
from support import families, models, reference

pytestmark = pytest.mark.slow

TEXT_TASKS = ["CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM"]
TEXT_TASKS += ["SEQUENCE_CLASSIFICATION", "TOKEN_CLASSIFICATION"]
OTHER_TASKS = ["PRETRAINING", "QUESTION_ANSWERING", "MULTIPLE_CHOICE", "NEXT_SENTENCE_PREDICTION"]
TINY = {
    ("hidden_size", "d_model", "n_embd", "emb_dim", "dim", "word_embed_proj_dim"): 16,
    ("num_attention_heads", "encoder_attention_heads", "decoder_attention_heads"): 2,
    ("num_heads", "n_head", "n_heads", "num_key_value_heads", "num_experts_per_tok"): 2,
    ("num_hidden_layers", "num_layers", "num_decoder_layers", "n_layer", "n_layers"): 2,
    ("encoder_layers", "decoder_layers"): 2,
    ("intermediate_size", "moe_intermediate_size", "d_ff", "ffn_dim", "hidden_dim"): 12,
    ("encoder_ffn_dim", "decoder_ffn_dim"): 12,
    ("head_dim", "d_kv", "num_experts", "num_local_experts"): 8,
    ("vocab_size", "decoder_vocab_size"): models.VOCAB_SIZE,
    ("sliding_window", "patch_size"): 4,
    ("image_size", "mm_tokens_per_image"): 16,
}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}


def classes_by_type(tasks):
    found = {}
    for task in tasks:
        for model_type, name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
            found.setdefault(model_type, set()).add(name)
    return found


CLASSES = classes_by_type(TEXT_TASKS + OTHER_TASKS)


def shrunk(fields):
    """A config's fields with tiny sizes. Lists by layer are left to their defaults."""
    sizes = {key: size for keys, size in TINY.items() for key in keys}
    result = {}
    for key, value in fields.items():
        if key.endswith("_config") and isinstance(value, dict):
            result[key] = shrunk(value)
        elif key not in ("layer_types", "no_rope_layers"):
            result[key] = sizes.get(key, value) if isinstance(value, int) else value
    return result | TOKENS


def assert_same_logits(model, module, inputs):
    found, expected = model(**inputs).logits.numpy(), reference.forward(module, inputs).logits
    has_padding = found.shape[:-1] == inputs["attention_mask"].shape
    kept = inputs["attention_mask"] == 1 if has_padding else ...
    assert models.relative_error(found[kept], expected[kept]) < 1e-4


@contextlib.contextmanager
def if_transformers_can():
    with warnings.catch_warnings(), contextlib.suppress(Exception):
        warnings.simplefilter("ignore")
        yield


def tiny_module(model_type, class_name):
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class(**shrunk(config_class().to_dict()))
    config._attn_implementation = config._experts_implementation = "eager"
    return getattr(transformers, class_name)(config)


def assert_refused(model_type, own_type):
    source = {"source": {}, "config": {"model_type": own_type}}
    with if_transformers_can(), torch.device("meta"):  # some types need sizes of their own
        source = {"source": tiny_module(model_type, min(CLASSES[model_type]))}
        own_type = source["source"].config.model_type
    with pytest.raises(bs.CheckpointError, match=f"model_type '{own_type}'.*PyTorch module"):
        bs.load(source.pop("source"), **source)


@pytest.mark.parametrize("model_type", sorted(classes_by_type(TEXT_TASKS)))
def test_each_class_of_each_text_model_type(model_type):
    own_type = transformers.CONFIG_MAPPING[model_type].model_type
    if own_type not in bs._core.families():
        assert_refused(model_type, own_type)
        return
    matched = []
    for name in sorted(CLASSES[model_type]):
        module = families.randomized(tiny_module(model_type, name))
        try:
            model = bs.load(module).spread_on_devices(["cpu"])
        except bs.CheckpointError as error:
            if f"no head like {name}'s" in str(error):
                assert not name.endswith(("SequenceClassification", "TokenClassification"))
                continue
            raise
        inputs = families.batch("t5" if model.task == "seq2seq" else "t5 classifier")
        if model.task != "seq2seq":
            del inputs["labels"]
        assert_same_logits(model, module, inputs)
        matched.append(name)
    assert matched


def other_values(value):
    """What a field might hold in place of this value."""
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [value + 1] if isinstance(value, int) else [value * 3 if 0 < value < 0.3 else 0.25]
    return [True, 3] if value is None else ["relu"] if isinstance(value, str) else []


def with_each_field_changed(name):
    config = families.module(name).config
    fields = getattr(config, "text_config", config).to_dict()
    for key, value in fields.items():
        if key in ("model_type", "return_dict", "dtype") or key.startswith("_"):
            continue
        for other in other_values(value):
            changed = copy.deepcopy(fields) | {key: other}
            yield key, {"text_config": changed} if name == "gemma3" else changed


ONE_OF_EACH_TYPE = {families.type_of(name): name for name in reversed(families.FAMILIES)}


@pytest.mark.parametrize("name", [*ONE_OF_EACH_TYPE.values(), "xlm classifier", "gpt2 tagger"])
def test_each_config_field_is_computed_or_refused_by_name(name):
    inputs, wrong, compared = families.batch(name), {}, 0
    inputs.pop("langs", None)  # some of the changes remove their embedding
    for key, changes in with_each_field_changed(name):
        module = None
        with if_transformers_can():
            built = families.module(name, **changes)
            reference.forward(built, inputs)
            module = built
        if module is None:
            continue
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", bs.Warning)
                assert_same_logits(families.ours(name, module, ["cpu"]), module, inputs)
            compared += 1
        except AssertionError:
            wrong[key] = "differs"
        except bs.CheckpointError as error:
            if not {key, "rotary_pct"} & set(str(error).split()):
                wrong[key] = str(error)
    assert wrong == {}
    assert compared > 15
