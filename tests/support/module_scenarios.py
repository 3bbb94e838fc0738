"""The PyTorch path's calls into which faults are injected, and what must hold after each fault."""

import contextlib
import dataclasses
import gc
import itertools
import re
import signal
import threading
import warnings
from collections.abc import Callable

import torch
import tqdm
from torch import nn
from torch.nn import functional
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

import blockspread as bs
import blockspread.torch
from blockspread.torch import _hooks, _random
from blockspread.torch._pipeline import _saved_hooks, _threads
from support import injection
from support.scenarios import is_close

IDS = torch.arange(12).view(4, 3) % 7
CLASSES = torch.tensor([0, 2, 1, 1])
CPUS = ["cpu", "cpu"]
GPT2 = {"model_type": "gpt2", "vocab_size": 7, "n_embd": 4, "n_head": 2, "n_layer": 2}
GPT2 |= {"n_positions": 8, "bos_token_id": 0, "eos_token_id": 0}
_PLANNED = {"max_memory": "1GiB", "workload": bs.Workload(2, 3)}


class _Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        self.size = x.square().mean(1)  # a micro-batch needs its own value of this
        return x + functional.dropout(self.linear(x), 0.25, self.training)


class _Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 4)
        self.blocks = nn.ModuleList([_Block(), _Block()])
        self.head = nn.Linear(4, 3)
        self.mixes_rows = False

    def forward(self, ids):
        x = ids if ids.is_floating_point() else self.embedding(ids)
        for block in self.blocks:
            x = block(x - x.mean(0) if self.mixes_rows else x)
        return self.head(x.mean(1) + self.blocks[0].size)


def _contrastive(logits):
    return functional.cross_entropy(logits @ logits.T, torch.arange(len(logits)))


def _lasting_threads():
    """transformers does not wait for the threads that load its weights to end."""
    for thread in threading.enumerate():
        if thread.name.startswith("ThreadPoolExecutor"):
            thread.join(10)
    return threading.enumerate()


class ModuleScenario:
    """A module, after the methods named in `calls` have been run in order."""

    def __init__(self, folder, calls):
        torch.manual_seed(0)
        self.folder, self.module = folder, _Classifier()
        for weight in self.module.parameters():
            weight.data = weight.data.to("cpu:0")  # the strict mode has no way back to the host
        for call in calls:
            self.run(call)

    def run(self, call):
        torch.default_generator.manual_seed(1)
        result = getattr(self, call)()
        return result.detach().numpy() if isinstance(result, torch.Tensor) else result

    def spread(self):
        bs.spread_on_devices(self.module, CPUS, device_map="even", micro_batches=2)

    def move(self):
        bs.spread_on_devices(self.module, CPUS, device_map={"": 1}, optimizer=self._optimizer)

    def spread_for_a_sample(self):
        bs.spread_on_devices(self.module, CPUS, device_map="even", sample=IDS)

    def gather(self):
        bs.gather(self.module, "cpu", optimizer=self._optimizer)

    def make_optimizer(self):
        self._optimizer = torch.optim.SGD(self.module.parameters(), 0.1, momentum=0.5)
        self._optimizer.step()

    def plan(self):
        return bs.plan(self.module, CPUS, **_PLANNED).micro_batches

    def infer_device_map(self):
        return len(bs.torch.infer_device_map(self.module, CPUS, device_map="even", **_PLANNED))

    def from_pretrained(self):
        from transformers import GPT2LMHeadModel

        options = {"device_map": "even", "micro_batches": 2}
        model = bs.torch.from_pretrained(GPT2LMHeadModel, self.folder / "gpt2", CPUS, **options)
        return model.lm_head.weight

    def call(self):
        self._loss = _contrastive(self.module(IDS))
        return self._loss

    def whole_call(self):
        return self.module.blocks[1](torch.ones(2, 3, 4))

    def backward(self):
        self._loss.backward()

    def retained_backward(self):
        self._loss.backward(retain_graph=True)

    def step(self):
        step = {"loss_fn": functional.cross_entropy, "target": CLASSES}
        return bs.forward_backward(self.module, IDS, **step).loss

    def step_from_embeddings(self):
        step = {"loss_fn": functional.cross_entropy, "target": CLASSES}
        return bs.forward_backward(self.module, self.module.embedding.weight[IDS], **step).loss

    def weighted_step(self):
        step = {"loss_fn": functional.cross_entropy, "target": CLASSES, "loss_weight": [1, 1, 2, 2]}
        return bs.forward_backward(self.module, IDS, **step).loss

    def step_on_all_rows(self):
        return bs.forward_backward(self.module, IDS, loss_fn=_contrastive).loss

    def whole_step(self):
        return bs.forward_backward(self.module, IDS, loss_fn=_contrastive).loss

    def step_of_single_rows(self):
        step = {"loss_fn": functional.cross_entropy, "target": CLASSES[:2]}
        return bs.forward_backward(self.module, IDS[:2], **step).loss

    def add_batch_norm(self):
        self.module.blocks[1].linear = nn.BatchNorm1d(3, momentum=0.0)

    def mix_rows(self):
        self.module.mixes_rows = True

    def hook_a_weight(self):
        self.module.head.weight.register_hook(lambda gradient: gradient)

    def small_calls(self):
        bs.freeze_embeds(self.module)
        return [len(bs.get_block_list(self.module)), len(bs.torch.get_plan(self.module).modules)]

    def losses(self):
        hidden = torch.ones(4, 4, requires_grad=True)
        loss = bs.torch.linear_cross_entropy(hidden, torch.eye(3, 4), CLASSES)
        (loss + bs.torch.cross_entropy(hidden * 2, CLASSES)).backward()
        return hidden.grad

    def gradients(self):
        named = self.module.named_parameters()
        return {name: p.grad.numpy().copy() for name, p in named if p.grad is not None}

    def weights(self):
        return {name: p.detach().numpy().copy() for name, p in self.module.named_parameters()}

    def placement(self):
        """Where the tensors are, and all that spreading adds to the modules."""
        own = vars(nn.Module()).keys() | {"size"}
        wrappers = (vars(each).get("forward") for each in self.module.modules())
        return (
            [each.device.index or 0 for each in self.module.parameters()],
            [sorted(vars(each).keys() - own) for each in self.module.modules()],
            [each and each.place for each in wrappers],
            getattr(self.module, "hf_device_map", None),
        )

    def surroundings(self):
        """All that a call may change while it runs, and must restore."""
        modules = list(self.module.modules())
        return {
            "threads": _lasting_threads(),
            "Ctrl-C": signal.getsignal(signal.SIGINT),
            "collector": gc.isenabled(),
            "functions": (torch.manual_seed, torch.get_rng_state, torch.cuda.set_rng_state),
            "modes": (_get_current_function_mode_stack(), _get_current_dispatch_mode_stack()),
            "dispatch keys": str(torch._C._dispatch_tls_local_include_set()),
            "autograd": (torch.is_grad_enabled(), _saved_hooks.are_active()),
            "compiler": torch._dynamo.eval_frame._stance.stance,
            "intra-op threads": torch.get_num_threads(),
            "call": (_hooks._current.call, _random._own.generator, _random._own.constant_draws),
            "locks": [lock for lock in _threads._step_locks.values() if lock._is_owned()],
            "classes": [sorted(vars(kind)) for kind in (_Block, _Classifier)],
            "training": [each.training for each in modules],
            "hooks": [len(each._forward_hooks) + len(each._forward_pre_hooks) for each in modules],
            "weights' hooks": [len(p._backward_hooks or ()) for p in self.module.parameters()],
        }


_TRAINED = ("spread", "step", "make_optimizer")
# Each case, with its calls. The last is under test. A first call of each kind runs the self-test.
CASES = {
    "spread": ("spread",),
    "spread for a sample": ("spread_for_a_sample",),
    "move": (*_TRAINED, "move"),
    "gather": (*_TRAINED, "gather"),
    "plan": ("plan",),
    "infer_device_map": ("infer_device_map",),
    "from_pretrained": ("from_pretrained",),
    "first call": ("spread", "call"),
    "call of a block": ("spread", "whole_call"),
    "backward": ("spread", "call", "backward", "call", "backward"),
    "backward to a hook": ("spread", "hook_a_weight", "call", "backward", "call", "backward"),
    "retained backward": ("spread", "call", "retained_backward"),
    "step from embeddings": ("spread", "step_from_embeddings", "step_from_embeddings"),
    "step with batch norm": ("add_batch_norm", "spread", "step_of_single_rows"),
    "first step": ("spread", "step"),
    "later step": ("spread", "step", "step"),
    "weighted step": ("spread", "weighted_step"),
    "step on all rows": ("spread", "step_on_all_rows", "step_on_all_rows"),
    "whole step": ("mix_rows", "spread", "whole_step", "whole_step"),
    "small calls": ("spread", "small_calls"),
    "losses": ("losses",),
}


def prepare(folder):
    tqdm.tqdm.monitor_interval = 0  # or transformers' first progress bar would start a thread
    bs.init(GPT2).save_pretrained(folder / "gpt2")


class _FailingOps(TorchDispatchMode):
    def __init__(self, after):
        super().__init__()
        self.count, self._after = itertools.count(), after

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_view = op.is_view or op is torch.ops.aten._has_compatible_shallow_copy_type.default
        if not is_view and next(self.count) == self._after:
            raise torch.OutOfMemoryError(f"there is no memory for {op}")
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def failed_op(after):
    """Fails one of PyTorch's ops, on any of the call's threads, as a full GPU does."""
    tally = injection.Tally(after)
    with _FailingOps(after) as mode:
        try:
            yield tally
        finally:
            tally.injection_points = next(mode.count)


@dataclasses.dataclass
class ModuleSweep:
    """Injects a fault into a case's last call at one point after another, in fresh scenarios."""

    folder: object
    case: str
    fault: Callable
    error: type

    def run(self, sample, thorough=None, within=""):
        """Returns how many runs met the fault. `within` is a pattern for their call stacks."""
        *self._calls, self._call = CASES[self.case]
        with warnings.catch_warnings(record=True) as self._warned:
            warnings.simplefilter("always")
            points = [at for at in self._record_expected() if re.search(within, str(at))]
            met = 0
            for after in injection.choose(points, sample, self.case, thorough):
                try:
                    met += self._inject(after)
                except BaseException as error:
                    raise AssertionError(f"at injection point {after}") from error
        return met

    def _record_expected(self):
        scenario = ModuleScenario(self.folder, self._calls)
        self._gradients, self._placements = [scenario.gradients()], [scenario.placement()]
        self._result, self._weights = scenario.run(self._call), scenario.weights()
        self._gradients.append(scenario.gradients())
        self._placements.append(scenario.placement())
        self._later = self._carry_on(scenario)
        scenario = ModuleScenario(self.folder, self._calls)
        with self.fault(-1) as tally:
            scenario.run(self._call)
        return tally.points

    def _carry_on(self, scenario):
        """Repeats the call from cleared gradients, and so shows what it has kept elsewhere."""
        scenario.module.zero_grad()
        if self._call == "backward":
            scenario.run("call")
        result = scenario.run(self._call)
        return {"result": result, "gradients": scenario.gradients()}

    def _inject(self, after):
        scenario, error = ModuleScenario(self.folder, self._calls), None
        surroundings = scenario.surroundings()
        self._warned.clear()
        try:
            with self.fault(after) as tally:
                result = scenario.run(self._call)
            assert is_close(result, self._result)
            assert is_close(scenario.gradients(), self._gradients[1])
            assert not (tally.injected and self.error is KeyboardInterrupt), "Ctrl-C was lost"
        except self.error as caught:
            error = caught  # as a notebook does, keep it and its frames
            assert tally.injected
        assert scenario.surroundings() == surroundings
        assert scenario.placement() in self._placements
        assert is_close(scenario.weights(), self._weights)
        self._check_gradients(scenario.gradients())
        assert is_close(self._carry_on(scenario), self._later)
        assert scenario.placement() == self._placements[1]
        return error is not None or tally.injected

    def _check_gradients(self, found):
        """They are those of before or after the call, or were cleared with a warning."""
        if not any(is_close(found, each) for each in self._gradients):
            assert found == {}, "the gradients are torn"
            assert any("were cleared" in str(each.message) for each in self._warned)
