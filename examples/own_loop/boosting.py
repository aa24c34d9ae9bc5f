"""Gradient boosting, stopped on rows that are set aside from the fold's own."""

import lightgbm


def fit(fold, leaves=15):
    train, valid = fold.train.split(0.15)
    settings = {"objective": "multiclass", "num_class": len(fold.classes), "num_leaves": leaves, "verbose": -1}
    settings |= {"feature_fraction": 0.5, "seed": fold.seed, "num_threads": 1, "force_row_wise": True}
    sets = [lightgbm.Dataset(rows.inputs.reshape(len(rows), -1), rows.targets) for rows in (train, valid)]

    def log(state):
        fold.log(val_loss=state.evaluation_result_list[0][2])

    booster = lightgbm.train(settings, sets[0], 300, sets[1:], callbacks=[lightgbm.early_stopping(10), log])
    return lambda images: booster.predict(images.reshape(len(images), -1))
