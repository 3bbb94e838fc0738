"""``blockspread chat`` and ``blockspread generate``, against transformers."""

import io
import json
import os
import pty
import select
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
import transformers

import blockspread as bs
from blockspread import cli
from blockspread._commands.answers import Answer
from support import models, tuning

END = "<pad>"  # a special token that neither the config nor the tokenizer names as an end
TEMPLATE = (
    "{% for m in messages %}{{ {'system': 'nine', 'user': 'say', 'assistant': '='}[m.role] }} "
    "{{ m.content }} <pad> {% endfor %}{{ '=' if add_generation_prompt }}"
)
POSITIONS = 48


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tuning.save_chat_model(tmp_path_factory.mktemp("chat"), TEMPLATE, POSITIONS)


@pytest.fixture(scope="module")
def reference(folder):
    """transformers' answer to some messages."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def answer(messages, most=4):
        batch = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        ends = [tokenizer.eos_token_id, tuning.VOCABULARY.index(END)]
        ids = model.generate(**batch, max_new_tokens=most, eos_token_id=ends, pad_token_id=0)
        return tokenizer.decode(ids[0, batch["input_ids"].shape[1] :], skip_special_tokens=True)

    return answer


@pytest.fixture(scope="module")
def tuned(folder, tmp_path_factory):
    """A folder with a base model, a chat, and the output of a LoRA run that has learnt it."""
    root = tmp_path_factory.mktemp("tuned")
    shutil.copytree(folder, root / "base", ignore=shutil.ignore_patterns("*.jinja"))
    chat = {"messages": [user("one"), {"role": "assistant", "content": "two six"}]}
    (root / "chats.json").write_text(json.dumps([chat]))
    options = {"lora_r": 8, "lora_target_modules": "all-linear", "learning_rate": 0.05}
    options |= {"config_overrides": "attn_pdrop=0,embd_pdrop=0,resid_pdrop=0"}
    options |= {"chat_template": TEMPLATE, "max_steps": 30, "save_steps": 30}
    tuning.fit(root / "base", root / "chats.json", output_dir=root / "out", **options).model.close()
    return root


@pytest.fixture
def run(folder, capsys, monkeypatch):
    """Runs a command on the tiny model, and returns its output and its notes."""

    def run(verb, line="", typed="", model=folder, devices="cpu"):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        status = cli.main([verb, str(model), *shlex.split(line), f"--devices={devices}"])
        printed, said = capsys.readouterr()
        assert status == 0, said
        return json.loads(printed) if "--json" in line else printed, said

    return run


def user(text):
    return {"role": "user", "content": text}


def test_a_piped_chat_gets_transformers_answers(run, reference):
    typed, line = (
        "one two\n\nthree\r\n/help\nfour five\n/exit\nsix\n",
        "--system zero --max-new-tokens 4",
    )
    expected = [{"role": "system", "content": "zero"}]
    for text in ("one two", "three", "four five"):
        expected.append(user(text))
        expected.append({"role": "assistant", "content": reference(expected)})
    assert len({each["content"] for each in expected[2::2]}) > 1
    assert run("chat", f"{line} --json", typed)[0] == {"messages": expected}
    printed, said = run("chat", line, typed, devices="cpu,cpu")
    assert printed.splitlines() == [each["content"] for each in expected[2::2]]
    assert "there is no /help" in said
    cleared = run("chat", f"{line} --json", f"seven\n/clear\n{typed}")[0]
    assert cleared == {"messages": expected}


def test_a_chat_is_the_same_on_every_back_end(run, reference, devices):
    printed, _ = run(
        "chat", "--max-new-tokens 4", "one two\n", devices=",".join(map(str, devices(2)))
    )
    assert printed == reference([user("one two")]) + "\n"


def test_an_answer_stops_at_the_templates_end_token(run):
    line = "one --chat --do-sample --temperature 50 --json --seed"
    answers = [run("generate", f"{line} {seed}")[0]["ids"] for seed in range(6)]
    (end,) = tuning.ids(END)
    assert any(ids[-1] == end for ids in answers)
    assert not any(end in ids[:-1] for ids in answers)


def test_a_long_chat_drops_its_oldest_turns_and_says_so(run, reference):
    typed = "".join(f"{word} {word} {word}\n" for word in tuning.DIGITS)
    found, said = run("chat", "--system zero --min-new-tokens 4 --max-new-tokens 4 --json", typed)
    assert len(found["messages"]) == 21
    assert f"outgrown {POSITIONS} positions, so its first turn is dropped" in said
    found, said = run("chat", "--system zero --max-new-tokens 4 --json", typed)
    system, *turns, last = found["messages"]
    dropped = int(said.split()[-4])
    assert last["content"] == reference([system, *turns[2 * dropped :]])


def test_ctrl_c_stops_an_answer_and_the_chat_goes_on(run, monkeypatch):
    put, calls = Answer.put, iter(range(1000))

    def interrupted(answer, ids):
        put(answer, ids)
        if next(calls) == 2:
            signal.raise_signal(signal.SIGINT)

    line = "--min-new-tokens 9 --max-new-tokens 9 --json 'bad_words_ids=[[2], [15]]'"
    whole = run("chat", line, "one\n")[0]["messages"][1]["content"]
    monkeypatch.setattr(Answer, "put", interrupted)
    found, said = run("chat", line, "one\ntwo\n")
    first, second = (each["content"].split() for each in found["messages"][1::2])
    assert (first, len(second)) == (whole.split()[:2], 9)
    assert "the answer was stopped" in said


@pytest.mark.slow
@pytest.mark.unsanitized
def test_at_a_terminal_only_ctrl_d_ends_the_chat(folder, reference):
    keyboard, terminal = pty.openpty()
    flags = [str(folder), "--devices=cpu", "--max-new-tokens=4", "--json"]
    with subprocess.Popen(
        [sys.executable, "-m", "blockspread", "chat", *flags],
        stdin=terminal,
        stderr=terminal,
        stdout=subprocess.PIPE,
    ) as process:
        os.close(terminal)

        def until_prompt():
            shown = b""
            while not shown.endswith(b"> "):
                assert select.select([keyboard], [], [], 60)[0], shown
                shown += os.read(keyboard, 4096)
            return shown.decode()

        try:
            assert "Ctrl-D" in until_prompt()
            os.write(keyboard, b"one " * POSITIONS + b"\n")
            assert "pass --truncation" in until_prompt()
            for _ in range(60):  # Python notices no signal that comes just before its read
                process.send_signal(signal.SIGINT)
                if select.select([keyboard], [], [], 1)[0]:
                    break
            until_prompt()
            os.write(keyboard, b"one two\n")
            assert reference([user("one two")]) in until_prompt()
            os.write(keyboard, b"\x04")
            assert len(json.loads(process.communicate(timeout=60)[0])["messages"]) == 2
            assert process.returncode == 0
        finally:
            process.kill()
            os.close(keyboard)


def test_generate_prints_only_the_answer_with_chat_and_otherwise_a_hint(run, reference):
    expected = reference([user("one two")]) + "\n"
    assert run("generate", "'one two' --chat --max-new-tokens 4") == (expected, "")
    printed, said = run("generate", "'one two' --max-new-tokens 4")
    assert printed.startswith("one two")
    assert "pass --chat" in said
    assert run("generate", "'one two' --no-chat --max-new-tokens 4") == (printed, "")
    beams = "one --chat --num-beams 2 --max-new-tokens 4"
    assert run("generate", beams)[0] == run("generate", f"{beams} --json")[0]["text"] + "\n"


def test_the_default_length_is_what_the_positions_allow(run):
    found, said = run("generate", "one --no-chat --json eos_token_id=[]")
    assert len(found["ids"]) == POSITIONS + 1
    assert f"cut at {POSITIONS} tokens; the model has no more positions" in said


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_cuts_the_text_and_keeps_the_template(run, reference, side):
    words = tuning.DIGITS * 6
    line = f"'{' '.join(words)}' --truncation-side {side} --max-new-tokens 4 --json"

    def kept(count):
        return " ".join(words[-count:] if side == "left" else words[:count])

    found, said = run("generate", line)
    assert found["ids"][:45] == tuning.ids(kept(45))
    assert f"cut on the {side}, to 45 of 60 tokens" in said
    found, said = run("generate", f"{line} --chat")
    assert found["text"] == reference([user(kept(42))])
    assert "to 42 of 60 tokens" in said


@pytest.mark.parametrize(
    ("line", "arguments"),
    [
        ("--bf16", {"dtype": "bfloat16"}),
        ("--torch_dtype float16", {"dtype": "float16"}),
        ("--load_in_4bit", {"quantize": "nf4"}),
        ("--quantize int8 --dtype bfloat16", {"quantize": "int8", "dtype": "bfloat16"}),
    ],
)
def test_the_models_flags_mean_what_the_arguments_do(run, folder, tmp_path, line, arguments):
    with bs.load(folder, **arguments).add_lora().spread_on_devices(["cpu"]) as model:
        ids = tuning.ids("one two")
        before = model.generate([ids], max_new_tokens=30, min_new_tokens=30).tolist()[0]
        model.forward_backward([ids], labels=[ids])
        bs.AdamW(model, lr=0.5).step()
        model.save_adapter(tmp_path)
        after = model.generate([ids], max_new_tokens=30, min_new_tokens=30).tolist()[0]
    line = f"'one two' {line} --max-new-tokens 30 --min-new-tokens 30 --json"
    assert run("generate", line)[0]["ids"] == before != after
    assert run("generate", f"{line} --adapter {tmp_path}")[0]["ids"] == after


@pytest.mark.hub
def test_an_instruct_model_answers_with_chat(run):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    models.from_hub(name)
    question = "'What is the capital of France?'"
    assert "pass --chat" in run("generate", f"{question} --max-new-tokens 1", model=name)[1]
    printed, said = run("generate", f"{question} --chat", model=name)
    assert (printed.startswith("The capital of France is Paris"), said) == (True, "")


@pytest.mark.parametrize("saved", ["", "adapter", "checkpoint-30"])
def test_every_command_takes_what_a_run_saved(run, tuned, tmp_path, saved):
    """The base has no template, so an answer shows that the folder's own tokenizer is used."""
    folder = tuned / "out" / saved
    assert run("chat", typed="one\n", model=folder)[0] == "two six\n"
    assert run("generate", "one --chat", model=folder)[0] == "two six\n"
    assert run("plan", f"--train {tuned}/chats.json --json", model=folder)[0]["fits"]
    line = f"--train {tuned}/chats.json --output-dir {tmp_path} --max-steps 1 --json"
    line += " --save-adapter-only" * bool(saved)
    assert run("finetune", line, model=folder)[0]["metrics"]["loss"] < 1


def test_an_adapter_brings_its_tokenizer_and_its_end_token(run, tuned):
    assert run("chat", f"--adapter {tuned}/out/adapter", "one\n", tuned / "base")[0] == "two six\n"
    for folder in ("out/adapter", "out"):
        line = f"'say one {END} =' --no-chat --json --adapter {tuned / folder}"
        ids = run("generate", line, model=tuned / "base")[0]["ids"]
        assert ids[4:] == tuning.ids(f"two six {END}")
