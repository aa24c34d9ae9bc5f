data: {dataset: "images.py:Digits"}
fit: images.py:fit
split: {folds: 3}
