"""Draw the plots of docs/performance.md.

python plots.py precision OUT.png
python plots.py scaling OUT.png LABEL=FILE.json ...     (files written by scaling.py)
"""

import json
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from race import diffrax_jobs, measure, neuralode_jobs, reference
from workloads import lotka, robertson, sorption


def precision(axes):
    """The time of a gradient on the CPU against its error, as the tolerances tighten."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    for ax, make in zip(axes, (lotka, sorption, robertson)):
        w = make(False)
        cases = [replace(w, rtol=rtol, atol=rtol * w.atol / w.rtol) for rtol in 10.0 ** -np.r_[3:9]]
        truth = reference(cases[-1], False, max_steps=10**5)
        peer = partial(diffrax_jobs, max_steps=8192, settings=("all",))
        for label, jobs in (("neuralode", neuralode_jobs), ("diffrax", peer)):
            runs = [measure(c, *next(jobs(c, False)), 0.2) for c in cases]
            errors = [np.linalg.norm(run[2] - truth) / np.linalg.norm(truth) for run in runs]
            ax.loglog(errors, [1e3 * run[0] for run in runs], "o-", label=label)
        ax.set(title=make.__name__, xlabel="relative error of the gradient")


def scaling(axes, *files):
    for label, path in (file.split("=") for file in files):
        for ax, (name, rows) in zip(axes, json.loads(Path(path).read_text()).items()):
            amounts, seconds, _ = np.transpose(rows)
            ax.loglog(amounts, 1e3 * seconds, "o-", label=label)
            ax.set(xlabel=name)


if __name__ == "__main__":
    kind, out, *files = sys.argv[1:]
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    axes = figure.subplots(1, 3)
    {"precision": precision, "scaling": scaling}[kind](axes, *files)
    for ax in axes:
        ax.grid(alpha=0.3)
    axes[0].set(ylabel="loss and gradient (ms)")
    axes[0].legend()
    figure.savefig(out, dpi=100)
