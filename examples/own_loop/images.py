"""Your own loop over a Dataset, with augmentation, a DataLoader's workers, a progress bar and early stopping."""

import copy
import random

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm


class Digits(Dataset):
    def __init__(self, training: bool) -> None:
        digits = load_digits()
        self.images, self.targets = torch.tensor(digits.images).float()[:, None] / 16, digits.target
        self.training = training

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        image = self.images[row]
        if self.training:
            image = image.roll(random.randint(-1, 1), -1) + 0.05 * torch.randn_like(image)
        return image, self.targets[row]


def fit(fold, lr=3e-3):
    train, valid = fold.train.split(0.15)  # the items of `valid` are those for evaluation
    loader = DataLoader(train.inputs, 64, shuffle=True, num_workers=2)
    layers = nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2), nn.Linear(576, 10)
    model = nn.Sequential(*layers).to(fold.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, epochs=8, steps_per_epoch=len(loader))
    best_loss = float("inf")
    for _ in tqdm(fold.epochs(8, model, optimizer, scheduler)):
        model.train()
        for x, y in loader:
            loss = functional.cross_entropy(model(x.to(fold.device)), y.to(fold.device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            fold.log(loss=loss)
        with torch.no_grad():
            x, y = next(iter(DataLoader(valid.inputs, len(valid))))
            val_loss = functional.cross_entropy(model.eval()(x.to(fold.device)).cpu(), y).item()
        fold.log(val_loss=val_loss)
        if val_loss < best_loss:
            best_loss, best = val_loss, copy.deepcopy(model.state_dict())
    model.load_state_dict(best)
    return model
