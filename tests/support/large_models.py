"""Empty models to plan, their plans' advice, and the memory that PyTorch really allocates."""

import ast
import itertools
import re

import torch
import transformers


def empty_llama(**changes):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 8}
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | changes))


def remedies_in(text):
    """The keywords of each sentence of advice."""
    sentences = re.findall(r"It would fit with (.*?)\.(?: |$)", text)
    return [
        {name: ast.literal_eval(value) for name, value in re.findall(r"(\w+)=([^ ,]+)", each)}
        for each in sentences
    ]


def peak_allocated(function):
    """The most bytes that the call adds to PyTorch's CPU allocator, as its profiler records."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        function()
    events = (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
