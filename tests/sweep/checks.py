"""Runs one case in each of the ways that a spread module can run, and judges the results."""

import contextlib
import copy
import enum
import functools
import traceback
import warnings
from dataclasses import dataclass, replace

import numpy as np
import torch
import transformers
from torch.utils._pytree import tree_map

import blockspread as bs
from support import architectures
from support.models import ignoring_spare_devices, relative_error, wrong_gradients
from sweep.cases import Case

_DEVICES = _MICRO_BATCHES = 3
_MASKED = 1e30  # a value beyond this stands for an infinity, and would hide any error in a norm
_SEEDS = 8
_NOT_OUTPUTS = (type, torch.nn.Module, transformers.PretrainedConfig, enum.Enum)


class Way(enum.Enum):
    SPREAD = "spread"
    STEP = "forward_backward"
    CALL = "pipelined call"
    TRAINING = "in train()"


class Verdict(enum.Enum):
    PIPELINED = "exact and pipelined"
    WHOLE = "exact, run whole"
    WHOLE_WARNED = "exact, run whole with a warning"
    RANDOM = "ran, but the model is random"
    DIFFERS_WARNED = "differs, with a warning"
    DIFFERS = "differs in silence"
    CRASHED = "crashed"
    NO_REFERENCE = "the unsplit model cannot run so"


FAILURES = (Verdict.DIFFERS, Verdict.CRASHED)


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    detail: str = ""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Result:
    loss: float
    gradients: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]
    has_drawn: bool = False


def _tensors(value, path="output"):
    """Yields each tensor in an output with its path, and looks inside caches too."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors(item, f"{path}.{key}")
    elif hasattr(value, "__dict__") and not isinstance(value, _NOT_OUTPUTS):
        yield from _tensors(vars(value), path)


def _loss(output):
    """The model's own loss, or else a mean over each output that is not a cache."""
    if (loss := getattr(output, "loss", None)) is not None:
        return loss.mean()
    found = (t for path, t in _tensors(output) if t.is_floating_point() and "past_" not in path)
    return sum((each.tanh().mean().cpu() for each in found if each.numel()), torch.zeros(()))


def _seed(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)  # which speech models mask their inputs with


def _random_state():
    return torch.get_rng_state().numpy().tobytes(), np.random.get_state()[2]


def _call(module, batch, seed=0):
    _seed(seed)
    before = _random_state()
    output = module(**copy.deepcopy(batch))
    if (loss := _loss(output)).requires_grad:
        loss.backward()
    outputs = {path: tensor.detach().cpu().numpy() for path, tensor in _tensors(output)}
    return _Result(loss.item(), architectures.gradients(module), outputs, _random_state() != before)


def _step(module, batch, expected):
    has_loss = "output.loss" in expected.outputs and expected.outputs["output.loss"].size == 1
    options = {} if has_loss else {"loss_fn": _loss}
    _seed(0)
    step = bs.forward_backward(
        module, **copy.deepcopy(batch), micro_batches=_MICRO_BATCHES, **options
    )
    return _Result(step.loss.mean().item(), architectures.gradients(module), expected.outputs)


def _are_close(found, expected):
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(found, expected)
    is_plain = np.abs(expected) < _MASKED
    has_same_masks = np.array_equal(is_plain, np.abs(found) < _MASKED)
    return has_same_masks and relative_error(found[is_plain], expected[is_plain]) < 1e-4


def _difference(found, expected):
    """Says what differs, or returns an empty string."""
    if paths := found.outputs.keys() ^ expected.outputs.keys():
        return f"only one has {sorted(paths)[:4]}"
    pairs = ((path, found.outputs[path], value) for path, value in expected.outputs.items())
    if paths := [path for path, *pair in pairs if not _are_close(*pair)]:
        return f"{len(paths)} outputs differ: {paths[:4]}"
    if not (loss_error := relative_error(found.loss, expected.loss)) < 1e-4:
        return f"the loss is {loss_error:.1e} off"
    if names := found.gradients.keys() ^ expected.gradients.keys():
        return f"only one has gradients for {sorted(names)[:4]}"
    if errors := wrong_gradients(found.gradients, expected.gradients):
        worst = max(errors, key=errors.get)
        return f"{len(errors)} gradients differ, and that of {worst} by {errors[worst]:.1e}"
    return ""


def _in_float64(value):
    return value.double() if torch.is_tensor(value) and value.is_floating_point() else value


@dataclass(frozen=True)
class Comparison:
    """A case with its config and batch."""

    case: Case
    config: transformers.PretrainedConfig
    batch: dict
    dtype: torch.dtype = torch.float32

    @classmethod
    def of(cls, case):
        """Raises an exception if transformers alone cannot run the case."""
        comparison = cls(case, *case.build())
        expected = comparison._evaluated
        if not all(np.isfinite(x).all() for x in (expected.loss, *expected.gradients.values())):
            raise ValueError("its loss or gradients are not finite")
        return comparison

    def _module(self, training):
        module = self.case.module(self.config).to(self.dtype)
        return module.train() if training else module

    def _unsplit(self, training, seed=0):
        return _call(self._module(training), self.batch, seed)

    @functools.cached_property
    def _evaluated(self):
        return self._unsplit(training=False)

    def _is_random(self, training, expected):
        """Whether the seed matters. Several are tried, since few of them drop a layer."""
        others = (self._unsplit(training, seed) for seed in range(1, _SEEDS))
        return expected.has_drawn and any(_difference(other, expected) for other in others)

    def _spread(self, way, devices, expected):
        """Returns the result, whether it was pipelined, and our warnings."""
        module = self._module(way is Way.TRAINING)
        options = {"micro_batches": _MICRO_BATCHES} if way in (Way.CALL, Way.TRAINING) else {}
        with ignoring_spare_devices():
            bs.spread_on_devices(module, devices(_DEVICES), device_map="even", **options)
        with warnings.catch_warnings(record=True) as caught, bs.trace() as trace:
            warnings.simplefilter("always")
            is_step = way is Way.STEP
            found = _step(module, self.batch, expected) if is_step else _call(module, self.batch)
        parts = {event.micro_batch for event in trace.events if event.kind == "forward"}
        ours = (str(each.message) for each in caught if issubclass(each.category, bs.Warning))
        return found, len(parts) > 1, tuple(ours)

    def _outcome(self, way, devices, mode):
        training = way is Way.TRAINING
        try:
            expected = self._unsplit(training) if training else self._evaluated
        except Exception:
            return Outcome(Verdict.NO_REFERENCE, traceback.format_exc())
        if way is Way.STEP and not expected.gradients:
            return Outcome(Verdict.NO_REFERENCE, "its outputs have no gradient")
        try:
            with mode():
                found, is_pipelined, warned = self._spread(way, devices, expected)
        except Exception:
            return Outcome(Verdict.CRASHED, traceback.format_exc())
        if not (difference := _difference(found, expected)):
            whole = Verdict.WHOLE_WARNED if warned else Verdict.WHOLE
            return Outcome(Verdict.PIPELINED if is_pipelined else whole, warnings=warned)
        # A call that runs whole draws the same random numbers, so nothing excuses a difference.
        if is_pipelined and self._is_random(training, expected):
            return Outcome(Verdict.RANDOM, warnings=warned)
        verdict = Verdict.DIFFERS_WARNED if is_pipelined and warned else Verdict.DIFFERS
        return Outcome(verdict, difference, warned)

    def outcome(self, way, devices, mode=contextlib.nullcontext):
        """Runs the case in one way. `devices(n)` lists n devices, which `mode()` keeps apart."""
        outcome = self._outcome(way, devices, mode)
        if outcome.verdict is not Verdict.DIFFERS:
            return outcome
        # A few random models magnify float32's rounding. A real fault remains in float64.
        wide = replace(self, batch=tree_map(_in_float64, self.batch), dtype=torch.float64)
        again = wide._outcome(way, devices, mode)
        is_rounding = again.verdict is Verdict.PIPELINED
        return replace(again, detail=f"in float32, {outcome.detail}") if is_rounding else outcome
