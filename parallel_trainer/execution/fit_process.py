"""The process of one fit, as its runner sees it: its messages, what it prints, and whether it still lives.

runner ──fork──▶ fit ──fork──▶ a DataLoader's workers
   ▲◀── messages ──┘│
   └── output.log ◀─┘ stdout and stderr, from Python or from C
"""

import functools
import os
import select
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from parallel_trainer.engine.inline import Host
from parallel_trainer.interface.events import Emit
from parallel_trainer.processes.channel import Channel
from parallel_trainer.processes.forked_call import Fork
from parallel_trainer.processes.signals import STOP_SIGNALS, refuse_breakpoints
from parallel_trainer.processes.supervision import TICK_SECONDS, Watchdog
from parallel_trainer.storage.files.atomic import storing
from parallel_trainer.support.environment import die_with_parent
from parallel_trainer.support.errors import MachineError


class Lost(NamedTuple):
    how: str


class _Returned(NamedTuple):
    value: Any


class FitProcess:
    def __init__(self, work: Callable[[Emit], Any], log: Path) -> None:
        with storing(log):
            log.touch()
        self._log, self._shown = log, log.stat().st_size
        self._fork = Fork(functools.partial(_serve, work, log))
        self.pid = self._fork.pid

    def follow(self, host: Host, show: Callable[[str], None], timeout_seconds: float, *, while_computing: bool) -> Any:
        """Return what `work` returns, or `Lost`. The process is gone afterwards.

        A message or a printed line is a sign of life. So is the use of a CPU, if it may go on `while_computing`.
        """
        channel, watchdog, messages, returned = self._fork.channel, Watchdog(timeout_seconds), 0, None
        try:
            while returned is None:
                host.check()
                # Its children hold its socket too, so its death need not close that.
                has_ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
                is_ready = select.select([channel.socket], [], [], 0 if has_ended else TICK_SECONDS)[0]
                self._show_lines(show)
                if is_ready:
                    message, messages = channel.receive(), messages + 1
                    if isinstance(message, _Returned):
                        returned = message
                    else:
                        host.emit(message)
                elif has_ended:
                    break
                elif watchdog.tick((messages, self._size(), while_computing and self._cpu_seconds())) == "hung":
                    raise MachineError(
                        f"The fit {watchdog.hang}. If it is just slow, raise workers.timeout_seconds, or have it call "
                        "fold.log; otherwise run with --debug to see where it hangs."
                    )
        except ConnectionError:
            with suppress(ChildProcessError):
                os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        finally:
            ending = self._fork.end()
        self._show_lines(show, to_the_end=True)
        return returned.value if returned else Lost(ending)

    def _size(self) -> int:
        return self._log.stat().st_size

    def _show_lines(self, show: Callable[[str], None], *, to_the_end: bool = False) -> None:
        """Of a line that was written over, as a progress bar's is, only the last state is shown."""
        if self._size() == self._shown:
            return
        with self._log.open("rb") as file:
            file.seek(self._shown)
            content = file.read()
        ends = len(content) if to_the_end else max(content.rfind(b"\n") + 1, content.rfind(b"\r", 0, -1))
        lines, self._shown = content[:ends].split(b"\n"), self._shown + ends
        for line in lines if to_the_end else lines[:-1]:
            text = line.removesuffix(b"\r").rpartition(b"\r")[2]
            if text.strip() and not text.endswith(b"\x1b[A"):  # which leads back up from an inner bar
                show(text.decode(errors="replace").rstrip())

    def _cpu_seconds(self) -> int:
        with suppress(OSError):
            times = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[11:15]
            return sum(map(int, times)) // os.sysconf("SC_CLK_TCK")
        return 0


def _serve(work: Callable[[Emit], Any], log: Path, channel: Channel) -> None:
    for number in STOP_SIGNALS:  # the runner decides
        signal.signal(number, signal.SIG_IGN)
    os.register_at_fork(after_in_child=_become_a_helper)
    refuse_breakpoints()
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.stdout, sys.stderr = (os.fdopen(own, "w", 1, errors="backslashreplace", closefd=False) for own in (1, 2))
    lock = threading.Lock()

    def emit(message: Any) -> None:
        with lock:
            channel.send(message)

    value = work(emit)
    sys.stdout.flush()
    sys.stderr.flush()
    emit(_Returned(value))


def _become_a_helper() -> None:
    """A pool ends its workers by SIGTERM."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    die_with_parent()
