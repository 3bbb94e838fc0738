"""NCCL's buffers are in the plan, and are there only for stages that exchange something."""

import os
from unittest import mock

import numpy as np
import pytest

import blockspread as bs
import simulated_cuda
from blockspread._runtime import mesh_setup
from blockspread._runtime.buffers import ParamBuffers
from support import jobs, models
from support.meshes import Shape, source

MIB = 2**20
# With 32 channels: the two ends of a connection, and both ends for one ring or tree neighbour.
SEND, RECEIVE, NEIGHBOUR = 64 * MIB, 320 * MIB, 384 * MIB
GPT2_LARGE = {"model_type": "gpt2", "n_layer": 36, "n_embd": 1280, "n_head": 20}
PARTS = ("weights", "gradients", "optimizer", "activations")

pytestmark = pytest.mark.simulated


def controls():
    return simulated_cuda.Controls(os.environ["BLOCKSPREAD_CUDA_LIBRARIES"])


def nccl_bytes(plan):
    return [memory.get("nccl", 0) for memory in plan.memory.values()]


def train_one_stage():
    """Returns the bytes planned without GPUs and on this GPU, and the driver's peak."""
    mesh, simulator = bs.Mesh(pipeline=8), controls()
    work, ids = bs.Workload(batch_size=8, seq_len=16), np.arange(128).reshape(8, 16)
    config = {**GPT2_LARGE, "vocab_size": 2048}  # a tied head's gradient crosses the simulated NCCL
    with models.tiny([0]) as tiny:  # the self-tests need their arithmetic
        tiny.forward_backward(**models.batch())
        bs.AdamW(tiny).step()
    simulator.skip_arithmetic(True)
    with (
        mock.patch.object(ParamBuffers, "write"),
        mock.patch.object(mesh_setup, "_fingerprint", return_value=""),
    ):
        model = bs.init(config).spread_on_devices(mesh=mesh, workload=work).train()
    optimizer = bs.AdamW(model)
    for _ in range(2):
        model.forward_backward(ids, labels=ids)
        optimizer.step()
        optimizer.zero_grad()
    # The cuts depend on the GPU's rates, which a plan without GPUs has to assume.
    rates = model._state.placed.capacities.specs[0][:2]
    with mock.patch("blockspread._placement.capacities._TYPICAL_GPU", rates):
        before = bs.plan(config, range(8), max_memory="16GiB", mesh=mesh, workload=work)
    stages = [list(plan.memory.values())[mesh.rank] for plan in (before, model.plan)]
    planned = [sum(stage.values()) - stage["reserve"] for stage in stages]
    return *planned, simulator.take_peak_mapped_bytes(0)


def each_with_its_own_gpu(size, function, monkeypatch):
    """Runs a job as under `srun --gpus-per-task=1`, where each process sees its GPU as number 0."""
    monkeypatch.setenv("SIMULATED_CUDA_DEVICES", "1")
    job = jobs.Job(size)
    try:
        job.call(see_only_own_gpu)
        return job.call(function)
    finally:
        job.close()


def see_only_own_gpu():
    os.environ.update(CUDA_VISIBLE_DEVICES="0", SIMULATED_CUDA_FIRST_GPU=str(bs.Mesh().rank))


@pytest.mark.unsanitized
def test_the_plan_of_eight_stages_is_within_2_percent_of_the_drivers_peak(monkeypatch):
    stages = np.array(each_with_its_own_gpu(8, train_one_stage, monkeypatch)) / MIB
    print("MiB in bs.plan, in model.plan and at the driver's peak:", stages.round(), sep="\n")
    for planned in stages.T[:2]:
        assert planned == pytest.approx(stages.T[2], rel=0.02)


def capacities():
    mesh = bs.Mesh()
    with bs.init(models.config()).spread_on_devices(mesh=mesh, transport="host") as model:
        return list(model.plan.capacity.values())


def test_processes_that_each_call_their_own_gpu_0_have_all_of_it(monkeypatch):
    assert each_with_its_own_gpu(2, capacities, monkeypatch) == [[15.5 * 2**30]] * 2


def capacity_of_one_gpu(shape):
    model = bs.init(models.config()).spread_on_devices([0], mesh=bs.Mesh(), transport="host")
    with model:
        return model.plan.capacity["cuda:0"]


def test_processes_on_the_same_gpu_share_it(on):
    for capacity in on(Shape(2, 1, "cuda"), capacity_of_one_gpu):
        assert capacity == pytest.approx(7.5 * 2**30, rel=0.01)


def test_only_stages_that_exchange_something_are_connected(simulator):
    config = models.config("flan", num_layers=4, num_decoder_layers=4)
    blocks = [f"{stack}.block.{index}" for stack in ("encoder", "decoder") for index in range(4)]
    device_map = {block: index // 2 for index, block in enumerate(blocks)}
    options = {"device_map": device_map, "transport": "nccl", "workload": bs.Workload(2, 8)}
    before = [simulator.allocated_bytes(gpu) for gpu in range(4)]
    with bs.init(config).freeze_embeds().spread_on_devices(range(4), **options) as model:
        taken = [simulator.allocated_bytes(gpu) - before[gpu] for gpu in range(4)]
        planned = nccl_bytes(model.plan)
        assert planned == nccl_bytes(bs.plan(model, range(4), max_memory="16GiB", **options))
    assert taken == pytest.approx(planned, abs=36 * MIB)  # cuBLAS's workspace, and the weights
    # Neighbours exchange activations and gradients. Besides, the first GPU sends the decoder its
    # frozen embeddings, and the second sends the encoder's output to the last.
    links = [(2, 1), (3, 2), (2, 3), (1, 2)]
    expected = [2 * NEIGHBOUR + sends * SEND + receives * RECEIVE for sends, receives in links]
    assert planned == expected


def growth_after_connecting(shape, source, device_map):
    """The growth of the driver's memory beyond the model's own count, over every kind of call."""

    def besides():
        held = model._state.placed.held_bytes()
        return sum(controls().allocated_bytes(gpu) - size for gpu, size in held.items())

    options = {"device_map": device_map, "transport": "nccl"}
    with models.ignoring_spare_devices():
        if shape.size > 1:
            model = shape.spread(source.load(), device_map=device_map)
        else:
            model = source.load().spread_on_devices(range(4), **options)
    with model:
        before, batch, optimizer = besides(), source.batch(lengths=[3, 2]), bs.SGD(model)
        for mode in (model.train, model.eval):
            mode().forward_backward(**batch)
            optimizer.step()
        model(**batch)
        model.generate(batch["input_ids"][:1], max_new_tokens=2)
        return besides() - before


@pytest.mark.parametrize("name", ["t5", "bart", "gpt2"])
@pytest.mark.parametrize("device_map", ["even", "v"])
def test_no_call_needs_a_connection_that_was_not_made(on, name, device_map):
    growths = on(Shape(1, 4, "cuda"), growth_after_connecting, source(name), device_map)
    growths.append(growth_after_connecting(Shape(), source(name), device_map))
    assert max(growths) < MIB


def test_the_capacity_is_what_is_free_once_nccl_has_connected(simulator):
    """Over PCIe, NCCL uses far fewer channels than a plan without GPUs has to allow for."""
    simulator.set_nccl_channels(2)
    options = {"device_map": "even", "transport": "nccl"}
    with models.tiny([0, 1], **options) as model:
        assert nccl_bytes(model.plan) == pytest.approx([48 * MIB] * 2, abs=2 * MIB)
        free = 2**34 - simulator.mapped_bytes(1)
        assert model.plan.capacity["cuda:1"] == pytest.approx(free - 512 * MIB, abs=2 * MIB)
        # The old communicators are closed once the model has moved.
        capacity = model.plan.capacity
        assert model.freeze_embeds().plan.capacity == pytest.approx(capacity, abs=36 * MIB)
    plan = bs.plan(models.config(), [0, 1], max_memory="16GiB", **options)
    assert nccl_bytes(plan) == [2 * NEIGHBOUR] * 2
    assert "nccl" in str(plan)


def test_blocks_move_off_a_gpu_that_nccl_has_left_too_little_of(simulator):
    config = {"model_type": "gpt2", "n_layer": 8, "n_embd": 1024, "n_head": 8, "vocab_size": 64}
    options = {"transport": "nccl", "workload": bs.Workload(1, 8)}
    simulator.limit_memory(0, simulator.mapped_bytes(0) + 1300 * MIB)
    with (
        mock.patch.object(ParamBuffers, "write"),
        bs.init(config).spread_on_devices([0, 1], **options) as model,
    ):
        assert model.plan.fits
        assert 0 < model.plan.peak_bytes["cuda:0"] < 1300 * MIB - nccl_bytes(model.plan)[0]
        assert simulator.live_communicators() == 2
    simulator.limit_memory(1, simulator.mapped_bytes(1) + 1300 * MIB)
    with pytest.raises(bs.PlacementError, match="does not fit"):
        bs.init(config).spread_on_devices([0, 1], **options)
    assert simulator.live_communicators() == 0


@pytest.mark.smoke
def test_a_model_moves_on_gpus_too_full_for_a_second_set_of_communicators(simulator):
    config = {"model_type": "gpt2", "n_layer": 2, "n_embd": 8, "n_head": 1, "vocab_size": 64}
    with bs.init(config).spread_on_devices([0, 1], device_map="even", transport="nccl") as model:
        model.forward_backward([[1, 2]], labels=[[1, 2]])
        for gpu in (0, 1):
            simulator.limit_memory(gpu, simulator.mapped_bytes(gpu) + 64 * MIB)
        expected = model.grads()
        model.spread_on_devices([1, 0], device_map="even", transport="nccl")
        assert simulator.live_communicators() == 2
        assert models.same_bits(model.grads(), expected)


def held_while_connecting(shape):
    """The old model's memory and live communicators, after a step and at each reconnection."""
    with shape.spread(bs.init(models.config())) as model:
        model.forward_backward(**models.batch())
        old, seen, connect = model._state.placed, [], mesh_setup.connect

        def note():
            seen.append((sum(old.held_bytes().values()), controls().live_communicators()))

        note()
        with mock.patch.object(mesh_setup, "connect", lambda *each: note() or connect(*each)):
            model.freeze_embeds()
    return seen


def test_a_mesh_frees_its_activations_and_communicators_before_it_connects_again(on):
    for (before, _), (held, communicators) in on(Shape(1, 2, "cuda"), held_while_connecting):
        assert (held < before, communicators) == (True, 0)


def train_across_a_failed_move(shape):
    """The error in two batches' accumulated gradients when a move fails between the batches."""
    gradients = []
    for moves in (False, True):
        model = bs.init(models.config(), seed=0)
        if shape.size > 1:
            shape.spread(model)
        else:
            model.spread_on_devices([0, 1], device_map="even", transport="nccl")
        with model.eval():
            model.forward_backward(**models.batch())
            if moves:
                fails = not model.mesh or model.mesh.rank == 1
                fault = bs.OutOfMemoryError("planted") if fails else None
                with (
                    mock.patch.object(ParamBuffers, "write", side_effect=fault),
                    pytest.raises(bs.OutOfMemoryError, match="planted"),
                ):
                    model.freeze_embeds()
            model.forward_backward(**models.batch())
            gradients.append(model.grads())
    return max(models.relative_error(gradients[1][name], g) for name, g in gradients[0].items())


def test_the_old_model_trains_on_after_a_failed_move(on):
    errors = [train_across_a_failed_move(Shape())]
    for shape in (Shape(1, 2, "cuda"), Shape(2, 1, "cuda", zero=2)):
        errors += on(shape, train_across_a_failed_move)
    assert max(errors) < 1e-5
