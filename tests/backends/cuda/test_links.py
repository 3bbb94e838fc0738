"""Stream-ordered copies between simulated GPUs, with streams that stand for PyTorch's."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest

import blockspread as bs
import simulated_cuda
from backends.cuda.harness import Simulator
from blockspread import _core
from blockspread._devices import exchange
from blockspread._devices.opening import shared_device
from support import injection

pytestmark = pytest.mark.simulated

PIECE = 4 << 20
BLOCKING_CALLS = (
    *("cuStreamSynchronize", "cuEventSynchronize", "cuEventQuery"),
    *("cuMemAlloc", "cuMemFree", "cuMemHostAlloc", "cuMemFreeHost"),
)
routes = pytest.mark.parametrize("transport", ["auto", "host"])


class OtherLibrary(Simulator):
    """Calls the simulator that the core has loaded, and frees what it made when it is closed."""

    def __init__(self):
        simulated_cuda.Controls.__init__(self, Path(os.environ["BLOCKSPREAD_CUDA_LIBRARIES"]))
        self.streams, self.kept, self._pinned = [], [], []

    def on(self, gpu, function, *arguments):
        self.push_context(gpu)
        try:
            return function(*arguments)
        finally:
            self.pop_context()

    def host_array(self, gpu, size):
        address, array = self.on(gpu, self.pinned, size)
        self._pinned.append(address)
        return address, array

    def drain(self):
        for stream in self.streams:
            stream.synchronize()

    def close(self):
        self.drain()
        self.kept.clear()
        for stream in self.streams:
            if stream.handle:
                self.on(stream.gpu, self.cuStreamDestroy_v2, c_void_p(stream.handle))
        for address in self._pinned:
            self.on(0, self.cuMemFreeHost, address)


def address_of(tensor):
    """A Tensor object holds its data pointer right after the object's header."""
    return c_void_p(c_void_p.from_address(id(tensor) + object.__basicsize__).value)


class Stream:
    def __init__(self, cuda, gpu, is_default=False):
        self.cuda, self.gpu = cuda, gpu
        self.handle = 0 if is_default else cuda.on(gpu, cuda.stream).value
        cuda.streams.append(self)

    def _queue(self, function, *arguments):
        self.cuda.on(self.gpu, function, *arguments, c_void_p(self.handle))

    def empty(self, size):
        self.cuda.kept.append(shared_device(self.gpu).empty([size], "uint8"))
        return self.cuda.kept[-1]

    def write(self, tensor, values):
        address, array = self.cuda.host_array(self.gpu, values.size)
        array[:] = values
        size = c_size_t(values.size)
        self._queue(self.cuda.cuMemcpyHtoDAsync_v2, address_of(tensor), address, size)

    def clear(self, tensor):
        self._queue(self.cuda.cuMemsetD8Async, address_of(tensor), 0, c_size_t(*tensor.shape))

    def read(self, tensor):
        """Returns an array that is filled once the stream gets this far."""
        address, array = self.cuda.host_array(self.gpu, *tensor.shape)
        size = c_size_t(array.size)
        self._queue(self.cuda.cuMemcpyDtoHAsync_v2, address, address_of(tensor), size)
        return array

    def marker(self):
        """Queues some work, and returns a function that tells whether it has run."""
        tensor = self.empty(1)
        self.clear(tensor)
        array = self.read(tensor)
        return lambda: array[0] == 0

    def synchronize(self):
        self._queue(self.cuda.cuStreamSynchronize)


class Pair:
    """A link from GPU 0 to GPU 1, and the four streams around it."""

    def __init__(self, cuda, transport, has_default_streams=False):
        self.is_direct = exchange.is_route_direct(0, 1, transport)
        for gpu in (0, 1):
            shared_device(gpu)
        self.producer, self.consumer = (Stream(cuda, gpu, has_default_streams) for gpu in (0, 1))
        self.sending, self.receiving = Stream(cuda, 0), Stream(cuda, 1)
        self.link = self.open()
        cuda.kept.append(self.link)

    def open(self):
        return _core.Link(0, self.sending.handle, 1, self.receiving.handle, self.is_direct)

    def tensors(self, size, seed=0):
        """A target, a source that the producer has yet to write, and the source's values."""
        values = np.resize(np.random.default_rng(seed).integers(1, 255, 1009, np.uint8), size)
        target, source = self.receiving.empty(size), self.producer.empty(size)
        self.producer.write(source, values)
        return target, source, values

    def send(self, target, source, holds_producer=False):
        return self.link.send(target, source, self.producer.handle, holds_producer)

    def receive(self, arrival, target):
        self.link.wait(arrival, self.consumer.handle)
        return self.consumer.read(target)


@pytest.fixture
def cuda(simulator):
    library = OtherLibrary()
    yield library
    library.close()


@pytest.mark.smoke
@routes
@pytest.mark.parametrize("size", [1, PIECE, 2 * PIECE + 3])
@pytest.mark.parametrize("has_default_streams", [False, True])
def test_a_copy_is_only_queued_and_arrives_intact(cuda, transport, size, has_default_streams):
    if has_default_streams:
        cuda.allow_default_streams()
    pair = Pair(cuda, transport, has_default_streams)
    has_produced = pair.producer.marker()
    target, source, values = pair.tensors(size)
    counted = (*BLOCKING_CALLS, "cuMemcpyPeerAsync")
    before = [cuda.call_count(name) for name in counted]
    pair.link.wait(pair.send(target, source), pair.consumer.handle)
    *blocking, peer_copies = np.subtract([cuda.call_count(name) for name in counted], before)
    assert not any(blocking)
    assert not has_produced()
    assert peer_copies == (transport == "auto")
    assert cuda.current_ordinal() is None

    received = pair.consumer.read(target)
    pair.consumer.synchronize()
    assert np.array_equal(received, values)


def test_a_route_that_failed_its_check_is_staged(cuda):
    cuda.zero_peer_copies(True)
    with pytest.warns(bs.Warning, match="delivered wrong data"):
        pair = Pair(cuda, "auto")
    target, source, values = pair.tensors(1000)
    received = pair.receive(pair.send(target, source), target)
    pair.consumer.synchronize()
    assert np.array_equal(received, values)


@routes
def test_a_copy_waits_for_no_other_work_and_holds_up_none(cuda, transport):
    pair = Pair(cuda, transport)
    has_consumer_run, has_sending_run = pair.consumer.marker(), pair.sending.marker()
    target, source, _ = pair.tensors(1000)
    pair.link.wait(pair.send(target, source), pair.consumer.handle)
    pair.producer.synchronize()
    assert not has_sending_run()

    has_producer_gone_on = pair.producer.marker()
    pair.receiving.synchronize()
    assert has_sending_run()
    assert not has_consumer_run()
    assert not has_producer_gone_on()


@routes
def test_a_late_wait_does_not_include_later_copies(cuda, transport):
    pair = Pair(cuda, transport)
    target, source, values = pair.tensors(1000)
    arrival = pair.send(target, source)
    has_producer_gone_on = pair.producer.marker()
    pair.send(*pair.tensors(1000, seed=1)[:2])
    received = pair.receive(arrival, target)
    pair.consumer.synchronize()
    assert np.array_equal(received, values)
    assert not has_producer_gone_on()


def copy_amid_hazards(transport, seed, ignored_wait=None):
    """Returns whether the copies were right, and how many waits the second copy made.

    An earlier copy still holds the pinned buffers, the target's earlier owner has yet to write it,
    and the source is overwritten as soon as the streams allow.
    """
    cuda = OtherLibrary()
    pair = Pair(cuda, transport)
    piece = 1 if pair.is_direct else PIECE
    try:
        cuda.seed(seed)
        earlier, earlier_source, earlier_values = pair.tensors(piece + 1, seed=1)
        pair.send(earlier, earlier_source)
        received_earlier = pair.receiving.read(earlier)
        target, source, values = pair.tensors(2 * piece + 1)
        pair.receiving.clear(target)

        before = cuda.call_count("cuStreamWaitEvent")
        if ignored_wait is not None:
            cuda.ignore_one_wait(ignored_wait)
        received = pair.receive(pair.send(target, source, holds_producer=True), target)
        waits = cuda.call_count("cuStreamWaitEvent") - before
        pair.producer.clear(source)
        cuda.streams.insert(0, cuda.streams.pop(seed % 4))  # the host waits for this stream first
        cuda.drain()
        is_earlier_right = np.array_equal(received_earlier, earlier_values)
        return is_earlier_right and np.array_equal(received, values), waits
    finally:
        del pair.link
        cuda.close()


@routes
def test_every_wait_is_needed_and_together_they_suffice(transport):
    outcomes = {copy_amid_hazards(transport, seed) for seed in range(8)}
    waits = 5 if transport == "auto" else 9
    assert outcomes == {(True, waits)}
    for ignored in range(waits):
        runs = (copy_amid_hazards(transport, seed, ignored)[0] for seed in range(32))
        assert not all(runs), f"no run noticed that wait {ignored} was ignored"


@routes
def test_later_work_in_the_side_streams_may_reuse_the_memory(cuda, transport):
    """PyTorch's allocator relies on this, once a tensor has been freed."""
    pair = Pair(cuda, transport)
    target, source, values = pair.tensors(PIECE + 1)
    pair.send(target, source)
    pair.sending.clear(source)
    received = pair.receiving.read(target)
    pair.sending.synchronize()
    pair.receiving.synchronize()
    assert np.array_equal(received, values)


def test_threads_share_a_links_pinned_buffers(cuda):
    pair = Pair(cuda, "host")
    copies = [pair.tensors(1000, seed) for seed in range(200)]
    with ThreadPoolExecutor(4) as pool:
        arrivals = list(pool.map(lambda copy: pair.send(*copy[:2]), copies))
    received = [pair.receive(each, copy[0]) for each, copy in zip(arrivals, copies, strict=True)]
    pair.consumer.synchronize()
    assert np.array_equal(received, [values for _, _, values in copies])


def test_closing_a_link_waits_for_its_pinned_buffers(cuda):
    pair = Pair(cuda, "host")
    target, source, values = pair.tensors(1000)
    arrival = pair.open().send(target, source, pair.producer.handle, False)
    received = pair.receive(arrival, target)
    pair.consumer.synchronize()
    assert np.array_equal(received, values)


@routes
@pytest.mark.parametrize("fault", ["driver", "allocation"])
def test_a_failure_at_any_call_raises_and_leaks_nothing(cuda, transport, fault):
    pair = Pair(cuda, transport)
    _, source, values = pair.tensors(PIECE + 1)
    target = pair.receiving.empty(PIECE + 1)

    def holdings():
        pinned = cuda.call_count("cuMemHostAlloc") - cuda.call_count("cuMemFreeHost")
        return injection.holdings(cuda), pinned - refused_pins

    refused_pins = 0
    with injection.hooked():
        before = holdings()
        for after in itertools.count():
            is_driver = fault == "driver"
            with (
                injection.failed_call(cuda, after)
                if is_driver
                else injection.failed_allocation(after)
            ) as tally:
                link, message = None, None
                try:
                    link = pair.open()
                    link.wait(
                        link.send(target, source, pair.producer.handle, True), pair.consumer.handle
                    )
                except (bs.DeviceError, MemoryError) as error:
                    message = str(error)
            assert (message is not None) == tally.injected
            refused_pins += "could not pin" in (message or "")
            del link
            assert holdings() == before
            assert cuda.current_ordinal() is None
            if not tally.injected:
                break
    assert after >= (10 if is_driver else 2)
    received = pair.consumer.read(target)
    pair.consumer.synchronize()
    assert np.array_equal(received, values)


@routes
def test_after_a_failed_copy_its_memory_is_idle_and_the_link_works(cuda, transport):
    pair = Pair(cuda, transport)
    for after in itertools.count():
        # The simulator objects if these are freed while queued work uses them.
        target, source = (shared_device(gpu).empty([1000], "uint8") for gpu in (1, 0))
        with injection.failed_call(cuda, after):
            try:
                pair.send(target, source, holds_producer=True)
            except bs.DeviceError:
                del target, source
            else:
                cuda.kept += [target, source]
                break
        target, source, values = pair.tensors(1000, seed=after)
        received = pair.receive(pair.send(target, source), target)
        pair.consumer.synchronize()
        assert np.array_equal(received, values)
    assert after >= 10


def test_wrong_arguments_are_refused(cuda):
    pair = Pair(cuda, "auto")
    target, source, values = pair.tensors(8)
    for wrong in (
        (source, target),
        (target, pair.producer.empty(9)),
        (target, _core.wrap(values, "uint8")),
        (target.view(0, [4], [2]), source.view(0, [4], [2])),
        (target.view(0, [0], [1]), source.view(0, [0], [1])),
    ):
        with pytest.raises(ValueError, match="contiguous tensors of one positive size"):
            pair.send(*wrong)
    with pytest.raises(ValueError, match="PyCapsule"):
        pair.link.wait(None, pair.consumer.handle)
    with pytest.raises(ValueError, match="there is no cuda:99"):
        _core.Link(0, pair.sending.handle, 99, 0, True)
