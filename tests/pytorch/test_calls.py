"""With `micro_batches=`, an ordinary call is pipelined and gives the unsplit module's result."""

import copy
import io
import itertools
import threading
import time
import weakref

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
import transformers
from torch import nn
from torch.nn import functional

import blockspread as bs
from support import architectures, homemade, models
from support.architectures import gradients, pipelined_step, plain_step
from support.models import assert_step_matches

X = torch.linspace(-2, 2, 35).view(7, 5).sin()
CLASSES = torch.tensor([0, 2, 1, 1, 1, 2, 0])
KEEP = torch.tensor([1, 1, 1, 1, 0, 0, 1]).bool()


def pair(make, devices=("cpu", "cpu"), **options):
    options = {"device_map": "even", "micro_batches": 3, **options}
    return bs.spread_on_devices(make(), list(devices), **options), make()


def step(module, loss_of):
    (loss := loss_of(module)).backward()
    return loss.item(), gradients(module)


def order(trace):
    """The passes of the last device, as in "fffbbb"."""
    last = max(event.device for event in trace.events)
    return "".join(event.kind[0] for event in trace.events if event.device == last)


def assert_pipelined_and_exact(module, plain, loss_of, passes="fffbbb"):
    with bs.trace() as trace:
        found = step(module, loss_of)
    assert_step_matches(found, step(plain, loss_of))
    assert order(trace) == passes


def contrastive(y):
    return functional.cross_entropy(y @ y.T, torch.arange(len(y)).to(y.device))


LOSSES = {
    "contrastive": contrastive,
    "pairs": lambda y: -functional.logsigmoid(y[:3] - y[3:6]).mean(),
    "sum": lambda y: y.square().sum(),
    "root of a mean": lambda y: y.square().mean().sqrt(),
    "variance over the rows": lambda y: y.var(0).sum(),
    "mean of the rows' means": lambda y: (y.relu().sum(1) / (y > 0).sum(1).clamp(min=1)).mean(),
    "hardest rows": lambda y: y[:, 0].topk(2).values.mean() if len(y) > 1 else y[0, 0],
}


@pytest.mark.parametrize("name", LOSSES)
def test_any_loss_outside_the_module(apart, name):
    module, plain = pair(homemade.sequential, apart(2))
    assert_pipelined_and_exact(module, plain, lambda each: LOSSES[name](each(X)))
    loss = bs.forward_backward(module, X, loss_fn=LOSSES[name]).loss
    assert_step_matches((loss.item(), gradients(module)), step(plain, lambda m: LOSSES[name](m(X))))


class Scored(nn.Module):
    def __init__(self, loss_fn):
        super().__init__()
        self.body, self.loss_fn = homemade.sequential(2), loss_fn

    def forward(self, x, labels, keep):
        logits = self.body(x)
        return {"logits": logits, "loss": self.loss_fn(self, logits, labels, keep)}


def accumulated(model, y, labels, keep):
    total = torch.zeros(())
    total += functional.cross_entropy(y, labels)
    total *= 2
    return total + functional.mse_loss(y[keep], 0 * y[keep].detach())


class Opaque(torch.autograd.Function):
    forward = staticmethod(lambda ctx, y: setattr(ctx, "shape", y.shape) or y.mean())
    backward = staticmethod(lambda ctx, gradient: gradient.expand(ctx.shape) / ctx.shape.numel())


def weighted_by_the_batch(model, y, labels, keep):
    return functional.cross_entropy(y, labels, 1 / (1 + labels.bincount(minlength=3).float()))


# The first four rows, which the self-test sees, are all kept, and the second micro-batch keeps one.
INNER_LOSSES = {
    "chosen rows": lambda m, y, labels, keep: functional.cross_entropy(y[keep], labels[keep]),
    "hidden labels": lambda m, y, labels, keep: functional.cross_entropy(
        y, labels.where(keep, -100)
    ),
    "masked mean": lambda m, y, labels, keep: (y[:, 0] * keep).sum() / keep.sum().clamp(min=1),
    "count on the host": lambda m, y, labels, keep: (y[:, 0] * keep).sum() / keep.sum().item(),
    "two means": accumulated,
    "stacked": lambda m, y, labels, keep: torch.stack([y.mean(), y[keep].abs().mean()]).prod(),
    "weight decay": lambda m, y, labels, keep: y.mean() + m.body[0].weight.square().sum(),
    "contrastive": lambda m, y, labels, keep: contrastive(y),
    "autograd function": lambda m, y, labels, keep: Opaque.apply(y[keep]),
    "balanced by the batch": lambda m, y, labels, keep: functional.mse_loss(
        y[:, 0] * keep.float().mean(), labels.float()
    ),
    "class weights of the batch": weighted_by_the_batch,
}


@pytest.mark.parametrize("name", INNER_LOSSES)
def test_any_loss_inside_the_module(name):
    module, plain = pair(lambda: Scored(INNER_LOSSES[name]))
    assert_pipelined_and_exact(module, plain, lambda each: each(X, CLASSES, KEEP)["loss"])
    with bs.trace() as trace:
        found = pipelined_step(module, {"x": X, "labels": CLASSES, "keep": KEEP})
    assert_step_matches(found, step(plain, lambda each: each(X, CLASSES, KEEP)["loss"]))
    assert order(trace) == "fffbbb"
    with torch.inference_mode():
        torch.testing.assert_close(module(X, CLASSES, KEEP), plain(X, CLASSES, KEEP))


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda m, y, labels, keep: 2 * functional.cross_entropy(y, labels, ignore_index=1) + 0,
        lambda m, y, labels, keep: functional.mse_loss(y[:, 0], labels.float()),
        lambda m, y, labels, keep: y[keep].square().sum(),
    ],
)
def test_a_known_mean_or_sum_gets_the_lean_schedule(loss_fn):
    module, plain = pair(lambda: Scored(loss_fn))
    with bs.trace() as trace:
        found = pipelined_step(module, {"x": X, "labels": CLASSES, "keep": KEEP}, schedule="1f1b")
    assert_step_matches(found, step(plain, lambda each: each(X, CLASSES, KEEP)["loss"]))
    assert "bf" in order(trace)


def test_a_loss_that_changes_after_the_self_test_stays_exact():
    module, plain = pair(lambda: Scored(lambda m, y, labels, keep: y.square().sum()))
    inputs = {"x": X, "labels": CLASSES, "keep": KEEP}
    for run in (pipelined_step, lambda m, given: step(m, lambda each: each(**given)["loss"])):
        module.loss_fn = lambda m, y, labels, keep: y.square().sum()
        run(module, inputs)
        module.loss_fn = plain.loss_fn = INNER_LOSSES["contrastive"]
        assert_step_matches(run(module, inputs), step(plain, lambda each: each(**inputs)["loss"]))


def pretraining(kind):
    def make():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.AutoConfig.for_model(kind, vocab_size=models.VOCAB_SIZE, **sizes)
        return transformers.AutoModelForPreTraining.from_config(config).eval()

    return make


def unusual_case(name):
    if name == "router":
        settings = {"output_router_logits": True, "router_aux_loss_coef": 1.0}
        return lambda: architectures.module("mixtral", **settings), architectures.batch("mixtral")
    if name == "answer past the end":
        inputs = architectures.batch("roberta")
        inputs["start_positions"][2:4] = 99
        return lambda: architectures.module("roberta"), inputs
    inputs = architectures.batch("bert")
    if name == "bert":
        return pretraining(name), {**inputs, "next_sentence_label": CLASSES[:5] % 2}
    return pretraining(name), {**inputs, "labels": inputs["input_ids"] % 2}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "electra", "router", "answer past the end"])
def test_transformers_losses_that_are_no_single_mean(name):
    make, inputs = unusual_case(name)
    module, plain = pair(make)
    assert_pipelined_and_exact(module, plain, lambda each: each(**inputs).loss)
    assert_step_matches(pipelined_step(module, inputs), plain_step(plain, inputs))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "gemma2"])
def test_every_result_is_the_whole_batchs_and_its_cache_goes_on(apart, name):
    module, plain = pair(lambda: architectures.module(name, attn_implementation="eager"), apart(2))
    inputs = architectures.batch(name)
    inputs |= {"output_hidden_states": True, "output_attentions": True, "use_cache": True}
    with bs.trace() as trace, torch.no_grad():
        found, expected = module(**inputs), plain(**inputs)
    assert (type(found), list(found), order(trace)) == (type(expected), list(expected), "fff")
    for key in (key for key, value in expected.items() if isinstance(value, torch.Tensor | tuple)):
        torch.testing.assert_close(found[key], expected[key], check_device=False, msg=key)
    ids = inputs["input_ids"][:, :1]
    more = {"input_ids": ids}
    if name == "t5":
        more = {"decoder_input_ids": ids, "encoder_outputs": (expected.encoder_last_hidden_state,)}
    with pytest.warns(bs.Warning, match="runs whole.*cache"):
        logits = module(**more, past_key_values=found.past_key_values).logits
    following = plain(**more, past_key_values=expected.past_key_values).logits
    torch.testing.assert_close(logits.cpu(), following)
    settings = {"max_new_tokens": 2, "input_ids": inputs["input_ids"]}
    assert module.generate(**settings).tolist() == plain.generate(**settings).tolist()


def test_two_calls_in_one_loss_and_inputs_that_need_gradients():
    module, plain = pair(homemade.sequential)
    inputs = {each: X.clone().requires_grad_() for each in (module, plain)}

    def loss_of(each):
        first, second = each(inputs[each]), each(inputs[each].exp().flip(0))
        each.zero_grad()  # as some loops do, between the forward and the backward pass
        return functional.cross_entropy(first @ second.T, torch.arange(7))

    assert_pipelined_and_exact(module, plain, loss_of, "ffffffbbbbbb")
    torch.testing.assert_close(inputs[module].grad, inputs[plain].grad)


def test_autograds_other_calls():
    results = []
    for each in pair(homemade.sequential):
        weights, seen = list(each.parameters()), []
        weights[0].register_hook(
            lambda gradient, seen=seen: seen.append(gradient) or gradient.sign()
        )
        weights[4].register_post_accumulate_grad_hook(lambda w, seen=seen: seen.append(w.grad + 0))
        loss = contrastive(each(X))
        asked = torch.autograd.grad(loss, weights[1:], retain_graph=True)
        assert all(weight.grad is None for weight in weights)
        loss.backward(inputs=weights[2:4], retain_graph=True)
        assert sum(weight.grad is not None for weight in weights) == 2
        (2 * loss).backward()
        results.append((asked, sorted(seen, key=torch.numel), [weight.grad for weight in weights]))
    torch.testing.assert_close(*results)


def test_what_autograd_cannot_do_is_named():
    module = pair(homemade.sequential)[0]
    with pytest.raises(RuntimeError, match="no second derivative.*without micro_batches"):
        torch.autograd.grad(module(X).sum(), module[0].weight, create_graph=True)
    (loss := module(X).sum()).backward()
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        loss.backward()


@pytest.mark.parametrize("adds_the_result", [False, True])
def test_a_loss_on_a_tensor_that_a_hook_kept_is_refused(adds_the_result):
    module, kept = pair(homemade.sequential)[0], []
    module[1].register_forward_hook(lambda layer, x, y: kept.append(y))
    result = module(X).sum()
    with pytest.raises(RuntimeError, match="inside one micro-batch.*forward hook"):
        (kept[-1].sum() + (result if adds_the_result else 0)).backward()


def test_a_hook_on_a_result_that_misses_gradients_is_named():
    module = pair(lambda: Scored(lambda m, y, labels, keep: y.mean()))[0]
    (output := module(X, CLASSES, KEEP))["logits"].retain_grad()
    output["logits"].sum().backward()
    assert output["logits"].grad.equal(torch.ones(7, 3))
    (output := module(X, CLASSES, KEEP))["logits"].retain_grad()
    with pytest.warns(bs.Warning, match="does not get the gradient that flows back"):
        output["loss"].backward()


def test_a_results_graph_is_freed_with_it_and_holds_no_micro_batchs_result():
    module, seen = pair(homemade.sequential)[0], []
    module(X)
    for layer in (module[2].layers[0], module[5]):
        layer.register_forward_hook(lambda _, x, y: seen.append(weakref.ref(y.untyped_storage())))
    result = module(X)
    assert sum(each() is not None for each in seen) == 3
    del result
    assert not any(each() is not None for each in seen)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_inside_and_around(reentrant):
    class Saving(homemade.Block):
        is_saving = False

        def forward(self, x):
            if not self.is_saving:
                return super().forward(x)
            return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=reentrant)

    module = pair(lambda: nn.Sequential(nn.Linear(5, 8), *(Saving(0.3) for _ in range(4))))[0]
    steps = []
    for Saving.is_saving in (False, True):
        torch.manual_seed(0)
        steps.append(step(module, lambda each: contrastive(each(X))))
    assert_step_matches(*steps)

    def around(each):
        x = X.clone().requires_grad_()
        return torch.utils.checkpoint.checkpoint(each, x, use_reentrant=reentrant).square().sum()

    module, plain = pair(homemade.sequential)
    with pytest.warns(bs.Warning, match="inside a checkpoint"):
        assert_step_matches(step(module, around), step(plain, around))


def test_the_self_test_changes_no_random_state_and_no_buffer():
    class Noisy(homemade.Block):
        def forward(self, x):
            self.calls += 1
            kept = (0.9 + torch.rand(len(x), 1)).floor()  # stochastic depth
            return super().forward(x) * kept + torch.randn_like(x)

    def make():
        model = nn.Sequential(nn.Linear(5, 8), Noisy(0.5), Noisy(0.5))
        for block in model[1:]:
            block.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        return model

    module, results = pair(make)[0], []
    for _ in range(2):
        torch.manual_seed(0)
        results.append(module(X))
    assert results[0].equal(results[1])
    assert module[1].calls == 6


def test_noise_that_a_replay_would_draw_anew_is_not_replayed():
    class Denoising(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(*homemade.sequential()[1:5])

        def forward(self, x):
            noise = torch.randn_like(x)
            return (self.body(x + noise) - noise).var(0).sum()

    module, plain = pair(Denoising)
    with pytest.warns(bs.Warning, match="runs whole"):
        found = step(module, lambda each: torch.manual_seed(0) and each(torch.ones(6, 8)))
    assert_step_matches(found, step(plain, lambda m: torch.manual_seed(0) and m(torch.ones(6, 8))))


def test_a_result_that_the_model_changes_in_place_is_changed_once():
    class Shifting(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = homemade.sequential(), nn.Linear(3, 3)
            self.last = nn.Linear(3, 3)

        def forward(self, x):
            y = self.head(self.body(x))
            y += 1
            return contrastive(self.last(y))

    assert_pipelined_and_exact(*pair(Shifting), lambda each: each(X))


class Penalized(homemade.Block):
    def forward(self, x):
        self.penalty, self.inputs = x.square().mean(), x.detach()
        return super().forward(x)


class Penalizing(nn.Module):
    """It reads its first block's attribute only after that block has seen every micro-batch."""

    def __init__(self, tail):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.blocks = nn.Linear(5, 8), nn.Sequential(Penalized(), Penalized())
        self.tail, self.is_slow = tail, False

    def forward(self, x):
        y = self.blocks(self.first(x))
        time.sleep(0.05 * self.is_slow)
        return self.tail(y) + self.blocks[0].penalty


@pytest.mark.parametrize("tail", [torch.mean, contrastive])
def test_tensors_in_attributes_are_each_micro_batchs_own_and_then_joined(tail):
    module, plain = pair(lambda: Penalizing(tail))
    module(X)
    module.is_slow = True
    assert_pipelined_and_exact(module, plain, lambda each: each(X) + each.blocks[1].penalty.sqrt())
    torch.testing.assert_close(module.blocks[1].inputs, plain.blocks[1].inputs)
    assert "penalty" not in vars(Penalized)


def test_a_copy_has_attributes_of_its_own():
    module, plain = pair(lambda: Penalizing(torch.mean))
    bs.forward_backward(module, X)
    module.zero_grad()
    for block in module.blocks:
        del block.penalty
    (other := copy.deepcopy(module)).is_slow = True
    assert_step_matches(pipelined_step(other, {"x": X}), step(plain, lambda each: each(X)))


class Stateful(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.body, self.change, self.state = homemade.sequential(2), change, None
        self.register_buffer("rows", torch.zeros(()))

    def forward(self, x):
        return self.change(self, x)


def test_what_a_layer_sets_up_on_first_use_stays_and_other_state_is_restored():
    def change(model, x):
        if model.state is None:
            model.state = torch.randn(5, 5)
            model.body[0].weight.data *= 2
        model.rows = model.rows + len(x)
        return model.body(x @ model.state)

    module, plain = pair(lambda: Stateful(change))
    found = module(X)
    assert (module.rows, module.state.unique().numel()) == (7, 25)
    plain(X)
    plain.state = module.state
    torch.testing.assert_close(found, plain(X))


def test_state_that_is_carried_from_call_to_call_runs_whole():
    def carry(model, x):
        y = model.body(x) + (0 if model.state is None else model.state)
        model.state = y.detach()
        return y

    module, plain = pair(lambda: Stateful(carry))
    with pytest.warns(bs.Warning, match="runs whole"):
        torch.testing.assert_close([module(X), module(X)], [plain(X), plain(X)])


@pytest.mark.parametrize("tail", [torch.mean, contrastive])
def test_inputs_that_are_changed_in_place(tail):
    module, plain = pair(lambda: Stateful(lambda model, x: tail(model.body(x.div_(2)))))
    assert_pipelined_and_exact(module, plain, lambda each: each(X.clone()))


def test_rejection_sampling_ends():
    def draw(model, x):
        while (shift := torch.randint(9, (len(x), 1))).min() == 0:
            pass
        return model.body(x + shift)

    with pytest.warns(bs.Warning, match="runs whole"):
        assert pair(lambda: Stateful(draw))[0](X).shape == (7, 3)


def test_a_head_of_zeros_does_not_hide_what_the_blocks_do():
    def with_head(body, width):
        head = nn.Linear(width, 3)
        nn.init.zeros_(head.weight)
        return nn.Sequential(body, head)

    module = pair(lambda: with_head(Recurrent(), 4), blocks=["0.layers.0", "0.layers.1"])[0]
    with pytest.warns(bs.Warning, match="runs whole"):
        module(SERIES)
    module = pair(lambda: with_head(homemade.sequential(), 3), blocks=["0.1", "0.3"])[0]
    with bs.trace() as trace:
        bs.forward_backward(module, X, labels=CLASSES, loss_fn=nn.CrossEntropyLoss())
    assert "w" in order(trace)


def test_a_cached_tensor_that_needs_a_gradient_is_not_shared_by_micro_batches():
    class Caching(homemade.Block):
        def forward(self, x):
            return super().forward(x) + self.cache.setdefault("bias", self.norm.bias.exp())

    def make():
        model = nn.Sequential(*homemade.sequential(1)[:2], Caching())
        model[2].cache = {}
        return model

    module, plain = pair(make)
    with pytest.warns(bs.Warning, match="runs whole.*it caches cache"):
        assert_step_matches(*(step(each, lambda m: m(X).sum()) for each in (module, plain)))


def test_a_model_that_keeps_its_seed_for_the_backward_pass():
    class Rewinding(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            torch.manual_seed(7)
            return x * torch.empty_like(x).uniform_()

        backward = forward

    def make():
        model = homemade.sequential()
        model[2].register_forward_hook(lambda layer, x, y: Rewinding.apply(y))
        return model

    module, plain = pair(make)
    expected = step(plain, lambda each: each(X).sum())
    with pytest.warns(bs.Warning, match="runs whole.*seeds PyTorch's generator"):
        assert_step_matches(step(module, lambda each: each(X).sum()), expected)
    loss = bs.forward_backward(module, X, loss_fn=torch.sum, micro_batches=1).loss
    assert_step_matches((loss.item(), gradients(module)), expected)


def test_draws_from_numpy_do_not_stop_the_pipeline():
    module = pair(homemade.sequential)[0]
    module[1].register_forward_pre_hook(
        lambda layer, x: x[0] * float(np.random.rand(len(x[0])).max()) if layer.training else None
    )
    with bs.trace() as trace:
        module(X)
    assert order(trace) == "fff"


class Recurrent(nn.Module):
    """Its input is (time, rows, features), and `scale` has an entry for each feature."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.GRU(4, 4) for _ in range(2))

    def forward(self, x, scale=1):
        for layer in self.layers:
            x = layer(x * scale)[0]
        return x


SERIES = torch.linspace(-3, 3, 64).view(4, 4, 4).sin()


@pytest.mark.parametrize(("scale", "cause"), [(1, "other results"), (X[0, :4], "RuntimeError")])
def test_inputs_whose_first_axis_is_not_their_rows(scale, cause):
    def loss_of(each):
        return each(SERIES, scale).square().mean()

    module, plain = pair(Recurrent, micro_batches=2)
    expected = step(plain, loss_of)
    with pytest.warns(bs.Warning, match=f"runs whole.*{cause}.*split="):
        assert_step_matches(step(module, loss_of), expected)
    options = {"scale": scale, "labels": 0 * SERIES, "loss_fn": functional.mse_loss}
    with pytest.warns(bs.Warning, match="runs whole"):
        loss = bs.forward_backward(module, SERIES, **options).loss
    assert_step_matches((loss.item(), gradients(module)), expected)

    def halves(batch, count):
        return [{**batch, "x": each} for each in batch["x"].chunk(count, 1)]

    for split in (halves, {"x": 1, "scale": None}):
        bs.spread_on_devices(module, ["cpu"] * 2, micro_batches=2, split=split)
        assert_pipelined_and_exact(module, plain, loss_of, "ffbb")
    loss = bs.forward_backward(
        module, SERIES, **options, split={"x": 1, "labels": 1, "scale": None}
    )
    assert_step_matches((loss.loss.item(), gradients(module)), expected)


def test_the_users_own_micro_batches_may_differ_in_length():
    module, plain = pair(lambda: architectures.module("llama"))
    inputs = architectures.batch("llama")
    parts = [
        {key: value[rows, :length] for key, value in inputs.items()}
        for rows, length in [(slice(0, 2), 9), (slice(2, 3), 14), (slice(3, 5), 6)]
    ]
    output = bs.forward_backward(module, micro_batches=parts)
    assert_step_matches((output.loss.item(), gradients(module)), plain_step(plain, inputs))
    assert output.num_tokens == (inputs["labels"][:, 1:] != -100).sum()


def test_own_micro_batches_with_an_unknown_loss_and_mistakes():
    module, plain = pair(homemade.sequential)
    options = {"micro_batches": [X[:4], (X[4:],)], "loss_fn": contrastive}
    expected = step(plain, lambda m: (4 * contrastive(m(X[:4])) + 3 * contrastive(m(X[4:]))) / 7)
    with pytest.warns(bs.Warning, match="weighted by its rows. Pass loss_weight="):
        bs.forward_backward(module, **options)
    with pytest.warns(bs.Warning, match="not a known mean"):
        bs.forward_backward(module, **options | {"loss_fn": lambda y: (y / len(y)).sum()})
    module.zero_grad()
    loss = bs.forward_backward(module, **options, loss_weight=[1] * 7).loss
    assert_step_matches((loss.item(), gradients(module)), expected)
    for args, given, kind, message in [
        ((X,), options, ValueError, "holds all the inputs"),
        ((), {"micro_batches": []}, ValueError, "an empty list"),
        ((), {"micro_batches": ["x"]}, TypeError, "micro_batches must give dicts"),
        ((X,), {"split": 2}, TypeError, "split must be a mapping"),
        ((X,), {"split": lambda batch: batch}, TypeError, "split must return a list"),
    ]:
        with pytest.raises(kind, match=message):
            bs.forward_backward(module, *args, **given)
    with pytest.raises(ValueError, match="micro_batches must be at least 1"):
        bs.spread_on_devices(module, ["cpu"], micro_batches=0)


def test_batch_norm_is_named_before_anything_changes():
    module = homemade.sequential()
    module[2].norm = norm = nn.BatchNorm1d(8)
    bs.spread_on_devices(module, ["cpu"] * 2, micro_batches=2)
    options = {"labels": CLASSES, "loss_fn": nn.CrossEntropyLoss()}
    for call in (lambda: module(X), lambda: bs.forward_backward(module, X, **options)):
        with pytest.raises(bs.Warning, match=r"its batch norm \(2.norm\).*each of 2 micro"):
            call()
    with pytest.raises(ValueError, match=r"\(2.norm\) needs two rows.*micro_batches=3 or fewer"):
        bs.forward_backward(module, X, **options, micro_batches=4)
    assert (norm.num_batches_tracked, norm.training, gradients(module)) == (0, True, {})
    with pytest.warns(bs.Warning, match="each of 3 micro-batches"):
        bs.forward_backward(bs.spread_on_devices(module, ["cpu"] * 2), X, **options)
    bs.forward_backward(module, X, **options, micro_batches=1)
    bs.forward_backward(module.eval(), X, **options)


def test_both_passes_really_overlap():
    """The first stage's second micro-batch and the second's first wait for each other."""
    module, barrier, met = pair(lambda: homemade.sequential(2))[0], threading.Barrier(2), []
    module(X)

    def meet(first):
        count = itertools.count(first)
        return lambda *_: met.append(barrier.wait(20)) if next(count) == 1 else None

    for stage in (0, 1):
        module[stage + 1].norm.register_forward_hook(meet(stage))
        module[stage + 1].layers[1].register_full_backward_hook(meet(1 - stage))
    module(X).sum().backward()
    assert sorted(met) == [0, 0, 1, 1]


def test_errors_come_out_and_leave_no_partial_gradient():
    module, plain = pair(homemade.sequential)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        module(X[:, :4])
    handle = module[1].layers[1].register_full_backward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        module(X).sum().backward()
    assert gradients(module) == {}
    handle.remove()
    assert_pipelined_and_exact(module, plain, lambda each: contrastive(each(X)))


def test_copies_stay_pipelined_and_spreading_again_ends_it():
    module, plain = pair(homemade.sequential)
    module(X)
    torch.save(module, file := io.BytesIO())
    for each in (
        copy.deepcopy(module),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert_pipelined_and_exact(each, plain, lambda each: contrastive(each(X)))
    with bs.trace() as trace:
        bs.spread_on_devices(module, ["cpu"] * 2)(X)
    assert not trace.events
