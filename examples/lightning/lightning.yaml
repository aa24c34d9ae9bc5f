data: {dataset: classifier.py:digits}
model: {name: classifier.py:Classifier, lightning: true}
metrics: [accuracy]  # of its forward. What it logs is reported in any case
train: {epochs: 5, batch_size: 64}
evaluation: {shard_size: 100}
optimizer: {clip_norm: 1}  # as gradient_clip_val
