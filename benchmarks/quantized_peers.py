"""CTranslate2 and llama.cpp, on a Llama that each has quantized in its own way."""

import ctypes
import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import generate

THREADS = len(os.sched_getaffinity(0))
# The sides are compared by their logits after these.
CHECKED_IDS = [5, 77, 1234, 9]

_GGUF_MODULES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
_GGUF_TYPES = ("Q4_0", "Q8_0")


class Generator:
    """Greedily continues one prompt by an exact number of tokens."""

    def __init__(self, folder: Path, lengths: tuple[int, int]) -> None:
        self.folder, self.new = folder, lengths[1]
        self.ids = np.random.default_rng(0).integers(3, 30000, lengths[0]).tolist()


class CTranslate2(Generator):
    def __init__(self, folder: Path, lengths: tuple[int, int]) -> None:
        import ctranslate2

        super().__init__(folder / "ctranslate2", lengths)
        self.kind = ctranslate2.Generator

    def prepare(self) -> NDArray[np.float32]:
        self.model = self.kind(str(self.folder), compute_type="int8", intra_threads=THREADS)
        return np.array(self.model.forward_batch([CHECKED_IDS]))[0, -1]

    def step(self) -> None:
        lengths = {"min_length": self.new, "max_length": self.new}
        prompts = [list(map(str, self.ids))]
        (result,) = self.model.generate_batch(prompts, include_prompt_in_result=False, **lengths)
        assert len(result.sequences_ids[0]) == self.new


def convert_for_ctranslate2(folder: Path) -> None:
    generate.convert(folder, quantization="int8")


class LlamaCpp(Generator):
    def __init__(self, folder: Path, lengths: tuple[int, int], kind: str) -> None:
        import llama_cpp

        super().__init__(folder / f"{kind}.gguf", lengths)
        self.library = llama_cpp

    def _logits_after(self, ids: list[int]) -> NDArray[np.float32]:
        self.model.eval(ids)
        logits = self.library.llama_get_logits_ith(self.model.ctx, -1)
        return np.ctypeslib.as_array(logits, (self.model.n_vocab(),))

    def prepare(self) -> NDArray[np.float32]:
        threads = {"n_threads": THREADS, "n_threads_batch": THREADS}
        self.model = self.library.Llama(str(self.folder), flash_attn=True, verbose=False, **threads)
        return self._logits_after(CHECKED_IDS).copy()

    def step(self) -> None:
        self.model.reset()
        ids = self.ids
        for _ in range(self.new):
            ids = [int(self._logits_after(ids).argmax())]


def _write_gguf(path: Path, weights: Path, config: dict[str, Any]) -> None:
    import gguf
    from safetensors.torch import load_file

    writer, head_size = gguf.GGUFWriter(path, "llama"), config["head_dim"]
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(2048)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    for name, tensor in load_file(weights).items():
        if "q_proj" in name or "k_proj" in name:  # it rotates neighbours, and not a head's halves
            halves = tensor.reshape(-1, 2, head_size // 2, tensor.shape[1])
            tensor = halves.transpose(1, 2).reshape(tensor.shape)
        for ours, theirs in _GGUF_MODULES.items():
            name = name.replace(ours, theirs)
        writer.add_tensor(name, (tensor.half() if tensor.ndim == 2 else tensor.float()).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert_for_llama_cpp(folder: Path, config: dict[str, Any]) -> None:
    import llama_cpp
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    _write_gguf(floats := folder / "F16.gguf", folder / "model.safetensors", config)
    for kind in _GGUF_TYPES:
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        target = bytes(folder / f"{kind}.gguf")
        if llama_cpp.llama_model_quantize(bytes(floats), target, ctypes.byref(options)):
            raise SystemExit(f"llama.cpp could not quantize to {kind}")
    floats.unlink()


MAKERS = {
    "CTranslate2 int8": CTranslate2,
    **{f"llama.cpp {kind}": partial(LlamaCpp, kind=kind) for kind in _GGUF_TYPES},
}
