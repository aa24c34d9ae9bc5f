data:
  path: data.npz
  normalize: standard
model: net.py:build
split:
  folds: 2
  test: 0.2
train:
  epochs: 3
  batch_size: 16
  shard_size: 4
evaluation:
  shard_size: 8
optimizer:
  name: sgd
  lr: 0.05
  momentum: 0.9
