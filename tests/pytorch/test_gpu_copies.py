"""Stream-ordered copies of PyTorch's CUDA tensors. With one GPU, both routes run within it."""

import copy

import pytest
import torch

import blockspread as bs
from blockspread._devices import exchange
from blockspread.torch import _copies, _handoff, _transfer

pytestmark = pytest.mark.real_gpu

COUNT = 3_000_001  # floats, which take three pieces on the staged route


@pytest.fixture
def ends(gpus):
    return [torch.device(name) for name in gpus(2)]


@pytest.fixture(params=["auto", "host"])
def transport(request):
    return request.param


@pytest.fixture
def send(ends, transport):
    """Copies a tensor to the second GPU, by a route that has been used before."""

    def copy_over(tensor):
        return _transfer.copy(tensor, ends[1], transport)

    # Loading a kernel or growing a memory pool may wait for the GPU.
    for _ in range(2):
        copy_over(torch.zeros(COUNT, device=ends[0]).add_(1).zero_()).eq(1).all().item()
    occupy(ends[0], cycles=1).synchronize()
    return copy_over


def occupy(device, cycles=1_000_000_000):
    """Keeps the current stream busy for about half a second. Returns the event of its end."""
    with torch.cuda.device(device):
        torch.cuda._sleep(cycles)
        return torch.cuda.current_stream().record_event()


@pytest.mark.parametrize("is_cloned", [True, False])
def test_the_host_does_not_wait_and_the_source_may_change_at_once(
    send, ends, is_cloned, monkeypatch
):
    if not is_cloned:
        monkeypatch.setattr(_copies, "_LARGEST_CLONE_BYTES", 0)
    source = torch.zeros(COUNT, device=ends[0])
    busy = occupy(ends[0])
    result = send(source.add_(1))
    source.zero_()
    assert not busy.query()
    assert torch.cuda.current_device() == 0
    assert result.eq(1).all()


def test_a_copy_follows_the_current_streams_and_not_the_destinations_work(ends, transport):
    producer, consumer = map(torch.cuda.Stream, ends)
    ordinals = [end.index for end in ends]
    _, _, receiving = _copies._link(*ordinals, exchange.is_route_direct(*ordinals, transport))
    with torch.cuda.stream(producer):
        source = torch.ones(COUNT, device=ends[0])
        occupy(ends[0], cycles=1)
        _transfer.copy(source, ends[1], transport)
    for end in ends:
        torch.cuda.synchronize(end)

    with torch.cuda.stream(consumer):
        busy = occupy(ends[1])
    with torch.cuda.stream(producer):
        occupy(ends[0], cycles=10_000_000)
        result, wait = _transfer.start_copy(source.fill_(2), ends[1], transport)
    receiving.synchronize()
    assert not busy.query()
    with torch.cuda.stream(consumer):
        wait()
        assert result.eq(2).all()


def test_freed_memory_is_not_reused_while_a_stream_needs_it(ends, transport):
    producer, sums = torch.cuda.Stream(ends[0]), []
    for value in range(8):
        occupy(ends[1], cycles=100_000_000)  # each result is freed long before its sum is taken
        with torch.cuda.stream(producer):
            source = torch.full((COUNT,), value, dtype=torch.int32, device=ends[0])
            result, wait = _transfer.start_copy(source, ends[1], transport)
            del source
            torch.full((COUNT,), -1, dtype=torch.int32, device=ends[0])
        wait()
        sums.append(result.sum())
        del result, wait
    assert [each.item() for each in sums] == [value * COUNT for value in range(8)]


def test_any_layout_and_type_arrives(send, ends):
    whole = torch.arange(120.0, device=ends[0]).view(2, 3, 4, 5)
    for tensor in (
        whole.bfloat16().permute(3, 1, 0, 2),
        whole[1:, :, ::2],
        whole[0, 0, :1].expand(3, 5),
        whole[1, 2, 3, 4],
        whole > 7,
        (whole * 1j).conj(),
    ):
        assert send(tensor).cpu().equal(tensor.cpu())


def test_the_fill_of_deterministic_mode_does_not_overwrite_a_copy(send, ends):
    values = torch.randn(COUNT)
    torch.use_deterministic_algorithms(True)
    try:
        assert send(_transfer.copy(values, ends[0], "auto")).cpu().equal(values)
    finally:
        torch.use_deterministic_algorithms(False)


def test_an_upload_does_not_wait_for_the_gpus_kernels(ends):
    values = torch.randn(COUNT)
    _transfer.copy(values, ends[0], "auto")
    occupy(ends[0], cycles=1).synchronize()
    busy = occupy(ends[0])
    result = _transfer.copy(values, ends[0], "auto")
    assert not busy.query()
    assert result.cpu().equal(values)


@pytest.mark.parametrize("is_boundary", [False, True])
def test_the_backward_pass_does_not_wait_either(ends, transport, is_boundary):
    weight = torch.ones(1000, device=ends[0], requires_grad=True)
    for cycles in (1, 1_000_000_000):  # the first pass loads the kernels
        if is_boundary:
            (moved,) = _handoff.hand_off([weight * 2], ends[1], transport, lambda: None)
        else:
            moved = _transfer.move(weight * 2, ends[1], transport)
        loss = moved.square().sum()
        busy = occupy(ends[1], cycles)
        (gradient,) = torch.autograd.grad(loss, weight)
        assert cycles == 1 or not busy.query()
        assert gradient.eq(8).all()


def test_a_pipelined_call_gives_the_unspread_modules_gradients(gpus, transport):
    torch.manual_seed(0)
    blocks = (torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh()) for _ in range(4))
    module = torch.nn.Sequential(*blocks)
    reference, inputs = copy.deepcopy(module), torch.randn(16, 64)
    bs.spread_on_devices(module, gpus(2), micro_batches=4, transport=transport)
    for each in (module, reference):
        outputs = each(inputs)
        (outputs @ outputs.T).logsumexp(1).sum().backward()  # a loss that needs the whole batch
    for ours, theirs in zip(module.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad, rtol=1e-3, atol=1e-4)
