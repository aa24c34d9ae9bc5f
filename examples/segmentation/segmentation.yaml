# Segmentation of generated shapes, with each patient on one side of every split.
data: {dataset: segmentation.py:Scans, path: patients.csv, groups: patient, id: scan, task: classification}
model: segmentation.py:build
loss: dice
metrics: [dice]  # computed row by row, in the workers
train: {epochs: 12, batch_size: 12, ema: 0.8}
evaluation: {shard_size: 4, outputs: false}  # the maps are fingerprinted, and not kept
optimizer: {name: adam, lr: 0.01}
