# A classifier on an endless stream, on the built-in digits. See docs/optimisation.md.
#   parallel-trainer train configs/chunks.yaml
#   parallel-trainer test RUN --epoch 4
# For photographs in class folders: --set data.path=/path/to/images --set data.transform=flip_and_crop
data:
  path: builtin:digits
  normalize: standard  # per channel
  # Digits are 8 pixels wide and must not be mirrored. The defaults flip, and pad by 4.
  transform: {name: flip_and_crop, args: {flip: false, padding: 1}}
model: {name: resnet, args: {channels: [16, 32]}}
metrics: [{name: top_k_error, args: {k: 1}, label: top-1 error}]
train:
  epochs: 8
  epoch_size: 10  # batches; the stream reshuffles when the data runs out, and keeps its place between epochs
  batch_size: 256
  metrics: true   # the error of the training pass too
optimizer: {name: sgd, lr: 0.1, momentum: 0.9, nesterov: true, weight_decay: 1e-4}
schedule: {name: fractions, fractions: [0.5, 0.75], gamma: 0.1}
checkpoint: {snapshot_every: 1}
