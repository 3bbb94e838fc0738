"""Shrinks the default config of any model type, going by the names of its fields.

Every width becomes the same number, so the widths that a model needs to be equal stay equal.
"""

import dataclasses
import re

import transformers
from transformers import PretrainedConfig

WIDTH, HEADS, LAYERS, PATCH, VOCAB_SIZE = 32, 2, 3, 4, 128
HEAD_DIM = WIDTH // HEADS
# Batches draw their text from these ids. Special tokens are renumbered to lie above them.
TEXT_IDS = range(8, 64)

_TOKEN = re.compile(r"token_(id|index)s?$|(start|end|newline|patch|bos|eos|res|loc|mask)_id$")
_DEPTH = re.compile(r"(?<!dense)_layers$|^(layers|n_layer|depth)$|_per_stack$|attends_per_block$")
_LAYER_INDICES = re.compile(r"(indexes|indices|idxs|(?<!proj)_layers|_layer|layer_ids|_blocks)$")
# The largest value of each kind of field. The first pattern that matches a name decides.
_LIMITS = {
    r"^max_source_positions$": 32,
    r"^(type_vocab|num_channels$|max_|min_)|kernel|stride|ratio|factor|_rate|dilation": None,
    r"vocab|^(codebook_size|num_embeddings)$": VOCAB_SIZE,
    r"^(qk_(rope|nope)_head_dim|rotary_dim)$": HEAD_DIM // 2,
    r"^mamba_d_head$": 2 * HEAD_DIM,
    r"head_?dim$|(d|dim)_head$|^(d_kv|kv_channels|attention_head_size|num_pos_feats)$": HEAD_DIM,
    r"heads?(_per_layer|_per_stage)?$|^num_query_groups$": HEADS,
    r"^(n_groups?|num_expert_group|topk_group|o_groups|.*_n_groups)$": 1,
    r"experts_per_tok|^(moe_k|moe_topk|top_k_experts|.*embedding_groups|group_detr)$": 2,
    r"^(first_k_dense_replace|num_dense_layers|num_res_blocks)$": 1,
    r"^(depths|blocks_per_stage|.*block_repeats|stage_num.*|block_sizes|n_attn_blocks)$": 1,
    r"experts$|expert_num$|^(num_(codebooks|quantizers|negatives)|n_codebooks)$": 4,
    r"^(sliding_window(_size)?|attention_window|num_frames|frames_per_clip|index_kpool)$": 4,
    r"^num_(queries|query_tokens|detection_tokens|denoising|latents)$": 4,
    r"resampler.*latents$|^(mm_tokens_per_image|max_text_length)$": 4,
    r"(_state|state_size|mamba_chunk_size)$|^(index_topk|chunk_size)$": 8,
    r"^num_position_embeddings$": 16,
    r"(hidden|intermediate|embed|embedding|emb|proj|projection|output|ffn|latent)_sizes?($|_)"
    r"|_(dims?|rank|channels|units|width|features)$|^d_(model|ff|inner|latents)$"
    r"|^(dim|dff|dim_ff|n_embd|n_inner|num_filters|feed_forward_size|train_num_points)$"
    r"|(dim_feedforward|bottleneck_size|initial_channel|upsample_groups|dim_per_stage)$"
    r"|_dimension$": WIDTH,
}
# Many default configs leave these fields empty, though their models need them.
_NEEDED = {
    "vocab_size": VOCAB_SIZE,
    "pad_token_id": 0,
    "head_dim": HEAD_DIM,
    "num_key_value_heads": 1,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "prediction_length": 4,
}


def shrunk(config, changes=None, tokens=None):
    """A tiny copy of `config`.

    `changes` sets fields. For a sub-config it has a dict of changes, or another config to shrink.
    """
    changes, tokens = changes or {}, {} if tokens is None else tokens
    if config.model_type == "timm_backbone":  # timm is not installed, and any backbone will do
        config = transformers.ResNetConfig(out_indices=config.out_indices)
    fields = _fields(config)
    depths = {value for name, value in fields.items() if _DEPTH.search(name) and _is_int(value)}
    depths.add(len(fields.get("layer_types") or ()))
    small = {name: _shrunk_field(name, value, depths, tokens) for name, value in fields.items()}
    small |= _related(config, fields)
    for name, value in (small | changes).items():
        if isinstance(value, PretrainedConfig):
            small[name] = shrunk(value, tokens=tokens)
        elif isinstance(fields.get(name), PretrainedConfig):
            small[name] = shrunk(fields[name], value, tokens)
        else:
            small[name] = value
    return type(config)(**small)


def _is_int(value):
    return type(value) is int


def _fields(config):
    """The arguments that would make this config again, without what it derives from them."""
    names = {field.name for field in dataclasses.fields(config)}
    has_defaults = not getattr(config, "has_no_defaults_at_init", False)
    names |= (
        vars(config).keys() - vars(type(config)() if has_defaults else PretrainedConfig()).keys()
    )
    fields = {name: value for name, value in vars(config).items() if name in names}
    if "_out_indices" in vars(config):  # a backbone's, which it takes under another name
        fields = {name: value for name, value in fields.items() if not name.startswith("_out_")}
        fields["out_indices"] = config.out_indices
    return fields


def _each(value, change):
    if isinstance(value, list | tuple):
        return type(value)(_each(item, change) for item in value)
    return change(value) if _is_int(value) else value


def _renumbered(token, tokens):
    is_clear = token < TEXT_IDS.start
    return token if is_clear else tokens.setdefault(token, VOCAB_SIZE - 1 - len(tokens))


def _one_of_each_kind(per_layer):
    kinds = [kind for index, kind in enumerate(per_layer) if kind not in per_layer[:index]]
    return (kinds + [per_layer[-1]] * LAYERS)[:LAYERS]


def _shrunk_field(name, value, depths, tokens):
    if value is None:
        return _NEEDED.get(name)
    if _TOKEN.search(name):
        return _each(value, lambda token: _renumbered(token, tokens))
    if _is_int(value) and _DEPTH.search(name):
        return min(value, LAYERS)
    is_list = isinstance(value, list | tuple)
    if is_list and len(value) > 4 and len(value) in depths:
        value = _one_of_each_kind(value)
    elif is_list and _LAYER_INDICES.search(name) and max(depths) > 4:
        return list(range(1, LAYERS))[: len(value)]
    limit = next((limit for key, limit in _LIMITS.items() if re.search(key, name)), None)
    return value if limit is None else _each(value, lambda number: min(number, limit))


def _mrope_sections(config, rope):
    """Shares a head's rotary frequencies among time, height and width."""
    head_dim = HEAD_DIM // 2 if getattr(config, "qk_rope_head_dim", 0) else HEAD_DIM
    frequencies = int(head_dim * rope.get("partial_rotary_factor", 1)) // 2
    return [frequencies // 3, frequencies // 3, frequencies - 2 * (frequencies // 3)]


def _related(config, fields):
    """The fields whose new values depend on other fields."""
    related = {}
    if 0 < (fields.get("num_key_value_heads") or 0) < (fields.get("num_attention_heads") or 0):
        related["num_key_value_heads"] = 1
    is_staged = bool(vars(config).keys() & {"depths", "hidden_sizes", "blocks_per_stage"})
    if "image_size" in fields:
        side = 64 if is_staged or "patch_size" not in fields else 4 * PATCH
        related["image_size"] = _each(fields["image_size"], lambda _: side)
    for name in fields.keys() & (
        {"window_size"} if is_staged else {"patch_size", "encoder_stride"}
    ):
        related[name] = _each(fields[name], lambda size: min(size, 2 if is_staged else PATCH))
    rope = fields.get("rope_parameters")
    if rope and "mrope_section" in {*rope, *(config.ignore_keys_at_rope_validation or ())}:
        related["rope_parameters"] = rope | {"mrope_section": _mrope_sections(config, rope)}
    if _is_int(fields.get("vocab_size")):
        related["vocab_size"] = VOCAB_SIZE
    if fields.get("is_encoder_decoder") and fields.get("decoder_start_token_id") is None:
        related["decoder_start_token_id"] = 1
    if len(fields.get("id2label") or ()) > 4:
        related |= {"id2label": None, "label2id": None, "num_labels": 4}
    return related
