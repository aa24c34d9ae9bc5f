"""A LightningModule as its author wrote it. Run as a script, it is trained by Lightning too, and the two compared."""

import tempfile
from pathlib import Path

import h5py
import lightning
import torch
import torchmetrics
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import parallel_trainer as pt


class Classifier(lightning.LightningModule):
    def __init__(self, hidden: int = 32, dropout: float = 0.1, lr: float = 0.02) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(64, hidden), nn.GELU(), nn.Dropout(dropout), nn.Linear(hidden, 10))
        self.f1 = torchmetrics.F1Score("multiclass", num_classes=10, average="macro")
        self.auroc = torchmetrics.AUROC("multiclass", num_classes=10)
        self.pearson = torchmetrics.PearsonCorrCoef()

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images / 16)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        images, digits = batch
        loss = nn.functional.cross_entropy(self(images), digits, label_smoothing=0.1 / (1 + self.current_epoch))
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        images, digits = batch
        logits = self(images)
        self.f1(logits, digits)
        self.auroc.update(logits, digits)
        self.pearson.update(logits.softmax(1) @ torch.arange(10).to(logits), digits.to(logits))
        self.log("val_loss", nn.functional.cross_entropy(logits, digits), prog_bar=True)
        self.log_dict({"val_f1": self.f1, "val_auroc": self.auroc, "val_pearson": self.pearson})

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}


def digits() -> TensorDataset:
    return TensorDataset(*map(torch.tensor, load_digits(return_X_y=True)))


def compare_with_lightning(folder: Path) -> None:
    """In float64, in order and without dropout: on three shards here, and on whole batches there."""
    model, data = Classifier(dropout=0).double(), digits()
    torch.save(model.state_dict(), folder / "start.pt")
    exact = {"train.precision": "float64", "train.shuffle": False, "model.args.dropout": 0}
    config = Path(__file__).with_name("lightning.yaml")
    run = pt.train(config, set=exact | {"warm_start.path": folder / "start.pt"}, out=folder / "run", progress=False)
    with h5py.File(run.run / "splits.h5") as splits:
        loaders = [DataLoader(Subset(data, splits["fold-1"][side][()]), 64) for side in ("train", "held_out")]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=5, precision="64-true", gradient_clip_val=1, **quiet)
    trainer.fit(model, *loaders)
    (fold,) = run.folds
    ours = load_file(fold.weights)
    weights = max((ours[name] - value).abs().max().item() for name, value in model.state_dict().items())
    names = "val_loss", "val_f1", "val_auroc", "val_pearson"
    figures = max(abs(fold.metrics[f"log/{name}"] - trainer.callback_metrics[name].item()) for name in names)
    print(f"lightning: the weights lie within {weights:.1e} of its own Trainer's, and the figures within {figures:.1e}")
    if not (weights < 1e-10 and figures < 1e-6):  # torchmetrics computes in float32
        raise SystemExit(1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        compare_with_lightning(Path(scratch))
