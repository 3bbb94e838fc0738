"""Ctrl-C interrupts each kind of long-running work, and leaves the rest of it undone."""

import contextlib
import gc
import signal
import sys
import threading
import time

import numpy as np
import pytest

import blockspread as bs
import simulated_cuda
from blockspread import _core
from blockspread._devices import opening
from blockspread._io.open_file import OpenFile
from blockspread._util import signals
from support import injection, models, processes
from support.scenarios import BATCH, CALLS, CONFIG, Scenario


def press_ctrl_c_when(condition):
    def watch():
        while not condition():
            time.sleep(0.001)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()


def wrapped(*arrays):
    return tuple(None if each is None else _core.wrap(each, each.dtype.name) for each in arrays)


def run_op(op, outputs, inputs, settings, *sequences):
    device = opening.shared_device(None, for_ops=True)
    device.run(op, wrapped(*outputs), wrapped(*inputs), settings, *sequences)


def share_written_before_ctrl_c(watched, *op):
    """Returns the fraction of `watched`, an output column that starts as NaN, that was written."""
    press_ctrl_c_when(lambda: not np.isnan(watched[0]))
    with pytest.raises(KeyboardInterrupt):
        run_op(*op)
    return np.mean(~np.isnan(watched))


def test_one_huge_gemm():
    """The operands are pages that were never touched, so they take no memory."""
    rows, depth, columns = 4096, 2**16, 4096
    y = np.full((rows, columns), np.nan, np.float32)
    x = np.zeros((rows, depth), np.float32)
    op = "linear", [y], [x, x], {"scale": 1.0}
    assert share_written_before_ctrl_c(y[:, 0], *op) <= 0.5


@pytest.mark.unsanitized
@pytest.mark.parametrize("sizes", [(2100, 1400, 1500), (1400, 2100, 1500), (1400, 1500, 2100)])
def test_a_gemm_that_is_done_in_pieces_is_complete(sizes):
    (rows, columns, depth), random = sizes, np.random.default_rng(0)
    y = np.full((rows, columns), np.nan, np.float32)
    x, weight = (random.random((n, depth), np.float32) - 0.5 for n in (rows, columns))
    device = _core.Device("cpu", _core.DeviceKind.CPU, -1, (0,))  # one thread has all of it
    opening.shared_device(None, for_ops=True)  # loads the BLAS
    device.run("linear", wrapped(y), wrapped(x, weight), {"scale": 1.0})
    probe = random.standard_normal(columns, np.float32)
    assert models.relative_error(y @ probe, x @ (probe @ weight)) < 1e-4


@pytest.mark.parametrize("op", ["attention", "attention_backward"])
def test_one_head_of_one_huge_sequence(op):
    length = 2**17
    zeros, column = np.zeros((length, 8), np.float32), np.zeros((length, 1), np.float32)
    first = np.full_like(zeros, np.nan)
    owners = np.zeros((length, 1), np.int32)
    columns = np.int32([[0], [length]]), owners[:1], owners, owners + 1
    sequences = (length, 0, *wrapped(*columns))
    outputs, inputs = [first, column], [zeros] * 3
    if op == "attention_backward":
        outputs = [first, zeros.copy(), zeros.copy()]
        inputs += [None, None, zeros, column, zeros]
    run = op, outputs, inputs, {"scale": 1.0, "heads": 1}, sequences, sequences
    assert share_written_before_ctrl_c(first[:, 0], *run) < 0.9


def allocations(work, ctrl_c_at=-1):
    ending = contextlib.nullcontext() if ctrl_c_at < 0 else pytest.raises(KeyboardInterrupt)
    with injection.hooked(), injection.ctrl_c_at_an_allocation(ctrl_c_at) as tally, ending:
        work()
    return tally.injection_points


def test_scheduling_and_filling_memory():
    """Each is a single call into the core, so only a check inside the core can interrupt it."""
    model = bs.init({**CONFIG, "num_layers": 8}).spread_on_devices(["cpu"] * 2, device_map="even")
    placed = model._state.placed
    works = {
        "scheduling": lambda: model.explain(**BATCH),
        "a parameter buffer": lambda: (
            placed.core.add_param_buffer(5, False),
            placed.core.free_param_buffer(5),
        ),
    }
    for name, work in works.items():
        work()
        assert allocations(work, ctrl_c_at=1) < allocations(work), name


def test_the_prompts_of_groups_that_each_have_a_thread():
    config = {"model_type": "llama", "hidden_size": 8, "intermediate_size": 8, "vocab_size": 11}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 1, "max_position_embeddings": 2**17}
    two_stages = {"model.layers.0": 0, "model.layers.1": 1, "lm_head": 1}
    model = bs.init(config).spread_on_devices(["cpu", "cpu"], device_map=two_stages)

    def generating(length):
        return lambda: model.generate(np.ones((2, length), int), max_new_tokens=1)

    generating(3)()
    whole = allocations(generating(3))
    assert allocations(generating(2**16), ctrl_c_at=whole // 4) < whole
    assert allocations(generating(3)) == whole


@pytest.mark.simulated
def test_a_gpu_is_given_only_a_little_of_a_long_step_at_a_time(simulator):
    config = {"model_type": "llama", "hidden_size": 8, "intermediate_size": 8, "vocab_size": 11}
    config |= {"num_hidden_layers": 6, "num_attention_heads": 1, "max_position_embeddings": 2**19}
    model = bs.init(config).spread_on_devices([0])

    def marks(length):
        before = simulator.call_count("cuEventCreate")
        held = simulator.live_streams_and_events()
        model(np.ones((1, length), int), return_logits=False)
        assert simulator.live_streams_and_events() == held
        return simulator.call_count("cuEventCreate") - before

    model([[1]])
    simulator.skip_arithmetic(True)
    assert marks(2**19) == marks(8) + 2


@pytest.mark.parametrize("call", ["spread", "load_checkpoint"])
def test_reading_weights(folder, monkeypatch, call):
    scenario, reads, read = Scenario(folder, "cpus", CALLS[call]), [], OpenFile.read

    def counted(*arguments):
        reads.append(arguments)
        if len(reads) == 8:
            signal.raise_signal(signal.SIGINT)
        return read(*arguments)

    monkeypatch.setattr(OpenFile, "read", counted)
    with pytest.raises(KeyboardInterrupt):
        getattr(scenario, call)()
    assert len(reads) == 8
    getattr(scenario, call)()
    assert np.isfinite(scenario.forward()).all()


def test_waiting_for_a_model_that_another_thread_is_using(folder):
    model = Scenario(folder, "cpu", CALLS["forward"]).model
    has_it, may_go_on = threading.Event(), threading.Event()

    class Streamer:
        def put(self, ids):
            has_it.set()
            may_go_on.wait(60)

        def end(self):
            pass

    options = {"max_new_tokens": 1, "streamer": Streamer()}
    other = threading.Thread(target=lambda: model.generate([[1]], **options))
    other.start()
    has_it.wait()
    press_ctrl_c_when(lambda: time.sleep(0.2) or True)
    with pytest.raises(KeyboardInterrupt):
        model(**BATCH)
    assert other.is_alive()
    may_go_on.set()
    other.join()
    assert np.isfinite(float(model(**BATCH).loss))


@pytest.mark.simulated
@pytest.mark.unsanitized
def test_an_interrupted_compilation_finishes_for_the_next_call(tmp_path):
    """The simulated compiler waits for a lock, which the script holds until it is interrupted."""
    models.tiny([0])([[1]], labels=[[2]])  # makes that lock
    output = processes.script(
        f"""
        import fcntl, os, pathlib, signal, threading, time, blockspread as bs
        signal.signal(signal.SIGINT, signal.default_int_handler)
        modules = pathlib.Path({str(simulated_cuda.FOLDER / "modules")!r})
        locks = [path.open() for path in modules.glob("*.lock")]
        cache = pathlib.Path(os.environ["BLOCKSPREAD_CACHE"])
        model = bs.init({CONFIG}).spread_on_devices([0, 1], device_map="even")
        for lock in locks:
            fcntl.flock(lock, fcntl.LOCK_EX)

        def press():
            while not list(cache.glob("simulated-nvrtc-*")):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=press).start()
        try:
            model([[1]], labels=[[2]])
        except KeyboardInterrupt:
            print(len(list(cache.glob("*.cubin"))))
        model.close()
        del locks, lock
        """,
        BLOCKSPREAD_CACHE=str(tmp_path),
        TMPDIR=str(tmp_path),
    )
    assert output == "0"
    assert list(tmp_path.glob("*.cubin"))


def test_no_moment_of_ctrl_c_leaves_the_model_locked(folder):
    """A notebook keeps the traceback, and so any generator that was left suspended."""
    model = Scenario(folder, "cpu", CALLS["forward"]).model
    with injection.ctrl_c_in_python(-1) as tally:
        model.peak_bytes()
    assert tally.injection_points > 5
    for after in range(tally.injection_points):
        with pytest.raises(KeyboardInterrupt) as kept, injection.ctrl_c_in_python(after):
            model.peak_bytes()
        assert not model._state._lock._is_owned(), kept.traceback[-2]


@pytest.mark.parametrize("error", [None, KeyError((1, 2)), StopIteration(), ValueError()])
@pytest.mark.parametrize("handling", ["pass on", "swallow", "replace"])
def test_a_scope_ends_as_contextlib_would_end_it(error, handling):
    def generator(events):
        try:
            yield "value"
        except Exception as caught:
            if handling == "replace":
                raise RuntimeError("another") from caught.__cause__
            if handling == "pass on":
                raise
        finally:
            events.append("ended")

    def outcome(decorator):
        events = []
        try:
            with decorator(generator)(events) as value:
                events.append(value)
                if error:
                    raise error.with_traceback(None)
        except Exception as caught:
            events += [repr(caught), caught is error and caught.__traceback__.tb_next]
        return events

    assert outcome(signals.scope) == outcome(contextlib.contextmanager)


def test_a_shielded_scope_is_never_left_half_way():
    events = []

    @signals.shielded_scope
    def changing():
        with contextlib.ExitStack() as undo:
            events.append("changed")
            signal.raise_signal(signal.SIGINT) if presses_early else None
            undo.callback(events.append, "restored")
            yield

    def run(after):
        events.clear()
        with injection.ctrl_c_in_python(after) as tally, changing():
            events.append("block")
        return tally.injection_points

    presses_early, handler = False, signal.getsignal(signal.SIGINT)
    for after in range(run(-1)):
        with pytest.raises(KeyboardInterrupt) as kept:
            run(after)
        assert events in ([], ["changed", "restored"], ["changed", "block", "restored"]), kept
        assert signal.getsignal(signal.SIGINT) is handler
    presses_early = True
    with pytest.raises(KeyboardInterrupt):
        run(-1)
    assert events == ["changed", "restored"]


def test_ctrl_c_acts_at_once_inside_a_shielded_block():
    reached = []

    def block():
        with signals.shielded(contextlib.nullcontext()):
            signal.raise_signal(signal.SIGINT)
            reached.append("the end")

    with pytest.raises(KeyboardInterrupt):
        block()
    assert not reached


def test_polling_for_signals_in_a_process_that_has_had_a_subinterpreter():
    """Python can then no longer tell whether a thread holds the GIL."""
    name = "_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters"
    output = processes.script(f"""
        import time, types, {name} as interpreters, blockspread as bs
        interpreters.destroy(interpreters.create())
        slow = types.SimpleNamespace(put=lambda ids: time.sleep(0.06), end=lambda: None)
        model = bs.init({CONFIG}).spread_on_devices(["cpu"])
        print(model.generate([[1]], max_new_tokens=4, eos_token_id=[], streamer=slow).shape)
        """)
    assert output == "(1, 5)"


def test_the_garbage_collector_comes_back_on():
    def hold(after):
        with injection.ctrl_c_in_python(after) as tally, bs._util.garbage.uncollected():
            pass
        return tally.injection_points

    injection_points = hold(-1)
    assert injection_points > 0
    for after in range(injection_points):
        with pytest.raises(KeyboardInterrupt):
            hold(after)
        assert gc.isenabled()
        hold(-1)
        assert gc.isenabled()
