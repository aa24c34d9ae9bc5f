"""Runs the released commit beside the working tree, on this machine, and compares all that users may rely on.

python -m tools.release_check [WORD …]     only the checks whose names hold one of the words
"""

RELEASE = "8944c13"
