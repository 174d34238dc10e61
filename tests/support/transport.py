"""Exact solutions for a column of unit length and velocity, clean at the start."""

import numpy as np
from scipy.special import comb, erfc, erfcx


def step(z, t, peclet, boundary, kind):
    """For an open outlet and R = 1 (van Genuchten and Alves, 1982)."""
    later = np.maximum(t, 1e-12)
    behind, ahead = ((z + sign * later) * np.sqrt(peclet / later) / 2 for sign in (-1, 1))
    bell = np.exp(-(behind**2))
    if (boundary, kind) == ("flux", "resident"):
        rest = np.sqrt(peclet * later / np.pi) - (1 + peclet * (z + later)) * erfcx(ahead) / 2
    elif (boundary, kind) == ("concentration", "flux"):
        rest = 1 / np.sqrt(np.pi * peclet * later)
    else:
        rest = erfcx(ahead) / 2
    return np.where(t > 0, erfc(behind) / 2 + bell * rest, 0.0)


def inverted(transform, t, terms=200, averaged=12):
    """The inverse Laplace transform, by the Bromwich sum with Euler's averaging."""
    t, k = np.asarray(t, float)[:, None], np.arange(terms + averaged + 1)
    values = (-1.0) ** k * transform((9.2 + 1j * np.pi * k) / t).real
    sums = np.exp(9.2) / t * (np.cumsum(values, 1) - values[:, :1] / 2)
    return sums[:, terms:] @ comb(averaged, np.arange(averaged + 1)) / 2**averaged


def outflow(t, peclet, retardation=1.0, beta=1.0, omega=0.0, decay=0.0, closed=False):
    """The flux concentration at the outlet after a step in the inflow's."""

    def transform(s):
        still = (1 - beta) * (retardation * s + decay)
        uptake = beta * (retardation * s + decay) + (
            omega * still / (omega + still) if omega else 0
        )
        a = np.sqrt(1 + 4 * uptake / peclet)
        passed = np.exp(peclet * (1 - a) / 2) / s
        reflected = (1 + a) ** 2 - (1 - a) ** 2 * np.exp(-a * peclet)
        return passed * 4 * a / reflected if closed else passed

    return inverted(transform, t)
