"""Tiny random transformers models of every family and task, with awkward sizes."""

import copy

import numpy as np
import torch
import transformers

import blockspread as bs
from support import models
from support.family_table import FAMILIES

# A model of each architecture that has a loss.
TRAINED = ["t5", "gpt2", "bart", "llama 3", "t5 tagger"]
# Beside those, a model for each other kind of layer and of head.
KINDS = [
    "qwen3",
    "gemma2",
    "gemma3",
    "phi3 long",
    "gpt_neox",
    "opt projected",
    "mixtral",
    "qwen3_moe balanced",
    "umt5",
    "marian",
    "m2m_100",
    "bert",
    "bert classifier",
    "distilbert multi-label",
    "xlm",
    "bart classifier",
]
AUTO_CLASSES = {
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "causal-lm": transformers.AutoModelForCausalLM,
    "masked-lm": transformers.AutoModelForMaskedLM,
    "encoder": transformers.AutoModelForTextEncoding,
    "token-classification": transformers.AutoModelForTokenClassification,
    "sequence-classification": transformers.AutoModelForSequenceClassification,
}
# transformers has no sdpa for these, or none that computes them.
EAGER_ONLY = ("gemma2", "xlm")


def task_of(name):
    return FAMILIES[name][0]


def type_of(name):
    return FAMILIES[name][1]["model_type"]


def with_task(*tasks):
    return [name for name in FAMILIES if task_of(name) in tasks]


def _implementations(name, attention="sdpa"):
    """transformers' grouped GEMM of experts takes no awkward sizes."""
    attention = "eager" if type_of(name) in EAGER_ONLY else attention
    return {"attn_implementation": attention, "experts_implementation": "eager"}


def module(name, attention="sdpa", **changes):
    """The transformers model. Every weight and bias is random, and large enough to matter."""
    settings = {
        **FAMILIES[name][1],
        "vocab_size": models.VOCAB_SIZE,
        "bos_token_id": 0,
        "eos_token_id": 2,
        **changes,
    }
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
    if config.model_type == "gemma" and config.hidden_act == "gelu":
        config.hidden_act = "gelu_pytorch_tanh"  # transformers 5.17 lacks this correction
    auto_class = AUTO_CLASSES[task_of(name)]
    return randomized(auto_class.from_config(config, **_implementations(name, attention)))


def randomized(reference):
    model_type = reference.config.model_type
    if model_type == "umt5" and hasattr(reference, "decoder"):
        for block in reference.decoder.block:  # in transformers 5.17, it sees later tokens
            block.layer[0].SelfAttention.is_causal = True
    for name, tensor in reference.state_dict().items():
        if model_type == "marian" and "embed_positions" in name:
            continue  # transformers does not save these sinusoids
        is_norm = "norm" in name.lower() or ".ln_" in name
        tensor.normal_(
            float(is_norm and name.endswith("weight") and "gemma" not in model_type), 0.25
        )
    return reference.eval()


def used_weights(reference):
    """Its state dict as arrays, without the tensors that the text model's results do not use."""
    unused = ("model.vision_tower.", "model.multi_modal_projector.", "pooler.")
    if not getattr(reference.config, "tie_word_embeddings", True):
        unused += ("cls.predictions.bias", "lm_head.bias")
    return {k: v.numpy() for k, v in reference.state_dict().items() if not k.startswith(unused)}


def ours(name, reference, devices, **options):
    """Our model with the weights of `reference`, placed on `devices`."""
    return bs.spread_on_devices(
        reference.state_dict(), devices, config=reference.config, task=task_of(name), **options
    )


def from_folder(name, folder, **options):
    """Loads a folder with transformers, and asserts that no weight is missing or unexpected."""
    result, report = AUTO_CLASSES[task_of(name)].from_pretrained(
        folder, output_loading_info=True, **_implementations(name) | options
    )
    assert not any(report.values()), report
    return result


def assert_same_outputs(name, model, reference, tolerance=1e-4):
    inputs = batch(name)
    key = "last_hidden_state" if task_of(name) == "encoder" else "logits"
    is_whole = task_of(name) in ("seq2seq", "sequence-classification")
    kept = ... if is_whole else inputs["attention_mask"].astype(bool)
    with torch.no_grad():
        expected = reference(**{k: torch.from_numpy(v) for k, v in inputs.items()})[key].float()
    assert models.relative_error(model(**inputs)[key].numpy()[kept], expected[kept]) < tolerance


def train(name, model, optimizer, seeds):
    """Trains for one step per seed. Returns each step's loss and gradient norm."""
    history = []
    for seed in seeds:
        loss = model.forward_backward(**batch(name, seed=seed), micro_batches=2).loss
        history.append((float(loss), optimizer.step()))
        optimizer.zero_grad()
    return history


def train_reference(name, reference, optimizer, seeds, max_norm=np.inf):
    history = []
    for seed in seeds:
        reference.zero_grad()
        loss = reference(**{k: torch.from_numpy(v) for k, v in batch(name, seed=seed).items()}).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), max_norm)
        history.append((loss.item(), norm.item()))
        optimizer.step()
    return history


def _labels(name, inputs, random):
    ids, mask, settings = inputs["input_ids"], inputs["attention_mask"], FAMILIES[name][1]
    if task_of(name) == "seq2seq":
        return inputs["labels"]
    if task_of(name) != "sequence-classification":
        return np.where(mask, ids % settings.get("num_labels", models.VOCAB_SIZE), -100)
    if settings.get("problem_type") or settings["num_labels"] == 1:
        return random.random((len(ids), settings["num_labels"]), np.float32)
    return np.where(np.arange(len(ids)) == 1, -100, random.integers(0, 5, len(ids)))


def batch(name, side="right", seed=0):
    """A ragged batch with every input that the model takes."""
    inputs, random, task = models.batch(seed=seed), np.random.default_rng(seed), task_of(name)
    ids, mask, settings = inputs["input_ids"], inputs["attention_mask"], FAMILIES[name][1]
    if task == "sequence-classification":  # each row has one end token, which some classifiers read
        ids[ids == 2] = 3
        ids[np.arange(len(ids)), mask.sum(1) - 1] = 2
    inputs["labels"] = _labels(name, inputs, random)
    if "type_vocab_size" in settings or name == "xlm":
        inputs["token_type_ids"] = random.integers(0, 3, ids.shape)
    if settings.get("n_langs", 1) > 1:
        inputs["langs"] = random.integers(0, 4, ids.shape)
    if side == "left":
        has_own_labels = task in ("seq2seq", "sequence-classification")
        sides = inputs.keys() - ({"labels"} if has_own_labels else set())
        inputs |= {key: inputs[key][:, ::-1].copy() for key in sides}
    if side == "left" and name == "gemma2":  # eager attention differs on fully masked rows
        inputs["labels"][np.arange(len(ids)), inputs["attention_mask"].argmax(1)] = -100
    if task == "encoder":
        del inputs["labels"]
    return inputs
