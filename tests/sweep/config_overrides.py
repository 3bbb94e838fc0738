"""The choices of class and config that the general rules do not get right."""

import transformers

from sweep.configs import HEAD_DIM, LAYERS, PATCH, VOCAB_SIZE, WIDTH
from sweep.inputs import LENGTH

_config = transformers.AutoConfig.for_model


def by_name(table):
    """Gives each of the names in a key an entry of its own."""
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
CONFIGS = by_name(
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
        "beit data2vec-vision": _FOUR_STAGES,
        "bit": {"num_groups": 2},
        "blip": {"text_config": {"bos_token_id": 1}, "decoder_start_token_id": 1},
        "blip-2 instructblip": {"image_token_index": 70},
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
        "clvp": {part: {"num_attention_heads": 1} for part in ("text_config", "speech_config")},
        "cohere_asr_v2": {
            "alignment_head_config": {"word_timestamp_layer": 1, "word_boundary_layer": 2}
        },
        "cohere_compass": {"text_config": _COMPASS},
        "cohere_compass_text": _COMPASS,
        "csm kyutai_speech_to_text": {"codec_config": _TOKENIZER},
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
        "edgetam_video sam2 sam2_video": {
            "vision_config": _SAM2_VISION,
            "prompt_encoder_config": {"image_size": 64, "patch_size": 16},
        },
        "efficientloftr": {"out_features": [WIDTH] * 4, **_rope(partial_rotary_factor=1.0)},
        "efficientnet": {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280},
        "embedding_gemma2 gemma4": {"vision_config": _config("gemma4_vision")},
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
        "flava": {"image_codebook_config": {"hidden_size": 4, "num_blocks_per_group": 1}},
        "fun_asr_nano": {"adaptor_config": {"intermediate_size": WIDTH // 4}},
        "gemma3n_text": {"num_kv_shared_layers": 1},
        "gemma4_audio": {"subsampling_conv_channels": [128, 32]},
        "gemma4_unified": {"vision_config": _config("gemma4_unified_vision")},
        "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]]},
        "granite4_vision": {
            "deepstack_layer_map": [[-1, 0], [-2, 1]],
            "downsample_rate": "1/2",
            "vision_config": {"hidden_size": 64},
            "image_grid_pinpoints": [[16, 16]],
            "spatial_target_layers": [0, 1, 2, 2],
        },
        "granite_speech granite_speech_plus": {"encoder_config": {"context_size": 16}},
        "granitemoehybrid": {"layer_types": _HYBRID},
        "grounding-dino mm-grounding-dino": {"text_config": {"vocab_size": 1024}},
        "hiera": {"decoder_hidden_size": WIDTH, "decoder_depth": 1, "decoder_num_heads": 2},
        "hrm_text": {"num_layers_per_stack": None, "H_cycles": 1, "L_cycles": 2},
        "hunyuan_vl": {"text_config": _HUNYUAN},
        "hunyuan_vl_text": _HUNYUAN,
        "idefics3 smolvlm": {"pad_token_id": 0},
        "inkling_mm_model": {"vision_config": {"patch_size": 4, "n_layers": 2}},
        "instructblipvideo": {"video_token_index": 70},
        "jamba": {
            "attn_layer_period": 2,
            "attn_layer_offset": 1,
            "expert_layer_period": 2,
            "expert_layer_offset": 1,
        },
        "kimi_k25": {"vision_config": _KIMI},
        "kimi_k25_vision": _KIMI,
        "kolibri1_1": {
            "index_layers": [1],
            "kv_source_layers": [0, 1, 1],
            "mlp_only_layers": [0],
            "layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"],
        },
        "layoutlmv3": {"coordinate_size": 4, "shape_size": 8, "input_size": 64, "patch_size": 16},
        "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"]},
        "lightglue superglue": {"keypoint_detector_config": _SUPERPOINT},
        "lilt": {"hidden_size": 48},
        "llama4": {"vision_config": {"intermediate_size": 4 * WIDTH}},
        "llava_next llava_next_video llava_onevision": {"image_grid_pinpoints": [[16, 16]]},
        "longcat_flash": {"head_dim": HEAD_DIM // 2},
        "lw_detr": {"backbone_config": {"num_windows": 4}, "projector_scale_factors": [1.0]},
        "lw_detr_vit": {"num_windows": 4},
        "mamba2": {"head_dim": WIDTH},
        "mask2former": {"feature_size": WIDTH, "mask_feature_size": WIDTH},
        "mimi mimi_encoder mimi_decoder encodec": _TOKENIZER,
        "mllama": {"vision_config": {"vision_output_dim": 3 * WIDTH}},
        "mobilevitv2": {"image_size": 128, "width_multiplier": 0.25},
        "molmo2": _MOLMO,
        "molmo3": _MOLMO
        | {"point_query_dims": [512, 512, 32], "patch_position_embedding_size": 512},
        "moonshine_streaming": {"num_key_value_heads": 2},
        "muse_glimmer": {"out_hidden_size": 4 * WIDTH},
        "muse_spark": {"audio_config": {"num_hidden_layers": 4}, "out_hidden_size": 4 * WIDTH},
        "muse_spark_audio": {"num_hidden_layers": 4},
        "musicgen musicgen_melody": {
            "decoder": {"decoder_start_token_id": 1},
            "audio_encoder": _TOKENIZER,
        },
        "neucodec xcodec2": {"quantization_dim": 2 * WIDTH},
        "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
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
        "ovis2": {"vision_config": {"hidden_stride": 2}},
        "paddleocr_vl": {"text_config": _rope(mrope_section=[2, 2, 4])},
        "perceiver": {"max_position_embeddings": LENGTH},
        "pp_doclayout_v2": {"class_thresholds": [0.0] * 4, "class_order": [0, 1, 2, 3]},
        "pp_lcnet_v4": _PP_LCNET_V4,
        "pp_ocrv5_server_det": _TEXT_DETECTOR,
        "pp_ocrv6_medium_det": _TEXT_DETECTOR | {"backbone_config": _PP_PYRAMID},
        "pp_ocrv6_small_det": {
            "backbone_config": _PP_PYRAMID,
            "layer_list_out_channels": [WIDTH] * 4,
        },
        "pp_ocrv6_small_rec pp_ocrv6_tiny_rec": {"backbone_config": _PP_LCNET_V4},
        "qwen2_5_omni_thinker qwen3_omni_moe_thinker": _OMNI,
        "qwen3_asr": {"audio_config": {"max_source_positions": 50}},
        "qwen3_asr_encoder": {"max_source_positions": 50},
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
        "rwkv": {"use_cache": False},
        "sam2_hiera_det_model": _SAM2_BACKBONE,
        "sam2_vision_model": _SAM2_VISION,
        "sam3_tracker": {"vision_config": {"backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]}},
        "sapiens2": {"head_config": {"upsample_out_channels": [8], "conv_out_channels": [8]}},
        "seggpt": {"merge_index": 0, "image_size": (32, 16), "pretrain_image_size": 16},
        "slanet slanext": {"max_text_length": 4},
        "step3p7": {"text_config": {"sliding_window": 4}},
        "superpoint": _SUPERPOINT,
        "t5gemma2_encoder": {"text_config": {"dropout_rate": 0.0}},
        "timesfm timesfm2_5": {"context_length": 64, "horizon_length": 8},
        "univnet": {
            "model_in_channels": WIDTH,
            "num_mel_bins": 20,
            "kernel_predictor_hidden_channels": WIDTH,
        },
        "upernet": {"backbone_config": {"out_indices": [1, 2, 3, 4]}},
        "uvdoc": {"backbone_config": _UVDOC | {"out_indices": [1, 2, 3, 4, 5, 6]}},
        "uvdoc_backbone": _UVDOC,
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
        "voxtral": {"audio_token_id": 70},
        "xcodec": {"codebook_dim": 544, "codebook_size": 1024},
        "xlstm": {
            "hidden_size": 128,
            "embedding_dim": 128,
            "num_blocks": LAYERS,
            "use_cache": False,
        },
        "xmod": {"default_language": "en_XX"},
        "zamba": {
            "layers_block_type": ["hybrid", "linear_attention", "hybrid"],
            "attention_hidden_size": 2 * WIDTH,
            "attention_head_dim": WIDTH,
        },
    }
)
