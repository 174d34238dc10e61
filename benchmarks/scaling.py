"""Time and memory of a gradient as members, cells and steps grow.

    python scaling.py [--gpu] [--json FILE]

Sizes lie close together, so that a cliff between two schedules would show.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from measuring import arguments, cost
from workloads import field, sorption, swarm


def series(gpu):
    """For each thing that grows: its amounts, each with a workload and options."""
    members = [1, 3, 10, 30, 100, 1000, 10_000, 100_000] + [1_000_000] * gpu
    sides = [3, 10, 18, 32, 56, 100, 316] + [1000] * gpu
    column = replace(sorption(gpu), saveat=np.array([2500.0]))
    return {
        "members": [(n, swarm(gpu, n), {}) for n in members],
        "cells": [(n * n, field(gpu, n), {}) for n in sides],
        "steps": [(n, column, {"dt": 2500 / n, "adaptive": False}) for n in (1000, 10**4, 10**5)],
    }


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--json", type=Path, help="where to write the figures, for plots.py")
    args, table = parser.parse_args(), {}
    for name, cases in series(args.gpu).items():
        for n, w, options in cases:
            warm, memory, _ = cost(w, args.gpu, 0.2, **options)
            table.setdefault(name, []).append((n, warm, memory))
            print(f"{n:9,} {name:8} {warm * 1e3:10.3f} ms {memory / 1e6:10.2f} MB", flush=True)
    if args.json:
        args.json.write_text(json.dumps(table))
