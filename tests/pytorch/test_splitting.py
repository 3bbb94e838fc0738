"""Splitting a batch, judged by what transformers' models make of the whole batch."""

import itertools

import pytest
import torch
import transformers
from torch import nn

import blockspread as bs
from blockspread.torch._batches import Batch
from blockspread.torch._splitting._rows import rows_of
from support import architectures, vision_language

LENGTHS = (5, 1, 9, 3, 4)


def rows(module, *args, axes=None, **kwargs):
    return rows_of(module, Batch(args, kwargs), axes)


def ranges(count):
    return itertools.starmap(slice, itertools.combinations(range(count + 1), 2))


def run(model, batch):
    with torch.no_grad():
        return model(*batch.args, **batch.kwargs, use_cache=False)


def assert_rows_match(model, inputs, args=()):
    """Every range of rows gives its part of the whole batch's logits."""
    whole, found = run(model, Batch(args, inputs)).logits, rows(model, *args, **inputs)
    assert (found.obstacle, found.is_padding_free, len(found)) == (None, False, len(whole))
    for cut in ranges(len(found)):
        torch.testing.assert_close(run(model, found.take(cut)).logits, whole[cut])


def assert_sequences_match(model, inputs, count):
    """However the sequences are grouped, their logits and summed losses are the whole row's."""
    inputs = {**inputs, "num_items_in_batch": 1}
    whole, found = run(model, Batch((), inputs)), rows(model, **inputs)
    assert (found.obstacle, found.is_padding_free, len(found)) == (None, True, count)
    for parts in range(2, count + 1):
        outputs = [run(model, found.take(cut)) for cut in found.cuts(parts)]
        torch.testing.assert_close(torch.cat([out.logits for out in outputs], 1), whole.logits)
        torch.testing.assert_close(sum(out.loss for out in outputs), whole.loss)


def assert_is_whole(model, inputs, obstacle):
    found = rows(model, **inputs)
    assert len(found) == 1
    assert found.obstacle is None if obstacle is None else obstacle in found.obstacle
    assert all(value is inputs[name] for name, value in found.take(slice(0, 1)).kwargs.items())


def sequences(lengths=LENGTHS):
    torch.manual_seed(0)
    return [{"input_ids": torch.randint(3, 30, (length,)).tolist()} for length in lengths]


def flattened(lengths=LENGTHS, **options):
    return transformers.DataCollatorWithFlattening(**options)(sequences(lengths))


@pytest.fixture(scope="module")
def llama():
    return architectures.module("llama")


@pytest.fixture(scope="module")
def llava():
    return vision_language.module("llava")


@pytest.fixture(scope="module")
def qwen():
    return vision_language.module("qwen2_5_vl")


@pytest.mark.parametrize("name", vision_language.MODELS)
def test_images_follow_their_rows(name):
    model = vision_language.module(name)
    for images in ((2, 0, 1, 1), (1, 2), (0, 2)):
        assert_rows_match(model, vision_language.batch(model, images))


def test_videos_and_their_frame_rates_follow_their_rows(qwen):
    assert_rows_match(qwen, vision_language.batch(qwen, (1, 0, 2, 0), videos=(0, 1, 3, 0)))


@pytest.mark.parametrize("name", ["llava", "mistral3"])
def test_images_with_no_token_between_them_are_told_apart_by_size(name):
    model = vision_language.module(name)
    inputs = vision_language.batch(model, (3, 0, 1, 2))
    is_text = inputs["input_ids"] != model.config.image_token_id
    order = is_text.long().argsort(stable=True)
    inputs["input_ids"] = inputs["input_ids"].gather(1, order)
    assert_rows_match(model, inputs)


def test_a_video_may_have_text_between_its_frames_and_use_the_placeholder_of_images():
    model = nn.Identity()
    model.config = transformers.PretrainedConfig(
        image_token_id=3, video_token_id=4, video_start_token_id=5, video_end_token_id=6
    )
    inputs = {
        "input_ids": torch.tensor([[3, 9, 5, 3, 9, 3, 6, 9], [5, 3, 3, 6, 5, 3, 6, 9]]),
        "pixel_values": torch.arange(4),
        "image_grid_thw": torch.tensor([[1, 2, 2]]),
        "pixel_values_videos": torch.arange(20),
        "video_grid_thw": torch.tensor([[2, 2, 2], [1, 4, 2], [1, 2, 2]]),
    }
    second = rows(model, **inputs).take(slice(1, 2)).kwargs
    assert second["pixel_values_videos"].tolist() == list(range(8, 20))
    assert second["pixel_values"] is None


def test_inputs_that_count_an_items_parts_or_a_rows_items():
    model = nn.Identity()
    model.config = transformers.PretrainedConfig(image_token_id=3)
    ids = torch.tensor([[3, 3, 3, 9, 3], [9, 9, 9, 9, 9], [3, 9, 9, 9, 9]])

    def last_row(**inputs):
        found = rows(model, input_ids=ids, **inputs)
        part = found.take(slice(2, 3)).kwargs
        return found.obstacle or [part[name].flatten().tolist() for name in inputs]

    crops = {"pixel_values_local": torch.arange(3), "num_local_patches": torch.tensor([1, 0, 2])}
    assert last_row(pixel_values=torch.arange(3), **crops) == [[2], [1, 2], [2]]
    counts = torch.tensor([4, 0, 2])
    assert last_row(pixel_values=torch.arange(6), batch_num_images=counts) == [[4, 5], [2]]
    strip, sizes = torch.arange(10).view(1, 1, 1, 10), torch.tensor([[2, 3], [1, 2], [2, 1]])
    assert last_row(pixel_values=strip, target_sizes=sizes) == [[8, 9], [2, 1]]
    assert "image_crops" in last_row(pixel_values=torch.arange(3), image_crops=torch.arange(4))


def test_audio_clips_follow_their_rows():
    audio = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "num_mel_bins": 4}
    config = transformers.Qwen2AudioConfig(
        audio_config={**audio, "encoder_ffn_dim": 8, "max_source_positions": 8},
        text_config=architectures.module("llama").config.to_dict(),
        audio_token_index=3,
    )
    inputs = {
        "input_ids": torch.tensor([[3, 3, 9, 3, 3, 3], [9, 8, 7, 8, 9, 7], [8, 3, 3, 3, 3, 9]]),
        "attention_mask": torch.ones(3, 6, dtype=torch.int64),
        "input_features": torch.randn(3, 4, 16),
        "feature_attention_mask": (torch.arange(16) < torch.tensor([[8], [12], [16]])).long(),
    }
    assert_rows_match(transformers.Qwen2AudioForConditionalGeneration(config).eval(), inputs)


@pytest.mark.slow
def test_images_are_found_in_positional_inputs_and_through_wrappers(llava):
    import peft

    inputs = vision_language.batch(llava)
    ids, pixels = inputs.pop("input_ids"), inputs.pop("pixel_values")
    adapted = peft.get_peft_model(
        vision_language.module("llava"), peft.LoraConfig(target_modules=["q_proj"])
    )
    assert_rows_match(adapted, inputs, (ids, pixels))
    backbone = rows(llava.model, ids, pixels)
    assert backbone.take(slice(0, 2)).args[1].equal(pixels[:2])
    assert backbone.take(slice(1, 2)).args[1] is None
    named = rows(llava, ids, pixels, axes={"input_ids": 0})
    assert named.take(slice(0, 1)).args[1].equal(pixels[:2])


def test_images_that_cannot_be_matched_to_rows_keep_the_batch_whole(llava, qwen):
    inputs = vision_language.batch(llava)
    pixels, ids = inputs["pixel_values"], inputs["input_ids"]
    unmatched = "its pixel_values cannot be matched to its rows"
    assert_is_whole(llava, {**inputs, "pixel_values": pixels.repeat(2, 1, 1, 1)[:7]}, unmatched)
    embeds = llava.get_input_embeddings()(ids)
    assert_is_whole(llava, {"inputs_embeds": embeds, "pixel_values": pixels}, unmatched)
    # As in CLIP, which scores each text against each image.
    assert_is_whole(nn.Identity(), {"input_ids": ids, "pixel_values": pixels[:3]}, unmatched)
    encoded = {"input_ids": ids, "mm_encoder_outputs": {"image": pixels}}
    assert_is_whole(llava, encoded, "mm_encoder_outputs")

    inputs = vision_language.batch(qwen)
    assert_is_whole(qwen, {**inputs, "pixel_values": inputs["pixel_values"][1:]}, unmatched)
    patches = {"hidden_states": inputs["pixel_values"], "grid_thw": inputs["image_grid_thw"]}
    assert_is_whole(qwen.model.visual, patches, "grid_thw")


@pytest.mark.parametrize("axes", [3, 4])
def test_multimodal_positions_have_their_rows_second(qwen, axes):
    inputs = vision_language.batch(qwen, (1, 2, 0, 1)[:axes])
    positions = torch.randint(20, (axes, *inputs["input_ids"].shape))
    assert_rows_match(qwen, {**inputs, "position_ids": positions})


def test_inputs_that_all_rows_share_may_be_as_long_as_the_batch(llama):
    ids, steps = torch.randint(3, 30, (4, 4)), torch.arange(4)
    shared = {"cache_position": steps, "position_ids": 2 * steps[None]}
    assert_rows_match(llama, {**shared, "logits_to_keep": steps.flip(0), "input_ids": ids})


def test_an_encoders_outputs_are_split():
    model, inputs = architectures.module("t5"), architectures.batch("t5")
    encoded = model.encoder(inputs.pop("input_ids"), inputs["attention_mask"])
    assert_rows_match(model, {"encoder_outputs": encoded, **inputs})


def test_lists_are_split_by_entry_unless_their_tensors_have_rows():
    images, masks = torch.randn(3, 2), list(torch.randn(3, 3, 2))
    boxes = [{"boxes": torch.randn(count, 4)} for count in (5, 3, 0)]
    found = rows(nn.Identity(), labels=boxes, pixel_values=images, mask_labels=masks, layers=masks)
    part = found.take(slice(1, 3)).kwargs
    assert [len(label["boxes"]) for label in part["labels"]] == [3, 0]
    assert [mask.shape for mask in part["mask_labels"]] == [(3, 2)] * 2
    assert [layer.shape for layer in part["layers"]] == [(2, 2)] * 3


def test_a_cache_keeps_the_batch_whole(llama):
    inputs = {"input_ids": torch.ones(3, 2).long(), "past_key_values": transformers.DynamicCache()}
    assert_is_whole(llama, inputs, "past_key_values is a cache")


def test_a_batch_may_have_no_rows():
    assert len(rows(nn.Identity(), 3, torch.tensor(1.0))) == 0
    assert len(rows(nn.Identity(), torch.zeros(0, 3))) == 0


def test_plain_batches_are_split_without_reading_a_tensor(llama):
    names = ("input_ids", "attention_mask", "position_ids", "labels", "pixel_values")
    inputs = dict.fromkeys(names, torch.ones(7, 5, dtype=torch.int64, device="meta"))
    found = rows(llama, **inputs)
    assert [len(found.take(cut).kwargs["labels"]) for cut in found.cuts(3)] == [2, 3, 2]


def test_a_padding_free_row_is_cut_between_its_sequences(llama):
    inputs = flattened(return_flash_attn_kwargs=True, return_seq_idx=True)
    assert_sequences_match(llama, inputs, len(LENGTHS))
    assert_sequences_match(llama, flattened(), len(LENGTHS))


@pytest.mark.parametrize("marks", list(itertools.product([False, True], repeat=3))[1:])
def test_a_range_of_sequences_is_what_the_collator_makes_of_them(llama, marks):
    names = ("return_position_ids", "return_flash_attn_kwargs", "return_seq_idx")
    collate = transformers.DataCollatorWithFlattening(**dict(zip(names, marks, strict=True)))
    found = rows(llama, **collate(sequences()))
    for cut in ranges(len(LENGTHS)):
        torch.testing.assert_close(found.take(cut).kwargs, collate(sequences()[cut]))


def test_positions_need_not_start_at_zero(llama):
    inputs = flattened()
    inputs["position_ids"] += 2
    assert_sequences_match(llama, inputs, len(LENGTHS))


@pytest.mark.slow
@pytest.mark.parametrize("padding_free", [False, True])
def test_batches_that_trl_has_packed(llama, padding_free):
    trl = pytest.importorskip("trl.trainer.sft_trainer")
    collate = trl.DataCollatorForLanguageModeling(0, padding_free=padding_free)
    packs = [[4, 3], [2, 2, 3], [7]]
    examples = [
        {**row, "seq_lengths": pack} for row, pack in zip(sequences([7] * 3), packs, strict=True)
    ]
    if padding_free:
        assert_sequences_match(llama, collate(examples), 6)
        return
    assert_rows_match(llama, collate(examples))
    part, expected = rows(llama, **collate(examples)).take(slice(1, 3)), collate(examples[1:])
    for name in {"cu_seq_lens_q", "cu_seq_lens_k"} & expected.keys():
        expected[name] = expected[name].unique()
    torch.testing.assert_close(part.kwargs, expected)


def test_a_padding_free_row_with_images(qwen):
    padded = vision_language.batch(qwen)
    names = {"input_ids", "labels", "mm_token_type_ids"} & padded.keys()
    is_real = padded.pop("attention_mask").bool()
    inputs = padded | {name: padded[name][is_real][None] for name in names}
    positions = (is_real.cumsum(1) - 1)[is_real]
    inputs["position_ids"] = positions.expand(4, 1, -1)
    inputs["labels"][0, positions == 0] = -100
    assert_sequences_match(qwen, inputs, 4)


def test_no_cut_is_made_where_a_label_crosses_it(llama):
    inputs = flattened()
    inputs["labels"][0, 6] = 7
    assert_sequences_match(llama, inputs, len(LENGTHS) - 1)
    inputs = flattened(separator_id=2)
    assert_is_whole(llama, inputs, "the first label of each packed sequence is not -100")
    assert_sequences_match(llama, {**inputs, "shift_labels": inputs["labels"].roll(-1)}, 5)


def test_one_row_has_an_obstacle_only_if_it_looks_packed(llama):
    assert_is_whole(llama, flattened([9], return_flash_attn_kwargs=True), None)
    mask = torch.tensor([[0, 0, 0, 1, 1]])
    assert_is_whole(llama, {**flattened([3, 2]), "attention_mask": mask}, None)
    others = {
        "labels": torch.tensor([1]),
        "logits_to_keep": 2,
        "attention_mask": torch.ones(1, 1, 22, 22),
    }
    for name, value in others.items():
        assert_is_whole(llama, {**flattened(), name: value}, name)


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [((20, 2, 2, 8, 8), [20, 20]), ((1, 1, 1, 50), [2, 1, 50]), ((50, 3, 3, 3, 3), [50, 6, 6])],
)
def test_sequences_are_balanced_by_their_tokens(llama, lengths, expected):
    found = rows(llama, **flattened(lengths))
    parts = [found.take(cut).kwargs["input_ids"] for cut in found.cuts(len(expected))]
    assert [part.numel() for part in parts] == expected


class TimeMajor(nn.Module):
    def forward(self, scale, steps, *more, bias=None, unused=None):
        return scale[:, None] * steps + bias + sum(more)


@pytest.mark.parametrize("axes", [{"scale": None, "steps": 1, 2: -1}, {0: None, 1: -1, 2: 1}])
def test_the_user_can_name_the_row_axes(axes):
    model, args = TimeMajor(), (torch.randn(4), torch.randn(4, 4), torch.randn(4, 4))
    bias = torch.randn(4)
    found = rows(model, *args, bias=bias, axes={**axes, "unused": 0})
    for cut in ranges(4):
        part = found.take(cut)
        assert model(*part.args, **part.kwargs).equal(model(*args, bias=bias)[:, cut])


def test_the_named_inputs_give_the_number_of_rows():
    model, scale, steps = TimeMajor(), torch.randn(5), torch.randn(5, 3)
    assert len(rows(model, scale, steps, axes={"steps": 1})) == 3
    assert len(rows(model, torch.randn(2), steps, axes={"scale": None})) == 5
    images = [torch.randn(3, 2, 2), torch.randn(3, 4, 4)]
    assert rows(model, images, axes={0: 0}).take(slice(1, 2)).args[0][0] is images[1]


@pytest.mark.parametrize(
    ("axes", "error", "message"),
    [
        (1, TypeError, "split must be a dict"),
        ({-1: 0}, TypeError, "names or positions, not -1"),
        ({"steps": "1"}, TypeError, r"split\['steps'\] must be an axis, or None"),
        ({"step": 1}, ValueError, "names 'step', which is neither .* has 'scale', 'steps', 'bias'"),
        ({2: 0}, ValueError, "names 2, which is neither"),
        ({"steps": 1, 1: 1}, ValueError, "names 'steps' twice"),
        ({"steps": 2}, ValueError, r"row axis 2, but that input has the shape \(5, 3\)"),
        ({"bias": 0}, ValueError, "that input has no tensor"),
        ({"scale": 0, "steps": 1}, ValueError, "have 5 in 'scale', 3 in 'steps'"),
    ],
)
def test_bad_axes_are_refused(axes, error, message):
    with pytest.raises(error, match=message):
        rows(TimeMajor(), torch.randn(5), torch.randn(5, 3), bias=1.0, axes=axes)


def _padded_images():
    model = vision_language.module("llava")
    return model, vision_language.batch(model, (2, 0, 0, 1, 3, 0))


def _packed_images():
    model = vision_language.module("qwen2_5_vl")
    return model, vision_language.batch(model, (0, 0, 2, 1, 0, 1), videos=(0, 0, 0, 1, 2, 0))


def _padding_free():
    inputs = flattened(return_flash_attn_kwargs=True, return_seq_idx=True)
    return architectures.module("llama"), inputs


@pytest.mark.slow
@pytest.mark.parametrize("make", [_padded_images, _packed_images, _padding_free])
@pytest.mark.parametrize("step", [architectures.plain_step, architectures.pipelined_step])
def test_pipelined_gradients_are_the_whole_batchs(apart, make, step):
    model, inputs = make()
    inputs["use_cache"] = False
    expected = architectures.plain_step(model, inputs)
    bs.spread_on_devices(model, apart(2), micro_batches=3)
    sizes = []
    model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: sizes.append(ids[0].numel())
    )
    torch.testing.assert_close(step(model, inputs), expected, atol=1e-5, rtol=1e-4)
    assert sum(sizes[-3:]) == inputs["input_ids"].numel()
