"""One fold under torchrun on loopback: rows per second against DDP, and the bytes that each rank sends."""

import json
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.measuring import Figures, in_turn, print_table, python
from parallel_trainer.support.environment import ALL_WORKERS, coordinator_environment, launched_ranks

MODEL = "MLP 784-512-256-10"  # for the bytes


def run(scratch: Path, repeats: int) -> None:
    def on_ranks(count: int, job: str, **variables: str) -> Figures:
        arguments = ("-m", "tools.loopback_torchrun", "--nproc-per-node", count, "-m", "benchmarks.ranks", job)
        # All get the same settings of malloc.
        return python(*arguments, cwd=scratch, environment={**coordinator_environment(), **variables})[0]

    forced = {ALL_WORKERS: "1"}
    ways = {"DDP": lambda: on_ranks(2, "ddp"), "Ours": lambda: on_ranks(2, "ours")}
    ddp, ours, on_both = in_turn(ways | {"On both": lambda: on_ranks(2, "ours", **forced)}, repeats).values()
    print_table(
        ["Rows per second on 2 ranks", "DDP", "Ours", "Ours / DDP", "With every round on both"],
        [
            [model, f"{rate:,.0f}", f"{ours[model]:,.0f}", f"{ours[model] / rate:.2f}", f"{on_both[model] / rate:.2f}"]
            for model, rate in ddp.items()
        ],
    )
    print()
    rows = [[count, *(f"{value:.2f}" for value in on_ranks(count, "bytes", **forced).values())] for count in (2, 4)]
    rows += [[f"{count}, by the formula", *(f"{value:.2f}" for value in formula(count))] for count in (4, 64)]
    print_table(["Ranks", "Sent by rank 0", "By any other, at most", "By gloo's all-reduce"], rows)
    print(f"\nBytes written to sockets in a round, over the bytes of the weights; {MODEL}, a shard for each rank.")


def formula(ranks: int) -> tuple[float, float, float]:
    """Rank 0 sends the weights and its slices; another rank passes on its weights, its slices and its sum."""
    return 1 + (ranks - 1) / ranks, (ranks - 2) / (ranks - 1) + 1, 2 * (ranks - 1) / ranks


def rates(way: str) -> Figures:
    import torch.distributed

    from benchmarks import contenders
    from benchmarks.workloads import BATCH, EPOCHS, WORKLOADS

    rank, count = launched_ranks()
    if way == "ddp":
        torch.distributed.init_process_group("gloo")
    figures = {}
    for name, whole in WORKLOADS.items():
        workload = whole._replace(batches=min(whole.batches * 2 // 3, 100))
        ends, _ = (
            contenders.loop(workload, rank, count)
            if way == "ddp"
            else contenders.ours(workload, 1, shard_size=BATCH // count)
        )
        figures[name] = ends and workload.rows * (EPOCHS - 1) / (ends[-1] - ends[0])
    if way == "ddp":
        torch.distributed.destroy_process_group()
    return figures


def traffic() -> Figures:
    """Count at the system's door, so that headers count too. Of two runs, the difference is rounds alone."""
    import psutil
    import torch.distributed

    from benchmarks.contenders import ours
    from benchmarks.workloads import BATCH, WORKLOADS

    def written(work: Callable[[], object]) -> int:
        before = psutil.Process().io_counters().write_chars
        work()
        return psutil.Process().io_counters().write_chars - before

    count, workload = launched_ranks()[1], WORKLOADS[MODEL]._replace(batches=10)
    weights = torch.nn.utils.parameters_to_vector(workload.build().parameters()).detach()
    ours(workload, 1, epochs=1, shard_size=BATCH // count)  # the first run also writes what later ones find
    short, long = (
        written(lambda epochs=epochs: ours(workload, 1, epochs=epochs, shard_size=BATCH // count)) for epochs in (1, 3)
    )
    torch.distributed.init_process_group("gloo")
    reduced = written(lambda: torch.distributed.all_reduce(weights))
    each = [torch.zeros(1) for _ in range(count)]
    torch.distributed.all_gather(each, torch.tensor([(long - short) / (2 * workload.batches) / weights.nbytes]))
    torch.distributed.destroy_process_group()
    return {"first": float(each[0]), "others": float(max(each[1:])), "all-reduce": reduced / weights.nbytes}


if __name__ == "__main__":
    figures = traffic() if sys.argv[1] == "bytes" else rates(sys.argv[1])
    if launched_ranks()[0] == 0:
        print(json.dumps(figures))
