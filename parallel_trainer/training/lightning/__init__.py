"""Trains a LightningModule by its own steps. Nothing here imports Lightning."""
