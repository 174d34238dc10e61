"""Ensembles and large grids on one core and on all of them.

python cores.py
"""

import os
import subprocess
import sys
from functools import partial

from race import measure, neuralode_jobs
from workloads import field, lorenz, swarm

MODELS = {
    "swarm, 16,384 members": partial(swarm, True),
    "lorenz, 1,048,576 members": partial(lorenz, True),
    "field, 256 x 256 cells": partial(field, False, 256),
    "field, 512 x 512 cells": partial(field, False, 512),
}


def seconds(name, threads):
    """In a process of its own, since the pool's size is fixed at its start."""
    settings = os.environ | {"OMP_NUM_THREADS": str(threads)}
    return float(subprocess.check_output([sys.executable, __file__, name], env=settings))


if __name__ == "__main__" and sys.argv[1:]:
    w = MODELS[sys.argv[1]]()
    print(measure(w, *next(neuralode_jobs(w, False)), 0.3)[0])
elif __name__ == "__main__":
    cores = os.cpu_count()
    for name in MODELS:
        many, one = seconds(name, cores), seconds(name, 1)
        print(
            f"{name:26} {one * 1e3:8.1f} ms, on {cores} cores {many * 1e3:7.1f}: {one / many:.1f}x"
        )
