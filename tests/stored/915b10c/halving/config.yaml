data:
  path: data.npz
model:
  name: mlp
  args:
    hidden:
    - 4
    dropout: 0.25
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
search:
  trials: 3
  space:
    optimizer.lr:
      log_uniform:
      - 0.01
      - 0.3
pruning:
  name: halving
  factor: 2
  min_epochs: 1
evaluation:
  rank_by: loss
