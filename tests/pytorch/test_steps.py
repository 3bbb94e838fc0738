"""A module's pipelined step weights its losses rightly, follows its schedule and fails cleanly."""

import itertools
import os
import random
import signal
import threading
import time
import traceback

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn import functional

import blockspread as bs
from blockspread._devices import opening
from blockspread.torch import _transfer
from support import architectures, homemade, models
from support.architectures import gradients, pipelined_step, plain_step
from support.models import assert_step_matches

X = torch.linspace(-2, 2, 35).view(7, 5).sin()
CLASSES = torch.tensor([0, 2, 1, 1, 1, 2, 0])
STEP = {"labels": CLASSES, "loss_fn": nn.CrossEntropyLoss()}


def spread(name, devices, **changes):
    module = architectures.module(name, **changes)
    return bs.spread_on_devices(module, devices, device_map="even"), architectures.module(
        name, **changes
    )


@pytest.mark.slow
@pytest.mark.sanitized
@pytest.mark.parametrize("schedule", ["naive", "gpipe", "1f1b", "zero-bubble"])
def test_lengths_and_rows_that_change(schedule):
    module, plain = spread("t5", ["cpu"] * 3)
    for lengths, count in [((17,) * 7, 3), ((129,), 4), ((5, 2), None)]:
        inputs = architectures.batch("t5", lengths=lengths)
        found = pipelined_step(module, inputs, micro_batches=count, schedule=schedule)
        assert_step_matches(found, plain_step(plain, inputs))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "llama"])
@pytest.mark.parametrize("ignored", [None, 0, 2])
def test_unequal_counts_and_a_micro_batch_with_no_label(name, ignored):
    (module, plain), inputs = (
        spread(name, ["cpu"] * 2),
        architectures.batch(name, lengths=(3, 2, 50, 200)),
    )
    if ignored is not None:
        inputs["labels"][ignored] = -100
    expected = plain_step(plain, inputs)
    for count in (1, 2, 4):
        assert_step_matches(pipelined_step(module, inputs, micro_batches=count), expected)
    scored = inputs["labels"][:, int(name == "llama") :] != -100
    assert bs.forward_backward(module, **inputs).num_tokens == scored.sum()
    module.zero_grad()
    with pytest.warns(bs.Warning, match="no label in this batch is counted"):
        assert pipelined_step(module, {**inputs, "labels": inputs["labels"] * 0 - 100}) == (0, {})


def by_name(output, labels, scale):
    return (scale * functional.cross_entropy(output, labels, reduction="none")).mean()


SCALE = torch.arange(7.0)


@pytest.mark.parametrize(
    ("options", "whole"),
    [
        ({"loss_fn": lambda output: output.square().mean()}, lambda y: y.square().mean()),
        (
            {"labels": X[:, :3], "loss_fn": functional.mse_loss},
            lambda y: functional.mse_loss(y, X[:, :3]),
        ),
        (
            {
                "labels": CLASSES,
                "loss_fn": (f := nn.CrossEntropyLoss(torch.tensor([1.0, 5, 2]), ignore_index=2)),
            },
            lambda y: f(y, CLASSES),
        ),
        (
            {"labels": CLASSES, "scale": SCALE, "loss_fn": by_name},
            lambda y: by_name(y, CLASSES, SCALE),
        ),
        (
            {
                "w": SCALE,
                "loss_fn": lambda y, batch: y[:, 0] @ batch["w"] / batch["w"].sum(),
                "loss_weight": SCALE.numpy(),
            },
            lambda y: y[:, 0] @ SCALE / SCALE.sum(),
        ),
        (
            {
                "w": SCALE,
                "loss_fn": lambda y, w: y[:, 0] @ w / w.sum(),
                "loss_weight": lambda batch: batch["w"].sum(),
            },
            lambda y: y[:, 0] @ SCALE / SCALE.sum(),
        ),
    ],
)
def test_loss_functions(apart, options, whole):
    plain, module = homemade.sequential(), bs.spread_on_devices(homemade.sequential(), apart(2))
    (expected := whole(plain(X))).backward()
    loss = bs.forward_backward(module, X, **options, micro_batches=3).loss
    assert_step_matches((loss.item(), gradients(module)), (expected.item(), gradients(plain)))


class Scored(nn.Module):
    def __init__(self, loss_fn):
        super().__init__()
        self.body, self.loss_fn = homemade.sequential(2), loss_fn

    def forward(self, x, targets):
        return (logits := self.body(x)), self.loss_fn(logits, targets)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_labels_under_any_name_and_a_loss_anywhere_in_a_tuple(reduction):
    module = Scored(nn.CrossEntropyLoss(ignore_index=-1, reduction=reduction))
    (loss := module(X, CLASSES - 1)[1]).backward()
    expected = loss.item(), gradients(module)
    for args, kwargs in [((X, CLASSES - 1), {}), ((X,), {"targets": CLASSES - 1})]:
        loss = bs.forward_backward(module, *args, **kwargs, micro_batches=4).loss
        assert_step_matches((loss.item(), gradients(module)), expected)


def test_a_prediction_is_no_loss():
    with pytest.raises(ValueError, match="expected one number as the loss"):
        bs.forward_backward(nn.Linear(5, 1), X, micro_batches=7)


def test_a_layer_that_runs_early_is_not_taken_for_the_head():
    module, times = nn.Sequential(*homemade.sequential(2)[1:], nn.Linear(3, 8)), []
    bs.spread_on_devices(module, ["cpu"] * 2, blocks=["0", "1"], device_map={0: [0], 1: [1]})
    module[0].register_forward_pre_hook(lambda _, inputs: module[3](*inputs))
    module[0].norm.register_forward_hook(lambda *_: times.append(time.perf_counter()))
    with bs.trace() as timeline:
        bs.forward_backward(module, X[:, :3], **STEP, micro_batches=1)
    assert times[0] < min(event.end for event in timeline.events)


def test_gradients_add_up_are_scaled_and_reach_the_inputs():
    plain, module = homemade.sequential(), bs.spread_on_devices(homemade.sequential(), ["cpu"] * 2)
    ours, theirs = X.clone().requires_grad_(), X.clone().requires_grad_()
    (16 * functional.cross_entropy(plain(theirs.exp()), CLASSES)).backward()
    for _ in range(2):
        loss = bs.forward_backward(
            module, ours.exp(), **STEP, grad_scaler=torch.amp.GradScaler("cpu", 8)
        ).loss
    torch.testing.assert_close(ours.grad, theirs.grad)
    expected = functional.cross_entropy(plain(X.exp()), CLASSES).item()
    assert_step_matches((loss.item(), gradients(module)), (expected, gradients(plain)))


@pytest.mark.sanitized
def test_each_stage_runs_on_its_own_cores_in_the_order_of_the_schedule():
    module, seen = bs.spread_on_devices(homemade.sequential(2), ["cpu"] * 2), []
    bs.forward_backward(module, X, **STEP, micro_batches=4)  # with the self-test's passes
    for stage in (0, 1):

        def note(kind, stage=stage):
            return lambda *_: seen.append(
                (stage, kind, time.perf_counter(), os.sched_getaffinity(0), torch.get_num_threads())
            )

        module[stage + 1].norm.register_forward_hook(note("forward"))
        module[stage + 1].norm.weight.register_hook(note("backward"))
    before = os.sched_getaffinity(0), torch.get_num_threads()
    with bs.trace() as timeline:
        bs.forward_backward(module, X, **STEP, micro_batches=4, schedule="1f1b")
    assert (os.sched_getaffinity(0), torch.get_num_threads()) == before
    groups = list(opening.core_groups(opening.name_all(["cpu"] * 2)).values())
    for stage, order in enumerate(["ffbfbfbb", "fbfbfbfb"]):
        events = [event for event in timeline.events if event.device == f"cpu:{stage}"]
        assert "".join(event.kind[0] for event in events) == order
        for event, (_, kind, when, cores, threads) in zip(
            events, (s for s in seen if s[0] == stage), strict=True
        ):
            assert (kind, event.start < when < event.end) == (event.kind, True)
            assert (cores, threads) == (set(groups[stage].cores), len(groups[stage].cores))


def test_the_stages_really_overlap():
    """The first stage's second micro-batch and the second's first wait for each other."""
    module, barrier = (
        bs.spread_on_devices(homemade.sequential(2), ["cpu"] * 2),
        threading.Barrier(2),
    )
    calls = [itertools.count(), itertools.count(1)]
    met = []
    bs.forward_backward(module, X, **STEP, micro_batches=3)  # with the self-test's passes
    for block, count in zip(module[1:3], calls, strict=True):
        block.norm.register_forward_hook(
            lambda *_, count=count: met.append(barrier.wait(20)) if next(count) == 1 else None
        )
    bs.forward_backward(module, X, **STEP, micro_batches=3)
    assert sorted(met) == [0, 1]


@pytest.mark.slow
def test_random_delays_change_no_bit():
    module = homemade.Careless()
    module.blocks[1].layers[2].p = module.blocks[3].layers[2].p = 0.1
    bs.spread_on_devices(module, ["cpu"] * 3, device_map="even")
    delays = random.Random(0)
    for layer in (*module.blocks, module.embedding):
        layer.register_forward_hook(lambda *_: time.sleep(delays.random() * 3e-4))
    next(module.blocks[2].parameters()).register_hook(lambda _: time.sleep(delays.random() * 3e-4))

    def step():
        torch.manual_seed(0)
        return pipelined_step(module, homemade.batch(), micro_batches=3)[1]

    first = step()
    assert all(models.same_bits(step(), first) for _ in range(200))


def test_each_micro_batch_has_its_own_masks_and_checkpoints_inside_blocks_keep_them():
    class Inner(homemade.Block):
        def forward(self, x):
            def noisy(x):
                return self.layers(x) * torch.rand(len(x), 1) + torch.randn_like(x)

            return x + (
                torch.utils.checkpoint.checkpoint(noisy, x, use_reentrant=False)
                if saving
                else noisy(x)
            )

    module, steps = (
        bs.spread_on_devices(nn.Sequential(*(Inner(0.3) for _ in range(4))), ["cpu"] * 4),
        [],
    )
    for weight in module.parameters():  # so that autograd adds the gradients up in both runs
        weight.register_hook(lambda gradient: gradient)
    for saving in (False, True):  # noqa: B007
        torch.manual_seed(0)
        outputs = []
        bs.forward_backward(
            module,
            torch.ones(6, 8),
            loss_fn=lambda y, outputs=outputs: outputs.append(y) or y.mean(),
            loss_weight=[1] * 6,
        )
        assert len({float(y.detach().sum()) for y in outputs}) == 6
        steps.append(gradients(module))
    assert models.same_bits(*steps)


def test_blocks_that_are_skipped_or_repeated(apart):
    class Wandering(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = homemade.sequential()

        def forward(self, x):
            for index in (0, 1, 3, 1, 3, 5):
                x = self.body[index](x)
            return x

    plain, module = Wandering(), bs.spread_on_devices(Wandering(), apart(4), device_map="even")
    (expected := functional.cross_entropy(plain(X), CLASSES)).backward()
    loss = bs.forward_backward(module, X, **STEP).loss
    assert_step_matches((loss.item(), gradients(module)), (expected.item(), gradients(plain)))


def test_a_frozen_first_stage(apart):
    (module, plain), inputs = spread("gpt2", apart(2)), architectures.batch("gpt2")
    for each in (module, plain):
        each.requires_grad_(False).transformer.h[3].requires_grad_()
    assert_step_matches(pipelined_step(module, inputs), plain_step(plain, inputs))


def fail_here(*_):
    raise ZeroDivisionError("from the model")


def press_ctrl_c(*_):
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    time.sleep(0.3)


@pytest.mark.slow
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("fault", "kind"), [(fail_here, ZeroDivisionError), (press_ctrl_c, KeyboardInterrupt)]
)
def test_a_failure_comes_out_and_the_next_step_works(apart, fault, kind, backward):
    (module, plain), inputs = spread("t5", apart(3)), architectures.batch("t5")
    layer, calls = module.decoder.block[0].layer[0].layer_norm, itertools.count()

    pipelined_step(module, inputs, micro_batches=5)  # with the self-test's passes

    def hook(*_):
        return fault() if next(calls) == 1 else None

    handle = layer.weight.register_hook(hook) if backward else layer.register_forward_hook(hook)
    before = (
        threading.enumerate(),
        torch.get_rng_state,
        torch.overrides._get_current_function_mode_stack(),
    )
    with pytest.raises(kind) as caught:
        bs.forward_backward(module, **inputs, micro_batches=5)
    assert next(calls) < 5
    assert kind is KeyboardInterrupt or traceback.extract_tb(caught.tb)[-1].name == "fail_here"
    assert (
        threading.enumerate(),
        torch.get_rng_state,
        torch.overrides._get_current_function_mode_stack(),
    ) == before
    handle.remove()
    assert all(weight.grad is None for weight in module.parameters())
    assert_step_matches(pipelined_step(module, inputs), plain_step(plain, inputs))


def test_a_failure_keeps_earlier_gradients_or_says_that_they_are_gone():
    module, inputs = spread("t5", ["cpu"] * 2)[0], architectures.batch("t5")
    earlier = pipelined_step(module, inputs)
    bs.forward_backward(module, **inputs)
    with module.lm_head.register_forward_hook(fail_here), pytest.raises(ZeroDivisionError):
        bs.forward_backward(module, **inputs)
    assert models.same_bits(gradients(module), earlier[1])
    bs.forward_backward(module, **inputs)
    module.encoder.final_layer_norm.weight.register_hook(fail_here)
    with pytest.warns(bs.Warning, match="from before it were"), pytest.raises(ZeroDivisionError):
        bs.forward_backward(module, **inputs)
    assert all(weight.grad is None for weight in module.parameters())


def test_ctrl_c_stops_a_backward_pass_at_the_next_block():
    module, reached = spread("gpt2", ["cpu"])[0], []
    first, *_, last = module.transformer.h
    last.ln_1.weight.register_hook(press_ctrl_c)
    first.ln_1.weight.register_hook(reached.append)
    with pytest.raises(KeyboardInterrupt):
        bs.forward_backward(module, **architectures.batch("gpt2"))
    assert not reached


def test_mistakes_are_named():
    module = homemade.sequential()  # a module that is not placed gets the default devices
    for options, kind, message in [
        ({}, ValueError, r"expected one number as the loss, but found the shape \(\d, 3\)"),
        (
            {"loss_fn": functional.cross_entropy},
            TypeError,
            "loss_fn takes 'target', but the batch has only",
        ),
        ({**STEP, "loss_weight": 3}, ValueError, "an entry for each of the 7 rows"),
        ({**STEP, "micro_batches": 0}, ValueError, "micro_batches must be at least 1"),
        ({**STEP, "schedule": "fast"}, ValueError, "schedule must be one of"),
    ]:
        with pytest.raises(kind, match=message):
            bs.forward_backward(module, X, **options)
    with torch.no_grad(), pytest.raises(ValueError, match="under no_grad"):
        bs.forward_backward(module, X, **STEP)
    with pytest.raises(ValueError, match="every weight that it depends on is frozen"):
        bs.forward_backward(module.requires_grad_(False), X, **STEP)


@pytest.mark.sanitized
def test_any_layout_and_type_of_tensor_moves(apart):
    device = _transfer.torch_device(opening.name_all(apart(1))[0])
    whole = torch.arange(120.0).view(2, 3, 4, 5)
    for tensor in (
        whole.bfloat16().permute(3, 1, 0, 2),
        whole[1:, :, ::2],
        whole[0, 0, :1].expand(3, 5),
        whole[1, 2, 3, 4],
        whole[:0],
        whole > 7,
        (whole * 1j).conj(),
    ):
        there = _transfer.copy(tensor, device, "auto")
        assert there.device == device
        assert _transfer.copy(there, torch.device("cpu"), "auto").equal(tensor)
