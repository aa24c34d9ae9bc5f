"""The `parallel-trainer` command, run from a checkout."""

from parallel_trainer.__main__ import main

if __name__ == "__main__":
    main()
