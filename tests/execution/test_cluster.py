"""A sweep on a real Dask cluster: a scheduler and two worker processes, on loopback."""

import json
import os
import signal
import sys

import psutil
import pytest

from tests.support.dask_cluster import local_cluster
from tests.support.faults import DAWDLING_NET
from tests.support.lab import ROOT, Lab, wait_for
from tests.support.slow import slow

pytest.importorskip("distributed")


TLS = """
import distributed, parallel_trainer
options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
with distributed.LocalCluster(n_workers=1, processes=False, protocol="tls", security=True, **options) as cluster:
    result = parallel_trainer.sweep("config.yaml", folds=[1], scheduler=cluster, progress=False)
    print(cluster.scheduler_address[:3], result.fingerprint)
"""


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    with local_cluster(ROOT, tmp_path_factory.mktemp("dask")) as address:
        yield address


def held(lab: Lab, *arguments):
    """Start a sweep, and return it with the process of a fold that is halfway."""
    lab.write("net.py", DAWDLING_NET)
    lab.config({"model": "net.py:Net", "checkpoint.every_seconds": 0})
    lab.write("hold", "")
    running = lab.start(*lab.arguments("sweep", *arguments, out="run"))
    (marker, *_) = wait_for(lambda: running.ended() or list(lab.path.glob("held-*")))
    return running, psutil.Process(int(marker.name.rpartition("-")[2]))


def test_a_cluster_that_loses_a_worker_gives_the_bits_of_one_machine(lab, scheduler):
    running, trainer = held(lab, "--folds", "1,2", "--scheduler", scheduler)
    trainer.parent().kill()  # the Dask worker
    (lab.path / "hold").unlink()
    done = running.wait()
    assert done.status == 0, done.stderr
    assert "Resuming" in done.stderr
    assert "was lost" in done.stderr
    assert "fold 2 epoch 2" in (lab.path / "run/log.txt").read_text()
    assert done.bits() == lab.sweep("--folds", "1,2").bits()


@slow
def test_stopping_the_command_stops_its_folds(lab, scheduler):
    running, trainer = held(lab, "--folds", "1", "--scheduler", scheduler)
    os.kill(running.pid, signal.SIGINT)
    assert running.wait().status == 130
    wait_for(lambda: not trainer.is_running())
    assert not (lab.path / "run/trial-1/fold-1/result.json").exists()
    (lab.path / "hold").unlink()
    assert lab.sweep(out="run").bits() == lab.sweep().bits()
    assert json.loads((lab.path / "run/run.json").read_text())["platform_changes"] == []


def test_a_scheduler_that_cannot_be_used_is_refused(lab):
    assert "tcp://host:8786" in lab.refusal("--scheduler", "nothing://at all", command="sweep")
    assert "--debug" in lab.refusal("--scheduler", "x", "--debug", command="sweep")
    missing = lab.refusal("--scheduler", "x", command="sweep", hook=lambda: sys.modules.update(distributed=None))
    assert "pip install distributed" in missing


@slow
def test_a_cluster_object_keeps_its_tls_settings(lab):
    lab.write("script.py", TLS)
    assert lab.python("script.py").stdout.split() == ["tls", lab.sweep("--folds", 1).json["fingerprint"]]


@slow
def test_a_search_on_a_cluster_is_that_of_one_machine(lab, scheduler):
    pytest.importorskip("optuna")
    search = {"method": "tpe", "trials": 3, "wave": 2, "space": {"optimizer.lr": {"log_uniform": [1e-3, 0.1]}}}
    lab.config({"search": search, "pruning": "halving", "split": {"holdout": 0.5}})
    assert lab.sweep("--scheduler", scheduler).bits() == lab.sweep().bits()


@slow
def test_a_fit_on_a_cluster_is_that_of_one_machine(lab, scheduler):
    lab.fit("looping", {"grid": {"fit.args.lr": [0.03, 1e-5]}, "pruning": "halving", "split": {"holdout": 0.5}})
    assert lab.sweep("--scheduler", scheduler).bits() == lab.sweep().bits()
