"""Published checkpoints give transformers' numbers."""

import numpy as np
import pytest
import transformers

import blockspread as bs
from support import models, reference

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
