"""Damaged files of settings are read, or refused with an error that is meant for the user."""

import json

import pytest
import yaml

import blockspread as bs
from blockspread._fit.config_file import read_call
from blockspread._fit.options import NAMES, SHORTHANDS
from blockspread._runtime import generation_fields
from blockspread._tokenizer import chat_template_of
from blockspread._tokenizer_loading import with_settings
from support import chats, job_scenarios
from support.fuzzing import ODD_VALUES, damaged_bytes, damaged_json, rounds

pytestmark = pytest.mark.unsanitized

OPTIONS = {"model": "m", "train": "t.jsonl", "learning_rate": 1e-4, "lora_r": 2, "bf16": True}
OPTIONS |= {"target_modules": ["a"], "config_overrides": {"a": 1}, "devices": ["cpu", 0]}
YAML = ["&a ", "*a", "<<: *a\n", "!!binary ", "!x ", "? ", "- ", ": ", "---\n", "~", "%YAML 9\n"]
YAML += [*"\n\t\"'[]{}#|\0\ufeff", "[" * 2000, "9" * 5000, '"\\ud800"', '"\\UFFFFFFFF"']
YAML += ["a: &b [*b]\n"]
JINJA = ["{{", "}}", "{%", "%}", "{% endfor %}", "{% break %}", "m.content", "m.role", " | upper"]
JINJA += ["{{ m.content[:1] }}", "{{ m.content * 2 }}", "{{ messages }}", "{{ loop.index }}", "\n"]
JINJA += ["{{ m.content[::-1] }}", "{{ eos_token }}", "{{ strftime_now('%') }}", "{{ 1 / 0 }}"]
JINJA += ["{% generation %}", "{{ m.content | tojson }}", "{{ m.content | replace('0', '7') }}"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return job_scenarios.prepare(tmp_path_factory.mktemp("jobs")) / "model"


def test_the_values_in_a_file_of_options(outcomes, tmp_path):
    keys = sorted({*NAMES, *SHORTHANDS})
    for rng in rounds(150):
        options = damaged_json(rng, OPTIONS) if rng.random() < 0.3 else dict(OPTIONS)
        options[rng.choice(keys)] = rng.choice(ODD_VALUES)
        path = tmp_path / rng.choice(["run.json", "run.json", "run.yaml"])
        path.write_text(json.dumps(options))  # which is also YAML
        with outcomes.of((path.name, options), ValueError, TypeError):
            read_call(None, None, None, path, {})
    outcomes.check()


def test_the_bytes_of_a_file_of_options(outcomes, tmp_path):
    files = {"run.yaml": yaml.dump(OPTIONS), "run.json": json.dumps(OPTIONS)}
    for rng in rounds(100):
        path = tmp_path / rng.choice(["run.json", "run.yaml", "run.yaml"])
        path.write_bytes(damaged_bytes(rng, files[path.name].encode(), [*map(str.encode, YAML)]))
        with outcomes.of(path.read_bytes(), ValueError, says=str(path)):
            read_call("model", "train.jsonl", None, path, {})
    outcomes.check()


def test_quantization_configs(outcomes, folder):
    original = {"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False}
    original |= {"bnb_4bit_quant_type": "nf4", "llm_int8_skip_modules": ["lm_head", "mlp"]}
    keys = ["bnb_4bit_use_double_quant", "bnb_4bit_compute_dtype", "llm_int8_has_fp16_weight"]
    config = json.loads((folder / "config.json").read_text())
    for rng in rounds(60):
        fields = damaged_json(rng, original, keys)
        options = rng.choice(
            [
                {"quantization_config": fields},
                {"config": config | {"quantization_config": fields}},
                {"quantize": damaged_json(rng, {"*": "nf4", "*.mlp.*": "int8", "lm_head": None})},
            ]
        )
        with outcomes.of(options, ValueError, TypeError):
            bs.spread_on_devices(folder, ["cpu"], **options)([[1, 2]])
    outcomes.check()


def test_a_generation_config_file(outcomes, folder, tmp_path):
    path = chats.save_model(tmp_path, hidden_size=4, num_hidden_layers=1) / "generation_config.json"
    original = {"max_length": 5, "eos_token_id": [2, 3], "stop_strings": ["one"], "pad_token_id": 0}
    tokenizer, keys = bs.load_tokenizer(folder), sorted(generation_fields.DEFAULTS)
    for rng in rounds(30):
        settings = damaged_json(rng, original) if rng.random() < 0.3 else dict(original)
        settings[rng.choice(keys)] = rng.choice(ODD_VALUES)
        path.write_text(json.dumps(rng.choice([*[settings] * 9, rng.choice(ODD_VALUES)])))
        with outcomes.of(settings, ValueError, TypeError), bs.load(tmp_path) as model:
            model.spread_on_devices(["cpu"])
            answers = model.generate_batch([[5, 6], [7]], tokenizer=tokenizer, max_new_tokens=2)
            assert all(0 < len(each) <= 2 for each in answers)
    outcomes.check()


def test_chat_templates(outcomes, folder):
    """The turns that are found lie in order, within the text that transformers renders."""
    tokenizer = bs.load_tokenizer(folder)
    messages, pieces = chats.chat("say one", "one", "say two", "two"), [*map(str.encode, JINJA)]
    for rng in rounds(30):
        source = rng.choice(sorted(chats.TEMPLATES.values()))
        starts = [at for at in range(len(source)) if source.startswith(("{{", "{%"), at)]
        at = rng.choice(starts)
        whole = source[:at] + rng.choice(JINJA) + source[at:]
        broken = damaged_bytes(rng, source.encode(), pieces).decode(errors="replace")
        with outcomes.of(source := rng.choice([whole, whole, broken]), ValueError):
            template = chat_template_of(with_settings(tokenizer, chat_template=source))
            text, turns = template.find_turns(messages)
            borders = [0, *(at for turn in turns for at in turn[1:]), len(text)]
            assert (len(turns), borders) == (2, sorted(borders))
    outcomes.check()
