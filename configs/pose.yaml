# A pose trainer and tester, on generated figures. See docs/optimisation.md.
#   parallel-trainer train configs/pose.yaml
#   parallel-trainer test RUN --epoch 3
# For your own grey images (N, H, W) and joints (N, J, 2), as x and y in pixels:
#   --set 'data={path: /path/to/poses.npz, inputs: {image: x}, targets: {joints: y}, normalize: standard}'
data: {dataset: recipes/pose.py:Generated}
model: {name: recipes/pose.py:Heatmaps, args: {joints: 4}}
loss: {name: model, args: {targets_as: targets}}  # named losses in training, a dict of predictions in evaluation
metrics: [mpjpe]  # or your own evaluate(outputs, targets), which returns named figures
split: {kind: kfold, folds: 5, test: 0.1}
train: {epochs: 12, batch_size: 8, drop_last: true}
evaluation: {monitor: mpjpe}
optimizer: {name: adam, lr: 1e-4}
schedule: {name: milestones, milestones: [10, 12], gamma: 0.1}
checkpoint: {snapshot_every: 1}
