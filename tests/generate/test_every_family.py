"""Every family that generates gives transformers' ids, and the others refuse."""

import json

import numpy as np
import pytest

import blockspread as bs
from support import families, models
from support.effort import THOROUGH
from support.generating import ENDS, expected_tokens, prompts

pytestmark = pytest.mark.filterwarnings("ignore:Using the model-agnostic default")

GENERATING = families.with_task("causal-lm", "seq2seq")
# The simulated CUDA is slow, so it takes one family of each kind, on this many GPUs.
ON_GPUS = {"gemma2": 2, "opt projected": 1, "qwen3_moe": 1, "umt5": 1, "m2m_100": 3}


def assert_same_ids(name, device_lists, rows=None):
    """A random model tends to repeat one token, whatever came before, so repeats are penalised."""
    module, inputs = families.module(name), prompts(name, rows)
    if families.task_of(name) == "causal-lm":  # transformers 5.17 penalises the padding's id too
        ids = inputs["input_ids"]
        inputs["input_ids"] = np.where(inputs["attention_mask"], ids, ids[:, -1:])
    placed = [families.ours(name, module, devices) for devices in device_lists]
    module.config.output_router_logits = False  # with which transformers cannot generate
    for beams in (1, 3):
        settings = {"max_new_tokens": 9, "eos_token_id": ENDS, "repetition_penalty": 1.5}
        settings |= {"num_beams": beams, "num_return_sequences": beams}
        expected = expected_tokens(module, inputs, **settings)
        for model in placed:
            assert model.generate(**inputs, **settings).tolist() == expected


@pytest.mark.parametrize("name", GENERATING)
def test_greedy_and_beam_search_on_cpus(name):
    assert_same_ids(name, [["cpu"] * count for count in (1, 2, 3)])


@pytest.mark.parametrize("name", GENERATING if THOROUGH else ON_GPUS)
def test_greedy_and_beam_search_on_gpus(gpus, name):
    if THOROUGH:
        assert_same_ids(name, [gpus(count) for count in (1, 2, 3)])
    else:
        assert_same_ids(name, [gpus(ON_GPUS[name])], rows=2)


@pytest.mark.parametrize(
    "name", ["bert", "bert encoder", "bart classifier", "gpt2 classifier", "qwen3 tagger"]
)
def test_encoders_and_classifiers_refuse(name):
    model = families.ours(name, families.module(name), ["cpu"])
    with pytest.raises(ValueError, match=f"'{families.task_of(name)}' cannot generate"):
        model.generate([[3, 2]])


def test_pad_ids_take_no_position_in_m2m_100(devices):
    """They are in the decoder's prompt, at its end, and among the new tokens."""
    module, inputs = families.module("m2m_100"), prompts("m2m_100", 3)
    inputs["decoder_input_ids"] = np.array([[2, 1, 1, 9], [2, 7, 8, 1], [2, 7, 1, 5]])
    few = [[token] for token in range(models.VOCAB_SIZE) if token not in (1, 11, 12, 13, 14, 15)]
    settings = {"max_new_tokens": 9, "no_repeat_ngram_size": 2, "bad_words_ids": few}
    settings |= {"eos_token_id": 70, "num_beams": 2}
    expected = expected_tokens(module, inputs, **settings)
    assert any(1 in row[4:-2] for row in expected)
    model = families.ours("m2m_100", module, devices(1))
    assert model.generate(**inputs, **settings).tolist() == expected
    ranking = {"max_new_tokens": 1, "num_beams": 20, "num_return_sequences": 20}
    expected = expected_tokens(module, inputs, **ranking)
    assert model.generate(**inputs, **ranking).tolist() == expected


def test_marians_settings_are_in_its_targets_vocabulary():
    name = "marian with two vocabularies"
    module, inputs = families.module(name), prompts(name)
    model = families.ours(name, module, ["cpu"])
    settings = {"forced_bos_token_id": 70, "bad_words_ids": [[69], [70, 68]], "max_new_tokens": 5}
    expected = expected_tokens(module, inputs, **settings)
    assert model.generate(**inputs, **settings).tolist() == expected
    with pytest.raises(ValueError, match=r"input_ids\[0, 0\] is 70"):
        model.generate([[70]])


# The kinds of setting that each family's checkpoints come with, scaled to the tiny models.
OWN_SETTINGS = {
    "marian": {
        "bad_words_ids": [[66]],
        "renormalize_logits": True,
        "forced_eos_token_id": 2,
        "num_beams": 4,
        "max_length": 40,
    },
    "mbart": {"forced_bos_token_id": 60, "num_beams": 5, "early_stopping": True, "max_length": 15},
    "m2m_100": {"forced_bos_token_id": 60, "num_beams": 5, "early_stopping": True},
    "pegasus": {"length_penalty": 0.6, "num_beams": 8, "min_length": 4, "max_length": 12},
    "gemma3_text": {"cache_implementation": "hybrid", "eos_token_id": ENDS},
    "qwen3": {"do_sample": True, "temperature": 0.6, "top_k": 1, "top_p": 0.95},
}


@pytest.mark.parametrize("name", OWN_SETTINGS)
def test_a_checkpoints_own_settings(tmp_path, name):
    module, inputs = families.module(name), prompts(name)
    module.save_pretrained(tmp_path)
    file = tmp_path / "generation_config.json"
    file.write_text(
        json.dumps(
            json.loads(file.read_text()) | OWN_SETTINGS[name] | {"_from_model_config": False}
        )
    )
    expected = expected_tokens(families.from_folder(name, tmp_path), inputs)
    assert bs.spread_on_devices(tmp_path, ["cpu"] * 2).generate(**inputs).tolist() == expected


@pytest.mark.simulated
def test_one_row_costs_only_its_active_experts_and_replays_one_graph(simulator):
    def one_token(experts):
        config = {"model_type": "mixtral", "vocab_size": 8, "hidden_size": 16}
        config |= {"intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
        config |= {"num_hidden_layers": 1, "num_local_experts": experts}
        model = bs.init(config | {"output_router_logits": True}).spread_on_devices([0])

        def totals():
            calls = map(simulator.call_count, ("cuGraphLaunch", "cuStreamSynchronize"))
            return np.array([*calls, simulator.launch_count(), simulator.block_count()])

        def cost(tokens):
            before = totals()
            model.generate([[3]], max_new_tokens=tokens, eos_token_id=[])
            return totals() - before

        cost(5)  # which self-tests the kernels
        return list(cost(6) - cost(5))

    few = one_token(2)
    assert few[:2] == [1, 0]
    assert one_token(32) == few
