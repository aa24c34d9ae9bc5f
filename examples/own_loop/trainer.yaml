data: {path: "builtin:digits"}
fit: trainer.py:fit
split: {folds: 3}
