"""Training on real MPI ranks, with NCCL on GPUs, matches one process that has the whole batch."""

import gc
import itertools
import warnings

import numpy as np
import pytest

import blockspread as bs
from support import meshes, models
from support.meshes import Shape, assert_same_training, own_rows, source, train

KINDS = ["cpu", "cuda"]
ALL = [
    Shape(*mesh, kind, zero)
    for mesh, kind, zero in itertools.product([(2, 1), (1, 2), (2, 2)], KINDS, range(4))
]
# Meshes whose shards are uneven, and meshes with several devices in each process.
ODD = [
    Shape(3, 1, "cpu", 3),
    Shape(3, 1, "cuda", 1),
    Shape(1, 3, "cuda"),
    Shape(2, 1, "cpu", 2, devices=2),
    Shape(2, 1, "cuda", 3, devices=2),
    Shape(1, 2, "cuda", devices=2),
    Shape(2, 2, "cpu", 1, devices=2),
]
# Epsilon is large, because Adam turns the noise in a gradient that should be zero into real steps.
# At a larger rate of SGD, the tagger's curve moves by 5e-5 with the instruction set alone.
OPTIMIZERS = {
    "adamw": lambda model: bs.AdamW(model, lr=1e-2, eps=1e-4, max_grad_norm=1.0),
    "sgd": lambda model: bs.SGD(model, lr=0.02, momentum=0.9, weight_decay=0.01),
    "adafactor": lambda model: bs.Adafactor(model, beta1=0.5, max_grad_norm=1.0),
}
CHANGES = {
    None: lambda model: None,
    "freeze": lambda model: model.freeze_embeds().freeze("*.SelfAttention.k.*"),
    "lora": lambda model: model.add_lora(r=3, lora_dropout=0.1),
    "lora everywhere": lambda model: model.add_lora(r=2, target_modules="all-linear"),
    "recompute": lambda model: model.gradient_checkpointing_enable(),
    "resize": lambda model: model.resize_token_embeddings(models.VOCAB_SIZE + 4),
    "merge": lambda model: model.merge_adapter().unfreeze(),
}


def curve(shape, source, optimizer="adamw", first=None, change=None, dtype="float32", **options):
    """Trains for four steps, with `change` applied after two. Returns the curve and the weights."""
    step = {key: options.pop(key) for key in ("schedule", "micro_batches") if key in options}
    model = source.load(dtype=dtype, quantize=options.pop("quantize", None))
    CHANGES[first](model)
    shape.spread(model, **options).train(seed=5)
    model._state.loss_scale.scale = min(model.loss_scale, 256.0)
    updater = OPTIMIZERS[optimizer](model)
    history = train(model, updater, source, range(2), **step)
    CHANGES[change](model)
    history += train(model, updater, source, range(2, 4), **step)
    with model:
        return history, model.state_dict()


@pytest.mark.parametrize("shape", ALL + ODD, ids=str)
def test_the_loss_curve_matches_that_of_one_process(on, shape):
    found = on(shape, curve, source(), micro_batches=2)
    assert_same_training(found, curve(Shape(), source()))


@pytest.mark.parametrize(
    ("shape", "offload"),
    [
        (Shape(2, 2, "cpu", 3), None),
        (Shape(3, 1, "cpu", 3), "weights"),
        (Shape(2, 1, "cuda", 3, devices=2), None),
    ],
    ids=str,
)
def test_qlora_matches_one_process(on, shape, offload):
    options = {"first": "lora everywhere", "change": "recompute"}
    options["quantize"] = {"*": "nf4", "*.k": "int8"}
    found = on(shape, curve, source(), micro_batches=2, offload=offload, **options)
    assert_same_training(found, curve(Shape(), source(), **options))


def step(shape, source, batches, **options):
    """`batches` has an entry for each accumulated call, which lists each replica's batch."""
    with shape.spread(source.load()) as model, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "no label in this batch")
        own = [each[model.mesh.data_rank] for each in batches]
        if len(own) > 1:
            options["num_items_in_batch"] = model.mesh.sum(
                sum((each["labels"] != -100).sum() for each in own)
            )
        loss = 0.0
        for each in own:
            loss += float(model.forward_backward(**each, **options).loss)
            gradients = model.grads()
        return loss, gradients


def reference_step(inputs, name="t5"):
    import torch

    from support import families

    module = families.module(name)
    loss = module(**{key: torch.from_numpy(value) for key, value in inputs.items()}).loss
    loss.backward()
    return loss.item(), {name: each.grad.numpy() for name, each in module.named_parameters()}


def cut(inputs, *places):
    parts = {key: np.split(value, places) for key, value in inputs.items()}
    return [{key: parts[key][i] for key in parts} for i in range(len(places) + 1)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("schedule", ["auto", "naive", "gpipe", "1f1b", "zero-bubble"])
def test_one_row_against_seven_gives_transformers_gradients(on, kind, schedule):
    inputs = source().batch(lengths=[9, 3, 14, 1, 6, 12, 2, 8])
    options = {"schedule": schedule, "micro_batches": None if schedule == "auto" else 5}
    for found in on(Shape(2, 2, kind, 3), step, source(), [cut(inputs, 1)], **options):
        models.assert_step_matches(found, reference_step(inputs))


@pytest.mark.parametrize("shape", [each for each in ALL if each.size == 4], ids=str)
def test_accumulating_while_a_replica_has_no_label(on, shape):
    inputs = source().batch(lengths=[9, 3, 14, 1, 6, 12, 2, 8])
    inputs["labels"][[0, 1, 7]] = -100
    parts = cut(inputs, 2, 5, 7)
    for found in on(shape, step, source(), [parts[:2], parts[2:]], micro_batches=2):
        models.assert_step_matches(found, reference_step(inputs))


def test_no_label_in_any_replica(on):
    inputs = source().batch()
    inputs["labels"][:] = -100
    for loss, gradients in on(Shape(2, 1, zero=3), step, source(), [cut(inputs, 2)]):
        assert loss == 0
        assert not any(each.any() for each in gradients.values())


@pytest.mark.parametrize("shape", [Shape(2, 2, "cpu", 3), Shape(2, 2, "cuda", 2)], ids=str)
@pytest.mark.parametrize("name", ["gpt2", "bart", "llama 3", "llama with biases", "t5 tagger"])
def test_every_family(on, shape, name):
    found = on(shape, curve, source(name), "sgd", micro_batches=2)
    assert_same_training(found, curve(Shape(), source(name), "sgd"))


@pytest.mark.parametrize(
    ("name", "zero", "options"),
    [
        ("gemma3", 3, {"change": "resize"}),
        ("phi3 long", 1, {}),
        ("gpt_neox", 2, {"change": "recompute"}),
        ("opt projected", 3, {"change": "lora everywhere"}),
        ("umt5", 1, {}),
        ("marian", 3, {}),
        ("m2m_100", 3, {"offload": "weights", "first": "lora"}),
        ("bert", 3, {}),
        ("bert classifier", 2, {"change": "lora"}),
        ("xlm", 1, {}),
        ("mixtral", 3, {"optimizer": "adafactor"}),
        ("mixtral", 1, {"first": "lora everywhere", "change": "merge"}),
        ("qwen3_moe balanced", 2, {"change": "lora everywhere"}),
        ("qwen3_moe balanced", 3, {"change": "recompute"}),
    ],
    ids=str,
)
def test_every_kind_of_layer(on, name, zero, options):
    options = {"optimizer": "sgd", "micro_batches": 2, **options}
    found = on(Shape(2, 2, "cpu", zero), curve, source(name), **options)
    assert_same_training(found, curve(Shape(), source(name), **options))


@pytest.mark.parametrize(
    "shape", [Shape(2, 1), Shape(1, 2), Shape(2, 2, "cpu", 3), Shape(2, 2, "cuda", 2)], ids=str
)
def test_the_balancing_loss_is_that_of_all_the_replicas_rows(on, shape):
    name = "qwen3_moe balanced"
    inputs = source(name).batch(lengths=[9, 3, 14, 2, 6])
    parts = cut(inputs, 1) if shape.data > 1 else [inputs]
    for found in on(shape, step, source(name), [parts], micro_batches=2):
        models.assert_step_matches(found, reference_step(inputs, name))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("zero", "options"),
    [
        (0, {"optimizer": "adafactor"}),
        (1, {"optimizer": "adafactor"}),
        (3, {"optimizer": "adafactor", "change": "freeze"}),
        (1, {"change": "freeze"}),
        (2, {"first": "freeze", "change": "recompute"}),
        (3, {"change": "lora"}),
        (3, {"first": "lora", "change": "merge"}),
        (3, {"change": "resize"}),
        (1, {"offload": "optimizer"}),
        (3, {"offload": "optimizer", "optimizer": "adafactor"}),
        (3, {"offload": "weights", "first": "lora"}),
        (3, {"transport": "host"}),
    ],
    ids=str,
)
def test_with_every_way_of_training(on, kind, zero, options):
    found = on(Shape(2, 2, kind, zero), curve, source(), **options)
    assert_same_training(found, curve(Shape(), source(), **options))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("kind", "tolerance"), [("cpu", 2e-3), ("cuda", 3e-2)])
@pytest.mark.parametrize("zero", [1, 3])
def test_half_precision(on, dtype, kind, tolerance, zero):
    """A master weight's last digit decides how its weight rounds. A GPU also rounds activations."""
    found = on(Shape(2, 2, kind, zero), curve, source("llama 3"), "sgd", dtype=dtype)
    assert_same_training(found, curve(Shape(), source("llama 3"), "sgd", dtype=dtype), tolerance)


@pytest.mark.parametrize("kind", KINDS)
def test_a_token_that_goes_back_and_forth_between_processes(on, kind):
    blocks = [f"{stack}.block.{i}" for stack in ("encoder", "decoder") for i in range(2)]
    device_map = dict(zip(blocks, [1, 0, 1, 0], strict=True)) | {"lm_head": 1}
    found = on(Shape(2, 2, kind, 3), curve, source(), device_map=device_map, micro_batches=3)
    assert_same_training(found, curve(Shape(), source()))


def train_while_moving(shape, source, others):
    """Moves the model to another mesh between each backward pass and its update."""
    model = shape.spread(source.load(dtype="float32")).train(seed=5)
    optimizer, history = OPTIMIZERS["adamw"](model), []
    for seed, other in enumerate(others):
        loss = float(model.forward_backward(**own_rows(model, source.batch(seed))).loss)
        other.spread(model)
        history.append((loss, optimizer.step()))
        optimizer.zero_grad()
    return history, model.state_dict()


def test_moving_between_meshes_and_stages(on):
    others = [Shape(2, 1, zero=0), Shape(1, 2, "cuda"), Shape(2, 1, "cuda", 3), Shape()]
    found = on(Shape(2, 1, "cuda", 1), train_while_moving, source(), others)
    assert_same_training(found, curve(Shape(), source()))


def train_with_a_stale_optimizer(shape, source, kind):
    """Only the last rank keeps the first optimizer alive, as a late garbage collection would."""
    model = source.load()
    first = OPTIMIZERS[kind](model)
    if kind == "adamw":
        train(shape.spread(model), first, source, [0])
    if bs.Mesh().rank < shape.size - 1:
        del first
    shape.spread(model, workload=bs.Workload(batch_size=8, seq_len=16))
    optimizer = OPTIMIZERS["sgd"](model)
    history = train(model, optimizer, source, [1])
    shape._replace(zero=0).spread(model)
    return history + train(model, optimizer, source, [2, 3]), model.state_dict()


@pytest.mark.parametrize("kind", ["adamw", "adafactor"])
def test_an_optimizer_may_be_gone_in_only_some_processes(on, kind):
    found = on(Shape(2, 1, zero=1), train_with_a_stale_optimizer, source(), kind)
    assert_same_training(found, train_with_a_stale_optimizer(Shape(), source(), kind))


def overflow(shape, source):
    model = shape.spread(source.load())
    optimizer, before = bs.AdamW(model), model.state_dict()
    batch = own_rows(model, source.batch())
    weights = np.full(batch["labels"].shape, np.inf if model.mesh.data_rank else 1)
    model.forward_backward(**batch, label_weights=weights)
    with pytest.warns(bs.Warning, match="this update was skipped"):
        optimizer.step()
    return models.same_bits(before, model.state_dict())


def test_an_overflow_in_one_replica_makes_all_skip(on):
    assert all(on(Shape(2, 2, zero=2), overflow, source()))


def order_of_events(shape, source):
    import time

    from blockspread._distributed import progress

    model, starts, accept = shape.spread(source.load()), [], progress.ProgressThread._accept
    with pytest.MonkeyPatch.context() as patch, bs.trace() as trace:
        patch.setattr(
            progress.ProgressThread,
            "_accept",
            lambda *a: (starts.append(time.perf_counter()), accept(*a)),
        )
        model.forward_backward(**source.batch(), micro_batches=1)
    (backward,) = (event for event in trace.events if event.kind == "backward")
    return sum(backward.start < each < backward.end for each in starts)


def test_gradients_are_reduced_during_the_backward_pass(on):
    assert min(on(Shape(2, 1, zero=2), order_of_events, source())) >= 4


@pytest.mark.parametrize("schedule", ["gpipe", "zero-bubble"])
def test_nccl_between_the_gpus_of_one_process(gpus, need_gpus, simulator, schedule):
    need_gpus(3)
    inputs, before = source().batch(), simulator and simulator.call_count("ncclSend")
    with source().load().spread_on_devices(gpus(3), device_map="even", transport="nccl") as model:
        found = models.step(model, inputs, micro_batches=3, schedule=schedule)
        ids = model.generate(inputs["input_ids"], inputs["attention_mask"], max_new_tokens=4)
    models.assert_step_matches(found, reference_step(inputs))
    alone = meshes.Shape().spread(source().load())
    expected = alone.generate(inputs["input_ids"], inputs["attention_mask"], max_new_tokens=4)
    assert ids.tolist() == expected.tolist()
    assert not simulator or simulator.call_count("ncclSend") - before > 6 + 3 * 4


@pytest.mark.simulated
@pytest.mark.parametrize("call", ["ncclSend", "ncclRecv", "ncclGroupEnd", "cuLaunchKernel"])
def test_one_process_goes_on_after_a_failure_beside_nccl(gpus, simulator, call):
    inputs = source().batch()
    with source().load().spread_on_devices(gpus(2), device_map="even", transport="nccl") as model:
        expected = models.step(model, inputs, micro_batches=3)
        simulator.fail_call(call, after=2 if call.startswith("nccl") else 150)
        with pytest.raises(bs.DeviceError, match=call):
            model.forward_backward(**inputs, micro_batches=3)
        assert models.same_bits(models.step(model, inputs, micro_batches=3)[1], expected[1])


@pytest.mark.simulated
@pytest.mark.parametrize("gemms", ["auto", "plain"])
def test_cublas_loads_no_kernel_beside_nccls_work(gpus, simulator, monkeypatch, gemms):
    """Each ragged batch has new shapes, and a second call adds where the first overwrote."""
    monkeypatch.setenv("BLOCKSPREAD_PRODUCTS", gemms)
    with source().load().spread_on_devices(gpus(2), device_map="even", transport="nccl") as model:
        for seed in (0, 0, 1):
            model.forward_backward(**source().batch(seed), micro_batches=3)
        model.generate([[3, 4]], max_new_tokens=2)
        assert simulator.take_violations() == []

        captures = simulator.call_count("cuStreamBeginCapture")
        model.zero_grad()
        model.forward_backward(**source().batch(1), micro_batches=3, schedule="gpipe")
        assert simulator.call_count("cuStreamBeginCapture") == captures  # it knows those shapes

        simulator.break_graphs("invalidated")
        with pytest.raises(bs.DeviceError, match="could not be loaded ahead.*one GPU"):
            model.forward_backward(**source().batch(lengths=[19]))


@pytest.mark.simulated
def test_no_garbage_is_collected_while_nccl_runs(gpus):
    seen = []

    class Streamer:
        def put(self, ids):
            seen.append(gc.isenabled())

        end = gc.isenabled

    with source().load().spread_on_devices(gpus(2), device_map="even", transport="nccl") as model:
        model.generate([[3, 4]], min_new_tokens=2, max_new_tokens=2, streamer=Streamer())
    assert (seen, gc.isenabled()) == ([False] * 3, True)
