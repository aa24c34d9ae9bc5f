"""Spares a test's later commands the rehearsal that its first one has made of the same experiment."""

import os
import pickle
import threading

import xxhash

from parallel_trainer.experiment import experiment
from parallel_trainer.support import opened_files, user_code

rehearsing = threading.Event()
"""Set in the process that rehearses, for hooks that are meant for training."""


def remembering_rehearsals(folder):
    """Return a stand-in for `check_in_fork`. A rehearsal that imported or read a file is always made again."""
    rehearse = experiment.check_in_fork

    def remembering(folds, gpu, debug):
        imported = sorted(user_code.imported)
        given = [
            (fold.config.model_dump(), sorted(fold.trial.declared), fold.trial.source.description.digest)
            for fold in folds
        ]
        key = xxhash.xxh3_64_hexdigest(repr((given, gpu, list(map(user_code.content, imported)))).encode())
        if (path := folder / f".rehearsal-{key}").exists():
            with user_code.paused():
                return pickle.loads(path.read_bytes())
        rehearsing.set()
        try:
            findings = rehearse(folds, gpu, debug=debug)
        finally:
            rehearsing.clear()
        if folds and sorted(user_code.imported) == imported and not opened_files.known:
            with user_code.paused():
                (own := path.with_suffix(f".{os.getpid()}")).write_bytes(pickle.dumps(findings))
                own.replace(path)
        return findings

    return remembering
