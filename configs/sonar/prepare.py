"""Writes sonar.npz beside this file, from UCI's table of 60 numbers and a letter per row."""

import sys
from pathlib import Path

import numpy as np

if __name__ == "__main__":
    table = np.loadtxt(sys.argv[1], delimiter=",", dtype=str)
    np.savez(Path(__file__).with_name("sonar.npz"), x=table[:, :60].astype(float), y=table[:, 60])
