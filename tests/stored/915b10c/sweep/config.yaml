data:
  path: data.csv
  targets: species
  id: name
  normalize: standard
model: net.py:Net
split:
  folds: 2
  test: 0.25
train:
  epochs: 2
  batch_size: 8
  shard_size: 4
optimizer:
  name: sgd
  lr: 0.05
  momentum: 0.9
checkpoint:
  snapshot_every: 1
grid:
  optimizer.lr:
  - 0.02
  - 0.1
