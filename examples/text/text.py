"""A Hugging Face classifier as it comes, with its tokenizer in the collate function."""

import itertools

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"


def build() -> torch.nn.Module:
    return AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)


def reviews(path: str | None = None) -> list[tuple[str, int]]:
    """Return (sentence, label) pairs: made-up ones, or those of a file of token ids `x`, `lengths`, `vocab` and `y`."""
    if path is None:
        things = ["The lens", "The battery", "This phone", "Its menu, after a week of daily use,"]
        verdicts = {"is superb": 1, "works very well": 1, "never let me down": 1, "is awful": 0, "broke at once": 0}
        made = itertools.product(things, verdicts, [".", "!", ", I must say."])
        return [(f"{thing} {verdict}{end}", verdicts[verdict]) for thing, verdict, end in made]
    with np.load(path) as file:
        words, rows = file["vocab"], zip(file["x"], file["lengths"], file["y"].tolist(), strict=True)
        return [(" ".join(words[ids[:length]]), label) for ids, length, label in rows]


class Tokenize:
    """Pads each shard to its own longest sentence. The mapping becomes the model's keyword arguments."""

    def __init__(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(NAME)

    def __call__(self, items: list[tuple[str, int]]) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        sentences, labels = zip(*items, strict=True)
        return self.tokenizer(list(sentences), padding=True, truncation=True, return_tensors="pt"), torch.tensor(labels)
