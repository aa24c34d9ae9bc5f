"""The two versions, each with a folder of source and a process that runs its commands."""

import io
import itertools
import json
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from parallel_trainer.support.environment import coordinator_environment
from tests.support.lab import ROOT
from tools.release_check import RELEASE

HERE = Path(__file__).parent


class CommandFailed(Exception):
    pass


class NoHistory(Exception):
    pass


class Version:
    def __init__(self, tree: Path, scratch: Path) -> None:
        self.tree = tree
        self.environment = {**coordinator_environment(), "PYTHONPATH": str(tree)}
        self._folders = (scratch / str(number) for number in itertools.count(1))
        self._server = subprocess.Popen(
            [sys.executable, HERE / "command_server.py", tree],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self.environment,
            text=True,
        )

    def close(self) -> None:
        self._server.communicate()

    def new_folder(self) -> Path:
        (folder := next(self._folders)).mkdir(parents=True)
        return folder

    def command(self, cwd: Path, *arguments: object, status: int = 0, environment: dict[str, str] | None = None) -> Any:
        """Return the command's JSON. Raises if it ends with another status."""
        assert self._server.stdin and self._server.stdout
        request = {"cwd": str(cwd), "arguments": [*map(str, arguments), "--json"], "environment": environment or {}}
        print(json.dumps(request), file=self._server.stdin, flush=True)
        ended = int(self._server.stdout.readline())
        return self._answer(arguments, ended == status, *((cwd / name).read_text() for name in (".stdout", ".stderr")))

    def python(self, cwd: Path, *arguments: object) -> Any:
        """Return the JSON that a new interpreter prints."""
        words = [sys.executable, *map(str, arguments)]
        done = subprocess.run(words, cwd=cwd, env=self.environment, capture_output=True, text=True, timeout=300)
        return self._answer(arguments, done.returncode == 0, done.stdout, done.stderr)

    def _answer(self, arguments: tuple[object, ...], as_expected: bool, stdout: str, stderr: str) -> Any:
        if not as_expected:
            raise CommandFailed(f"{self.tree}: {' '.join(map(str, arguments))} failed:\n{stderr[-3000:]}")
        return json.loads(stdout)


class Pair(NamedTuple):
    release: Version
    today: Version

    def both(self, function: Callable[[Version], Any]) -> list[Any]:
        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(function, self))


def check_out(folder: Path) -> Path:
    """Write the release's files into a new folder."""
    try:
        archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        raise NoHistory(
            f"Not compared with the release: git has no commit {RELEASE} here. Fetch the history."
        ) from None
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


@contextmanager
def side_by_side(scratch: Path) -> Iterator[Pair]:
    pair = Pair(Version(check_out(scratch / "source"), scratch / "release"), Version(ROOT, scratch / "today"))
    try:
        yield pair
    finally:
        for version in pair:
            version.close()
