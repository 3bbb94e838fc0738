"""A forked child never hangs on what it inherits, and never harms its parent."""

import gc
import os
import pickle
import signal
import threading
import traceback

import pytest
import torch

import blockspread as bs
from blockspread._io import folders
from support import homemade, models, threads
from support.effort import THOROUGH

# ASan's own allocator can be locked at the fork, and then hangs the child.
pytestmark = [pytest.mark.unsanitized, pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")]


def in_child(function):
    """Returns the function's result from a forked child. An alarm ends a child that hangs."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            os.write(writing, pickle.dumps(function()))
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    return pickle.loads(answer)


def loss_of(model):
    return float(model([[1, 2]], labels=[[2]]).loss.to("cpu"))


def assert_refused(*calls):
    for call in calls:
        with pytest.raises(bs.DeviceError, match="forked"):
            call()


def test_a_child_gets_an_error_and_can_spread_its_own_model(devices):
    held, waiting = [models.tiny(devices(2))], bs.init(models.config())
    expected = loss_of(held[0]), loss_of(bs.init(models.config()).spread_on_devices(["cpu"] * 2))
    held[0].forward_backward(**models.batch())

    def child():
        model = held.pop()
        assert_refused(
            lambda: loss_of(model),
            lambda: model.generate([[1]]),
            lambda: model.spread_on_devices(["cpu"]),
            bs.AdamW(model).step,
        )
        model.close()
        return loss_of(waiting.spread_on_devices(["cpu"] * 2))

    assert (in_child(child), loss_of(held[0])) == expected[::-1]


def test_a_fork_while_another_thread_is_inside_the_model(devices):
    model = models.tiny(devices(2))
    expected = model.generate([[3, 4]], max_new_tokens=3).tolist()

    def child():
        assert_refused(lambda: loss_of(model), model.state_dict, model.zero_grad, model.freeze)
        model.close()
        return repr(model)

    with threads.in_mid_call(model) as call:
        assert "closed" in in_child(child)
    assert call.result().tolist() == expected


@pytest.mark.simulated
def test_a_child_collects_garbage_though_its_parent_was_using_nccl(gpus):
    with threads.in_mid_call(models.tiny(gpus(2), transport="nccl")):
        assert (gc.isenabled(), in_child(gc.isenabled)) == (False, True)


def test_forks_at_any_moment_of_another_threads_work(devices):
    model, done = models.tiny(devices(2)), threading.Event()
    expected = loss_of(models.tiny(["cpu"]))

    def work():
        optimizer = bs.AdamW(model)
        while not done.is_set():
            model.spread_on_devices(devices(2)).forward_backward(**models.batch([3], [3]))
            optimizer.step()

    def child():
        assert_refused(lambda: loss_of(model))
        model.close()
        return loss_of(models.tiny(["cpu"]))

    def fork():
        try:
            return {in_child(child) for _ in range(100 if THOROUGH else 3)}
        finally:
            done.set()

    assert threads.at_once(work, fork)[1] == {expected}


def test_a_child_that_was_forked_during_a_save_does_not_hold_up_the_next(tmp_path):
    reading, writing = os.pipe()
    with folders.replacing(tmp_path, lambda name: False):
        if (child := os.fork()) == 0:
            os.read(reading, 1)
            os._exit(0)
    try:
        in_child(lambda: bs.init(models.config()).save_pretrained(tmp_path))
    finally:
        os.write(writing, b".")
        os.waitpid(child, 0)
        os.close(reading)
        os.close(writing)


def test_data_loader_workers_feed_a_model_that_they_inherit(devices):
    model = models.tiny(devices(2))
    batches = [models.batch([3, 5], [4, 2], seed=seed) for seed in range(2)]
    expected = [float(model(**batch).loss) for batch in batches]

    def through_blockspread(batch):
        assert_refused(lambda: loss_of(model))
        return {key: torch.from_dlpack(bs.transfer(value, "cpu")) for key, value in batch.items()}

    loader = torch.utils.data.DataLoader(
        batches,
        batch_size=None,
        num_workers=1,
        collate_fn=through_blockspread,
        multiprocessing_context="fork",
        timeout=threads.PATIENCE,
    )
    with threads.in_mid_call(model):
        during = iter(loader)
    for epoch in (during, loader):
        assert [float(model(**batch).loss) for batch in epoch] == expected


def test_a_child_can_train_a_module_that_another_thread_was_training():
    module, gate = bs.spread_on_devices(homemade.sequential(), ["cpu"] * 2), threads.Gate()

    def step(wait=lambda: None):
        def loss_fn(output, labels):
            wait()
            return output.square().mean()

        # A second micro-batch could hold one of PyTorch's own locks at the fork.
        batch = {"labels": torch.ones(2), "loss_fn": loss_fn, "micro_batches": 1}
        return bs.forward_backward(module, torch.ones(2, 5), **batch).loss.item()

    def fork():
        gate.reached.wait(threads.PATIENCE)
        try:
            return in_child(step)
        finally:
            gate.opened.set()

    gate.put(None)  # it waits in the second call
    parent, child = threads.at_once(lambda: step(lambda: gate.put(None)), fork)
    assert child == parent
