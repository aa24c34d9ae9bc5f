"""Adds the setting that cures it to an error from the user's code."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from parallel_trainer.config.schema import Config


@contextmanager
def explaining_errors(shard: object, config: Config) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"Raised in {shard}.")
        add_hints(error, config)
        raise


def add_hints(error: Exception, config: Config) -> None:
    text = str(error)
    if config.train.channels_last and "view size is not compatible" in text:
        error.add_note("Use .reshape in place of .view, or set train.channels_last to false.")
    if re.search("desired output type Long|Found dtype Long but expected", text):
        error.add_note("Class indices are integers. For the labels as floats, set data.encode_labels to false.")
    if re.search("only supports boolean masks|condition to be a boolean|bitwise.*for 'Float'|byte or bool", text):
        error.add_note("An input of booleans reaches the model as floats, unless data.input_types makes it bool.")
    if re.search(r"forward\(\) missing \d+ required positional", text):
        error.add_note("Inputs that are a tuple become forward's arguments, and a list is passed as one.")
    if config.loss and re.search("takes 1 positional argument but 2", text):
        error.add_note("A loss is called with the output and the target, also where data.targets is empty.")
    if config.data.task == "regression" and re.search("target dtype to be Long|scalar type Long but found", text):
        error.add_note(
            "The task is regression, whose targets are floats. For classes, set data.task to classification."
        )
