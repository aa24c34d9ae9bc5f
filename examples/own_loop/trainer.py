"""Lightning's own Trainer, with its checkpoints and its early stopping."""

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self, lr: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))

    def forward(self, x):
        return self.layers(x / 16)

    def training_step(self, batch):
        return functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", functional.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


def loader(rows, **options):
    return DataLoader(TensorDataset(torch.tensor(rows.inputs).float(), torch.tensor(rows.targets)), 64, **options)


def fit(fold, lr=1e-2):
    train, valid = fold.train.split(0.15)
    saver = ModelCheckpoint(monitor="val_loss")
    trainer = lightning.Trainer(
        accelerator=fold.device.type,
        devices=[fold.device.index] if fold.device.type == "cuda" else 1,
        max_epochs=15,
        callbacks=[saver, EarlyStopping("val_loss")],
        default_root_dir=fold.dir,
    )
    trainer.fit(Classifier(lr), loader(train, shuffle=True), loader(valid))
    return Classifier.load_from_checkpoint(saver.best_model_path)
