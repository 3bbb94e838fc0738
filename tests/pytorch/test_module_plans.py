"""`bs.plan` for a PyTorch module: its bytes against measured ones, and its advice."""

import copy
import dataclasses

import pytest
import torch
from torch import nn

import blockspread as bs
from support import architectures, homemade, large_models
from support.large_models import empty_llama

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

SIZES = {"hidden_size": 64, "intermediate_size": 192, "vocab_size": 300, "num_hidden_layers": 2}
WORK = bs.Workload(batch_size=4, seq_len=64)


def total(plan, part):
    return sum(own[part] for own in plan.memory.values())


def call_of(module, work):
    ids = torch.randint(3, 60, (work.batch_size, work.seq_len))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    inputs["attention_mask"][0, :3] = 0
    if work.max_new_tokens:
        lengths = dict.fromkeys(["min_new_tokens", "max_new_tokens"], work.max_new_tokens)
        return lambda: module.generate(**inputs, **lengths)
    if work.optimizer is None:
        return torch.no_grad()(lambda: module(**inputs))
    return lambda: module.train()(**inputs, labels=ids).loss.backward()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "most"),
    [
        ("llama", {}, 1.2),
        ("t5", {}, 1.2),
        ("llama", {"lora_rank": 4}, 1.2),
        ("llama", {"gradient_checkpointing": True}, 1.7),
        ("llama", {"optimizer": None}, 1.8),
        ("llama", {"optimizer": None, "max_new_tokens": 2}, 1.6),
    ],
)
def test_activations_are_close_to_what_the_profiler_records(name, changes, most):
    import peft

    module = architectures.module(name, **({} if name == "t5" else SIZES))
    work = dataclasses.replace(WORK, **changes)
    plan = bs.plan(module, ["cpu"], workload=work)
    if work.lora_rank:
        module = peft.get_peft_model(module, peft.LoraConfig(r=4, target_modules="all-linear"))
        assert bs.plan(module, ["cpu"], workload=work).memory == plan.memory
    if work.gradient_checkpointing:
        module.gradient_checkpointing_enable()
        assert bs.plan(module, ["cpu"], workload=WORK).memory == plan.memory
    call = call_of(module, work)
    call()  # which makes the gradients
    assert 0.95 < total(plan, "activations") / large_models.peak_allocated(call) < most


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("adamw", torch.optim.AdamW),
        ("adafactor", torch.optim.Adafactor),
        ("sgd-momentum", lambda weights: torch.optim.SGD(weights, momentum=0.9)),
    ],
)
def test_weights_gradients_and_optimizer_state_are_exact_with_a_tied_head(name, make):
    module, work = architectures.module("gpt2"), dataclasses.replace(WORK, optimizer=name)
    plan = bs.plan(module, ["cpu"] * 2, workload=work)
    call_of(module, work)()
    optimizer = make(module.parameters())
    optimizer.step()
    state = [t for own in optimizer.state.values() for key, t in own.items() if key != "step"]
    assert total(plan, "weights") == sum(
        t.nbytes for t in (*module.parameters(), *module.buffers())
    )
    assert total(plan, "gradients") == sum(weight.grad.nbytes for weight in module.parameters())
    assert total(plan, "optimizer") == sum(tensor.nbytes for tensor in state)


def test_an_ordinary_call_keeps_every_micro_batch_and_1f1b_keeps_few():
    def activations(schedule):
        work = bs.Workload(batch_size=16, seq_len=512, micro_batches=16, schedule=schedule)
        plan = bs.plan(empty_llama(), [0, 1], device_map="even", max_memory="80GiB", workload=work)
        return plan.memory["cuda:1"]["activations"]

    # With the head on the first device, the second device runs the middle one of three stages.
    assert 6 < activations("auto") / activations("1f1b") < 8


def test_activations_move_the_cut_when_the_balanced_one_would_not_fit():
    module, work = empty_llama(), bs.Workload(batch_size=16, seq_len=2048, schedule="1f1b")
    roomy = bs.plan(module, [0, 1], max_memory="80GiB", workload=work)
    cap = roomy.peak_bytes["cuda:0"] - 1
    tight = bs.plan(module, [0, 1], max_memory={0: cap, 1: "80GiB"}, workload=work)
    assert tight.fits
    assert len(tight.modules["cuda:0"]) < len(roomy.modules["cuda:0"])


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", None])
def test_all_advice_works(optimizer):
    module = empty_llama(num_hidden_layers=4)
    work = bs.Workload(batch_size=8, seq_len=1024, optimizer=optimizer)
    options = {"max_memory": "4GiB" if optimizer else "1GiB"}
    plan = bs.plan(module, [0, 1], workload=work, **options)
    remedies = large_models.remedies_in(" ".join(plan.advice))
    assert not plan.fits
    assert len(remedies) == len(plan.advice) - 1 > 1
    for remedy in remedies:
        fields = {name: remedy.pop(name) for name in remedy.keys() & vars(work).keys()}
        changed = dataclasses.replace(work, **fields)
        assert bs.plan(module, [0, 1], workload=changed, **options, **remedy).fits


def test_spreading_for_a_workload_gives_its_plan_or_advice_for_a_loaded_module():
    module = architectures.module("llama", **SIZES)
    plan = bs.plan(module, ["cpu"] * 2, workload=WORK)
    bs.spread_on_devices(module, ["cpu"] * 2, workload=WORK)
    assert bs.torch.get_plan(module).memory == plan.memory
    assert bs.plan(module, ["cpu"] * 2, workload=WORK).memory == plan.memory
    cap = max(plan.peak_bytes.values()) // 2
    with pytest.raises(bs.PlacementError, match="It would fit with") as refusal:
        bs.spread_on_devices(module, ["cpu"] * 2, workload=WORK, max_memory=cap)
    for remedy in large_models.remedies_in(str(refusal.value)):
        work = dataclasses.replace(WORK, **remedy)
        bs.spread_on_devices(module, ["cpu"] * 2, workload=work, max_memory=cap)


def test_a_module_without_tokens_gets_a_guess_and_with_a_sample_a_dry_run():
    module, sample = architectures.module("vit"), architectures.batch("vit")
    assert "Pass sample=" in " ".join(bs.plan(module, ["cpu"]).assumptions)
    plan = bs.plan(module, ["cpu"], sample=sample)
    assert plan.assumptions == []

    def call():
        module.train()(**sample).loss.backward()

    call()
    assert 0.9 < total(plan, "activations") / large_models.peak_allocated(call) < 1.3


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 8)
        self.blocks = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), torch.compile(nn.Linear(8, 8)))
        self.seen, self.last = [], None

    def forward(self, ids):
        self.last = self.blocks(self.embedding(ids))
        self.seen.append(self.last)
        return self.last


def test_planning_changes_nothing_in_the_module():
    module, calls = Remembering().eval(), []
    module.embedding.register_forward_hook(lambda *arguments: calls.append(arguments))
    before, random = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    plan = bs.plan(module, ["cpu"], dtype="bfloat16", workload=bs.Workload(lora_rank=2))
    assert "rough guess" not in " ".join(plan.assumptions)
    assert (module.seen, module.last, module.training, calls) == ([], None, False, [])
    assert all(weight.requires_grad for weight in module.parameters())
    assert torch.get_rng_state().equal(random)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_an_empty_module_is_led_to_the_calls_that_take_it():
    with torch.device("meta"):
        empty = homemade.sequential()
    with pytest.raises(bs.PlacementError, match=r"bs.torch.from_pretrained.*bs.plan\(module") as e:
        bs.spread_on_devices(empty, ["cpu"])
    assert "device_map that" not in str(e.value)
    assert bs.plan(empty, ["cpu"] * 2).fits
    assert set(bs.torch.infer_device_map(empty, [0, 1], max_memory="1GiB").values()) == {0, 1}


@pytest.mark.parametrize("call", [bs.spread_on_devices, bs.plan, bs.torch.infer_device_map])
@pytest.mark.parametrize(
    ("keyword", "message"),
    [
        ("no_split_module_classes", "Leave it out, or choose other blocks with blocks="),
        ("micro_batch", "Did you mean 'micro_batches'"),
        ("colour", "Its options are device_map, max_memory"),
        ("offload_dir", "bs.torch.from_pretrained"),
        ("zero", r"bs.load\(module\)"),
    ],
)
def test_an_unknown_keyword_is_led_to_the_right_one(call, keyword, message):
    with pytest.raises((TypeError, ValueError), match=f"^bs.*{call.__name__} .*{message}"):
        call(homemade.sequential(), ["cpu"], **{keyword: 1})
