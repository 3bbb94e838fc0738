"""Copies dense tensors with the core, in step with PyTorch's streams and its caching allocator.

The allocator gives a freed block to the next tensor of the same stream at once. So a copy's result
comes from the pool of a side stream, where the GPU's queued kernels cannot still be using it, and
`record_stream` names every other stream that touches a block.
"""

import functools
from collections.abc import Callable

import torch

from .. import _core
from .._devices import exchange

# Makes the destination's current stream wait for a copy. Nothing may use the result before that.
Wait = Callable[[], None]

# A tensor up to this size is cloned on its own GPU, which is far quicker than sending it, and the
# clone is sent while the source's stream goes on. A larger clone would take too much memory.
_LARGEST_CLONE_BYTES = 128 << 20


def _bytes_of(dense: torch.Tensor) -> _core.Tensor:
    span = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    return _core.from_capsule(torch.utils.dlpack.to_dlpack(span))


def _empty_in(stream: torch.cuda.Stream, like: torch.Tensor) -> torch.Tensor:
    with torch.cuda.stream(stream):
        return torch.empty_like(like, device=stream.device)


@functools.cache
def _link(
    source: int, target: int, is_direct: bool
) -> tuple[_core.Link, torch.cuda.Stream, torch.cuda.Stream]:
    """Each pair of GPUs has its own side streams, so that no copy waits for a third GPU."""
    sending, receiving = torch.cuda.Stream(source), torch.cuda.Stream(target)
    link = _core.Link(source, sending.cuda_stream, target, receiving.cuda_stream, is_direct)
    return link, sending, receiving


@functools.cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def send(source: torch.Tensor, device: torch.device, transport: str) -> tuple[torch.Tensor, Wait]:
    """Queues a copy from a GPU to a GPU. The caller may then change or free the source."""
    gpus = source.get_device(), torch.cuda.current_stream(device).device.index
    link, sending, receiving = _link(*gpus, exchange.is_route_direct(*gpus, transport))
    result = _empty_in(receiving, source)
    is_cloned = source.nbytes <= _LARGEST_CLONE_BYTES or source.stride() != result.stride()
    if is_cloned:
        source = torch.empty_like(source).copy_(source)
        source.record_stream(sending)
    producer = torch.cuda.current_stream(source.device)
    arrival = link.send(_bytes_of(result), _bytes_of(source), producer.cuda_stream, not is_cloned)

    def wait() -> None:
        consumer = torch.cuda.current_stream(receiving.device)
        link.wait(arrival, consumer.cuda_stream)
        result.record_stream(consumer)

    return result, wait


def _idle_memory(like: torch.Tensor, device: torch.device, in_step: bool) -> torch.Tensor:
    """Memory that no queued work uses. In a step, this does not wait for the GPU's kernels."""
    if device.type != "cuda":
        return torch.empty_like(like, device=device)
    current = torch.cuda.current_stream(device)
    pool = _upload_stream(device) if in_step else current
    result = _empty_in(pool, like)
    result.record_stream(current)
    pool.synchronize()  # in deterministic mode, PyTorch fills new memory
    return result


def copy_and_block(
    source: torch.Tensor, device: torch.device, transport: str, in_step: bool
) -> torch.Tensor:
    """Copies between any two devices, and returns once the copy is done."""
    result = _idle_memory(source, device, in_step)
    if result.stride() != source.stride():  # the source has gaps or repeated elements
        source = torch.empty_like(source).copy_(source)
    if source.is_cuda:
        torch.cuda.current_stream(source.device).synchronize()
    exchange.copy_into(_bytes_of(result), _bytes_of(source), transport)
    return result
