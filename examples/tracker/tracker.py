"""Feeds MLflow with one of its runs for each fold. A callback is outside the experiment, and cannot move a bit."""

import os

os.environ["MLFLOW_DISABLE_TELEMETRY"] = os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"

from mlflow import MlflowClient

from parallel_trainer import Event


class ToMlflow:
    def __init__(self, uri: str = "mlruns") -> None:
        self.client = MlflowClient(uri)

    def __call__(self, event: Event) -> None:
        run = self.run_of(event)
        if event.history:  # an epoch may come twice after a crash, with the same figures at the same step
            for group in ("train", "validation"):
                for name, value in (event.history[group] or {}).items():
                    if value is not None:
                        self.client.log_metric(run, f"{group}/{name}", value, step=event.epoch)
        elif event.result:
            self.client.set_tag(run, "fingerprint", event.result.fingerprint)
            self.client.set_terminated(run, event.result.status.upper())

    def run_of(self, event: Event) -> str:
        """Find the fold's run by its name, so that a resumed fold goes on in the same one."""
        known = self.client.get_experiment_by_name(event.run.name)
        experiment = known.experiment_id if known else self.client.create_experiment(event.run.name)
        name = f"trial {event.trial} fold {event.label}"
        found = self.client.search_runs([experiment], f"run_name = '{name}'")
        return (
            found[0] if found else self.client.create_run(experiment, tags=dict(event.settings), run_name=name)
        ).info.run_id
