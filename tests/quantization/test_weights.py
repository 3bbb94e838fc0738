"""Which weights `quantize=` takes, and that they decode to bitsandbytes' own."""

import numpy as np
import pytest
import torch
import transformers

import blockspread as bs
from support import families, models, quantized
from support.effort import THOROUGH
from support.quantized import on_cpu

NAMES = list(families.FAMILIES) if THOROUGH else ["t5", "gpt2", "llama 3", *families.KINDS]
LAYER = "model.layers.0"


def ours(name="llama 3", reference=None, **options):
    return families.ours(name, reference or families.module(name), ["cpu"], **options)


def assert_same_weights(model, expected):
    found = model.state_dict()
    for name, weight in expected.items():
        np.testing.assert_array_equal(found[name], weight.float().numpy(), name)


@pytest.mark.parametrize("name", NAMES)
def test_a_type_quantizes_the_layers_that_transformers_would(name, tmp_path):
    reference = families.module(name)
    reference.save_pretrained(tmp_path)
    peer = quantized.load(name, tmp_path, quantization_config=quantized.config("nf4"))
    model = on_cpu(tmp_path, task=families.task_of(name), quantize="nf4")

    # A classifier's head is trained, so it stays in floats here.
    heads = ("classifier", "pre_classifier", "score", "classification_head", "sequence_summary")
    used = families.used_weights(reference)
    expected = {
        key: weight
        for key, weight in quantized.decoded_weights(peer).items()
        if key in used and not key.startswith(heads)
    }
    stacks = {key for key, weight in used.items() if weight.ndim == 3}
    assert model.quantization.keys() == expected.keys() | stacks
    assert_same_weights(model, expected)


@pytest.mark.parametrize("dtype", ["nf4", "fp4", "int8"])
@pytest.mark.parametrize(
    ("name", "changes"), [("gpt2", {}), ("mixtral", {}), ("llama 3", quantized.WHOLE_BLOCKS)]
)
def test_every_large_weight_decodes_as_in_bitsandbytes(name, changes, dtype):
    reference = families.module(name, **changes)
    model = ours(name, reference, quantize={"*": dtype})
    large = {k for k, v in model.state_dict().items() if v.ndim > 1 and ".gate.weight" not in k}
    assert large - model.quantization.keys() <= {"lm_head.weight"}  # its other name is there
    expected = quantized.rounded_like(families.module(name, **changes), model.quantization)
    assert_same_weights(model, expected.state_dict())


@pytest.mark.parametrize("dtype", ["nf4", "int8"])
def test_a_weight_of_several_pieces_and_threads(dtype):
    changes = {"vocab_size": 40_001, "hidden_size": 114, "tie_word_embeddings": True}
    reference = families.module("llama 3", **changes)
    embedding = reference.model.embed_tokens.weight.data
    embedding[5:8] = 0
    found = ours(reference=reference, quantize={"lm_head": dtype}).state_dict()["lm_head.weight"]
    # bitsandbytes' codes for a row of zeros are arbitrary, but its scale is 0.
    np.testing.assert_array_equal(found, quantized.round_trip(embedding, dtype))


def test_weights_are_first_rounded_to_the_models_type_as_in_transformers():
    reference, key = families.module("llama 3"), f"{LAYER}.mlp.up_proj.weight"
    expected = quantized.round_trip(reference.state_dict()[key].bfloat16(), "nf4")
    assert_same_weights(
        ours(reference=reference, dtype="bfloat16", quantize="nf4"), {key: expected}
    )


def test_double_quantization_rounds_the_scales_as_bitsandbytes_does(tmp_path):
    reference = families.module("llama 3", **quantized.WHOLE_BLOCKS | {"intermediate_size": 1111})
    reference.save_pretrained(tmp_path)
    config = quantized.config("nf4 twice")
    expected = quantized.decoded_weights(
        quantized.load("llama 3", tmp_path, quantization_config=config)
    )
    twice = on_cpu(tmp_path, quantization_config=config).state_dict()
    once = on_cpu(tmp_path, quantize="nf4").state_dict()
    for name, weight in expected.items():
        # Its CPU kernel finds a scale's level in a table, which sometimes gives a neighbour.
        assert np.isclose(twice[name], weight, 1e-5, 0).mean() > 0.97
        assert np.isclose(once[name], weight, 1e-5, 0).mean() < 0.3
        np.testing.assert_allclose(twice[name], weight, 0.02)


@pytest.mark.parametrize(
    "skipped", [[], ["lm_head", "down_proj"], ["model.layers.1", r".*\.0\.self_attn"]]
)
def test_a_skip_list_replaces_the_default_as_in_transformers(skipped, tmp_path):
    families.module("llama 3", tie_word_embeddings=False).save_pretrained(tmp_path)
    config = quantized.config("fp4", llm_int8_skip_modules=skipped)
    expected = quantized.decoded_weights(
        quantized.load("llama 3", tmp_path, quantization_config=config)
    )
    for arguments in ({"quantize": config}, {"quantization_config": config.to_dict()}):
        assert on_cpu(tmp_path, **arguments).quantization == dict.fromkeys(expected, "fp4")


def test_the_last_glob_wins_and_a_tied_weight_matches_under_either_name():
    reference = families.module("llama 3", tie_word_embeddings=True)
    globs = {"*": "nf4", "lm_head": "int8", "model.layers.[12]": None, "*.0.*.v_proj": "fp4"}
    layers = [f"self_attn.{part}_proj" for part in "qko"]
    layers += [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
    assert ours(reference=reference, quantize=globs).quantization == {
        "model.embed_tokens.weight": "int8",
        f"{LAYER}.self_attn.v_proj.weight": "fp4",
        **{f"{LAYER}.{layer}.weight": "nf4" for layer in layers},
    }


def test_random_weights_are_those_of_the_float_model_quantized():
    settings = families.FAMILIES["qwen3"][1] | {"vocab_size": 50}
    floats = bs.init(settings, seed=3).spread_on_devices(["cpu"]).state_dict()
    expected = on_cpu(floats, config=settings, quantize="nf4").state_dict()
    model = bs.init(settings, seed=3, quantize="nf4").spread_on_devices(["cpu"])
    assert models.same_bits(model.state_dict(), expected)
    later = bs.init(settings, seed=3).spread_on_devices(["cpu"], quantize="nf4")
    assert models.same_bits(later.state_dict(), expected)
    with pytest.raises(ValueError, match="on its devices already; load it again with quantize="):
        later.spread_on_devices(["cpu"], quantize={"lm_head": "int8"})


def test_a_compute_dtype_that_the_model_does_not_have_is_reported():
    config = quantized.config("nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    with pytest.warns(bs.Warning, match="computes in float32.*pass dtype='bfloat16'"):
        ours(quantization_config=config)
    assert ours(quantization_config=config, dtype="bfloat16").dtype == "bfloat16"


def test_a_later_quantize_applies_on_top_of_an_earlier_one():
    def weights(first, then):
        model = bs.load(families.module("llama 3"), quantize=first)
        return model.spread_on_devices(["cpu"], quantize=then).state_dict()

    both = weights({"lm_head": "int8"}, "int8")
    assert models.same_bits(both, weights({"lm_head": "int8", "model.layers": "int8"}, None))
    twice = quantized.config("nf4 twice")
    assert models.same_bits(weights("nf4", twice), weights(twice, None))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quantize": "q4_0"}, "quantize must be one of 'nf4', 'fp4', 'int8', not 'q4_0'"),
        ({"quantize": True}, "quantize must be one of"),
        ({"quantize": {"*": "int4"}}, r"quantize\['\*'\] must be one of"),
        ({"quantize": {"q_proj": "nf4"}}, r"matches no module.*Did you mean '\*.q_proj'"),
        ({"quantize": {"model.norm": "nf4"}}, "only weights that stay floats"),
        ({"quantize": "nf4", "quantization_config": {"load_in_4bit": True}}, "not both"),
        ({"quantize": {"bnb_4bit_quant_type": "nf4"}}, "exactly one of load_in_4bit"),
        (
            {"quantization_config": {"load_in_4bit": True, "bnb_4bit_quant_typ": "nf4"}},
            "Did you mean 'bnb_4bit_quant_type'",
        ),
        ({"quantize": {"load_in_8bit": True, "llm_int8_has_fp16_weight": True}}, "keeps the weig"),
        ({"quantize": {"load_in_8bit": True, "llm_int8_skip_modules": ["*"]}}, "is no pattern"),
        ({"quantization_config": transformers.FineGrainedFP8Config()}, "cannot quantize with FP8"),
    ],
)
def test_wrong_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        ours(**arguments)


@pytest.mark.parametrize(
    ("value", "options", "cause"),
    [
        (torch.nan, {"quantize": "nf4"}, "not finite"),
        (torch.inf, {"quantize": "int8"}, "not finite"),
        (1e5, {"quantize": "int8"}, "too large for float16.*leave it in floats"),
        (1e5, {"quantize": "fp4", "dtype": "float16"}, 'too large for float16.*"bfloat16"'),
    ],
)
def test_a_value_that_has_no_code_is_refused(value, options, cause):
    reference = families.module("llama 3")
    reference.model.layers[1].mlp.up_proj.weight.data[3, 4] = value
    with pytest.raises(ValueError, match=f"layers.1.mlp.up_proj.weight cannot be quant.*{cause}"):
        ours(reference=reference, **options)
