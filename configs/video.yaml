# Multi-label video with a predictive-corrective model, on generated clips. See docs/sequences.md.
#   parallel-trainer sweep configs/video.yaml
#   parallel-trainer predict RUN NEW_FRAMES --output scores.csv
# For your own frames/<video>/frame0001.png, and labels of (frames, labels) for each video:
#   --set data.path=/path/to/frames --set sequences.labels=/path/to/labels.h5
data: {path: builtin:clips}
sequences:
  length: 4
  crop: 14
  flip: true
  pixel_mean: [64, 64, 64]
  reinitialise_every: 2
model: {name: recipes/video.py:Corrective}  # or recipes/video.py:single_frame, with sequences.per_step
sampler: {name: balanced, background_weight: 1}
metrics: [interpolated_map]
split: {folds: 4}  # whole videos
train: {epochs: 6, epoch_size: 25, batch_size: 16}
optimizer: {name: sgd, momentum: 0.9, weight_decay: 5e-4, clip_value: 5}
schedule:
  name: starts  # each start empties the momentum
  starts: [{epoch: 1, lr: 0.05}, {epoch: 5, lr: 0.005}]
layers:
  - {type: Linear, index: -1, parameters: bias, lr_factor: 2}
