"""The program's entry point."""

import gc
import os
import signal
import sys

from parallel_trainer.support.environment import coordinator_environment, why_not_here


def main() -> None:
    if refusal := why_not_here():
        sys.exit(f"Error: {refusal}")
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback from within an import
    environment = coordinator_environment()
    # The hash seed can only be set from outside, so start again; under a debugger, make do without it.
    if environment != dict(os.environ) and sys.gettrace() is None and not sys.flags.inspect:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
    os.environ.update(environment)

    from parallel_trainer.commands import program

    try:
        program(prog_name="parallel-trainer" if sys.argv[0].endswith("__main__.py") else None)
    finally:
        gc.freeze()  # all is written, and the collector's last passes over torch's objects would only delay the exit


if __name__ == "__main__":
    main()
