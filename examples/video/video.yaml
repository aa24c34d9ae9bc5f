# Fine-tunes a pretrained ResNet-18 on generated clips. For your own frames and labels:
#   --set data.path=/path/to/frames --set sequences.labels=/path/to/labels.h5
# As a predictive-corrective model:
#   --set model.name=video.py:Corrective --set "sequences={length: 2, reinitialise_every: 2, flip: true}"
data: {path: builtin:clips, normalize: standard}
sequences: {per_step: true, flip: true}
model: {name: video.py:single_frame, frozen: [stem], eval_mode: [stem]}
metrics: [interpolated_map]
train: {epochs: 3, epoch_size: 35, batch_size: 16}
evaluation: {every: 3, shard_size: 32}
optimizer: {name: adamw, lr: 1e-3}
schedule: {name: cosine, warmup: 0.1}
