"""Kim's convolutional sentence classifier, with random word vectors."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class SentenceCnn(nn.Module):
    def __init__(self, words: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, 300, padding_idx=0)
        nn.init.uniform_(self.embedding.weight[1:], -0.25, 0.25)
        self.convolutions = nn.ModuleList(nn.Conv1d(300, 100, width) for width in (3, 4, 5))
        self.dropout = nn.Dropout(0.5)
        self.output = nn.Linear(300, 2)

    def forward(self, tokens: Tensor) -> Tensor:
        # Five pads after the longest sentence make one window of padding alone; more would not move the maximum.
        longest = int(tokens.count_nonzero(dim=1).max())
        vectors = self.embedding(functional.pad(tokens[:, :longest], (4, 5))).transpose(1, 2)
        features = [convolution(vectors).max(dim=2).values.relu() for convolution in self.convolutions]
        return self.output(self.dropout(torch.cat(features, dim=1)))


def cap_output_rows(model: SentenceCnn, norm: float) -> None:
    model.output.weight.renorm_(2, 0, norm)
