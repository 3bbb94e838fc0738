"""`bs.torch.from_pretrained` and `infer_device_map`, with offload."""

import pytest
import safetensors.torch
import torch
import transformers
from transformers import AutoModelForCausalLM

import blockspread as bs
from support import architectures, large_models, processes
from support.architectures import pipelined_step, plain_step
from support.models import assert_step_matches

INFERENCE = bs.Workload(batch_size=1, seq_len=4, optimizer=None)


def saved(folder, name="llama", **changes):
    plain = architectures.module(name, **changes)
    plain.save_pretrained(folder)
    return plain


def generated(model):
    ids = torch.tensor([[5, 6, 7], [8, 9, 10]])
    settings = {"attention_mask": torch.ones_like(ids), "min_new_tokens": 4, "max_new_tokens": 4}
    return model.generate(ids, **settings).tolist()


def weight_bytes(module):
    return sum(weight.nbytes for weight in module.parameters())


@pytest.mark.parametrize("name", ["llama", pytest.param("bart", marks=pytest.mark.slow)])
def test_a_loaded_model_is_spread_and_trains_as_the_plain_one(name, apart, tmp_path):
    plain, inputs = saved(tmp_path, name), architectures.batch(name)
    auto_class = getattr(transformers, f"AutoModelFor{architectures.ARCHITECTURES[name][0]}")
    model = bs.torch.from_pretrained(auto_class, tmp_path, apart(2))
    assert len({weight.device for weight in model.parameters()}) == 2
    assert len(list(model.parameters())) == len(list(plain.parameters()))
    assert_step_matches(pipelined_step(model, inputs), plain_step(plain, inputs))
    assert model.hf_device_map == bs.spread_on_devices(plain, apart(2)).hf_device_map


def test_our_options_and_those_of_transformers_each_reach_their_place(apart, tmp_path):
    plain = saved(tmp_path)
    model, info = bs.torch.from_pretrained(
        type(plain),
        str(tmp_path),
        apart(2),
        device_map={0: [0], 1: [1, 2]},
        output_device="last",
        dtype=torch.bfloat16,
        num_hidden_layers=3,
        attn_implementation="eager",
        output_loading_info=True,
    )
    assert info["unexpected_keys"]
    assert model.config._attn_implementation == "eager"
    assert (
        model(torch.tensor([[3]])).logits.device == model.model.layers[1].mlp.up_proj.weight.device
    )
    held = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    assert sum(bs.torch.get_plan(model).weight_bytes.values()) == held


@pytest.mark.slow
def test_an_adapter_loads_over_its_base(tmp_path):
    import peft

    saved(tmp_path / "base")
    config = peft.LoraConfig(init_lora_weights=False)
    tuned = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), config)
    tuned.save_pretrained(tmp_path / "adapter")
    model = bs.torch.from_pretrained(AutoModelForCausalLM, tmp_path / "adapter", ["cpu"] * 2)
    ids = torch.tensor([[3, 4]])
    torch.testing.assert_close(model(ids).logits, tuned(ids).logits)


@pytest.mark.slow
def test_a_refusal_reads_no_weight_and_its_advice_works(tmp_path):
    plain = saved(tmp_path / "whole", hidden_size=64, intermediate_size=2048)
    plain.config.save_pretrained(tmp_path / "config")
    cap = weight_bytes(plain) * 9 // 10
    with pytest.raises(bs.PlacementError, match="the weights do not fit") as refusal:
        bs.torch.from_pretrained(AutoModelForCausalLM, tmp_path / "config", ["cpu"], max_memory=cap)
    remedies = large_models.remedies_in(str(refusal.value))
    assert {"dtype": "bfloat16"} in remedies
    assert {"offload": "disk"} in remedies
    for remedy in remedies:
        model = bs.torch.from_pretrained(
            AutoModelForCausalLM, tmp_path / "whole", ["cpu"], max_memory=cap, **remedy
        )
        assert weight_bytes(model) > 0


@pytest.mark.parametrize(("name", "share"), [("llama", 0.3), ("gpt2", 0.4), ("t5", 0.35)])
def test_disk_offload_generates_the_plain_ids_and_saves_the_plain_weights(name, share, tmp_path):
    sizes = {"d_ff": 512} if name == "t5" else {"hidden_size": 64, "intermediate_size": 256}
    plain = saved(tmp_path / "in", name, **sizes)
    cap = int(share * weight_bytes(plain))
    model = bs.torch.from_pretrained(
        type(plain),
        tmp_path / "in",
        ["cpu"] * 2,
        max_memory=cap,
        offload="disk",
        workload=INFERENCE,
    )
    plan = bs.torch.get_plan(model)
    offloaded = sum(weight.nbytes for weight in model.parameters() if weight.is_meta)
    assert plan.weight_bytes["disk"] == offloaded >= weight_bytes(plain) - 2 * cap
    assert generated(model) == generated(plain)
    model.save_pretrained(tmp_path / "out")
    torch.testing.assert_close(
        type(plain).from_pretrained(tmp_path / "out").state_dict(), plain.state_dict()
    )


@pytest.mark.parametrize("offload", [None, "disk"])
def test_a_stored_head_that_the_config_calls_tied_is_counted_and_kept(offload, tmp_path):
    """As in Flan-T5."""
    plain = architectures.module("llama", vocab_size=2000)
    plain.config.tie_word_embeddings = True
    plain.config.save_pretrained(tmp_path)
    safetensors.torch.save_model(plain, tmp_path / "model.safetensors", {"format": "pt"})
    cap = offload and weight_bytes(plain) * 3 // 4
    model = bs.torch.from_pretrained(
        AutoModelForCausalLM, tmp_path, ["cpu"], max_memory=cap, offload=offload, workload=INFERENCE
    )
    assert model.lm_head.weight.is_meta == bool(offload)
    assert sum(bs.torch.get_plan(model).weight_bytes.values()) >= weight_bytes(plain)
    assert generated(model) == generated(plain)


def test_a_tied_embedding_and_head_are_offloaded_last_and_together():
    module = architectures.module(
        "llama", vocab_size=5000, hidden_size=256, tie_word_embeddings=True
    )
    found = bs.torch.infer_device_map(module, [0], max_memory="1GiB", offload="disk")
    assert set(found.values()) == {0}
    plan = bs.plan(module, [0], max_memory=10_000, offload="disk")
    assert not plan.fits
    assert plan.device_map["lm_head"] == plan.device_map["model.embed_tokens"] == "disk"


def test_only_what_does_not_fit_is_offloaded_and_the_host_has_a_cap():
    module = large_models.empty_llama()
    options = {"offload": "cpu", "workload": INFERENCE}
    plan = bs.plan(module, [0, 1], max_memory={0: "1GiB", 1: "1GiB", "cpu": "4GiB"}, **options)
    block = weight_bytes(module.model.layers[0])
    assert plan.fits
    assert plan.host_bytes == len(plan.modules["cpu"]) * block
    assert all(plan.capacity[gpu] - plan.peak_bytes[gpu] < block for gpu in ("cuda:0", "cuda:1"))
    plan = bs.plan(module, [0, 1], max_memory={0: "1GiB", 1: "1GiB", "cpu": "1MiB"}, **options)
    assert "cpu needs" in plan.advice[0]
    assert 'It would fit with offload="disk".' in plan.advice


@pytest.mark.parametrize("name", ["bart", "xlm", "vit"])
def test_an_inferred_map_covers_the_model_as_accelerate_requires(name):
    from accelerate.utils import check_device_map

    module = architectures.module(name)
    found = bs.torch.infer_device_map(module, [2, 5], max_memory="1GiB")
    assert set(found.values()) == {2, 5}
    check_device_map(module, found)


def test_transformers_takes_an_inferred_map(tmp_path):
    plain = saved(tmp_path, intermediate_size=512)
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(plain.config)
    cap = weight_bytes(plain) * 2 // 3
    found = bs.torch.infer_device_map(
        empty, ["cpu"], max_memory=cap, offload="disk", workload=INFERENCE
    )
    assert set(found.values()) == {"cpu", "disk"}
    assert generated(AutoModelForCausalLM.from_pretrained(tmp_path, device_map=found)) == generated(
        plain
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offload": "cpu"}, 'only offload="disk"'),
        ({"offload": "weights"}, "offload must be"),
        ({"offload": "disk", "workload": bs.Workload()}, "offload is for inference"),
        ({"offload": "disk", "device_map": "even"}, "leaves the choice open"),
        ({"offload_folder": "somewhere"}, 'without offload="disk"'),
        ({"dtype": "int8"}, "dtype must be a float type"),
        ({"quantize": "nf3"}, "quantize must be"),
        ({"no_split_module_classes": ["LlamaDecoderLayer"]}, "Leave it out"),
    ],
)
def test_a_bad_option_is_refused_before_any_weight_is_read(options, message, tmp_path):
    architectures.module("llama").config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        bs.torch.from_pretrained(AutoModelForCausalLM, tmp_path, ["cpu"], **options)


def test_a_name_is_not_a_model_class():
    with pytest.raises(TypeError, match="such as AutoModelForCausalLM"):
        bs.torch.from_pretrained("gpt2", ["cpu"])


GENERATES = """
    import re, sys, torch, transformers, blockspread as bs

    def status(field):
        return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

    def generate(folder, cap):
        model = bs.torch.from_pretrained(
            transformers.AutoModelForCausalLM, folder, ["cpu"], max_memory=cap, offload="disk"
        )
        return model.generate(torch.tensor([[5, 6, 7]]), min_new_tokens=4, max_new_tokens=4)

    generate({small!r}, "1GiB")  # which imports everything
    before = status("VmRSS")
    print(before, *generate({large!r}, {cap})[0].tolist(), status("VmHWM"))
"""


def generate_in_a_process(tmp_path, cap, **sizes):
    """Returns the weights' bytes, and the process's resident bytes before and at their peak."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=1000, num_attention_heads=4, **sizes)
    plain = AutoModelForCausalLM.from_config(config).eval()
    plain.save_pretrained(tmp_path / "large")
    saved(tmp_path / "small")
    code = GENERATES.format(small=str(tmp_path / "small"), large=str(tmp_path / "large"), cap=cap)
    before, *ids, peak = map(int, processes.script(code, **processes.NO_GPUS).split())
    expected = plain.generate(torch.tensor([[5, 6, 7]]), min_new_tokens=4, max_new_tokens=4)
    assert ids == expected[0].tolist()
    assert len(set(ids[3:])) > 1
    print(f"weights {weight_bytes(plain) >> 20} MiB, resident {before >> 20} to {peak >> 20} MiB")
    (tmp_path / "large/model.safetensors").unlink()
    return weight_bytes(plain), before, peak


@pytest.mark.slow
def test_disk_offload_adds_less_than_half_the_weights_to_the_resident_memory(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 10}
    weights, before, peak = generate_in_a_process(tmp_path, 30 << 20, **sizes)
    assert peak - before < weights / 2


@pytest.mark.thorough
def test_a_model_of_twice_the_processs_peak_resident_memory_generates(tmp_path):
    sizes = {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 29}
    weights, _, peak = generate_in_a_process(tmp_path, 512 << 20, **sizes)
    assert peak <= 1536 << 20 <= weights / 2
