"""The first error wins, the workers drain, and the model stays usable."""

import threading

import pytest

import blockspread as bs
from support import models, processes


@pytest.mark.simulated
@pytest.mark.parametrize(
    "call", ["cuLaunchKernel", "cuMemcpyPeerAsync", "cuEventRecord", "cuStreamWaitEvent"]
)
@pytest.mark.parametrize("after", [0, 7])
def test_a_failed_call_is_raised_and_half_a_batch_never_reaches_the_weights(simulator, call, after):
    model, inputs = models.tiny([0, 1, 2]), models.batch()
    loss, gradients = models.step(model, inputs, micro_batches=4)
    weights = model.state_dict()
    simulator.fail_call(call, after)
    with pytest.raises(bs.DeviceError, match=call):
        model.forward_backward(**inputs, micro_batches=4)
    for use in (bs.AdamW(model).step, model.grads):
        with pytest.raises(ValueError, match=r"only part of a batch.*zero_grad\(\)"):
            use()
    assert models.same_bits(model.state_dict(), weights)
    again = models.step(model, inputs, micro_batches=4)
    assert again[0] == loss
    assert models.same_bits(again[1], gradients)


@pytest.mark.simulated
def test_a_move_that_fails_at_any_allocation_leaves_the_model_where_it_was(simulator):
    model, inputs = models.tiny([0, 1]), models.batch()
    gradients = models.step(model, inputs)[1]
    model.spread_on_devices([0, 1])  # gives up the arenas, as any attempt to move does
    held = [simulator.allocated_bytes(card) for card in range(4)]
    for after in range(0, 1000, 7):
        simulator.fail_call("cuMemAlloc", after)
        try:
            model.spread_on_devices([2, 1, 3])
            break
        except bs.OutOfMemoryError:
            assert list(model.plan.modules) == ["cuda:0", "cuda:1"]
            assert [simulator.allocated_bytes(card) for card in range(4)] == held
    simulator.reset()
    assert after > 20
    assert list(model.plan.modules) == ["cuda:2", "cuda:1", "cuda:3"]
    assert models.same_bits(model.grads(), gradients)


def test_ctrl_c_stops_a_step_and_the_next_one_works(monkeypatch):
    model, inputs = models.tiny(["cpu", "cpu"]), models.batch([5] * 40, [5] * 40)
    expected = models.step(model, inputs, micro_batches=40)
    monkeypatch.setenv("BLOCKSPREAD_TRANSFER_JITTER", "200000")  # a step of several seconds
    model.zero_grad()
    models.press_ctrl_c_once_running(model)
    with pytest.raises(KeyboardInterrupt):
        model.forward_backward(**inputs, micro_batches=40)
    with pytest.raises(ValueError, match="only part of a batch"):
        model.grads()
    monkeypatch.delenv("BLOCKSPREAD_TRANSFER_JITTER")
    assert models.same_bits(models.step(model, inputs, micro_batches=40)[1], expected[1])


def test_threads_take_turns_on_one_model(devices):
    model, inputs = models.tiny(devices(2)), models.batch()
    expected, losses = float(model(**inputs).loss), []
    threads = [
        threading.Thread(
            target=lambda: losses.extend(float(model(**inputs).loss) for _ in range(5))
        )
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert losses == [expected] * 20


@pytest.mark.unsanitized  # ASan's own allocator can be locked at the fork, and then hangs the child
def test_a_forked_child_gets_an_error_and_can_load_its_own_model():
    output = processes.script(f"""
        import os, blockspread as bs
        make = lambda: bs.init({models.config()}).spread_on_devices(["cpu", "cpu"])
        model = make()
        loss = float(model([[1]], labels=[[2]]).loss)
        bs.transfer([1], "cpu")
        if os.fork() == 0:
            try:
                model([[1]], labels=[[2]])
            except bs.DeviceError as error:
                print("forked" in str(error))
            del model
            print(float(make()([[1]], labels=[[2]]).loss.to("cpu")) == loss, flush=True)
            os._exit(0)
        print(os.wait()[1], float(model([[1]], labels=[[2]]).loss) == loss)
    """)
    assert output.split() == ["True", "True", "0", "True"]
