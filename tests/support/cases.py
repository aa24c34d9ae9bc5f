"""Small experiments that cover the features between them: for each, its data and its settings."""

import h5py
import numpy as np

from tests.support.lab import blobs, part

LONG = {"train": {"epochs": 13, "batch_size": 16, "shard_size": 2}}  # 104 steps on 128 rows
IMAGES, SEQUENCES = blobs(192, (1, 6, 6)), blobs(192, (5, 6))
TOKENS = {"x": np.random.default_rng(0).integers(7, size=(96, 5)), "y": np.arange(96) % 7}
VALUES = {"x": blobs()["x"], "y": blobs()["x"][:, :2] * 1.5}
_TIMES = np.ceil(3 * np.exp(-blobs()["x"][:, 0] / 2))  # with ties
SURVIVAL = {"x": blobs()["x"], "time": _TIMES, "event": (np.arange(96) % 4 > 0).astype(np.int64)}

CONTRASTIVE = {
    "data.targets": [],
    "model": {"name": part("methods:TwoTowers")},
    "loss": {"name": part("methods:info_nce"), "whole_batch": True},
}
COX = {"data.targets": ["time", "event"], "model": {"name": part("methods:net"), "args": {"outputs": 1}}, "loss": "cox"}
GAN = {
    "model": {"name": part("methods:Gan")},
    "optimizer": {},
    "phases": [
        {
            "name": "critic",
            "layers": ["critic"],
            "loss": part("methods:critic_loss"),
            "optimizer": {"name": "adam", "lr": 0.02, "constraint": part("methods:clip_critic")},
        },
        {
            "name": "generator",
            "layers": ["generator"],
            "loss": part("methods:generator_loss"),
            "optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.5, "clip_norm": 0.1},
            "every": 3,
        },
    ],
}
SAM = {
    "model": {"name": part("methods:net")},
    "optimizer": {
        "name": part("methods:Sam"),
        "args": {"base_optimizer": "torch.optim:SGD", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01},
    },
}
LIGHTNING = {"model": {"name": part("lit:Classifier"), "lightning": True}, "optimizer": {"clip_norm": 1.0}}

# Each has dropout and BatchNorm.
METHODS = {
    "a contrastive loss": (None, CONTRASTIVE | {"logging.every_steps": 1}),
    "cox": (SURVIVAL, COX | {"train.batches_per_round": 2}),
    "a gan": (None, GAN | {"logging.every_steps": 3, "schedule": "cosine"}),
    "sam": (None, SAM),
    "a LightningModule": (None, LIGHTNING | {"metrics": ["accuracy"]}),
    "a frozen base, a loss with parameters, two optimizers": (
        None,
        {
            "model": part("methods:Adapted"),
            "loss": part("methods:ArcFace"),
            "layers": [{"name": "loss/*", "optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.9}}],
            "train.ema": 0.5,
        },
    ),
}


FEATURES = {
    f"{name}, {batches} a round": (data, {**LONG, "model": part(model), "train.batches_per_round": batches})
    for name, model, data in [
        ("cnn", "models:cnn", IMAGES),
        ("lstm", "models:Lstm", SEQUENCES),
        ("transformer", "models:Transformer", SEQUENCES),
    ]
    for batches in (1, 4)
} | {
    "portable cnn": (IMAGES, {"model": part("models:cnn"), "train.portable": True, "train.epochs": 1}),
    "portable transformer": (SEQUENCES, {"model": part("models:Transformer"), "train.portable": True}),
    "BatchNorm by shard": (None, {"model": part("models:normed"), "train.batch_norm": "shard"}),
    "noise and sleeps": (blobs(192), {**LONG, "model": part("models:Noisy")}),
    "built-in cnn, normalised": (IMAGES, {"model": "cnn", "data.normalize": "standard"}),
    "built-in resnet": (IMAGES, {"model": {"name": "resnet", "args": {"channels": [4, 8]}}, "train.epochs": 1}),
    "uneven shards": (blobs(100), {"train": {"epochs": 2, "batch_size": 23, "shard_size": 3, "batches_per_round": 2}}),
    "float64, in order": (None, {"train.precision": "float64", "train.shuffle": False, "train.drop_last": True}),
    "bfloat16": (IMAGES, {"model": part("models:cnn"), "train.precision": "bfloat16", "train.epochs": 1}),
    "sgd, clipped": (
        None,
        {"optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.9, "clip_norm": 0.5, "clip_value": 0.2}},
    ),
    "adamw, cosine": (None, {"optimizer": {"amsgrad": True}, "schedule": {"name": "cosine", "warmup": 0.2}}),
    "adadelta, constrained": (None, {"optimizer": {"name": "adadelta", "constraint": part("models:cap_rows")}}),
    "class weights": (
        None,
        {"loss": {"name": "cross_entropy", "args": {"weight": [1, 2, 0.3], "label_smoothing": 0.1}}},
    ),
    "regression": (VALUES, {"loss": "l1", "metrics": ["rmse", "r2"]}),
    "several labels": ({**VALUES, "y": VALUES["y"] > 0}, {"metrics": ["f1", "log_loss"]}),
    "named losses": (None, {"model": part("models:Named"), "loss": part("objectives:named"), "metrics": []}),
    "own metric": (None, {"metrics": [part("objectives:margins")]}),
    "missing gradients": (
        {**blobs(), "x": blobs()["x"] + 200 * (np.arange(96) % 17 == 0)[:, None]},
        {"model": part("models:Heads")},
    ),
    "tied weights": (TOKENS, {"model": {"name": part("models:Tokens"), "args": {"tied": True}}}),
    "sparse embedding": (TOKENS, {"model": {"name": part("models:Tokens"), "args": {"sparse": True}}}),
    "lazy layers": (None, {"model": part("models:lazy")}),
    "parametrized": (None, {"model": part("models:parametrized")}),
    "complex weights": (None, {"model": part("models:Spectral")}),
    "buffers and set_epoch": (None, {"model": part("models:Stateful"), "train.batches_per_round": 2}),
    "transform": (None, {"data.transform": part("pipelines:jitter")}),
    "transform with its own generator": (None, {"data.transform": part("pipelines:OwnGenerator")}),
    "dataset": (None, {"data": {"dataset": part("pipelines:Points")}}),
    "keyword inputs": (
        None,
        {"data.collate": part("pipelines:as_keywords"), "model": {"name": part("models:Named"), "output": "logits"}},
    ),
    "ragged outputs": (
        None,
        {
            "data": {"dataset": part("pipelines:Sentences"), "collate": part("pipelines:pad")},
            "model": part("models:PerToken"),
            "loss": "cross_entropy",
            "metrics": [],
            "evaluation.shard_size": 2,
        },
    ),
    "read ahead from disk": (
        None,
        {"data": {"path": "data.h5", "preload": False}, "data.transform": part("pipelines:jitter")},
    ),
    "best epoch, inner and test splits": (
        None,
        {
            "split": {"folds": 3, "inner": 0.2, "test": 0.1},
            "train.epochs": 9,
            "optimizer.lr": 0.3,
            "evaluation.report": "best",
            "early_stopping.patience": 2,
        },
    ),
    "row weights": ({**blobs(), "w": np.arange(96) % 5}, {"data.weights": "w", "metrics": ["accuracy", "f1"]}),
    "moving average, unfreezing": (None, {"train.ema": 0.9, "layers": [{"name": "0", "train_from_epoch": 2}]}),
    "layer rules, initialisers, ties": (
        None,
        {
            "model": {"name": part("models:deep"), "init": "he", "tie": [["3", "4"]], "dropout": 0.3},
            "layers": [{"type": "Linear", "index": -1, "lr_factor": 3, "init": {"name": "gauss", "std": 0.01}}],
            "optimizer": {"name": "sgd", "lr": 0.01, "weight_decay": 0.1, "caffe_biases": True},
        },
    ),
    "endless stream, augmented, with training metrics": (
        IMAGES,
        {"train.epoch_size": 11, "train.metrics": True, "data.transform": "flip_and_crop"},
    ),
    "balanced sampler": (None, {"sampler": "balanced"}),
    "sampler with replacement": (None, {"sampler": {"name": "permuted", "replacement": True}}),
    "the model's own losses": (
        None,
        {"model": part("models:OwnLosses"), "loss": {"name": "model", "args": {"targets_as": "targets"}}},
    ),
    "towers": (
        {"x": SEQUENCES["x"], "e": SEQUENCES["x"][:, :2], "y": SEQUENCES["y"] % 2},
        {
            "data.targets": {"embeddings": "e", "outcomes": "y"},
            "model": {"name": "towers", "args": {"hidden": 4, "slots": 2, "dropout": 0.2, "gated": True}},
            "loss": "cosine_embedding",
            "train.epochs": 1,
        },
    ),
    "dice, per row, no outputs kept": (
        {"x": IMAGES["x"][:96], "y": np.digitize(IMAGES["x"][:96, 0], [-1, 1])},
        {"model": part("models:segmenter"), "loss": "dice", "evaluation.outputs": False, "evaluation.max_shards": 2},
    ),
    "warm start, frozen layer": (None, {"warm_start.path": "earlier", "model.frozen": ["0"]}),
}

CASES = (
    FEATURES
    | METHODS
    | {
        "a mask of booleans": (
            blobs(96, (5, 6)) | {"padding": np.arange(5) > np.arange(96)[:, None] % 3},
            {
                "model": part("traps:Attending"),
                "data.inputs": ["x", "padding"],
                "data.input_types": {"padding": "bool"},
            },
        ),
        "cross-entropy on masks": (
            {"x": IMAGES["x"][:96], "y": np.digitize(IMAGES["x"][:96, 0], [-1, 1])},
            {"model": part("models:segmenter"), "loss": "torch.nn:CrossEntropyLoss", "data.task": "classification"},
        ),
        "built-in cnn on volumes": (blobs(96, (1, 4, 4, 4)), {"model": {"name": "cnn", "args": {"channels": [2]}}}),
        "built-in gru, padded": (
            blobs(96, (5, 6)) | {"lengths": np.arange(96) % 4 + 1},
            {"model": {"name": "gru", "args": {"hidden": 4}}, "data.inputs": ["x", "lengths"]},
        ),
        "shards without a valid target": (
            blobs() | {"y": np.where(np.arange(96) % 4, 0, np.arange(96) % 3)},
            {"model": part("models:normed"), "loss": part("objectives:masked_mean"), "train.shard_size": 2},
        ),
        "classes last": (
            {"x": TOKENS["x"], "y": TOKENS["x"] % 4},
            {"model": part("traps:tagger"), "loss": part("traps:tag_loss"), "data.task": "classification"},
        ),
        "torch's binary loss, and a corrected mask": (
            blobs(96, (5, 6), classes=2) | {"padding": np.arange(5) > np.arange(96)[:, None] % 3},
            {
                "model": {"name": part("traps:Filling"), "args": {"outputs": 1}},
                "data.inputs": ["x", "padding"],
                "loss": "torch.nn:BCEWithLogitsLoss",
            },
        ),
        "missing targets and copied rows": (
            {"x": np.tile(VALUES["x"][:48], (2, 1)), "y": np.where(VALUES["y"] > 2, np.nan, VALUES["y"])},
            {"data.normalize_targets": "standard", "evaluation.report": "best"},
        ),
        "fitted preprocessing, stratified on a number": (
            blobs() | {"age": np.arange(96.0)},
            {"data.preprocess": part("steps:Centred"), "split.stratify": "age", "evaluation.report": "best"},
        ),
        "test-time augmentation, shuffled targets": (
            None,
            {"evaluation.augment": {"name": part("pipelines:OwnGenerator"), "times": 2}, "data.permute_targets": 1},
        ),
        "a bag": (None, {"split.bag": 3, "train.epochs": 4, "optimizer.lr": 0.3, "early_stopping.patience": 1}),
        "the model for tables": (
            VALUES,
            {"model": {"name": "table", "args": {"hidden": [8], "dropout": 0.1}}, "split.bag": 2},
        ),
        "frozen statistics": (None, {"model": {"name": part("traps:Backbone"), "frozen": ["body"]}}),
        "a LightningModule with a layer in eval mode": (None, LIGHTNING | {"model.name": part("lit:PartlyInEval")}),
        "extra state": (None, {"model": part("traps:Tempered")}),
        "complex128": (None, {"model": part("traps:Spectral"), "train.precision": "float64"}),
        "a sparse buffer": (None, {"model": part("traps:Graph")}),
        "scripted": (None, {"model": {"name": part("traps:scripted"), "args": {"norm": True}}, "train.shard_size": 16}),
        "observers": (None, {"model": part("traps:quantized"), "train.shard_size": 16}),
        "a module in eval mode": (None, {"model": {"name": part("traps:Distilled"), "eval_mode": ["teacher"]}}),
        "generators in a dataset": (None, {"data": {"dataset": part("traps:Augmented")}}),
        "an optimizer with modes": (None, {"optimizer": {"name": part("traps:TwoModes"), "lr": 0.1}}),
        "sparse adam": (
            TOKENS | {"y": TOKENS["y"] % 3},
            {"model": part("traps:bag"), "optimizer": "torch.optim:SparseAdam"},
        ),
        "signs as they are": (
            blobs() | {"y": np.arange(96) % 2 * 2 - 1},
            {
                "model": {"name": part("traps:ending_in"), "args": {"end": "nothing", "outputs": 1}},
                "loss": part("traps:hinge"),
                "data.encode_labels": False,
                "data.positive": -1,
                "metrics": ["f1"],
            },
        ),
    }
)

NOISY = {"model": part("models:Noisy"), "train.epochs": 3}


def use_case(lab, name, **more):
    """Put a case's data and config in the lab, with `more` settings."""
    data, settings = CASES[name]
    lab.data(**data or blobs())
    with h5py.File(lab.path / "data.h5", "w") as file:
        file.update(data or blobs())
    if "warm_start.path" in settings:
        lab.train(out="earlier")
    lab.config(settings | more)
