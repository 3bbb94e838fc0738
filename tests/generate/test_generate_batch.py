"""`generate_batch` gives each prompt the tokens that transformers gives it alone."""

import os
import random

import numpy as np
import pytest
import torch

import blockspread as bs
from support import adapters, divisible, families, models
from support.effort import THOROUGH
from support.generating import ENDS, expected_tokens
from support.generating import prompts as padded_prompts

pytestmark = pytest.mark.filterwarnings("ignore:Using the model-agnostic default")

ONE_HEAD = {"hidden_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
ONE_HEAD |= {"num_hidden_layers": 2}
TWO_HEADS = ONE_HEAD | {"hidden_size": 16, "num_attention_heads": 2}
# A random model tends to repeat one token, whatever came before.
VARIED = {"eos_token_id": ENDS, "repetition_penalty": 1.5}
SAMPLES = {"do_sample": True, "seed": 5, "temperature": 3.0, "max_new_tokens": 6}


def random_prompts(lengths):
    generator = np.random.default_rng(0)
    return [generator.integers(3, models.VOCAB_SIZE, length).tolist() for length in lengths]


def alone(module, prompts, max_new_tokens, **settings):
    """transformers' new tokens for each prompt by itself, up to the end id."""
    module.config.output_router_logits = False  # with which transformers cannot generate
    ends, results = settings["eos_token_id"], []
    for prompt, limit in zip(prompts, np.broadcast_to(max_new_tokens, len(prompts)), strict=True):
        inputs = {"input_ids": [prompt], "attention_mask": [[1] * len(prompt)]}
        start, answers = 1 if module.config.is_encoder_decoder else len(prompt), []
        for row in expected_tokens(module, inputs, max_new_tokens=int(limit), **settings):
            end = next((at for at in range(start, len(row)) if row[at] in ends), len(row))
            answers.append(row[start : end + 1])
        results.append(answers if len(answers) > 1 else answers[0])
    return results


def tiny(devices, name="llama", **options):
    return families.ours(name, families.module(name, **ONE_HEAD), devices, **options)


@pytest.mark.parametrize(
    "name",
    families.with_task("causal-lm", "seq2seq")
    if THOROUGH
    else ["t5", "gpt2", "m2m_100", "gemma3_text", "qwen3_moe"],
)
def test_rows_start_as_others_end_and_reuse_their_pages(name):
    module, prompts = families.module(name), random_prompts([7, 1, 19, 2, 12, 3, 5, 18])
    model = families.ours(name, module, ["cpu", "cpu"])
    limits = [20, 3, 9, 4, 18, 6, 2, 11]
    for beams in (1, 3):
        settings = {"num_beams": beams, "num_return_sequences": beams, **VARIED}
        settings |= {"max_new_tokens": limits, "use_cache": "long" not in name}
        expected = alone(module, prompts, **settings)
        for bounds in ({}, {"max_rows": 3}, {"max_cache_tokens": 80, "prefill_chunk_size": 5}):
            assert model.generate_batch(prompts, **settings, **bounds) == expected


@pytest.mark.parametrize(
    ("name", "count", "beams"), [("llama", 2, 1), ("mistral", 1, 2), ("bart", 2, 2)]
)
def test_rows_at_different_steps_share_a_search_on_gpus(gpus, simulator, name, count, beams):
    sizes = {"encoder_attention_heads": 1, "decoder_attention_heads": 1}
    module = families.module(name, **sizes if name == "bart" else ONE_HEAD)
    prompts = random_prompts([6, 1, 9, 2, 4, 3])
    settings = {"max_new_tokens": [12, 2, 7, 4, 3, 5], "min_length": 3, "forced_eos_token_id": 2}
    settings |= {"num_beams": beams, "num_return_sequences": beams, **VARIED}
    model = families.ours(name, module, gpus(count))
    before = simulator and simulator.launch_count("bs_search")
    assert model.generate_batch(prompts, **settings, max_rows=3) == alone(
        module, prompts, **settings
    )
    assert not simulator or simulator.launch_count("bs_search") > before


@pytest.mark.parametrize("seed", range(40 if THOROUGH else 3))
def test_any_schedule_on_gpus_gives_the_hosts_tokens(gpus, simulator, monkeypatch, seed):
    choose = random.Random(seed).choice
    name = choose(["llama", "mistral", "phi3 long"])
    prompts = random_prompts([choose(range(1, 12)) for _ in range(6)])
    settings = [
        {"begin_suppress_tokens": list(range(20, 40))},
        {**SAMPLES, "num_return_sequences": 2},
        {"num_beams": 2, "early_stopping": choose([False, "never"]), "length_penalty": 2.0},
    ][seed % 3] | VARIED
    settings |= {"max_new_tokens": [choose(range(1, 11)) for _ in prompts]}
    settings |= {"no_repeat_ngram_size": choose([0, 2]), "min_new_tokens": choose([0, 3])}
    monkeypatch.setenv("BLOCKSPREAD_SEARCH", "plain")
    expected = tiny(gpus(1), name).generate_batch(prompts, **settings)
    monkeypatch.setenv("BLOCKSPREAD_SEARCH", "auto")
    if simulator:
        simulator.seed(seed)
    model = tiny(gpus(choose([1, 2])), name, transport=choose(["auto", "host"]))
    assert model.generate_batch(prompts, **settings, max_rows=choose([2, 4, 6])) == expected


@pytest.mark.parametrize(("beams", "window"), [(1, None), (3, 5)])
def test_each_row_changes_its_rotary_table_as_it_would_alone(devices, beams, window):
    def module(short):
        changes = {"original_max_position_embeddings": short, "sliding_window": window}
        return families.module("phi3 long", **changes, **ONE_HEAD)

    # These change before their first step, during their steps, at their last step, and never.
    prompts = random_prompts([11, 8, 6, 5, 2])
    settings = {"num_beams": beams, "max_new_tokens": 6, "use_cache": False}
    settings |= {"no_repeat_ngram_size": 1, "eos_token_id": [70]}
    expected = alone(module(9), prompts, **settings)
    assert expected[1:3] != alone(module(30), prompts[1:3], **settings)
    model = families.ours("phi3 long", module(9), devices(2))
    assert model.generate_batch(prompts, **settings, max_rows=4) == expected


def outgrowing(**settings):
    """The first prompt ends at once, so the others start with few pages, and then outgrow them."""
    settings |= {"min_length": 70, "max_new_tokens": 74, "eos_token_id": list(range(40, 67))}
    return random_prompts([70, 1, 5, 1, 3]), {"repetition_penalty": 1.5, **settings}


@pytest.mark.parametrize(
    ("name", "settings", "tokens"),
    [
        ("llama", {}, 144),
        ("llama", {"num_beams": 2}, 224),
        ("llama", {"do_sample": True, "seed": 1, "num_return_sequences": 2}, 224),
        ("gemma3_text", {}, 144),
        ("phi3 long", {}, 144),
    ],
    ids=str,
)
def test_rows_that_outgrow_the_pages_are_evicted_and_go_on_later(name, settings, tokens):
    window = {"sliding_window": 66} if name == "gemma3_text" else {}
    module = families.module(name, max_position_embeddings=256, **window)
    model, (prompts, settings) = families.ours(name, module, ["cpu", "cpu"]), outgrowing(**settings)
    expected = model.generate_batch(prompts, **settings)
    assert min(np.hstack(each).size for each in expected[1:]) > 64
    assert model.generate_batch(prompts, **settings, max_cache_tokens=tokens) == expected


def test_an_evicted_row_encodes_its_source_again():
    model, prompts = (
        families.ours("t5", families.module("t5"), ["cpu"]),
        random_prompts(range(1, 31)),
    )
    settings = {"do_sample": True, "seed": 0, "top_k": 0, "num_return_sequences": 2}
    settings |= {"max_new_tokens": 200, "eos_token_id": [5, 6]}
    expected = model.generate_batch(prompts, **settings)
    assert model.generate_batch(prompts, **settings, max_cache_tokens=401) == expected


def test_rows_are_evicted_from_a_search_on_gpus(gpus):
    module = families.module("llama", **ONE_HEAD | {"num_hidden_layers": 1})
    prompts, settings = outgrowing(num_beams=2)
    found = families.ours("llama", module, gpus(1)).generate_batch(
        prompts[:3], **settings, max_cache_tokens=224
    )
    assert found == alone(module, prompts[:3], **settings)


def test_short_answers_leave_pages_for_more_rows_than_their_limits_would():
    """The cache holds one row at its limit, and yet the last prompt overtakes the one before it."""
    order, (prompts, settings) = [], outgrowing()
    tiny(["cpu"]).generate_batch(
        [prompts[0], prompts[1], prompts[0]],
        **settings | {"max_new_tokens": 400},
        max_cache_tokens=470,
        on_result=lambda index, _: order.append(index),
    )
    assert order == [0, 2, 1]


def test_tensor_parallel_groups_in_a_pipeline():
    model, module = divisible.spread("t5", ["cpu"] * 4, 2)
    prompts, settings = random_prompts([7, 1, 9, 2]), {"max_new_tokens": [5, 2, 4, 3], **VARIED}
    assert model.generate_batch(prompts, **settings, max_rows=2) == alone(
        module, prompts, **settings
    )


def test_a_tensor_parallel_group_of_gpus(gpus):
    module, prompts = families.module("llama", **TWO_HEADS), random_prompts([5, 1, 2])
    model = families.ours("llama", module, gpus(2), tensor_parallel=2)
    settings = {"max_new_tokens": [9, 4, 4], **VARIED}
    assert model.generate_batch(prompts, **settings, max_rows=2) == alone(
        module, prompts, **settings
    )


def test_adapters_and_offloaded_weights(gpus, tmp_path):
    module, prompts = families.module("llama", **ONE_HEAD), random_prompts([4, 1, 6])
    settings = {"max_new_tokens": 4, **VARIED}
    model = families.ours("llama", module, gpus(1), offload="weights")
    base = alone(module, prompts, **settings)
    options = {"target_modules": "all-linear", "lora_alpha": 64}
    adapted = alone(adapters.adapted("llama", tmp_path, module, **options), prompts, **settings)
    model.load_adapter(tmp_path)
    assert model.generate_batch(prompts, **settings, max_rows=2) == adapted != base
    with model.disable_adapter():
        assert model.generate_batch(prompts, **settings, max_rows=2) == base


def test_samples_depend_on_the_prompt_and_not_on_the_order_or_the_others():
    model, prompts = tiny(["cpu", "cpu"]), random_prompts([4, 1, 6, 2, 4])
    settings = {**SAMPLES, "num_return_sequences": 2, "eos_token_id": []}
    expected = model.generate_batch(prompts, **settings)
    assert len({tuple(answer) for answers in expected for answer in answers}) == 10
    assert model.generate_batch(prompts[::-1], **settings, max_rows=2) == expected[::-1]
    assert tiny(["cpu"]).generate_batch(prompts[1::2], **settings) == expected[1::2]
    assert model.generate_batch(prompts, **settings | {"seed": 6}) != expected
    settings["seed"] = None
    assert model.generate_batch(prompts, **settings) != model.generate_batch(prompts, **settings)


def test_equal_prompts_follow_transformers_distribution():
    module, draws = families.module("llama", **ONE_HEAD), 4000
    with torch.no_grad():
        expected = module(torch.tensor([[3, 4]])).logits[0, -1].softmax(0).numpy()
    found = families.ours("llama", module, ["cpu"]).generate_batch(
        [[3, 4]] * draws, do_sample=True, seed=0, top_k=0, max_new_tokens=1
    )
    counts = np.bincount(np.ravel(found), minlength=models.VOCAB_SIZE)
    assert (np.abs(counts - draws * expected) < 4.5 * np.sqrt(draws * expected) + 1).all()


def test_a_call_that_its_callback_ends_resumes_with_the_same_samples():
    model, prompts = tiny(["cpu", "cpu"]), random_prompts([4, 1, 6]) * 3
    settings = {**SAMPLES, "max_rows": 4, **VARIED}
    expected, done = model.generate_batch(prompts, **settings), {}

    def keep_four(index, result):
        done[index] = result
        if len(done) == 4:
            raise LookupError

    with pytest.raises(LookupError):
        model.generate_batch(prompts, **settings, on_result=keep_four)
    skipped = set(done)
    rest = model.generate_batch(prompts, **settings, skip=skipped, on_result=done.__setitem__)
    assert len(skipped) == 4
    assert rest == [None if index in skipped else each for index, each in enumerate(expected)]
    assert done == dict(enumerate(expected))


def count_threads():
    return len(os.listdir("/proc/self/task"))


@pytest.mark.parametrize("beams", [1, 2])
def test_ctrl_c_keeps_what_has_ended_and_leaves_no_thread(devices, beams):
    module = families.module("llama", **ONE_HEAD, max_position_embeddings=2**17)
    model, prompts = families.ours("llama", module, devices(2)), random_prompts([2, 3, 2, 1])
    settings = {"num_beams": beams, "eos_token_id": []}
    expected, done = model.generate_batch(prompts[:2], max_new_tokens=2, **settings), {}
    threads = count_threads()

    def keep(index, result):
        done[index] = result
        if len(done) == 2:
            models.press_ctrl_c_once_running(model)

    with pytest.raises(KeyboardInterrupt):
        model.generate_batch(
            prompts, max_new_tokens=[2, 2, 100_000, 100_000], on_result=keep, **settings
        )
    assert done == dict(enumerate(expected))
    assert model.generate_batch(prompts[:2], max_new_tokens=2, **settings) == expected
    assert count_threads() <= threads + 1  # the thread that pressed it may still be ending


@pytest.mark.simulated
@pytest.mark.parametrize("search", ["auto", "plain"])
def test_a_failed_device_still_reports_the_rows_that_have_ended(simulator, monkeypatch, search):
    monkeypatch.setenv("BLOCKSPREAD_SEARCH", search)
    model, prompts = tiny([0, 1]), [[3], [4], [5], [6], [7], [8]]
    settings = {"max_new_tokens": [8] * 5 + [1], "eos_token_id": []}
    model.generate_batch(prompts, max_new_tokens=1)
    before, done = simulator.call_count("cuMemcpyPeerAsync"), {}
    expected = model.generate_batch(prompts, **settings)
    held = count_threads(), simulator.allocated_bytes(0), simulator.allocated_bytes(1)
    copies = simulator.call_count("cuMemcpyPeerAsync") - before
    simulator.fail_call("cuMemcpyPeerAsync", copies * 3 // 4)
    with pytest.raises(bs.DeviceError, match="cuMemcpyPeerAsync"):
        model.generate_batch(prompts, **settings, on_result=done.__setitem__)
    assert 5 in done
    assert done.items() < {index: expected[index] for index in range(6)}.items()
    assert (count_threads(), simulator.allocated_bytes(0), simulator.allocated_bytes(1)) == held


@pytest.mark.parametrize("beams", [1, 2])
def test_a_prompt_with_no_token_to_choose_is_named(devices, beams):
    prompts = [[3], [4], list(range(models.VOCAB_SIZE))]
    with pytest.raises(ValueError, match=r"prompts\[2\]: the settings ban them all"):
        tiny(devices(1)).generate_batch(
            prompts, max_new_tokens=[1, 1, 2], no_repeat_ngram_size=1, num_beams=beams
        )


def test_the_model_is_busy_in_the_callback():
    model = tiny(["cpu"])
    with pytest.raises(ValueError, match="in the middle of another call"):
        model.generate_batch([[3]], on_result=lambda *_: model.generate([[3]]))


def test_prompts_may_be_any_iterables_or_none():
    model, prompts = tiny(["cpu"]), [[3, 4, 5], [6, 7, 8]]
    expected = model.generate_batch(prompts)
    for given in (
        np.array(prompts, np.int32),
        torch.tensor(prompts),
        (range(3, 6), (6, 7, 8)),
        (iter(each) for each in prompts),
        [np.array(prompts[0]), torch.tensor(prompts[1])],
    ):
        assert model.generate_batch(given) == expected
    longer = model.generate(prompts, max_new_tokens=1, suppress_tokens=[0, 1, 2])
    assert model.generate_batch(longer) == model.generate_batch(longer.tolist())
    assert model.generate_batch([]) == model.generate_batch([], max_new_tokens=[]) == []
    assert model.generate_batch(prompts, skip=range(2)) == [None, None]
    faulty = [[], [models.VOCAB_SIZE], [3] * 10_000]
    assert model.generate_batch([*faulty, [3]], skip=range(3))[3] == model.generate_batch([[3]])[0]


def test_lengths_that_count_the_prompt_count_each_prompts_own():
    model, prompts = tiny(["cpu"]), random_prompts([2, 5])
    assert [*map(len, model.generate_batch(prompts, max_length=9, eos_token_id=[]))] == [7, 4]
    first = {"eos_token_id": list(range(1, models.VOCAB_SIZE)), "sequence_bias": [[[0], -99.0]]}
    assert [*map(len, model.generate_batch(prompts, min_length=6, **first))] == [5, 2]


def test_progress_is_shown_to_a_person_unless_it_is_turned_off(monkeypatch, capsys):
    model = tiny(["cpu"])
    model.generate_batch([[3]] * 3)
    monkeypatch.setattr("blockspread._util.audience.is_watched", lambda: True)
    model.generate_batch([[3]] * 3, progress=False)
    assert capsys.readouterr().err == ""
    model.generate_batch([[3]] * 3, skip=[1])
    shown = capsys.readouterr().err
    assert ("0/3" in shown, "1/3" in shown, "3/3" in shown) == (False, True, True)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("gpt2", {"prompts": [[3], []]}, r"prompts\[1\] is empty"),
        ("gpt2", {"prompts": [[3], [4, 67]]}, r"prompts\[1\]\[1\] is 67.*0 to 66"),
        ("t5", {"prompts": [[3], [-1]]}, r"prompts\[1\]\[0\] is -1"),
        ("gpt2", {"prompts": [[3], [1.5]]}, r"prompts\[1\] must hold integers"),
        ("gpt2", {"prompts": [3, 4]}, "wrap a single prompt in a list"),
        ("gpt2", {"prompts": ["Hello"]}, r"prompts\[0\] is text"),
        ("gpt2", {"prompts": {"ids": [[3]]}}, "prompts must be lists of token ids"),
        ("gpt2", {"prompts": [[{"role": "user"}]]}, "apply_chat_template"),
        ("gpt2", {"attention_mask": [[1], [1]]}, "must have the shape"),
        ("gpt2", {"attention_mask": [[0], [1, 1]]}, r"prompts\[0\] is empty"),
        ("gpt2", {"prompts": [[3, 4, 5]], "attention_mask": [[1, 0, 1]]}, "only before or after"),
        ("gpt2", {"batch_size": 2}, "max_rows limits"),
        ("gpt2", {"prompts": None}, "prompts must be lists of token ids, not None"),
        ("gpt2", {"prompts": [[3], [1] * 41]}, r"prompts\[1\].*41 tokens.*only 40 positions"),
        ("bart", {"prompts": [[3], [1] * 41]}, r"prompts\[1\].*41 positions"),
        ("gpt2", {"max_new_tokens": 40}, r"prompts\[1\].*room for 39 new tokens"),
        ("gpt2", {"max_new_tokens": [1]}, "has 1 numbers, but there are 2 prompts"),
        ("gpt2", {"max_new_tokens": [1, 0]}, r"max_new_tokens\[1\] must be at least 1"),
        ("gpt2", {"max_new_tokens": [1, None]}, r"max_new_tokens\[1\] must be an integer"),
        ("t5", {"max_new_tokens": [1, 2**30]}, r"prompts\[1\] has too many tokens"),
        (
            "gpt2",
            {"max_new_tokens": 31, "max_cache_tokens": 32},
            r"prompts\[1\] and its new tokens do not fit in max_cache_tokens=32.* 48",
        ),
        ("gpt2", {"max_rows": 0}, "max_rows must be at least 1"),
        ("gpt2", {"skip": [2]}, "an index in skip must be from 0 to 1"),
        ("gpt2", {"on_result": 3}, "on_result must be a function"),
        ("gpt2", {"output_scores": True}, "does not take output_scores"),
        ("t5", {"decoder_input_ids": [[0], [0]]}, "no decoder_input_ids"),
        ("gpt2", {"max_new_token": 3}, "Did you mean 'max_new_tokens'"),
        ("t5 encoder", {}, "cannot generate"),
    ],
)
def test_a_bad_call_is_named_before_any_work(name, arguments, message):
    model, done = families.ours(name, families.module(name), ["cpu"]), {}
    with pytest.raises((ValueError, TypeError), match=message):
        model.generate_batch(
            **{"prompts": [[3], [3, 4]], "on_result": done.__setitem__, **arguments}
        )
    assert done == {}


@pytest.mark.parametrize("name", ["t5", "gpt2"])
def test_padding_is_dropped_by_its_mask_and_otherwise_noticed(name):
    module, batch = families.module(name, pad_token_id=0), padded_prompts(name)
    model, mask = families.ours(name, module, ["cpu"]), batch["attention_mask"]
    batch["input_ids"] = np.where(mask, batch["input_ids"].clip(3), 0)
    rows = [ids[kept == 1].tolist() for ids, kept in zip(batch["input_ids"], mask, strict=True)]
    settings = {"max_new_tokens": 4, **VARIED}
    expected = alone(module, rows, **settings)
    assert model.generate_batch(batch, **settings) == expected
    assert model.generate_batch(**batch, **settings) == expected
    with pytest.warns(bs.Warning, match="seems to be padded"):
        model.generate_batch(batch["input_ids"], **settings)
