"""The manual's snippets run, and the tree keeps the shape that it describes."""

import re

import pytest

from support import jobs, models, processes


def snippets_of(request, page):
    text = (request.config.rootpath / page).read_text()
    return "".join(re.findall(r"```python\n(.*?)```", text, re.S))


@pytest.mark.hub
@pytest.mark.parametrize(
    "page", ["README.md", "docs/guide.md", "docs/generation.md", "docs/pytorch.md"]
)
def test_the_snippets_of_a_page_run_in_order(request, page):
    models.from_hub("google/flan-t5-small")
    assert processes.script(snippets_of(request, page), SIMULATED_CUDA_DEVICES="0")


def test_the_snippets_on_training_run_in_order(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(snippets_of(request, "docs/training.md"), names := {})
    assert names["extra"] == {"epoch": 1}


def test_the_snippets_on_planning_run_in_order(request):
    exec(snippets_of(request, "docs/planning.md"), names := {})
    assert (names["plan"].fits, names["model"].plan.fits) == (False, True)


def test_the_snippet_on_several_processes_runs(request, tmp_path, monkeypatch):
    code = snippets_of(request, "docs/processes.md")
    monkeypatch.chdir(tmp_path)
    status, output, errors = jobs.run(4, "-c", code, SIMULATED_CUDA_DEVICES="0")
    assert (status, errors) == (0, "")
    assert "cpu:0@1" in output
    assert (tmp_path / "tuned/model.safetensors").exists()


def test_includes_follow_the_order_of_the_architecture_page(request):
    root = request.config.rootpath
    order = re.findall(r"^\| `(\w+)/` \|", (root / "docs/architecture.md").read_text(), re.M)
    assert sorted(order) == sorted(folder.name for folder in (root / "csrc").iterdir())
    for rank, folder in enumerate(order):
        for path in (root / "csrc" / folder).rglob("*.[ch]"):
            included = re.findall(r'#include "(\w+)/', path.read_text())
            assert set(included) <= set(order[rank:]), path
