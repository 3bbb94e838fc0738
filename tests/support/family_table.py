"""A tiny config for every family and task, with awkward sizes and the family's options on."""

from support import models

_LLAMA = {
    "model_type": "llama",
    "hidden_size": 21,
    "intermediate_size": 29,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "head_dim": 6,
}
_GROUPED = {**_LLAMA, "hidden_size": 24, "num_attention_heads": 6, "num_key_value_heads": 2}
_GPT2 = {"model_type": "gpt2", "n_embd": 21, "n_head": 3, "n_layer": 3, "n_positions": 40}
_BART = {
    "model_type": "bart",
    "d_model": 20,
    "max_position_embeddings": 40,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 23,
    "decoder_ffn_dim": 29,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 100,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 50.0,
    "factor": 4.0,
    "original_max_position_embeddings": 30,
    "beta_fast": 3,
}
_LONGROPE = {
    "hidden_size": 48,
    "head_dim": 8,
    "pad_token_id": 0,
    "max_position_embeddings": 64,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.75,
        "short_factor": [1.0, 1.2, 1.5],
        "long_factor": [2.0, 5.0, 9.0],
    },
}
_GEMMA3 = {
    "sliding_window": 4,
    "query_pre_attn_scalar": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
    },
}
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 8,
    "patch_size": 4,
}
_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 11}
_PLAIN = {
    "hidden_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "max_position_embeddings": 40,
}
_NEOX = {
    **_PLAIN,
    "model_type": "gpt_neox",
    "intermediate_size": 29,
    "rotary_pct": 0.5,
    "hidden_dropout": 0.1,
}
_OPT = {**_PLAIN, "model_type": "opt", "ffn_dim": 29}
_MARIAN = {
    "pad_token_id": 66,
    "decoder_start_token_id": 66,
    "forced_eos_token_id": 2,
    "activation_function": "swish",
}
_BERT = {
    **_PLAIN,
    "model_type": "bert",
    "hidden_size": 21,
    "intermediate_size": 29,
    "type_vocab_size": 3,
}
_DISTILBERT = {
    "model_type": "distilbert",
    "dim": 21,
    "n_heads": 3,
    "n_layers": 3,
    "hidden_dim": 29,
    "max_position_embeddings": 40,
}
_XLM = {
    "model_type": "xlm",
    "emb_dim": 21,
    "n_heads": 3,
    "n_layers": 3,
    "n_langs": 4,
    "max_position_embeddings": 40,
}

_GEMMA3_WITH_VISION = {
    "model_type": "gemma3",
    "text_config": {
        **_GROUPED,
        **_GEMMA3,
        "model_type": "gemma3_text",
        "vocab_size": models.VOCAB_SIZE,
    },
    "vision_config": _VISION,
    "mm_tokens_per_image": 4,
}


def _decoder(model_type, **changes):
    return "causal-lm", {**_GROUPED, "model_type": model_type, **changes}


def _bart(model_type, **changes):
    return "seq2seq", {**_BART, "model_type": model_type, **changes}


def _classifier(config, **changes):
    return "sequence-classification", {**config, "num_labels": 5, **changes}


# The task, and the config.
FAMILIES = {
    "gpt2": ("causal-lm", _GPT2),
    "gpt2 with options": (
        "causal-lm",
        {
            **_GPT2,
            "n_inner": 17,
            "activation_function": "gelu",
            "scale_attn_weights": False,
            "scale_attn_by_inverse_layer_idx": True,
            "tie_word_embeddings": False,
        },
    ),
    "bart": ("seq2seq", _BART),
    "bart with options": (
        "seq2seq",
        {
            **_BART,
            "scale_embedding": True,
            "activation_function": "relu",
            "attention_dropout": 0.1,
            "activation_dropout": 0.2,
        },
    ),
    "llama": ("causal-lm", _LLAMA),
    "llama with biases": (
        "causal-lm",
        {
            **_GROUPED,
            "attention_bias": True,
            "mlp_bias": True,
            "pad_token_id": 3,
            "attention_dropout": 0.1,
            "rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0},
        },
    ),
    "llama 3": (
        "causal-lm",
        {**_GROUPED, "tie_word_embeddings": True, "rope_parameters": _LLAMA3_ROPE},
    ),
    "mistral": ("causal-lm", {**_GROUPED, "model_type": "mistral", "sliding_window": 4}),
    "qwen2": ("causal-lm", {**_GROUPED, "model_type": "qwen2", "num_key_value_heads": 1}),
    "t5": ("seq2seq", models.config()),
    "t5 encoder": ("encoder", models.config(num_layers=3)),
    "t5 tagger": (
        "token-classification",
        models.config("flan", num_layers=3, num_labels=5, classifier_dropout=0.2),
    ),
    "qwen2 with windows": _decoder(
        "qwen2",
        use_sliding_window=True,
        sliding_window=3,
        max_window_layers=1,
        rope_parameters=_YARN,
    ),
    "qwen3": _decoder("qwen3", attention_bias=True, tie_word_embeddings=True),
    "gemma": _decoder("gemma", hidden_act="gelu"),
    "gemma2": _decoder(
        "gemma2",
        sliding_window=4,
        query_pre_attn_scalar=3,
        attn_logit_softcapping=1.5,
        final_logit_softcapping=2.0,
    ),
    "gemma3_text": _decoder("gemma3_text", **_GEMMA3),
    "gemma3": ("causal-lm", _GEMMA3_WITH_VISION),
    "phi3": _decoder("phi3", pad_token_id=0, sliding_window=5, resid_pdrop=0.1),
    "phi3 long": _decoder("phi3", original_max_position_embeddings=11, **_LONGROPE),
    "phi3 short": _decoder("phi3", original_max_position_embeddings=38, **_LONGROPE),
    "olmo2": _decoder("olmo2", attention_bias=True),
    "smollm3": _decoder(
        "smollm3",
        pad_token_id=0,
        no_rope_layer_interval=2,
        use_sliding_window=True,
        sliding_window=4,
    ),
    "granite": _decoder(
        "granite",
        embedding_multiplier=3.0,
        attention_multiplier=0.3,
        residual_multiplier=0.4,
        logits_scaling=2.5,
        mlp_bias=True,
        attention_bias=True,
    ),
    "gpt_neox": ("causal-lm", _NEOX),
    "gpt_neox serial": (
        "causal-lm",
        {
            **_NEOX,
            "use_parallel_residual": False,
            "attention_bias": False,
            "tie_word_embeddings": True,
        },
    ),
    "opt": ("causal-lm", _OPT),
    "opt projected": (
        "causal-lm",
        {**_OPT, "word_embed_proj_dim": 13, "do_layer_norm_before": False, "enable_bias": False},
    ),
    "mixtral": _decoder("mixtral", num_local_experts=5, sliding_window=6),
    "qwen3_moe": _decoder("qwen3_moe", **_EXPERTS, mlp_only_layers=[1]),
    "qwen3_moe balanced": _decoder(
        "qwen3_moe",
        **_EXPERTS,
        norm_topk_prob=True,
        output_router_logits=True,
        router_aux_loss_coef=0.7,
    ),
    "umt5": ("seq2seq", models.config("mt5", model_type="umt5")),
    "mbart": _bart("mbart", scale_embedding=True, decoder_start_token_id=2),
    "marian": _bart("marian", **_MARIAN),
    "marian with two vocabularies": _bart(
        "marian", **_MARIAN, share_encoder_decoder_embeddings=False, decoder_vocab_size=71
    ),
    "m2m_100": _bart("m2m_100", encoder_layerdrop=0.0, decoder_layerdrop=0.0),
    "pegasus": _bart("pegasus", scale_embedding=True, forced_eos_token_id=2),
    "bert": ("masked-lm", _BERT),
    "bert untied": ("masked-lm", {**_BERT, "tie_word_embeddings": False, "hidden_act": "relu"}),
    "bert encoder": ("encoder", _BERT),
    "bert tagger": ("token-classification", {**_BERT, "num_labels": 5}),
    "bert classifier": _classifier(_BERT, classifier_dropout=0.3),
    "roberta": ("masked-lm", {**_BERT, "model_type": "roberta"}),
    "xlm-roberta classifier": _classifier(_BERT, model_type="xlm-roberta"),
    "distilbert": ("masked-lm", _DISTILBERT),
    "distilbert tagger": ("token-classification", {**_DISTILBERT, "num_labels": 5}),
    "distilbert multi-label": _classifier(_DISTILBERT, problem_type="multi_label_classification"),
    "xlm": ("masked-lm", _XLM),
    "xlm tagger": (
        "token-classification",
        {**_XLM, "num_labels": 5, "gelu_activation": False, "n_langs": 1},
    ),
    "xlm classifier": _classifier(_XLM),
    "bart classifier": _classifier(_BART, classifier_dropout=0.2),
    "mbart classifier": _classifier(_BART, model_type="mbart", pad_token_id=0),
    "t5 classifier": _classifier(models.config()),
    "gpt2 classifier": _classifier(_GPT2, pad_token_id=0),
    "gpt2 tagger": ("token-classification", {**_GPT2, "num_labels": 5}),
    "llama reward model": _classifier(_GROUPED, pad_token_id=0, num_labels=1),
    "gemma3 classifier": _classifier(_GEMMA3_WITH_VISION),
    "qwen3 tagger": ("token-classification", {**_GROUPED, "model_type": "qwen3", "num_labels": 5}),
}
