"""A run that overwrites its output folder never loses the model that it started from."""

import numpy as np
import peft
import pytest
import torch
import transformers

import blockspread as bs
from support import chats, tuning

PAIRS = tuning.pairs(4)


def test_the_adapter_or_checkpoint_being_trained_is_not_deleted(saved, tmp_path):
    full, adapted = tmp_path / "full", tmp_path / "adapted"
    tuning.fit(saved["causal-lm"], PAIRS, output_dir=full, max_steps=1)
    tuning.fit(saved["causal-lm"], PAIRS, output_dir=adapted, lora_r=2, save_adapter_only=True)
    for model, folder in [(adapted, adapted), (bs.load(full / "checkpoint-1"), full)]:
        with pytest.raises(ValueError, match="would delete .* the model to train needs"):
            tuning.fit(model, PAIRS, output_dir=folder, overwrite_output_dir=True)


def test_an_adapter_that_is_merged_over_its_base_names_the_old_weights(tmp_path):
    options = {"lora_r": 2, "save_steps": 0, "overwrite_output_dir": True}
    with pytest.warns(bs.Warning, match="old files"):
        result = tuning.fit(chats.save_model(tmp_path), PAIRS, output_dir=tmp_path, **options)
    ids = [[9, 8, 7]]
    expected = result.model(ids).logits.numpy()
    ours = bs.spread_on_devices(tmp_path / "adapter", ["cpu"])(ids).logits.numpy()
    base = peft.PeftConfig.from_pretrained(tmp_path / "adapter").base_model_name_or_path
    theirs = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter"
    )
    for found in (ours, theirs(torch.tensor(ids)).logits.detach().numpy()):
        np.testing.assert_allclose(found, expected, atol=1e-5)
