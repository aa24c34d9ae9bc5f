"""Two machines on one: network namespaces that a veth pair joins, and that reach nothing else."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
INTERFACE = "veth"


class Command:
    def __init__(self, arguments, folder, name):
        self._out, self._err = folder / f"{name}.out", folder / f"{name}.err"
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": INTERFACE}
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = psutil.Popen(list(map(str, arguments)), cwd=folder, env=environment, stdout=out, stderr=err)

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    def kill(self):
        """End it and all that it started at once, as a power cut would."""
        with suppress(psutil.NoSuchProcess):
            family = [self.process, *self.process.children(recursive=True)]
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for process in family:
                    with suppress(psutil.NoSuchProcess):
                        process.send_signal(number)
        self.process.wait()


class Node:
    def __init__(self, number, folder):
        self.name, self.address = f"parallel-trainer-{os.getpid()}-{number}", f"10.0.0.{number}"
        self._folder, self._commands = folder, []

    def python(self, *arguments):
        words = ["ip", "netns", "exec", self.name, sys.executable, *arguments]
        self._commands.append(Command(words, self._folder, f"{self.name}-{len(self._commands)}"))
        return self._commands[-1]

    def kill(self):
        for command in self._commands:
            command.kill()

    def cut_link(self):
        """Packets vanish, and neither side is told."""
        subprocess.run(
            ["tc", "-n", self.name, "qdisc", "add", "dev", INTERFACE, "root", "pfifo", "limit", "0"], check=True
        )

    def mend_link(self):
        subprocess.run(["tc", "-n", self.name, "qdisc", "del", "dev", INTERFACE, "root"], check=True)


@contextmanager
def two_nodes(folder):
    first, second = nodes = Node(1, folder), Node(2, folder)
    try:
        for node in nodes:
            _ip("netns", "add", node.name)
        _ip("-n", first.name, "link", "add", INTERFACE, "type", "veth", "peer", "name", INTERFACE, "netns", second.name)
        for node in nodes:
            _ip("-n", node.name, "address", "add", f"{node.address}/24", "dev", INTERFACE)
            for interface in ("lo", INTERFACE):
                _ip("-n", node.name, "link", "set", interface, "up")
        yield nodes
    finally:
        for node in nodes:
            node.kill()
            subprocess.run(["ip", "netns", "delete", node.name], check=False)


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)
