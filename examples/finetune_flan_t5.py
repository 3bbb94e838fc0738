"""Fine-tunes google/flan-t5-small on two CPU devices, to turn orders into a fixed record.

The script makes up its own data, and scores orders that the model never saw, before and after.
If transformers is installed, it then checks that transformers loads the result and agrees.

    pip install '.[metrics]'
    python examples/finetune_flan_t5.py [OUTPUT_DIR]
"""

import argparse
import importlib.util
import random
import tempfile

import blockspread as bs

NUMBERS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "eight": 8, "a dozen": 12}
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"]
PHRASES = [
    "Please send {count} {item} to {city} on {day}.",
    "Our {city} office needs {count} {item} by {day}.",
    "On {day}, deliver {count} {item} to {city}.",
    "Could we get {count} {item} for {day}? We are in {city}.",
]
# The held-out orders are for other things, and go to other places.
TRAINING = {
    "item": ["chairs", "lamps", "desks", "printers", "boxes", "tables", "plants", "mirrors"],
    "city": ["Paris", "Berlin", "Madrid", "Boston", "Tokyo", "Dublin", "Vienna", "Chicago"],
}
HELD_OUT = {
    "item": ["clocks", "carpets", "laptops", "bicycles"],
    "city": ["London", "Rome", "Denver", "Sydney"],
}


def make_orders(count: int, words: dict[str, list[str]]) -> list[tuple[str, str]]:
    choose = random.Random(count).choice
    orders = []
    for _ in range(count):
        item, city = choose(words["item"]), choose(words["city"])
        number, day = choose(list(NUMBERS)), choose(DAYS)
        text = choose(PHRASES).format(count=number, item=item, city=city, day=day)
        orders.append((text, f"{city} | {day} | {item} | {NUMBERS[number]}"))
    return orders


def transformers_outputs(folder: str, texts: list[str]) -> list[str]:
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    ids = AutoModelForSeq2SeqLM.from_pretrained(folder).generate(**batch, max_new_tokens=16)
    return tokenizer.batch_decode(ids, skip_special_tokens=True)


def main(folder: str) -> None:
    held_out = make_orders(64, HELD_OUT)
    result = bs.fit(
        "google/flan-t5-small",
        make_orders(960, TRAINING),
        held_out,
        output_dir=folder,
        devices=["cpu", "cpu"],
        num_train_epochs=1,
        batch_size=16,
        learning_rate=1e-3,
        warmup_steps=5,
        freeze_embeds=True,
        max_target_length=16,
        predict_with_generate=True,
        eval_on_start=True,
        logging_steps=10,
        save_steps=0,
    )
    result.model.close()
    texts = [text for text, _ in held_out]
    for text, prediction in zip(texts[:3], result.predictions, strict=False):
        print(f"{text}\n    {prediction}")
    before, after = result.history[0]["eval_exact_match"], result.metrics["eval_exact_match"]
    print(f"Held-out orders that are exactly right: {before:.0%} before, {after:.0%} after")
    if after < before + 0.5:
        raise SystemExit("the model did not learn the task")

    if not all(map(importlib.util.find_spec, ["torch", "transformers"])):
        print("transformers or PyTorch is not installed, so the saved model was not compared")
    elif transformers_outputs(folder, texts) == result.predictions:
        print(f"transformers loads the saved model, and gives the same {len(texts)} outputs")
    else:
        raise SystemExit("transformers gives other outputs for the saved model")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("output_dir", nargs="?", help="by default a temporary folder")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args().output_dir or scratch)
