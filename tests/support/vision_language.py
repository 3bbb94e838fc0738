"""Tiny random vision-language models, and batches whose rows have different numbers of images."""

import inspect
import itertools

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

_TEXT = {
    "vocab_size": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
}
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 2,
}
_MROPE = {**_TEXT, "rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
_QWEN = {"depth": 2, "num_heads": 2, "hidden_size": 16, "intermediate_size": 24, "patch_size": 2}
_QWEN_IDS = {"video_token_id": 4, "vision_start_token_id": 5, "vision_end_token_id": 6}
_TEXT_IDS = (10, 30)

# For each model_type: its text config, its vision config, and its other settings.
MODELS = {
    "qwen2_vl": (_MROPE, {**_QWEN, "embed_dim": 16}, _QWEN_IDS),
    "qwen2_5_vl": (_MROPE, {**_QWEN, "out_hidden_size": 16, "window_size": 8}, _QWEN_IDS),
    "llava": (_TEXT, {**_VISION, "model_type": "clip_vision_model"}, {}),
    "llava_next": (
        _TEXT,
        {**_VISION, "model_type": "clip_vision_model"},
        {"image_grid_pinpoints": [[8, 16], [16, 8], [16, 16]]},
    ),
    "gemma3": (_TEXT, _VISION, {"mm_tokens_per_image": 4}),
    "mistral3": (
        {**_TEXT, "model_type": "mistral"},
        {**_VISION, "model_type": "pixtral", "image_size": 16, "head_dim": 8},
        {},
    ),
    "idefics3": (_TEXT, _VISION, {"pad_token_id": 0}),
}


def module(name):
    text, vision, others = MODELS[name]
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(
        name, text_config={**text}, vision_config={**vision}, **others
    )
    config.image_token_id = 3
    result = transformers.AutoModelForImageTextToText.from_config(config)
    for parameter in result.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return result.eval()


def _first(value):
    return value[0] if isinstance(value, list | tuple) else value


def _patches(config, index, frames):
    """The packed patches of an image or video, its grid, and its number of tokens."""
    vision = config.vision_config
    merge = getattr(vision, "spatial_merge_size", 2)
    height, width = ((1, 2), (2, 2), (1, 1), (3, 1))[index % 4]
    grid = torch.tensor([[frames, merge * height, merge * width]])
    features = 3 * getattr(vision, "temporal_patch_size", 1) * _first(vision.patch_size) ** 2
    return torch.randn(int(grid.prod()), features), grid, frames * height * width


def _video(model, index):
    pixels, grid, tokens = _patches(model.config, index, frames=2)
    inputs = {"pixel_values_videos": pixels, "video_grid_thw": grid}
    if "second_per_grid_ts" in inspect.signature(model.forward).parameters:
        inputs["second_per_grid_ts"] = torch.tensor([1.0 + index])
    return inputs, tokens


def _image(model, index):
    """The inputs for a single image, and its number of tokens."""
    config = model.config
    if "image_grid_thw" in inspect.signature(model.forward).parameters:
        pixels, grid, tokens = _patches(config, index, frames=1)
        return {"pixel_values": pixels, "image_grid_thw": grid}, tokens
    size = _first(config.vision_config.image_size)
    inputs = {"pixel_values": torch.randn(1, 3, size, size)}
    if hasattr(config, "image_grid_pinpoints"):
        pinpoints = config.image_grid_pinpoints
        inputs["image_sizes"] = torch.tensor([pinpoints[index % len(pinpoints)]])
        tiles = 1 + max(height * width for height, width in pinpoints) // size**2
        inputs["pixel_values"] = torch.randn(1, tiles, 3, size, size)
    elif config.vision_config.model_type == "pixtral":
        inputs["image_sizes"] = torch.tensor([[size // (1 + index % 2), size]])
    elif _is_padded_by_row(model):
        inputs["pixel_values"] = inputs["pixel_values"][None]
    with torch.no_grad():
        features = model.get_image_features(**inputs)
    features = _first(getattr(features, "pooler_output", features))
    return inputs, features.shape[:-1].numel()


def _is_padded_by_row(model):
    return model.config.model_type in ("idefics2", "idefics3", "smolvlm")


def batch(model, images=(2, 0, 1, 1), videos=(), seed=0):
    """A padded batch with labels. `images` and `videos` say how many of them each row has."""
    torch.manual_seed(seed)
    config, rows, types, media = model.config, [], [], {}
    start, end = (getattr(config, f"vision_{edge}_token_id", None) for edge in ("start", "end"))
    numbers = itertools.count()
    for counts in itertools.zip_longest(images, videos, fillvalue=0):
        ids = torch.randint(*_TEXT_IDS, (2,)).tolist()
        kinds = [0, 0]
        for kind in [1] * counts[0] + [2] * counts[1]:
            inputs, tokens = (_image if kind == 1 else _video)(model, next(numbers))
            placeholder = config.image_token_id if kind == 1 else config.video_token_id
            ids += [start or _TEXT_IDS[0], *[placeholder] * tokens, end or _TEXT_IDS[0]]
            kinds += [0, *[kind] * tokens, 0]
            for name, value in inputs.items():
                media.setdefault(name, []).append(value)
        rows.append(torch.cat([torch.tensor(ids), torch.randint(*_TEXT_IDS, (2 + len(rows),))]))
        types.append(torch.tensor(kinds + [0] * (len(rows[-1]) - len(kinds))))

    result = {name: torch.cat(values) for name, values in media.items()}
    if _is_padded_by_row(model):
        result["pixel_values"] = pad_sequence(result["pixel_values"][:, 0].split(images), True)
    result["input_ids"] = pad_sequence(rows, True, _TEXT_IDS[0])
    result["attention_mask"] = pad_sequence([torch.ones_like(row) for row in rows], True)
    token_types = pad_sequence(types, True)
    for name in {"mm_token_type_ids", "token_type_ids"}.intersection(
        inspect.signature(model.forward).parameters
    ):
        result[name] = token_types
    is_text = (token_types == 0) & (result["attention_mask"] == 1)
    return {**result, "labels": result["input_ids"].where(is_text, -100)}
