"""Random compositions of a model, a loss, targets and a source. Each agrees with a plain loop, or is flagged.

COMPOSED_CASES=500 runs more of them.
"""

import os
import random
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics

from tests.support.lab import part, read_h5
from tests.support.parts import composed
from tests.support.plain_loop import IN_ORDER, distance, plain_loop

ROWS = 60
BINARY = [("raw", "bce with logits"), ("sigmoid", "bce"), ("sigmoid by hand", "bce"), ("log sigmoid", "bce of exp")]
SEVERAL = [("raw", "cross entropy"), ("log softmax", "nll"), ("softmax", "nll of log")]
TASKS = {  # the number of outputs, the sets of labels, and the pairs of a head and its loss
    "binary": (1, [[0, 1], [1, 2], ["no", "yes"]], BINARY),
    "signs": (1, [[-1, 1]], [("raw", "hinge")]),
    "two outputs": (2, [[0, 1], ["bad", "good"]], SEVERAL),
    "classes": (3, [[0, 1, 2], [10, 20, 30], ["a", "b", "c"]], SEVERAL),
    "multilabel": (3, [None], BINARY),
    "regression": (1, [None], [("raw", "squares"), ("raw", "huber")]),
}


def compose(seed):
    draw = random.Random(seed).choice
    task, body, batch = draw(list(TASKS)), draw([*composed.BODIES, "relu", "relu"]), draw([8, 10, 20])
    outputs, labels, pairs = TASKS[task]
    head, kind = draw(pairs)
    return SimpleNamespace(
        task=task,
        body=body,
        outputs=outputs,
        labels=draw(labels),
        head=head,
        flat=outputs == 1 and draw([True, True, False]),
        loss={"kind": kind, "reduction": draw(["mean", "mean", "none", "pair", "sum", "weighted"])},
        in_model=draw([False, False, True]),
        source=draw(["npz", "dataset"] + ["csv"] * (task != "multilabel")),
        batch=batch,
        shard=batch if body == "batch norm" else draw([2, 4, 5, batch]),  # BatchNorm is documented to see its shard
        optimizer=draw(["sgd", "adam"]),
        declares=draw([True, False]),
        positive=draw([0, 1]),
        threads=draw([1, 1, 2]),
    )


def has_trap(case):
    is_cut = case.shard < case.batch
    return (
        case.body == "centred"
        or (is_cut and case.body == "running scale")
        or (case.loss["reduction"] in ("sum", "weighted") and (is_cut or not case.in_model))
        or (case.loss["kind"] in ("hinge", "squares", "huber") and not case.flat)
        or (case.task == "signs" and (not case.declares or case.source == "dataset"))
        or (case.head == "sigmoid by hand" and not case.declares and (case.in_model or not case.flat))
    )


def write_data(lab, case, seed):
    """Return the inputs, the targets as the loss is written for them, and the class indices."""
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(ROWS, composed.FEATURES))
    scores = x[:, :3] + generator.normal(size=(ROWS, 3))
    if case.labels:
        truth = scores[:, 0].argsort().argsort() * len(case.labels) // ROWS
        written = np.array(case.labels)[truth]
        wanted = written if case.task == "signs" else truth
    else:
        truth = written = wanted = scores[:, 0] if case.task == "regression" else (scores > 0).astype(float)
    lab.data(x=x, y=wanted if case.source == "dataset" else written)
    if case.source == "csv":
        pd.DataFrame(x).add_prefix("x").assign(y=written).to_csv(lab.path / "data.csv", index=False)
    return torch.tensor(x), torch.tensor(wanted), truth


def configure(lab, case):
    sources = {"npz": {"path": "data.npz"}, "csv": {"path": "data.csv"}, "dataset": {"dataset": part("composed:Rows")}}
    data, args = sources[case.source], {name: getattr(case, name) for name in ("body", "outputs", "head", "flat")}
    model = {"name": part("composed:Net"), "args": args | {"own_loss": case.loss if case.in_model else None}}
    if case.labels and len(case.labels) == 2:
        data["positive"] = case.positive if case.source == "dataset" else case.labels[case.positive]
    if case.declares and case.task == "signs" and case.source != "dataset":
        data["encode_labels"] = False
    if case.declares and case.head == "sigmoid by hand":
        model["returns"] = "probabilities"
    in_model = {"name": "model", "args": {"targets_as": "y"}}
    lab.config(
        {
            "data": data,
            "model": model,
            "loss": in_model if case.in_model else {"name": part("composed:loss"), "args": case.loss},
            "metrics": ["rmse", "r2"] if case.task == "regression" else ["accuracy", "f1", "roc_auc"],
            "train": {"epochs": 2, "batch_size": case.batch, "shard_size": case.shard},
            "optimizer": {"name": case.optimizer, "lr": 0.02, "weight_decay": 0},
            **IN_ORDER,
        }
    )
    return args


def mean_loss(case):
    def loss(output, target):
        value = composed.loss(output, target, **case.loss)
        return value[0] / value[1] if isinstance(value, tuple) else value.mean()

    return loss


def reference_scores(case, logits, truth):
    if case.task == "regression":
        return {"rmse": metrics.root_mean_squared_error(truth, logits), "r2": metrics.r2_score(truth, logits)}
    if case.outputs == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
    chances = (logits.sigmoid() if case.task == "multilabel" else logits.softmax(1)).numpy()
    decided = chances > 0.5 if case.task == "multilabel" else chances.argmax(1)
    if chances.shape[1] == 2:
        f1 = metrics.f1_score(truth, decided, pos_label=case.positive)
        area = metrics.roc_auc_score(truth, chances[:, 1])
    else:
        f1 = metrics.f1_score(truth, decided, average="macro")
        area = metrics.roc_auc_score(truth, chances, multi_class="ovr")
    return {"accuracy": metrics.accuracy_score(truth, decided), "f1": f1, "roc_auc": area}


@pytest.mark.parametrize("seed", range(int(os.environ.get("COMPOSED_CASES", "30"))))
def test_a_composition_agrees_with_a_plain_loop_or_is_flagged(lab, seed):
    case = compose(seed)
    x, y, truth = write_data(lab, case, seed)
    args = configure(lab, case)
    done = lab.start(*lab.arguments(threads=case.threads)).wait()
    assert done.status in (0, 2), (case, done.stderr)
    if done.status or done.json["warnings"]:
        assert has_trap(case), (case, done.stderr)
        return
    rows = read_h5(done.run / "splits.h5")["fold-1"]
    model = composed.Net(**args).double()
    optimizer = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[case.optimizer](model.parameters(), lr=0.02)
    batches = list(zip(x[rows["train"]].split(case.batch), y[rows["train"]].split(case.batch), strict=True))
    plain_loop(model, optimizer, mean_loss(case), batches)
    assert distance(done, model) < 1e-6, case
    held_out = done.predictions["rows"]
    expected = reference_scores(case, model.eval().layers(x[held_out]).detach(), truth[held_out])
    assert {name: done.fold["metrics"][name] for name in expected} == pytest.approx(expected, abs=1e-6), case
