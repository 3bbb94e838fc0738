"""Changes what a model trains: freezing, LoRA adapters and the vocabulary size."""

from collections.abc import Iterable
from typing import Any

from .._io import stored
from .._loading import lora, quantization, tokens
from .._loading.definition import ModelDefinition
from .._util.arguments import integer, listing, strings, suggestion
from .._util.signals import uninterrupted
from ..errors import OutOfMemoryError, warn
from .state import ModelState


def _find_weights(definition: ModelDefinition, patterns: str | Iterable[str]) -> set[str]:
    found = set()
    for pattern in strings("a pattern", patterns):
        if not (matches := definition.matching(pattern)):
            names = [*definition.shapes, *definition.ties]
            example = next(name for name, use in definition.uses.items() if use == "projection")
            raise ValueError(
                f"{pattern!r} matches no weight. It is a glob for a whole name, such as "
                f"{example!r}.{suggestion(pattern, names)}"
            )
        found |= matches
    return found


def freeze(state: ModelState, patterns: str | Iterable[str]) -> None:
    with state.collectively("freeze"):
        named = _find_weights(state.definition, patterns)
        state.update_options(frozen=state.definition.build_options.frozen | named)


def freeze_embeddings(state: ModelState) -> None:
    with state.collectively("freeze"):
        options, uses = state.definition.build_options, state.definition.uses
        names = {name for name, use in uses.items() if use == "embedding"}
        names |= {tokens.delta_of(name) for name in names.intersection(options.trained_tokens)}
        state.update_options(frozen=options.frozen | names)


def unfreeze(state: ModelState, patterns: str | Iterable[str]) -> None:
    with state.collectively("unfreeze"):
        named = _find_weights(state.definition, patterns)
        advice = "call add_lora() to train adapters over them, or unfreeze only floats"
        quantization.refuse_to_train(state.definition, named, advice)
        state.update_options(frozen=state.definition.build_options.frozen - named)


def add_lora(state: ModelState, seed: int, *settings: Any) -> None:
    """`settings` are the arguments of `lora.make_config`."""
    with state.collectively("add_lora"):
        config = lora.make_config(state.definition, *settings)
        config["base_model_name_or_path"] = state.name if state.repository else None
        adapted = lora.add(state.definition, config, integer("seed", seed, 0), state.source_of)
        try:
            state.redefine(adapted.updated(has_new_adapter=True))
        except OutOfMemoryError:
            # A move that failed while it summed the gradients has spoilt them.
            is_spoilt = state.placed and state.placed.core.has_incomplete_gradients()
            if state.group.size > 1 or is_spoilt:
                raise
            # Gradients or optimizer state may leave no memory for the move to a faster shape.
            state.redefine(adapted)


def merge_adapter(state: ModelState) -> None:
    """Each weight is merged and its B factor zeroed in one write, so a stopped merge can resume."""
    with state.on_devices() as placed, state.group.propagating_errors("merge_adapter"):
        definition, param_buffers = state.definition, placed.param_buffers
        lora.check_present(definition, "merge")
        adapted = lora.adapted_weights(definition)
        if rounded := [name for name in adapted if name in definition.build_options.quantized]:
            warn(
                f"merging must quantize {listing(rounded, 2)} again, which changes the results and "
                "can undo nearly all of a small update. save_pretrained() before merging saves "
                "the merged model in floats, without that rounding"
            )
        for name, term in adapted.items():
            merged = stored.in_memory(lora.merged(definition, name, param_buffers.read), name)
            with uninterrupted(), param_buffers.overwriting("merge_adapter"):
                param_buffers.write({name: merged, term: stored.zeros(definition.shapes[term])})
                lora.save_with_adapter(definition, [name])
        bare = lora.without_adapters(definition)
        still_saved = bare.build_options.beside_adapter.difference(
            definition.build_options.adapters
        )
        state.redefine(
            bare.updated(beside_adapter=still_saved, kept_tokens=None, has_new_adapter=False)
        )


def resize_vocabulary(state: ModelState, size: int) -> None:
    with state.collectively("resize_token_embeddings"):
        new = tokens.resized(state.definition, size, state.source_of)
        if new is not state.definition:
            state.redefine(tokens.train_new(new, state.source_of))
