# Learns to draw the built-in digits. It leaves a picture of its samples in the run folder.
data: {path: builtin:digits, targets: []}
model: gan.py:Gan
phases:
  - {name: critic, layers: [critic], loss: gan.py:critic_loss, optimizer: {name: adam, lr: 1e-3, betas: [0.5, 0.99]}}
  - name: generator
    layers: [generator]
    loss: gan.py:generator_loss
    optimizer: {name: adam, lr: 1e-3, betas: [0.5, 0.99]}
metrics: [{name: gan.py:told_apart, better: lower}]
train: {epochs: 200, batch_size: 64, ema: 0.99}
evaluation: {every: 20}
logging: {every_steps: 50}
callbacks: [gan.py:save_samples]
