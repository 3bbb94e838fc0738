"""`disable_adapter` runs the base model as PEFT's does, and changes nothing else."""

import threading

import numpy as np
import pytest
import torch

import blockspread as bs
from support import families, models
from support.adapters import adapted, base

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
PROMPTS = np.array([[5, 6, 7, 8], [9, 10, 11, 12]])


def tuned(name, devices, folder, **options):
    peer = adapted(name, folder, target_modules="all-linear")
    return base(name, devices, **options).load_adapter(folder), peer


def results(model):
    return {
        "logits": model(PROMPTS, labels=PROMPTS).logits.numpy(),
        "scores": model.score(PROMPTS, [[3], [4, 5]]),
        "ids": model.generate(PROMPTS, min_new_tokens=6, max_new_tokens=6).numpy(),
    }


@pytest.mark.parametrize("name", ["t5", "gpt2", "llama 3", "mixtral"])
def test_the_block_gives_pefts_base_model(name, tmp_path):
    model, peer = tuned(name, ["cpu"] * 2, tmp_path)
    with model.disable_adapter(), peer.disable_adapter():
        families.assert_same_outputs(name, model, peer)
        expected = peer.generate(input_ids=torch.tensor(PROMPTS), max_new_tokens=6, num_beams=2)
        assert model.generate(PROMPTS, max_new_tokens=6, num_beams=2).tolist() == expected.tolist()
    families.assert_same_outputs(name, model, peer)


@pytest.mark.parametrize(("name", "dtype"), [("llama 3", "bfloat16"), ("mixtral", "float32")])
def test_alternating_never_replays_the_other_models_program(devices, name, dtype, tmp_path):
    model, _ = tuned(name, devices(2), tmp_path, dtype=dtype, device_map="even")
    plain = results(base(name, devices(2), dtype=dtype, device_map="even"))
    own = results(model)
    assert not any(np.array_equal(own[key], plain[key]) for key in own)
    for _ in range(2):  # a list of ops becomes a CUDA graph once it has recurred
        with model.disable_adapter():
            assert models.same_bits(results(model), plain)
        assert models.same_bits(results(model), own)


def test_training_goes_on_as_if_the_block_had_not_been_there(tmp_path):
    def train(visits_base):
        model = tuned("gpt2", ["cpu"] * 2, tmp_path)[0].train(seed=1)
        optimizer, placed = bs.AdamW(model, lr=0.01), model._state.placed
        for _ in range(2):
            model.forward_backward(**families.batch("gpt2"))
            if visits_base:
                with model.disable_adapter():
                    model.score(PROMPTS, PROMPTS)
            optimizer.step()
        assert model._state.placed is placed
        return model.state_dict()

    assert models.same_bits(train(True), train(False))


def test_blocks_nest_end_on_errors_and_cover_other_threads(tmp_path):
    model, _ = tuned("llama 3", ["cpu"], tmp_path)
    own, plain, found = results(model), results(base("llama 3", ["cpu"])), []
    with model.disable_adapter():
        with pytest.raises(ValueError, match="call it after the block"), model.disable_adapter():
            model.forward_backward(PROMPTS, labels=PROMPTS)
        thread = threading.Thread(target=lambda: found.append(results(model)))
        thread.start()
        thread.join()
    assert models.same_bits(found[0], plain)
    assert models.same_bits(results(model), own)
    model.forward_backward(PROMPTS, labels=PROMPTS)


def test_an_adapter_with_whole_weights_is_refused_by_name():
    model = base("llama 3", ["cpu"])
    with pytest.raises(ValueError, match="no adapter to disable"), model.disable_adapter():
        pass
    assert model.add_lora()._state.can_disable_adapter
    with model.disable_adapter():
        model.unfreeze("model.norm")
        with pytest.raises(ValueError, match=r"includes model\.norm\.weight in full"):
            model(PROMPTS)
    model.forward_backward(PROMPTS, labels=PROMPTS)
    bs.AdamW(model).step()
    classifier = base("bert classifier", ["cpu"]).add_lora()
    for each in (model.freeze("model.norm"), classifier):
        assert not each._state.can_disable_adapter
        with pytest.raises(ValueError, match="cannot give the base"), each.disable_adapter():
            pass
