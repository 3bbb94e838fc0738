"""`blockspread demo`: spreads a real model, and times a naive and a pipelined training step."""

import time
from collections.abc import Callable
from typing import Any

from .. import _api
from .._devices import opening
from .._display.wording import abbreviate
from .._io.repository import Repository
from .._model import Model
from .._optim import AdamW
from .._runtime.tracing import trace
from .._util.padding import pad
from .._util.sizes import format_size
from ..errors import HubUnreachableError

MODEL = "google/flan-t5-small"
_SAME_SHAPE = {
    "model_type": "t5",
    "d_ff": 1024,
    "num_layers": 8,
    "num_heads": 6,
    "feed_forward_proj": "gated-gelu",
    "tie_word_embeddings": False,
    "decoder_start_token_id": 0,
}
_SENTENCES = [
    ("The house is wonderful.", "Das Haus ist wunderbar."),
    ("We are going to the station tomorrow.", "Wir gehen morgen zum Bahnhof."),
    ("My sister reads a book every week.", "Meine Schwester liest jede Woche ein Buch."),
    ("The weather is very cold today.", "Das Wetter ist heute sehr kalt."),
    ("Please close the window.", "Bitte schließen Sie das Fenster."),
    ("The children are playing in the garden.", "Die Kinder spielen im Garten."),
    ("I would like a cup of coffee.", "Ich möchte eine Tasse Kaffee."),
    ("This city has many old churches.", "Diese Stadt hat viele alte Kirchen."),
]
_REPEATS = 24  # enough rows for arithmetic to dominate a step's time

Encode = Callable[[str], list[int]]


def _load(say: Callable[[str], None]) -> tuple[Model, Encode, bool]:
    """Returns the model, a function that tokenizes, and whether the model is the pretrained one."""
    import tokenizers  # `load_tokenizer` would spend seconds importing transformers

    try:
        model = _api.load(MODEL)
        tokenizer = tokenizers.Tokenizer.from_file(str(Repository(MODEL).require("tokenizer.json")))
    except HubUnreachableError:
        say(f"The hub is unreachable, so this is a seeded random model in the shape of {MODEL}.")
        return _api.init(_SAME_SHAPE, seed=0), lambda text: [*text.encode()[::3], 1], False
    say(f"Loaded {MODEL}.")
    return model, lambda text: list(tokenizer.encode(text).ids), True


def _batch(encode: Encode, repeats: int) -> dict[str, Any]:
    pairs = _SENTENCES * repeats
    ids = pad([encode(f"translate English to German: {english}") for english, _ in pairs], 0)
    labels = pad([encode(german) for _, german in pairs], -100)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": labels}


def _describe_placement(model: Model) -> str:
    """Lists each device's modules. The plan's memory table would not be about the demo's batch."""
    plan = model.plan
    return "\n".join(
        f"{device} holds {format_size(plan.weight_bytes[device])} of weights: {abbreviate(modules)}"
        for device, modules in plan.modules.items()
    )


def run(devices: Any, say: Callable[[str], None]) -> dict[str, Any]:
    """Prints the demo's progress through `say`, and returns its figures."""
    if devices is None and (reason := opening.why_no_cuda()):
        say(f"Using two CPU devices, because CUDA is unavailable: {reason}")
        devices = ["cpu", "cpu"]
    opening.open_all(opening.name_all(devices))  # fails now, not after a download
    model, encode, pretrained = _load(say)
    with model.spread_on_devices(devices):
        say(f"\n{_describe_placement(model)}\n")
        losses = model.forward(**_batch(encode, 1), reduction="none", return_logits=False)
        assert losses.loss is not None
        assert losses.num_tokens is not None
        each = losses.loss.numpy()
        for (english, german), row in zip(_SENTENCES, each, strict=True):
            say(f"loss {row.sum() / len(encode(german)):7.3f}  {english} -> {german}")
        loss = float(each.sum() / losses.num_tokens)
        say(f"loss {loss:7.3f}  over all {losses.num_tokens} target tokens")
        figures = {"model": MODEL, "pretrained": pretrained, "device_map": model.device_map}

        batch, optimizer = _batch(encode, _REPEATS), AdamW(model.train(seed=0), lr=1e-5)
        say(f"\nTiming a training step on {len(batch['labels'])} rows.")
        say("F is forward, B backward, W weight gradients, O the optimizer, and a dot idle time.")
        steps = {}
        for name, schedule in [("", "naive"), ("naive", "naive"), ("pipelined", "auto")]:
            start = time.perf_counter()
            with trace() as timeline:
                model.forward_backward(**batch, schedule=schedule)
                optimizer.step()
            optimizer.zero_grad()
            seconds = time.perf_counter() - start
            if name:  # the first step only warms up: it allocates, and compiles kernels
                steps[name] = {"seconds": seconds, "busy": timeline.busy}
                say(f"\n{name}: {seconds:.2f} s\n{timeline}")
    return {**figures, "loss": loss, "steps": steps}
