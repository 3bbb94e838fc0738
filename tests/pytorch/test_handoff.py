"""A stage boundary starts its copies, pauses, and only then waits for them, in both directions."""

import contextlib

import pytest
import torch

from blockspread._devices import opening
from blockspread.torch import _transfer
from blockspread.torch._routing import Router


@pytest.fixture
def events(monkeypatch):
    """Makes each copy hold zeros until it is waited for, and lists what happens."""
    happened, start_copy = [], _transfer.start_copy

    def start_late(*arguments):
        result, wait = start_copy(*arguments)
        if wait:
            wait()
        values = result.clone()
        happened.append("start")

        def arrive():
            happened.append("wait")
            result.data.copy_(values)

        return result.zero_(), arrive

    monkeypatch.setattr(_transfer, "start_copy", start_late)
    return happened


@pytest.fixture
def ends(apart):
    return [_transfer.torch_device(name) for name in opening.name_all(apart(2))]


def hand_off(arguments, ends, events):
    def pause():
        events.append("pause")
        return lambda: events.append("pause")

    router = Router("auto", ends[0])
    router.hand_off(arguments, ends[1], pause)
    return lambda tensor: router.move(tensor, ends[1])


def test_all_copies_start_before_the_pause_and_none_is_used_before_its_wait(ends, events):
    weight = torch.arange(3.0).to(ends[0]).requires_grad_()
    hidden, bias, mask = weight * 2, weight + 1, weight > 0
    moved = hand_off(((hidden, hidden), {"bias": bias, "mask": mask, "flag": True}), ends, events)
    there = (moved(hidden) * moved(bias) * moved(mask)).sum()
    assert events == ["start"] * 3 + ["pause"] + ["wait"] * 3

    events.clear()
    # The second term's gradient is waiting, and autograd adds the copied one to it.
    torch.autograd.backward([there, hidden.square().sum()])
    assert events == ["start", "start", "pause", "wait", "pause", "wait"]
    assert weight.grad.tolist() == [0, 6 + 8, 10 + 16]


def test_an_argument_that_the_loss_ignores_gets_no_gradient(ends, events):
    used, unused = (torch.ones(2).to(ends[0]).requires_grad_() for _ in range(2))
    hand_off([used, unused], ends, events)(used).sum().backward()
    assert (used.grad.tolist(), unused.grad) == ([1, 1], None)


def test_a_tensor_that_is_there_already_is_not_sent(ends, events):
    hand_off([torch.ones(2).to(ends[1])], ends, events)
    assert events == ["pause"]


def test_a_changed_tensor_is_sent_again(ends, events):
    tensor = torch.ones(2).to(ends[0])
    moved = hand_off([tensor], ends, events)
    assert moved(tensor.add_(1)).tolist() == [2, 2]


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.autograd.detect_anomaly])
def test_second_derivatives_cross_too(ends, events, mode):
    weight = torch.tensor([2.0]).to(ends[0]).requires_grad_()
    with mode():
        loss = hand_off([weight], ends, events)(weight).pow(3).sum()
        (gradient,) = torch.autograd.grad(loss, weight, create_graph=True)
        gradient.sum().backward()
    assert (gradient.item(), weight.grad.item()) == (12, 12)
