"""T5, T5 v1.1, Flan-T5 and mT5."""

from collections.abc import Mapping
from typing import Any

from .._arguments import choice, integer, number
from .family import ACTIVATIONS, Config, Family

_DEFAULTS = {
    "vocab_size": 32128,
    "d_model": 512,
    "d_kv": 64,
    "d_ff": 2048,
    "num_layers": 6,
    "num_heads": 8,
    "relative_attention_num_buckets": 32,
    "relative_attention_max_distance": 128,
    "layer_norm_epsilon": 1e-6,
    "feed_forward_proj": "relu",
    "dropout_rate": 0.1,
    "initializer_factor": 1.0,
    "pad_token_id": 0,
    "eos_token_id": 1,
}
_MT5_DEFAULTS = {
    "vocab_size": 250112,
    "d_ff": 1024,
    "num_layers": 8,
    "num_heads": 6,
    "feed_forward_proj": "gated-gelu",
    "decoder_start_token_id": 0,
}
_ALIASES = {
    "hidden_size": "d_model",
    "num_attention_heads": "num_heads",
    "num_hidden_layers": "num_layers",
    "head_dim": "d_kv",
}
# The least and the most of each size; the most is far above any published model's.
_SIZES = {
    "vocab_size": (1, 2**26),
    "d_model": (1, 2**20),
    "d_kv": (1, 2**12),
    "d_ff": (1, 2**24),
    "num_layers": (1, 512),
    "num_decoder_layers": (1, 512),
    "num_heads": (1, 2**12),
    "relative_attention_num_buckets": (4, 2**12),
    "relative_attention_max_distance": (1, 2**20),
}


def _add_activation(config: Config) -> None:
    projection = str(config["feed_forward_proj"])
    # "gated-gelu" means the tanh form, and plain "gelu" the exact one. Stored keys override both.
    implied = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
    key = "dense_act_fn" if "dense_act_fn" in config else "feed_forward_proj's activation"
    choice(key, config.setdefault("dense_act_fn", implied), list(ACTIVATIONS))
    config.setdefault("is_gated_act", projection.startswith("gated-"))


def _complete(given: Mapping[str, Any]) -> Config:
    multilingual = given["model_type"] == "mt5"
    config: Config = {**_DEFAULTS, **(_MT5_DEFAULTS if multilingual else {}), **given}
    config.update({name: given[alias] for alias, name in _ALIASES.items() if alias in given})
    if config.get("num_decoder_layers") is None:
        config["num_decoder_layers"] = config["num_layers"]
    for key, (least, most) in _SIZES.items():
        config[key] = integer(key, config[key], least, most)
    exact_buckets = config["relative_attention_num_buckets"] // 2
    key = "relative_attention_max_distance"
    integer(key, config[key], exact_buckets + 1)
    for key in ("pad_token_id", "decoder_start_token_id"):
        if config.get(key) is not None:
            integer(key, config[key], 0, config["vocab_size"] - 1)
    number("layer_norm_epsilon", config["layer_norm_epsilon"])
    number("initializer_factor", config["initializer_factor"])
    number("dropout_rate", config["dropout_rate"], below=1)
    _add_activation(config)

    scaled = config.get("scale_decoder_outputs", config.get("tie_word_embeddings") is not False)
    config["scale_decoder_outputs"] = bool(scaled) and not multilingual
    return config


def _settings(config: Config) -> dict[str, float]:
    others = ("layer_norm_epsilon", "dropout_rate", "scale_decoder_outputs")
    return {
        **{key: float(config[key]) for key in (*_SIZES, *others)},
        "is_gated_act": bool(config["is_gated_act"]),
        "activation": ACTIVATIONS[config["dense_act_fn"]],
    }


def _initial(config: Config, name: str) -> tuple[float, float]:
    module = name.split(".")[-2]
    factor = config["initializer_factor"]
    if module.endswith("layer_norm"):
        return factor, 0.0
    inputs: int = {
        "shared": 1,
        "lm_head": 1,
        "q": config["d_model"] * config["d_kv"],  # stands in for the scale that attention lacks
        "o": config["num_heads"] * config["d_kv"],
        "wo": config["d_ff"],
    }.get(module, int(config["d_model"]))
    return 0.0, factor * inputs**-0.5


T5 = Family(
    builder="t5",
    complete=_complete,
    settings=_settings,
    initial=_initial,
    has_own_head=lambda config: (
        config.get("tie_word_embeddings") is False or not config["scale_decoder_outputs"]
    ),
    embedding="shared.weight",
    tied_names=("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight"),
    junk=frozenset({"decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"}),
    module_units={"shared": ("encoder.embed_tokens", "decoder.embed_tokens")},
    weightless={
        "encoder.dropout": "encoder.final_layer_norm",
        "decoder.dropout": "decoder.final_layer_norm",
    },
)
