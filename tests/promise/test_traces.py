"""Users' models give the eager bits whether traced or stacked, and code that is more than operators is neither."""

import signal

import pytest
import torch

from parallel_trainer.execution.local import LocalExecutor
from parallel_trainer.support.environment import EAGER
from parallel_trainer.training.gradients.trace import traced
from parallel_trainer.training.gradients.trace.traced import Traced
from parallel_trainer.training.stacks import batching
from parallel_trainer.training.stacks.gradients import StackGradients
from parallel_trainer.training.stacks.stack import Stack
from tests.support.faults import on_call
from tests.support.lab import Spy, blobs, part, signal_after
from tests.support.slow import one_in, slow

DATA = blobs(100) | {"w": 1 + blobs(100)["y"] % 2}  # folds of 66 and 67 training rows


def model(name, **args):
    return {"model": {"name": part(f"traceable:{name}"), "args": args}}


def around(what, kind="Around"):
    return {"model": {"name": part(f"untraceable:{kind}"), "args": {"what": what}}}


TRACED = {
    "sequential, clipped": model("sequential") | {"optimizer.clip_norm": 0.5, "train.shard_size": 16},
    "gates, an unused layer, a moving average": model("Gated") | {"train.ema": 0.9, "schedule": "cosine"},
    "odd sizes": model("Gated", width=7) | {"train.batch_size": 13, "train.shard_size": 5, "optimizer": "adadelta"},
    "embeddings, BatchNorm, class weights": model("Tabular")
    | {"loss": {"name": "cross_entropy", "args": {"weight": [1, 2, 0.3]}}},
    "a plain mean in BatchNorm, row weights": model("Tabular", momentum=None) | {"data.weights": "w"},
    "convolutions, a loss of its own": model("convolutions") | {"loss": part("traceable:focal")},
    "lstm, float64": model("Recurrent")
    | {"train.precision": "float64", "loss": "torch.nn:CrossEntropyLoss", "train.shard_size": 16},
    "gru, frozen": model("Recurrent", kind="GRU") | {"model.frozen": ["head"], "optimizer.name": "sgd"},
    "attention": model("Attending"),
    "noise and constants, two terms": model("Variational")
    | {"loss": part("traceable:two_terms"), "train.shard_size": None},  # shards that are joined are not stacked
    "bfloat16, layer rules": model("sequential")
    | {"train.precision": "bfloat16", "layers": [{"name": "0", "lr_factor": 2}]},
}

EAGER_ONLY = {
    "branch": "branch reads a tensor's value",
    "hidden_read": "reads a tensor's value",
    "listed": "reads a tensor's value",
    "through_numpy": "reads a tensor's value",
    "catching": "reads a tensor's value",
    "product": "runs ProdBackward1, in which torch reads values",
    "selection": "shapes depend on values",
    "numpy_draw": "uses np.random",
    "python_draw": "uses random.random",
    "late_import": "uses random",
    "own_generator": "Generator",
    "clock": "uses time.time",
    "printing": "uses print",
    "printing_if_short": "uses print",
    "checkpointed": "Not stacked",
    "logged": "uses",
    "writing": "uses",
    "attribute": "changes an attribute",
    "class_attribute": "changes an attribute",
    "global_counter": "changes an attribute",
    "appending": "changes an attribute",
    "closure": "changes an attribute",
    "iterator": "the attribute counter holds a count",
    "plain_tensor": "writes to",
    "buffer": "writes to",
    "after_evaluation": "change between epochs",
}


def noting(owner, method):
    """A hook that leaves a line in a file for each call of a method that returns something."""

    def hook(patch):
        original = getattr(owner, method)

        def noted(*args):
            result = original(*args)
            if result is not None:
                with open("noted.txt", "a") as file:  # noqa: PTH123
                    file.write("\n")
            return result

        patch.setattr(owner, method, noted)

    return Spy(hook)


def count_of(path):
    lines = len(path.read_text().splitlines()) if path.exists() else 0
    path.unlink(missing_ok=True)
    return lines


def eagerly(monkeypatch, command, *more, **options):
    with monkeypatch.context() as patch:
        patch.setenv(EAGER, "1")
        return command(*more, **options)


@pytest.mark.parametrize("case", one_in(4, TRACED))
def test_traced_and_stacked_folds_have_the_eager_bits(lab, monkeypatch, case):
    lab.data(**DATA)
    lab.config({"grid": {"optimizer.lr": [0.01, 0.03]}, "train.shard_size": 8} | TRACED[case])
    expected = eagerly(monkeypatch, lab.sweep).bits()
    stacked = lab.sweep(hook=noting(Stack, "_advance"))
    assert "Stacked: 6 of 6 folds, in 1 stack." in stacked.stderr and "outside" not in stacked.stderr
    assert count_of(lab.path / "noted.txt") >= 4
    assert stacked.bits() == expected
    assert lab.train("--trial", 2, hook=noting(Traced, "_run")).bits()[0] == [expected[0][3]]
    assert count_of(lab.path / "noted.txt") >= 6


@pytest.mark.parametrize("what", one_in(4, EAGER_ONLY))
def test_code_that_is_more_than_operators_keeps_its_bits_and_its_effects(lab, monkeypatch, what):
    def effects(done):
        return done.bits(), done.stderr.count("called\n"), count_of(lab.path / "calls.txt")

    def after_the_rehearsal():
        on_call(LocalExecutor, "train", 1, lambda: [count_of(lab.path / name) for name in ("calls.txt", "struck")])()

    lab.data(**blobs(44))  # a last shard of 2 rows
    lab.config(around(what) | {"split.folds": 2, "train.epochs": 3, "train.strict": False})
    expected = eagerly(monkeypatch, lab.sweep, hook=after_the_rehearsal)
    expected, done = effects(expected), lab.sweep(hook=after_the_rehearsal)
    assert EAGER_ONLY[what] in done.stderr
    assert effects(done) == expected
    assert any(expected[1:]) == what.startswith(("print", "checkpoint", "log", "writ"))


@pytest.mark.parametrize(
    "settings",
    [
        around("scaled", "Annealed"),
        around("scaled") | {"data.transform": part("untraceable:changing_a_global")},
        {"model": part("traps:scripted")},
        {"model": {"name": part("untraceable:drawing_a_global"), "args": {"in_place": False}}},
        {"model": {"name": part("untraceable:drawing_a_global"), "args": {"in_place": True}}},
        {"model": part("untraceable:remembered"), "loss": part("untraceable:penalised"), "train.shard_size": 16},
    ],
)
def test_what_changes_a_model_from_outside_ends_its_traces(lab, monkeypatch, settings):
    lab.config(settings)
    done = lab.sweep()
    assert ("outside their stack" if "data.transform" in settings else "Not stacked") in done.stderr
    assert done.bits() == eagerly(monkeypatch, lab.sweep).bits()


def test_folds_whose_models_differ_go_into_stacks_of_their_own(lab, monkeypatch):
    lab.config({"model": part("untraceable:of_two_kinds"), "grid": {"seed": [1, 2]}})
    done = lab.sweep()
    assert "Stacked: 6 of 6" in done.stderr and "outside" not in done.stderr
    assert done.bits() == eagerly(monkeypatch, lab.sweep).bits()


def test_a_stack_of_traces_goes_on_after_a_stop_on_other_workers(lab):
    lab.config(model("Tabular") | {"train.epochs": 6, "grid": {"seed": [1, 2]}})
    expected = lab.sweep().bits()
    lab.sweep(out="run", hook=signal_after(9), status=128 + signal.SIGINT)
    resumed = lab.sweep(out="run", threads=2)
    assert "Resuming" in resumed.stderr and "in 2 stacks" in resumed.stderr
    assert resumed.bits() == expected


def test_members_with_a_bad_target_or_no_finite_loss_get_their_own_loops_error(lab, monkeypatch):
    lab.config(model("sequential") | {"optimizer": "sgd", "grid": {"optimizer.lr": [0.1, 1e30]}})
    stacked, alone = lab.sweep(status=1).json["folds"], eagerly(monkeypatch, lab.sweep, status=1).json["folds"]
    assert [(fold["fingerprint"], fold["error"]) for fold in stacked] == [(f["fingerprint"], f["error"]) for f in alone]
    assert "NaN or infinite" in stacked[3]["error"]


def drifting(after):
    """A hook that makes each trace's results wrong from some use on."""

    def hook():
        compile_trace = traced.compile_trace

        def wrong(trace):
            program, uses = compile_trace(trace), iter(range(10**6))

            def run(*tensors):
                factor = 2 if next(uses) >= after else 1
                return [result * factor for result in (yield from program(*tensors))]

            return run

        traced.compile_trace = wrong

    return hook


def test_a_wrong_trace_is_never_used_and_one_that_goes_wrong_ends_the_fold(lab):
    lab.config(model("sequential"))
    assert lab.train(hook=drifting(0)).bits() == lab.train().bits()
    assert f"set {EAGER}=1" in lab.train(hook=drifting(2), status=1).fold["error"]
    assert lab.train("--debug", hook=drifting(2)).fold["fingerprint"] == lab.train().fold["fingerprint"]


def test_a_batched_operator_with_other_bits_is_not_used(lab):
    def hook():
        candidates = batching.candidates
        batching.candidates = lambda step: [lambda left, right: torch.bmm(left, right) * 1.001, *candidates(step)]

    def trusting():
        hook()
        agrees = batching._agrees
        batching._agrees = lambda way, alone, step, blocks: (
            len(step.args) == 2 == len(step.reads) or agrees(way, alone, step, blocks)
        )

    lab.config(model("sequential"))
    expected, probed = lab.sweep().bits(), lab.sweep(hook=hook)
    assert probed.bits() == expected and "outside" not in probed.stderr
    assert lab.sweep(hook=trusting).bits() == expected


@slow
def test_verify_compares_eager_traced_and_stacked(lab):
    def wrong_stacks():
        StackGradients.check = lambda *args: None
        take_mean = Stack._take_mean
        Stack._take_mean = lambda stack, *args: (take_mean(stack, *args), stack._gradients.add_(1))

    lab.config(model("Tabular") | {"train": {"epochs": 30, "batch_size": 10}})
    command = "verify", "config.yaml", "--threads", 1, "--json"
    scenarios = lab.command(*command).json["scenarios"]
    assert [scenario["name"] for scenario in scenarios[-2:]] == ["1 worker, traced", "1 worker, stacked"]
    assert len({scenario["fingerprint"] for scenario in scenarios}) == 1
    assert lab.command(*command, hook=wrong_stacks, status=1).json["cause"]["scenario"] == "1 worker, stacked"
