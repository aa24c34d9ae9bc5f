# Fine-tunes a small BERT on made-up reviews. For real ones: --set data.dataset.args.path=/path/to/cr.npz
data: {dataset: text.py:reviews, collate: text.py:Tokenize}
model: {name: text.py:build, output: logits}
train: {epochs: 2, batch_size: 24}
evaluation: {shard_size: 32}
optimizer: {name: adamw, lr: 1e-4, weight_decay: 0.01, clip_norm: 1}
schedule: {name: linear, warmup: 0.1}
layers:
  - {parameters: bias, decay_factor: 0}
  - {type: LayerNorm, decay_factor: 0}
  - {name: bert.embeddings, train_from_epoch: 2}
