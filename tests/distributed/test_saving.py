"""Sharded checkpoints resume on any mesh, and only rank 0 writes a model or an adapter."""

import json
import os

import pytest

import blockspread as bs
from blockspread._checkpoint import shards
from support import jobs, models
from support.meshes import Shape, assert_same_training, source, train

OPTIMIZERS = {"adamw": lambda model: bs.AdamW(model, 1e-2, eps=1e-4), "adafactor": bs.Adafactor}


def run(shape, source, optimizer, seeds, load=None, save=None, dtype="float32", lora=False):
    model = shape.spread(source.load(dtype=dtype)).train(seed=None if load else 5)
    if lora and not load:
        model.add_lora(r=2)
    updater = OPTIMIZERS[optimizer](model)
    assert not load or bs.load_checkpoint(load, model, updater) == {"epoch": 1}
    history = train(model, updater, source, seeds)
    if save:
        bs.save_checkpoint(save, model, updater, extra={"epoch": 1})
    return history, model.state_dict()


@pytest.mark.parametrize(
    ("name", "optimizer", "shapes"),
    [
        ("t5", "adamw", [Shape(2, 2, zero=3), Shape(3, 1, zero=1), Shape(), Shape(1, 2, "cuda")]),
        ("gpt2", "adamw", [Shape(2, 1, "cuda", 2), Shape(2, 1), Shape(2, 2, zero=3), Shape()]),
        ("t5", "adafactor", [Shape(2, 1), Shape(2, 2, zero=2), Shape(3, 1, zero=3), Shape()]),
    ],
)
def test_a_checkpoint_resumes_on_any_mesh(on, tmp_path, name, optimizer, shapes):
    history = []
    for seed, shape in enumerate(shapes):
        arguments = source(name), optimizer, [seed], seed and tmp_path, tmp_path
        found = on(shape, run, *arguments) if shape.size > 1 else [run(shape, *arguments)]
        history += found[0][0]
        files = {f"part-{i:05}-of-{shape.size:05}.safetensors" for i in range(shape.size)}
        files = files if shape.size > 1 else {"weights.safetensors", "optimizer.safetensors"}
        assert set(os.listdir(tmp_path)) == {"checkpoint.json", *files}
    assert_same_training([(history, found[0][1])], run(Shape(), source(name), optimizer, range(4)))


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"lora": True}], ids=str)
def test_on_the_same_mesh_it_resumes_bit_for_bit(on, tmp_path, options):
    shape, arguments = Shape(2, 2, zero=3), (source(), "adamw")
    whole = on(shape, run, *arguments, range(3), **options)[0]
    on(shape, run, *arguments, range(2), save=tmp_path, **options)
    resumed = on(shape, run, *arguments, [2], load=tmp_path, **options)[0]
    assert resumed[0] == whole[0][2:]
    assert models.same_bits(resumed[1], whole[1])


def run_on_base(shape, source, base, seeds, load=None, save=None, **options):
    """`run`, for LoRA on a folder. Without a folder, the model starts from other weights."""
    model = bs.load(base, **options) if base else bs.init(source.config, **options)
    shape.spread(model).train(seed=None if load else 5)
    updater = bs.AdamW(model if load else model.add_lora(r=2), 1e-2)
    if load:
        bs.load_checkpoint(load, model, updater)
    history = train(model, updater, source, seeds)
    if save:
        bs.save_checkpoint(save, model, updater)
    return history, model.state_dict()


def refusal(shape, source, folder):
    with pytest.raises(bs.Error) as caught:
        run_on_base(shape, source, None, [], load=folder)
    return str(caught.value)


def test_a_lora_checkpoint_names_its_base(on, tmp_path):
    shape, gpt2 = Shape(2, 2, zero=3), source("gpt2")
    base, folder = tmp_path / "base", tmp_path / "run"
    gpt2.load().save_pretrained(base)
    whole = on(shape, run_on_base, gpt2, base, range(3))[0]
    _, weights = on(shape, run_on_base, gpt2, base, range(2), save=folder)[0]
    manifest = json.loads((folder / "checkpoint.json").read_text())
    assert manifest["version"] == 3
    assert all(".lora_" in key for key in manifest["parts"]["shapes"])
    for start in base, None:
        resumed = on(shape, run_on_base, gpt2, start, [2], load=folder)[-1]
        assert resumed[0] == whole[0][2:]
        assert models.same_bits(resumed[1], whole[1])
    moved = base.rename(tmp_path / "moved")
    assert models.same_bits(run_on_base(Shape(), gpt2, moved, [], load=folder)[1], weights)
    assert all(f"its base model, {base}" in each for each in on(shape, refusal, gpt2, folder))


def merge_and_save(shape, source, base, folder):
    model = shape.spread(bs.load(base, quantize="nf4")).add_lora(r=2).train(seed=5)
    train(model, bs.SGD(model, lr=0.5), source, [0])
    with pytest.warns(bs.Warning, match="merging must quantize"):
        model.merge_adapter().add_lora(r=2)
    updater = bs.AdamW(model, 1e-2)
    train(model, updater, source, [1])
    bs.save_checkpoint(folder, model, updater)
    return model.state_dict(), train(model, updater, source, [2])


def test_merged_quantized_weights_resume_on_any_mesh(on, tmp_path):
    shape, t5, base = Shape(2, 2, zero=3), source(), tmp_path / "base"
    t5.load().save_pretrained(base)
    weights, history = on(shape, merge_and_save, t5, base, tmp_path / "run")[0]
    options = {"load": tmp_path / "run", "quantize": "nf4"}
    assert on(shape, run_on_base, t5, base, [2], **options)[0][0] == history
    assert models.same_bits(run_on_base(Shape(), t5, None, [], **options)[1], weights)


def test_each_element_is_saved_once_and_damage_is_named(on, tmp_path):
    _, weights = on(Shape(2, 1), run, source(), "adamw", [0], save=tmp_path)[0]
    model = source().load()
    sizes = [path.stat().st_size for path in sorted(tmp_path.glob("part-*"))]
    assert min(sizes) > 0.8 * max(sizes)
    assert sum(sizes) < 1.25 * 12 * model.num_parameters()

    manifest = json.loads((tmp_path / "checkpoint.json").read_text())
    assert manifest["version"] == 2
    del manifest["checksums"]  # as the first release wrote it
    (tmp_path / "checkpoint.json").write_text(json.dumps(manifest))
    first, second = sorted(tmp_path.glob("part-*"))
    kept = second.rename(tmp_path / "aside")
    with pytest.raises(bs.CheckpointError, match="has no part-00001-of-00002"):
        bs.load_checkpoint(tmp_path, model)
    second.write_bytes(first.read_bytes())
    with pytest.raises(bs.CheckpointError, match="do not add up to"):
        bs.load_checkpoint(tmp_path, model)
    kept.replace(second)
    bs.load_checkpoint(tmp_path, model.spread_on_devices(["cpu"]))
    assert models.same_bits(model.state_dict(), weights)


def save_to_a_full_disk(shape, source, folder):
    def fail(*arguments):
        raise OSError(28, "No space left on device")

    model = shape.spread(source.load())
    with pytest.MonkeyPatch.context() as patch:
        if model.mesh.rank == 1:
            patch.setattr(shards, "write_with_checksum", fail)
        with pytest.raises(bs.Error, match="No space left") as caught:
            bs.save_checkpoint(folder, model)
    return type(caught.value)


def test_one_failed_part_leaves_the_last_checkpoint_whole(on, tmp_path):
    shape = Shape(2, 1, zero=3)
    on(shape, run, source(), "adamw", [0], save=tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert on(shape, save_to_a_full_disk, source(), tmp_path) == [bs.DeviceError, bs.SaveError]
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.slow
@pytest.mark.unsanitized
def test_a_process_that_is_killed_as_it_saves_leaves_the_last_checkpoint_whole(tmp_path):
    code = f"""
        import os, blockspread as bs
        from blockspread._checkpoint import shards
        mesh = bs.Mesh()
        model = bs.init({models.config()}).spread_on_devices(["cpu"], mesh=mesh, zero=3)
        bs.save_checkpoint({str(tmp_path)!r}, model, extra={{"save": 1}})
        if mesh.rank == 1:
            shards.folders.flush = lambda path: os.kill(os.getpid(), 9)
        bs.save_checkpoint({str(tmp_path)!r}, model, extra={{"save": 2}})
    """
    assert jobs.script(2, code)[0] != 0
    model = bs.init(models.config(), seed=1).spread_on_devices(["cpu"])
    assert bs.load_checkpoint(tmp_path, model) == {"save": 1}
    assert models.same_bits(model.state_dict(), bs.init(models.config()).state_dict())


def publish(shape, source, folder):
    model = shape.spread(source.load()).add_lora(r=2)
    train(model, bs.SGD(model, lr=0.5), source, [0])
    model.save_pretrained(folder / "model", max_shard_size="20kB")
    model.save_adapter(folder / "adapter")
    with pytest.raises((bs.DeviceError, bs.SaveError), match="could not save"):
        model.save_pretrained(folder / "model/config.json")
    return model.merge_adapter().state_dict()


@pytest.mark.parametrize("shape", [Shape(2, 2, zero=3), Shape(2, 1, "cuda", 1)], ids=str)
def test_a_model_and_an_adapter_are_saved_whole(on, shape, tmp_path):
    merged = on(shape, publish, source("gpt2"), tmp_path)[-1]
    assert not models.same_bits(merged, source("gpt2").load().state_dict())
    assert models.same_bits(bs.load(tmp_path / "model").state_dict(), merged)
    adapted = source("gpt2").load().load_adapter(tmp_path / "adapter").merge_adapter()
    assert models.same_bits(adapted.state_dict(), merged)
