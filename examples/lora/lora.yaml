# Trains adapters on made-up reviews. For real ones: --set data.dataset.args.path=/path/to/cr.npz
#   parallel-trainer export RUN --format huggingface --output adapters
data: {dataset: ../text/text.py:reviews, collate: ../text/text.py:Tokenize}
model: {name: lora.py:build, output: logits}
train: {epochs: 2, batch_size: 24}
evaluation: {shard_size: 32}
optimizer: {name: adamw, lr: 3e-3}
schedule: {name: linear, warmup: 0.1}
checkpoint: {frozen_once: true}
