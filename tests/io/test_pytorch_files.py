"""pytorch_model.bin loads with PyTorch's values and is never executed.

A refusal gives its cause.
"""

import collections
import io
import json
import os
import pickle
import zipfile

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch

import blockspread as bs
from blockspread._io import stored, strided
from blockspread._io.pytorch_file import open_pytorch
from support import models, processes, reference

BIN = "pytorch_model.bin"
SEARCH_ORDER = ["model.safetensors", "model.safetensors.index.json", BIN, f"{BIN}.index.json"]


@pytest.fixture(params=["zip", "pre-zip"])
def save(request, tmp_path):
    """save(value) writes a file in each of PyTorch's two formats, and returns its path."""

    def write(value, name=BIN, **options):
        is_zip = request.param == "zip"
        torch.save(value, tmp_path / name, _use_new_zipfile_serialization=is_zip, **options)
        return tmp_path / name

    return write


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def values(tensor):
    pieces = [piece.ravel() for piece in tensor.pieces()]
    return np.concatenate([np.empty(0, np.float32), *pieces]).reshape(tensor.shape)


def assert_reads(path, tensors):
    found = open_pytorch(path)
    assert list(found) == list(tensors)
    for name, tensor in tensors.items():
        assert (found[name].shape, f"torch.{found[name].dtype}") == (
            tensor.shape,
            str(tensor.dtype),
        )
        if tensor.is_floating_point() and tensor.ndim:
            np.testing.assert_array_equal(values(found[name]), tensor.detach().float(), name)


def assert_refused(path, message):
    with pytest.raises(bs.CheckpointError, match=message) as caught:
        open_pytorch(path)
    assert str(path) in str(caught.value)


def write_weights(folder, name, tensors, save=None):
    """Writes the file called `name`, and two shards if it is an index. Returns all their names."""
    stem, extension = name.split(".")[:2]
    shards = {name: tensors}
    if name.endswith(".json"):
        items = list(tensors.items())
        shards = {f"{stem}-{i + 1}-of-2.{extension}": dict(items[i::2]) for i in range(2)}
        weight_map = {key: shard for shard, part in shards.items() for key in part}
        (folder / name).write_text(json.dumps({"weight_map": weight_map}))
    for shard, part in shards.items():
        if save:
            save(part, shard)
        else:
            (torch.save if extension == "bin" else safetensors.torch.save_file)(
                part, folder / shard
            )
    return {name, *shards}


def tiny_weights(seed=0, settings=None):
    arrays = models.weights(settings or models.config(), seed)
    return {name: torch.tensor(array) for name, array in arrays.items()}


def assert_has_weights(source, tensors, **options):
    found = bs.load(source, **options).spread_on_devices(["cpu"]).state_dict()
    assert models.same_bits(
        {name: found[name] for name in tensors}, {k: v.numpy() for k, v in tensors.items()}
    )


# What is read.


@pytest.mark.parametrize("name", SEARCH_ORDER[2:])
@pytest.mark.parametrize("kind", ["t5", "mt5"])
def test_a_model_whole_or_sharded(tmp_path, save, kind, name):
    module, inputs = reference.module(models.config(kind)), models.batch()
    tensors = module.state_dict()
    for key in [key for key in tensors if "Attention" in key]:
        tensors[key] = tensors[key].t().contiguous().t()
    module.config.save_pretrained(tmp_path)
    write_weights(tmp_path, name, tensors, save)
    assert_has_weights(tmp_path, tensors)
    model = bs.spread_on_devices(tmp_path, ["cpu", "cpu"])
    models.assert_step_matches(models.step(model, inputs), reference.step(module, inputs))


def test_every_float_type_is_read_and_the_others_are_listed(save):
    floats = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
    others = ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
    tensors = {}
    for name in floats + others:
        whole = noise(5, 7).abs().to(getattr(torch, name))
        tensors |= {name: whole, f"{name} view": whole[1:, 2:].t()}
    assert_reads(save(tensors), tensors)


@pytest.mark.parametrize("sizes", [None, (50, 16, 700)], ids=["real sizes", "tiny sizes"])
def test_views_of_one_storage(save, monkeypatch, sizes):
    if sizes:
        monkeypatch.setattr(stored, "_PIECE_ELEMENTS", sizes[0])
        monkeypatch.setattr(strided, "_CHEAP_BYTES", sizes[1])
        monkeypatch.setattr(strided, "_BAND_BYTES", sizes[2])
    whole = noise(6000)
    tensors = {
        "whole": whole,
        "tied": whole,
        "last": whole[-1:],
        "transposed": whole.view(60, 100).t(),
        "expanded": whole[7:10].expand(40, 3),
        "scalar": whole[3],
        "no rows": whole[:0],
        "no columns": torch.empty(3, 0),
        "unused stride": whole.as_strided((9, 1), (2, 1 << 60)),
    }
    random = np.random.default_rng(0)
    for index in range(100):
        axes = random.integers(1, 5)
        shape, strides = random.integers(1, 12, axes), random.choice([0, 1, 2, 11, 130], axes)
        tensors[str(index)] = whole.as_strided(shape.tolist(), strides.tolist(), index)
    assert_reads(save(tensors), tensors)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_parameters_attributes_and_metadata(save, protocol):
    tensors = torch.nn.BatchNorm1d(3).state_dict(keep_vars=True)
    assert tensors._metadata
    tensors["weight"].note = tensors["running_var"].note = {"scale": [1.5, noise(2)]}
    assert_reads(save(tensors, pickle_protocol=protocol), tensors)


class Call:
    """Pickles as a call."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_an_ordered_dict_as_python_2_wrote_it(save):
    assert_reads(save(Call(collections.OrderedDict, [["a", noise(3)]])), {"a": noise(3)})


def test_a_zip_without_checksums(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"a": noise(3)}, tmp_path / BIN)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_reads(tmp_path / BIN, {"a": noise(3)})


def test_a_file_that_changes_after_it_is_opened(save):
    path = save({"a": noise(100, 100).t()})
    whole, tensor = path.read_bytes(), open_pytorch(path)["a"]
    os.truncate(path, len(whole) // 2)
    with pytest.raises(bs.CheckpointError, match="truncated since it was opened"):
        values(tensor)
    path.write_bytes(whole)
    tensor = open_pytorch(path)["a"]
    path.unlink()
    np.testing.assert_array_equal(values(tensor), noise(100, 100).t())


@pytest.mark.slow
@pytest.mark.unsanitized
def test_loading_makes_no_second_copy_and_does_not_import_pytorch(tmp_path, save):
    settings = models.config("flan", vocab_size=100_000, d_model=256)
    tensors = tiny_weights(settings=settings)
    tensors["lm_head.weight"] = tensors["lm_head.weight"].t().contiguous().t()
    (tmp_path / "config.json").write_text(json.dumps(settings))
    path = save(tensors)
    growth = processes.script(f"""
        import sys
        import blockspread as bs
        peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
        before = peak()
        bs.spread_on_devices({str(tmp_path)!r}, ["cpu", "cpu"])
        print(peak() - before)
        assert "torch" not in sys.modules
    """)
    assert 0.9 < int(growth) / path.stat().st_size < 1.25
    assert_reads(path, tensors)


# What is refused.


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_global_outside_the_allow_list_is_named_and_not_run(tmp_path, save, protocol):
    call = Call(os.mkdir, str(tmp_path / "ran"))
    path = save({"a": noise(2), "b": call}, pickle_protocol=protocol)
    assert_refused(path, r"'posix\.mkdir', which is not on the allow-list")
    for bare in (pickle.dumps(call, protocol), pickle.dumps(call, 0), b"(iposix\nmkdir\n."):
        path.write_bytes(bare)
        assert_refused(path, r"'posix\.mkdir'")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([noise(2)], "does not map names to tensors"),
        ({"model": {"a": noise(2)}}, "its entry 'model' is not a tensor"),
        ({(1, 2): noise(2)}, "a key that is not a string"),
        ({"a": noise(2).to(torch.complex64)}, "torch.ComplexFloatStorage"),
        ({"a": noise(2).to_sparse()}, "_rebuild_sparse_tensor"),
        ({"a": noise(2)._neg_view()}, "pending negation"),
        ({"a": noise(1).expand(1 << 30, 1 << 30)}, "stretches 1 elements"),
        ({"a": torch.empty(1 << 60, 0)}, "stretches 0 elements"),
    ],
)
def test_what_is_not_a_state_dict_of_plain_tensors(save, value, message):
    assert_refused(save(value), message)


@pytest.mark.parametrize(
    ("offset", "shape", "strides", "message"),
    [
        (1, (2, 3), (3, 1), "'a' reaches outside its storage of 6 elements"),
        (0, (2, 3), (4, 1), "reaches outside"),
        (6, (), (), "reaches outside"),
        (-1, (2,), (1,), "reaches outside"),
        (0, (2,), (-1,), "reaches outside"),
        (0, (1 << 62, 1 << 62), (4, 4), "reaches outside"),
        (0, (-1,), (1,), "malformed"),
        (0, (2, 3), (1,), "malformed"),
        (0.0, (2,), (1,), "malformed"),
        (0, (1,) * 99, (1,) * 99, "malformed"),
    ],
)
def test_a_view_that_does_not_fit(save, offset, shape, strides, message):
    rebuild, (storage, _, _, _, *rest) = noise(6).__reduce_ex__(2)
    assert_refused(save({"a": Call(rebuild, storage, offset, shape, strides, *rest)}), message)


def rezipped(path, changes, compressed=""):
    """A zip with some members replaced, or (None) left out."""
    original = io.BytesIO()
    torch.save({"a": noise(6)}, original)
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(path, "w") as target:
        for member in source.namelist():
            name = member.partition("/")[2]
            method = zipfile.ZIP_DEFLATED if name == compressed else zipfile.ZIP_STORED
            if (data := changes.get(name, source.read(member))) is not None:
                target.writestr(f"another root/{name}", data, method)
    return path


def test_a_zip_with_wrong_members(tmp_path):
    path = tmp_path / BIN
    assert_reads(rezipped(path, {"byteorder": None}), {"a": noise(6)})
    for name in ("data.pkl", "data/0"):
        assert_refused(rezipped(path, {}, name), f"compressed member, 'another root/{name}'")
    assert_refused(rezipped(path, {"byteorder": b"big"}), "big-endian")
    assert_refused(rezipped(path, {"data.pkl": None}), "without a data.pkl")
    assert_refused(rezipped(path, {"data/0": None}), "storage '0' is missing")
    assert_refused(rezipped(path, {"data/0": bytes(20)}), "has 20 bytes, not 24")
    path.write_bytes(rezipped(path, {}).read_bytes().replace(b"cpu", b"gpu"))
    assert_refused(path, "fails its checksum")


def test_a_pre_zip_file_with_wrong_parts(tmp_path):
    path = tmp_path / BIN
    torch.save({"a": noise(6)}, path, _use_new_zipfile_serialization=False)
    whole = path.read_bytes()
    path.write_bytes(whole.replace(pickle.NEWTRUE, pickle.NEWFALSE, 1))
    assert_refused(path, "big-endian")
    path.write_bytes(whole[:-32] + b"\5" + whole[-31:])
    assert_refused(path, "has 5 elements, not 6")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<html>Not found</html>", "truncated or damaged"),
        (pickle.dumps({}), "magic number"),
        (b"\x80\x04\x8e" + (1 << 60).to_bytes(8, "little"), "more than a state dict has room for"),
        (b"\x80\x02Nr\xff\xff\xff\xff.", "magic number"),
        (b"\x80\x02h\x07.", "a value that it never made"),
        (b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.", "a key that is not a string"),
        (b"N" * 3_000_000, "more than .* instructions"),
    ],
    ids=["pointer", "page", "pickle", "long text", "far memo", "no memo", "deep key", "endless"],
)
def test_a_file_that_torch_save_did_not_write(tmp_path, contents, message):
    (tmp_path / BIN).write_bytes(contents)
    assert_refused(tmp_path / BIN, message)


@pytest.mark.unsanitized
def test_a_file_truncated_anywhere(save):
    path = save({"a": noise(2, 3), "b": noise(4)})
    for kept in reversed(range(path.stat().st_size)):
        os.truncate(path, kept)
        assert_refused(path, "truncated or damaged")


@pytest.mark.slow
@pytest.mark.unsanitized
def test_damage_to_any_byte_raises_nothing_but_our_error(save):
    path = save({"a": noise(2, 3).t(), "b": torch.nn.Parameter(noise(4))})
    whole, random = path.read_bytes(), np.random.default_rng(0)
    refused = set()  # the places where some damage was noticed
    for place, byte in enumerate(whole):
        for wrong in (byte ^ 1, 255, random.integers(256)):
            path.write_bytes(whole[:place] + bytes([wrong]) + whole[place + 1 :])
            try:
                for tensor in open_pytorch(path).values():
                    if tensor.shape:
                        values(tensor)
            except bs.CheckpointError:
                refused.add(place)
    # Damage to a weight's value, to padding or to an unread field cannot be noticed.
    assert len(whole) // 4 < len(refused) < len(whole)


# What is downloaded.


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `tmp_path` as a model on the hub, and lists the files that were downloaded."""
    downloaded = []

    # It takes no other option, since any would override the user's settings for the hub.
    def download(repository, name, *, revision):
        assert (repository, revision) == ("someone/tiny", "v1")
        if not (tmp_path / name).exists():
            raise huggingface_hub.errors.EntryNotFoundError(name)
        downloaded.append(name)
        return str(tmp_path / name)

    (tmp_path / "config.json").write_text(json.dumps(models.config()))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return downloaded


def test_only_the_first_format_in_the_search_order_is_downloaded(tmp_path, hub):
    for seed, name in enumerate(reversed(SEARCH_ORDER)):
        files = write_weights(tmp_path, name, tiny_weights(seed))
        hub.clear()
        assert_has_weights("someone/tiny", tiny_weights(seed), revision="v1")
        assert set(hub) == {"config.json", *files}
        assert_has_weights(tmp_path, tiny_weights(seed))


def test_a_model_without_weights_and_a_download_that_fails(hub, monkeypatch):
    with pytest.raises(bs.CheckpointError, match="neither .* nor pytorch_model.bin") as caught:
        bs.load("someone/tiny", revision="v1")
    assert not isinstance(caught.value, bs.HubUnreachableError)

    def fail(*arguments, **options):
        raise OSError("No space left on device")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(bs.CheckpointError, match="could not download .*No space left"):
        bs.load("someone/tiny")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SEARCH_ORDER[2:], None])
def test_offline_with_only_a_bin_in_the_cache(tmp_path, name):
    cached, commit = tmp_path / "models--someone--tiny", "a" * 40
    snapshot = cached / "snapshots" / commit
    snapshot.mkdir(parents=True)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    (snapshot / "config.json").write_text(json.dumps(models.config()))
    if name:
        write_weights(snapshot, name, tiny_weights())
    code = """
        import blockspread as bs
        try:
            model = bs.spread_on_devices("someone/tiny", ["cpu"])
            print(float(model.state_dict()["shared.weight"][1, 2]))
        except bs.HubUnreachableError as error:
            print(error)
    """
    output = processes.script(code, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    if name:
        assert float(output) == tiny_weights()["shared.weight"][1, 2]
    else:
        assert "No other weight file of it is in the cache" in output
