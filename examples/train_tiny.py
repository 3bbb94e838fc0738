"""Teaches a tiny T5, spread over two CPU devices, to sort six digits. It needs no download."""

import numpy as np

import blockspread as bs

config = {
    "model_type": "t5",
    "vocab_size": 11,
    "d_model": 64,
    "d_kv": 16,
    "d_ff": 128,
    "num_heads": 4,
    "num_layers": 2,
    "dropout_rate": 0.0,
    "decoder_start_token_id": 0,
}
model = bs.init(config, seed=0).spread_on_devices(["cpu", "cpu"])
optimizer = bs.AdamW(model, lr=lambda step: 3e-3 * (1 - step / 500), max_grad_norm=1.0)
random = np.random.default_rng(0)
print(model.plan)

for step in range(1, 501):
    digits = random.integers(1, 11, (64, 6))
    out = model.forward_backward(digits, labels=np.sort(digits))
    optimizer.step()
    optimizer.zero_grad()
    if step % 100 == 0:
        print(f"step {step}: loss {out.loss:.3f}")

digits = random.integers(1, 11, (500, 6))
predicted = model(digits, labels=np.sort(digits)).logits.numpy().argmax(-1)
accuracy = (predicted == np.sort(digits)).mean()
print(f"{accuracy:.1%} of unseen digits are right, given the ones before them")
if accuracy < 0.9:
    raise SystemExit("the model did not learn the task")
