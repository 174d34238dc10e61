"""Matrix products."""

from typing import Any

import numpy as np

from neuralode.tracing import arrays
from neuralode.tracing.tracer import Tracer, implements, promote


@implements(np.matmul, np.dot)
def _matmul(a: Any, b: Any) -> Tracer:
    x, y = promote(a, b)
    rows, columns = "abcdefgh"[: x.ndim - 1], "n"[: y.ndim - 1]
    labels = (rows + "k", "k" + columns, rows + columns)
    return Tracer(arrays.contract(x.value, y.value, labels), weak=x.weak)
