"""Modules in Lightning's form, on a base with the little of a LightningModule that they use.

`make examples` compares the trainer with Lightning itself.
"""

import torch
from torch import nn
from torch.nn import functional


class Base(nn.Module):
    automatic_optimization = True

    def log_dict(self, *args, **kwargs):
        raise AssertionError("the trainer takes this over")

    log = log_dict


class HitRate(nn.Module):
    """Keeps its counts as a metric of torchmetrics does."""

    def __init__(self):
        super().__init__()
        self._reductions = dict.fromkeys(("hits", "guesses"), torch.sum)

    @property
    def metric_state(self):
        return {name: getattr(self, name) for name in self._reductions}

    def reset(self):
        self.hits = self.guesses = torch.tensor(0)

    def update(self, logits, y):
        guessed = logits.argmax(1) == 1
        self.hits, self.guesses = self.hits + (guessed & (y == 1)).sum().cpu(), self.guesses + guessed.sum().cpu()

    def merge_state(self, state):
        raise NotImplementedError  # as for any metric whose full_state_update is not false

    def compute(self):
        return self.hits / self.guesses


class Classifier(Base):
    def __init__(self, noisy=True, plateau=False):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), *[nn.BatchNorm1d(8), nn.Dropout(0.2)] * noisy, nn.Tanh())
        self.head, self.precision, self.plateau = nn.Linear(8, 3), HitRate(), plateau

    def forward(self, x):
        return self.head(self.body(x))

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = functional.cross_entropy(self(x), y) * (1 + self.trainer.global_step / 10 + batch_idx % 2)
        self.log("train_loss", loss, prog_bar=True)
        return {"loss": loss}

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.precision.update(logits, batch[1])
        self.log_dict({"val_loss": functional.cross_entropy(logits, batch[1]), "precision": self.precision})
        self.log("epoch", self.trainer.current_epoch)

    def configure_optimizers(self):
        groups = [{"params": self.body.parameters()}, {"params": self.head.parameters(), "lr": 0.03}]
        optimizer, schedulers = torch.optim.AdamW(groups, lr=0.01), torch.optim.lr_scheduler
        if self.plateau:
            scheduler = schedulers.ReduceLROnPlateau(optimizer, "max", patience=0)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}
        cosine = schedulers.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cosine, "interval": "step"}, schedulers.StepLR(optimizer, 1, 0.5)]


class Hooked(Classifier):
    def on_train_epoch_end(self):
        pass

    def train_dataloader(self):
        pass

    def validation_step(self, batch):
        self.log("largest", batch[0].max(), reduce_fx="max")


class PartlyInEval(Classifier):
    def __init__(self):
        super().__init__()
        self.body[1].eval()


class Manual(Classifier):
    automatic_optimization = False


class TwoOptimizers(Classifier):
    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters()) for part in (self.body, self.head)]


class Autoencoder(Base):
    """Has no forward, and takes batches that are dicts."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 2), nn.Linear(2, 6))

    def training_step(self, batch):
        return functional.mse_loss(self.layers(batch["values"]), batch["values"])

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=2)


def records():
    return [{"values": row, "name": f"row {at}"} for at, row in enumerate(torch.randn(48, 6))]
