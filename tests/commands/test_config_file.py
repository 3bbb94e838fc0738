"""A file of options, and the options of other tools."""

import ast
import dataclasses
import json
import re
import shlex

import pytest

import blockspread as bs
from blockspread import cli
from blockspread._fit import flags
from blockspread._fit.config_file import read_call
from blockspread._fit.foreign import FOREIGN, PEFT_DEFAULTS
from blockspread._fit.options import DEFAULTS, NAMES, SHORTHANDS, read_options
from support import tuning

RECIPE = """\
### model
model_name_or_path: tiny
torch_dtype: bfloat16
model-revision: 0123456
load_in_4bit: true
use_peft: true
lora_target_modules:
- q
- v
config_overrides: {dropout_rate: 1e-2, feed_forward_proj: "1", is_gated_act: False}

### data
train_file: train.jsonl  # beside the model
source_lang: no
label_list: yes, no
max_length: 2_048

### training
learning_rate: 1e-4
num_train_epochs: 2
warmup_ratio: .1
bf16: True
devices: [cpu, 0]
do_eval: false
eval_strategy: no
save_strategy: "no"
push_to_hub: false
resume_from_checkpoint: null
report_to: none
output_dir: 2024
"""
MEANT = {
    "dtype": "bfloat16",
    "revision": "0123456",
    "quantize": "nf4",
    **PEFT_DEFAULTS,
    "lora_target_modules": ["q", "v"],
    "config_overrides": {"dropout_rate": 0.01, "feed_forward_proj": "1", "is_gated_act": False},
    "source_lang": "no",
    "label_list": ["yes", "no"],
    "max_seq_length": 2048,
    "learning_rate": 0.0001,
    "num_train_epochs": 2.0,
    "warmup_ratio": 0.1,
    "devices": ["cpu", "0"],
    "save_steps": 0,
    "report_to": [],
    "output_dir": "2024",
}
BASE = "model: m\ntrain: t\noutput_dir: o\n"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text, name="run.yaml", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return name

    return write


def changed(options):
    return {name: v for name, v in vars(options).items() if v != DEFAULTS[name]}


def from_flags(line):
    return changed(read_options(flags.read_flags(cli._parse(["finetune", *shlex.split(line)]))))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_means_what_it_does_to_trl(write, encoding):
    path = write(RECIPE.replace("\n", "\r\n"), encoding=encoding)
    model, train, eval, options = read_call(None, None, None, path, {})
    assert (model, train, eval, changed(options)) == ("tiny", "train.jsonl", None, MEANT)
    assert from_flags(f"--config {path}") == MEANT


def test_options_that_cannot_change_the_run_are_accepted(write):
    stored = """attn_implementation: flash_attention_2
gradient_checkpointing_kwargs: {use_reentrant: false}
remove_unused_columns: true
dataset_num_proc: 12
log_level: info
max_steps: -1
optim: paged_adamw_32bit
"""
    line = "--torch_compile --dataloader_num_workers 4 --padding_free True --max_steps -1"
    assert from_flags(f"--config {write(BASE + stored)} {line}") == {"output_dir": "o"}


def test_json_may_have_tabs_and_numbers_in_quotes(write):
    stored = {"model": "m", "train": "t", **MEANT, "learning_rate": "1e-4"}
    assert from_flags("--config " + write(json.dumps(stored, indent="\t"), "a.JSON")) == MEANT


@pytest.mark.parametrize(
    ("stored", "line", "arguments", "expected"),
    [
        ("lr: 1", "--learning-rate 5e-5", {"learning_rate": 5e-5}, {}),
        ("learning_rate: 1", "--lr 2", {"lr": 2}, {"learning_rate": 2}),
        ("shuffle: false", "--shuffle", {"shuffle": True}, {}),
        ("packing: true", "--packing False", {"packing": None}, {}),
        ("bf16: true", "--dtype float32", {"dtype": "float32"}, {"dtype": "float32"}),
        ("dtype: bfloat16", "--fp16", {"fp16": True}, {"dtype": "float16"}),
        ("dtype: bfloat16", "--no-bf16", {"bf16": False}, {}),
        ("fp16: true", "--bf16=false", {"bf16": False}, {"dtype": "float16"}),
        ("load_in_8bit: true", "--quantize nf4", {"quantize": "nf4"}, {"quantize": "nf4"}),
        ("warmup_ratio: 0.1", "--warmup-steps 3", {"warmup_steps": 3}, {"warmup_steps": 3}),
        ("warmup_steps: 3", "--warmup_steps .1", {"warmup_steps": 0.1}, {"warmup_ratio": 0.1}),
        ("warmup_steps: 0.1", "--warmup-steps 3", {"warmup_steps": 3}, {"warmup_steps": 3}),
        ("max_steps: 9", "--epochs 3", {"epochs": 3}, {}),
        ("epochs: 9", "", {"max_steps": None}, {"num_train_epochs": 9}),
        ("eval_strategy: epoch", "--eval-steps 2", {"eval_steps": 2}, {"eval_steps": 2}),
        ("eval_steps: 2", "--eval_strategy epoch", {"eval_strategy": "epoch"}, {}),
        ("eval_steps: 2", "--eval_strategy steps", {"eval_strategy": "steps"}, {"eval_steps": 2}),
        ("lora_r: 4", "--use_peft", {"use_peft": True}, PEFT_DEFAULTS | {"lora_r": 4}),
        ("use_peft: true\nlora_alpha: 2", "--no-use-peft", {"use_peft": False}, {}),
        ("use_peft: true", "--use_peft false", {"lora_r": None}, {}),
        (
            "offload: weights",
            "--offload optimizer",
            {"offload": "optimizer"},
            {"offload": ["optimizer"]},
        ),
    ],
)
def test_an_argument_wins_over_the_file(write, stored, line, arguments, expected):
    path, expected = write(BASE + stored), {"output_dir": "o", **expected}
    assert changed(read_call(None, None, None, path, arguments)[3]) == expected
    if line:
        assert from_flags(f"{line} --config {path}") == expected


def test_the_calls_model_and_data_win_too(write):
    path = write("model_name_or_path: m\ntrain_file: t\nvalidation_file: e")
    assert read_call("a", [], None, path, {})[:3] == ("a", [], "e")
    assert read_call(None, None, None, path, {"do_eval": False})[:3] == ("m", "t", None)
    assert read_call(None, None, "e", write(BASE + "do_eval: no"), {})[2] == "e"
    with pytest.raises(TypeError, match="fit needs train"):
        read_call("m", None, None, write("seed: 1"), {})


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yml", "lr: 1\nlr: 2", "a.yml: lr is given twice"),
        ("a.yml", "max-steps: 1\nmax_steps: 1", "a.yml: max_steps is given twice"),
        ("a.yml", "quantize: {a: nf4, a: fp4}", "a.yml: a is given twice"),
        ("a.json", '{"lr": 1, "lr": 2}', "a.json: lr is given twice"),
        (
            "a.yml",
            "lr: 1\nlearning_rate: 2",
            r"different values.*\(a.yml sets lr and learning_rate",
        ),
        ("a.yml", "lora_alpha: 2", r"no effect without --lora-r \(a.yml sets lora_alpha\)"),
        ("a.yml", "learning_rat: 1", "a.yml: .* 'learning_rat'. Did you mean 'learning_rate'"),
        ("a.yml", "lr: 0,1", "a.yml: lr must be a number, not '0,1'"),
        ("a.yml", "packing: maybe", "a.yml: packing must be True or False"),
        ("a.yml", "stage: sft\nseed: 1.5", "a.yml: stage is not an option.*\na.yml: seed must be"),
        ("a.yml", "train: [a.csv, b.csv]", "a.yml: train must be one name or path"),
        ("a.yml", "train: !include b.yml", "a.yml: line 1 has the tag !include"),
        ("a.yml", "lr: 1\n\tseed: 2", "a.yml: it is not valid YAML: .*line 2"),
        ("a.yml", "lr: 1\n---\nlr: 2", "a.yml: it is not valid YAML: expected a single document"),
        ("a.yml", "freeze: &a [*a]", "a.yml: maximum recursion"),
        ("a.yml", "lr=1", "a.yml: it must map options to values"),
        ("a.json", '{"lr": 1,}', "a.json: it is not valid JSON: .*line 1"),
        ("a.yml", "# nothing yet", "a.yml: it is empty"),
        ("config.json", '{"model_type": "t5"}', "config.json: it is a model's config"),
    ],
)
def test_a_faulty_file_is_named_with_its_key(write, capsys, name, text, message):
    for command in ("finetune", "plan"):
        assert cli.main([command, "--config", write(text, name)]) == 1
        assert re.search(message, capsys.readouterr().err)


def test_config_is_a_path_that_exists(tmp_path):
    with pytest.raises(TypeError, match="changed with config_overrides"):
        read_call("m", "t", None, {"dropout": 0}, {})
    with pytest.raises(ValueError, match="absent.yaml cannot be read"):
        read_call("m", "t", None, tmp_path / "absent.yaml", {})


def test_a_run_and_its_plan_are_the_same_from_a_file_as_from_flags(write, tmp_path, capsys):
    tuning.save_model(tmp_path / "tiny", "seq2seq")
    write("".join(json.dumps(pair) + "\n" for pair in tuning.pairs(6)), "t.jsonl")
    path = write(
        "model: tiny\ntrain: t.jsonl\ndevices: cpu,cpu\nlr: 1e-2\nbatch-size: 2\nlora_rank: 2\n"
        "max_memory: {'cpu:0': 1GiB, 'cpu:1': 1GiB}\n"
    )
    line = "tiny --train t.jsonl --devices cpu,cpu --lr 0.01 --batch-size 2 --lora-r 2"
    line += " --max-memory 1GiB"

    def results(folder, *words):
        for command in ("plan", "finetune"):
            assert cli.main([command, *words, "--json", "--output-dir", folder]) == 0
            found = json.loads(capsys.readouterr().out)
            yield found.get("history", found)

    plan, history = results("a", "--config", path)
    assert [plan, history] == [*results("b", *line.split())]
    assert bs.fit(config=path, quiet=True).history == history


def test_the_flags_of_a_trl_command_mean_the_same():
    line = """--model_name_or_path m --train_file t --output_dir o --max_length 64 --use_peft
        --load_in_4bit --bnb_4bit_quant_type nf4 --lora_r 8 --lora_modules_to_save lm_head
        --dataset_text_field body --assistant_only_loss --eval_strategy steps --eval_steps 5
        --gradient_checkpointing True --bf16 False --do_train"""
    assert from_flags(line) == {
        **PEFT_DEFAULTS,
        **{"output_dir": "o", "max_seq_length": 64, "quantize": "nf4", "lora_r": 8},
        **{"lora_modules_to_save": ["lm_head"], "source_column": "body", "eval_steps": 5},
        "gradient_checkpointing": True,
    }


@pytest.mark.slow
def test_use_peft_and_load_in_4bit_have_trls_defaults():
    trl = pytest.importorskip("trl")
    theirs = {each.name: each.default for each in dataclasses.fields(trl.ModelConfig)}
    assert PEFT_DEFAULTS.items() <= theirs.items()
    assert SHORTHANDS["load_in_4bit"][1] == theirs["bnb_4bit_quant_type"]


def test_each_foreign_option_is_translated_or_refused_with_advice_that_is_accepted():
    assert FOREIGN.keys().isdisjoint({*NAMES, *SHORTHANDS})
    for name, foreign in FOREIGN.items():
        if foreign.is_ignored:
            continue
        with pytest.raises(ValueError, match=f"^{name} .* here; ") as caught:
            read_options({name: "other"})
        advised = dict(re.findall(r'\b([a-z_]+)=("[^"]*"|\w+)', str(caught.value)))
        assert advised or "leave it out" in foreign.advice or name == "adapter"
        read_options({key: ast.literal_eval(value) for key, value in advised.items()})
        for meant in foreign.translations.values():
            read_options({"lora_r": 1, **meant})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--eval_strategy steps", "pass --eval-steps 500"),
        ("--eval_strategy epoch --eval_steps 5", "give eval_steps different values"),
        ("--use_peft false --lora_r 4", "give lora_r different values"),
        ("--assistant_only_loss False", "pass --train-on-prompt"),
        (
            "--save_strategy best --push_to_hub",
            "pass --load-best-model-at-end\n.*upload the output",
        ),
    ],
)
def test_a_foreign_value_that_would_mean_something_else_is_refused(capsys, line, message):
    assert cli.main(["finetune", "m", *line.split()]) == 1
    assert re.search(message, capsys.readouterr().err)


def test_a_flag_replaces_a_value_that_the_file_may_not_have(tmp_path):
    (tmp_path / "run.yaml").write_text("save_strategy: best\nnum_train_epochs: 2\nbatch_size: 2")
    model = tuning.save_model(tmp_path / "model", "seq2seq")
    options = {"config": tmp_path / "run.yaml", "output_dir": tmp_path / "out"}
    tuning.fit(model, tuning.pairs(5), save_strategy="epoch", **options)
    assert sorted(each.name[-1] for each in tmp_path.glob("out/checkpoint-*")) == ["3", "6"]


def test_a_second_data_file_replaces_the_first_with_a_warning(capsys):
    cli.main(["finetune", "model", "--train", "a.csv", "--train-file", "b.csv"])
    assert "--train-file takes one file, so only b.csv is used" in capsys.readouterr().err
