# The built-in experiment: the 1,797 handwritten digits, of 8×8 pixels, that ship with scikit-learn.
seed: 1
data:
  path: builtin:digits
  normalize: standard
model:
  name: cnn
  args: {channels: [32, 64], dropout: 0.25}
metrics: [accuracy]
split: {kind: stratified, folds: 5}
train: {epochs: 20, batch_size: 128, shard_size: 16}  # it is cut to show 8 workers; so small a model is faster whole
optimizer: {name: adamw, lr: 0.002}
