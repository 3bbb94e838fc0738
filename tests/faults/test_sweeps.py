"""A fault is injected into a call at its first injection point, then its second, and so on.

Each run gives the right answer or a clear exception, and leaks nothing. After an exception the
model is unchanged, or says how to recover, and the call then gives the right answer. The default
run samples a few injection points of the main calls; `make test-thorough` takes them all,
and a large sample of the other calls' points.
"""

import functools

import pytest

import blockspread as bs
from support import injection
from support.effort import THOROUGH
from support.scenarios import CALLS, Sweep

WITHOUT_ALLOCATIONS = ["read", "zero_grad", "save_pretrained", "save_checkpoint", "save_base"]
WITHOUT_ALLOCATIONS += ["load_tokenizer", "make_optimizer"]
ALLOCATING = [call for call in CALLS if call not in WITHOUT_ALLOCATIONS]
OVERWRITING = ("merge_adapter", "load_checkpoint", "load_adapted_checkpoint")
ON_DEVICES = ["spread", "forward", "read", "forward_backward", "zero_grad", "step", "generate"]
ON_DEVICES += ["generate_batch", "move", "add_lora", "save_pretrained", "save_checkpoint"]
ON_DEVICES += OVERWRITING
_GENERATING = ["generate", "generate_in_chunks", "generate_batch"]
_ADAPTING = ["add_lora", "load_adapter", "save_adapter", "merge_adapter"]
# For each other kind of model or placement, the calls in which it has code of its own.
OTHER_MODELS = {
    "decoder on cpus": ["add_tokens", "save_adapter", "spread_adapter", "score", *_GENERATING],
    "experts on cpus": ["spread", "forward_backward", "step", "generate", *_ADAPTING],
    "classifier on cpus": ["load", "forward_backward", "step", "add_lora", "spread_adapter"],
    "quantized on cpus": [
        *("load", "init", "spread", "forward_backward", "move", "merge_adapter"),
        *("save_adapted_checkpoint", "spread_checkpoint", "load_adapted_checkpoint"),
    ],
    "quantizing on cpus": ["spread", "save_adapted_checkpoint"],
    "a group of cpus": ["spread", "forward", "score", "move", "save_base", *_GENERATING],
}
OTHER_MODELS_ON_GPUS = {
    "decoder on gpus": ["score", "disable_adapter", "add_tokens", "generate_in_chunks"],
    "experts on gpus": ["forward_backward", "generate"],
    "quantized on gpus": ["spread", "forward_backward", "merge_adapter"],
}
# The same, with the calls that allocate nothing in the core.
IN_PYTHON = OTHER_MODELS | {
    "quantized on cpus": [*OTHER_MODELS["quantized on cpus"], "save_base", "save_pretrained"],
    "quantizing on cpus": [*OTHER_MODELS["quantizing on cpus"], "save_base"],
    "classifier on cpus": [*OTHER_MODELS["classifier on cpus"], "make_optimizer"],
    "experts on cpus": [*OTHER_MODELS["experts on cpus"], "make_optimizer"],
}
# These share most of their code with the main calls, so even a thorough run takes a sample.
SAMPLE_OF_OTHERS = 100


def thorough_sample(layout, call):
    is_main = layout not in OTHER_MODELS | OTHER_MODELS_ON_GPUS
    return None if is_main and call in (*ON_DEVICES, "load", "explain") else SAMPLE_OF_OTHERS


def cases(usual, thorough=()):
    """Parametrizes a test by layout and call. Both arguments map a layout to its calls."""
    chosen = usual | dict(thorough) if THOROUGH else usual
    return pytest.mark.parametrize(
        ("layout", "call"),
        [
            pytest.param(layout, call, marks=[] if "cpu" in layout else [pytest.mark.simulated])
            for layout, calls in chosen.items()
            for call in calls
        ],
    )


@cases(
    {"cpus": [call for call in ALLOCATING if call != "trace_ops"], **OTHER_MODELS},
    {
        "cpus": ALLOCATING,
        "gpus": ["spread", "forward_backward", "read", "step", "generate", "generate_batch"],
        "nccl": ["spread", "forward_backward"],
        "offloaded": ["step", "move", "merge_adapter", "load_checkpoint", "save_pretrained"],
        **OTHER_MODELS_ON_GPUS,
    },
)
def test_a_failed_allocation(folder, simulator, layout, call):
    fault, errors = injection.failed_allocation, (bs.OutOfMemoryError,)
    may_tear = call == "load_adapted_checkpoint"  # which first adds adapters to the model
    sweep = Sweep(folder, simulator, layout, call, fault, errors, may_tear)
    is_main = thorough_sample(layout, call) is None
    raised = sweep.run(4) if is_main else sweep.run(2, thorough=300)
    assert raised or sweep.survived  # a call may make do with less, as `score` does


@cases(
    {
        "cpu": ["spread"],
        "cpus": ["move", "generate", "generate_batch"],
        "a group of cpus": ["spread"],
    },
    {"gpus": ["spread"], "offloaded": ["spread"]},
)
def test_a_failed_thread(folder, simulator, layout, call):
    fault, errors = injection.failed_thread, (bs.DeviceError,)
    assert Sweep(folder, simulator, layout, call, fault, errors, may_tear=False).run(sample=2)


@cases(
    {
        "gpus": ["spread", "forward_backward", "step", "generate", "generate_batch"],
        "nccl": ["spread", "forward"],
    },
    {
        "gpus": [call for call in ON_DEVICES if call != "zero_grad"],  # which only sets flags
        "nccl": ["spread", "forward", "forward_backward", "step", "generate"],
        "offloaded": ["step"],
        **OTHER_MODELS_ON_GPUS,
    },
)
def test_a_failed_call_of_cuda_or_nccl(folder, simulator, layout, call):
    fault = functools.partial(injection.failed_call, simulator)
    errors, may_tear = (bs.DeviceError, bs.OutOfMemoryError), call in ("step", *OVERWRITING)
    sweep = Sweep(folder, simulator, layout, call, fault, errors, may_tear)
    assert sweep.run(4, thorough_sample(layout, call))


@cases(
    {
        "cpus": ["forward_backward", "step", "merge_adapter", "load_checkpoint", "disable_adapter"],
        "quantized on cpus": ["save_adapted_checkpoint", "load_adapted_checkpoint"],
    },
    {"cpus": CALLS, **IN_PYTHON},
)
def test_ctrl_c_in_the_python(folder, simulator, layout, call):
    fault, errors = injection.ctrl_c_in_python, (KeyboardInterrupt,)
    sweep = Sweep(folder, simulator, layout, call, fault, errors, may_tear=call in OVERWRITING[1:])
    assert sweep.run(4, thorough_sample(layout, call))


@pytest.mark.slow
@pytest.mark.parametrize(("call", "injection_points"), [("load", 1000), ("save_pretrained", 30)])
def test_ctrl_c_leaves_no_file_open_or_locked(folder, call, injection_points):
    fault, errors = injection.ctrl_c_in_python, (KeyboardInterrupt,)
    assert Sweep(folder, None, "cpu", call, fault, errors, may_tear=False).run(
        injection_points, last=True
    )
