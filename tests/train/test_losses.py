"""The stand-alone losses against PyTorch in float64."""

import numpy as np
import pytest
import torch

import blockspread as bs
from support.models import relative_error

RANDOM = np.random.default_rng(0)
HIDDEN, WEIGHT, BIAS = (
    RANDOM.standard_normal(shape, np.float32) for shape in [(3, 5, 7), (31, 7), 31]
)
LABELS = RANDOM.integers(0, 4, (3, 5))
OPTIONS = {"ignore_index": 2, "label_smoothing": 0.1, "z_loss": 0.01}


def expected(logits_of, arrays, reduction):
    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    logits, labels = logits_of(*leaves).transpose(1, 2), torch.from_numpy(LABELS)
    loss = torch.nn.functional.cross_entropy(
        logits, labels, ignore_index=2, label_smoothing=0.1, reduction="none"
    )
    loss = loss + 0.01 * logits.logsumexp(1) ** 2 * (labels != 2)
    loss = {"none": loss, "sum": loss.sum(), "mean": loss.sum() / (labels != 2).sum()}[reduction]
    return [loss.detach(), *torch.autograd.grad(loss.sum(), leaves)]


def assert_all_close(found, wanted, device):
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.device == device
        assert relative_error(ours, theirs) < 1e-5


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_runs_where_the_logits_are(devices, reduction):
    array = HIDDEN @ WEIGHT.T
    logits, wanted = bs.transfer(array, devices(2)[1]), expected(lambda x: x, [array], reduction)
    for labels in (
        LABELS.tolist(),
        bs.transfer(LABELS, "cuda:0"),
        torch.from_numpy(LABELS).to(torch.uint8),
    ):
        found = bs.cross_entropy(logits, labels, reduction=reduction, return_grad=True, **OPTIONS)
        assert_all_close(found, wanted, logits.device)
    assert_all_close(
        [bs.cross_entropy(logits, LABELS, reduction=reduction, **OPTIONS)],
        wanted[:1],
        logits.device,
    )
    assert logits.tolist() == array.tolist()


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("arrays", [(HIDDEN, WEIGHT), (HIDDEN, WEIGHT, BIAS)], ids=["", "bias"])
def test_linear_cross_entropy(devices, arrays, reduction):
    weight, wanted = (
        bs.transfer(WEIGHT, devices(2)[1]),
        expected(torch.nn.functional.linear, arrays, reduction),
    )
    options = {"bias": BIAS if len(arrays) == 3 else None, "reduction": reduction, **OPTIONS}
    found = bs.linear_cross_entropy(HIDDEN, weight, LABELS, return_grad=True, **options)
    assert_all_close(found, wanted, weight.device)
    assert_all_close(
        [bs.linear_cross_entropy(HIDDEN, weight, LABELS, **options)], wanted[:1], weight.device
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_sliced_logits_of_any_float_type_that_need_a_gradient(dtype):
    logits = torch.from_numpy(HIDDEN @ WEIGHT.T).to(dtype).requires_grad_()[:, :-1]
    labels = torch.from_numpy(LABELS)[:, 1:]
    wanted = torch.nn.functional.cross_entropy(logits.double().transpose(1, 2), labels).item()
    assert relative_error(bs.cross_entropy(logits, labels), wanted) < 1e-6


@pytest.mark.parametrize("rows", [0, 2])
def test_no_counted_label_gives_zeros_and_a_warning(devices, rows):
    logits = bs.transfer(np.ones((rows, 3), np.float32), devices(1)[0])
    with pytest.warns(bs.Warning, match="no label"):
        loss, gradient = bs.cross_entropy(logits, [-100] * rows, return_grad=True)
    assert (float(loss), gradient.tolist()) == (0, [[0, 0, 0]] * rows)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: bs.cross_entropy(HIDDEN, LABELS + 5),
            ValueError,
            r"labels\[0, .\] is .*7 classes",
        ),
        (lambda: bs.cross_entropy(HIDDEN, LABELS.T), ValueError, r"shape \(5, 3\).*\(3, 5\)"),
        (lambda: bs.cross_entropy(LABELS, [0, 0, 0]), TypeError, "logits must hold floats"),
        (lambda: bs.cross_entropy(1.0, 0), ValueError, "needs a last axis"),
        (
            lambda: bs.linear_cross_entropy(HIDDEN, WEIGHT.T, LABELS),
            ValueError,
            "weight has the shape",
        ),
        (
            lambda: bs.linear_cross_entropy(HIDDEN, WEIGHT, LABELS, bias=BIAS[1:]),
            ValueError,
            "bias has",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
