"""The message for a reader whose library is not installed."""

from parallel_trainer.errors import InputError


def missing_extra(task: str, package: str) -> InputError:
    return InputError(f"{task} needs {package}, which is not installed. Install it: pip install {package}")
