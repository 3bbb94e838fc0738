"""A sample of `make sweep`, with model types that test_architectures.py does not have."""

import pytest
import torch
import transformers

from blockspread.torch._pipeline import _joining
from sweep.cases import Case
from sweep.checks import Comparison, Verdict, Way

needs_pillow = pytest.mark.skipif(
    not transformers.is_vision_available(), reason="the detection loss needs Pillow"
)
SAMPLE = [
    Case("bert", "BertForPreTraining"),
    Case("electra", "ElectraForPreTraining"),
    Case("mpnet", "MPNetForMultipleChoice"),
    Case("xlnet", "XLNetLMHeadModel"),
    Case("marian", "MarianMTModel"),
    Case("qwen3_moe", "Qwen3MoeForCausalLM", has_router_loss=True),
    Case("lfm2", "Lfm2ForCausalLM"),
    Case("clip", "CLIPModel"),
    Case("llava", "LlavaForConditionalGeneration"),
    Case("mistral3", "Mistral3ForConditionalGeneration"),
    Case("resnet", "ResNetForImageClassification"),
    pytest.param(Case("yolos", "YolosForObjectDetection"), marks=needs_pillow),
    Case("dinov2", "Dinov2ForImageClassification"),
    Case("moonshine", "MoonshineForConditionalGeneration"),
    Case("patchtst", "PatchTSTForClassification"),
]
needs_dataclass_configs = pytest.mark.skipif(
    not hasattr(transformers.PretrainedConfig, "__dataclass_fields__"),
    reason="the sweep shrinks the configs of a later transformers",
)
pytestmark = [pytest.mark.slow, needs_dataclass_configs]


@pytest.mark.parametrize("case", SAMPLE, ids=str)
def test_a_model_type_is_exact_and_pipelined(apart, case):
    comparison = Comparison.of(case)
    for way in (Way.STEP, Way.CALL):
        outcome = comparison.outcome(way, apart)
        assert (outcome.verdict, outcome.warnings) == (Verdict.PIPELINED, ()), outcome.detail


def test_batch_norm_differs_with_a_warning(apart):
    outcome = Comparison.of(Case("resnet", "ResNetForImageClassification")).outcome(
        Way.TRAINING, apart
    )
    assert outcome.verdict is Verdict.DIFFERS_WARNED


def test_a_wrong_loss_is_caught(apart, monkeypatch):
    monkeypatch.setattr(_joining, "combine", lambda values, _: torch.stack(values).mean())
    outcome = Comparison.of(Case("gpt2", "GPT2LMHeadModel")).outcome(Way.CALL, apart)
    assert outcome.verdict is Verdict.DIFFERS
