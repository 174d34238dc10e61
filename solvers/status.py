"""How a solve ended. The loop carries one of these numbers."""

from typing import TypeVar

import numpy as np

from neuralode.tracing import tnp
from neuralode.tracing.tracer import Operand, Tracer

(
    SUCCESS,  # also while it is running
    TERMINATED,
    MAX_ITERS,
    DT_TOO_SMALL,
    UNSTABLE,
    BAD_STATE,
    BAD_SLOPE,
    INCONSISTENT,
    ENDLESS_EVENT,
    TOO_MANY_FIRINGS,
    DRIFTED,
    LOST_CONDITION,
    NEW_PATH,
    LATE_JUMP,
    CHATTERING,  # plus the number of the threshold
) = range(15)
BLAME = 2**20  # times the number, from 1, of the operation in f that failed, is added to any
STIFF = 2**30  # is added if it was stiffness that stalled an explicit method

RETCODES = (
    *("Success", "Terminated", "MaxIters", "DtLessThanMin"),
    *("Unstable", "Unstable", "Unstable", "Unstable"),
    *("MaxIters", "MaxIters", "Unstable", "Unstable"),
    *("Unstable", "Chattering", "Chattering"),
)


Codes = TypeVar("Codes", Tracer, np.ndarray)


def cause(status: Codes) -> Codes:
    """The place of its name among `RETCODES`."""
    status = status % BLAME
    return status - (status > CHATTERING) * (status - CHATTERING)


def culprit(status: int) -> int:
    return status % STIFF // BLAME


def failed(status: Codes) -> Codes:
    return status > TERMINATED


def unless_ended(status: Tracer, happened: Operand, code: Operand) -> Tracer:
    """`code` if something `happened` to a running solve: the first cause is the one that stays."""
    return tnp.where((status == SUCCESS) & happened, code, status)
