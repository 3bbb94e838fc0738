"""An unknown name gets a suggestion only if a known one is close."""

import re

import pytest

from blockspread import cli
from blockspread._util.arguments import suggestion

TYPOS = {
    "--learning-rat": "--learning-rate",
    "--learing_rate": "--learning-rate",
    "--learningrate": "--learning-rate",
    "--LR": "--lr",
    "--epoch": "--epochs",
    "--num-train-epoch": "--num-train-epochs",
    "--bacth-size": "--batch-size",
    "--batchSize": "--batch-size",
    "--ouput-dir": "--output-dir",
    "--output": "--output-dir",
    "--device": "--devices",
    "--quantise": "--quantize",
    "--max-seq-lenght": "--max-seq-length",
    "--gradient-accumulation": "--gradient-accumulation-steps",
    "--gradient-checkpoint": "--gradient-checkpointing",
    "--lora-target-module": "--lora-target-modules",
    "--warmup-step": "--warmup-steps",
    "--train-max-samples": "--max-train-samples",
    "--use-pfet": "--use-peft",
    "--load-in-4bits": "--load-in-4bit",
    "-seed": "--seed",
}
# Flags of transformers, TRL, LLaMA-Factory, Axolotl and llama.cpp that are no typos of ours.
FAR = """--hub-token --hub-private-repo --local_rank --label_names --eval_delay --eval_packing --fp8
    --length_column_name --sortish_sampler --full_determinism --loss_type --pad_token --top-p
    --logging_first_step --save_safetensors --max_position --wandb_project --sample_packing
    --micro_batch_size --mask_history --n-gpu-layers --temperature --max --debug --verbose"""


@pytest.fixture
def refusal(capsys):
    def run(*words):
        with pytest.raises(SystemExit, match="2"):
            cli.main(words)
        return capsys.readouterr().err

    return run


def test_a_typo_gets_the_flag_that_was_meant(refusal):
    said = refusal("finetune", "model", *(f"{flag}=1" for flag in TYPOS))
    assert dict(re.findall(r"(\S+): Did you mean '(\S+)'", said)) == TYPOS


def test_a_far_flag_gets_no_suggestion(refusal):
    assert "Did you mean" not in refusal("finetune", "model", *FAR.split())
    assert "Did you mean" not in refusal("generate", "m", "t", "--lora", "--min-p", "--stream")


def test_another_tools_flags_each_get_a_pointer(refusal):
    said = refusal("plan", "m", "--adapter=a", "--dataset_name=b", "--deepspeed=c")
    assert said.splitlines()[-3:] == [
        "  --adapter: to train an adapter further, pass its folder as the model",
        "  --dataset_name: save the examples in a file, and pass --train FILE",
        "  --deepspeed: leave it out, or under mpiexec pass --zero 2",
    ]


def test_stray_words_get_a_hint(refusal):
    assert "Put a text in quotes" in refusal("generate", "model", "Good", "morning")
    assert "commas" in refusal("finetune", "model", "--lora_target_modules", "q_proj", "v_proj")


@pytest.mark.parametrize(
    ("word", "known", "meant"),
    [
        ("Text", ["test", "text"], "text"),
        ("ln_f", ["transformer.ln_f", "transformer.wte"], "transformer.ln_f"),
        ("weight", ["head.weight", "norm.weight"], None),
        ("question", ["instruction", "output"], None),
        ("train.csv", ["test.csv"], None),
        ("de", ["en", "da"], None),
        ("*", ["-", "a"], None),
    ],
)
def test_other_names_follow_the_same_rule(word, known, meant):
    assert suggestion(word, known) == (f" Did you mean {meant!r}?" if meant else "")
