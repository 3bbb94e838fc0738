"""What the general rules do not get right. A key lists model types, or names of classes."""

import torch
import transformers
from torch import randn

from sweep.configs import HEAD_DIM, LAYERS, PATCH, VOCAB_SIZE, WIDTH
from sweep.inputs import GRIDS, LENGTH, LENGTHS, ROWS, mask, pixels, text, token_ids

_config = transformers.AutoConfig.for_model


def _by_name(table):
    return {name: value for names, value in table.items() for name in names.split()}


def _rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, **parameters}}


_FOUR_STAGES = {"num_hidden_layers": 4, "out_indices": [1, 2, 3, 4]}
_HYBRID = ["linear_attention", "full_attention", "linear_attention"]
_SUPERPOINT = {"keypoint_decoder_dim": 65, "max_keypoints": 4, "border_removal_distance": 0}
_DECODER = {"is_decoder": True, "add_cross_attention": True}
_SPECIAL_IDS = {"pad_token_id": 0, "decoder_start_token_id": 1}
_SAM2_BACKBONE = {"window_size_per_stage": [2] * 4, "embed_dim_per_stage": [32, 48, 64, 80]}
_SAM2_VISION = {
    "backbone_config": _SAM2_BACKBONE,
    "backbone_channel_list": [80, 64, 48, 32],
    "backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]],
}
_TOKENIZER = {"num_filters": 2}
_IMAGE_TOKENS = {f"IMGIMG{chr(65 + i // 10)}{chr(65 + i % 10)}Z": 64 + i for i in range(16)}
_VQ = {"codebook_size": 16, "num_embeddings": 16, "channel_multiplier": [1, 1]}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": HEAD_DIM,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
_COMPASS = {
    "rope_parameters": {"full_attention": _rope(mrope_section=[2, 2, 4])["rope_parameters"]}
}
_HUNYUAN = _rope(mrope_section=[2, 2, 2, 2])
_DOTS3 = {"per_layer_config": None}
_PP_LCNET_V4 = {"stem_channels": [3, 48, 96]}
_PP_PYRAMID = {
    "block_configs": [[[3, WIDTH, WIDTH, stride, False]] for stride in (1, 2, 2, 2)],
    "out_indices": [1, 2, 3, 4],
}
_KIMI = {"pos_emb_height": 8, "pos_emb_width": 8}
_UVDOC = {"resnet_head": [[3, 32], [32, 32]]}
_TEXT_DETECTOR = {
    "kernel_list": [3, 2, 2],
    "scale_factor_list": [1, 2, 4, 8],
    "intraclass_block_config": dict.fromkeys(
        ["reduce_channel", "return_channel"]
        + [
            f"{kind}_{size}ratio"
            for kind in (
                "vertical_long_to_small_conv",
                "horizontal_small_to_long_conv",
                "symmetric_conv_long",
            )
            for size in ("long", "mid", "short")
        ],
        (1, 1, 0),
    ),
}
_OMNI = {"vision_start_token_id": 70}
_MOLMO = {"adapter_config": {"vision_feature_layer": [2, 1]}, "image_token_id": 70}

# The main class, where the usual choice does not take the type's config or has no loss.
MAIN_CLASSES = {
    "autoformer": ["AutoformerForPrediction"],
    "informer": ["InformerForPrediction"],
    "time_series_transformer": ["TimeSeriesTransformerForPrediction"],
    "sam3_video": ["Sam3VideoModel"],
    "musicgen": ["MusicgenForConditionalGeneration"],
    "musicgen_melody": ["MusicgenMelodyForConditionalGeneration"],
}

# These have no backward pass in evaluation mode.
ALWAYS_TRAINING = {"reformer"}

# Changes to the shrunken config.
CONFIGS = _by_name(
    {
        "align": {"projection_dim": 2 * WIDTH},
        "apertus1p5": {
            "text_config": {"vocab_size": 3 * VOCAB_SIZE},
            "vision_config": {"channel_multiplier": [1, 1, 1]},
            "audio_config": _TOKENIZER,
            "image_token_offset": VOCAB_SIZE,
            "audio_token_offset": 2 * VOCAB_SIZE,
        },
        "aria": {"projector_patch_to_query_dict": {16: 4}},
        "audio-spectrogram-transformer": {"max_length": 24, "num_mel_bins": 24},
        "autoformer informer time_series_transformer": {
            "context_length": 8,
            "label_length": 4,
            "moving_average": 3,
            "num_time_features": 1,
        },
        "bamba": {"attn_layer_indices": [1]},
        "granitemoehybrid": {"layer_types": _HYBRID},
        "beit data2vec-vision": _FOUR_STAGES,
        "bit": {"num_groups": 2},
        "blip": {"text_config": {"bos_token_id": 1}, "decoder_start_token_id": 1},
        "blip-2 instructblip": {"image_token_index": 70},
        "instructblipvideo": {"video_token_index": 70},
        "clvp": {part: {"num_attention_heads": 1} for part in ("text_config", "speech_config")},
        "grounding-dino mm-grounding-dino": {"text_config": {"vocab_size": 1024}},
        "kimi_k25": {"vision_config": _KIMI},
        "kimi_k25_vision": _KIMI,
        "lightglue superglue": {"keypoint_detector_config": _SUPERPOINT},
        "superpoint": _SUPERPOINT,
        "muse_glimmer": {"out_hidden_size": 4 * WIDTH},
        "neucodec xcodec2": {"quantization_dim": 2 * WIDTH},
        "omdet-turbo": {
            "backbone_config": _config("resnet", out_indices=[2, 3, 4]),
            "apply_layernorm_after_vision_backbone": False,
            "class_embed_dim": 2 * WIDTH,
            "text_config": {"hidden_size": 2 * WIDTH},
            "text_projection_in_dim": 2 * WIDTH,
            "vision_features_channels": [256] * 3,
            "decoder_hidden_dim": 256,
            "d_model": 256,
            "text_projection_out_dim": 2 * WIDTH,
        },
        "paddleocr_vl": {"text_config": _rope(mrope_section=[2, 2, 4])},
        "pp_doclayout_v2": {"class_thresholds": [0.0] * 4, "class_order": [0, 1, 2, 3]},
        "pp_ocrv5_server_det": _TEXT_DETECTOR,
        "pp_ocrv6_medium_det": _TEXT_DETECTOR | {"backbone_config": _PP_PYRAMID},
        "pp_ocrv6_small_det": {
            "backbone_config": _PP_PYRAMID,
            "layer_list_out_channels": [WIDTH] * 4,
        },
        "step3p7": {"text_config": {"sliding_window": 4}},
        "univnet": {
            "model_in_channels": WIDTH,
            "num_mel_bins": 20,
            "kernel_predictor_hidden_channels": WIDTH,
        },
        "uvdoc": {"backbone_config": _UVDOC | {"out_indices": [1, 2, 3, 4, 5, 6]}},
        "uvdoc_backbone": _UVDOC,
        "xcodec": {"codebook_dim": 544, "codebook_size": 1024},
        "blt": {"num_hidden_layers": LAYERS},
        "bridgetower": {
            "hidden_size": 64,
            "text_config": {"hidden_size": 64},
            "vision_config": {"hidden_size": 64},
        },
        "bros": {"hidden_size": 64},
        "chameleon": {"vocabulary_map": {"<image>": 100} | _IMAGE_TOKENS, "vq_config": _VQ},
        "clap": {
            "audio_config": {"spec_size": 64, "num_mel_bins": 32, "patch_embeds_hidden_size": 4}
        },
        "cohere_asr_v2": {
            "alignment_head_config": {"word_timestamp_layer": 1, "word_boundary_layer": 2}
        },
        "cohere_compass": {"text_config": _COMPASS},
        "cohere_compass_text": _COMPASS,
        "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
        "deepseek_ocr2": {
            "text_config": {
                "mlp_layer_types": ["dense", "sparse", "sparse"],
                "n_group": 1,
                "topk_group": 1,
            }
        },
        "deepseek_vl_hybrid": {"high_res_vision_config": {"image_size": 64}},
        "depth_anything prompt_depth_anything chmv2 zoedepth tipsv2_dpt": {
            "backbone_config": _FOUR_STAGES
        },
        "depth_pro": {
            "patch_size": 4 * PATCH,
            "intermediate_hook_ids": [1, 0],
            "merge_padding_value": 1,
        },
        "diffusion_gemma": {
            "text_config": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": WIDTH},
            "vision_config": _config("gemma4_vision"),
            "canvas_length": 8,
        },
        "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1},
        "dots3_note": {"text_config": _DOTS3, "audio_config": {"adapter_input_size": WIDTH}},
        "dots3_note_text": _DOTS3,
        "dpt": {"num_hidden_layers": 4, "backbone_out_indices": [0, 1, 2, 3]},
        "efficientloftr": {"out_features": [WIDTH] * 4, **_rope(partial_rotary_factor=1.0)},
        "efficientnet": {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280},
        "embedding_gemma2 gemma4": {"vision_config": _config("gemma4_vision")},
        "gemma4_unified": {"vision_config": _config("gemma4_unified_vision")},
        "emu3": {
            "vocabulary_map": {"<image>": 100, "<|extra_200|>": 101}
            | {f"<|visual token {i:06}|>": 64 + i for i in range(16)},
            "vq_config": _VQ,
        },
        "encoder-decoder speech-encoder-decoder vision-encoder-decoder": _SPECIAL_IDS
        | {"decoder": _DECODER},
        "eomt eomt_dinov3": {"num_blocks": 2},
        "ernie4_5_vl_moe": {"text_config": _rope(mrope_section=[3, 3, 2])},
        "falcon_h1": {"mamba_d_ssm": 2 * WIDTH, "mamba_d_head": WIDTH},
        "fastspeech2_conformer_with_hifigan": {"vocoder_config": {"model_in_dim": 80}},
        "fun_asr_nano": {"adaptor_config": {"intermediate_size": WIDTH // 4}},
        "gemma3n_text": {"num_kv_shared_layers": 1},
        "gemma4_audio": {"subsampling_conv_channels": [128, 32]},
        "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]]},
        "granite4_vision": {
            "deepstack_layer_map": [[-1, 0], [-2, 1]],
            "downsample_rate": "1/2",
            "vision_config": {"hidden_size": 64},
            "image_grid_pinpoints": [[16, 16]],
            "spatial_target_layers": [0, 1, 2, 2],
        },
        "granite_speech granite_speech_plus": {"encoder_config": {"context_size": 16}},
        "hiera": {"decoder_hidden_size": WIDTH, "decoder_depth": 1, "decoder_num_heads": 2},
        "hrm_text": {"num_layers_per_stack": None, "H_cycles": 1, "L_cycles": 2},
        "hunyuan_vl": {"text_config": _HUNYUAN},
        "hunyuan_vl_text": _HUNYUAN,
        "idefics3 smolvlm": {"pad_token_id": 0},
        "inkling_mm_model": {"vision_config": {"patch_size": 4, "n_layers": 2}},
        "jamba": {
            "attn_layer_period": 2,
            "attn_layer_offset": 1,
            "expert_layer_period": 2,
            "expert_layer_offset": 1,
        },
        "kolibri1_1": {
            "index_layers": [1],
            "kv_source_layers": [0, 1, 1],
            "mlp_only_layers": [0],
            "layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"],
        },
        "layoutlmv3": {"coordinate_size": 4, "shape_size": 8, "input_size": 64, "patch_size": 16},
        "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"]},
        "lilt": {"hidden_size": 48},
        "llama4": {"vision_config": {"intermediate_size": 4 * WIDTH}},
        "llava_next llava_next_video llava_onevision": {"image_grid_pinpoints": [[16, 16]]},
        "longcat_flash": {"head_dim": HEAD_DIM // 2},
        "lw_detr": {"backbone_config": {"num_windows": 4}, "projector_scale_factors": [1.0]},
        "lw_detr_vit": {"num_windows": 4},
        "mamba2": {"head_dim": WIDTH},
        "mask2former": {"feature_size": WIDTH, "mask_feature_size": WIDTH},
        "mllama": {"vision_config": {"vision_output_dim": 3 * WIDTH}},
        "mobilevitv2": {"image_size": 128, "width_multiplier": 0.25},
        "molmo2": _MOLMO,
        "molmo3": _MOLMO
        | {"point_query_dims": [512, 512, 32], "patch_position_embedding_size": 512},
        "moonshine_streaming": {"num_key_value_heads": 2},
        "muse_spark": {"audio_config": {"num_hidden_layers": 4}, "out_hidden_size": 4 * WIDTH},
        "muse_spark_audio": {"num_hidden_layers": 4},
        "musicgen musicgen_melody": {
            "decoder": {"decoder_start_token_id": 1},
            "audio_encoder": _TOKENIZER,
        },
        "csm kyutai_speech_to_text": {"codec_config": _TOKENIZER},
        "flava": {"image_codebook_config": {"hidden_size": 4, "num_blocks_per_group": 1}},
        "mimi mimi_encoder mimi_decoder encodec": _TOKENIZER,
        "qwen3_asr_encoder": {"max_source_positions": 50},
        "slanet slanext": {"max_text_length": 4},
        "voxtral": {"audio_token_id": 70},
        "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
        "ovis2": {"vision_config": {"hidden_stride": 2}},
        "perceiver": {"max_position_embeddings": LENGTH},
        "pp_lcnet_v4": _PP_LCNET_V4,
        "pp_ocrv6_small_rec pp_ocrv6_tiny_rec": {"backbone_config": _PP_LCNET_V4},
        "qwen2_5_omni_thinker qwen3_omni_moe_thinker": _OMNI,
        "qwen3_asr": {"audio_config": {"max_source_positions": 50}},
        "qwen4_exp": {"text_config": _INDEXER},
        "qwen4_exp_text": _INDEXER,
        "reformer": {
            "axial_pos_embds_dim": [16, 16],
            "axial_pos_shape": [2, 7],
            "local_attn_chunk_length": 7,
            "lsh_attn_chunk_length": 7,
            "hash_seed": 0,
            "hidden_dropout_prob": 0.0,
            "local_attention_probs_dropout_prob": 0.0,
        },
        "edgetam_video sam2 sam2_video": {
            "vision_config": _SAM2_VISION,
            "prompt_encoder_config": {"image_size": 64, "patch_size": 16},
        },
        "sam2_vision_model": _SAM2_VISION,
        "sam2_hiera_det_model": _SAM2_BACKBONE,
        "sam3_tracker": {"vision_config": {"backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]}},
        "sapiens2": {"head_config": {"upsample_out_channels": [8], "conv_out_channels": [8]}},
        "seggpt": {"merge_index": 0, "image_size": (32, 16), "pretrain_image_size": 16},
        "t5gemma2_encoder": {"text_config": {"dropout_rate": 0.0}},
        "timesfm timesfm2_5": {"context_length": 64, "horizon_length": 8},
        "upernet": {"backbone_config": {"out_indices": [1, 2, 3, 4]}},
        "vibevoice": {"audio_config": _TOKENIZER, "semantic_model_config": _TOKENIZER},
        "vibevoice_acoustic_tokenizer vibevoice_acoustic_tokenizer_encoder": _TOKENIZER,
        "vibevoice_acoustic_tokenizer_decoder": _TOKENIZER,
        "vibevoice_asr": {
            "acoustic_tokenizer_encoder_config": _TOKENIZER,
            "semantic_tokenizer_encoder_config": _TOKENIZER,
        },
        "vipllava": {"vision_feature_layers": [-2, -1]},
        "vitmatte": {
            "backbone_config": {"image_size": 64, "patch_size": 16},
            "fusion_hidden_sizes": [WIDTH] * 4,
            "convstream_hidden_sizes": [WIDTH] * 3,
        },
        "vitpose": {"backbone_config": {"image_size": [64, 64], "patch_size": [16, 16]}},
        "vitpose_backbone": {"image_size": [64, 64], "patch_size": [16, 16]},
        "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": LAYERS},
        "xmod": {"default_language": "en_XX"},
        "zamba": {
            "layers_block_type": ["hybrid", "linear_attention", "hybrid"],
            "attention_hidden_size": 2 * WIDTH,
            "attention_head_dim": WIDTH,
        },
    }
)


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


# The inputs that cannot be guessed, as functions of the config. Text, placeholders and labels are
# added, unless they are given or None.
INPUTS = _by_name(
    {
        "audio-spectrogram-transformer": lambda _: {"input_values": randn(ROWS, 24, 24)},
        "BlipForQuestionAnswering": lambda c: {
            "pixel_values": pixels(c, ROWS),
            "labels": token_ids(LENGTHS[::-1]),
        },
        "blip_2_qformer": lambda _: {
            "query_embeds": randn(ROWS, 4, WIDTH),
            "encoder_hidden_states": randn(ROWS, 5, WIDTH),
        },
        "bros": lambda _: {"bbox": _boxes(ROWS, LENGTH)},
        "clap": lambda _: {"input_features": randn(ROWS, 1, 64, 32)},
        "colqwen2": lambda c: (
            text(c.vlm_config, c.vlm_config.image_token_id, [[4]] * ROWS)
            | {
                "pixel_values": randn(ROWS, 16, 6 * PATCH**2),
                "image_grid_thw": torch.tensor([GRIDS[0]] * ROWS),
            }
        ),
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
        "FlavaForPreTraining": lambda c: {
            "pixel_values": pixels(c, ROWS),
            "input_ids_masked": token_ids(),
            "bool_masked_pos": torch.rand(ROWS, 16) < 0.5,
            "mim_labels": torch.randint(64, (ROWS, 16)),
            "mlm_labels": token_ids(padding=-100),
            "itm_labels": torch.tensor([1, 0, 1, 1, 0, 1]),
        },
        "fastspeech2_conformer fastspeech2_conformer_with_hifigan": _spoken,
        "fsmt": lambda _: {"labels": token_ids(padding=-100)},
        "fun_asr_nano fun_asr_nano_encoder": _features(560),
        "fuyu": lambda _: {"pixel_values": randn(ROWS, 4, 3 * PATCH**2)},
        "gemma3n_audio": lambda _: {
            "audio_mel": randn(ROWS, 48, 128),
            "audio_mel_mask": ~mask([48, 40, 32, 48, 24, 40]).bool(),
        },
        "gemma4_audio": _features(128, "attention_mask"),
        "granite_docling": lambda c: {
            "pixel_values": pixels(c, ROWS, 1),
            "pixel_attention_mask": torch.ones(ROWS, 1).bool(),
        },
        "granite_speech5_ctc granite_speech5_encoder": _features(320, "attention_mask"),
        "grounding-dino mm-grounding-dino": _grounding,
        "idefics": lambda c: (
            text(c)
            | {
                "pixel_values": pixels(c, ROWS, 1),
                "image_attention_mask": torch.ones(ROWS, LENGTH, 1).long(),
            }
        ),
        "inkling_mm_model": lambda _: {"pixel_values": randn(ROWS, 2, 4, 4, 3)},
        "blip-2 instructblip": lambda c: _with_qformer_text(c, 70),
        "instructblipvideo": lambda c: _with_qformer_text(c, 70, 2),
        "jev": lambda _: {  # it takes one row
            "input_ids": token_ids([LENGTH]),
            "marks": torch.tensor([[3, 7]]),
            "num_options": torch.tensor([[2, 2]]),
            "question_type_ids": torch.tensor([[0, 0]]),
            "labels": None,
        },
        "chameleon": lambda _: {"pixel_values": randn(ROWS, 3, 4, 4)},
        "emu3": lambda _: {
            "pixel_values": randn(ROWS, 3, 4, 4),
            "image_sizes": torch.full((ROWS, 2), 4),
        },
        "csm": lambda _: {"labels": None},
        "glm_image": lambda _: {},
        "hunyuan_vl hy_v4_vl": lambda _: _packed(grids=GRIDS[:1] * ROWS),
        "inkling2 inkling2_loop inkling2_vision": lambda _: _packed((2 * PATCH, 2 * PATCH, 3)),
        "granite_speech granite_speech_plus": lambda _: {"input_features": randn(ROWS, 30, WIDTH)},
        "univnet": lambda _: {
            "input_features": randn(ROWS, 4, 20),
            "noise_sequence": randn(ROWS, 4, WIDTH),
        },
        "LxmertForQuestionAnswering": lambda _: _regions() | {"labels": torch.arange(ROWS)},
        "mimi_decoder pocket_tts_audio_tokenizer_decoder": lambda _: {
            "latents": randn(ROWS, WIDTH, 2)
        },
        "muse_spark_audio": lambda _: {"input_values": randn(ROWS, 3840)},
        "qwen2_audio_encoder voxtral_encoder moss_transcribe_diarize_audio": lambda c: {
            "input_features": randn(ROWS, c.num_mel_bins, 64)
        },
        "vibevoice_acoustic_tokenizer_decoder": lambda _: {"hidden_states": randn(ROWS, WIDTH, 1)},
        "vibevoice_acoustic_tokenizer_encoder": lambda _: {"hidden_states": randn(ROWS, 1, 3200)},
        "vibevoice_asr": lambda c: (
            text(c, c.audio_token_id, [[1]] * ROWS) | {"input_values": randn(ROWS, 1, 3200)}
        ),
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
        "minicpm_ocr_vision minicpmv4_7_vision": lambda _: _strip(),
        "mllama": _mllama,
        "molmo2": _molmo,
        "molmo3": lambda c: _molmo(c) | {"image_position_ids": torch.randint(4, (ROWS, 16, 3))},
        "muse_glimmer_assistant": lambda c: {
            "noise_embeds": randn(ROWS, 4, WIDTH),
            "context_hidden_states": randn(ROWS, 5, WIDTH * len(c.target_layer_ids)),
            "attention_mask": torch.ones(ROWS, 9).long(),
        },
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
