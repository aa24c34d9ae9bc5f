"""Reading a config: every way of saving it means the same, and every mistake is named."""

import codecs

import pytest

from parallel_trainer.config import built_in, yaml_text
from parallel_trainer.config.loading import check_config, parse_overrides, read_config
from parallel_trainer.optim.built_in import RULES
from parallel_trainer.support.errors import InputError
from tests.support.lab import ROOT

CLEAN = "data:\n  path: data.npz\nmodel: mlp\ntrain: {epochs: 1}\noptimizer:\n  name: sgd\n  lr: 0.001\n"
SPELLINGS = {
    "1e-3": CLEAN.replace("0.001", "1e-3").encode(),
    "1.0e-3": CLEAN.replace("0.001", "1.0e-3").encode(),
    "order and comments": (
        b"# caf\xe9\noptimizer: {lr: 0.001, name: sgd}  # x\ntrain: {epochs: 1}\nmodel: mlp\ndata: {path: data.npz}"
    ),
    "CRLF and a BOM": codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
    "no-break spaces": CLEAN.replace("  ", "\xa0\xa0").replace("lr: ", "lr:\xa0").encode(),
    "UTF-16": CLEAN.encode("utf-16"),
    "defaults spelt out": CLEAN.replace("mlp", "{name: mlp, args: {dropout: 0}}").encode()
    + b"  momentum: 0\nseed: 1\nloss: cross_entropy\nsplit: {kind: stratified, folds: 5}\n",
    "another cadence": CLEAN.encode() + b"checkpoint: {every_seconds: 5}\n",
}


def check(tmp_path, text, *assignments):
    (tmp_path / "cv.yaml").write_text(text)
    return check_config(read_config(tmp_path / "cv.yaml"), parse_overrides(assignments))


def mistakes(tmp_path, text, *assignments):
    with pytest.raises(InputError) as caught:
        check(tmp_path, text, *assignments)
    return str(caught.value).replace(f"{tmp_path}/", "")


def test_every_spelling_is_one_experiment(lab):
    lab.write("config.yaml", CLEAN)
    first = lab.train(out=None)
    for name, content in SPELLINGS.items():
        (lab.path / "config.yaml").write_bytes(content)
        assert lab.train(out=None).run == first.run, name


def test_every_mistake_is_reported_at_once_with_its_line(tmp_path):
    text = "data:\n\tpath: a.h5\nmodel: mpl\ntrain:\n  epochs: true\n  batch_sise: 3\nseed: 1\nseed: 2\nlr: 0.1\n"
    assert mistakes(tmp_path, text).splitlines() == [
        "cv.yaml:2: the line is indented with a tab. Indent with spaces.",
        'cv.yaml:3: model.name: "mpl" is not built in. Did you mean "mlp"? '
        "Name your own code as file.py:callable or package.module:callable.",
        "cv.yaml:5: train.epochs is true, but must be a whole number.",
        'cv.yaml:6: train.batch_sise is not a setting. Did you mean "batch_size"?',
        'cv.yaml:8: "seed" is already set on line 7. Keep one of the two.',
        "cv.yaml:9: lr is not a setting. Did you mean optimizer.lr?",
    ]


@pytest.mark.parametrize(
    ("assignment", "words"),
    [
        ("train.epochs=0", "--set train.epochs: train.epochs is 0, but must be greater than or equal to 1"),
        ("train.epochs", "expected KEY=VALUE"),
        ("train.epochs.x=1", "cannot be set"),
        ("train.shard_size=100", "Set train.shard_size to 64 or less"),
        ("optimizer.lr=.nan", "finite"),
        ("optimizer={name: adam, momentum: 0.9}", "adam has no momentum"),
        ("optimizer.nesterov=true", "needs a momentum"),
        ("model.hidden=[3]", "Arguments go under model.args"),
        ("model=nets.py", "does not name a callable"),
        ("split.gap=2", "gap has no effect"),
        ("split.test=[1]", "must be a number or text"),
        ("metrics=[accuracy, accuracy]", "label of its own"),
        ("checkpoint.keep_last=2", "snapshot_every"),
        ("grid.split.folds=[3, 5]", "all trials share it"),
        ("grid.optimizer.lr=[0.1, -1]", "--set grid.optimizer.lr: optimizer.lr is -1"),
        ("grid.seed=[1, 1]", "twice"),
        ("grid.seed=3", "must be a list"),
        ("search.space.optimizer.lr={log_uniform: [0, 1]}", "above 0"),
        ("seed=!!python/object/apply:os.getpid []", "is not supported"),
    ],
)
def test_a_mistake_names_its_cause(tmp_path, assignment, words):
    assert words in mistakes(tmp_path, CLEAN, assignment)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "holds no settings"),
        ("- 1", "holds no settings"),
        ("a: [1\nb: 2", "cv.yaml:2: this is not valid YAML"),
        ("model: mlp", "data is missing"),
    ],
)
def test_a_file_that_is_no_config(tmp_path, text, words):
    assert words in mistakes(tmp_path, text)


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("#" * (yaml_text.MAX_BYTES + 1), "over the limit of 256 KiB"),
        ("a: " + "[" * 100_000, "nested more than 32"),
        ("a: &a [*a]", "nested more than 32"),
        (LAUGHS, "aliases expand to more than 100,000"),
        (CLEAN + "grid:\n" + "".join(f"  model.args.a{n}: [1, 2, 3]\n" for n in range(40)), "the limit is 10,000"),
    ],
    ids=["size", "nesting", "a cycle", "aliases", "trials"],
)
@pytest.mark.timeout(60)
def test_input_past_a_limit_is_refused(tmp_path, text, words):
    assert words in mistakes(tmp_path, text)


def test_anchors_and_merges_work(tmp_path):
    text = CLEAN + "grid:\n  model:\n    - &small {name: mlp, args: {hidden: [4]}}\n    - {<<: *small, name: cnn}\n"
    assert [(t.model.name, t.model.args) for t in check(tmp_path, text).trials] == [
        ("mlp", {"hidden": [4]}),
        ("cnn", {"hidden": [4]}),
    ]


def test_set_reaches_into_a_part_given_by_name(tmp_path):
    (config,) = check(tmp_path, CLEAN, "model.args.hidden=[3, 4]", "optimizer.lr=2e-2").trials
    assert (config.model.name, config.model.args, config.optimizer.lr) == ("mlp", {"hidden": [3, 4]}, 0.02)


def test_set_is_refused_on_a_key_that_the_grid_varies(tmp_path):
    assert "has no effect" in mistakes(tmp_path, CLEAN + "grid: {seed: [1, 2]}", "seed=3")


def test_trials_are_numbered_alike_in_any_order_of_keys(tmp_path):
    grids = ["{seed: [1, 2], train.epochs: [3, 4]}", "{train.epochs: [3, 4], seed: [1, 2]}"]
    for grid in grids:
        trials = check(tmp_path, f"{CLEAN}grid: {grid}").trials
        assert [(t.train.epochs, t.seed) for t in trials] == [(3, 1), (3, 2), (4, 1), (4, 2)]


def test_a_random_search_is_seeded_and_keeps_to_its_bounds(tmp_path):
    space = "{optimizer.lr: {log_uniform: [1e-4, 1]}, train.epochs: {integer: [2, 4]}, model: {choice: [mlp, cnn]}}"
    text = f"{CLEAN}search: {{trials: 200, space: {space}}}"
    points = check(tmp_path, text).points
    assert (
        points[:5]
        == check(tmp_path, text, "search.trials=5").points
        != check(tmp_path, text, "search.trials=5", "search.seed=1").points
    )
    assert {point["train.epochs"] for point in points} == {2, 3, 4}
    assert {point["model"] for point in points} == {"mlp", "cnn"}
    assert all(1e-4 <= point["optimizer.lr"] <= 1 for point in points)
    assert 75 < sum(point["optimizer.lr"] < 1e-2 for point in points) < 125


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/**/*.yaml")), ids=lambda path: path.name)
def test_shipped_configs_are_valid(path):
    assert check_config(read_config(path), {}).trials


def test_every_optimizer_in_the_schema_has_a_rule():
    assert built_in.OPTIMIZERS.keys() == RULES.keys() | built_in.LINE_SEARCHES
