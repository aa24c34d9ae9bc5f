import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        table = (torch.arange(2**18) % 7 - 3).view(-1, 8) / 4  # 1 MiB, exact on any CPU
        self.base = nn.Embedding.from_pretrained(table, freeze=True)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(torch.tanh(x @ self.base.weight[:4]))
