"""The shapes of published models that are too large to load."""

_T5 = {
    "feed_forward_proj": "gated-gelu",
    "tie_word_embeddings": False,
    "d_kv": 64,
    "num_layers": 24,
}
MT5_XL = {
    **_T5,
    "model_type": "mt5",
    "d_model": 2048,
    "d_ff": 5120,
    "num_heads": 32,
    "vocab_size": 250112,
}
LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
LLAMA_8B = {
    **LLAMA_70B,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
