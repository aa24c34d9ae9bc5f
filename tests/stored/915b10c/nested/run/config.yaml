data:
  dataset:
    name: rows.py:Rows
    args:
      path: data.npz
model: net.py:Net
split:
  folds: 2
  nested: 2
train:
  epochs: 2
  batch_size: 8
  shard_size: 4
optimizer:
  name: sgd
  lr: 0.05
  momentum: 0.9
grid:
  optimizer.lr:
  - 0.02
  - 0.1
