"""A plan predicts, from the config alone, the memory that a run really takes."""

import dataclasses
import itertools
import json
import random

import numpy as np
import pytest

import blockspread as bs
from support import families, models, processes
from support.effort import THOROUGH
from support.published import MT5_XL

GIB = 2**30
FINE_TUNING = bs.Workload(batch_size=4, seq_len=128, freeze_embeds=True)
PLANNED = families.TRAINED + families.KINDS
OPTIMIZERS = {
    "adamw": bs.AdamW,
    "adafactor": bs.Adafactor,
    "sgd": bs.SGD,
    "sgd-momentum": lambda model: bs.SGD(model, momentum=0.9),
}


def run(model, work):
    """Runs what a workload describes, twice."""
    vocab_size = models.VOCAB_SIZE
    ids = np.arange(work.batch_size * work.seq_len).reshape(work.batch_size, -1) % vocab_size
    ids[ids == 2] = 3  # it is XLM's padding, and the end token that some classifiers read
    is_pair = model.task == "seq2seq"
    targets = (
        np.arange(work.batch_size * (work.target_len or work.seq_len)).reshape(work.batch_size, -1)
        % vocab_size
    )
    labels = targets if is_pair else ids % model.config.get("num_labels", vocab_size)
    if model.task == "sequence-classification":
        ids[:, -1], labels = 2, labels[:, 0]
        if model.config.get("problem_type"):
            labels = np.eye(5, dtype=np.float32)[labels]
    if work.lora_rank:
        model.add_lora(r=work.lora_rank)
    if work.freeze_embeds:
        model.freeze_embeds()
    if work.gradient_checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = work.optimizer and OPTIMIZERS[work.optimizer](model.train())
    for _ in range(2):
        if optimizer:
            model.forward_backward(
                ids, labels=labels, micro_batches=work.micro_batches, schedule=work.schedule
            )
            optimizer.step()
            optimizer.zero_grad()
        elif work.max_new_tokens:
            new = dict.fromkeys(["min_new_tokens", "max_new_tokens"], work.max_new_tokens)
            model.generate(ids, np.ones_like(ids), num_beams=work.num_beams, **new)
        else:
            model(
                ids,
                micro_batches=work.micro_batches,
                **{"decoder_input_ids": targets} if is_pair else {},
            )


def random_case(seed):
    choose = random.Random(seed).choice
    name = PLANNED[seed % len(PLANNED)]
    generates = families.task_of(name) in ("seq2seq", "causal-lm")
    kind = choose(["train"] * 4 + ["forward"] + ["generate"] * generates)
    work = bs.Workload(
        batch_size=choose([2, 5]),
        seq_len=choose([7, 20]),
        target_len=choose([None, 9]),
        optimizer=choose(list(OPTIMIZERS)) if kind == "train" else None,
        micro_batches=choose([None, 1, 3]),
        schedule=choose(["auto", "gpipe", "naive"]) if kind == "train" else "auto",
        gradient_checkpointing=choose([False, True]),
        freeze_embeds=choose([False, True]),
        lora_rank=choose([None, None, 2]),
        max_new_tokens=3 * (kind == "generate"),
        num_beams=choose([1, 2]),
    )
    offload = choose(
        [None, None, "optimizer", "weights" if work.lora_rank or kind != "train" else None]
    )
    return (
        name,
        work,
        choose([1, 2, 3]),
        {"dtype": choose(["float32", "bfloat16"]), "offload": offload},
    )


def plan_and_spread(seed, devices):
    name, work, count, options = random_case(seed)
    module, options = families.module(name), {**options, "workload": work, "device_map": "balanced"}
    with models.ignoring_spare_devices():
        model = families.ours(name, module, devices(count), **options)
    return model, work


@pytest.mark.simulated
@pytest.mark.unsanitized
@pytest.mark.parametrize("seed", range(210 if THOROUGH else 30))
def test_the_plan_matches_the_drivers_high_water_mark(gpus, simulator, seed):
    model, work = plan_and_spread(seed, gpus)
    plan = model.plan
    run(model, work)
    # What the driver holds besides is cuBLAS's workspace, which the reserve covers.
    ours = model._state.placed.held_bytes()
    besides = {gpu: simulator.allocated_bytes(gpu) - held for gpu, held in ours.items()}
    assert all(besides[gpu] <= plan.memory[f"cuda:{gpu}"]["reserve"] for gpu in ours)
    for gpu in ours:
        simulator.take_peak_bytes(gpu)
    run(model, dataclasses.replace(work, lora_rank=None))
    found = [simulator.take_peak_bytes(gpu) - besides[gpu] for gpu in ours]
    assert found == pytest.approx(list(plan.peak_bytes.values()), rel=0.01)


@pytest.mark.parametrize("seed", range(30, 450 if THOROUGH else 72))
def test_the_plan_matches_what_cpu_devices_report(seed):
    model, work = plan_and_spread(seed, lambda count: ["cpu"] * count)
    plan = model.plan
    run(model, work)
    assert model.peak_bytes() == pytest.approx(plan.peak_bytes, rel=0.01)


@pytest.mark.parametrize("has_adapter", [False, True])
def test_the_plan_for_experts_with_the_balancing_loss_is_exact(devices, has_adapter):
    name, work = "qwen3_moe balanced", bs.Workload(4, 12, optimizer="adafactor", micro_batches=2)
    module = families.module(name)
    model = bs.load(module.state_dict(), config=module.config, dtype="bfloat16")
    if has_adapter:
        model.add_lora(target_modules="all-linear")
    plan = model.spread_on_devices(devices(2), workload=work, device_map="even").plan
    run(model, work)
    assert model.peak_bytes() == plan.peak_bytes


@pytest.mark.slow
@pytest.mark.unsanitized
def test_the_plan_matches_the_resident_memory_of_a_large_run():
    predicted, grown = processes.script(
        """
        import numpy as np, blockspread as bs

        def memory(field):
            return 1024 * int(open("/proc/self/status").read().split(field)[1].split()[0])

        config = {"model_type": "gpt2", "n_layer": 8, "n_embd": 768, "vocab_size": 8000}
        work, ids = bs.Workload(batch_size=4, seq_len=96), np.arange(384).reshape(4, 96)
        before = memory("VmRSS:")
        plan = bs.plan(config, ["cpu", "cpu"], workload=work)
        model = bs.init(config).spread_on_devices(["cpu", "cpu"], workload=work).train()
        optimizer = bs.AdamW(model)
        model.forward_backward(ids, labels=ids)
        optimizer.step()
        print(sum(plan.peak_bytes.values()), memory("VmHWM:") - before)
        """
    ).split()
    assert int(predicted) > GIB
    assert int(predicted) == pytest.approx(int(grown), rel=0.05)


def test_mt5_xl_fits_four_gpus_of_16_gib():
    plan = bs.plan(MT5_XL, devices=[0, 1, 2, 3], max_memory="16GiB", workload=FINE_TUNING)
    assert plan.fits
    assert plan.assumptions == [
        "Going by the config alone, the head is separate from the embedding."
    ]
    assert all(sum(memory.values()) <= 16 * GIB for memory in plan.memory.values())
    totals = {
        part: sum(memory[part] for memory in plan.memory.values()) for part in plan.memory["cuda:0"]
    }
    parameters, embedding = 3_742_619_648, 250112 * 2048  # as transformers counts them
    assert totals["weights"] == pytest.approx(4 * parameters, rel=1e-5)
    assert totals["gradients"] == pytest.approx(4 * (parameters - embedding), rel=1e-5)
    assert totals["optimizer"] == 8 * (parameters - embedding)
    assert totals["reserve"] == 2 * GIB
    assert sum(plan.time_share.values()) == pytest.approx(1)
    assert plan.schedule == "zero-bubble"
    plain = dataclasses.replace(FINE_TUNING, schedule="1f1b")
    plain = bs.plan(MT5_XL, range(4), device_map="balanced", max_memory="16GiB", workload=plain)
    # With four micro-batches on four devices, 1F1B idles for 3/7 of the time before the update.
    assert plan.idle_share < 0.38
    assert plain.idle_share == pytest.approx(3 / 7, abs=0.03)


@pytest.mark.parametrize("side", [slice(0, 1), slice(-3, None)])
def test_padding_takes_no_more_than_the_plan(devices, gpus, side):
    config = {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 1, "vocab_size": 500}
    work, ids = bs.Workload(3, 10, optimizer=None), np.arange(30).reshape(3, 10)
    mask = np.ones_like(ids)
    mask[0, side] = 0
    cap = bs.plan(config, devices(1), workload=work).peak_bytes.popitem()[1]
    model = bs.init(config).spread_on_devices(devices(1), max_memory=cap, workload=work)
    found = model(ids, mask).logits.numpy()
    # Results that go to another kind of device are unpacked on the way.
    other = [gpus(1)[0] if devices(1) == ["cpu"] else "cpu", *devices(1)]
    with models.ignoring_spare_devices():
        model.spread_on_devices(other, device_map={"transformer": 1, "lm_head": 1})
    assert np.array_equal(found, model(ids, mask).logits.numpy())


def test_freezing_keeps_a_workload_of_inference():
    model = models.tiny(["cpu"], workload=bs.Workload(2, 8, optimizer=None))
    before = model.plan.peak_bytes
    assert model.freeze().plan.peak_bytes == before


def test_without_a_workload_it_trains_if_it_can():
    assert bs.plan(MT5_XL, range(4), max_memory="80GiB").summary.startswith("Training with AdamW")
    plan = bs.plan(MT5_XL, range(4), max_memory="8GiB")
    assert (plan.fits, plan.summary[:9]) == (True, "Inference")
    assert "training with AdamW would not fit" in plan.assumptions[-1]


def test_the_strategies():
    def peaks(device_map, caps):
        caps = {index: f"{size}GiB" for index, size in enumerate(caps)}
        work = dataclasses.replace(FINE_TUNING, schedule="1f1b")
        plan = bs.plan(MT5_XL, range(4), device_map=device_map, max_memory=caps, workload=work)
        assert plan.fits
        return np.array(list(plan.peak_bytes.values())) / GIB

    block = 1.1  # the largest, with its state and activations
    assert np.ptp(peaks("balanced", [40] * 4)) < block
    assert peaks("sequential", [20, 8, 40, 40]) == pytest.approx([19, 7, 26, 0], abs=block)
    low = peaks("balanced_low_0", [40] * 4)
    assert (low[0], np.ptp(low[1:]) < block) == (0, True)
    low = peaks("balanced_low_0", [40, 16, 16, 16])
    assert low[1:].min() > 15.5 - block > low[0]
    assert peaks("auto", [6, 40, 10, 12])[1] > 20


def test_no_split_that_fits_is_missed_or_much_faster():
    """Against every pair of cuts, each planned exactly."""
    config = {
        "model_type": "llama",
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_hidden_layers": 6,
        "num_attention_heads": 4,
        "vocab_size": 900,
    }
    work, outcomes = bs.Workload(batch_size=4, seq_len=64, micro_batches=4, schedule="1f1b"), set()
    names = ["model.embed_tokens", *(f"model.layers.{index}" for index in range(6)), "lm_head"]
    every = [
        bs.plan(
            config,
            ["cpu"] * 3,
            device_map={name: (i >= a) + (i >= b) for i, name in enumerate(names)},
            max_memory="1GB",
            workload=work,
        )
        for a, b in itertools.combinations_with_replacement(range(9), 2)
    ]

    def speed(plan):
        return (1 - plan.idle_share) * sum(share > 0 for share in plan.time_share.values())

    for seed in range(12):
        caps = {
            f"cpu:{index}": int(size)
            for index, size in enumerate(np.random.default_rng(seed).uniform(8e6, 55e6, 3))
        }
        fitting = [
            each for each in every if all(each.peak_bytes[d] <= cap for d, cap in caps.items())
        ]
        found = bs.plan(config, ["cpu"] * 3, max_memory=caps, workload=work)
        outcomes.add(found.fits)
        assert found.fits >= bool(fitting)
        route = [found.device_map[name] for name in names]
        if fitting and route != sorted(route):  # the placement is V-shaped
            assert speed(found) > max(map(speed, fitting))
        elif fitting:
            assert max(found.time_share.values()) < 1.05 * min(
                max(each.time_share.values()) for each in fitting
            )
    assert outcomes == {False, True}


def test_spreading_refuses_before_it_reads_a_weight(devices, tmp_path):
    bs.init(models.config(d_ff=40_000)).save_pretrained(tmp_path)
    model = bs.load(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"")
    with pytest.raises(
        bs.PlacementError,
        match="does not fit: c.* too much.*It would fit with optimizer=.adafactor",
    ):
        model.spread_on_devices(devices(2), max_memory="45MiB", workload=bs.Workload(2, 8))


def test_tensor_names_settle_whether_the_head_is_separate(tmp_path):
    def weights(source):
        plan = bs.plan(source, ["cpu"], workload=bs.Workload(optimizer=None))
        return plan.weight_bytes["cpu:0"], plan.assumptions

    tied, separate = weights(models.config()), weights(models.config(scale_decoder_outputs=False))
    assert (separate[0] - tied[0], "tied to" in tied[1][0]) == (4 * 67 * 19, True)
    bs.init(models.config()).save_pretrained(tmp_path, max_shard_size="20KB")
    (tmp_path / "config.json").write_text(json.dumps(models.config(tie_word_embeddings=False)))
    for shard in tmp_path.glob("*.safetensors"):
        shard.unlink()
    assert weights(tmp_path) == (tied[0], [])


def test_a_step_takes_more_micro_batches_or_the_naive_schedule_to_fit(devices):
    def peak(**options):
        model = models.tiny(devices(2))
        return (
            models.step(model, inputs, **options),
            model.device_map,
            list(model.peak_bytes().values()),
        )

    inputs = models.batch([12] * 20, [12] * 20)
    expected, placed, roomy = peak()
    for options in ({"micro_batches": 20}, {"micro_batches": 20, "schedule": "naive"}):
        caps = peak(**options)[2]
        assert caps[0] < roomy[0]
        model = models.tiny(devices(2), max_memory=dict(enumerate(caps)), device_map=placed)
        models.assert_step_matches(models.step(model, inputs), expected)
        roomy = caps


def test_mistakes_are_named():
    gpt2 = {"model_type": "gpt2"}
    for call, kind, message in [
        (lambda: bs.Workload(batch_size=0), ValueError, "batch_size must be from 1"),
        (lambda: bs.Workload(freeze_embeds="no"), TypeError, "must be True or False"),
        (lambda: bs.Workload(optimizer="lion"), ValueError, "optimizer must be one of"),
        (
            lambda: bs.Workload(batch_size=2**20, seq_len=2**20),
            ValueError,
            "at most 67,108,864 tokens",
        ),
        (lambda: bs.plan(gpt2, workload={"batch_size": 1}), TypeError, "must be a bs.Workload"),
        (lambda: bs.Workload(lora_target_modules=["q"]), ValueError, "without lora_rank"),
        (lambda: bs.plan(3), TypeError, "expected a hub name, a folder, a config"),
        (lambda: bs.plan(gpt2, offload="disk"), ValueError, "offload must be one of"),
        (lambda: bs.plan(gpt2, workload=bs.Workload(seq_len=2000)), ValueError, "1024"),
        (
            lambda: bs.plan(gpt2, workload=bs.Workload(max_new_tokens=1000)),
            ValueError,
            "beyond the model's 1024",
        ),
        (
            lambda: bs.plan(gpt2, workload=bs.Workload(), offload="weights"),
            ValueError,
            "cannot be trained",
        ),
    ]:
        with pytest.raises(kind, match=message):
            call()
