"""However a batch is shaped or split, the result is that of the whole batch."""

import os

import numpy as np
import pytest
import torch

import blockspread as bs
from support import models, reference
from support.models import assert_step_matches, relative_error


@pytest.fixture
def module():
    return reference.module(models.config())


def micro_batches_used(model, inputs, **options):
    with bs.trace() as recorded:
        model.forward_backward(**inputs, **options)
    return len({event.micro_batch for event in recorded.events})


def test_lengths_change_from_step_to_step(devices, module):
    model = models.tiny(devices(2))
    for length in (17, 129, 5):
        inputs = models.batch([length, 3], [2, length])
        assert_step_matches(models.step(model, inputs), reference.step(module, inputs))


@pytest.mark.parametrize(("rows", "asked", "used"), [(7, 3, 3), (1, 4, 1), (3, 10**12, 3)])
def test_rows_that_do_not_divide(devices, module, rows, asked, used):
    model, inputs = models.tiny(devices(2)), models.batch(range(2, 2 + rows), [4] * rows)
    assert_step_matches(
        models.step(model, inputs, micro_batches=asked), reference.step(module, inputs)
    )
    assert micro_batches_used(model, inputs, micro_batches=asked) == used


def test_the_default_overlaps_only_where_it_can():
    inputs = models.batch([40] * 16, [40] * 16)
    short = models.batch([16] * 16, [16] * 16)
    assert micro_batches_used(models.tiny(["cpu"]), short) == 1
    # In a tiny model, issuing the ops of more micro-batches would cost more than they overlap.
    assert 1 < micro_batches_used(models.tiny(["cpu", "cpu"]), inputs) < 8
    larger = models.tiny(["cpu", "cpu"], changes={"d_model": 128, "d_ff": 256})
    assert micro_batches_used(larger, models.batch([128] * 16, [128] * 16)) == 8
    assert micro_batches_used(models.tiny(["cpu", "cpu"]), short, schedule="naive") == 1


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("optimizer", ["sgd", None], ids=["training", "forward"])
def test_the_default_micro_batch_is_bounded_in_tokens(count, optimizer):
    config = models.config(d_model=128, d_ff=256)

    def tokens(devices, rows, length):
        work = bs.Workload(rows, length, optimizer=optimizer)
        plan = bs.plan(config, devices, workload=work, max_memory="80GiB")
        return rows * length / plan.micro_batches

    on_cpus = tokens(["cpu"] * count, 2048, 64)
    assert 256 <= on_cpus <= 256 * 2 * len(os.sched_getaffinity(0))
    assert tokens(["cpu"] * count, 8192, 64) == on_cpus
    assert tokens(list(range(count)), 8192, 64) == 8192


def test_rows_with_very_different_label_counts(devices, module):
    model, inputs = models.tiny(devices(2)), models.batch([5, 6, 7, 8], [1, 3, 50, 200])
    expected = reference.step(module, inputs)
    for micro_batches in (1, 2, 4):
        assert_step_matches(models.step(model, inputs, micro_batches=micro_batches), expected)


def test_a_micro_batch_whose_labels_are_all_ignored(devices, module):
    model, inputs = models.tiny(devices(2)), models.batch([5] * 4, [0, 6, 0, 0])
    expected = reference.step(module, inputs)
    assert_step_matches(models.step(model, inputs, micro_batches=4), expected)
    assert relative_error(model(**inputs, micro_batches=4).loss, expected[0]) < 1e-4


def test_a_batch_with_no_counted_label_warns_and_gives_zeros(devices):
    model, inputs = models.tiny(devices(2)), {"input_ids": [[1, 2]], "labels": [[-100, -100]]}
    for call in (model.forward, model.forward_backward):
        with pytest.warns(bs.Warning, match="no label in this batch is counted") as caught:
            out = call(**inputs)
        assert (float(out.loss), out.num_tokens, caught[0].filename) == (0, 0, __file__)
    assert not any(gradient.any() for gradient in model.grads().values())


def test_gradients_accumulate_over_calls_and_reads(devices, module):
    model, inputs = models.tiny(devices(3)), models.batch()
    total, loss = bs.transfer(np.int64(28), devices(3)[-1]), 0
    for rows in (slice(0, 2), slice(2, 3), slice(3, 5)):
        part = {name: array[rows] for name, array in inputs.items()}
        loss += float(model.forward_backward(**part, num_items_in_batch=total).loss)
        gradients = model.grads()  # reduces the tied weight's copies, which must not count twice
    assert_step_matches((loss, gradients), reference.step(module, inputs))


def test_inputs_on_the_host_and_on_each_device(devices, module):
    model, inputs = models.tiny(devices(3)), models.batch()
    expected = reference.step(module, inputs)
    for device in [*model.plan.modules, "cpu", "cuda:0"]:
        moved = {name: bs.transfer(array, device) for name, array in inputs.items()}
        moved["num_items_in_batch"] = bs.transfer(np.int32(28), device)
        assert_step_matches(models.step(model, moved), expected)


def test_smoothing_z_loss_and_label_weights(devices, module):
    model, inputs = models.tiny(devices(2)), models.batch()
    weights = np.random.default_rng(0).random(inputs["labels"].shape)
    labels = torch.from_numpy(inputs["labels"])

    def each(output):
        logits = output.logits.transpose(1, 2)
        plain = torch.nn.functional.cross_entropy(
            logits, labels, label_smoothing=0.1, reduction="none"
        )
        return (plain + 0.01 * logits.logsumexp(1) ** 2 * (labels != -100)) * torch.from_numpy(
            weights
        )

    options = {"label_smoothing": 0.1, "z_loss": 0.01, "label_weights": weights, "micro_batches": 2}
    for reduction, count in [("mean", 28), ("sum", 1)]:
        expected = reference.step(module, inputs, lambda output, n=count: each(output).sum() / n)
        assert_step_matches(models.step(model, inputs, **options, reduction=reduction), expected)
    for return_logits in (False, True):
        out = model(**inputs, **options, reduction="none", return_logits=return_logits)
        assert relative_error(out.loss, each(reference.forward(module, inputs))) < 1e-4
        assert (out.logits is not None) == return_logits


@pytest.mark.parametrize("ignore_index", [0, -1])
def test_another_ignore_index(module, ignore_index):
    inputs = models.batch(vocab_size=5)
    inputs["labels"][inputs["labels"] == 0] = -100
    relabelled = {
        **inputs,
        "labels": np.where(inputs["labels"] < 0, ignore_index, inputs["labels"]),
    }
    found = models.step(models.tiny(["cpu"]), relabelled, ignore_index=ignore_index)
    assert_step_matches(found, reference.step(module, inputs))


def test_no_split_schedule_or_back_end_changes_a_dropout_mask(gpus):
    def step(listed, **options):
        model = models.tiny(listed, device_map="even").train(seed=3)
        return models.step(model, models.batch(), **options)

    expected = step(["cpu"], micro_batches=1)
    assert_step_matches(step(["cpu"] * 3, micro_batches=5, schedule="gpipe"), expected)
    assert_step_matches(step([*gpus(2), "cpu"], micro_batches=2), expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input_ids": [[1, 67]]}, ValueError, r"input_ids\[0, 1\] is 67.*0 to 66"),
        ({"input_ids": [[-1, 2]]}, ValueError, r"input_ids\[0, 0\] is -1"),
        ({"input_ids": [[1, 2**40]]}, ValueError, "is 1099511627776, which is out of range"),
        ({"labels": [[-7, 1, 2]]}, ValueError, r"labels\[0, 0\] is -7.*ignore_index is not scored"),
        ({"labels": np.array([[2**64 - 100]], np.uint64)}, ValueError, "out of range"),
        ({"decoder_input_ids": [[0, -100, 2]]}, ValueError, r"decoder_input_ids\[0, 1\] is -100"),
        (
            {"attention_mask": [[1, 1, 1]]},
            ValueError,
            r"attention_mask has the shape \(1, 3\).*\(1, 2\)",
        ),
        ({"attention_mask": [[0.0, -1e9]]}, ValueError, "1 for tokens and 0 for padding"),
        ({"labels": [[1], [2]]}, ValueError, "labels has 2 rows, but input_ids has 1"),
        ({"decoder_input_ids": [[1]]}, ValueError, "labels has the shape.*match decoder_input_ids"),
        ({"decoder_attention_mask": [[1]]}, ValueError, "decoder_attention_mask has the shape"),
        ({"label_weights": [1.0]}, ValueError, "label_weights has the shape"),
        ({"input_ids": [1, 2]}, ValueError, "wrap a single sequence in a list"),
        ({"input_ids": [[]]}, ValueError, "not be empty"),
        ({"input_ids": [[1, 2], [3]]}, ValueError, "rows of different lengths"),
        ({"input_ids": [[1.0, 2.0]]}, TypeError, "must hold integers, not float64"),
        ({"input_ids": "hello"}, TypeError, "input_ids must be a NumPy array.*found str"),
        ({"labels": None}, ValueError, "needs labels"),
        ({"micro_batches": 0}, ValueError, "micro_batches must be at least 1"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be at least 0 and at most 1"),
        ({"z_loss": float("nan")}, ValueError, "z_loss must be at least 0 and finite"),
        ({"num_items_in_batch": 0}, ValueError, "has 3 counted labels"),
        ({"reduction": "max"}, ValueError, "reduction must be one of"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_bad_input_is_named_and_nothing_is_lost(devices, changes, error, message):
    model, inputs = models.tiny(devices(2)), {"input_ids": [[1, 2]], "labels": [[3, 4, 5]]}
    loss, gradients = models.step(model, inputs)
    for call in (model.forward, model.forward_backward):
        with pytest.raises(error, match=message):
            call(**{**inputs, **changes})
    assert models.same_bits(model.grads(), gradients)
    assert models.step(model, inputs)[0] == loss


def test_labels_need_a_start_token():
    model = models.tiny(["cpu"], "t5", {"decoder_start_token_id": None})
    with pytest.raises(ValueError, match="no decoder_start_token_id"):
        model([[1]], labels=[[1]])
    assert model([[1]], decoder_input_ids=[[0]]).logits.shape == (1, 1, models.VOCAB_SIZE)
