"""The inputs that cannot be guessed from the parameters of a model's `forward`."""

import torch
from torch import randn

from sweep.config_overrides import by_name
from sweep.configs import PATCH, WIDTH
from sweep.inputs import GRIDS, LENGTH, LENGTHS, ROWS, mask, pixels, text, token_ids


def _boxes(*shape):
    return torch.rand(*shape, 4).sort().values


def _regions():
    return {"visual_feats": randn(ROWS, 4, WIDTH), "visual_pos": _boxes(ROWS, 4)}


def _speech(config):
    words = text(config, config.audio_latent_token_id, [[5]] * ROWS)
    words["input_ids"][:, 0] = config.audio_bos_token_id
    return words | {"labels": randn(ROWS, 5, WIDTH)}


def _spoken(config):
    """Each token lasts for one frame."""
    is_padding = (mask() == 0)[..., None]
    return {
        "spectrogram_labels": randn(ROWS, LENGTH, 80).masked_fill(is_padding, -100),
        "duration_labels": mask(),
        "pitch_labels": randn(ROWS, LENGTH, 1),
        "energy_labels": randn(ROWS, LENGTH, 1),
    }


def _transducer(config):
    labels = token_ids([3, 1, 4, 2, 2, 3], config.pad_token_id)
    start = torch.full((ROWS, 1), config.blank_token_id)
    return {
        "input_features": randn(ROWS, 64, config.encoder_config.num_mel_bins),
        "attention_mask": mask([60, 48, 64, 56, 64, 40]),
        "decoder_input_ids": torch.cat([start, labels], 1),
        "labels": labels if "tdt" in config.model_type else None,
    }


def _features(width, name="input_features_mask"):
    return lambda _: {"input_features": randn(ROWS, 48, width), name: mask([48] * ROWS)}


def _with_qformer_text(config, token, *leading):
    images = {"pixel_values": pixels(config, ROWS, *leading)}
    runs = [[config.num_query_tokens * (leading or (1,))[0]]] * ROWS
    words = {"qformer_input_ids": token_ids(), "qformer_attention_mask": mask()}
    batch = text(config, token, runs)
    labels = batch["input_ids"].where(batch["attention_mask"].bool(), -100)
    return batch | images | (words if "instruct" in config.model_type else {}) | {"labels": labels}


def _kosmos(config):
    batch = text(config, 70, [[config.latent_query_num]] * ROWS)
    places = {"image_embeds_position_mask": (batch["input_ids"] == 70).long()}
    return batch | places | {"pixel_values": pixels(config, ROWS)}


def _mllama(config):
    tiles = config.vision_config.max_num_tiles
    return text(config) | {
        "pixel_values": pixels(config, ROWS, 1, tiles),
        "aspect_ratio_ids": torch.ones(ROWS, 1).long(),
        "aspect_ratio_mask": torch.ones(ROWS, 1, tiles).long(),
        "cross_attention_mask": torch.ones(ROWS, LENGTH, 1, tiles).long(),
    }


def _grounding(config):
    words = torch.tensor([[101, 20, 1012, 21, 1012, 102]] * ROWS)
    return {"input_ids": words, "attention_mask": words > 0, "pixel_values": pixels(config, ROWS)}


def _robot(config):
    vision = config.vlm_config
    return text(vision, vision.image_token_id, [[16]] * ROWS) | {
        "pixel_values": pixels(vision, ROWS, 1),
        "pixel_attention_mask": torch.ones(ROWS, 1).bool(),
        "noise": randn(ROWS, config.chunk_size, config.max_action_dim),
        "actions": randn(ROWS, config.chunk_size, config.max_action_dim),
        "timestep": torch.rand(ROWS),
    }


def _musicgen(config):
    return {"labels": torch.randint(8, 64, (ROWS, 5, config.decoder.num_codebooks))}


def _ovis2_5(config):
    sizes = [height * width // 4 for _, height, width in GRIDS]
    batch = text(config, config.image_token_id, [[size + 2] for size in sizes])
    for row, size in zip(batch["input_ids"], sizes, strict=True):
        row[1], row[size + 2] = config.image_start_token_id, config.image_end_token_id
    return batch | _packed()


def _packed(shape=(3 * PATCH**2,), name="image_grid_thw", grids=GRIDS):
    grids = torch.tensor(grids)
    return {"pixel_values": randn(grids.prod(1).sum(), *shape), name: grids}


def _sam(config):
    return {"pixel_values": pixels(config, ROWS), "input_points": 16 * torch.rand(ROWS, 1, 2, 2)}


def _molmo(config):
    return {
        "pixel_values": randn(ROWS, 16, 3 * PATCH**2),
        "image_token_pooling": torch.arange(16).view(4, 4).repeat(ROWS, 1),
        "image_grids": torch.tensor([[2, 2, 0, 0]] * ROWS),
        "image_num_crops": torch.ones(ROWS).long(),
    }


def _strip():
    """Six images of 4 by 4 patches, side by side in one row."""
    sizes = torch.tensor([[4, 4]] * ROWS, dtype=torch.int32)
    return {"pixel_values": randn(1, 3, PATCH, ROWS * 16 * PATCH), "target_sizes": sizes}


# For a model type or a class, a function of the config. Text, placeholders and labels are added,
# unless they are given or None.
INPUTS = by_name(
    {
        "audio-spectrogram-transformer": lambda _: {"input_values": randn(ROWS, 24, 24)},
        "blip-2 instructblip": lambda c: _with_qformer_text(c, 70),
        "blip_2_qformer": lambda _: {
            "query_embeds": randn(ROWS, 4, WIDTH),
            "encoder_hidden_states": randn(ROWS, 5, WIDTH),
        },
        "BlipForQuestionAnswering": lambda c: {
            "pixel_values": pixels(c, ROWS),
            "labels": token_ids(LENGTHS[::-1]),
        },
        "bros": lambda _: {"bbox": _boxes(ROWS, LENGTH)},
        "chameleon": lambda _: {"pixel_values": randn(ROWS, 3, 4, 4)},
        "clap": lambda _: {"input_features": randn(ROWS, 1, 64, 32)},
        "colqwen2": lambda c: (
            text(c.vlm_config, c.vlm_config.image_token_id, [[4]] * ROWS)
            | {
                "pixel_values": randn(ROWS, 16, 6 * PATCH**2),
                "image_grid_thw": torch.tensor([GRIDS[0]] * ROWS),
            }
        ),
        "csm": lambda _: {"labels": None},
        "decision_transformer": lambda c: {
            "states": randn(ROWS, LENGTH, c.state_dim),
            "actions": randn(ROWS, LENGTH, c.act_dim),
            "returns_to_go": randn(ROWS, LENGTH, 1),
            "timesteps": token_ids(),
            "attention_mask": mask(),
        },
        "deepseek_vl_hybrid": lambda c: {
            "pixel_values": pixels(c, ROWS),
            "high_res_pixel_values": randn(ROWS, 3, 64, 64),
        },
        "depth_pro": lambda _: {"pixel_values": randn(ROWS, 3, 64, 64)},
        "dia": lambda _: {
            "decoder_input_ids": torch.randint(64, (ROWS, 5, 9)),
            "labels": torch.randint(64, (ROWS * 9, 5)),
        },
        "efficientloftr lightglue superglue": lambda _: {
            "pixel_values": torch.rand(ROWS, 2, 3, 64, 64)
        },
        "emu3": lambda _: {
            "pixel_values": randn(ROWS, 3, 4, 4),
            "image_sizes": torch.full((ROWS, 2), 4),
        },
        "fastspeech2_conformer fastspeech2_conformer_with_hifigan": _spoken,
        "FlavaForPreTraining": lambda c: {
            "pixel_values": pixels(c, ROWS),
            "input_ids_masked": token_ids(),
            "bool_masked_pos": torch.rand(ROWS, 16) < 0.5,
            "mim_labels": torch.randint(64, (ROWS, 16)),
            "mlm_labels": token_ids(padding=-100),
            "itm_labels": torch.tensor([1, 0, 1, 1, 0, 1]),
        },
        "fsmt": lambda _: {"labels": token_ids(padding=-100)},
        "fun_asr_nano fun_asr_nano_encoder": _features(560),
        "fuyu": lambda _: {"pixel_values": randn(ROWS, 4, 3 * PATCH**2)},
        "gemma3n_audio": lambda _: {
            "audio_mel": randn(ROWS, 48, 128),
            "audio_mel_mask": ~mask([48, 40, 32, 48, 24, 40]).bool(),
        },
        "gemma4_audio": _features(128, "attention_mask"),
        "glm_image": lambda _: {},
        "granite_docling": lambda c: {
            "pixel_values": pixels(c, ROWS, 1),
            "pixel_attention_mask": torch.ones(ROWS, 1).bool(),
        },
        "granite_speech granite_speech_plus": lambda _: {"input_features": randn(ROWS, 30, WIDTH)},
        "granite_speech5_ctc granite_speech5_encoder": _features(320, "attention_mask"),
        "grounding-dino mm-grounding-dino": _grounding,
        "hunyuan_vl hy_v4_vl": lambda _: _packed(grids=GRIDS[:1] * ROWS),
        "idefics": lambda c: (
            text(c)
            | {
                "pixel_values": pixels(c, ROWS, 1),
                "image_attention_mask": torch.ones(ROWS, LENGTH, 1).long(),
            }
        ),
        "inkling2 inkling2_loop inkling2_vision": lambda _: _packed((2 * PATCH, 2 * PATCH, 3)),
        "inkling_mm_model": lambda _: {"pixel_values": randn(ROWS, 2, 4, 4, 3)},
        "instructblipvideo": lambda c: _with_qformer_text(c, 70, 2),
        "jev": lambda _: {  # it takes one row
            "input_ids": token_ids([LENGTH]),
            "marks": torch.tensor([[3, 7]]),
            "num_options": torch.tensor([[2, 2]]),
            "question_type_ids": torch.tensor([[0, 0]]),
            "labels": None,
        },
        "kosmos-2": _kosmos,
        "kyutai_speech_to_text": lambda c: {
            "input_ids": torch.randint(8, 64, (ROWS, LENGTH, c.num_codebooks + 1)),
            "labels": token_ids(padding=-100),
        },
        "liquid_codec liquid_codec_encoder": lambda _: {"input_features": randn(ROWS, 1923, 48)},
        "liquid_codec_decoder": lambda _: {"latents": randn(ROWS, 16, 8)},
        "LongformerForQuestionAnswering LongformerForMultipleChoice": lambda _: {
            "global_attention_mask": mask([1] * ROWS + [LENGTH])[:-1]
        },
        "lxmert": lambda _: _regions(),
        "LxmertForQuestionAnswering": lambda _: _regions() | {"labels": torch.arange(ROWS)},
        "mimi_decoder pocket_tts_audio_tokenizer_decoder": lambda _: {
            "latents": randn(ROWS, WIDTH, 2)
        },
        "minicpm_ocr_vision minicpmv4_7_vision": lambda _: _strip(),
        "mllama": _mllama,
        "molmo2": _molmo,
        "molmo3": lambda c: _molmo(c) | {"image_position_ids": torch.randint(4, (ROWS, 16, 3))},
        "muse_glimmer_assistant": lambda c: {
            "noise_embeds": randn(ROWS, 4, WIDTH),
            "context_hidden_states": randn(ROWS, 5, WIDTH * len(c.target_layer_ids)),
            "attention_mask": torch.ones(ROWS, 9).long(),
        },
        "muse_spark_audio": lambda _: {"input_values": randn(ROWS, 3840)},
        "musicgen musicgen_melody": _musicgen,
        "nemotron3_5_transcribe_word_timestamp": lambda _: {
            "inputs_embeds": randn(ROWS, LENGTH, WIDTH)
        },
        "neomme": lambda _: {"pixel_values": randn(4 * ROWS, 3 * PATCH**2)},
        "neucodec xcodec2": lambda _: {
            "input_values": randn(ROWS, 1, 3840),
            "input_features": randn(ROWS, 12, WIDTH),
        },
        "omdet-turbo": lambda c: {
            "pixel_values": pixels(c, ROWS),
            "classes_input_ids": token_ids(LENGTHS * 2),
            "classes_attention_mask": mask(LENGTHS * 2),
            "classes_structure": torch.tensor([1, 3, 2, 2, 1, 3]),
            "tasks_input_ids": token_ids(),
            "tasks_attention_mask": mask(),
            "labels": None,
        },
        "oneformer": lambda c: {
            "pixel_values": pixels(c, ROWS),
            "task_inputs": torch.randint(64, (ROWS, c.task_seq_len)),
            "mask_labels": None,
            "class_labels": None,
        },
        "ovis2_5": _ovis2_5,
        "parakeet_rnnt parakeet_tdt nemotron_asr_streaming nemotron3_5_asr": _transducer,
        "pi0": lambda c: _robot(c) | {"state": randn(ROWS, c.max_state_dim)},
        "pi05": _robot,
        "pocket_tts gradium_phonon_tts": _speech,
        "pop2piano": lambda _: {"input_ids": token_ids()},
        "pp_formulanet": lambda c: {
            "pixel_values": pixels(c, ROWS),
            "labels": token_ids(padding=-100),
        },
        "pp_ocrv5_mobile_rec": lambda _: {"pixel_values": randn(ROWS, 3, 96, 64)},
        "pp_ocrv5_server_rec pp_ocrv6_small_rec pp_ocrv6_tiny_rec": lambda _: {
            "pixel_values": randn(ROWS, 3, 48, 64)
        },
        "qwen2_audio_encoder voxtral_encoder moss_transcribe_diarize_audio": lambda c: {
            "input_features": randn(ROWS, c.num_mel_bins, 64)
        },
        "sam sam_hq sam2 sam2_video edgetam_video sam3_tracker": _sam,
        "seggpt": lambda _: {
            name: randn(ROWS, 3, 16, 16)
            for name in ("pixel_values", "prompt_pixel_values", "prompt_masks", "labels")
        },
        "SplinterForPreTraining": lambda _: {
            name: torch.randint(2, (ROWS, 1))
            for name in ("question_positions", "start_positions", "end_positions")
        },
        "udop": lambda c: {"bbox": _boxes(ROWS, LENGTH), "pixel_values": pixels(c, ROWS)},
        "univnet": lambda _: {
            "input_features": randn(ROWS, 4, 20),
            "noise_sequence": randn(ROWS, 4, WIDTH),
        },
        "vibevoice_acoustic_tokenizer_decoder": lambda _: {"hidden_states": randn(ROWS, WIDTH, 1)},
        "vibevoice_acoustic_tokenizer_encoder": lambda _: {"hidden_states": randn(ROWS, 1, 3200)},
        "vibevoice_asr": lambda c: (
            text(c, c.audio_token_id, [[1]] * ROWS) | {"input_values": randn(ROWS, 1, 3200)}
        ),
        "video_llama_3": lambda _: _packed() | {"image_merge_sizes": torch.full((ROWS,), 2)},
        "video_llama_3_vision": lambda _: (
            _packed(name="grid_thw") | {"merge_sizes": torch.full((ROWS,), 2)}
        ),
        "VideoMAEForPreTraining": lambda c: {
            "pixel_values": pixels(c, ROWS, c.num_frames),
            "bool_masked_pos": torch.rand(ROWS, 32).argsort() < 16,
        },
        "ViltForQuestionAnswering": lambda c: {
            "pixel_values": pixels(c, ROWS),
            "labels": torch.rand(ROWS, 2),
        },
        "visual_bert": lambda _: {
            "visual_embeds": randn(ROWS, 2, WIDTH),
            "visual_attention_mask": torch.ones(ROWS, 2).long(),
            "labels": torch.cat([token_ids(padding=-100), torch.full((ROWS, 2), -100)], 1),
        },
        "voxtral_realtime": lambda _: {"input_features": randn(ROWS, 128, 8 * LENGTH)},
    }
)
