# Kim (2014), CNN-rand, on Hu and Liu's customer reviews (CR). See docs/results.md.
#   parallel-trainer sweep configs/reviews/cnn_rand.yaml --set data.path=/path/to/cr.npz
data: {path: cr.npz}  # x: token ids, padded at the end with 0; y: 0 or 1
model: {name: sentence_cnn.py:SentenceCnn, args: {words: 5340}}
metrics: [accuracy]
split: {kind: stratified, folds: 10, inner: 0.1}
train: {epochs: 25, batch_size: 50}
evaluation: {monitor: accuracy, report: best, shard_size: 50}
optimizer:
  name: adadelta
  rho: 0.95
  eps: 1e-6
  constraint: {name: sentence_cnn.py:cap_output_rows, args: {norm: 3}}
