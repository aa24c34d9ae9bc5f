"""Imports one version of the package, and forks a command for each line of JSON on stdin. It answers with the status.

It is run as a script, with that version's folder as its argument.
"""

import importlib
import json
import os
import pkgutil
import sys
import traceback
from pathlib import Path
from typing import NoReturn


def run(cwd: str, arguments: list[str], environment: dict[str, str]) -> NoReturn:
    status = 1
    try:
        os.setsid()
        os.chdir(cwd)
        os.environ.update(environment)
        for number, name in ((1, ".stdout"), (2, ".stderr")):
            os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
        importlib.import_module("parallel_trainer.commands").program(arguments, prog_name="parallel-trainer")
    except SystemExit as end:
        status = int(end.code or 0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


if __name__ == "__main__":
    sys.path[0] = sys.argv[1]
    package = importlib.import_module("parallel_trainer")
    assert Path(package.__path__[0]).parent == Path(sys.argv[1])
    for name in [module.name for module in pkgutil.walk_packages(package.__path__, "parallel_trainer.")]:
        importlib.import_module(name)
    importlib.import_module("sklearn.model_selection")
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            run(**json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
