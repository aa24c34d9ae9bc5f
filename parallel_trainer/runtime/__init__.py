"""From raw rows and a saved model to predictions: what `predict`, the estimators and every export run.

It imports nothing of this project but `support`, and needs only PyTorch, NumPy and safetensors.
"""
