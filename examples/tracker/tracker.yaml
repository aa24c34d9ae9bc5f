# The built-in digits, logged to MLflow's folder `mlruns`.
data: {path: builtin:digits, normalize: standard}
model: {name: mlp, args: {hidden: [64], dropout: 0.1}}
train: {epochs: 5, batch_size: 96}
callbacks: [tracker.py:ToMlflow]
