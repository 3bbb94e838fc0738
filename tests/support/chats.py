"""Chat templates in the styles of published ones, and tiny causal models that have them."""

import json

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

import blockspread as bs
from support import tuning

SPECIAL = ["<unk>", "<s>", "</s>", "<|open|>", "<|close|>", "<|body|>", "<|pause|>", "[Q]", "[/Q]"]
_CORPUS = [
    "the kettle is on the stove",
    "Answer: green",
    "user assistant system model tool",
    *(" ".join(["say", *tuning.DIGITS[at:], *tuning.DIGITS[:at]]) for at in range(10)),
]
_CALLS = "{% for c in m.tool_calls or [] %}call {{ c.function | tojson }};{% endfor %}"
_TOOLS = "{% for t in tools or [] %}{{ t | tojson }}\n{% endfor %}"
TEMPLATES = {
    "ChatML": (
        "{% if tools %}<|open|>system\n" + _TOOLS + "<|close|>{{ '\\n' }}{% endif %}"
        "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}" + _CALLS + "<|close|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
    ),
    # It trims the texts, writes a tool's result as JSON, and ends a call with another token.
    "Llama 3": (
        "{{ bos_token }}" + _TOOLS + "{% for m in messages %}<|open|>{{ m.role }}<|body|>\n\n"
        "{{ m.content | tojson if m.role == 'tool' else m.content | trim }}"
        + _CALLS
        + "{{ '<|pause|>' if m.tool_calls else '<|close|>' }}{% endfor %}"
        "{% if add_generation_prompt %}<|open|>assistant<|body|>\n\n{% endif %}"
    ),
    # The system's message joins the first turn, and the roles must alternate.
    "Gemma": (
        "{% set skip = 1 if messages[0].role == 'system' else 0 %}{{ bos_token }}"
        "{% for m in messages[skip:] %}{% if (m.role == 'user') != (loop.index is odd) %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}"
        "<|open|>{{ 'user' if m.role == 'user' else 'model' }}\n"
        "{{ messages[0].content ~ '\\n\\n' if skip and loop.first }}"
        "{{ m.content | trim }}<|close|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|open|>model\n{% endif %}"
    ),
    # There is no generation prompt, and the system's message moves to the last question.
    "Mistral": (
        "{% set asked = messages | selectattr('role', 'eq', 'user') | list %}{{ bos_token }}"
        "{% for m in messages %}{% if m.role == 'user' %}[Q] "
        "{{ messages[0].content ~ '\\n\\n' if messages[0].role == 'system' "
        "and m is sameas asked[-1] }}"
        "{{ m.content }}[/Q]{% elif m.role == 'assistant' %} {{ m.content | trim }}{{ eos_token }}"
        "{% endif %}{% endfor %}"
    ),
    # Only the last turn keeps its reasoning.
    "reasoning": (
        "{% for m in messages %}<|open|>{{ m.role }}\n{% set said = m.content.split('</think>') %}"
        "{% if m.role == 'assistant' and loop.last %}<think>"
        "{{ said[0].removeprefix('<think>') if said[1:] else m.reasoning_content }}</think>"
        "{% endif %}{{ said[-1] }}<|close|>\n{% endfor %}{% if add_generation_prompt %}"
        "<|open|>assistant\n{{ '<think></think>' if enable_thinking is false }}{% endif %}"
    ),
    "plain": (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
        "{{ 'assistant: ' if add_generation_prompt }}"
    ),
}


def write_tokenizer(folder, style="bytes", template=None):
    """`style` is "bytes", as in GPT-2, or "pieces", as in Llama 2, which starts texts with <s>."""
    tokenizer = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    if style == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
        tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 1)]
        )
        alphabet = ["\n", *map(chr, range(33, 127))]
    settings = {"special_tokens": SPECIAL, "initial_alphabet": alphabet, "show_progress": False}
    tokenizer.train_from_iterator(_CORPUS, trainers.BpeTrainer(vocab_size=384, **settings))
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}
    options = {"tokenizer_class": "PreTrainedTokenizerFast", **named}
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    if template:
        (folder / "chat_template.jinja").write_text(TEMPLATES.get(template, template))


def save_model(folder, style="bytes", template="ChatML", **changes):
    """Its config ends texts with </s>, whatever the template ends turns with."""
    config = {"model_type": "llama", "vocab_size": 384, "bos_token_id": 1, "eos_token_id": 2}
    config |= {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config |= {"num_attention_heads": 2, "max_position_embeddings": 256, **changes}
    with bs.init(config) as model:
        model.save_pretrained(folder)
    write_tokenizer(folder, style, template)
    return folder


def chat(*texts, system=None):
    """The texts are the user's and the assistant's in turn."""
    turns = [{"role": ("user", "assistant")[at % 2], "content": t} for at, t in enumerate(texts)]
    return [{"role": "system", "content": system}] * (system is not None) + turns


def trained_rows(monkeypatch, model, train, **options):
    """Runs `fit`, and returns its result and the ids and labels of each row that it trained on."""
    original, rows = bs.Model.forward_backward, []

    def watched(self, input_ids, attention_mask, labels, **more):
        masks = attention_mask == 1
        rows.extend((a[m], b[m]) for a, b, m in zip(input_ids, labels, masks, strict=True))
        return original(self, input_ids, attention_mask, labels=labels, **more)

    with monkeypatch.context() as patch:
        patch.setattr(bs.Model, "forward_backward", watched)
        return tuning.fit(model, train, **{"epochs": 1, "shuffle": False, **options}), rows


def bracketed(tokenizer, ids, is_scored):
    """The text of the ids, with each scored run in «»."""
    borders = np.flatnonzero(np.diff(np.asarray(is_scored, int), prepend=0, append=0))
    text = tokenizer.decode(ids, skip_special_tokens=False)
    for at, border in reversed([*enumerate(borders)]):
        place = len(tokenizer.decode(ids[:border], skip_special_tokens=False))
        text = text[:place] + "«»"[at % 2] + text[place:]
    return text
