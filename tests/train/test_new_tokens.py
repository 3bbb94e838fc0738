"""Adapters train new tokens and whole modules, with PEFT's gradients and in PEFT's files."""

import json

import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import load_file

import blockspread as bs
from support import families, models, reference
from support.adapters import adapted, base, plain_names
from support.effort import THOROUGH
from support.models import VOCAB_SIZE, assert_step_matches

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
KINDS = [
    "gpt2",
    "llama",
    "gemma2",
    "t5",
    "t5 tagger",
    "umt5",
    "bart",
    "marian",
    "bert",
    "xlm",
    "bert classifier",
]
WITH_LOSS = [name for name in families.FAMILIES if families.task_of(name) != "encoder"]
NEW = [VOCAB_SIZE, VOCAB_SIZE + 1]
SIZE = VOCAB_SIZE + 2
FILE = "adapter_model.safetensors"


def batch(name):
    """Both new tokens are among its inputs and, where labels are tokens, among its labels."""
    inputs = families.batch(name)
    inputs["input_ids"][0, 1:3] = NEW
    if "classification" not in families.task_of(name) and "two vocabularies" not in name:
        inputs["labels"][0, 1:3] = NEW[::-1]
    return inputs


def train(name, model, steps=2):
    optimizer = bs.AdamW(model, lr=0.05)
    for _ in range(steps):
        model.forward_backward(**batch(name), micro_batches=2)
        optimizer.step()
        optimizer.zero_grad()
    return model


def resized(name, **changes):
    module = families.module(name, **changes)
    module.resize_token_embeddings(SIZE, mean_resizing=False)
    if hasattr(module, "pred_layer"):  # XLM's loss does not follow the resize
        module.pred_layer.n_words = SIZE
    return module


def assert_same_logits(name, model, peer, tolerance=1e-4):
    inputs = batch(name)
    expected, found = reference.forward(peer, inputs), model(**inputs)
    is_whole = families.task_of(name) in ("seq2seq", "sequence-classification")
    kept = ... if is_whole else inputs["attention_mask"].astype(bool)
    assert models.relative_error(found.logits.numpy()[kept], expected.logits[kept]) < tolerance
    fused = model(**inputs, return_logits=False).loss
    assert float(fused) == pytest.approx(float(expected.loss), rel=tolerance)


def pefts_step(name, peer):
    loss, gradients = plain_names(reference.step(peer, batch(name)), peer)
    rows = ".token_adapter.trainable_tokens_delta"
    return loss, {key.replace(rows, ".token_delta.weight"): at for key, at in gradients.items()}


@pytest.mark.parametrize("name", WITH_LOSS if THOROUGH else KINDS)
def test_new_rows_are_trained_and_peft_loads_them(name, tmp_path):
    model = base(name, ["cpu"] * 2).resize_token_embeddings(SIZE).add_lora(r=2)
    before = model.state_dict()
    after = train(name, model).state_dict()
    deltas = [key for key in after if "token_delta" in key]
    assert deltas
    assert all(
        len(np.unique(after[key], axis=0)) == 2 and after[key].any(1).all() for key in deltas
    )
    matrices = [key.replace("token_delta.", "") for key in deltas]
    assert all(np.array_equal(after[key], before[key]) for key in matrices)

    model.save_adapter(tmp_path / "adapter")
    saved = load_file(tmp_path / "adapter" / FILE)
    is_whole = families.module(name).config.is_encoder_decoder or name == "t5 tagger"
    assert any(each.ndim == 2 and len(each) == SIZE for each in saved.values()) == is_whole
    peer = peft.PeftModel.from_pretrained(resized(name), tmp_path / "adapter", is_trainable=True)
    assert_same_logits(name, model, peer.eval())
    found = models.step(model, batch(name), micro_batches=2)
    for key in matrices * is_whole:
        peer.get_base_model().get_submodule(key.removesuffix(".weight")).weight.requires_grad_()
    loss, expected = pefts_step(name, peer)
    for key, delta in zip(matrices * is_whole, deltas, strict=False):
        expected[delta] = expected.pop(key)[NEW]
    assert_step_matches(found, (loss, expected))

    again = base(name, ["cpu"]).load_adapter(tmp_path / "adapter")
    assert_same_logits(name, again, peer)
    assert again.num_parameters(True) == model.num_parameters(True)
    model.save_pretrained(tmp_path / "merged")
    assert_same_logits(name, model, families.from_folder(name, tmp_path / "merged").eval())
    assert_same_logits(name, model.merge_adapter(), peer)
    assert not any("token_delta" in key for key in model.add_lora().state_dict())


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_order_of_the_calls_does_not_matter(name):
    def fresh():
        return bs.load(families.module(name))

    first = fresh().resize_token_embeddings(SIZE).add_lora().spread_on_devices(["cpu"])
    second = fresh().spread_on_devices(["cpu"]).add_lora().resize_token_embeddings(SIZE)
    assert models.same_bits(train(name, first).state_dict(), train(name, second).state_dict())
    inputs = batch(name)
    logits = first(**inputs).logits.numpy()
    for size in (SIZE + 3, SIZE):  # the rows keep what they learnt
        found = first.resize_token_embeddings(size)(**inputs).logits.numpy()
        np.testing.assert_allclose(found[..., :SIZE], logits, atol=1e-5)
    first.resize_token_embeddings(VOCAB_SIZE)
    assert first.num_parameters(True) == fresh().add_lora().num_parameters(True)


@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("gemma2", {"dtype": "bfloat16"}, 0.05),
        ("llama", {"quantize": {"*": "nf4"}, "offload": "weights"}, 1e-4),
    ],
    ids=["bfloat16", "nf4"],
)
def test_every_back_end_and_type_agrees_with_peft(devices, name, options, tolerance, tmp_path):
    model = base(name, devices(2), device_map="even", **options)
    train(name, model.resize_token_embeddings(SIZE).add_lora(r=2), 1).save_adapter(tmp_path)
    module, weights = resized(name), model.state_dict()
    module.load_state_dict({key: torch.tensor(weights[key]) for key in module.state_dict()})
    peer = peft.PeftModel.from_pretrained(module, tmp_path, is_trainable=True).eval()
    assert_same_logits(name, model, peer, tolerance)
    found, expected = models.step(model, batch(name))[1], pefts_step(name, peer)[1]
    for key in found:
        assert models.relative_error(found[key], expected[key]) < 5 * tolerance, key
    again = base(name, devices(2), device_map="even", **options).load_adapter(tmp_path)
    prompt, settings = [[5, *NEW]], {"max_new_tokens": 4, "eos_token_id": None}
    np.testing.assert_allclose(again(prompt).logits, model(prompt).logits, atol=1e-4)
    if tolerance < 1e-3:
        ids = peer.generate(input_ids=torch.tensor(prompt), **settings)
        assert model.generate(prompt, **settings).tolist() == ids.tolist()
        with model.disable_adapter(), peer.disable_adapter():
            assert_same_logits(name, model, peer)


def test_whole_matrices_in_the_file_are_read_back_as_rows(tmp_path):
    def fresh():
        return base("t5", ["cpu"], quantize={"*": "nf4"})

    model = train("t5", fresh().add_lora().resize_token_embeddings(SIZE))
    model.save_adapter(tmp_path)
    again = fresh().load_adapter(tmp_path)
    np.testing.assert_allclose(again(**batch("t5")).logits, model(**batch("t5")).logits, atol=1e-4)
    assert again._state.can_disable_adapter


def test_peft_keeps_a_separate_head_that_resizing_has_tied(tmp_path):
    model = models.tiny(["cpu"], "flan").add_lora().resize_token_embeddings(SIZE)
    train("t5", model).save_adapter(tmp_path)
    module = reference.module(models.config("flan"))
    module.resize_token_embeddings(SIZE, mean_resizing=False)
    module.lm_head.weight = module.shared.weight
    assert_same_logits("t5", model, peft.PeftModel.from_pretrained(module, tmp_path))
    again = models.tiny(["cpu"], "flan").load_adapter(tmp_path)
    assert again.num_parameters(True) == model.num_parameters(True)


def test_a_checkpoint_keeps_the_rows_and_the_ties(tmp_path):
    def fresh():
        return base("gpt2", ["cpu"] * 2).resize_token_embeddings(SIZE)

    model = train("gpt2", fresh().add_lora(modules_to_save=["lm_head"]))
    bs.save_checkpoint(tmp_path, model)
    bs.load_checkpoint(tmp_path, again := fresh())
    assert models.same_bits(again.state_dict(), model.state_dict())
    assert again.grads().keys() == model.grads().keys()


TIED = {"tie_word_embeddings": True}
PEFTS = [
    ("llama", {}, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    ("llama", TIED, {"modules_to_save": ["lm_head"]}),
    ("llama", TIED, {"modules_to_save": ["embed_tokens"]}),
    ("llama", TIED, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    ("llama", TIED, {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}),
    ("gpt2", {}, {"modules_to_save": ["wte"], "ensure_weight_tying": True}),
    ("t5", {}, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    ("bert", {}, {"modules_to_save": ["word_embeddings", "decoder"]}),
    ("llama", TIED, {"trainable_token_indices": NEW[::-1]}),
    ("llama", {}, {"trainable_token_indices": {"embed_tokens": NEW, "lm_head": NEW}}),
    ("llama", {}, {"trainable_token_indices": NEW, "modules_to_save": ["lm_head"]}),
    ("t5", {}, {"trainable_token_indices": NEW}),
    ("gpt2", {}, {}),
]


@pytest.mark.parametrize(("name", "changes", "options"), PEFTS, ids=str)
def test_pefts_adapter_loads_as_it_does_in_peft(name, changes, options, tmp_path):
    task = {"gpt2": "CAUSAL_LM", "llama": "CAUSAL_LM", "t5": "SEQ_2_SEQ_LM"}.get(name)
    config = peft.LoraConfig(task_type=task, r=2, **json.loads(json.dumps(options)))
    peer = peft.get_peft_model(resized(name, **changes), config).eval()
    for parameter in peer.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(0, 0.15)
    peer.save_pretrained(tmp_path / "theirs", save_embedding_layers=True)
    model = families.ours(name, families.module(name, **changes), ["cpu"] * 2)
    assert_same_logits(name, model.load_adapter(tmp_path / "theirs"), peer)
    found, expected = models.step(model, batch(name))[1], pefts_step(name, peer)[1]
    norms = [sorted(np.linalg.norm(each) for each in side.values()) for side in (found, expected)]
    np.testing.assert_allclose(*norms, rtol=1e-3)

    train(name, model, 1).save_adapter(tmp_path / "ours")
    again = peft.PeftModel.from_pretrained(resized(name, **changes), tmp_path / "ours")
    assert_same_logits(name, model, again)
    model.save_pretrained(tmp_path / "merged")
    assert_same_logits(name, bs.load(tmp_path / "merged").spread_on_devices(["cpu"]), again)
    assert_same_logits(name, model, families.from_folder(name, tmp_path / "merged").eval())


@pytest.mark.parametrize("stays_tied", [False, True])
@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("gpt2", ["wte"]),
        ("gpt2", ["lm_head"]),
        ("gemma2", ["embed_tokens", "lm_head"]),
        ("t5", ["lm_head"]),
        ("bart", ["lm_head"]),
        ("bert", ["word_embeddings"]),
    ],
    ids=str,
)
def test_our_whole_modules_on_a_tied_model(name, modules, stays_tied, tmp_path):
    model = base(name, ["cpu"]).resize_token_embeddings(SIZE)
    train(name, model.add_lora(modules_to_save=modules, ensure_weight_tying=stays_tied))
    weights = model.state_dict()
    matrices = [each for each in weights.values() if each.ndim == 2 and len(each) == SIZE]
    assert all(each is matrices[0] for each in matrices) == stays_tied
    model.save_adapter(tmp_path)
    peer = peft.PeftModel.from_pretrained(resized(name), tmp_path)
    assert_same_logits(name, model, peer)
    again = base(name, ["cpu"]).load_adapter(tmp_path)
    assert_same_logits(name, again, peer)
    assert again.num_parameters(True) == model.num_parameters(True)


def test_ids_with_gaps_load_exactly_with_a_warning(tmp_path):
    peer = adapted("gpt2", tmp_path, trainable_token_indices=[40, 3, 9])
    with pytest.warns(bs.Warning, match="from 3 to 40 with gaps"):
        model = base("gpt2", ["cpu"]).load_adapter(tmp_path)
    families.assert_same_outputs("gpt2", model, peer)
    with model.disable_adapter(), peer.disable_adapter():
        families.assert_same_outputs("gpt2", model, peer)


def test_mistakes_are_named():
    model = bs.load(families.module("llama"))
    for indices, message in [
        ([3, 5], r"no gaps; pass range\(3, 6\)"),
        (NEW, "must be from 0 to 66, not 67"),
        ({"q_proj": [1]}, "neither the tokens' embedding nor the head"),
        ({"lm_head": [1]}, "modules_to_save trains all of lm_head.weight"),
        (3, "must have lists of ids"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            model.add_lora(trainable_token_indices=indices, modules_to_save=["lm_head"])
    model.add_lora(trainable_token_indices=range(3, 6))
    trained = model.num_parameters(True)
    assert trained - model.freeze_embeds().num_parameters(True) == 3 * model.config["hidden_size"]
