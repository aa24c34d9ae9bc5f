"""A real Dask cluster on loopback: a scheduler and two worker processes."""

import os
import subprocess
import sys
from contextlib import contextmanager

_SCRIPT = """
import sys
from distributed import LocalCluster
options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
    cluster.scheduler.http_server.stop()
    print(cluster.scheduler_address, flush=True)
    sys.stdin.read()
"""


@contextmanager
def local_cluster(tree, cwd):
    """Yield the scheduler's address. The workers import the package from the folder `tree`."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = {**os.environ, "PYTHONPATH": str(tree)}
    with subprocess.Popen([sys.executable, "-c", _SCRIPT], cwd=cwd, env=environment, **pipes) as cluster:
        yield cluster.stdout.readline().strip()
