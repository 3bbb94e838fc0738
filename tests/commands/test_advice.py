"""Each message's advice is taken from its text and followed, and the command then succeeds."""

import io
import json
import re
import shlex
import shutil
from typing import NamedTuple

import pytest

import blockspread as bs
from blockspread import cli
from blockspread._fit import flags
from blockspread._fit.options import SPECS, resolve
from support import tuning

pytestmark = pytest.mark.filterwarnings("always::blockspread.Warning")

LONG = " ".join(tuning.DIGITS * 2)
FILES = {
    "pairs.json": json.dumps(tuning.pairs(4)),
    "long.json": json.dumps([[LONG, "one"]]),
    "chats.json": json.dumps(
        [
            {
                "messages": [
                    {"role": "user", "content": "one"},
                    {"role": "assistant", "content": "two"},
                ]
            }
        ]
    ),
    "mixed.csv": "text,label\none,1\ntwo,good\n",
    "unlabelled.csv": "text,label\none,-1\ntwo,0\nsix,1\n",
    "one-class.csv": "text,label\none,good\n",
    "tags.json": json.dumps([["one two", "O 1"]]),
    "turns.jinja": "{% for m in messages %}{{ m.content }} </s> {% endfor %}",
}
# A copy of a model with changes to one of its files; None deletes the file.
COPIES = {
    "gptq": ("gpt", "config.json", {"quantization_config": {"quant_method": "gptq"}}),
    "headed": ("gpt", "config.json", {"architectures": ["GPT2ForQuestionAnswering"]}),
    "sampler": ("gpt", "generation_config.json", {"do_sample": True}),
    "picky": ("gpt", "generation_config.json", {"encoder_repetition_penalty": 2}),
    "mute": ("gpt", "tokenizer.json", None),
    "instruct": ("gpt", "tokenizer_config.json", {"chat_template": FILES["turns.jinja"]}),
}


class Case(NamedTuple):
    command: str
    # Finds the advice in the message. Its group has the flags to add.
    advice: str
    # What only the user can choose, such as a file, after the last flag.
    choice: str = ""
    # For advice to leave something out or to replace it: the old words and the new.
    swap: tuple[str, str] = ("", "")


PAIRS = "--train pairs.json"
GPT, T5 = f"finetune gpt {PAIRS}", f"finetune t5 {PAIRS}"
CLASSIFY = "finetune gpt --task sequence-classification --train"
ORIGINAL = "made from, with (--quantize nf4) or --quantize int8"
CASES = [
    # The model.
    Case("generate gptq one", ORIGINAL, swap=("gptq", "gpt")),
    Case("generate model.gguf one", ORIGINAL, swap=("model.gguf", "gpt")),
    Case("plan gptq", ORIGINAL, swap=("gptq", "gpt")),
    Case(f"finetune gptq {PAIRS} --lora-r 2", ORIGINAL, swap=("gptq", "gpt")),
    Case("""plan gpt --quantize '{"quant_method": "awq"}'""", "use (--quantize nf4) or"),
    Case(
        "generate gpt/config.json one", "pass the folder that holds it()", swap=("/config.json", "")
    ),
    Case("generate headed one", "pass a (task): 'causal-lm'", "causal-lm"),
    Case(
        "generate gpt one --quantize "
        """'{"load_in_4bit": true, "bnb_4bit_compute_dtype": "float16"}'""",
        "pass (--dtype float16) as well",
    ),
    Case(f"{GPT} --quantize nf4", r"pass (--lora-r \d+)"),
    Case(f"plan gpt {PAIRS} --quantize nf4", r"pass (--lora-r \d+)"),
    Case(f"plan gpt {PAIRS} --quantize nf4", "or (--optim none) for inference"),
    Case("plan t5 --task encoder --seq-len 4", "needs (--optim none)"),
    # The tokenizer.
    Case(f"finetune mute {PAIRS}", "pass (--tokenizer)", "gpt"),
    Case("generate mute one", "pass (--tokenizer)", "gpt"),
    Case(f"plan gpt/config.json {PAIRS}", "needs (--tokenizer)", "gpt"),
    Case(f"{GPT} --tokenizer larger --source-prefix 'ten '", "pass (--resize-token-embeddings)"),
    Case(
        "finetune gpt --train chats.json", "pass (--chat-template) with a Jinja file", "turns.jinja"
    ),
    Case("chat gpt", "pass (--chat-template) with a Jinja file", "turns.jinja"),
    Case("generate gpt one --chat", "pass (--chat-template) .* or with a model", "instruct"),
    # Generation.
    Case("generate instruct one", "pass (--chat)"),
    Case("generate instruct one --no-chat --system two", "pass (--chat)"),
    Case("chat t5", "with blockspread generate()", swap=("chat t5", "generate t5 one")),
    Case(f"generate gpt '{LONG}'", "pass (--truncation)"),
    Case(f"generate instruct '{LONG}' --chat", "pass (--truncation)"),
    Case("generate gpt 'one two six' --max-new-tokens 15", "pass (--truncation)"),
    Case("generate gpt 'one two six' --max-length 3", "pass (--truncation)"),
    Case(f"generate gpt '{'one ' * 15}' eos_token_id=[]", "pass (--truncation) to leave"),
    Case("generate t5 one eos_token_id=[]", r"pass (--max-new-tokens \d+)"),
    Case("generate gpt one --top-p 0.5", "pass (--do-sample)"),
    Case("generate sampler one --num-beams 2", "pass (--num-beams 1)"),
    Case("generate sampler one --temperature 0", "(--no-do-sample) is greedy"),
    Case(
        "generate gpt one num_return_sequences=2 --num-beams 2",
        "or pass (num_return_sequences=1)",
    ),
    Case("generate picky one", "pass (encoder_repetition_penalty=None)"),
    # The options of a run.
    Case(f"{T5} --momentum 0.9", "without (--optim sgd)"),
    Case(f"{T5} --optim sgd --adam-beta1 0.5", "without (--optim adamw)"),
    Case(f"{T5} --lora-alpha 2", "without (--lora-r)", "2"),
    Case(
        f"{T5} --max_length 64",
        r"leave it out, and pass (--max-source-length 64)",
        swap=("--max_length 64", ""),
    ),
    Case(f"{T5} --save-adapter-only", "without (--lora-r)", "2"),
    Case(f"{T5} --line-by-line", "leave it out()", swap=("--line-by-line", "")),
    Case(
        f"{T5} --warmup-steps 1 --warmup-ratio 0.1",
        "pass one of them()",
        swap=("--warmup-steps 1", ""),
    ),
    Case(f"{T5} --eval pairs.json --eval_strategy steps", r"pass (--eval-steps \d+)"),
    Case(f"{T5} --predict-with-generate", "needs (--eval)", "pairs.json"),
    Case(f"{T5} --load-best-model-at-end", "or (--validation-split-percentage)", "50"),
    Case(
        f"{T5} --eval pairs.json --metric-for-best-model bleu --max-target-length 8",
        "needs (--predict-with-generate)",
    ),
    Case("finetune t5 --train long.json --max-source-length 8", "see (--max-source-length)", "32"),
    # Labels.
    Case(f"{CLASSIFY} mixed.csv", r"pass (--problem-type \w+)"),
    Case(f"{CLASSIFY} unlabelled.csv", r"pass (--label-list=\S+)"),
    Case(f"{CLASSIFY} one-class.csv", "with (--label-list)", "good,bad"),
    Case("finetune t5 --task token-classification --train tags.json", "with (--label-list)", "O,B"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("advice")
    for name, text in FILES.items():
        (folder / name).write_text(text)
    tuning.save_model(folder / "t5", "seq2seq")
    tuning.save_model(folder / "gpt", "causal-lm", n_embd=24)
    for name, (original, file, changes) in COPIES.items():
        path = shutil.copytree(folder / original, folder / name) / file
        if changes is None:
            path.unlink()
        else:
            old = json.loads(path.read_text()) if path.exists() else {}
            path.write_text(json.dumps(old | changes))
    larger = shutil.copytree(folder / "gpt", folder / "larger")
    tuning.write_tokenizer(larger, [*tuning.VOCABULARY, "ten"])
    return folder


@pytest.fixture
def run(folder, tmp_path, capsys, monkeypatch):
    """Runs a command, and returns its status and all that it printed."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n"))

    def run(command):
        verb, *words = shlex.split(command)
        more = [f"--output-dir={tmp_path}/out", "--overwrite-output-dir", "--max-steps=2"]
        status = cli.main([verb, *words, "--devices=cpu", *more * (verb == "finetune")])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.command[:60])
def test_advice_works_when_it_is_followed(run, case):
    _, said = run(case.command)
    found = re.search(case.advice, said)
    assert found, said
    # A bare name, such as lora_r, is a flag once it has its dashes.
    added = f"--{found[1]}" if found[1].isidentifier() else found[1]
    status, said = run(f"{case.command.replace(*case.swap)} {added} {case.choice}")
    assert status == 0, said
    assert found[0] not in said


@pytest.mark.parametrize("own", ["--optim sgd --momentum 0.9", "--adam-beta2 0.9"])
@pytest.mark.parametrize("verb", ["plan", "finetune"])
def test_advice_to_change_the_optimizer_undoes_the_old_ones_options(run, tmp_path, verb, own):
    tuning.save_model(tmp_path / "wide", "seq2seq", d_model=128, d_ff=512)
    job = f"{tmp_path}/wide {PAIRS} {own}"
    peak = json.loads(run(f"plan {job} --json --quiet")[1])["peak_bytes"]["cpu:0"]
    command = f"{verb} {job} --max-memory {int(0.85 * peak)}" + " --check" * (verb == "plan")
    status, said = run(command)
    assert status == 1
    assert (advised := re.search(r"fit with (--optim adafactor --\S+ \d\.\d+)", said)), said
    assert run(f"{command} {advised[1]}")[0] == 0


def test_plan_takes_every_value_that_finetune_does():
    """`test_plan_has_every_flag_of_finetune` has the names."""
    samples = {"N": "2", "X": "0.5", "A=1,B=2": "a=1", "TYPE": '{"load_in_8bit":true}'}
    lines = ["--optimizer adamw_torch", "--task ner", "--packing True", "--resume a"]
    for name, spec in SPECS.items():
        choices = re.findall(r"[\w-]+", spec.kind.metavar.lower())
        value = samples.get(spec.kind.metavar, choices[0]) if spec.kind.parse else ""
        lines += [f"--{each} {value}" for each in (name, *spec.aliases)]
    parser = cli.make_parser()

    def read(verb, line):
        words = flags.with_plain_switches([verb, *line.split()])
        return resolve(flags.given_options(parser.parse_args(words)))

    for line in lines:
        assert read("plan", line) == read("finetune", line) != {}, line


def test_fit_says_how_python_spells_the_flags_in_its_advice(folder):
    with pytest.raises(ValueError, match="needs --eval") as caught:
        bs.fit(folder / "t5", tuning.pairs(2), predict_with_generate=True)
    assert caught.value.__notes__ == [
        "In Python, --eval is eval=, and --validation-split-percentage is "
        "validation_split_percentage=."
    ]


@pytest.mark.parametrize(
    ("message", "respelt"),
    [
        ("pass lora_r=8, or packing=True.", "pass --lora-r 8, or --packing."),
        ("pass lr=1e-4 and shuffle=False", "pass --lr 1e-4 and --no-shuffle"),
        ("pass freeze='*.q'", "pass --freeze '*.q'"),
        ("target_modules=['q', 'v'] matches nothing", "--target-modules q,v matches nothing"),
        ("Add devices or raise max_memory", "Add devices or raise --max-memory"),
        ("a.yml sets max_steps, and needs max_steps.csv or needs input_ids", None),
        ("there is no file seed=1/a.csv or seed=1.csv", None),
        ("the cell 'seed=1', bs.load(seed=1) and dropout=0", None),
    ],
)
def test_only_arguments_are_respelt_as_flags(message, respelt):
    known = flags.known_flags(cli._parse(["finetune"]).command)
    assert cli.as_flags(message, known) == (respelt or message)
