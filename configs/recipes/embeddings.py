"""For regimes.yaml: generated embeddings, a model that embeds pairs of sentences, and a metric for both."""

from collections.abc import Mapping
from typing import Any

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.nn import functional


class Generated(torch.utils.data.Dataset):
    """Half of the targets are a noisy function of their row's three inputs; the others belong to another row."""

    def __init__(self, rows: int = 600, size: int = 8) -> None:
        self.inputs = torch.randn(rows, 3, size)
        fitting = (self.inputs.flatten(1) @ torch.randn(3 * size, 2 * size)).tanh().view(rows, 2, size)
        self.outcomes = torch.randint(2, (rows,)) * 2 - 1
        chosen = torch.where(self.outcomes[:, None, None] > 0, fitting, fitting.roll(1, 0))
        self.embeddings = chosen + torch.randn_like(chosen)

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, row: int) -> tuple[Tensor, dict[str, Tensor]]:
        return self.inputs[row], {"embeddings": self.embeddings[row], "outcomes": self.outcomes[row]}


class SentencePairs(nn.Module):
    """Embeds two sentences, padded with 0, as sums of word vectors. The loss compares the two."""

    def __init__(self, words: int, size: int = 64) -> None:
        super().__init__()
        self.words = nn.Embedding(words, size, padding_idx=0)

    def forward(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        return self.words(first).sum(1), self.words(second).sum(1)


def auc(outputs: Any, targets: Any) -> float:
    """How well the mean cosine over the slots tells the outcomes apart."""
    if isinstance(targets, Mapping):
        outputs, targets = {"0": outputs, "1": targets["embeddings"]}, targets["outcomes"]
    cosines = functional.cosine_similarity(outputs["0"], outputs["1"], dim=-1)
    return roc_auc_score(targets > 0, cosines.view(len(targets), -1).mean(1))
