"""Regression cases: odd inputs that a reader could crash on, hang on or misread."""

import json

import numpy as np
import pytest

import blockspread as bs
from blockspread._fit.config_file import read_file
from blockspread._fit.data import Layout, Pair, Tagged
from blockspread._util.sizes import parse_size
from support import models
from support.data_files import read_examples

LLAMA = {"model_type": "llama", "vocab_size": 9, "hidden_size": 4, "intermediate_size": 4}
LLAMA |= {"num_hidden_layers": 1, "num_attention_heads": 1}
TAGGER = models.config(architectures=["T5ForTokenClassification"])


def rewrite(path, change):
    contents = json.loads(path.read_text())
    change(contents)
    path.write_text(json.dumps(contents))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LLAMA | {"rms_norm_eps": 10**400}, "rms_norm_eps must be at least 0 and at most"),
        (LLAMA | {"initializer_range": 1e300}, "initializer_range must be"),
        (LLAMA | {"rope_scaling": {"type": "linear", "factor": 1e308}}, "factor must be"),
        (LLAMA | {"rope_theta": 1e-320}, "rope_theta must be positive"),
        (LLAMA | {"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
        (LLAMA | {"mlp_bias": "false"}, "mlp_bias must be true or false"),
        (models.config(is_gated_act="no"), "is_gated_act must be true or false"),
        (TAGGER | {"id2label": ["O", "B"]}, "id2label must map each class's number"),
        (TAGGER | {"id2label": {"O": 0, "B": 1}}, "id2label must map each class's number"),
    ],
)
def test_a_config(config, message):
    with pytest.raises(bs.CheckpointError, match=message):
        bs.init(config)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"length_penalty": -(10**400)}, "length_penalty must be"),
        ({"do_sample": "false"}, "do_sample must be true or false"),
        ({"pad_token_id": [0, 1]}, "pad_token_id must be an integer"),
    ],
)
def test_a_generation_setting(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        bs.init(LLAMA).generate([[1, 2, 3]], **settings)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rank_pattern": {"a{99999999999}": 2}}, "in its rank_pattern is not a pattern"),
        ({"alpha_pattern": 7}, "alpha_pattern must map modules to values"),
        ({"lora_alpha": 10**400}, "lora_alpha must be"),
        ({"modules_to_save": 7}, "modules_to_save must be a string"),
    ],
)
def test_an_adapters_config(tmp_path, changes, message):
    model = bs.init(LLAMA).spread_on_devices(["cpu"])
    model.add_lora(r=2)
    model.save_adapter(tmp_path)
    rewrite(tmp_path / "adapter_config.json", lambda config: config.update(changes))
    with pytest.raises(bs.CheckpointError, match=message):
        model.load_adapter(tmp_path)


@pytest.mark.parametrize(
    "changes", [{"frozen": ["a", 1]}, {"loss_scale": {"scale": 10**400, "good_steps": 0}}]
)
def test_a_manifest(tmp_path, changes):
    model = bs.init(LLAMA).spread_on_devices(["cpu"])
    bs.save_checkpoint(tmp_path, model)
    rewrite(tmp_path / "checkpoint.json", lambda manifest: manifest["model"].update(changes))
    with pytest.raises(bs.CheckpointError, match="is damaged.* must be"):
        bs.load_checkpoint(tmp_path, model)


@pytest.mark.parametrize("weight_map", [5, [1]])
def test_a_plan_passes_over_a_damaged_index(tmp_path, weight_map):
    (tmp_path / "config.json").write_text(json.dumps(models.config()))
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert "the config alone" in str(bs.plan(tmp_path, ["cpu"], max_memory="1GiB"))


def test_a_config_and_an_index_that_were_saved_on_windows(tmp_path):
    model = bs.init(LLAMA).spread_on_devices(["cpu"])
    model.save_pretrained(tmp_path, max_shard_size=400)
    for name in ("config.json", "model.safetensors.index.json"):
        text = (tmp_path / name).read_text()
        (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
    assert models.same_bits(
        bs.spread_on_devices(tmp_path, ["cpu"]).state_dict(), model.state_dict()
    )


def test_embeddings_of_endless_empty_rows_are_not_compared():
    empty = np.empty((2**58, 0), np.float32)
    with pytest.raises(bs.CheckpointError, match="shared.weight is float32"):
        bs.load({"shared.weight": empty, "lm_head.weight": empty}, config=models.config())


@pytest.mark.parametrize(
    ("device_map", "message"),
    [(np.ones(2), "device_map must be"), ({"": "cpu@1"}, 'their names have no "@"')],
)
def test_a_device_map(device_map, message):
    with pytest.raises(ValueError, match=message):
        bs.plan(LLAMA, device_map=device_map, max_memory="1GiB")


@pytest.mark.parametrize("size", ["1\u212a", "1" * 10**6 + "x", "1" + " " * 10**6 + "x"], ids=len)
def test_a_size(size):
    with pytest.raises(ValueError, match="the cap must be bytes or a size"):
        parse_size("the cap", size)


def test_a_long_run_of_carriage_returns(tmp_path):
    (tmp_path / "t.jsonl").write_bytes(b"\r" * 10**6 + b'["a", "b"]\r\r\n["c", "d"]\n')
    found = read_examples(tmp_path / "t.jsonl", Layout("seq2seq"), "train")
    assert found[1] == Pair(f"{tmp_path}/t.jsonl, line 2", "c", "d")


@pytest.mark.parametrize(
    "cell", ["['a'," + "-" * 10**4 + "1,'b']", "['a'" + "+'a'" * 10**4 + "]"], ids=len
)
def test_a_cell_that_is_too_deep_for_pythons_parser_is_one_word(cell):
    found = read_examples([(cell, "O")], Layout("token-classification"), "train")
    assert found == [Tagged("train[0]", [cell], ["O"])]


def test_a_folder_is_still_found_from_another_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bs.init(LLAMA).spread_on_devices(["cpu"]).save_pretrained("model")
    (tmp_path / "model" / "generation_config.json").write_text('{"num_beams": 3}')
    model = bs.load("model")
    monkeypatch.chdir(tmp_path / "model")
    assert model.generation_config == {"num_beams": 3}


def test_an_arrow_file_whose_offsets_point_outside_it(tmp_path):
    arrow = pytest.importorskip("pyarrow")
    table, path = arrow.table({"text": ["abc", "defg"]}), tmp_path / "t.arrow"
    with arrow.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table)
    offsets, wrong = (np.int32([0, middle, 7]).tobytes() for middle in (3, 2**30))
    path.write_bytes(path.read_bytes().replace(offsets, wrong))
    with pytest.raises(ValueError, match=r"t\.arrow could not be read"):
        read_examples(path, Layout("causal-lm"), "train")


def test_a_character_beyond_unicode_in_a_file_of_options(tmp_path):
    (tmp_path / "run.yaml").write_text(r'model: "\UFFFFFFFF"')
    with pytest.raises(ValueError, match="not valid YAML"):
        read_file(tmp_path / "run.yaml")


def test_an_experts_adapter_of_rank_one_is_saved(tmp_path):
    """Only at this rank is PEFT's layout of a factor a strided view of ours."""
    config = LLAMA | {"model_type": "mixtral", "num_key_value_heads": 1}
    model = bs.init(config).add_lora(r=1, target_parameters=["down_proj"])
    optimizer = bs.SGD(model.spread_on_devices(["cpu"]), lr=1.0)
    model.forward_backward([[1, 2, 3]], labels=[[1, 2, 3]])
    optimizer.step()
    model.save_adapter(tmp_path)
    again = bs.init(config).load_adapter(tmp_path).spread_on_devices(["cpu"])
    assert models.same_bits(again.state_dict(), model.state_dict())
