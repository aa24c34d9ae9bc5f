# A table with row weights and ids. `python examples/table/table.py` writes the tables, and then a submission.
data: {path: train.csv, targets: claim, weights: exposure, id: policy, normalize: standard}
model: {name: mlp, args: {hidden: [16], dropout: 0.1}}
metrics: [roc_auc, log_loss]  # weighted, as the loss is
train: {epochs: 10, batch_size: 48}
optimizer: {lr: 0.005}
