"""Trainers take the stock trainer's steps while their model is pipelined."""

import copy

import numpy as np
import peft
import pytest
import torch
import transformers
from torch.nn import functional

import blockspread as bs
from support import architectures, chats

pytestmark = [pytest.mark.filterwarnings("ignore:::peft"), pytest.mark.slow]
TOLERANCE = 5e-4


def pair(name, devices, **changes):
    placed = bs.spread_on_devices(architectures.module(name, **changes), devices, device_map="even")
    return placed, architectures.module(name, **changes)


def weights(model):
    trained = (weight for weight in model.parameters() if weight.requires_grad)
    return torch.cat([weight.detach().cpu().flatten() for weight in trained]).double()


def assert_same_update(found, expected, start):
    assert (expected - start).norm() > 1e-3
    assert (found - expected).norm() / (expected - start).norm() < TOLERANCE


def assert_pipelined(trace):
    for device in ("cpu:0", "cpu:1"):
        labels = {event.label for event in trace.events if event.device == device}
        assert {"forward 1", "backward 1"} <= labels


def trained(kind, module, name, folder, accumulate=1, more=None, **options):
    inputs = architectures.batch(name, lengths=(9, 3, 14, 2, 6, 5, 7, 11))
    rows = [{key: value[row] for key, value in inputs.items()} for row in range(8)]
    settings = transformers.Seq2SeqTrainingArguments(
        folder,
        max_steps=2,
        per_device_train_batch_size=8 // accumulate,
        gradient_accumulation_steps=accumulate,
        optim="sgd",
        learning_rate=0.5,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        dataloader_pin_memory=False,
        **options,
    )
    trainer = kind(
        model=module, args=settings, train_dataset=rows, eval_dataset=rows[:2], **(more or {})
    )
    loss = trainer.train().training_loss
    assert trainer.model_wrapped is module
    return trainer, loss


@pytest.mark.parametrize(
    ("name", "kind"), [("t5", transformers.Seq2SeqTrainer), ("llama", transformers.Trainer)]
)
def test_trainers(apart, name, kind, tmp_path, monkeypatch):
    first = torch.device(apart(1)[0].partition(":")[0], 0)
    own = transformers.TrainingArguments.device.fget
    monkeypatch.setattr(
        transformers.TrainingArguments, "device", property(lambda args: own(args) and first)
    )

    class Pipelined(bs.torch.PipelinedTrainerMixin, kind):
        micro_batches = 3

    plain = architectures.module(name, dropout_rate=0.0)
    start = weights(plain)
    reference, expected = trained(kind, plain, name, tmp_path, predict_with_generate=True)
    for each, accumulate in [(kind, 1), (Pipelined, 1), (Pipelined, 2)]:
        module = pair(name, apart(2), dropout_rate=0.0)[0]
        places = [parameter.device for parameter in module.parameters()]
        with bs.trace() as timeline:
            trainer, loss = trained(
                each, module, name, tmp_path, accumulate, predict_with_generate=True
            )
        assert trainer.is_model_parallel
        assert [parameter.device for parameter in module.parameters()] == places
        assert bool(timeline.events) == (each is Pipelined)
        assert loss == pytest.approx(expected, rel=1e-4)
        assert_same_update(weights(module), weights(plain), start)
    with bs.trace() as timeline:
        loss = trainer.evaluate()["eval_loss"]
    assert loss == pytest.approx(reference.evaluate()["eval_loss"], rel=1e-4)
    assert "forward 1" in {event.label for event in timeline.events}


def test_a_trainer_does_not_divide_a_mean_over_rows_by_its_count_of_labels(tmp_path):
    class Pipelined(bs.torch.PipelinedTrainerMixin, transformers.Trainer):
        micro_batches = 2

    module = architectures.module(
        "distilbert", dropout=0, attention_dropout=0, seq_classif_dropout=0
    )
    inputs = {**architectures.batch("distilbert"), "labels": torch.eye(5)}
    trainer = Pipelined(
        module, transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    )
    expected = module(**inputs).loss.item()
    bs.spread_on_devices(module, ["cpu"] * 2)
    assert trainer.training_step(module, inputs, 25).item() == pytest.approx(expected, rel=1e-5)


def by_row(outputs, labels, num_items_in_batch):
    """A mean of the rows' means, and then the trainer's count."""
    losses = functional.cross_entropy(outputs.logits.mT, labels, reduction="none")
    return (losses.sum(1) / (labels != -100).sum(1)).mean() + losses.sum() / num_items_in_batch


class Contrastive(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        ids = inputs["input_ids"]
        first, second = (model(each).logits.mean(1) for each in (ids, ids.flip(1)))
        return functional.cross_entropy(first @ second.T, torch.arange(len(ids)))


def with_mixin(kind):
    return type("Pipelined", (bs.torch.PipelinedTrainerMixin, kind), {"micro_batches": 3})


def lora(task="CAUSAL_LM"):
    return peft.LoraConfig(task_type=task, target_modules="all-linear", init_lora_weights=False)


@pytest.mark.parametrize(
    ("kind", "has_lora", "options"),
    [
        (Contrastive, False, {}),
        (Contrastive, True, {}),
        (transformers.Trainer, False, {"more": {"compute_loss_func": by_row}}),
        (transformers.Trainer, False, {"label_smoothing_factor": 0.1}),
    ],
)
def test_a_trainers_own_loss(kind, has_lora, options, tmp_path):
    plain = architectures.module("llama")
    plain = peft.get_peft_model(plain, lora()) if has_lora else plain
    start, modules = weights(plain), [copy.deepcopy(plain) for _ in range(2)]
    options = {"accumulate": 2, "use_cpu": True, **options}
    expected = trained(kind, plain, "llama", tmp_path, **options)[1]
    for module, each, count in zip(modules, (kind, with_mixin(kind)), (3, None), strict=True):
        bs.spread_on_devices(module, ["cpu"] * 2, device_map="even", micro_batches=count)
        with bs.trace() as trace:
            loss = trained(each, module, "llama", tmp_path, **options)[1]
        assert_pipelined(trace)
        assert loss == pytest.approx(expected, rel=TOLERANCE)
        assert_same_update(weights(module), weights(plain), start)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return str(chats.save_model(folder, hidden_size=64, initializer_range=0.1))


def rows_for(method):
    words = ["the", "kettle", "is", "green", "and", "a", "cup", "of", "tea"]
    random = np.random.default_rng(0)

    def text():
        return " " + " ".join(random.choice(words, random.integers(2, 9)))

    fields = ("prompt", "completion") if method == "SFT" else ("prompt", "chosen", "rejected")
    return [{field: text() for field in fields} for _ in range(8)]


def run_trl(method, source, folder, weights_kind, way, **options):
    """Returns the weights before and after two updates, and the logs."""
    datasets, trl = map(pytest.importorskip, ("datasets", "trl"))
    torch.manual_seed(0)
    loading = {"dtype": torch.float32}
    if weights_kind == "nf4":
        loading["device_map"] = "cpu"
        loading["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
    if method == "Reward":
        auto, task = transformers.AutoModelForSequenceClassification, "SEQ_CLS"
        loading["num_labels"] = 1
    else:
        auto, task = transformers.AutoModelForCausalLM, "CAUSAL_LM"
    model = auto.from_pretrained(source, **loading)
    if way != "stock":
        count = 3 if way == "ordinary call" else None
        bs.spread_on_devices(model, ["cpu"] * 2, device_map="even", micro_batches=count)
    settings = {"max_steps": 2, "logging_steps": 1, "optim": "sgd", "learning_rate": 0.05}
    settings |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    settings |= {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    kind = getattr(trl, f"{method}Trainer")
    trainer = (with_mixin(kind) if way == "mixin" else kind)(
        model,
        args=getattr(trl, f"{method}Config")(str(folder), disable_tqdm=True, **settings | options),
        train_dataset=datasets.Dataset.from_list(rows_for(method)),
        peft_config=None if weights_kind == "full" else lora(task),
    )
    for weight in trainer.model.parameters():  # TRL gives a 4-bit model's adapter 16 bits
        if weight.requires_grad:
            weight.data = weight.data.float()
    start = weights(trainer.model)
    with bs.trace() as trace:
        trainer.train()
    if way != "stock":
        assert_pipelined(trace)
    return start, weights(trainer.model), trainer.state.log_history[:2]


@pytest.mark.parametrize(
    ("method", "weights_kind", "options"),
    [
        *((m, kind, {}) for m in ("SFT", "DPO", "Reward") for kind in ("full", "lora", "nf4")),
        ("SFT", "lora", {"padding_free": True, "max_length": None}),
    ],
)
def test_trl(method, weights_kind, options, source, tmp_path, caplog):
    start, expected, logs = run_trl(method, source, tmp_path, weights_kind, "stock", **options)
    for way in ("ordinary call", "mixin"):
        _, found, own = run_trl(method, source, tmp_path, weights_kind, way, **options)
        assert_same_update(found, expected, start)
        for ours, theirs in zip(own, logs, strict=True):
            assert ours == pytest.approx(theirs, rel=TOLERANCE, abs=1e-5)
    assert not [record for record in caplog.records if "_dynamo" in record.name]


def test_a_forward_that_a_library_has_replaced_is_released_by_gather(apart):
    """As TRL replaces it, with a function that hides the wrapper."""
    module, plain = pair("llama", apart(2)[::-1])
    inner, ids = module.forward, architectures.batch("llama")["input_ids"]
    module.forward = lambda *args, **kwargs: inner(*args, **kwargs)
    bs.spread_on_devices(module, apart(3), output_device="last", micro_batches=2)
    with bs.trace() as trace:
        torch.testing.assert_close(module(ids).logits.cpu(), plain(ids).logits)
    assert len({event.device for event in trace.events}) > 1
    assert not inner.is_active


def test_a_mixin_that_comes_too_late_is_named():
    with pytest.warns(bs.Warning, match="Put the mixin first"):
        type("Late", (transformers.Seq2SeqTrainer, bs.torch.PipelinedTrainerMixin), {})
