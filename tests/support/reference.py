"""The reference: transformers' own unsplit model, on one whole batch."""

import contextlib
import functools

import numpy as np
import torch
import transformers

from support import models

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def module(settings, tensors=None, attention="sdpa"):
    """transformers' model with these weights.

    Its head is untied if they include `lm_head.weight`.
    """
    tensors = models.weights(settings) if tensors is None else tensors
    options = {key: value for key, value in settings.items() if key != "model_type"}
    config = transformers.AutoConfig.for_model(settings["model_type"], **options)
    result = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation=attention)
    if "lm_head.weight" in tensors:
        result.lm_head.weight = torch.nn.Parameter(result.lm_head.weight.detach().clone())
    parameters = dict(result.named_parameters())
    assert parameters.keys() == tensors.keys()
    for name, parameter in parameters.items():
        parameter.data.copy_(torch.from_numpy(tensors[name]))
    return result.eval()


def pretrained(source):
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(source, dtype=torch.float32).eval()


def run(reference, inputs, **options):
    tensors = {name: torch.as_tensor(np.asarray(value)) for name, value in inputs.items()}
    return reference(**tensors, **options)


def forward(reference, inputs, **options):
    with torch.no_grad():
        return run(reference, inputs, **options)


def step(reference, inputs, loss_of=lambda output: output.loss):
    """Clears the gradients and runs one batch. Returns its loss and gradients."""
    reference.zero_grad()
    loss = loss_of(run(reference, inputs))
    loss.backward()
    gradients = {
        name: p.grad.numpy().copy()
        for name, p in reference.named_parameters()
        if p.grad is not None
    }
    embedding = "roberta.embeddings.word_embeddings.weight"
    if "lm_head.decoder.weight" in gradients and embedding not in gradients:
        # XLM-R alone lists a tied weight under the head's name.
        gradients[embedding] = gradients.pop("lm_head.decoder.weight")
    return loss.item(), gradients


def steps_around_relu(reference, inputs, margin):
    """Yields `step`, and then `step` with each ReLU input within `margin` of zero negated in turn.

    Rounding can put such an input on either side of zero, where the gradient jumps.
    """
    near_zero = []

    def note(relu, arguments):
        near_zero.extend((relu, tuple(at)) for at in (arguments[0].abs() < margin).nonzero())

    def negate(at, relu, arguments):
        change = torch.zeros_like(arguments[0])
        change[at] = -2 * arguments[0][at].item()
        return arguments[0] + change

    with contextlib.ExitStack() as hooks:
        for layer in reference.modules():
            if isinstance(layer, torch.nn.ReLU):
                hooks.enter_context(layer.register_forward_pre_hook(note))
        yield step(reference, inputs)
    for relu, at in near_zero:
        with relu.register_forward_pre_hook(functools.partial(negate, at)):
            yield step(reference, inputs)
