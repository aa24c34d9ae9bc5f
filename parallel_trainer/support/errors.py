"""The ways in which a command ends early, each with its exit status."""

import signal
import traceback
from pathlib import Path

_PACKAGE = str(Path(__file__).parents[1])

NO_DEBUGGER = "A worker has no terminal. To debug, train in one process: with --debug, or debug=True in Python."
LESS_MEMORY = (
    "Lower train.shard_size, or evaluation.shard_size in evaluation. BatchNorm keeps the whole batch in memory however "
    "it is cut, unless train.batch_norm is shard."
)


class TrainerError(Exception):
    """An error whose message is all that the user needs: it is shown without a traceback."""

    exit_status = 1


class InputError(TrainerError):
    """The config, the data or the arguments cannot be used as they are.

    `key` is the config key to blame, if there is one; it lets the message gain a file and a line.
    """

    exit_status = 2

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


class TrainingError(TrainerError):
    """Training began and could not finish."""


class MachineError(TrainingError):
    """Memory ran out, or processes kept dying. On another machine the same fold might finish."""


class StorageError(TrainerError):
    """A file could not be written, or the data's changed under the run. It concerns every fold."""


class Stopped(TrainerError):
    """A signal asked the run to stop."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number
        self.exit_status = 128 + signal_number

    def __str__(self) -> str:
        return f"Stopped by {signal.Signals(self.signal_number).name}. Run the same command to continue."


def picklable_error(error: Exception) -> TrainerError:
    """Return an error that can cross a process boundary; an unexpected one keeps its traceback as text."""
    if isinstance(error, TrainerError):
        return error
    if type(error).__name__ == "BdbQuit":  # pdb.set_trace() has found no input
        error.add_note(NO_DEBUGGER)
    report = traceback.TracebackException.from_exception(error)
    ours = [frame.filename.startswith(_PACKAGE) for frame in report.stack]
    if not all(ours):
        del report.stack[: ours.index(False)]
    return (MachineError if lacks_memory(error) else TrainingError)("".join(report.format()).rstrip())


def lacks_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or "can't allocate memory" in str(error)


def missing_extra(task: str, package: str, key: str | None = None) -> InputError:
    """Names the package itself: this project is not on PyPI, so its own name there may be a stranger's."""
    return InputError(f"{task} needs {package}, which is not installed. Install it: pip install {package}", key)


def loader_refusal(key: str | None = None) -> InputError:
    return InputError(
        "A DataLoader has no rows to split: the trainer makes the batches itself. Give its Dataset, loader.dataset. "
        "Its batch_size becomes train.batch_size and its collate_fn data.collate; a second Dataset is data.validation.",
        key,
    )
