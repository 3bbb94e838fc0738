"""Compiled blocks stay compiled in a pipeline, and a spread module compiles as one graph."""

import copy
import time

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn import functional

import blockspread as bs
from blockspread.torch import _hooks, _random, _transfer
from support import architectures, homemade
from support.architectures import gradients, pipelined_step, plain_step
from support.models import assert_step_matches

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::torch")]

X = torch.linspace(-2, 2, 30).view(6, 5).sin()
STEP = {"labels": X[:, :3], "loss_fn": functional.mse_loss}


class Counter:
    """A back end that counts its graphs and their runs."""

    def __init__(self, inner="eager"):
        torch.compiler.reset()
        self.graphs, self.runs, self._inner = [], [], torch._dynamo.lookup_backend(inner)

    def __call__(self, graph, inputs):
        self.graphs.append(graph)
        compiled = self._inner(graph, inputs)
        return lambda *arguments: self.runs.append(graph) or compiled(*arguments)


def step(module):
    (loss := functional.mse_loss(module(X), STEP["labels"])).backward()
    return loss.item(), gradients(module)


def assert_same(found, expected):
    """A compiled module's weights have other names."""
    assert_step_matches(
        (found[0], dict(zip(expected[1], found[1].values(), strict=True))), expected
    )


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("how", ["in place", "replaced"])
def test_blocks_stay_compiled(how, when):
    module, backend = homemade.sequential(), Counter("aot_eager")
    expected, options = step(module), {"device_map": "even", "micro_batches": 3}
    if when == "after":
        bs.spread_on_devices(module, ["cpu"] * 2, **options)
    for index in range(1, 5):
        if how == "in place":
            module[index].compile(backend=backend, fullgraph=True)
        else:
            module[index] = torch.compile(module[index], backend=backend, fullgraph=True)
    if when == "before":
        bs.spread_on_devices(module, ["cpu"] * 2, **options)
    with bs.trace() as trace:
        assert_same(step(module), expected)
        loss = bs.forward_backward(module, X, **STEP).loss
    assert_same((loss.item(), gradients(module)), expected)
    assert len(backend.runs) == 2 * 3 * 4
    assert len(backend.graphs) <= 2
    assert {event.device for event in trace.events} == {"cpu:0", "cpu:1"}
    assert_same(step(copy.deepcopy(module)), expected)
    assert_same(step(bs.gather(module)), expected)


def test_a_stage_begins_before_its_compiled_block():
    module, stages = bs.spread_on_devices(homemade.sequential(2), ["cpu"] * 2), []

    def backend(graph, inputs):
        return lambda *given: stages.append(time.perf_counter()) or graph(*given)

    torch.compiler.reset()
    module[2].compile(backend=backend)
    with bs.trace() as trace:
        bs.forward_backward(module, X, **STEP, micro_batches=2)
    slots = [e for e in trace.events if (e.device, e.kind) == ("cpu:1", "forward")]
    assert all(e.start < when < e.end for e, when in zip(slots, stages, strict=True))


@pytest.mark.parametrize("inside", [False, True])
def test_a_checkpoint_inside_or_around_a_compiled_block_keeps_its_masks(inside):
    def saving(function):
        return lambda x: torch.utils.checkpoint.checkpoint(function, x, use_reentrant=False)

    class Noisy(nn.Linear):
        def forward(self, x):
            noisy = lambda x: functional.dropout(functional.linear(x, self.weight)).square()  # noqa: E731
            return (saving(noisy) if is_saving and inside else noisy)(x)

    class Stack(nn.Sequential):
        def forward(self, x):
            for block in self:
                x = (saving(block) if is_saving and not inside else block)(x)
            return x[:, :3]

    module, steps = Stack(Noisy(5, 5, bias=False), Noisy(5, 5, bias=False)), []
    bs.spread_on_devices(module, ["cpu"] * 2, micro_batches=2)
    for is_saving in (False, True):  # noqa: B007
        backend = Counter("aot_eager")
        for block in module:
            block.compile(backend=backend, fullgraph=True)
        torch.manual_seed(0)
        steps.append(step(module))
        assert len(backend.runs) >= 4
    assert_step_matches(*steps)


def test_a_micro_batchs_thread_runs_the_kernels_of_any_other():
    """The dispatch key of its random stream must not choose an op's generic kernel."""
    with torch.library._scoped_library("blockspread_test", "DEF") as library:
        library.define("kernel(Tensor x) -> Tensor")
        library.impl("kernel", lambda x: x + 1, "CompositeExplicitAutograd")
        library.impl("kernel", lambda x: x + 2, "CPU")
        with _random.allowing_own_streams, _random.own_stream(0):
            assert torch.ops.blockspread_test.kernel(torch.zeros(())) == 2
            assert torch.ops.higher_order.cond(True, torch.neg, torch.abs, (torch.ones(()),)) == -1


def test_a_whole_module_is_one_graph_and_says_that_it_is_not_pipelined():
    module, inputs = architectures.module("llama"), architectures.batch("llama")
    expected, backend = plain_step(module, inputs), Counter()
    bs.spread_on_devices(module, ["cpu"] * 2)
    compiled = torch.compile(module, backend=backend, fullgraph=True)
    assert_same(plain_step(compiled, inputs), expected)
    assert len(backend.runs) == 1
    with pytest.warns(bs.Warning, match=r"runs uncompiled.*block\.compile\(\)"):
        assert_same(pipelined_step(compiled, inputs), expected)
    module = bs.spread_on_devices(homemade.sequential(), ["cpu"] * 2, micro_batches=2)
    with pytest.warns(bs.Warning, match=r"is not pipelined.*block\.compile\(\)"):
        assert_same(step(torch.compile(module, backend=backend, fullgraph=True)), step(module))


def test_a_whole_graph_holds_the_checked_copies(monkeypatch):
    """The meta device stands for a second GPU, since the strict mode turns the compiler off."""
    module, backend = nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 3)), Counter()
    bs.spread_on_devices(module, ["cpu"] * 2, device_map="even", output_device="last")
    layout = module._blockspread_layout
    object.__setattr__(layout, "devices", (torch.device("cpu"), torch.device("meta")))
    _hooks.install(module, layout)
    module[1].to("meta")
    calls = []
    monkeypatch.setattr(
        _transfer, "copy", lambda t, to, how: calls.append(how) or t.to(to, copy=True)
    )
    assert torch.compile(module, backend=backend, fullgraph=True)(X).is_meta
    assert backend.graphs[0].code.count("blockspread.move") == 1

    given = X.clone().requires_grad_()
    (torch.ops.blockspread.move(given.T, given.device, "host") * X.T).sum().backward()
    assert (calls, given.grad.tolist()) == (["auto", "host", "host"], X.tolist())
