"""The manual's snippets run, and what it says about the source tree is true."""

import functools
import io
import re
import shlex
import shutil
from pathlib import Path

import pytest

import blockspread as bs
from blockspread import _core, cli
from package.test_layers import LAYERS as C_LAYERS
from support import chats, jobs, models, processes, tuning
from support.processes import NO_GPUS

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.S)


def snippets_of(page):
    return "".join(blocks(page, "python"))


@pytest.mark.hub
def test_the_snippets_of_each_page_run_in_order(tmp_path, monkeypatch):
    models.from_hub("google/flan-t5-small")
    monkeypatch.chdir(tmp_path)
    pages = [page for page in PAGES if page not in ("training.md", "planning.md", "processes.md")]
    code = "".join(f"exec(compile({snippets_of(p)!r}, {p!r}, 'exec'), {{}})\n" for p in pages)
    result = processes.run("-c", code, **NO_GPUS)
    assert result.returncode == 0, result.stderr
    assert "Das Haus ist" in result.stdout


def test_the_snippets_on_training_run_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(snippets_of("training.md"), names := {})
    assert names["extra"] == {"epoch": 1}


def test_the_snippets_on_planning_run_in_order():
    exec(snippets_of("planning.md"), names := {})
    assert (names["plan"].fits, names["model"].plan.fits) == (False, True)


@pytest.mark.slow
def test_the_snippet_on_several_processes_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = snippets_of("processes.md")
    status, output, errors = jobs.run(4, "-c", code, **NO_GPUS)
    assert (status, errors) == (0, "")
    assert "cpu:0@1" in output
    assert (tmp_path / "tuned/model.safetensors").exists()


def commands():
    for page in PAGES:
        for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
            if "blockspread" in (words := shlex.split(line, comments=True)):
                yield pytest.param(words, id=f"{page} {words[words.index('blockspread') + 1]}")


@pytest.mark.slow
@pytest.mark.parametrize("words", list(commands()))
def test_a_command_runs_on_a_tiny_model(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tuning.save_model(Path("tiny"), "seq2seq", num_layers=4)
    pairs = tuning.pairs(2)
    Path("pairs.jsonl").write_text("".join(f'["{s}", "{t}"]\n' for s, t in pairs))
    for name in ("train.csv", "test.csv"):
        Path(name).write_text("source,target\n" + "".join(f"{s},{t}\n" for s, t in pairs))
    chats.save_model(Path("chatty"), hidden_size=64)
    shutil.copytree(ROOT / "examples", "examples")
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n"))

    def with_tiny_models(text):
        return re.sub(r"HuggingFaceTB/\S+", "chatty", re.sub(r"google/\S+", "tiny", text))

    Path("run.yaml").write_text(with_tiny_models(blocks("commands.md", "yaml")[0]))
    arguments = [with_tiny_models(word) for word in words[words.index("blockspread") + 1 :]]
    arguments += [] if "--devices" in arguments else ["--devices", "cpu"]
    if "--adapter" in words:
        bs.load("tiny").add_lora().save_adapter("tuned/adapter")
    if "tuned/adapter" in arguments[:2]:
        bs.load("chatty").add_lora().save_adapter("tuned/adapter")
    if "examples/chats.jsonl" in words:
        arguments += ["--max-steps", "1"]
    if words[0] == "srun":
        status, _, errors = jobs.run(4, "-m", "blockspread", *arguments)
        assert status == 0, errors
    else:
        assert cli.main(arguments) == 0
    assert Path("tuned/model.safetensors").exists() == ("finetune" in words)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
        anchors = [re.sub(r"[^\w\- ]", "", each).lower().replace(" ", "-") for each in headings]
        assert not anchor or anchor in anchors, (file, anchor)


def test_the_readme_links_to_every_page():
    linked = re.findall(r"\]\(docs/([\w-]+\.md)", PAGES["README.md"].read_text())
    assert {*linked, "README.md"} == set(PAGES)


def quoted(page):
    """Each piece of inline code on a page."""
    prose = re.sub(r"```.*?```", "", PAGES[page].read_text(), flags=re.S)
    return re.findall(r"`([^`]+)`", prose)


@functools.cache
def source_paths():
    folders = (".ci", "benchmarks", "csrc", "examples", "gpu_report", "python", "tests")
    return [path for name in folders for path in (ROOT / name, *(ROOT / name).rglob("*"))]


@functools.cache
def words_in(folder):
    suffixes = (".c", ".h", ".py")
    paths = (path for path in (ROOT / folder).rglob("*") if path.suffix in suffixes)
    return {word for path in paths for word in re.findall(r"\w+", path.read_text())}


@pytest.mark.parametrize("page", PAGES)
def test_the_source_files_that_a_page_names_exist(page):
    """A page may leave off the start of a path."""
    written_by_runs = {"adapter/", "build/", "base-N/", "checkpoint-N/", "steps/"}
    pattern = r"\w[\w/-]*(/|\.(c|h|cu|cuh|py|pyi))"
    named = {name for name in quoted(page) if re.fullmatch(pattern, name)} - written_by_runs
    paths = [path.as_posix() + "/" * path.is_dir() for path in source_paths()]
    assert {name for name in named if not any(p.endswith(f"/{name}") for p in paths)} == set()


@pytest.mark.parametrize("page", PAGES)
def test_the_c_names_on_a_page_exist(page):
    named = {name for name in quoted(page) if re.fullmatch(r"(bs|BS)_\w+", name)}
    assert named - words_in("csrc") == set()


def test_the_api_page_lists_exactly_the_environment_variables():
    def variables(words):
        return {word for word in words if re.fullmatch(r"BLOCKSPREAD_[A-Z0-9]\w*", word)}

    assert variables(quoted("api.md")) == variables(words_in("csrc") | words_in("python"))


def test_the_models_page_lists_every_family():
    assert set(_core.families()) - set(quoted("models.md")) == set()
    assert f"[{len(_core.families())} model types]" in PAGES["README.md"].read_text()


def layers_under(heading):
    """The names in the first column of a table of the architecture page, row by row."""
    section = PAGES["architecture.md"].read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`[^|]*)\|", section, re.M)
    return [re.findall(r"`([\w/]+?)(?:/|\.py)`", cell) for cell in cells]


def test_the_architecture_page_shows_the_layers_that_are_enforced():
    contract = re.search(r"^layers = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M)
    python_layers = [layer.split(" | ") for layer in re.findall(r'"(.*)"', contract[1])]
    assert layers_under("The Python layers") == python_layers
    assert layers_under("The C layers") == [[layer] for layer in reversed(C_LAYERS)]
