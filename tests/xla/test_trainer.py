"""`Trainer` under xla_fsdp_v2 on four XLA CPU devices, against plain PyTorch on the host."""

import copy
import re
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import torch_xla
import transformers
from torch_xla.distributed import spmd
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel
from transformers.integrations.tpu import wrap_model_xla_fsdp
from transformers.models.t5.modeling_t5 import T5Block, T5LayerFF

import blockspread as bs

STEPS, ROWS, LEARNING_RATE = 3, 8, 1e-2
sharding = torch_xla._XLAC._get_xla_sharding_spec


def calling_with(model, **options):
    """Adds options to every call of the model."""
    model.register_forward_pre_hook(lambda _, args, own: (args, own | options), with_kwargs=True)
    return model


def t5(kind=transformers.T5ForConditionalGeneration, return_dict=True, **options):
    """`return_dict` goes to the call, since T5 cannot run anywhere with it off in its config."""
    sizes = {"vocab_size": 64, "d_model": 16, "d_kv": 4, "d_ff": 32, "num_heads": 4}
    options = {"num_layers": 2, "dropout_rate": 0.0, "decoder_start_token_id": 0, **options}
    torch.manual_seed(0)
    model = kind(transformers.T5Config(**sizes, **options))
    return model if return_dict else calling_with(model, return_dict=False)


def tagger(**options):
    return t5(transformers.T5ForTokenClassification, num_labels=5, classifier_dropout=0, **options)


def examples(count=STEPS * ROWS, *, classes=64, targets=6):
    """Rows of ten tokens. Their padding differs, so a mean of the devices' means would be wrong."""
    generator = torch.Generator().manual_seed(1)
    return [
        {
            "input_ids": torch.randint(2, 64, (10,), generator=generator),
            "attention_mask": (torch.arange(10) < 10 - row % 5).long(),
            "labels": torch.randint(classes, (targets,), generator=generator).masked_fill(
                torch.arange(targets) >= targets - row % 5, -100
            ),
        }
        for row in range(count)
    ]


def tagged_examples():
    return examples(classes=5, targets=10)


collate = transformers.default_data_collator


def train_unsharded(model, data, rows=ROWS):
    """Returns a trained copy of the model, and its losses."""
    model = copy.deepcopy(model).train()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, eps=1e-4, weight_decay=0)
    losses = []
    for start in range(0, len(data), rows):
        loss = model(**collate(data[start : start + rows]))[0]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model.eval(), losses


class Translator(bs.torch.XlaFsdpTrainerMixin, transformers.Seq2SeqTrainer):
    pass


class Trainer(bs.torch.XlaFsdpTrainerMixin, transformers.Trainer):
    pass


@pytest.fixture
def trainer_for(tmp_path):
    def make(model, data, kind=Translator, fsdp_config=(), **options):
        defaults = {
            "fsdp": True,
            "fsdp_config": {"xla": True, "xla_fsdp_v2": True, **dict(fsdp_config)},
            "num_train_epochs": 1,
            "per_device_train_batch_size": ROWS,
            "per_device_eval_batch_size": ROWS,
            "train_sampling_strategy": "sequential",
            "learning_rate": LEARNING_RATE,
            "lr_scheduler_type": "constant",
            "adam_epsilon": 1e-4,  # or Adam would magnify the rounding of the smallest gradients
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
        }
        args = transformers.Seq2SeqTrainingArguments(str(tmp_path), **defaults | options)
        return kind(model=model, args=args, train_dataset=data, eval_dataset=data)

    return make


def losses_of(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def assert_same_weights(model, expected):
    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    torch.testing.assert_close(weights, dict(expected.state_dict()), atol=5e-5, rtol=0)


def shard_shapes(tensor):
    """The shapes of the buffers that the devices hold."""
    torch_xla.sync(wait=True)
    return [tuple(shard.data.shape) for shard in spmd.XLAShardedTensor(tensor).local_shards]


def assert_each_device_holds_a_quarter(tensors):
    for tensor in tensors:
        shape = list(tensor.shape)
        shape[np.argmax(shape)] = -(-max(shape) // 4)
        assert shard_shapes(tensor) == [tuple(shape)] * 4


def assert_trains_as_unsharded(trainer, rows=ROWS):
    expected, losses = train_unsharded(trainer.model, trainer.train_dataset, rows)
    trainer.train()
    assert losses_of(trainer) == pytest.approx(losses, abs=1e-4)
    assert_same_weights(trainer.model, expected)
    assert_each_device_holds_a_quarter(trainer.model.parameters())
    return expected


def is_tied(model):
    stacks = (model.encoder.embed_tokens, model.decoder.embed_tokens, model.lm_head)
    return all(each.weight is model.shared.weight for each in stacks)


def test_the_stock_trainer_creates_no_optimizer(trainer_for):
    with pytest.raises(AttributeError, match="'NoneType' object has no attribute 'param_groups'"):
        trainer_for(t5(), examples(), transformers.Seq2SeqTrainer).train()


@pytest.mark.parametrize(
    ("return_dict", "error", "message"),
    [
        (True, ValueError, "the output of the model shouldn't be `None`"),
        (False, AssertionError, r"should be equal to the input rank \(0\)"),
    ],
)
def test_the_stock_wrapper_rejects_the_outputs_of_t5(trainer_for, return_dict, error, message):
    args = trainer_for(t5(), examples(), transformers.Seq2SeqTrainer).args
    wrapped = wrap_model_xla_fsdp(t5(return_dict=return_dict), args, True)
    with pytest.raises(error, match=message):
        wrapped(**{name: rows.to("xla") for name, rows in collate(examples(ROWS)).items()})


@pytest.mark.parametrize("return_dict", [True, False])
def test_translation_trains_as_unsharded(trainer_for, return_dict):
    trainer = trainer_for(t5(return_dict=return_dict), examples())
    assert_trains_as_unsharded(trainer)
    assert is_tied(trainer.model)
    moments = [state["exp_avg"] for state in trainer.optimizer.state.values()]
    assert_each_device_holds_a_quarter(moments)


@pytest.mark.parametrize("return_dict", [True, False])
def test_token_classification_trains_and_predicts_as_unsharded(trainer_for, return_dict):
    data = tagged_examples()
    trainer = trainer_for(tagger(return_dict=return_dict), data, Trainer)
    expected = assert_trains_as_unsharded(trainer)
    logits = expected(**collate(data))[1].detach()
    np.testing.assert_allclose(trainer.predict(data).predictions, logits, atol=1e-3)


def test_a_causal_model_accumulates_gradients_as_unsharded(trainer_for):
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=True)
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    halves = {"per_device_train_batch_size": ROWS // 2, "gradient_accumulation_steps": 2}
    assert_trains_as_unsharded(trainer_for(model, examples(targets=10), Trainer, **halves))


def test_batches_need_not_divide_among_the_devices(trainer_for):
    trainer = trainer_for(t5(num_layers=1), examples(7), per_device_train_batch_size=6)
    assert_trains_as_unsharded(trainer, rows=6)


@pytest.mark.parametrize(
    ("fsdp_config", "wrapped"),
    [
        ({}, T5Block),
        ({"transformer_layer_cls_to_wrap": "T5LayerFF"}, T5LayerFF),
        ({"min_num_params": 2000}, T5Block),
    ],
)
def test_the_outputs_of_the_model_and_its_blocks_are_sharded(trainer_for, fsdp_config, wrapped):
    model, data = tagger(), tagged_examples()[:ROWS]
    trainer_for(model, data, Trainer, fsdp_config).evaluate()
    seen = []

    def record(module, args, output):
        seen.append(sharding(output[0] if isinstance(output, tuple) else output))

    for layer in model.modules():
        if isinstance(layer, wrapped):
            layer.register_forward_hook(record)
    output = model(**{name: rows.to("xla") for name, rows in collate(data).items()})
    assert seen == ["{devices=[4,1,1]0,1,2,3}"] * 2
    assert sharding(output.loss) == ""
    assert shard_shapes(output.logits) == [(ROWS // 4, 10, 5)] * 4


@pytest.mark.parametrize("return_dict", [True, False])
def test_shard_output_serves_the_wrapper_of_torch_xla(return_dict):
    model, batch = t5(return_dict=return_dict), collate(examples(ROWS))
    expected = model(**batch)
    mesh = spmd.Mesh(np.arange(4), (4, 1), ("fsdp", "tensor"))
    wrapped = SpmdFullyShardedDataParallel(model, mesh=mesh, shard_output=bs.torch.shard_output)
    output = wrapped(**{name: rows.to("xla") for name, rows in batch.items()})
    assert shard_shapes(output[1]) == [(ROWS // 4, 6, 64)] * 4
    torch.testing.assert_close([each.cpu() for each in output[:2]], list(expected[:2]))


def test_shard_output_leaves_host_tensors_and_other_shardings_alone():
    mesh = spmd.Mesh(np.arange(4), (4,), ("fsdp",))
    by_columns, plain = torch.ones(8, 8).to("xla"), torch.ones(8).to("xla")
    spmd.mark_sharding(by_columns, mesh, (None, "fsdp"))
    bs.torch.shard_output([torch.ones(8), by_columns, plain, plain], mesh)
    assert (shard_shapes(by_columns), shard_shapes(plain)) == ([(8, 2)] * 4, [(2,)] * 4)


def test_weights_are_sharded_as_the_wrapper_of_torch_xla_shards_them(trainer_for):
    trainer = trainer_for(tagger(), tagged_examples(), Trainer)
    trainer.evaluate()
    expected = SpmdFullyShardedDataParallel(tagger()).module
    for name, weight in trainer.model.named_parameters():
        assert sharding(weight) == sharding(expected.get_parameter(name)) != ""


def test_a_model_that_has_run_replicated_is_sharded(trainer_for):
    model = tagger().to("xla")
    model(collate(tagged_examples())["input_ids"].to("xla")).logits.cpu()
    trainer_for(model, tagged_examples(), Trainer).evaluate()
    assert_each_device_holds_a_quarter(model.parameters())


def test_evaluation_works_before_and_after_training(trainer_for):
    model, data = t5(), examples()
    trainer = trainer_for(model, data)
    first = model(**collate(data[:ROWS])).loss.item()
    expected, _ = train_unsharded(model, data)
    assert trainer.evaluate(data[:ROWS])["eval_loss"] == pytest.approx(first, abs=1e-4)
    trainer.train()
    last = expected(**collate(data[:ROWS])).loss.item()
    assert trainer.evaluate(data[:ROWS])["eval_loss"] == pytest.approx(last, abs=1e-4)
    assert is_tied(model)
    assert len(model.encoder.block[0]._forward_hooks) == 1


def test_prediction_generates_the_same_tokens(trainer_for):
    model, data = t5(num_layers=1, initializer_factor=4.0).eval(), examples(ROWS)
    inputs = collate(data)
    expected = model.generate(
        inputs["input_ids"], attention_mask=inputs["attention_mask"], max_length=4
    )
    trainer = trainer_for(model, data, predict_with_generate=True)
    assert trainer.predict(data, max_length=4).predictions[:, :4].tolist() == expected.tolist()


def test_the_saved_model_loads_anywhere(trainer_for, tmp_path):
    trainer = trainer_for(t5(), examples())
    expected = assert_trains_as_unsharded(trainer)
    trainer.save_model(tmp_path / "saved")
    loaded = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "saved")
    assert_same_weights(loaded, expected)
    assert is_tied(loaded)
    batch = collate(examples(ROWS))
    loss = bs.load(tmp_path / "saved")(**{name: rows.numpy() for name, rows in batch.items()}).loss
    assert float(loss) == pytest.approx(expected(**batch).loss.item(), abs=1e-4)


def test_training_resumes_from_a_checkpoint(trainer_for, tmp_path):
    expected, _ = train_unsharded(t5(), examples())
    trainer_for(t5(), examples(), save_strategy="steps", save_steps=1).train()
    resumed = trainer_for(t5(), examples())
    resumed.train(str(tmp_path / "checkpoint-1"))
    assert_same_weights(resumed.model, expected)
    assert is_tied(resumed.model)
    moments = [state["exp_avg"] for state in resumed.optimizer.state.values()]
    assert_each_device_holds_a_quarter([*resumed.model.parameters(), *moments])


def test_the_best_model_is_loaded_at_the_end(trainer_for):
    expected, _ = train_unsharded(t5(), examples()[:ROWS])
    every_step = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1}
    # The highest loss counts as the best, so the first checkpoint wins.
    best = {"load_best_model_at_end": True, "greater_is_better": True}
    trainer = trainer_for(t5(), examples(), **every_step, **best)
    trainer.train()
    assert_same_weights(trainer.model, expected)
    assert_each_device_holds_a_quarter(trainer.model.parameters())


@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_trains_and_saves_its_adapter(trainer_for, tmp_path, checkpointing):
    t5().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=4))
    trainer = trainer_for(model, examples(), fsdp_config={"xla_fsdp_grad_ckpt": checkpointing})
    expected = assert_trains_as_unsharded(trainer)
    trainer.save_model(tmp_path / "adapter")
    assert_same_weights(peft.PeftModel.from_pretrained(t5(), tmp_path / "adapter"), expected)


@pytest.mark.parametrize("return_dict", [True, False])
def test_gradient_checkpointing_recomputes_each_block(trainer_for, return_dict):
    model = t5(return_dict=return_dict)
    trainer = trainer_for(model, examples(), fsdp_config={"xla_fsdp_grad_ckpt": True})
    calls = []
    model.decoder.block[1].layer[0].register_forward_hook(
        lambda module, args, output: calls.append(output[0].device.type)
    )
    assert_trains_as_unsharded(trainer)
    assert calls.count("xla") == 2 * STEPS
    assert model.decoder.config.use_cache


def test_gradient_checkpointing_repeats_the_dropout_masks(trainer_for):
    def trained(checkpointing):
        config = {"xla_fsdp_grad_ckpt": checkpointing}
        trainer = trainer_for(tagger(dropout_rate=0.2), tagged_examples()[:ROWS], Trainer, config)
        torch_xla.manual_seed(0)
        trainer.train()
        return trainer.model

    assert_same_weights(trained(True), trained(False).cpu())


@pytest.mark.parametrize("advice", ["xla_fsdp_grad_ckpt", "transformer_layer_cls_to_wrap"])
def test_checkpointing_refuses_blocks_whose_gradients_it_would_drop(trainer_for, advice):
    config = {"xla_fsdp_grad_ckpt": True, "transformer_layer_cls_to_wrap": "T5Stack"}
    model, data = tagger(), tagged_examples()[:ROWS]
    expected, _ = train_unsharded(model, data)
    with pytest.raises(ValueError, match="T5Stack, which returns neither"):
        trainer_for(model, data, Trainer, config).train()
    del config[advice]
    trainer_for(model, data, Trainer, config).train()
    assert_same_weights(model, expected)


def test_checkpointing_refuses_a_cache(trainer_for):
    model = calling_with(t5(), use_cache=True)
    with pytest.raises(ValueError, match="T5Block, which would append to its cache twice"):
        trainer_for(model, examples(), fsdp_config={"xla_fsdp_grad_ckpt": True}).train()


def test_the_checkpointing_of_transformers_is_refused(trainer_for):
    with pytest.raises(ValueError, match="set xla_fsdp_grad_ckpt in fsdp_config instead"):
        trainer_for(t5(), examples(), activation_checkpointing=True).train()


def test_bfloat16_stays_close(trainer_for):
    _, losses = train_unsharded(t5(), examples())
    trainer = trainer_for(t5(), examples(), bf16=True)
    trainer.train()
    assert losses_of(trainer) == pytest.approx(losses, rel=0.02)
    assert losses_of(trainer) != pytest.approx(losses, abs=1e-4)


def test_the_snippets_of_the_manual_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/tpu.md").read_text()
    monkeypatch.chdir(tmp_path)
    t5(num_layers=1).save_pretrained("google/flan-t5-small")
    exec("".join(re.findall(r"```py\n(.*?)```", page, re.S)), names := {"data": examples(ROWS)})
    assert is_tied(transformers.AutoModelForSeq2SeqLM.from_pretrained("tuned"))
    output = names["model"].train()(
        **{name: rows.to("xla") for name, rows in collate(examples(8)).items()}
    )
    assert shard_shapes(output.logits) == [(2, 6, 64)] * 4
