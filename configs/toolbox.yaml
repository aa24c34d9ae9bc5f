# Caffe-style optimisation, on the built-in digits. See docs/optimisation.md.
#   parallel-trainer sweep configs/toolbox.yaml [--set schedule=sched_6x1e-2_8x1e-3]
# For your own images: --set data.path=/path/to/mnist.npz
data: {path: builtin:digits, normalize: standard}
model:
  name: cnn
  args: {channels: [16, 32], batch_norm: false}
  init: he
train: {epochs: 8, batch_size: 64}
optimizer:
  name: caffe_sgd
  lr: 0.01
  momentum: 0.9
  weight_decay: 5e-4
  caffe_biases: true     # biases learn twice as fast, and do not decay
  decay_until_epoch: 6
  average_from_epoch: 7  # what is evaluated and saved from then on is the running mean of the weights
schedule: {name: inv, gamma: 1e-3}
layers:
  - {type: Linear, init: {name: gauss, std: 0.01}}
  - {type: Conv2d, index: 1, parameters: weight, decay_factor: 0.5}
