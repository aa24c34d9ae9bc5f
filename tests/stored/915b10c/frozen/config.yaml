data:
  path: data.npz
model: net.py:Net
split:
  folds: 2
train:
  epochs: 2
  batch_size: 8
  shard_size: 4
optimizer:
  name: sgd
  lr: 0.05
  momentum: 0.9
checkpoint:
  frozen_once: true
