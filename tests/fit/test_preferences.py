"""DPO gives TRL's losses and updates, with no second copy of the model."""

import numpy as np
import pytest
import torch
import transformers

import blockspread as bs
from support import chats, models, tuning
from support.chats import chat

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    {"prompt": "say one", "chosen": " one", "rejected": " two three four"},
    {"prompt": "say two six", "chosen": " two six", "rejected": " six"},
    {"prompt": "the ket", "chosen": "tle", "rejected": " is on"},
]
CHATS = [
    {
        "prompt": chat("say one", "one", row["prompt"]),
        **{name: [{"role": "assistant", "content": row[name]}] for name in ("chosen", "rejected")},
    }
    for row in TEXTS
]
PLAIN_SGD = {"optim": "sgd", "max_grad_norm": 0.0, "lr_scheduler_type": "constant"}
FIGURES = ["loss", "rewards/chosen", "rewards/rejected", "rewards/margins"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chats.save_model(tmp_path_factory.mktemp("model"), initializer_range=0.2)


def run_trl(source, data, tmp_path, rate, lora=None):
    """Two updates. Returns their logs, and each update's change to every trained weight."""
    import datasets
    import peft
    import trl

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, *arguments, **more):
            named = trainer.model.named_parameters()
            weights.append({n: p.detach().numpy().copy() for n, p in named if p.requires_grad})

    settings = {"max_steps": 2, "logging_steps": 1, "learning_rate": rate, **PLAIN_SGD}
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    trainer = trl.DPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32),
        args=trl.DPOConfig(str(tmp_path), save_strategy="no", report_to="none", **settings),
        train_dataset=datasets.Dataset.from_list(data),
        peft_config=lora and peft.LoraConfig(task_type="CAUSAL_LM", **lora),
        callbacks=[watch := Watch()],
    )
    if lora:
        trainer.model.save_pretrained(tmp_path / "start")
    weights = []
    watch.on_step_end()
    trainer.train()
    return trainer.state.log_history[:2], weights


def assert_is_trls(source, data, tmp_path, rate, lora=None):
    logs, (start, *expected) = run_trl(source, data, tmp_path, rate, lora)
    model, found = bs.load(source), []
    if lora:
        model.load_adapter(tmp_path / "start")
    options = {"max_steps": 2, "logging_steps": 1, "learning_rate": rate, **PLAIN_SGD}
    options |= {"dpo_reference": "base"} if lora else {}
    result = tuning.fit(model, data, callback=lambda _: found.append(model.state_dict()), **options)
    assert abs(logs[1]["loss"] - np.log(2)) > 0.01  # or any model would pass
    for ours, theirs in zip(result.history, logs, strict=True):
        for name in FIGURES:
            assert ours[name] == pytest.approx(theirs[name], rel=5e-4, abs=2e-5), name
    for ours, theirs in zip(found, expected, strict=True):
        own = {n: ours[n.removeprefix("base_model.model.").replace(".default", "")] for n in theirs}
        error = sum(np.sum((own[name] - theirs[name]) ** 2) for name in theirs)
        update = sum(np.sum((start[name] - theirs[name]) ** 2) for name in theirs)
        assert np.sqrt(error / update) < 5e-4


@pytest.mark.slow
@pytest.mark.parametrize(("data", "lora"), [(TEXTS, None), (CHATS, {"r": 4})])
def test_losses_and_updates_are_trls(folder, tmp_path, data, lora):
    assert_is_trls(folder, data, tmp_path, 0.5, lora)


@pytest.mark.hub
def test_a_published_models_losses_and_updates_are_trls(tmp_path):
    models.from_hub(SMOL).close()
    assert_is_trls(SMOL, CHATS[:2], tmp_path, 1.0, {"r": 8})


def history(result):
    return [list(entry.values()) for entry in result.history]


@pytest.mark.parametrize("lora", [{}, {"lora_r": 2}])
def test_the_run_is_the_same_however_it_is_divided(folder, devices, lora):
    options = {"max_steps": 3, "logging_steps": 1, "eval_steps": 3, "shuffle": False}
    options |= {**PLAIN_SGD, "learning_rate": 0.5, **lora}
    expected = tuning.fit(folder, CHATS, CHATS[:2], devices=["cpu"], **options)
    assert expected.metrics["eval_rewards/accuracies"] == 1
    options |= {"batch_size": 2, "gradient_accumulation_steps": 2, "eval_batch_size": 1}
    found = tuning.fit(folder, CHATS, CHATS[:2], devices=devices(2), **options)
    for ours, theirs in zip(history(found)[1:], history(expected)[1:], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("lora", [{}, {"lora_r": 2}])
def test_a_resumed_run_keeps_its_reference_even_if_the_model_was_trained_in_place(
    folder, tmp_path, lora
):
    def stop(entry):
        if entry["step"] == 1:
            raise KeyboardInterrupt

    options = {"max_steps": 4, "batch_size": 2, "logging_steps": 1, **lora}
    expected = tuning.fit(folder, TEXTS, TEXTS[:1], **options)
    model = bs.load(folder)
    with pytest.raises(KeyboardInterrupt):
        tuning.fit(model, TEXTS, TEXTS[:1], output_dir=tmp_path, callback=stop, **options)
    found = tuning.fit(model, TEXTS, TEXTS[:1], output_dir=tmp_path, resume=True, **options)
    assert history(found) == history(expected)


def test_the_reference_of_an_adapted_model_is_said_and_can_be_chosen(folder, tmp_path):
    tuning.fit(folder, [("say one", " one")], lora_r=2, output_dir=tmp_path, learning_rate=0.1)

    def first_loss(model, **options):
        return tuning.fit(model, TEXTS, max_steps=1, **options).metrics["loss"]

    with pytest.warns(bs.Warning, match="pass --dpo-reference start"):
        against_base = first_loss(tmp_path / "adapter")
    assert against_base == first_loss(tmp_path / "adapter", dpo_reference="base")
    assert abs(against_base - np.log(2)) > 0.01
    assert first_loss(tmp_path / "adapter", dpo_reference="start") == pytest.approx(np.log(2))
    with pytest.raises(ValueError, match="differs from its base only by LoRA"):
        first_loss(folder, dpo_reference="base")


def test_an_encoder_decoder_learns_preferences(saved):
    data = [{"prompt": "say one", "chosen": "one", "rejected": "two six"}]
    answers = [tuning.ids("say one </s>")] * 2, [tuning.ids("one </s>"), tuning.ids("two six </s>")]
    before = bs.spread_on_devices(saved["seq2seq"], ["cpu"]).score(*answers)
    result = tuning.fit(saved["seq2seq"], data, data, max_steps=2, beta=0.3)
    chosen, rejected = 0.3 * (result.model.score(*answers) - before)
    assert chosen > rejected
    assert result.metrics["eval_loss"] == pytest.approx(np.logaddexp(0, rejected - chosen), 1e-4)


def test_a_pair_is_left_out_whole_if_truncation_leaves_nothing_to_compare(folder):
    data = [TEXTS[0], {**TEXTS[1], "prompt": "say" + " one" * 9}]
    data += [{"prompt": "say", **{n: " one" * 9 + f" {n}" for n in ("chosen", "rejected")}}]
    with pytest.warns(bs.Warning):
        counts = tuning.fit(folder, data, max_steps=1, max_seq_length=8).data["train"]
    assert (counts["rows"], counts["unlabelled"], counts["truncated_targets"]) == (2, 2, 2)


@pytest.mark.parametrize(
    ("eval", "options", "message"),
    [
        (None, {"packing": True}, "packing does not apply to preferences"),
        (None, {"max_source_length": 4}, "does not apply to preferences; use --max-seq-length"),
        ([("one", "two")], {}, "only one has preferences"),
    ],
)
def test_what_does_not_suit_preferences_is_refused(folder, eval, options, message):
    with pytest.raises(ValueError, match=message):
        tuning.fit(folder, TEXTS, eval, **options)
