import runpy
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("torch")


@pytest.mark.long
def test_the_model_learns_to_forecast(xp):
    main = runpy.run_path(Path(__file__).parents[2] / "examples" / "pytorch_model.py")["main"]
    results, _ = main(np.random.default_rng(0), "cpu" if xp is np else "cuda", 1500)
    assert results["forecast_error"] < 0.08  # the swings are of size 0.4
    assert results["friction_error"] < 0.04
