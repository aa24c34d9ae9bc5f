"""Trains across two network namespaces, with a rank or a node killed and the link cut. It needs root.

python -m tools.cluster_check [WORD …]
"""

import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import tests.conftest  # noqa: F401  # pins the environment before torch loads
from tests.support.faults import DAWDLING_NET
from tests.support.lab import Lab, wait_for
from tools.namespaces import two_nodes

_TIMEOUT_SECONDS = 15  # workers.timeout_seconds, and Dask's time-out for a silent connection
_PATIENCE_SECONDS = 150

_NET = f"""{DAWDLING_NET}
if os.environ.get("RANK") == "0" and pathlib.Path("slow-exit").exists():
    atexit.register(time.sleep, 15)
"""


def a_rank_is_killed_and_torchrun_restarts(lab, nodes):
    """Rank 0 is slow to leave, so its agent restarts for the other's sake, and the two count restarts differently."""
    lab.write("slow-exit", "")
    agents = [_torchrun(lab, nodes, node, restarts=3) for node in nodes]
    os.kill(_held(lab, "1")[0], signal.SIGKILL)
    _release(lab, "slow-exit")
    return _result(*agents)


@mock.patch.dict(os.environ, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")  # or torchrun cannot take in a new agent
def a_node_is_killed_under_torchrun_and_comes_back(lab, nodes):
    first, _ = (_torchrun(lab, nodes, node, restarts=3) for node in nodes)
    _held(lab, "1")
    nodes[1].kill()
    _release(lab)
    return _result(first, _torchrun(lab, nodes, nodes[1], restarts=3))


def the_link_is_cut_under_torchrun(lab, nodes):
    agents = [_torchrun(lab, nodes, node) for node in nodes]
    _held(lab, "1")
    nodes[1].cut_link()
    _said("A rank was lost", agents[0], within=_TIMEOUT_SECONDS + 5)
    for agent in agents:
        assert agent.process.wait(_PATIENCE_SECONDS) != 0
    nodes[1].mend_link()
    _release(lab)
    return _result(*(_torchrun(lab, nodes, node) for node in nodes))


def a_node_is_killed_under_dask(lab, nodes):
    sweep = _dask_sweep(lab, nodes, client=nodes[0])
    nodes[1].kill()
    _release(lab)
    _said("was lost", sweep, within=_TIMEOUT_SECONDS)
    return _result(sweep)


def the_link_to_a_dask_worker_is_cut(lab, nodes):
    sweep = _dask_sweep(lab, nodes, client=nodes[0])
    nodes[1].cut_link()
    _release(lab)
    _said("was lost", sweep, within=_TIMEOUT_SECONDS + 5)
    return _result(sweep)


def the_link_to_the_dask_scheduler_is_cut(lab, nodes):
    sweep = _dask_sweep(lab, nodes, client=nodes[1])
    nodes[1].cut_link()
    _said("Check that its scheduler still runs", sweep, within=_TIMEOUT_SECONDS + 20)  # it tries to reconnect
    assert sweep.process.wait(_PATIENCE_SECONDS) == 1
    nodes[1].mend_link()
    _release(lab)
    return _result(_sweep(lab, nodes, nodes[1]))


CHECKS = [
    a_rank_is_killed_and_torchrun_restarts,
    a_node_is_killed_under_torchrun_and_comes_back,
    the_link_is_cut_under_torchrun,
    a_node_is_killed_under_dask,
    the_link_to_a_dask_worker_is_cut,
    the_link_to_the_dask_scheduler_is_cut,
]


def _torchrun(lab, nodes, node, restarts=0):
    return node.python(
        *("-m", "torch.distributed.run", "--nnodes", 2, "--max-restarts", restarts, "--local-addr", node.address),
        *("--rdzv-backend", "c10d", "--rdzv-endpoint", f"{nodes[0].address}:29400"),
        *("--rdzv-conf", f"is_host={int(node is nodes[0])},read_timeout={2 * _TIMEOUT_SECONDS}"),
        *("-m", "parallel_trainer", *lab.arguments(out="run")),
    )


def _dask_sweep(lab, nodes, client):
    """Return a sweep, once a worker on each node is in the middle of a fold."""
    os.environ["DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP"] = f"{_TIMEOUT_SECONDS}s"
    nodes[0].python("-m", "dask", "scheduler", "--host", nodes[0].address, "--no-dashboard")
    options = [f"tcp://{nodes[0].address}:8786", "--nthreads", 1, "--no-dashboard"]
    for worker in [node.python("-m", "dask", "worker", *options, "--host", node.address) for node in nodes]:
        wait_for(lambda worker=worker: "Registered to" in worker.stderr)
    sweep = _sweep(lab, nodes, client)
    wait_for(lambda: len(_held(lab, "None")) > 1)
    return sweep


def _sweep(lab, nodes, client):
    arguments = lab.arguments("sweep", "--scheduler", f"tcp://{nodes[0].address}:8786", out="run")
    return client.python("-m", "parallel_trainer", *arguments)


def _held(lab, rank):
    return [int(path.name.rpartition("-")[2]) for path in wait_for(lambda: list(lab.path.glob(f"held-{rank}-*")))]


def _release(lab, *more):
    for name in ("hold", *more):
        (lab.path / name).unlink()


def _said(words, command, *, within):
    started = time.monotonic()
    wait_for(lambda: words in command.stderr, within)
    print(f'  "{words}" after {time.monotonic() - started:.0f} s')


def _result(*commands):
    for command in commands:
        assert command.process.wait(_PATIENCE_SECONDS) == 0
    return json.loads("".join(command.stdout for command in commands).splitlines()[-1])


def run(check, folder):
    with Lab(folder) as lab, two_nodes(folder) as nodes:
        lab.write("net.py", _NET)
        lab.config({"model": "net.py:Net", "train.epochs": 3, "workers.timeout_seconds": _TIMEOUT_SECONDS})
        local = lab.sweep() if "dask" in check.__name__ else lab.train()
        lab.write("hold", "")
        try:
            assert check(lab, nodes)["fingerprint"] == local.json["fingerprint"]
        except Exception:
            print(*(f"{path.name}:\n{path.read_text()[-3000:]}" for path in sorted(folder.glob("[!.]*.err"))), sep="\n")
            raise


if __name__ == "__main__":
    if os.geteuid():
        sys.exit("Network namespaces need root. Run: sudo make cluster-check")
    for check in CHECKS:
        if all(word in check.__name__ for word in sys.argv[1:]):
            print(check.__name__.replace("_", " ").capitalize(), flush=True)
            with tempfile.TemporaryDirectory() as scratch:
                run(check, Path(scratch))
            print("  ended on the local fingerprint")
