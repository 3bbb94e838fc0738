"""Advice on memory works when it is followed, and its first change keeps the devices busy."""

import dataclasses
import re

import numpy as np
import pytest

import blockspread as bs
from blockspread._util.sizes import format_size
from support import models
from support.published import LLAMA_8B, LLAMA_70B, MT5_XL

FIELDS = {each.name for each in dataclasses.fields(bs.Workload)}


def arguments_in(sentence):
    """The keyword arguments that a sentence of advice spells."""
    pairs = re.findall(r'(\w+)=(\[.*?]|".*?"|\w+)', sentence)
    count = re.search(r"(\d+) such devices", sentence)
    devices = {"devices": range(int(count[1]))} if count else {}
    return devices | {name: eval(value) for name, value in pairs}


def plan(source, **arguments):
    fields = {name: arguments.pop(name) for name in FIELDS & set(arguments)}
    return bs.plan(source, workload=bs.Workload(**fields), **arguments)


def job(devices, size, rows, tokens, **others):
    shape = {"batch_size": rows, "seq_len": tokens}
    return {"devices": range(devices), "max_memory": f"{size}GiB", **shape, **others}


def follow(source, given):
    """Checks what each sentence claims. Returns the arguments of each, and the plan they give."""
    problem, *sentences = plan(source, **given).advice
    assert problem.startswith("The workload does not fit: ")
    followed = []
    for sentence in sentences:
        changes = arguments_in(sentence)
        found = plan(source, **given | changes)
        assert found.fits, sentence
        assert found.schedule != "naive" or "would be idle" in sentence
        host = f"take {format_size(found.host_bytes)} of the host's memory"
        assert (host in sentence) == ("offload" in given | changes)
        followed.append((changes, found))
    offloads = ["offload" in changes for changes, _ in followed]
    assert offloads == sorted(offloads)
    return followed


def test_llama_8b_on_two_gpus_is_advised_bfloat16_and_lora_and_not_the_half_idle_lora_alone():
    given = job(2, 24, 4, 2048)
    (first, found), (more, _), (last, _) = follow(LLAMA_8B, given)
    assert first == {"dtype": "bfloat16", "lora_rank": 8}
    assert found.idle_share < 0.2
    assert last["offload"] == "optimizer"

    alone = plan(LLAMA_8B, **given, lora_rank=8)
    assert (alone.fits, alone.idle_share) == (True, pytest.approx(0.5, abs=1e-3))
    assert "only with the naive schedule" in alone.advice[0]
    assert arguments_in(alone.advice[1]) == {"dtype": "bfloat16"}

    fewer = plan(LLAMA_8B, **given | {"devices": more["devices"][:-1]})
    assert (fewer.fits, fewer.schedule) == (True, "naive")


def test_single_changes_are_listed_from_the_cheapest():
    followed = follow(MT5_XL, job(2, 24, 4, 128, freeze_embeds=True))
    assert [changes for changes, _ in followed] == [
        {"lora_rank": 8},
        {"optimizer": "adafactor"},
        {"devices": range(3)},
        {"offload": "optimizer"},
    ]


@pytest.mark.parametrize(
    ("source", "given", "first"),
    [
        (LLAMA_8B, job(1, 20, 4, 2048), "dtype lora_rank gradient_checkpointing"),
        (LLAMA_8B, job(2, 24, 512, 2048), "dtype lora_rank"),
        (LLAMA_8B, job(1, 24, 1, 128, optimizer=None), "dtype"),
        (LLAMA_8B, job(1, 12, 2, 2048), "dtype lora_rank gradient_checkpointing quantize"),
        (LLAMA_70B, job(1, 48, 1, 128, optimizer=None), "dtype quantize"),
        (LLAMA_70B, job(1, 48, 1, 128, optimizer=None, quantize="int8"), "dtype quantize"),
        (LLAMA_70B, job(1, 24, 1, 128), "dtype lora_rank offload"),
        (LLAMA_70B, job(1, 24, 1, 128, offload="optimizer"), "dtype lora_rank offload"),
        (MT5_XL, job(4, 18, 32, 128, micro_batches=1), "micro_batches"),
        (MT5_XL, job(4, 18, 32, 128, schedule="gpipe"), "schedule"),
        (MT5_XL, job(4, 20, 16, 128, device_map="even"), "device_map"),
    ],
)
def test_changes_are_combined_as_far_as_is_needed(source, given, first):
    assert list(follow(source, given)[0][0]) == first.split()


def test_offload_is_also_advised_with_four_bits_for_a_smaller_host():
    *_, (floats, large), (quantized, small) = follow(LLAMA_70B, job(1, 24, 1, 128))
    assert quantized == floats | {"quantize": "nf4"}
    assert small.host_bytes < large.host_bytes / 3


def test_a_remedy_that_leaves_devices_idle_says_so_and_follows_the_others():
    *busy, idle = plan(LLAMA_8B, **job(2, 18, 2, 800, lora_rank=8)).advice[1:]
    assert busy == [
        'It would fit with dtype="bfloat16".',
        "It would fit with gradient_checkpointing=True.",
    ]
    share = plan(LLAMA_8B, **job(3, 18, 2, 800, lora_rank=8)).idle_share
    assert idle.endswith(
        f"3 such devices, but the devices would be idle about {share:.0%} of the time."
    )


def test_there_may_be_no_remedy():
    advice = plan(LLAMA_70B, **job(1, 1, 1, 128)).advice
    assert advice[1:] == ["No setting would make it fit; it needs larger devices."]


def test_the_advised_batch_is_the_largest_halving_that_fits():
    model = bs.init(models.config(d_ff=4000))
    given = {"devices": ["cpu"], "seq_len": 16, "optimizer": None}
    given["max_memory"] = plan(model, **given, batch_size=2, dtype="bfloat16").peak_bytes["cpu:0"]
    ((changes, _),) = follow(model, given | {"batch_size": 512})
    assert changes == {"dtype": "bfloat16", "batch_size": 128}
    assert not plan(model, **given | changes | {"batch_size": 256}).fits


def test_running_out_in_generation_gives_advice_that_works():
    model, ids = models.tiny(["cpu"], max_memory="200KB"), np.ones((32, 30), int)
    with pytest.raises(bs.OutOfMemoryError, match="It would fit with a batch of") as caught:
        model.generate(ids, max_new_tokens=4)
    model.generate(ids[: int(re.search(r"batch of (\d+)", str(caught.value))[1])], max_new_tokens=4)
    model.forward_backward([[1]], labels=[[1]])
    with pytest.raises(bs.OutOfMemoryError, match="held too; try a smaller batch"):
        model.generate(ids, max_new_tokens=4)


def test_running_out_in_a_step_names_the_method_to_call(devices):
    model = models.tiny(
        devices(2), changes={"num_layers": 8}, max_memory="600KB", device_map="balanced"
    )
    inputs = models.batch([100] * 2, [100] * 2)
    with pytest.raises(
        bs.OutOfMemoryError,
        match=r"out of memory.*It would fit with gradient_checkpointing_enable\(\)",
    ):
        model.forward_backward(**inputs)
    model.gradient_checkpointing_enable().forward_backward(**inputs)
    assert bs.AdamW(model).step() > 0


def test_an_optimizer_that_does_not_fit_leaves_memory_for_the_one_advised():
    model = bs.init(models.config(d_ff=4000))
    model.spread_on_devices(["cpu"], max_memory=3.6 * 4 * model.num_parameters())
    model.forward_backward([[1]], labels=[[1]])
    first = bs.AdamW(model)
    with pytest.raises(bs.OutOfMemoryError, match="optimizer state.*would fit with bs.Adafactor"):
        first.step()
    assert bs.Adafactor(model, beta1=0.9).step() > 0


def test_weights_that_do_not_fit_get_advice_without_a_workload():
    config = {"model_type": "gpt2", "n_layer": 8, "n_embd": 256, "n_head": 4, "vocab_size": 100}
    options = {"devices": ["cpu"], "max_memory": "20MiB"}
    with pytest.raises(bs.PlacementError, match=r'weights do not fit.*fit with dtype="bfloat16"'):
        bs.init(config).spread_on_devices(**options)
    bs.init(config, dtype="bfloat16").spread_on_devices(**options)([[1] * 128])
