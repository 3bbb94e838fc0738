"""`score` gives transformers' log-likelihood of each pair alone, whatever it is batched with."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import blockspread as bs
from blockspread._runtime import scoring
from support import families, models
from support import reference as references
from support.adapters import base
from support.effort import THOROUGH

GENERATIVE = families.with_task("causal-lm", "seq2seq")
NAMES = ["t5", "mbart", "gpt2", "phi3 long", "gemma2", "qwen3_moe balanced"]


def pairs(count=6, seed=0):
    random = np.random.default_rng(seed)
    return [
        [random.integers(3, models.VOCAB_SIZE, length).tolist() for length in lengths]
        for lengths in random.integers(1, 11, (2, count))
    ]


def alone(reference, prompt, continuation):
    if reference.config.is_encoder_decoder:
        output = reference(input_ids=torch.tensor([prompt]), labels=torch.tensor([continuation]))
        logits = output.logits[0]
    else:
        logits = reference(torch.tensor([prompt + continuation])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(continuation)), continuation].sum()


def expected_scores(reference, prompts, continuations):
    return torch.stack(
        [alone(reference, *pair) for pair in zip(prompts, continuations, strict=True)]
    )


@pytest.mark.parametrize("name", GENERATIVE if THOROUGH else NAMES)
def test_scores_are_those_of_each_pair_alone(name):
    reference = families.module(name)
    found = families.ours(name, reference, ["cpu"] * 2).train().score(*pairs())
    np.testing.assert_allclose(found, expected_scores(reference, *pairs()).detach(), rtol=2e-5)


def test_any_number_of_pairs_in_any_container(devices, monkeypatch):
    monkeypatch.setattr(scoring, "_BATCH_TOKENS", 60)
    model, (prompts, continuations) = base("llama 3", devices(2)), pairs(9)
    expected = expected_scores(families.module("llama 3"), prompts, continuations).detach()
    found = model.score(map(np.array, [[1], *prompts]), [[], *map(torch.tensor, continuations)])
    np.testing.assert_allclose(found, [0, *expected], rtol=2e-5)
    assert model.score([], []).shape == (0,)


def test_a_batch_that_does_not_fit_is_split():
    options, (prompts, continuations) = {"device_map": "even"}, pairs(800)
    roomy = base("llama 3", ["cpu"] * 2, **options)
    weights = max(roomy.peak_bytes().values())
    tight = base("llama 3", ["cpu"] * 2, max_memory=weights + 300_000, **options)
    expected = roomy.score(prompts, continuations)
    assert max(roomy.peak_bytes().values()) > weights + 600_000
    np.testing.assert_allclose(tight.score(prompts, continuations), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("prompts", "continuations", "message"),
    [
        (["a text"], [[1]], "not of texts"),
        ({"input_ids": [[1]]}, [[1]], "not dict"),
        ([1, 2], [[1], [2]], "wrap a single sequence"),
        ([[1], [2]], [[1]], "2 prompts, but 1 continuations"),
        ([[1], []], [[1], [2]], r"prompts\[1\] is empty"),
        ([[1], [1]], [[1], [2, -100]], r"continuations\[1\] has the id -100"),
        ([[1.5]], [[1]], "must hold integers"),
        ([[1], [1] * 999], [[1], [2]], r"prompts\[1\] and its continuation need 1000 positions"),
    ],
)
def test_mistakes_are_named(prompts, continuations, message):
    model = bs.init(families.module("gpt2").config)
    with pytest.raises((TypeError, ValueError), match=message):
        model.score(prompts, continuations)


def test_a_classifier_cannot_score():
    with pytest.raises(ValueError, match="cannot score"):
        base("bert classifier", ["cpu"]).score([[1]], [[1]])


def test_the_manuals_loss_over_sequences_has_autograds_gradient(devices):
    page = (Path(__file__).parents[2] / "docs" / "training.md").read_text()
    functions = {"np": np}
    exec(re.search(r"def add_gradients.*?(?=\nadd_gradients)", page, re.DOTALL)[0], functions)
    module, inputs = families.module("llama 3"), models.batch((5, 4, 5, 4), (5,) * 4)
    inputs["labels"] = np.where(inputs["attention_mask"], inputs["input_ids"], -100)

    def loss_of(output):
        each = torch.nn.functional.cross_entropy(
            output.logits[:, :-1].mT, torch.tensor(inputs["labels"][:, 1:]), reduction="none"
        )
        return -(-each.sum(1)).log_softmax(0)[0]

    model = families.ours("llama 3", module, devices(2))
    loss = functions["add_gradients"](model, inputs, functions["first_is_best"])
    models.assert_step_matches((loss, model.grads()), references.step(module, inputs, loss_of))
