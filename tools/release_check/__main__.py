import argparse
import sys
import tempfile
import time
from pathlib import Path

import tests.conftest  # noqa: F401  # pins the environment before torch loads
from tools import release_check
from tools.release_check.checks import CHECKS
from tools.release_check.versions import CommandFailed, NoHistory, side_by_side


def main(words: list[str]) -> int:
    names = [name for name in CHECKS if not words or any(word in name for word in words)]
    if unknown := [word for word in words if not any(word in name for name in CHECKS)]:
        sys.exit(f'No check has "{unknown[0]}" in its name.')
    failed, started = 0, time.monotonic()
    with tempfile.TemporaryDirectory() as scratch, side_by_side(Path(scratch)) as pair:
        for name in names:
            try:
                found = CHECKS[name](pair)
            except CommandFailed as error:
                found = [str(error)]
            failed += bool(found)
            print(f"{'DIFFERS' if found else 'same':8}{name}", *found[:10], sep="\n    ", flush=True)
    seconds = time.monotonic() - started
    print(f"{len(names) - failed} of {len(names)} checks agree with {release_check.RELEASE} ({seconds:.0f} s).")
    return 1 if failed else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=release_check.__doc__)
    parser.add_argument("words", nargs="*")
    try:
        sys.exit(main(parser.parse_args().words))
    except NoHistory as error:
        sys.exit(str(error))
