# k-fold training that backs off when it stalls. See docs/optimisation.md.
#   parallel-trainer sweep configs/regimes.yaml [--strategy 1] [--patience 3]
# For your own inputs (N, I, E), target embeddings (N, K, E) and outcomes (±1), with K as `slots`:
#   --set 'data={path: /path/to/pairs.npz, inputs: x, targets: {embeddings: e, outcomes: y}}'
data: {dataset: recipes/embeddings.py:Generated}
model:
  name: towers
  args: {hidden: 32, slots: 2, dropout: 0.1, gated: true}
  init: {name: uniform, bound: 0.08}
loss: {name: cosine_embedding, args: {margin: 0.25}}
metrics: [{name: recipes/embeddings.py:auc, better: higher}]
# As in the original method, the held-out fold steers (inner: 0), so its scores are optimistic. Report the test set's.
split: {kind: kfold, folds: 10, inner: 0, test: 0.1}
train: {epochs: 200, batch_size: 64, batches_per_round: 4}  # four gradients at the same weights, then four steps
strategy: 3  # Nesterov SGD at 0.1, then three slower regimes, each from the best epoch so far
optimizer: {clip_value: 5}
early_stopping: {patience: 5}
evaluation: {report: best}
