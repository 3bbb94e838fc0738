"""A repeated pass is one CUDA graph launch, with the same bits as the separate launches."""

import gc
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blockspread as bs
from blockspread import _core
from simulated_cuda.count import count
from support import models

GPT2 = {
    "model_type": "gpt2",
    "vocab_size": models.VOCAB_SIZE,
    "n_embd": 16,
    "n_head": 2,
    "n_layer": 1,
}
T5 = models.config("flan", d_model=16, d_kv=8, num_heads=1, num_layers=1, num_decoder_layers=1)
MIXTRAL = {
    "model_type": "mixtral",
    "vocab_size": models.VOCAB_SIZE,
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_local_experts": 5,
    "initializer_range": 0.3,
}
STEPS = 4  # the last two are replayed
CALLS = ("cuStreamBeginCapture", "cuGraphLaunch")


@pytest.fixture
def spread(monkeypatch):
    """Makes a model that has dropout, with graphs "auto" or "plain"."""
    opened = []

    def make(graphs="auto", devices=(0,), config=GPT2, dtype="float32", **options):
        monkeypatch.setenv("BLOCKSPREAD_GRAPHS", graphs)
        model = bs.init(config, seed=0, dtype=dtype).spread_on_devices(list(devices), **options)
        opened.append(model)
        model.forward(**batch(0, (2,)))  # the devices read the variable and self-test here
        return model.train(seed=1)

    yield make
    for model in opened:
        model.close()


def batch(step, lengths=(5, 3)):
    """A batch whose ids and label count change with the step, but whose shape does not."""
    inputs = models.batch(lengths, lengths, seed=step)
    inputs["labels"][0, 1 : min(1 + step % 3, lengths[0] - 1)] = -100
    return inputs


def train(model, batches, **options):
    """Each step's loss and gradients, and how many graphs each launched."""
    optimizer, results, graphs = bs.SGD(model, lr=0.1), [], []
    for inputs in batches:
        before = _core.launched_graphs()
        loss, gradients = models.step(model, inputs, **options)
        graphs.append(_core.launched_graphs() - before)
        results.append((loss, {name: each.tobytes() for name, each in gradients.items()}))
        optimizer.step()
    return results, graphs


def compare(spread, batches, prepare=lambda model: None, step=None, **options):
    """Asserts that graphs do not change training. Returns the graphs launched in each step."""
    runs = []
    for graphs in ("plain", "auto"):
        model = spread(graphs, **options)
        prepare(model)
        runs.append(train(model, batches, **step or {}))
    (expected, none), (found, graphs) = runs
    assert not any(none)
    assert found == expected
    return graphs


BATCHES = [batch(step) for step in range(STEPS)]


@pytest.mark.parametrize(
    ("config", "dtype"), [(T5, "float32"), (T5, "bfloat16"), (GPT2, "float16")]
)
def test_new_masks_and_label_counts_reach_a_replayed_pass(spread, config, dtype):
    def lower_the_loss_scale(model):
        model._state.loss_scale.scale = min(model.loss_scale, 64.0)

    graphs = compare(spread, BATCHES, lower_the_loss_scale, config=config, dtype=dtype)
    assert graphs == [0, 0, 2, 2]


@pytest.mark.parametrize(("balances", "dtype"), [(False, "float32"), (True, "bfloat16")])
def test_new_routes_and_loads_reach_a_replayed_pass(spread, balances, dtype):
    """The balancing loss adds a routing pass, whose counts the backward pass reads."""
    config = MIXTRAL | {"output_router_logits": balances, "router_aux_loss_coef": 0.5}
    assert compare(spread, BATCHES, config=config, dtype=dtype)[-1] == 2 + balances


def test_passes_that_overwrite_the_gradients_and_passes_that_add_are_both_replayed(spread):
    runs = []
    for graphs in ("plain", "auto"):
        model, launched = spread(graphs), []
        for first, second in itertools.pairwise(BATCHES):
            model.zero_grad()
            before = _core.launched_graphs()
            model.forward_backward(**first)
            model.forward_backward(**second)
            launched.append(_core.launched_graphs() - before)
        runs.append(model.grads())
    assert launched == [0, 2, 4]  # the forward pass is the same in both calls
    assert models.same_bits(*runs)


def test_plain_gemms_are_captured_too(spread, monkeypatch):
    monkeypatch.setenv("BLOCKSPREAD_PRODUCTS", "plain")
    assert compare(spread, BATCHES)[-1] == 2


@pytest.mark.parametrize(
    ("schedule", "gpu_count", "transport"),
    [
        ("naive", 1, "auto"),
        ("gpipe", 2, "host"),
        ("1f1b", 2, "auto"),
        ("zero-bubble", 2, "auto"),
        pytest.param("1f1b", 2, "nccl", marks=pytest.mark.simulated),
    ],
)
def test_every_schedule_replays_its_passes_between_transfers(
    spread, gpus, schedule, gpu_count, transport
):
    options = {"config": GPT2 | {"n_layer": 2}, "device_map": "even", "transport": transport}
    step = {"schedule": schedule, "micro_batches": 2}
    graphs = compare(spread, BATCHES, step=step, devices=(gpus(gpu_count) * 2)[:2], **options)
    assert graphs[-1] >= 2 * 2 * (3 if schedule == "zero-bubble" else 2)


def test_offloaded_weights_are_prefetched_between_graphs(spread):
    def tune(model):
        model.add_lora(r=2, lora_dropout=0.2)
        model.gradient_checkpointing_enable()

    graphs = compare(spread, BATCHES, tune, config=GPT2 | {"n_layer": 3}, offload="weights")
    assert graphs[-1] >= 2 * 3


def test_only_the_same_launches_are_replayed(spread):
    shapes = [(5, 4, 3)] * 3 + [(5, 3, 4), (5, 3, 3), (4, 4, 4), (5, 4, 3)]
    batches = [batch(step, lengths) for step, lengths in enumerate(shapes)]
    batches.append(batches[-1] | {"label_smoothing": 0.1})
    assert [bool(each) for each in compare(spread, batches)] == [0, 0, 1, 1, 0, 0, 1, 0]


@pytest.mark.parametrize(
    ("config", "gpu_count", "settings"),
    [(T5, 1, {"num_beams": 2}), (GPT2 | {"n_layer": 2}, 2, {"do_sample": True, "seed": 0})],
)
def test_a_decode_step_is_a_graph_for_each_stage_from_the_third_token_on(
    spread, gpus, config, gpu_count, settings
):
    def generate(graphs):
        model = spread(graphs, gpus(gpu_count), config, device_map="even").eval()
        before = _core.launched_graphs()
        ids = model.generate([[3, 4]], max_new_tokens=7, eos_token_id=[], **settings)
        return ids.tolist(), _core.launched_graphs() - before

    ids, graphs = generate("auto")
    assert (ids, 0) == generate("plain")
    assert graphs == (7 - 2) * gpu_count


def test_a_trace_has_a_span_for_each_graph(spread):
    model = spread()
    train(model, BATCHES[:2])
    with bs.trace() as trace:
        assert train(model, BATCHES[2:3])[1] == [2]
    passes = [event for event in trace.events if event.kind in ("forward", "backward")]
    assert [event.end > event.start for event in passes] == [True, True]


@pytest.mark.simulated
def test_a_steps_host_calls_do_not_grow_with_the_model(spread, simulator):
    def calls(graphs, layers):
        model = spread(graphs, config=GPT2 | {"n_layer": layers})
        simulator.skip_arithmetic(True)
        counts = count(simulator, lambda: (model.zero_grad(), model.forward_backward(**BATCHES[0])))
        simulator.skip_arithmetic(False)
        return counts

    shallow, deep, plain = calls("auto", 1), calls("auto", 6), calls("plain", 6)
    assert shallow["host calls"] == deep["host calls"] < 50 < plain["host calls"] / 10
    assert (deep["graphs"], deep["GEMMs"]) == (2, plain["GEMMs"])
    assert deep["kernels"] == plain["kernels"] + 1  # which sets the seed and the scale


@pytest.mark.simulated
def test_shapes_that_never_recur_and_new_results_cost_no_capture(spread, simulator):
    model = spread().eval()
    before = simulator.call_count("cuStreamBeginCapture")
    train(model, [batch(0, (length, 2)) for length in (6, 5, 4, 3)])
    assert simulator.call_count("cuStreamBeginCapture") == before

    launched = _core.launched_graphs()
    logits = [model.forward(BATCHES[0]["input_ids"]).logits for _ in range(5)]
    assert simulator.call_count("cuStreamBeginCapture") - before == 1
    assert _core.launched_graphs() - launched == 3
    assert len({each.numpy().tobytes() for each in logits}) == 1


@pytest.mark.simulated
def test_graphs_are_destroyed_with_the_memory_that_they_use(spread, simulator):
    before, model = simulator.live_graphs(), spread()
    train(model, BATCHES[:3])
    assert simulator.live_graphs() == before + 2
    longer = [batch(0, (9, 9))] * 2  # needs a new arena, and is not captured yet
    train(model, longer)
    assert simulator.live_graphs() == before
    model.freeze_embeds()  # which frees a gradient
    assert train(model, BATCHES[:3])[1] == [0, 0, 2]
    model.close()
    assert simulator.live_graphs() == before


@pytest.mark.simulated
def test_graphs_are_freed_when_an_allocation_needs_their_memory(spread, simulator):
    model, page = spread(devices=[3]), np.ones(1 << 19, np.float32)
    simulator.charge_for_graphs(node_bytes=page.nbytes)
    train(model, BATCHES[:3])
    gc.collect()
    simulator.limit_memory(3, simulator.mapped_bytes(3))
    assert bs.transfer(page, 3).device == "cuda:3"
    simulator.reset()
    assert train(model, BATCHES[:3])[1] == [0, 0, 2]


@pytest.mark.simulated
def test_a_full_cache_keeps_its_graphs_until_they_have_long_been_idle(spread, simulator):
    model, rows = spread(), 600
    simulator.skip_arithmetic(True)

    def step(inputs, micro_batches):
        before = np.array([simulator.call_count(name) for name in CALLS])
        model.forward_backward(**inputs, micro_batches=micro_batches)
        return tuple([simulator.call_count(name) for name in CALLS] - before)

    many = [step(batch(0, (2,) * rows), rows) for _ in range(4)]
    kept = many[2][0]
    assert many == [(0, 0), (0, 0), (kept, kept), (0, kept)]
    assert rows < kept < 2 * rows
    few = [step(BATCHES[0], 1) for _ in range(70)]
    assert (few[60], few[-1]) == ((0, 0), (0, 2))


@pytest.mark.simulated
def test_other_models_of_the_gpu_may_close_during_captures(spread, simulator):
    model, others, inputs = spread(), [spread() for _ in range(3)], batch(0, (2,) * 200)
    simulator.skip_arithmetic(True)
    for _ in range(2):
        model.forward_backward(**inputs, micro_batches=200)
        model.zero_grad()
    captures, launched = simulator.call_count(CALLS[0]), _core.launched_graphs()
    with ThreadPoolExecutor(1) as pool:
        step = pool.submit(model.forward_backward, **inputs, micro_batches=200)
        while simulator.call_count(CALLS[0]) == captures and not step.done():
            pass
        for other in others:
            other.close()
        step.result()
    assert _core.launched_graphs() - launched == 2 * 200


@pytest.mark.simulated
def test_after_any_failure_in_a_capture_the_step_goes_on_and_the_next_tries_again(
    spread, simulator
):
    expected = train(spread("plain"), BATCHES + BATCHES[:1])[0]
    for function, after in [
        ("cuStreamBeginCapture", 0),
        ("cuLaunchKernel", 3),
        ("cublasLtMatmul", 1),
        ("cuStreamEndCapture", 1),
        ("cuGraphInstantiateWithFlags", 0),
        ("cuGraphUpload", 0),
    ]:
        before, model = simulator.live_graphs(), spread()
        found = train(model, BATCHES[:2])[0]
        simulator.fail_call(function, after)
        rest, graphs = train(model, BATCHES[2:] + BATCHES[:1])
        assert (graphs[0] < 2, graphs[1:]) == (True, [2, 2]), function
        assert found + rest == expected, function
        assert simulator.live_graphs() == before + 2, function


@pytest.mark.simulated
def test_captures_that_keep_failing_are_given_up_with_one_warning(spread, simulator):
    batches = list(itertools.islice(itertools.cycle(BATCHES), 7))
    expected = train(spread("plain"), batches)
    first, second = spread(devices=[2]), spread(devices=[2])
    simulator.break_graphs("invalidated")
    before = simulator.call_count("cuStreamBeginCapture")
    with pytest.warns(bs.Warning, match="graphs keeps failing on cuda:2.*GRAPHS=plain") as caught:
        found = train(first, batches), train(second, batches)
    assert (found, len(caught)) == ((expected, expected), 1)
    assert simulator.call_count("cuStreamBeginCapture") - before == 2 * 3


@pytest.mark.simulated
def test_a_launch_that_fails_is_an_error_and_is_not_run_again(spread, simulator):
    model = spread().eval()
    expected, _, _ = (models.step(model, BATCHES[0]) for _ in range(3))
    model.zero_grad()
    simulator.fail_call("cuGraphLaunch", after=1)
    with pytest.raises(bs.DeviceError, match="cuGraphLaunch.*BLOCKSPREAD_GRAPHS=plain"):
        model.forward_backward(**BATCHES[0])
    with pytest.raises(ValueError, match="only part of a batch"):
        model.grads()
    for _ in range(2):
        assert models.same_bits(models.step(model, BATCHES[0])[1], expected[1])
