"""What `bs.load` needs to know about a transformers model, besides its tensors."""

from typing import Any

from torch import nn

from ..errors import CheckpointError


def read_configs(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Returns the module's config and its generation config."""
    kind = type(module).__name__
    if hasattr(module, "peft_config") and any(
        "lora_" in name for name, _ in module.named_parameters()
    ):
        raise CheckpointError(
            f"this {kind} has PEFT's layers; load its base model and call load_adapter, or load "
            "what merge_and_unload() returns"
        )
    if not hasattr(getattr(module, "config", None), "to_dict"):
        raise CheckpointError(
            f"{kind} is not a transformers model, so it cannot become a native one; "
            "bs.spread_on_devices takes it as it is"
        )
    classes = [
        each.__name__
        for each in type(module).__mro__
        if each.__module__.startswith("transformers.models.")
    ]
    config = {
        **module.config.to_dict(),
        "architectures": classes[:1],
        "dtype": None,
        "torch_dtype": None,
    }
    generation = getattr(module, "generation_config", None)
    return config, generation and generation.to_diff_dict()
