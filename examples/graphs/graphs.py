"""Tells generated rings from trees with torch_geometric. Its `Batch` reaches the model whole."""

import torch
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GIN, global_mean_pool
from torch_geometric.utils import to_undirected


def graphs(count: int = 200) -> list[Data]:
    made = []
    for number in range(count):
        nodes = torch.arange(int(torch.randint(6, 20, ())))
        neighbours = nodes.roll(1) if number % 2 else (torch.rand(len(nodes)) * nodes).long()
        edges = to_undirected(torch.stack([nodes, neighbours]))
        made.append(Data(x=1 + torch.randn(len(nodes), 4) / 4, edge_index=edges, y=torch.tensor([number % 2])))
    return made


def collate(items: list[Data]) -> tuple[Batch, torch.Tensor]:
    batch = Batch.from_data_list(items)
    return batch, batch.y


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body, self.head = GIN(4, 32, num_layers=3, dropout=0.1), nn.Linear(32, 2)

    def forward(self, batch: Batch) -> torch.Tensor:
        return self.head(global_mean_pool(self.body(batch.x, batch.edge_index), batch.batch))
