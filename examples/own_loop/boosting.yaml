data: {path: "builtin:digits"}
fit: boosting.py:fit
split: {folds: 3}
