"""Published checkpoints give transformers' numbers."""

import numpy as np
import pytest
import transformers

import blockspread as bs
from support import families, models, reference

pytestmark = pytest.mark.hub


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_loss_logits_and_gradients_on_real_sentences(name):
    model = models.from_hub(name).spread_on_devices(["cpu", "cpu"])
    tokenizer, module = transformers.AutoTokenizer.from_pretrained(name), reference.pretrained(name)
    english = ["translate English to German: The house is wonderful.", "summarize: Good day."]
    german = ["Das Haus ist wunderbar.", "Guten Tag, wie geht es Ihnen heute?"]
    inputs = dict(tokenizer(english, text_target=german, padding=True, return_tensors="np"))
    inputs["labels"][inputs["labels"] == 0] = -100

    assert (
        models.relative_error(model(**inputs).logits, reference.forward(module, inputs).logits)
        < 1e-4
    )
    found = models.step(model, inputs, micro_batches=2)
    models.assert_step_matches(found, reference.step(module, inputs))


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_loss_on_cuda(name, gpus):
    inputs = {"input_ids": [[363, 19, 48, 1]], "labels": [[3, 9, 1]]}
    with models.from_hub(name).spread_on_devices(gpus(2)) as model:
        loss = float(model(**inputs).loss)
    assert (
        models.relative_error(loss, reference.forward(reference.pretrained(name), inputs).loss)
        < 1e-4
    )


def test_flan_t5_base_balanced_over_two_cpu_devices():
    name, ids = "google/flan-t5-base", np.array([[1, 2, 3, 4, 5]])
    models.from_hub(name)
    model = bs.spread_on_devices(name, ["cpu", "cpu"], device_map="balanced")
    expected = reference.forward(reference.pretrained(name), {"input_ids": ids, "labels": ids})
    assert models.relative_error(float(model.forward(ids, labels=ids).loss), expected.loss) < 1e-4


def large(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("dslim/bert-base-NER", "token-classification"),
        ("google-bert/bert-base-uncased", "masked-lm"),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "sequence-classification"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "sequence-classification"),
        large("FacebookAI/roberta-base", "masked-lm"),
        large("FacebookAI/xlm-roberta-base", "masked-lm"),
        large("facebook/bart-large-mnli", "sequence-classification"),
    ],
)
def test_encoders_and_classifiers_on_pairs_of_sentences(name, task):
    model = models.from_hub(name).spread_on_devices(["cpu", "cpu"])
    assert model.task == task
    module = families.AUTO_CLASSES[task].from_pretrained(name, dtype="float32").eval()
    first = ["Marie moved from Warsaw to Paris in 1891.", "What a dull film!"]
    second = ["This text is about travel.", "It was wonderful, and I would see it again."]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = dict(tokenizer(first, second, padding=True, return_tensors="np"))
    kept = ... if task == "sequence-classification" else inputs["attention_mask"] == 1
    expected = reference.forward(module, inputs).logits.numpy()
    assert models.relative_error(model(**inputs).logits.numpy()[kept], expected[kept]) < 1e-4

    unlikely = expected.argmin(-1) if expected.shape[-1] > 1 else np.ones(2)
    inputs["labels"] = unlikely if kept is ... else np.where(kept, unlikely, -100)
    if task == "masked-lm":
        masked = kept & (np.arange(kept.shape[1]) % 3 == 2)
        inputs["labels"] = np.where(masked, inputs["input_ids"], -100)
        inputs["input_ids"][masked] = tokenizer.mask_token_id
    # In float32, transformers' own gradients for XLM-R are 1e-3 away from those in float64.
    found = models.step(model, inputs, micro_batches=2)
    models.assert_step_matches(found, reference.step(module.double(), inputs))
