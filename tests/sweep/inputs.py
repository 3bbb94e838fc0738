"""Random text, images, sounds and series, in the forms that a model's `forward` might take."""

import torch

from sweep.configs import PATCH, TEXT_IDS, WIDTH

# The rows differ in length, and so do the three micro-batches in their numbers of labels.
LENGTHS = (9, 3, 14, 2, 6, 11)
ROWS, LENGTH = len(LENGTHS), max(LENGTHS)
# As many images as rows, but not one in each row: splitting the images by rows would be wrong.
_IMAGES_IN_ROWS = (2, 1, 0, 1, 1, 1)
# The sizes of packed images, in patches.
GRIDS = ((1, 4, 4), (1, 4, 8), (1, 4, 4), (1, 4, 4), (1, 8, 4), (1, 4, 4))
PATCHES = sum(frames * height * width for frames, height, width in GRIDS)
_MEDIA = {"image": {"pixel_values"}, "audio": {"input_features", "input_values"}}


def setting(config, *names, default=None):
    """The first of these fields that the config has, or else that one of its sub-configs has."""
    for name in names:
        if (value := getattr(config, name, None)) is not None:
            return value
    parts = (getattr(config, key, None) for key in config.sub_configs)
    found = (setting(part, *names) for part in parts if part is not None)
    return next((value for value in found if value is not None), default)


def mask(lengths=LENGTHS):
    return (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()


def token_ids(lengths=LENGTHS, padding=0):
    ids = torch.randint(TEXT_IDS.start, TEXT_IDS.stop, (len(lengths), max(lengths)))
    return ids.where(mask(lengths).bool(), padding)


def text(config, placeholder=None, runs=((),) * ROWS):
    """Padded rows. Each starts with its runs of the placeholder, with a token before each run."""
    lengths = [length + sum(each) for length, each in zip(LENGTHS, runs, strict=True)]
    ids = token_ids(lengths, max(setting(config, "pad_token_id", default=0), 0))
    for row, counts in zip(ids, runs, strict=True):
        start = 1
        for count in counts:
            row[start : start + count] = placeholder
            start += count + 1
    return {"input_ids": ids, "attention_mask": mask(lengths)}


def _pair(value):
    return tuple(value[-2:]) if isinstance(value, list | tuple) else (value, value)


def _vision(config):
    return getattr(config, "vision_config", None) or config


def pixels(config, *leading):
    vision = _vision(config)
    channels = setting(vision, "num_channels", default=3)
    return torch.randn(*leading, channels, *_pair(setting(vision, "image_size", default=64)))


def _packed_images(vision, takes, side):
    grid = "image_grid_thw" if "image_grid_thw" in takes else "grid_thw"
    name = "pixel_values" if "pixel_values" in takes else "hidden_states"
    frames = setting(vision, "temporal_patch_size", "patch_temporal", default=1)
    for shape in ((frames * 3 * side**2,), (3 * side**2,), (3, side, side)):
        yield {name: torch.randn(PATCHES, *shape), grid: torch.tensor(GRIDS)}


def _images(config, takes):
    vision = _vision(config)
    side = _pair(setting(vision, "patch_size", default=PATCH))[0]
    if takes & {"image_grid_thw", "grid_thw"}:
        yield from _packed_images(vision, takes, side)
    elif "spatial_shapes" in takes:
        yield {
            "pixel_values": torch.randn(ROWS, 20, 3 * side**2),
            "pixel_attention_mask": mask([16] * ROWS + [20])[:-1],
            "spatial_shapes": torch.tensor([(4, 4)] * ROWS),
        }
    elif names := takes & {"image_position_ids", "pixel_position_ids"}:
        positions = torch.cartesian_prod(torch.arange(6), torch.arange(6)).repeat(ROWS, 1, 1)
        side = setting(vision, "model_patch_size", default=side)
        yield {"pixel_values": torch.rand(ROWS, 36, 3 * side**2), names.pop(): positions}
    elif "flattened_patches" in takes:
        positions = torch.cartesian_prod(torch.arange(1, 5), torch.arange(1, 5)).repeat(ROWS, 1, 1)
        yield {"flattened_patches": torch.cat([positions, torch.randn(ROWS, 16, WIDTH)], -1)}
    elif "pixel_values" in takes:
        for leading in ((ROWS,), (ROWS, setting(vision, "num_frames", default=1)), (ROWS, 2)):
            images = pixels(config, *leading)
            yield {"pixel_values": images}
            if "image_sizes" in takes:
                sizes = torch.tensor([images.shape[-2:]] * ROWS)
                yield {"pixel_values": images, "image_sizes": sizes}
    elif "pixel_values_videos" in takes:
        yield {"pixel_values_videos": pixels(config, ROWS, 4)}


def _sounds(config, takes):
    masks = ["input_features_mask", "feature_attention_mask", "padding_mask"]
    masks += [] if "input_ids" in takes else ["attention_mask"]
    # Beside text, sounds of one length need the same number of placeholders in each row.
    cuts = (0,) * ROWS if "input_ids" in takes else (1, 3, 0, 4, 2, 1)

    def padded(name, shape, length):
        lengths = [length - length * cut // 16 for cut in cuts]
        taken = [each for each in masks if each in takes][:1]
        return {name: torch.randn(ROWS, *shape)} | dict.fromkeys(taken, mask(lengths))

    names = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim")
    bins = setting(config, *names, "input_feat_size", "feature_size", default=80)
    if "input_features" in takes:
        frames = 2 * setting(config, "max_source_positions", default=32)
        yield padded("input_features", (frames, bins), frames)
        yield padded("input_features", (bins, frames), frames)
    if "input_values" in takes:
        yield padded("input_values", (7680,), 7680)
        yield padded("input_values", (1, 3840), 3840)


def _series(config, takes):
    if "past_values" not in takes:
        return
    past, future = config.context_length, setting(config, "prediction_length", "horizon_length")
    if "past_time_features" in takes:
        past += max(config.lags_sequence)
        yield {
            "past_values": torch.randn(ROWS, past),
            "past_time_features": torch.randn(ROWS, past, 1),
            "past_observed_mask": torch.ones(ROWS, past),
            "future_values": torch.randn(ROWS, future),
            "future_time_features": torch.randn(ROWS, future, 1),
        }
    elif "num_input_channels" in vars(config):
        yield {"past_values": torch.randn(ROWS, past, config.num_input_channels)}
    else:
        series = {
            "past_values": torch.randn(ROWS, past),
            "future_values": torch.randn(ROWS, future),
        }
        yield series | ({"freq": torch.zeros(ROWS, 1).long()} if "freq" in takes else {})


def _with_placeholders(config, takes, media, placeholder):
    """Yields text with ever more placeholders for each image or sound."""
    grids = media.get("image_grid_thw", torch.ones(ROWS, 1).long()).prod(1)
    is_one_in_each_row = next(iter(media.values())).ndim == 5 and "image_sizes" not in media
    sizes = (grids // grids.min()).split((1,) * ROWS if is_one_in_each_row else _IMAGES_IN_ROWS)
    for count in (4, 16, *range(1, 66), 145):
        batch = text(config, placeholder, [(count * each).tolist() for each in sizes]) | media
        if "mm_token_type_ids" in takes:
            batch["mm_token_type_ids"] = (batch["input_ids"] == placeholder).long()
        yield batch


def guesses(config, takes, given=None):
    """Yields, for each form of the inputs, the guesses that differ only in their placeholders.

    `takes` has the names of the parameters of `forward`. `given` is the form, if it is known.
    """
    words = text(config) if "input_ids" in takes else {}
    kinds = (_images, _sounds, _series)
    forms = [form for kind in kinds for form in kind(config, takes)] if given is None else [given]
    for media in forms or [{}]:
        kind = next((k for k in ("image", "audio") if _MEDIA[k] & media.keys()), None)
        placeholder = kind and setting(config, f"{kind}_token_id", f"{kind}_token_index")
        if words and placeholder is not None and "input_ids" not in media:
            yield _with_placeholders(config, takes, media, placeholder)
        else:
            yield [words | media]
