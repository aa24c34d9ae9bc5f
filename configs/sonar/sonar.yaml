# Gorman and Sejnowski (1988): mines against rocks, with 0 to 24 hidden units. See docs/results.md.
# Save UCI's sonar.all-data beside this file as sonar.csv, and then:
#   parallel-trainer sweep configs/sonar/sonar.yaml
data: {path: sonar.csv, targets: 61}  # no header: 60 numbers, and then M or R
model: {name: network.py:build, args: {hidden: 12}}
loss: network.py:squared_error
metrics: [accuracy]
split: {kind: kfold, folds: 13}
# The paper gives no batch size. The sweep's 780 folds feed the workers, so batches stay whole.
train: {epochs: 300, batch_size: 8}
evaluation: {every: 300}
optimizer: {name: sgd, lr: 2.0}
grid:
  model.args.hidden: [0, 2, 3, 6, 12, 24]
  seed: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
