"""What an adapter's folder records beyond PEFT's files, so that `load` gives the same model."""

from typing import Any

from .._io.tuned import RECORD_VERSION, Tuned
from .._loading import lora, tokens
from .._loading.definition import ModelDefinition
from .._runtime.state import ModelState
from . import bases, fingerprints, packed_rows, token_adapters
from .pretrained import readable_generation_config


def _describe_base(definition: ModelDefinition) -> dict[str, Any]:
    """Where the base is, and one adapted weight's digest, which tells it from a merged model."""
    base, options = definition.base, definition.build_options
    described = {"as_named": options.adapter_config.get("base_model_name_or_path")}
    if base is None:
        return described
    made_again = {*lora.saved_whole(definition), *definition.family.buffers, *options.untied}
    if options.kept_tokens is not None:
        made_again.update(tokens.vocabulary_matrices(definition))
    needed = [name for name in lora.own_weights(definition) if name not in made_again]
    changed = next((name for name in needed if not definition.holds_base(name)), None)
    sample = [name for name in needed if name in options.adapters][:1]
    digests = {name: bases.digest_of(base, name) for name in sample if not changed}
    # Files that were replaced after loading can no longer say what they held.
    changed = changed or next((name for name, digest in digests.items() if not digest), None)
    place = {"name": base.name, "revision": base.revision}
    return described | place | {"changed": changed, "sha256": digests}


def describe(state: ModelState) -> dict[str, Any]:
    definition = state.definition
    family, options = definition.family, definition.build_options
    model = {
        "config": family.config,
        "task": family.task,
        "dtype": options.dtype,
        "resized_to": None if options.kept_tokens is None else family.text_config["vocab_size"],
        "ensure_weight_tying": bool(options.adapter_config.get("ensure_weight_tying")),
        "folded_tokens": token_adapters.folded(definition),
        "generation_config": readable_generation_config(state),
    }
    quantization = packed_rows.describe(definition)
    return {
        "version": RECORD_VERSION,
        "model": model,
        "quantization": quantization,
        "base": _describe_base(definition),
    }


def check_base(tuned: Tuned, base: ModelDefinition, name: str) -> None:
    """Refuses a base that is known not to be the model that the adapter was trained over."""
    if changed := tuned.base.get("changed"):
        raise tuned.refusal(f"it was trained over another {changed} than the one in {name}")
    for weight, digest in (tuned.base.get("sha256") or {}).items():
        if weight in base.sources and fingerprints.digest(base.sources[weight].pieces()) != digest:
            raise tuned.refusal(f"{name} now has other values for {weight}")
