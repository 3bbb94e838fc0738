"""Tensors come in from any library, and go out to any."""

import contextlib
import ctypes
import gc
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import blockspread as bs
from blockspread import _core
from support import models


class Producer:
    """Offers DLPack and nothing else. A legacy producer does not accept `max_version`."""

    def __init__(self, source, legacy=False):
        self.source, self.legacy, self.streams = source, legacy, []

    def __dlpack_device__(self):
        return self.source.__dlpack_device__()

    def __dlpack__(self, **options):
        if self.legacy and "max_version" in options:
            raise TypeError("unexpected keyword")
        self.streams.append(options.get("stream"))
        return self.source.__dlpack__(**options)


TYPES = ["bool", "uint8", "int8", "int16", "uint32", "int64", "float16", "float32", "float64"]


@pytest.mark.parametrize("legacy", [False, True], ids=["versioned", "legacy"])
@pytest.mark.parametrize("dtype", TYPES)
def test_round_trip_through_every_device(gpus, dtype, legacy):
    array = np.arange(60).reshape(3, 4, 5).astype(dtype)[::-1, ::2, 1:].transpose(1, 0, 2)
    tensor = array
    for device in ["cpu", *gpus(2), gpus(1)[0], "cpu:1"]:
        tensor = bs.transfer(Producer(tensor, legacy), device)
        assert (tensor.shape, tensor.dtype) == (array.shape, array.dtype)
        assert tensor.device == ("cpu:0" if device == "cpu" else device)
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
    np.testing.assert_array_equal(torch.from_dlpack(Producer(tensor, legacy)), array)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (3_000_001,)], ids=str)
def test_scalars_empty_and_large_tensors(gpus, shape):
    array = np.random.default_rng(0).random(shape)
    for source in (array, Producer(np.asarray(array))):
        np.testing.assert_array_equal(
            bs.transfer(source, gpus(2)[0]).to(gpus(2)[1]), array, strict=True
        )


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16])
def test_indexing_and_iterating_give_what_numpy_gives(gpus, dtype):
    source = torch.arange(60).reshape(3, 4, 5).to(dtype)
    array = source.numpy() if dtype == torch.int64 else source.float().numpy()
    indices = [0, -1, np.int64(2), (1, -1), (2, 3, 4), np.s_[:, -1], np.s_[1, :, [0, 2]], (), ...]
    indices += [True, None, [2, 0], array > 7, np.s_[-3, None, ::-2]]
    for device in ["cpu", *gpus(1)]:
        tensor = bs.transfer(source, device)
        for index in indices:
            np.testing.assert_array_equal(tensor[index], array[index], strict=True)
        np.testing.assert_array_equal(list(tensor), array, strict=True)
        assert len(tensor) == 3
        for index in (3, -4, (0, 4)):
            with pytest.raises(IndexError, match="out of bounds"):
                tensor[index]
        with pytest.raises(TypeError, match="not iterable"):
            list(bs.transfer(source[0, 0, 0], device))


def test_habits_from_pytorch_work_or_say_what_to_do():
    model = bs.init({"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 1, "vocab_size": 9})
    out = model.spread_on_devices(["cpu"])([[1, 2]], labels=[[1, 2]])
    assert (out.loss == float(out.loss), out.loss != float(out.loss)) == (True, False)
    assert (bs.transfer([1, 2], "cpu") == [1, 3]).tolist() == [True, False]
    for other in (bs.transfer([1, 3], "cpu"), (1, 3), np.array([1, 3])):
        assert (bs.transfer([1, 2], "cpu") == other).tolist() == [True, False]
        assert (bs.transfer([1, 2], "cpu") != other).tolist() == [False, True]
    assert out.loss == out.loss.to("cpu")
    assert type(out.logits).__name__ == "Tensor"
    assert torch.tensor([out.loss] * 2, dtype=torch.float32).tolist() == [float(out.loss)] * 2
    assert out.logits in {out.logits, None}
    assert ("logits" in out, "hidden_states" in out) == (True, False)
    for call, error, advice in [
        (lambda: out.loss.backward(), AttributeError, "call model.forward_backward"),
        (lambda: out.logits.argmax(), AttributeError, r"with \.numpy"),
        (lambda: out[0], TypeError, "by name.*loss, num_tokens, logits"),
        (lambda: model({"input_ids": [[1]]}), TypeError, "Unpack a tokenizer's batch"),
        (lambda: model.generate(["Hello"]), TypeError, "Tokenize text first"),
    ]:
        with pytest.raises(error, match=advice):
            call()


def test_a_list_finds_and_removes_tensors_of_any_shapes():
    values = ([1, 2], [1, 3], [1, 2, 3], [[1, 2], [3, 4]], 7, 8)
    tensors = [bs.transfer(np.array(value), "cpu") for value in values]
    assert [tensors.index(tensor) for tensor in tensors] == list(range(len(values)))
    for tensor in tensors[::-1]:
        assert [bool(tensor != other) for other in tensors] == [tensor is not t for t in tensors]
        tensors.remove(tensor)
        assert tensor not in [0, None, *tensors]


def test_what_is_computed_from_a_comparison_is_plain_numpy():
    same = bs.transfer([1, 2], "cpu") == bs.transfer([1, 3], "cpu")
    assert (type(~same), type(same.all()), type(same.mean())) == (np.ndarray, np.bool_, np.float64)
    assert (same.sum(), np.mean(same), np.array([5, 6])[same].tolist()) == (1, 0.5, [5])
    assert type(bs.transfer(np.array(1), "cpu") == 1) is np.bool_


def test_a_strided_tensor_on_a_gpu_and_the_stream_handshake():
    array = np.arange(24, dtype=np.int32).reshape(4, 6)
    view = bs.transfer(array, "cuda:0")._raw.view(19, (3, 4, 2), (2, -6, 0))
    producer = Producer(bs.Tensor(view, "cuda:0"))
    expected = np.repeat(array[::-1, 1::2].T[..., None], 2, 2)
    np.testing.assert_array_equal(bs.transfer(producer, "cpu"), expected)
    assert producer.streams[0] > 2  # a stream of ours, not a default one


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]
)
def test_every_bit_pattern_of_the_small_floats_converts_to_float32_exactly(dtype):
    integers = torch.int16 if dtype.itemsize == 2 else torch.int8
    source = torch.arange(256**dtype.itemsize).to(integers).view(dtype)
    tensor = bs.transfer(source, "cuda:0").to("cpu")
    assert torch.equal(torch.from_dlpack(tensor).view(integers), source.view(integers))
    np.testing.assert_array_equal(
        _core.to_float32(tensor._raw), source.float().numpy(), strict=True
    )
    assert tensor.numpy().dtype == (np.float16 if dtype == torch.float16 else np.float32)


def test_exports_share_memory_unless_a_copy_is_asked_for():
    tensor = bs.transfer([1.0, 2.0], "cpu")
    assert "dltensor_versioned" in repr(tensor.__dlpack__(max_version=(1, 3)))
    assert '"dltensor"' in repr(tensor.__dlpack__())
    assert torch.from_dlpack(tensor).data_ptr() == np.from_dlpack(tensor).ctypes.data
    assert np.shares_memory(np.asarray(tensor), tensor.numpy())
    assert not np.shares_memory(np.array(tensor), tensor.numpy())
    assert torch.from_dlpack(tensor.__dlpack__(copy=True)).data_ptr() != tensor.numpy().ctypes.data

    on_gpu = tensor.to(0)
    assert torch.from_dlpack(on_gpu.__dlpack__(dl_device=(1, 0))).tolist() == [1, 2]
    with pytest.raises(BufferError, match="copy=False"):
        on_gpu.__dlpack__(dl_device=(1, 0), copy=False)


def test_a_capsule_says_if_it_is_a_copy_and_has_no_address_if_empty():
    def flags_and_address(tensor, **options):
        capsule = tensor.__dlpack__(max_version=(1, 0), **options)
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        start = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
        flags, address = (ctypes.c_uint64 * 5).from_address(start)[3:]
        return flags, bool(address)

    tensor = bs.transfer([1.0], "cuda:0")
    assert flags_and_address(tensor) == (0, True)
    assert flags_and_address(tensor, copy=True) == (2, True)
    assert flags_and_address(tensor, dl_device=(1, 0)) == (2, True)
    assert flags_and_address(bs.transfer(np.ones((2, 0)), "cuda:0")) == (0, False)


def test_each_import_is_released_once_and_a_capsule_serves_once():
    array = np.arange(4)
    references = sys.getrefcount(array)
    for options in ({}, {"max_version": (1, 0)}):
        capsule = array.__dlpack__(**options)
        borrowed = _core.from_capsule(capsule)
        with pytest.raises(TypeError, match="has not been used"):
            _core.from_capsule(capsule)
        del capsule
        assert sys.getrefcount(array) == references + 1
        del borrowed
        assert sys.getrefcount(array) == references


@pytest.mark.simulated
def test_an_export_keeps_its_memory_until_the_consumer_lets_go(simulator):
    before = simulator.allocated_bytes(1)
    unused = bs.transfer(np.ones(1000), 1).__dlpack__()
    taken = _core.from_capsule(bs.transfer(np.ones(1000), 1).__dlpack__(max_version=(1, 0)))
    assert simulator.allocated_bytes(1) >= before + 16000
    del unused, taken
    assert simulator.allocated_bytes(1) == before


def test_types_that_we_lack_are_refused():
    with pytest.raises(TypeError, match="DLPack code 5, 64 bits"):
        bs.transfer(torch.ones(1, dtype=torch.complex64), "cpu")
    with pytest.raises(TypeError, match="found object"):
        bs.transfer(np.array([None]), "cpu")


def test_a_result_outlives_later_calls_and_its_model(devices):
    model = models.tiny(devices(2))
    out = model(**models.batch())
    expected = out.logits.numpy().copy(), float(out.loss)
    model(**models.batch(seed=1))
    model.close()
    del model
    gc.collect()
    np.testing.assert_array_equal(out.logits, expected[0])
    assert out.loss.item() == expected[1]
    assert f"{out.loss:.2f}" == f"{expected[1]:.2f}"
    copy = pickle.loads(pickle.dumps(out))
    assert (copy.logits.tolist(), copy.logits.device) == (out.logits.tolist(), out.logits.device)
    assert (int(out.loss), bool(out.loss)) == (int(expected[1]), True)
    with pytest.raises(TypeError, match="cannot be copied"):
        pickle.dumps(bs.init(models.config()))
    with pytest.raises(ValueError, match="one element"):
        float(out.logits)


def test_ids_and_masks_of_any_type_and_strides_are_read_and_never_written():
    model, inputs = models.tiny(["cpu"]), models.batch()
    expected = float(model(**inputs).loss)
    for convert in [
        np.ndarray.tolist,
        torch.from_numpy,
        lambda array: torch.tensor(array.T.copy(), dtype=torch.int16).T,
        lambda array: Producer(array[::-1].astype(np.int8)[::-1], legacy=True),
        lambda array: np.broadcast_to(array.astype(">i4"), array.shape),
    ]:
        assert (
            float(model(**{name: convert(array) for name, array in inputs.items()}).loss)
            == expected
        )
    for mask in (
        inputs["attention_mask"].astype(bool),
        torch.tensor(inputs["attention_mask"]).float(),
    ):
        assert float(model(**{**inputs, "attention_mask": mask}).loss) == expected
    assert models.same_bits(inputs, models.batch())


@pytest.mark.simulated
def test_a_cupy_array_is_exported_with_its_own_gpu_current(monkeypatch):
    """CuPy orders the export after the current GPU's stream, wherever the array is."""
    current = [0]

    @contextlib.contextmanager
    def select(ordinal):
        current.append(ordinal)
        yield
        current.pop()

    class Array(Producer):
        def __dlpack__(self, **options):
            self.exported_on = current[-1]
            return super().__dlpack__(**options)

    cupy = SimpleNamespace(ndarray=Array, cuda=SimpleNamespace(Device=select))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    array = Array(bs.transfer([1, 2, 3], "cuda:1"))
    assert bs.transfer(array, "cpu").tolist() == [1, 2, 3]
    assert (array.exported_on, current) == (1, [0])


@pytest.mark.real_gpu
def test_pytorchs_cuda_tensors_cross_both_ways_while_it_is_still_computing():
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    last = torch.cuda.device_count() - 1
    ones = torch.ones(4096, 4096, device=f"cuda:{last}")
    pending = (ones @ ones @ ones)[::2, :7]
    tensor = bs.transfer(pending, "cuda:0")
    assert torch.equal(torch.from_dlpack(tensor).cpu(), torch.full((2048, 7), 4096.0**2))
    assert torch.cuda.current_device() == 0
