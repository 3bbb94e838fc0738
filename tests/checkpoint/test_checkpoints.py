"""A run resumed from a checkpoint matches the uninterrupted run."""

import json

import numpy as np
import pytest

import blockspread as bs
from blockspread._runtime import loss_scale
from support import families, models

pytestmark = pytest.mark.filterwarnings("ignore:the gradients' norm is")
RATE = bs.lr_schedule("linear", 0.01, warmup_steps=2, total_steps=8)
OPTIMIZERS = {
    "adamw": lambda model: bs.AdamW(model, RATE, max_grad_norm=1),
    "adafactor": lambda model: bs.Adafactor(model, beta1=0.5),
    "sgd": lambda model: bs.SGD(model, RATE, momentum=0.9, dampening=0.2),
}


def start(name, listed, kind, seed, dtype="float32"):
    config = families.module(name).config
    task = "token-classification" if name == "t5 tagger" else None
    model = bs.init(config, seed=seed, dtype=dtype, task=task).spread_on_devices(listed)
    return model.train(seed=seed), OPTIMIZERS[kind](model)


@pytest.mark.parametrize(
    ("name", "kind", "dtype", "lora"),
    [
        ("t5", "adamw", "float32", False),
        ("gpt2", "adafactor", "float32", False),
        ("bart", "sgd", "float32", False),
        ("llama with biases", "adamw", "bfloat16", True),
        ("t5", "adafactor", "float16", False),
        ("t5 tagger", "adamw", "float32", True),
    ],
)
def test_resuming(devices, name, kind, dtype, lora, tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scale, "_GROWTH_INTERVAL", 2)
    model, optimizer = start(name, devices(3), kind, 1, dtype)
    if lora:
        model.add_lora(lora_dropout=0.1).unfreeze("*.1.*")
    families.train(name, model, optimizer, range(3))
    bs.save_checkpoint(tmp_path, model, optimizer, extra={"epoch": 2})
    expected = families.train(name, model, optimizer, range(3, 6))

    same, its_optimizer = start(name, devices(3), kind, 2, dtype)
    families.train(name, same, its_optimizer, [9])
    same.forward_backward(**families.batch(name))
    assert bs.load_checkpoint(tmp_path, same, its_optimizer) == {"epoch": 2}
    np.testing.assert_array_equal(families.train(name, same, its_optimizer, range(3, 6)), expected)
    assert models.same_bits(same.state_dict(), model.state_dict())
    assert (same.loss_scale, its_optimizer.steps) == (model.loss_scale, optimizer.steps)

    listed = ["cpu"] * 2 if dtype == "float32" else devices(2)
    other, its_optimizer = start(name, listed, kind, 2, dtype)
    bs.load_checkpoint(tmp_path, other, its_optimizer)
    found = families.train(name, other, its_optimizer, range(3, 6))
    np.testing.assert_allclose(np.array(found)[:, 0], np.array(expected)[:, 0], 1e-4)


def test_a_checkpoint_from_before_the_first_step(tmp_path):
    model, optimizer = start("t5", ["cpu"], "adamw", 1, "bfloat16")
    bs.save_checkpoint(tmp_path, model, optimizer)
    expected = families.train("t5", model, optimizer, range(3))
    bs.load_checkpoint(tmp_path, model, optimizer)
    assert families.train("t5", model, optimizer, range(3)) == expected


def test_the_weights_alone_into_another_type(tmp_path):
    model, optimizer = start("t5", ["cpu"], "adamw", 1)
    families.train("t5", model, optimizer, range(2))
    bs.save_checkpoint(tmp_path, model, optimizer)
    other = bs.init(model.config, dtype="float16")
    bs.load_checkpoint(tmp_path, other)
    assert models.same_bits(other.state_dict(), model.state_dict())
    bs.save_checkpoint(tmp_path, model)
    with pytest.raises(bs.CheckpointError, match="has no optimizer, but was given adamw"):
        bs.load_checkpoint(tmp_path, model, optimizer)


def edit(**changes):
    def apply(folder):
        path = folder / "checkpoint.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return apply


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit(version=4), "format version 4, and this blockspread reads up to 3"),
        (edit(format="other"), "is not a blockspread checkpoint"),
        (edit(model={}), "checkpoint.json is damaged"),
        (lambda folder: (folder / "checkpoint.json").unlink(), "not a whole checkpoint"),
        (lambda folder: (folder / "optimizer.safetensors").write_bytes(b"x" * 99), "truncated"),
        (
            lambda folder: bs.save_checkpoint(folder, *start("t5", ["cpu"], "sgd", 0)),
            "state of sgd",
        ),
        (
            lambda folder: bs.save_checkpoint(folder, *start("gpt2", ["cpu"], "adamw", 0)),
            "another model",
        ),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(damage, message, tmp_path):
    model, optimizer = start("t5", ["cpu"], "adamw", 1)
    families.train("t5", model, optimizer, range(2))
    bs.save_checkpoint(tmp_path, model, optimizer)
    families.train("t5", model, optimizer, [2])
    before = model.state_dict()
    damage(tmp_path)
    with pytest.raises(bs.CheckpointError, match=message):
        bs.load_checkpoint(tmp_path, model, optimizer)
    assert models.same_bits(model.state_dict(), before)
    assert optimizer.steps == 3


def test_other_settings_are_kept_and_reported(tmp_path):
    model = models.tiny(["cpu"])
    bs.save_checkpoint(tmp_path, model, bs.AdamW(model, lr=0.1))
    optimizer = bs.AdamW(model, lr=0.2)
    with pytest.warns(bs.Warning, match="keeps its own settings, though lr was 0.1 and is 0.2"):
        bs.load_checkpoint(tmp_path, model, optimizer)
    assert optimizer.current_lr == 0.2
    with pytest.raises(ValueError, match="belongs to another model"):
        bs.save_checkpoint(tmp_path, models.tiny(["cpu"]), optimizer)
    with pytest.raises(TypeError, match="extra must be a dict that JSON can hold"):
        bs.save_checkpoint(tmp_path, model, extra={"rows": np.zeros(2)})


def test_a_model_of_the_same_shape_and_other_settings_is_reported(tmp_path):
    bs.save_checkpoint(tmp_path, bs.init(families.module("gpt2").config))
    with pytest.warns(
        bs.Warning, match="model keeps its own settings, though n_head was 3 and is 7"
    ):
        bs.load_checkpoint(tmp_path, bs.init(families.module("gpt2", n_head=7).config))


def test_a_weight_unfrozen_after_resuming_gets_the_same_master_weight(tmp_path):
    model, optimizer = start("gpt2", ["cpu"], "adamw", 1, "bfloat16")
    families.train("gpt2", model.freeze("*.h.0"), optimizer, range(2))
    bs.save_checkpoint(tmp_path, model, optimizer)
    resumed, its_optimizer = start("gpt2", ["cpu"], "adamw", 1, "bfloat16")
    bs.load_checkpoint(tmp_path, resumed, its_optimizer)
    families.train("gpt2", model.unfreeze(), optimizer, [2])
    families.train("gpt2", resumed.unfreeze(), its_optimizer, [2])
    assert models.same_bits(resumed.state_dict(), model.state_dict())
