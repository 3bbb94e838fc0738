"""A model's damaged files give a model that works, or one of our errors."""

import copy
import io
import json
import pickletools
import struct
import zipfile
import zlib

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.numpy import load_file, save_file

import blockspread as bs
from blockspread._checkpoint import training
from blockspread._io.pytorch_file import open_pytorch
from blockspread._runtime import generation_fields, generation_settings
from support import families, models
from support.fuzzing import INTEGERS, ODD_VALUES, damaged_json, rounds

pytestmark = pytest.mark.unsanitized

PART = "part-00000-of-00001.safetensors"
IDS = np.array([[1, 2, 1]])
GPT2 = {"model_type": "gpt2", "vocab_size": 9, "n_embd": 4, "n_head": 2, "n_layer": 1}
GPT2 |= {"n_positions": 16, "bos_token_id": 0, "eos_token_id": 0}
CONFIG_KEYS = [
    *("architectures", "dtype", "torch_dtype", "tie_word_embeddings", "id2label", "num_labels"),
    *("hidden_size", "head_dim", "num_hidden_layers", "rope_scaling", "rope_theta", "is_causal"),
    *("sliding_window", "use_sliding_window", "pad_token_id", "eos_token_id", "max_length"),
    *("dense_act_fn", "is_gated_act", "quantization_config", "force_bos_token_to_be_generated"),
    *("layer_types", "no_rope_layers", "mlp_only_layers", "problem_type", "num_local_experts"),
]


def fuzzed(path, count, keys=(), **additions):
    """Rewrites a JSON file for each round, and yields what it now holds."""
    original = json.loads(path.read_text()) | additions
    for rng in rounds(count):
        document = damaged_json(rng, original, keys)
        path.write_text(json.dumps(document))
        yield document


def config_of(name):
    task = families.task_of(name)
    config = bs.init({**families.FAMILIES[name][1], "vocab_size": 67}, task=task).config
    return config | ({"id2label": {"0": "a", "1": "b", "2": "c"}} if "classif" in task else {})


def try_config(outcomes, config, task):
    labels = None if task == "encoder" else [1] if task == "sequence-classification" else IDS
    model = None
    with outcomes.of(config, bs.CheckpointError, bs.PlacementError):
        model = bs.init(config, task=task, dtype="auto")
        family = model._state.definition.family
        json.dumps(family.saved_config(model._state.definition.ties))
    if model is None:
        return
    with outcomes.of(config, ValueError, TypeError, bs.OutOfMemoryError), model:
        # A size that falls back to its default makes a model too large for a test.
        if sum(map(np.prod, model._state.definition.shapes.values())) > 10**5:
            bs.plan(config, ["cpu"], task=task, max_memory="1GiB")
            return
        model.spread_on_devices(["cpu"])
        model(IDS) if labels is None else model.forward_backward(IDS, labels=labels)
        if task in ("causal-lm", "seq2seq"):
            model.generate(IDS, max_new_tokens=2)


@pytest.mark.parametrize(
    "name",
    [
        name if name in families.TRAINED else pytest.param(name, marks=pytest.mark.slow)
        for name in families.FAMILIES
    ],
)
def test_configs(outcomes, name):
    original = config_of(name)
    for rng in rounds(15):
        try_config(outcomes, damaged_json(rng, original, CONFIG_KEYS), families.task_of(name))
    outcomes.check()


@pytest.mark.slow
def test_each_field_that_transformers_has(outcomes):
    """Most of them are not in our tiny configs, so the test above never damages them."""
    common = transformers.PretrainedConfig().to_dict().keys()
    for name in {families.type_of(name): name for name in families.FAMILIES}.values():
        original, known = config_of(name), transformers.AutoConfig.for_model(families.type_of(name))
        fields = sorted({*known.to_dict(), *known.attribute_map} - common)
        for rng in rounds(10):
            rng.seed(f"{name} {rng.random()}")
            config = original | {rng.choice(fields): rng.choice(ODD_VALUES)}
            try_config(outcomes, config, families.task_of(name))
    outcomes.check()


@pytest.mark.parametrize("config", [GPT2, models.config(num_layers=1)], ids=["gpt2", "t5"])
def test_generation_configs(outcomes, config):
    model = bs.init(config).spread_on_devices(["cpu"])
    keys = [*generation_fields.DEFAULTS, "typical_p", "penalty_alpha", "_from_model_config"]
    for rng in rounds(80):
        search = rng.choice([{}, {"num_beams": 2}, {"do_sample": True, "top_p": 0.9}])
        original = {"max_length": 6, "decoder_start_token_id": 0, "eos_token_id": [2, 3], **search}
        model.generation_config = settings = damaged_json(rng, original, keys * 3)
        with outcomes.of(settings, ValueError, TypeError):
            found = model.generate(IDS)
            ids = getattr(found, "sequences", found).numpy()
            ordinary = ids[
                ids != generation_settings.filler(generation_settings.merge(settings, {}))
            ]
            assert ((ordinary >= 0) & (ordinary < config["vocab_size"])).all()
    outcomes.check()


def test_adapter_configs(outcomes, tmp_path):
    model = bs.init(GPT2).spread_on_devices(["cpu"])
    model.add_lora(r=2)
    model.save_adapter(tmp_path)
    keys = ["use_rslora", "modules_to_save", "bias", "lora_dropout", "init_lora_weights"]
    patterns = {"rank_pattern": {"c_attn": 2}, "alpha_pattern": {"h.0.attn.c_attn": 4}}
    for config in fuzzed(tmp_path / "adapter_config.json", 40, keys, **patterns):
        with outcomes.of(config, bs.CheckpointError, says=str(tmp_path)):
            model.load_adapter(tmp_path)
            model.train().forward_backward(IDS, labels=IDS)
    outcomes.check()


@pytest.mark.parametrize("in_parts", [False, True], ids=["whole", "in parts"])
def test_checkpoint_manifests(outcomes, tmp_path, in_parts):
    model = bs.init(GPT2, dtype="float16").spread_on_devices(["cpu"]).train()
    model.add_lora(r=2)
    optimizer = bs.AdamW(model)
    model.forward_backward(IDS, labels=IDS)
    optimizer.step()
    bs.save_checkpoint(tmp_path, model, optimizer, extra={"epoch": 1})
    additions = split_in_parts(tmp_path) if in_parts else {}
    for manifest in fuzzed(tmp_path / "checkpoint.json", 40, **additions):
        with outcomes.of(manifest, bs.CheckpointError, says=str(tmp_path)):
            bs.load_checkpoint(tmp_path, model, optimizer)
            model.forward_backward(IDS, labels=IDS)
            optimizer.step()
            json.dumps(training._describe_model(model._state))
    outcomes.check()


@pytest.mark.parametrize("in_parts", [False, True], ids=["whole", "in parts"])
def test_the_base_in_a_manifest(outcomes, tmp_path, monkeypatch, in_parts):
    """A checkpoint that is not refused gives the right weights."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)  # a damaged name may look like the hub's
    folder, path = tmp_path / "run", tmp_path / "run/checkpoint.json"
    bs.init(GPT2).save_pretrained(tmp_path / "base")
    model = bs.load(tmp_path / "base").add_lora(r=2).spread_on_devices(["cpu"])
    bs.save_checkpoint(folder, model, bs.AdamW(model))
    original = json.loads(path.read_text())
    original |= {"parts": split_in_parts(folder)["parts"]} if in_parts else {}
    for rng in rounds(60):
        # Each group of fields is damaged equally often, though the weights have most of them.
        manifest = copy.deepcopy(original)
        if keys := rng.choice([(), ("name", "revision", "task"), ("config",), ("weights",)]):
            manifest["base"] |= damaged_json(rng, {key: original["base"][key] for key in keys})
        else:
            manifest[rng.choice(["base", "parts", "version"])] = rng.choice(ODD_VALUES)
        path.write_text(json.dumps(manifest))
        other = bs.load(tmp_path / "base") if rng.random() < 0.3 else bs.init(GPT2, seed=1)
        with outcomes.of(manifest["base"], bs.CheckpointError, says=str(folder)), other:
            bs.load_checkpoint(folder, other.spread_on_devices(["cpu"]))
            assert models.same_bits(other.state_dict(), model.state_dict())
    outcomes.check()


def test_the_quantized_weights_of_a_checkpoint(outcomes, tmp_path):
    model = bs.init(GPT2, quantize={"*": "nf4", "*.mlp": "int8"}).spread_on_devices(["cpu"])
    bs.save_checkpoint(tmp_path, model)
    path, rows = tmp_path / "checkpoint.json", load_file(tmp_path / "quantized.safetensors")
    original = json.loads(path.read_text())
    del original["checksums"]  # which would refuse all the noise
    for rng in rounds(60):
        changes, noise = {}, {}
        if rng.random() < 0.7:
            changes = damaged_json(rng, {"quantization": original["quantization"]})
        else:
            name = rng.choice(sorted(rows))
            noise[name] = np.frombuffer(rng.randbytes(rows[name].size), np.uint8)
            noise[name] = noise[name].reshape(rows[name].shape)
        path.write_text(json.dumps(original | changes))
        save_file(rows | noise, tmp_path / "quantized.safetensors")
        with outcomes.of((changes, list(noise)), bs.CheckpointError, says=str(tmp_path)):
            bs.load_checkpoint(tmp_path, model)
            model.state_dict()
            model(IDS)
    outcomes.check()


def test_the_state_of_a_bitsandbytes_weight(outcomes, tmp_path):
    bs.init(GPT2, quantize="nf4").save_pretrained(tmp_path)
    tensors = {key: each.copy() for key, each in load_file(tmp_path / "model.safetensors").items()}
    name = "transformer.h.0.mlp.c_fc.weight"
    key, parts = f"{name}.quant_state.bitsandbytes__nf4", [k for k in tensors if k.startswith(name)]
    for rng in rounds(150):
        state, changes = json.loads(tensors[key].tobytes()), {}
        if rng.random() < 0.6:
            state = damaged_json(rng, state, ["nested_offset", "nested_blocksize"])
            changes[key] = np.frombuffer(json.dumps(state).encode(), np.uint8)
        else:
            shape = rng.choice([(), (0,), (1,), (16,), (32, 1), (8, 1), (1, 32), (2, 2, 2)])
            changes[rng.choice(parts)] = np.ones(
                shape, rng.choice(["u1", "i1", "i8", "f2", "f4", "?"])
            )
        save_file(tensors | changes, tmp_path / "model.safetensors")
        with outcomes.of((state, changes), bs.CheckpointError, says=str(tmp_path)):
            bs.spread_on_devices(tmp_path, ["cpu"])(IDS)
    outcomes.check()


def split_in_parts(folder):
    """Rewrites the tensors as one process of a mesh would, and returns the manifest's changes."""
    weights = load_file(folder / "weights.safetensors")
    tensors = {f"weights.{name}": each for name, each in weights.items()}
    tensors |= load_file(folder / "optimizer.safetensors")
    flat = {f"{name}@0": each.ravel() for name, each in tensors.items()}
    save_file(flat, folder / PART)
    shapes = {name: list(each.shape) for name, each in tensors.items()}
    contents = (folder / PART).read_bytes()
    checksums = {PART: {"bytes": len(contents), "crc32": [zlib.crc32(contents)]}}
    parts = {"count": 1, "shapes": shapes, "transposed": []}
    return {"version": 2, "parts": parts, "checksums": checksums}


def test_shard_indexes(outcomes, tmp_path):
    model = bs.init(models.config(num_layers=1, num_decoder_layers=1)).spread_on_devices(["cpu"])
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    for index in fuzzed(tmp_path / "model.safetensors.index.json", 15):
        with outcomes.of(index, bs.CheckpointError, says=str(tmp_path)):
            bs.plan(tmp_path, ["cpu"], max_memory="1GiB", workload=bs.Workload(1, 1))
            with bs.spread_on_devices(tmp_path, ["cpu"]) as loaded:
                assert models.same_bits(loaded.state_dict(), model.state_dict())
    outcomes.check()


def test_safetensors_headers(outcomes, tmp_path):
    bs.init(GPT2).spread_on_devices(["cpu"]).save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    whole = path.read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    for rng in rounds(100):
        entries = json.loads(whole[8:end])
        if rng.random() < 0.4:
            entries = damaged_json(rng, entries)
        else:  # the bytes still add up, so the library's own check passes
            name = rng.choice(sorted(entries.keys() - {"__metadata__"}))
            entry = entries.pop(name)
            count = int(np.prod(entry["shape"]))
            forms = [("F32", [count, *[1] * 40]), ("I32", entry["shape"]), ("BF16", [2, count])]
            entry["dtype"], entry["shape"] = rng.choice([*forms, ("F32", entry["shape"])])
            entries[rng.choice([name, name.partition(".")[2], "lm_head.weight", ""])] = entry
        header = json.dumps(entries).encode()
        path.write_bytes(len(header).to_bytes(8, "little") + header + whole[end:])
        with outcomes.of(header, bs.CheckpointError, says=str(tmp_path)):
            bs.spread_on_devices(tmp_path, ["cpu"]).close()
    outcomes.check()


def test_the_instructions_of_a_bin(outcomes, tmp_path):
    """Whole pickle opcodes change under a valid checksum, so the damage reaches our unpickler."""
    values, saved, path = torch.arange(12.0), io.BytesIO(), tmp_path / "pytorch_model.bin"
    torch.save({"a": values.view(3, 4).t(), "b": torch.nn.Parameter(values[2:])}, saved)
    with zipfile.ZipFile(saved) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    (name,) = (name for name in members if name.endswith("data.pkl"))
    starts = [at for _, _, at in pickletools.genops(members[name])]
    original = [members[name][a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]
    numbers = [b"\x8a\x09" + n.to_bytes(9, "little", signed=True) for n in INTEGERS[:-1]]
    others = [b"N", b"]", b"}", b")", b"(", b"t", b"R", b"Q", b"b", b"G" + struct.pack(">d", 1)]
    for rng in rounds(150):
        instructions = list(original)
        for _ in range(rng.choice([1, 1, 2, 3])):
            at = rng.randrange(len(instructions))
            is_number = instructions[at][:1] == b"K"
            new = rng.choice(numbers if is_number else [b"", *original, *others, *numbers])
            instructions[at : at + (is_number or rng.random() < 0.7)] = [new]
        with zipfile.ZipFile(path, "w") as archive:
            for member, data in {**members, name: b"".join(instructions)}.items():
                archive.writestr(member, data)
        with outcomes.of(instructions, bs.CheckpointError, says=str(path)):
            for tensor in open_pytorch(path).values():
                for piece in tensor.pieces() if tensor.shape else ():
                    assert np.isin(piece, values.numpy()).all()
    outcomes.check()
